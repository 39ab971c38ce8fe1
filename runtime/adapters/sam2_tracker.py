"""Visible masks from a box or a click: SAM 2.1 through transformers, in flat memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from runtime.adapters.sam2 import from_transformers
from runtime.choices import DEFAULT_SAM
from runtime.errors import BackendError, InputError, ModelError
from runtime.hub import load_from_hub
from runtime.kernels.crop import DEVIATION, MEAN

DEFAULT_REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
_PROMPTS_KEPT = 4  # the model attends to every prompted frame that an object keeps


@dataclass(frozen=True)
class Prompt:
    """Where an object is: a point (x, y), or a box (x1, y1, x2, y2)."""

    values: tuple[float, ...]

    def check(self, shape: tuple[int, int]) -> None:
        height, width = shape
        xs, ys = self.values[0::2], self.values[1::2]
        text = ",".join(f"{value:g}" for value in self.values)
        if not (all(0 <= x <= width for x in xs) and all(0 <= y <= height for y in ys)):
            raise InputError(f"{text} lies outside the frame, which is {width} x {height}")
        if len(xs) == 2 and (xs[0] >= xs[1] or ys[0] >= ys[1]):
            raise InputError(f"the box {text} is empty: give its corners as X1,Y1,X2,Y2")


def load_sam(name: str, device: str) -> Any:
    try:
        from transformers import Sam2VideoModel
    except ImportError as error:
        raise BackendError(
            "tracking needs the extra: pip install '.[sam2]' (transformers)"
        ) from error
    revision = DEFAULT_REVISION if name == DEFAULT_SAM else "main"
    load = partial(Sam2VideoModel.from_pretrained, name, revision=revision, use_safetensors=True)
    if not Path(name).is_dir():
        model = load_from_hub(load, f"the SAM 2 model {name}")
    else:
        try:
            model = load()
        except (OSError, ValueError) as error:
            raise ModelError(f"could not load SAM 2 from {name}: {error}") from error
    return model.to(device).eval()


class Sam2Tracker:
    """Call it with each RGB frame in turn. The first frame's prompts are objects 1, 2, ..."""

    def __init__(self, model: Any, prompts: Sequence[Prompt], shape: tuple[int, int]) -> None:
        self._model, self._shape, self._index = model, shape, 0
        self.session = self._new_session()
        for key, prompt in enumerate(prompts, start=1):
            self.prompt(key, prompt)

    def prompt(self, key: int, prompt: Prompt) -> None:
        """Says where an object, new or known, is in the next frame."""
        scale = self._model.config.image_size / torch.tensor(self._shape[::-1])
        points = torch.tensor(prompt.values).view(1, 1, -1, 2) * scale
        labels = torch.tensor([[[2, 3] if len(prompt.values) == 4 else [1]]], dtype=torch.int32)
        inputs = {"point_coords": points, "point_labels": labels}
        self.session.add_point_inputs(self.session.obj_id_to_idx(key), self._index, inputs)
        self.session.obj_with_new_inputs.append(key)

    def forget(self, keys: Collection[int]) -> None:
        """Stops following these objects. Call it before the next frame's prompts."""
        # A session cannot drop an object, so the others move to a new one.
        old, self.session = self.session, self._new_session()
        for row, key in enumerate(old.obj_ids):
            if key not in keys:
                new_row = self.session.obj_id_to_idx(key)
                self.session.output_dict_per_obj[new_row] = old.output_dict_per_obj[row]
                self.session.frames_tracked_per_obj[new_row] = old.frames_tracked_per_obj[row]

    def __call__(self, frame: NDArray[np.uint8]) -> dict[int, NDArray[np.bool_]]:
        masks = self._segment(frame) if self.session.obj_ids else {}
        self._index += 1
        return masks

    def _segment(self, frame: NDArray[np.uint8]) -> dict[int, NDArray[np.bool_]]:
        config = self._model.config
        pixels = torch.tensor(frame, device=self._model.device).permute(2, 0, 1)[None] / 255
        pixels = F.interpolate(pixels, (config.image_size,) * 2, mode="bilinear", antialias=True)
        mean, deviation = pixels.new_tensor([MEAN, DEVIATION])[..., None, None]
        output = self._model(self.session, frame_idx=self._index, frame=(pixels - mean) / deviation)

        # The session would keep every frame, but the model looks back only this far.
        forgotten = self._index - max(config.num_maskmem, config.max_object_pointers_in_encoder)
        self.session.processed_frames.pop(self._index - 1, None)
        for row, outputs in self.session.output_dict_per_obj.items():
            outputs["non_cond_frame_outputs"].pop(forgotten, None)
            self.session.frames_tracked_per_obj[row].pop(forgotten, None)
            self.session.point_inputs_per_obj[row].clear()
            for index in sorted(outputs["cond_frame_outputs"])[:-_PROMPTS_KEPT]:
                del outputs["cond_frame_outputs"][index]
        return {key: x.cpu().numpy() for key, x in from_transformers(output, self._shape).items()}

    def _new_session(self) -> Any:
        from transformers import Sam2VideoInferenceSession

        model = self._model
        devices = dict.fromkeys(("inference_device", "inference_state_device"), model.device)
        return Sam2VideoInferenceSession(None, *self._shape, dtype=model.dtype, **devices)
