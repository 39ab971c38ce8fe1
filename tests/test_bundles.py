import hashlib
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import runtime
from runtime.export.checkpoint import Checkpoint, LazyTensors
from runtime.export.convert import convert
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.catalog import find_model, shipped_models
from runtime.model.config import PUBLISHED_SIZES
from runtime.model.network import empty_network
from tests.support import REFERENCE, ROOT, assert_same_track, moving_discs

BACKBONE, ADAPTER = REFERENCE / "backbone.pt", REFERENCE / "adapter.pt"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_conversion_never_runs_pickled_code(tmp_path):
    torch.save({"target_encoder": Payload(tmp_path / "ran")}, tmp_path / "bad.pt")
    with pytest.raises(runtime.ModelError, match="could run code"):
        convert(tmp_path / "bad.pt", ADAPTER, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.pt"]


def test_files_that_do_not_fit_are_named_and_leave_nothing(tmp_path):
    adapter = torch.load(ADAPTER, weights_only=True)
    adapter["B2_lora_ft"]["lora"]["blocks.40.attn.qkv.lora_A"] = torch.zeros(16, 128)
    torch.save(adapter, tmp_path / "deeper.pt")
    torch.save({"ema_encoder": {}}, tmp_path / "distilled.pt")
    (tmp_path / "cut.pt").write_bytes(BACKBONE.read_bytes()[:100_000])
    with (
        zipfile.ZipFile(BACKBONE) as old,
        zipfile.ZipFile(tmp_path / "zip.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.save({"C_lora": {"head": {}, "T": None, "lora": {}}}, tmp_path / "ablated.pt")
    for backbone, adapter, message in [
        (tmp_path / "zip.pt", ADAPTER, "repacked"),
        (BACKBONE, tmp_path / "deeper.pt", "no layer for blocks.40"),
        (tmp_path / "distilled.pt", ADAPTER, "distilled"),
        (tmp_path / "cut.pt", ADAPTER, "cannot read"),
        (tmp_path / "absent.pt", ADAPTER, "No such file"),
        (ADAPTER, BACKBONE, "not a V-JEPA 2.1 backbone"),
        (BACKBONE, BACKBONE, "not an OccJEPA adapter"),
        (BACKBONE, tmp_path / "ablated.pt", "variant C_lora, which has no predictor"),
    ]:
        with pytest.raises(runtime.ModelError, match=message):
            convert(backbone, adapter, tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 5


def test_views_types_and_state_dicts_are_read_as_torch_reads_them(tmp_path):
    shared = torch.arange(24.0).view(4, 6)
    tensors = torch.nn.Linear(2, 3).bfloat16().state_dict()
    tensors.update(whole=shared, view=shared.T[1:, ::2], scalar=torch.tensor(2.5).half())
    torch.save({"epoch": 3, "step": torch.tensor(7), "model": tensors}, tmp_path / "a.pt")
    checkpoint = Checkpoint(tmp_path / "a.pt")
    got = dict(LazyTensors(checkpoint, checkpoint.contents["model"]))
    torch.testing.assert_close(got, dict(tensors), atol=0, rtol=0)


def test_conversion_does_not_overwrite(toy_bundle):
    with pytest.raises(runtime.InputError, match="not empty"):
        convert(BACKBONE, ADAPTER, toy_bundle)


def flip_a_bit(folder):
    path = folder / "weights-01.safetensors"
    stored = bytearray(path.read_bytes())
    stored[-5000] ^= 1
    path.write_bytes(stored)


def edit(**changes):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text())
        for key, value in changes.items():
            (config if key in config else config["model"])[key] = value
        (folder / "config.json").write_text(json.dumps(config))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "checksum"),
        (lambda folder: (folder / "weights-01.safetensors").unlink(), "cannot read"),
        (lambda folder: (folder / "config.json").write_text("{"), "does not describe"),
        (lambda folder: (folder / "config.json").write_text("{}"), "no 'format'"),
        (edit(version=5), "newer occjepa-runtime"),
        (edit(files={"../other.safetensors": ""}), "outside its folder"),
        (edit(crop_size=100), "crop size"),
        (edit(window=23), "window"),
        (edit(crop_rule="newer"), "crop rule"),
        (edit(precisions=["int4"]), "precision"),
        (edit(levels=[5, 11]), "tensor"),
    ],
)
def test_a_damaged_bundle_is_named(toy_bundle, tmp_path, damage, message):
    damage(shutil.copytree(toy_bundle, tmp_path / "copy"))
    with pytest.raises(runtime.ModelError, match=message):
        runtime.Engine(tmp_path / "copy")


def test_a_config_saved_on_windows(toy_bundle, tmp_path):
    path = shutil.copytree(toy_bundle, tmp_path / "copy") / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Bundle.open(path.parent).digest == Bundle.open(toy_bundle).digest


