"""Scores a model on scenes with true masks, such as Occluded DAVIS, and judges its targets.

SCENES/<scene> has the folders frames, visible and amodal. A mode is one of:
  default                   the model as it ships
  forgetful                 the default, without the objects' memory
  recrop, auto, one-pass    with recrop True, "auto" or False
  no-predictor              one pass, with zeros in place of the predictor's features
  unsteady                  the default, without smoothing over time
  still                     the default, on each scene's middle frame alone
  nothing-hidden            the default, on the first 24 frames of each of --clips
  stream:STRIDE:LOOKAHEAD   a live stream's results, in order
  latest:LAG[:STRIDE]       its `latest()`, with the model at least LAG frames behind
  fp32, bf16, fp8, ...      the default in that precision; after fp32, also the IoU with its masks
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench.behind import latest_behind
from runtime import Engine, OccJepaError
from runtime.backends.precision import DTYPES
from runtime.evaluation.scenes import ObjectClip, find_scenes, read_scene
from runtime.evaluation.scores import Mask, Scores, iou, mean_percent
from runtime.model.bundle import Bundle
from runtime.model.catalog import DEFAULT_MODEL, find_bundle
from runtime.model.network import Weights
from runtime.options import Recrop

_PRECISIONS = tuple(DTYPES)
_RECROP: dict[str, Recrop] = {
    **dict.fromkeys(
        ("default", "forgetful", "unsteady", "still", "nothing-hidden", *_PRECISIONS), None
    ),
    **dict.fromkeys(("one-pass", "no-predictor"), False),
    "recrop": True,
    "auto": "auto",
}
_LIGHT_TARGETS = {"edge": {"hidden_iou": 50, "miou": 77}, "base": {"hidden_iou": 60, "miou": 82}}
_TARGETS = {  # by the kind of scenes, and then by model or mode
    "occluded": {
        **_LIGHT_TARGETS,
        "vitl-128": {"hidden_iou": 48, "miou": 76},
        "vitl-256": {"hidden_iou": 55, "miou": 80},
    },
    "outside": _LIGHT_TARGETS,
    "passing": {
        "default": {"unseen_box_iou": 62, "hidden_iou": 48, "miou": 78},
        "latest:8": {"unseen_box_iou": 46, "hidden_iou": 38, "miou": 73},
    },
}


@dataclass(frozen=True)
class _WithoutPredictor(Bundle):
    def weights(self) -> Weights:
        last = "predictor.norm." if self.config.observer else "predictor.proj."
        for name, tensor in super().weights():
            yield name, tensor * 0 if name.startswith(last) else tensor


def _variant(model: Bundle, mode: str) -> Bundle:
    if mode == "forgetful":
        return replace(model, config=replace(model.config, crop_rule="smoothed"))
    if mode == "unsteady":
        return replace(model, config=replace(model.config, steadying="none"))
    return _WithoutPredictor(**vars(model)) if mode == "no-predictor" else model


def _scenes(options: argparse.Namespace, mode: str) -> Iterator[tuple[str, ObjectClip]]:
    if mode == "nothing-hidden":
        from training.material import load_material

        for clip in load_material(options.clips).clips[:: options.every]:
            masks = clip.masks[:24] > 0
            yield clip.name, ObjectClip(clip.frames[:24], masks, masks)
        return
    for path in find_scenes(options.scenes)[:: options.every]:
        scene = read_scene(path)
        if mode == "still":
            scene = ObjectClip(*(x[len(x) // 2][None] for x in vars(scene).values()))
        yield path.name, scene


def _predict(engine: Engine, mode: str, scene: ObjectClip) -> Mask:
    frames, visible = scene.frames, scene.visible
    if mode in _RECROP:
        return np.asarray(engine.segment(frames, visible, _RECROP[mode])[1].masks)
    if mode.startswith("latest:"):
        return latest_behind(engine, frames, visible, *map(int, mode.split(":")[1:]))
    stride, lookahead = map(int, mode.split(":")[1:])
    with engine.stream(stride, lookahead) as stream:
        done = [x for pair in zip(frames, visible, strict=True) for x in stream.push(*pair)]
        done += stream.flush()
    return np.stack([x.objects[1].mask if x.objects else visible[x.index] for x in done])


def _filled_box(mask: Mask) -> Mask:
    rows, columns = (
        np.maximum.accumulate(x) & np.maximum.accumulate(x[::-1])[::-1]
        for x in (np.asarray(mask.any(axis)) for axis in (1, 0))
    )
    return np.outer(rows, columns)


def _unseen_box_ious(masks: Mask, visible: Mask, truth: Mask) -> list[float]:
    """Of the frames in which nothing shows."""
    frames = zip(masks, visible, truth, strict=True)
    return [
        iou(_filled_box(x), _filled_box(true))
        for x, seen, true in frames
        if true.any() and not seen.any()
    ]


def _summary(scores: Scores) -> dict[str, float]:
    figures = {"miou": scores.miou, "hidden_iou": scores.hidden_iou, "flicker": scores.flicker}
    for least, most in ((0, 0.25), (0.25, 0.5), (0.5, 1)):
        figures[f"hidden_iou up to {most:.0%} hidden"] = scores.hidden_iou_between(least, most)
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def _targets(model: str, mode: str, options: argparse.Namespace) -> dict[str, int]:
    if options.every > 1:
        return {}
    if mode == "nothing-hidden":
        return {"miou": 95}
    table = _TARGETS[options.targets]
    return table.get(mode) or (table.get(model, {}) if mode == "default" else {})


def run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    model = find_bundle(options.model)
    exact: dict[str, Mask] = {}
    for mode in options.modes:
        scores, agreement, unseen, count = Scores(), [], [], 0
        precision = mode if mode in _PRECISIONS else options.precision
        with (
            Engine(_variant(model, mode), options.backend, precision) as engine,
            engine.record_jobs() as jobs,
        ):
            for name, scene in _scenes(options, mode):
                kept = (
                    options.keep
                    and options.keep / model.digest[:16] / mode / precision / f"{name}.npz"
                )
                if kept and kept.exists():
                    masks = np.load(kept)["masks"]
                else:
                    masks = _predict(engine, mode, scene)
                    if kept:
                        kept.parent.mkdir(parents=True, exist_ok=True)
                        np.savez_compressed(kept, masks=masks)
                scores.add(masks, scene.visible, scene.amodal)
                unseen += _unseen_box_ious(masks, scene.visible, scene.amodal)
                count += 1
                if mode == "fp32":
                    exact[name] = masks
                elif mode in _PRECISIONS and name in exact:
                    agreement.append(iou(masks, exact[name]))
        figures, passes = _summary(scores), sum(len(job.tasks) for job in jobs)
        figures |= {"unseen_box_iou": mean_percent(unseen)} if unseen else {}
        report: dict[str, Any] = {"mode": mode, "scenes": count, "passes_run": passes}
        report |= {name: round(value, 2) for name, value in figures.items()}
        for name, least in _targets(model.name, mode, options).items():
            report[f"{name} of {least}"] = "met" if figures.get(name, 0) >= least else "MISSED"
        if agreement:
            mean, worst = round(float(np.mean(agreement)), 4), round(min(agreement), 4)
            report["iou_with_fp32"] = {"mean": mean, "least": worst}
        yield report


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("scenes", type=Path)
    add("modes", nargs="*", help="by default: default one-pass no-predictor nothing-hidden")
    add("--clips", type=Path, help="folders of video.mp4 and masks.npz, with nothing hidden")
    add("--model", default=DEFAULT_MODEL)
    add("--backend", default="auto")
    add("--precision", default="fp32")
    add("--targets", choices=_TARGETS, default="occluded", help="the kind of scenes")
    add("--every", type=int, default=1, help="use one scene in this many")
    add("--keep", type=Path, help="a folder for the masks, so that a run resumes")
    options = parser.parse_args(words)
    if not options.modes:
        options.modes = ["default", "one-pass", "no-predictor"]
        options.modes += ["nothing-hidden"] if options.clips else []
    for mode in options.modes:
        if mode not in _RECROP and not re.fullmatch(r"stream:\d+:\d+|latest(:\d+){1,2}", mode):
            parser.error(f"there is no mode {mode}")
    if "nothing-hidden" in options.modes and not options.clips:
        parser.error("nothing-hidden needs --clips")
    return options


if __name__ == "__main__":
    try:
        for line in run(parse()):
            print(json.dumps(line), flush=True)
    except OccJepaError as error:
        sys.exit(f"error: {error}")
