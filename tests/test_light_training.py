"""Training of the light models, on drawn clips and small random backbones."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import runtime
from bench.models import RandomModel
from runtime.errors import InputError, ModelError
from runtime.kernels.crop import tubelet_rows
from runtime.kernels.select import keep_flags
from runtime.model.backbone import VJEPA2_LARGE
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.config import PUBLISHED_SIZES, StackConfig
from runtime.model.layers import bind_kernels
from runtime.model.network import build_network
from runtime.model.wiring import Wiring
from runtime.pipeline.stages import Stages
from tests.support import moving_discs
from tests.support.files import save_images
from tests.support.recorded_graph import install_recorded_graph
from tests.support.strict_device import DEVICE, pinned
from training.light import __main__ as command
from training.light import crops, examples, fit, weights
from training.light.augmentation import augment_batch, warp_tubelets
from training.light.batch import Batch
from training.light.batch_source import BatchSource, DataConfig
from training.light.copy_paste import paste_occluders
from training.light.fast_layers import GPU_LAYERS
from training.light.mask_errors import add_leak, add_specks
from training.light.model import TrainableModel
from training.light.objective import compute_loss
from training.light.sources import find_sources
from training.light.track_samples import TrackSample, read_track_samples
from training.light.train_step import TrainStep
from training.light.wall_occluder import add_wall_occluder

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def backbone(light_bundle):
    config = Bundle.open(light_bundle).config
    return RandomModel(replace(config, window=24, steadying="none"), "backbone")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    frames, ids = moving_discs(24, shape=(120, 160))
    visible = (ids == 1) & (np.arange(160) < 100)
    frames[:, :, 100:] = 90
    for name, images in {"frames": frames, "visible": visible, "amodal": ids == 1}.items():
        save_images(directory / "disc" / name, images)
    return directory


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    (kind := tmp_path_factory.mktemp("photos") / "disc").mkdir()
    frames, ids = moving_discs(1, shape=(120, 160))
    Image.fromarray(np.dstack([frames[0], np.uint8(255) * (ids[0] == 1)])).save(kind / "one.png")
    return kind.parent


class Unvaried:
    """A generator that always draws what changes nothing."""

    def choice(self, options, size=None, **_):
        return np.arange(size) if size else options[0]

    def normal(self, mean, spread, size=None):
        return np.full(size, mean) if size else mean

    def random(self):
        return 0.99

    def integers(self, end):
        return 0


@pytest.fixture
def example(backbone, clips, monkeypatch):
    monkeypatch.setattr(examples, "_jitter_colors", lambda colours, _: colours)
    (sample,) = read_track_samples(clips / "disc", Unvaried())
    return sample, examples.make_example(sample, backbone.config, Unvaried(), 12)


def rows_of(example):
    return tubelet_rows(example["colours"].flatten(0, 1).permute(0, 3, 1, 2)[None].float())


def test_an_example_is_what_the_runtime_shows_the_model(backbone, example, monkeypatch):
    (sample, actual), spaces, infer = example, [], Stages.infer
    monkeypatch.setattr(Stages, "infer", lambda *x: spaces.append(x[1]) or infer(*x))
    with runtime.Engine(backbone, "cpu", "fp32") as engine:
        engine.segment(sample.frames, sample.visible, recrop=False)
    (space,) = spaces
    np.testing.assert_array_equal(
        crops.plan_crops(sample, False, Unvaried()), space.slots[0, :, 3:6]
    )
    assert (rows_of(actual) - space.pixels).abs().mean() < 0.01
    for name, theirs in (("visible", space.selection.mask), ("half", space.selection.half)):
        assert (actual[name].flatten(0, 1) != theirs[0].bool()).sum() < 0.005 * theirs.sum()
    assert (actual["complete"] & ~actual["visible"]).any()


def test_a_mirrored_batch_is_that_of_the_mirrored_clip(backbone, example, monkeypatch):
    sample, squares = example[0], np.tile([-20.0, -32, 192], (24, 1))  # beyond the image all round
    flipped = {
        name: getattr(sample, name)[:, :, ::-1].copy() for name in ("frames", "visible", "amodal")
    }
    batches = []
    for clip, x in ((sample, -24), (replace(sample, **flipped), -8)):
        squares[:, 1] = x
        monkeypatch.setattr(examples, "plan_crops", lambda *_: squares)
        batches.append(
            Batch.from_examples([examples.make_example(clip, backbone.config, Unvaried(), 3)])
        )
    mirror = torch.tensor([[-1.0, 0, 0], [0, 1, 0]]).expand(3, -1, -1)
    actual, expected = warp_tubelets(mirror, batches[0].tensors), batches[1].tensors
    assert expected["inside"].sum() == 6 * 60 * 80
    for name in set(expected) - {"occluders"}:  # which are sampled off centre
        torch.testing.assert_close(
            actual[name].float(), expected[name].float(), atol=0.01 + (name == "colours"), rtol=0
        )


def test_a_causal_example_depends_on_no_later_frame(backbone, example):
    sample, rng = example[0], np.random.default_rng
    indexed = replace(
        sample, frames=np.arange(24, dtype=np.uint8)[:, None, None, None] + 0 * sample.frames
    )
    for seed in range(8):
        result = examples.make_example(indexed, backbone.config, rng(seed), examples.CAUSAL)
        newest, previous = result["colours"][0, :, 48, 48, 0].tolist()
        assert previous == max(newest - 1, 0) and result["tubelets"].tolist() == [0]
        is_later = (np.arange(24) > newest)[:, None, None]
        changed = {
            x: np.where(is_later, getattr(sample, x)[:, ::-1], getattr(sample, x))
            for x in ("visible", "amodal")
        }
        again = examples.make_example(
            replace(indexed, **changed), backbone.config, rng(seed), examples.CAUSAL
        )
        torch.testing.assert_close(again, result, atol=0, rtol=0)


def test_mask_errors_only_add_false_positives(example):
    sample, speck_frame_counts, leak_frame_counts = example[0], [], []
    for seed in range(10):
        specked, leaked = (f(sample, np.random.default_rng(seed)) for f in (add_specks, add_leak))
        assert (specked.visible >= sample.visible).all() and (
            leaked.visible >= sample.visible
        ).all()
        assert specked.visible.sum() < 1.1 * sample.visible.sum()
        leak_frame_counts.append((leaked.visible != sample.visible).any((1, 2)).sum())
        speck_frame_counts.append((specked.visible != sample.visible).any((1, 2)).sum())
    assert max(speck_frame_counts) > 12 and max(leak_frame_counts) == 1


def repeat_first_tubelet(example, count):
    return {name: x[:1].repeat_interleave(count, 0) for name, x in example.items()}


def test_a_pasted_occluder_is_painted_where_it_hides_the_target(example):
    torch.manual_seed(0)
    before = repeat_first_tubelet(example[1], 60)
    before["colours"][:] = 4 * torch.arange(60).view(-1, 1, 1, 1, 1)  # tells the donors apart
    after, offset, scale = paste_occluders(
        before, torch.arange(60), (torch.arange(60) < 50).float()
    )
    hidden = before["visible"] & ~after["visible"]
    change = (after["colours"] - before["colours"])[..., 0].abs()
    is_painted = change > 0.5 * change.amax((1, 2, 3), keepdim=True)
    assert (is_painted & before["visible"] != hidden).sum() < 0.05 * hidden.sum()
    assert 20 < hidden.flatten(1).any(1).sum() < 45 and not change[50:].any()
    assert (after["visible"].sum((1, 2, 3)) > 0.35 * before["visible"].sum((1, 2, 3))).all()
    assert torch.equal(after["complete"], before["complete"])
    deep_inside = torch.nn.functional.avg_pool2d(hidden[:, :1].float(), 4) == 1
    assert not (after["views"] * deep_inside).any()  # or other frames would reveal the hidden part
    assert not offset[50:].any() and (scale[50:] == 1).all() and offset[:50].abs().max() > 0.1


def test_augmented_masks_still_match_the_colors(example):
    torch.manual_seed(0)
    before = repeat_first_tubelet(example[1], 24)
    before["colours"] = 200 * before["complete"][..., None].expand(-1, -1, -1, -1, 3).byte()
    after = augment_batch(before, torch.arange(24) // 2, torch.zeros(24))
    is_bright = after["colours"].mean(-1) > 0.5 * after["colours"].mean(-1).amax((1, 2, 3), True)
    assert (is_bright != after["complete"]).sum() < 0.03 * after["complete"].sum()
    assert (after["visible"] <= after["complete"]).all()
    assert torch.equal(after["visible"][::2], after["visible"][1::2])  # one map for each example
    assert len(after["visible"][::2].unique(dim=0)) > 6


def create_model(backbone, state=None):
    torch.manual_seed(0)
    return TrainableModel(backbone.config, state or dict(backbone.weights()), torch.float32, CPU)


def compute_gradients(model, example):
    batch = Batch.from_examples([example])
    compute_loss(model(batch), batch).backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def test_a_wall_is_painted_where_it_hides_the_object():
    frames, ids = moving_discs(24, shape=(120, 160))
    whole, texture = ids == 1, np.full((9, 9, 3), 255, np.uint8)
    sample = TrackSample(
        np.zeros_like(frames), whole, whole, ids.astype(np.uint8), 1, [(0, 0)] * 24
    )
    shares = []
    for seed in range(30):
        after = add_wall_occluder(sample, texture, np.random.default_rng(seed))
        painted = after.frames[..., 0] > 127
        assert (after.visible <= whole).all() and after.amodal is whole
        assert ((after.ids == 1) == after.visible).all()
        assert (painted & whole != whole & ~after.visible).sum() < 0.01 * whole.sum()
        shares.append(1 - after.visible.sum() / whole.sum())
    assert not sample.frames.any() and 0.1 < np.mean(shares) < max(shares) <= 0.75


def test_examples_of_one_batch_do_not_affect_each_other(backbone, example):
    model, rng = create_model(backbone), np.random.default_rng(0)
    some = [examples.make_example(example[0], backbone.config, rng, n) for n in (0, 0, 3, 3, 6)]
    with torch.no_grad():
        alone = [model(Batch.from_examples([x])).final for x in some]
        torch.testing.assert_close(
            model(Batch.from_examples(some)).final, torch.cat(alone), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_fast_layers_have_the_reference_gradients(backbone, example, monkeypatch, device):
    fast = create_model(backbone)
    if device == "cuda":
        bind_kernels(fast, GPU_LAYERS)
    monkeypatch.setattr("training.light.model.speed_up", lambda *_: None)
    actual, expected = (compute_gradients(x, example[1]) for x in (fast, create_model(backbone)))
    assert actual["encoder.blocks.0.qkv.weight"].abs().max() > 0
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@pytest.fixture
def train(backbone, clips, tmp_path, monkeypatch):
    monkeypatch.setitem(PUBLISHED_SIZES, "edge", backbone.config)
    monkeypatch.setattr(fit, "load_pretrained_state", lambda _: dict(backbone.weights()))
    monkeypatch.setattr(fit, "select_device", lambda: (CPU, torch.float32))
    monkeypatch.setattr(fit, "_WARM_UP_STEPS", 1)
    monkeypatch.setattr("training.light.data_loader._CHUNK_TUBELETS", 4)

    def run(name, directories=(clips,), **changes):
        settings = {"steps": 12, "tubelets_a_step": 2, "report_every": 6, "rate": 0.02}
        command.main(
            tmp_path / name, list(directories), **{"held_out": [clips]} | settings | changes
        )
        return Bundle.open(tmp_path / name / "model")

    return run


def load_state(bundle):
    return weights.load_bundle_state(bundle, bundle.config)


def test_the_command_learns_resumes_and_ships_what_it_trained(train, backbone, example, capsys):
    bundle = train("first", licence="0BSD")
    early, late = map(json.loads, capsys.readouterr().out.splitlines())
    assert late["loss"] < 0.8 * early["loss"] and bundle.licence == "0BSD"
    assert train("first").digest == bundle.digest == train("again").digest
    capsys.readouterr()
    assert train("first", steps=13).digest != bundle.digest
    assert [json.loads(x)["step"] for x in capsys.readouterr().out.splitlines()] == [13]

    bundle, (_, one) = train("again"), example
    assert bundle.backbone is bundle.image_backbone is None
    initial = dict(backbone.weights())
    frozen = {name for name, x in bundle.weights() if (x - initial[name]).abs().max() < 1e-3}
    prefixes = "observer.image.blocks.0.", "observer.image.embed.", "observer.image.places"
    assert frozen == {name for name in initial if name.startswith(prefixes)}
    expected = create_model(backbone, load_state(bundle))(Batch.from_examples([one])).final
    inputs = [one[name].flatten(0, 1)[None].float() for name in ("visible", "half")]
    keep, pixels = keep_flags(inputs[0], bundle.config.pitch), rows_of(one)
    kept, rank = keep.nonzero()[:, 1][None], torch.where(keep, keep.cumsum(1) - 1, -1)
    logits = Wiring(build_network(bundle.config, bundle.weights()))(pixels, kept, rank, *inputs)
    torch.testing.assert_close(logits.flatten(0, 1), expected, atol=2e-3, rtol=0)


def test_a_finished_run_is_written_again_part_of_the_way_to_its_start(train, tmp_path):
    start = dict(train("start", steps=1).weights())
    more = {"steps": 2, "start_from": str(tmp_path / "start" / "model"), "rate": 0.5}
    end = dict(train("tuned", **more).weights())
    assert (end["head.base.weight"] - start["head.base.weight"]).abs().max() > 0.01
    for name, mixed in train("tuned", keep=0.25, **more).weights():
        int8_step = end[name].abs().max().item() / 127 if mixed.numel() >= 16384 else 1e-6
        expected = 0.75 * end[name] + 0.25 * start[name]
        torch.testing.assert_close(mixed, expected, atol=int8_step, rtol=1e-5)


def test_a_lean_shifts_every_logit_and_does_not_accumulate(train, backbone, example, tmp_path):
    def compute_logits(bundle):
        return create_model(backbone, dict(bundle.weights()))(
            Batch.from_examples([example[1]])
        ).final

    expected = compute_logits(train("run", steps=1)) - 0.5
    first = train("run", steps=1, lean=-0.5)
    second = train("next", steps=1, lean=-0.5, keep=1, start_from=str(first.folder))
    for bundle in (first, second):
        torch.testing.assert_close(compute_logits(bundle), expected, atol=1e-4, rtol=0)
    assert load_state(first)["probe.weight"].any()
    torch.testing.assert_close(load_state(second), load_state(first))


def test_training_starts_from_low_rank_updates_with_a_large_encoder(
    train, backbone, tmp_path, monkeypatch
):
    """As a light model of bundle version 3 is stored."""
    config = replace(backbone.config, encoder=StackConfig(128, 3, 96), levels=(2,))
    public, name = dict(RandomModel(config, "old").weights()), "predictor.blocks.0.proj.weight"
    update = {f"{name}.up": torch.ones(32, 2), f"{name}.down": torch.full((2, 32), 0.25)}
    write_bundle(tmp_path / "old", config, update.items(), VJEPA2_LARGE)
    monkeypatch.setattr("runtime.model.bundle._verified", lambda _: None)
    monkeypatch.setattr("runtime.model.bundle.backbone_weights", lambda *_: public.items())
    bundle = train("run", steps=1, keep=1, start_from=str(tmp_path / "old"))
    assert bundle.config == backbone.config
    torch.testing.assert_close(dict(bundle.weights())[name], public[name] + 0.5)


def test_held_out_directories_of_one_name_are_scored_apart(train, clips, tmp_path, capsys):
    copies = [shutil.copytree(clips, tmp_path / parent / "clips") for parent in "ab"]
    train("run", steps=1, held_out=copies)
    report = json.loads(capsys.readouterr().out)
    assert report[str(copies[0])] == report[str(copies[1])]
    assert report[str(copies[0])].keys() == {"miou", "hidden_iou", "causal"}


@pytest.mark.parametrize(("shares", "scene_count"), [([1, 1], 1), ([0, 1], 0)])
def test_photographs_train_with_or_without_scenes(
    train, clips, photos, capsys, shares, scene_count
):
    train("run", [clips, photos], share=shares, tubelets_a_step=4, held_out=[])
    early, late = map(json.loads, capsys.readouterr().out.splitlines())
    assert late["loss"] < 0.8 * early["loss"] and late["scenes"] == scene_count


def create_batch_source(backbone, clips, photos, device):
    data = DataConfig([(x, 1) for x in find_sources([clips, photos])], 4, 12, 0.5, 1, 0)
    return BatchSource(data, backbone.config, Counter(), [0], device)


def test_steps_replayed_from_a_graph_equal_eager_steps(backbone, clips, photos, monkeypatch):
    graph = install_recorded_graph(monkeypatch)

    def compute_losses(stream):
        bind_kernels(model := create_model(backbone), GPU_LAYERS)
        batches = create_batch_source(backbone, clips, photos, CPU)
        step, losses = TrainStep(model, batches.build_batch, 0.02), []
        step._stream = stream
        for index in range(6):
            batches.prepare_batch()
            losses.append(step(1 - index / 5).item())
        return losses

    assert compute_losses("a stream") == pytest.approx(compute_losses(None), 1e-4)
    assert graph.replay_count == 4


def test_a_batch_is_built_on_the_fake_gpu_without_the_host(
    gpu, backbone, clips, photos, monkeypatch
):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 28, 1 << 30))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned(x.shape, x.dtype).copy_(x))
    on_cpu, on_gpu = (create_batch_source(backbone, clips, photos, x) for x in (CPU, DEVICE))
    on_cpu.prepare_batch()
    on_gpu.prepare_batch()
    torch.manual_seed(0)
    expected = on_cpu.build_batch().tensors
    torch.manual_seed(0)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    graph.capture_begin()  # a transfer or a wait now raises
    try:
        actual = on_gpu.build_batch().tensors
    finally:
        graph.capture_end()
    torch.testing.assert_close({name: x.cpu() for name, x in actual.items()}, expected)


def test_a_run_with_a_worker_stops_when_its_minutes_are_used(train, monkeypatch, capsys):
    monkeypatch.setattr(fit, "time", SimpleNamespace(monotonic=count(step=20).__next__))
    for _ in range(2):  # the second has no time left
        train("timed", minutes=1, workers=1, uses=2)
    assert [json.loads(x)["step"] for x in capsys.readouterr().out.splitlines()] == [3]


def test_bad_arguments_are_named(train, micro_bundle, light_bundle, tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="must be a light model"):
        train("paper", start_from=str(micro_bundle))
    with pytest.raises(InputError, match="other settings"):
        train("paper")
    with pytest.raises(ModelError, match="diverged"):
        train("wild", rate=1e30)
    with pytest.raises(InputError, match="once for each"):
        train("shares", share=[1, 2])
    with pytest.raises(InputError, match="not a directory"):
        command.main(tmp_path / "run", [tmp_path / "missing"])
    train("low-rank", steps=1)
    torch.save({"step": 1, "trained": {}}, tmp_path / "low-rank" / "checkpoint.pt")
    with pytest.raises(InputError, match=r"cannot be resumed.*--start-from"):
        train("low-rank")
    deeper = replace(PUBLISHED_SIZES["edge"], predictor=StackConfig(32, 2, 64))
    monkeypatch.setitem(PUBLISHED_SIZES, "edge", deeper)
    with pytest.raises(ModelError, match="other layer sizes"):
        train("deeper", start_from=str(light_bundle))