@pytest.mark.parametrize(
    ("bundle", "version", "fields"),
    [
        ("toy_bundle", 1, {"family": "vjepa2.1"}),
        ("toy_bundle", 2, {"family": "vjepa2.1", "steady": False}),
        ("micro_bundle", 2, {"family": "vjepa2", "steady": True}),
    ],
)
def test_an_earlier_bundle_computes_the_same_and_keeps_its_engines(
    request, bundle, version, fields, tmp_path
):
    new = request.getfixturevalue(bundle)
    path = shutil.copytree(new, tmp_path / "copy") / "config.json"
    stored = json.loads(path.read_text())
    sizes = "crop_size", "encoder", "predictor", "levels"
    model = {name: stored["model"][name] for name in sizes} | {"auto_recrop": False} | fields
    path.write_text(json.dumps(stored | {"version": version, "model": model}))
    covered = {name: value for name, value in model.items() if (name, value) != ("steady", False)}
    digest = hashlib.sha256(json.dumps([covered, stored["files"], None], sort_keys=True).encode())
    assert Bundle.open(path.parent).digest == Bundle.open(new).digest == digest.hexdigest()
    assert Bundle.open(path.parent).config == Bundle.open(new).config
    with (
        runtime.Engine(path.parent, "cpu", "fp32") as old,
        runtime.Engine(new, "cpu", "fp32") as engine,
    ):
        assert_same_track(*(x.segment(*moving_discs(5))[1] for x in (old, engine)))


@pytest.mark.parametrize("flag", ["steady", "auto_recrop"])
def test_a_flag_given_as_text_is_named(toy_bundle, tmp_path, flag):
    path = shutil.copytree(toy_bundle, tmp_path / "copy") / "config.json"
    stored = json.loads(path.read_text())
    sizes = {
        name: stored["model"][name] for name in ("crop_size", "encoder", "predictor", "levels")
    }
    model = sizes | {"family": "vjepa2.1", flag: "no"}
    path.write_text(json.dumps(stored | {"version": 2, "model": model}))
    with pytest.raises(runtime.ModelError, match=f"{flag} is 'no'"):
        runtime.Engine(path.parent)


def test_every_field_that_changes_a_model_changes_its_digest(micro_bundle):
    bundle = Bundle.open(micro_bundle)
    changes = {
        "window": 8,
        "rotary": "paired",
        "bridge": "mlp",
        "crop_rule": "paper",
        "steadying": "none",
    }
    others = [replace(bundle, config=replace(bundle.config, **{k: x})) for k, x in changes.items()]
    assert len({x.digest for x in (bundle, *others)}) == 6


@pytest.mark.parametrize(
    ("size", "published", "unused"),
    [("vitG", 1_845_216_768, 1664 * 771), ("vitg", 1_013_267_968, 1408 * 771)],
)
def test_published_sizes(size, published, unused):
    """Less the image embedding and the two modality embeddings."""
    encoder = empty_network(PUBLISHED_SIZES[size]).encoder
    ours = sum(x.numel() for name, x in encoder.named_parameters() if not name.startswith("bridge"))
    assert ours == published - unused


def test_shipped_models_are_small_and_self_contained_or_pinned():
    assert shipped_models() == ["base", "edge", "vitl-128", "vitl-256"]
    for name in shipped_models():
        model = find_model(name)
        byte_count = sum(path.stat().st_size for path in (ROOT / "runtime/models" / name).iterdir())
        assert model.licence == ("MIT" if name == "edge" else "CC-BY-NC-4.0")
        if model.config.observer:
            assert byte_count < 51e6 and model.backbone is model.image_backbone is None
        else:
            assert byte_count < 8e6 and len(model.backbone.revision) == 40


@pytest.mark.parametrize("shape", [(128, 192), (64, 64, 3, 3)])
def test_int8_storage_is_as_documented_and_within_half_a_step(micro_bundle, tmp_path, shape):
    torch.manual_seed(0)
    groups = torch.randn(shape).view(-1, 64)
    groups *= torch.logspace(-2, 2, len(groups))[:, None]
    groups[5] = 0
    tensors = {
        "matrix": groups.view(shape),
        "vector": torch.randn(20000),
        "odd": torch.randn(129, 129),
    }
    write_bundle(tmp_path, Bundle.open(micro_bundle).config, tensors.items(), quantize=True)
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 4
    stored = safetensors.numpy.load_file(tmp_path / "weights-01.safetensors")
    assert (stored["matrix"].dtype, stored["matrix.scale"].dtype) == (np.int8, np.float16)
    expected = stored["matrix"].reshape(-1, 64) * stored["matrix.scale"][:, None].astype(np.float32)
    loaded = dict(Bundle.open(tmp_path).weights())
    np.testing.assert_array_equal(loaded.pop("matrix"), expected.reshape(shape))
    half_step = groups.abs().amax(1, keepdim=True) / 254
    assert ((torch.from_numpy(expected) - groups).abs() <= 1.01 * half_step).all()
    del tensors["matrix"]
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)


def test_a_bundle_without_int8_stays_at_version_3(toy_bundle):
    assert json.loads((toy_bundle / "config.json").read_text())["version"] == 3


def test_a_damaged_download_is_named(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"half")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "model.safetensors"
    )
    with pytest.raises(runtime.ModelError, match=r"damaged.*download it again"):
        runtime.Engine("vitl-128")
