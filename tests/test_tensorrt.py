"""Building, checking, storing and running engines, against a stand-in that really computes."""

import inspect
import json
import re
import sys
from dataclasses import replace
from unittest import mock

import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import runtime
from runtime.backends import plan_store, tensorrt
from runtime.backends.choose import load_backend
from runtime.backends.gpu import Gpu
from runtime.backends.network_spec import network_names
from runtime.backends.plan_reference import sampled_logits
from runtime.cli import doctor
from runtime.cli.main import app
from runtime.export import compile as compiler
from runtime.export import timing
from runtime.export.build import build_plans
from runtime.export.onnx_files import write_program
from runtime.export.plan_check import in_fp32
from runtime.export.programs import export_program, specs_of
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.network import build_network, random_weights
from tests.support import assert_same_track, moving_discs, python, stub_tensorrt


@pytest.fixture(scope="module")
def model(micro_bundle):
    return Bundle.open(micro_bundle)


def batching_plans(model, folder, *names):
    network, names = (
        build_network(model.config, model.weights()),
        names or network_names(model.config),
    )
    for name in names:
        write_program(export_program(network, name, 2), specs_of(network)[name], folder / name)
    return {name: (folder / name).read_bytes() for name in names}


@pytest.fixture(scope="module")
def plans(model, tmp_path_factory):
    return batching_plans(model, tmp_path_factory.mktemp("plans"))


@pytest.fixture
def seconds(monkeypatch):
    """What timing each backend will find."""
    found = {"tensorrt": 0.002, "cuda": 0.003}
    monkeypatch.setattr(timing, "seconds_a_window", lambda backend: found[backend.name])
    return found


@pytest.fixture
def stand_in(gpu, seconds, tmp_path, monkeypatch):
    """What the compiler will return for each network."""
    results = {}
    monkeypatch.setenv("OCCJEPA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "tensorrt", stub_tensorrt.module())
    monkeypatch.setattr(compiler, "import_compiler", lambda: None)
    monkeypatch.setattr(compiler, "compile_network", lambda _, name, *__: results[name])
    return results


@pytest.fixture
def compiled(stand_in, plans):
    stand_in.update(plans)
    return stand_in


def occjepa(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False).output


def test_built_engines_run_in_the_graphs_without_the_bundles_weights(
    compiled, micro_bundle, monkeypatch
):
    options = "--model", micro_bundle, "--precision", "fp32"
    assert f"occjepa build --model {micro_bundle}" in occjepa("doctor", *options)
    assert load_backend(Bundle.open(micro_bundle), "auto", "fp32", None).name == "cuda"
    assert "2.0 ms on tensorrt, 3.0 ms on cuda, so auto uses tensorrt" in occjepa("build", *options)
    assert "uses TensorRT" in occjepa("doctor", *options)

    clip = moving_discs(26, 2)
    with runtime.Engine(micro_bundle, "cpu", "fp32") as engine:
        wanted = engine.segment(*clip)
    monkeypatch.delattr(Bundle, "weights")
    (contexts := stub_tensorrt.IExecutionContext.made).clear()
    with runtime.Engine(micro_bundle) as engine, engine.record_jobs() as jobs:
        assert (engine.backend, engine.precision) == ("tensorrt", "fp32")
        for key, track in engine.segment(*clip).items():
            assert_same_track(track, wanted[key])
    assert max(len(job.token_counts) for job in jobs) == 2
    # Two batch sizes of three buckets and two fixed networks, whatever the lanes; two for checks.
    assert sum(x._captured for x in contexts) == 2 * (3 + 2) >= len(contexts) - 2
    assert len({x._scratch for x in contexts}) == 1


def test_auto_takes_the_backend_that_was_faster(compiled, seconds, model):
    seconds["cuda"] = 0.001
    build_plans(model, "fp32")
    for asked, taken in (("auto", "cuda"), ("tensorrt", "tensorrt")):
        assert load_backend(model, asked, "fp32", None).name == taken


def test_start_up_holds_the_engines_against_pytorch(compiled, model, monkeypatch):
    """As after a change of driver, the same files compute something else."""
    build_plans(model, "fp32")
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *x: [1.01 * y for y in run(*x)])
    with pytest.raises(runtime.BackendError, match=r"differ from PyTorch's .* Rebuild"):
        runtime.Engine(model, "tensorrt")


def test_an_engine_that_mixes_up_its_windows_is_refused(compiled, model, monkeypatch):
    run = onnxruntime.InferenceSession.run

    def repeat_the_first(session, names, feed):
        outputs = run(session, names, feed)
        return [x[:1].repeat(len(x), 0) for x in outputs] if "grid" in feed else outputs

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", repeat_the_first)
    with pytest.raises(runtime.BackendError, match=r"predictor .* in 2 windows differs"):
        build_plans(model, "fp32")


def test_the_reference_is_fp32_arithmetic_on_weights_that_stay_half(light_bundle):
    model = Bundle.open(light_bundle)
    half = build_network(model.config, model.weights(), torch.float16)
    wide = build_network(model.config, half.named_parameters())
    got, wanted = (sampled_logits(x, model.config) for x in (in_fp32(half), wide))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert half.encoder.embed.weight.dtype == torch.float16


def test_auto_builds_no_bf16_engines_on_an_orin(gpu, model):
    converted = replace(model, config=replace(model.config, precisions=("bf16", "fp16", "fp32")))
    device, chosen = Gpu(), []
    for device.capability, asked in (((8, 6), "auto"), ((8, 7), "auto"), ((8, 7), "bf16")):
        store = tensorrt.plan_store(stub_tensorrt.module(), converted, asked, device)
        chosen.append(store.key.precision)
    assert chosen == ["bf16", "fp16", "bf16"]


def test_an_engine_that_ignores_its_padding_mask_is_refused(compiled, model, tmp_path, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    with monkeypatch.context() as patch:
        name = "torch.nn.functional.scaled_dot_product_attention"
        patch.setattr(name, lambda q, k, v, _, scale: attend(q, k, v))
        compiled.update(batching_plans(model, tmp_path, "encoder"))
    with pytest.raises(runtime.BackendError, match="encoder at 6 kept tokens differs"):
        build_plans(model, "fp32")
    with pytest.raises(runtime.BackendError, match="no TensorRT engines are built"):
        runtime.Engine(model, "tensorrt", "fp32")


def test_engines_of_the_wrong_form_are_refused(compiled, model, monkeypatch):
    with pytest.raises(runtime.BackendError, match=r"is not torch\.bfloat16"):
        build_plans(model, "bf16", largest_batch=1)
    with pytest.raises(runtime.InputError, match="batch must be one of 1, 2, 4, 8"):
        build_plans(model, "fp32", largest_batch=3)
    with monkeypatch.context() as patch, pytest.raises(runtime.BackendError, match="profile"):
        patch.setattr(stub_tensorrt.ICudaEngine, "most_kept", 16)
        build_plans(model, "fp32")
    for plan, message in [(compiled["predictor"], "other tensors"), (b"foreign", "cannot load")]:
        compiled["head"] = plan
        with pytest.raises(runtime.BackendError, match=message):
            build_plans(model, "fp32")


@pytest.mark.parametrize(
    "change", ["TensorRT 10.3.0", "graph version", "weights", "GPU Stub", "damaged"]
)
def test_stale_and_damaged_engines_are_named(compiled, model, change, tmp_path, monkeypatch):
    bundle = tmp_path / "my model"
    write_bundle(bundle, model.config, model.weights())
    folder = build_plans(Bundle.open(bundle), "fp32")
    if change == "damaged":
        (folder / "head.engine").write_bytes(compiled["head"][:-1])
    elif change == "weights":
        bundle.rename(tmp_path / "old")
        write_bundle(bundle, model.config, random_weights(model.config, seed=1))
    elif change == "GPU Stub":
        monkeypatch.setattr("runtime.backends.gpu.Gpu._attribute", lambda *_: 8)
    elif change == "graph version":
        monkeypatch.setattr(plan_store, "GRAPH_VERSION", 0)
    else:
        monkeypatch.setitem(sys.modules, "tensorrt", stub_tensorrt.module("11.0.0"))
    message = f"{change}.*occjepa build --model '{re.escape(str(bundle))}' --precision fp32"
    with pytest.raises(runtime.BackendError, match=message):
        runtime.Engine(bundle, "tensorrt")
    with pytest.warns(UserWarning, match=message):
        assert load_backend(Bundle.open(bundle), "auto", "fp32", None).name == "cuda"


def test_without_tensorrt_the_error_says_what_to_install(model, monkeypatch):
    for module in (None, stub_tensorrt.module("8.6.1")):
        monkeypatch.setitem(sys.modules, "tensorrt", module)
        for call in (lambda: runtime.Engine(model, "tensorrt"), lambda: build_plans(model)):
            with pytest.raises(runtime.BackendError, match=r"pip install '\.\[tensorrt\]'"):
                call()


@pytest.mark.parametrize(
    "expected",
    [
        {"use_explicit_typing": True},
        {"use_explicit_typing": True, "attn_bias_is_causal": False},
        {"attn_bias_is_causal": False},
    ],
)
def test_compile_passes_only_the_options_in_the_signature(model, tmp_path, monkeypatch, expected):
    torch_tensorrt = mock.Mock()
    convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
    convert.return_value = b"plan"
    convert.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in expected]
    )
    monkeypatch.setattr(compiler, "import_compiler", lambda: torch_tensorrt)
    monkeypatch.setattr(compiler, "register_converter", lambda: None)
    monkeypatch.setattr(compiler, "export_program", lambda *_: None)
    network = build_network(model.config, model.weights())
    assert compiler.compile_network(network, "encoder", tmp_path / "timing", 0, 1, 1) == b"plan"
    for name in ("use_explicit_typing", "attn_bias_is_causal"):
        assert convert.call_args.kwargs.get(name) is expected.get(name)


@pytest.mark.parametrize(
    ("torch_version", "installed", "expected"),
    [
        ("2.11.0+cu130", None, "not installed; torch 2.11 needs torch-tensorrt==2.11.*"),
        ("2.8.0a0+nv25.6", "2.15.0", "2.15.0; torch 2.8 needs torch-tensorrt==2.8.*"),
        ("2.12.0", "2.12.1", "2.12.1"),
    ],
)
def test_doctor_prints_the_matching_torch_tensorrt(
    stand_in, micro_bundle, tmp_path, monkeypatch, torch_version, installed, expected
):
    if installed:
        (directory := tmp_path / f"torch_tensorrt-{installed}.dist-info").mkdir()
        (directory / "METADATA").write_text(f"Name: torch-tensorrt\nVersion: {installed}\n")
        monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", torch_version)
    output = occjepa("doctor", "--model", micro_bundle)
    rows = {line[:18].strip(): line[18:] for line in output.splitlines()}
    assert rows["torch-tensorrt"] == expected
    assert ("install 'torch-tensorrt==" in rows["Next step"]) == ("needs" in expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("__version__ = '11.4.0.106'", "11.4.0.106"),
        ("raise OSError('no libnvinfer.so.11')", "cannot be imported: no libnvinfer.so.11"),
        ("raise ModuleNotFoundError(name='tensorrt')", "not installed"),
    ],
)
def test_doctor_reads_the_tensorrt_version_from_the_module(tmp_path, source, expected):
    (tmp_path / "tensorrt.py").write_text(source)
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
        sys.modules.pop("tensorrt", None)
        assert doctor.get_tensorrt_version() == expected


def test_the_stand_in_has_the_real_bindings_names_and_arguments():
    real = pytest.importorskip("tensorrt_rtx")
    for kind in ("DataType", "TensorIOMode", "ExecutionContextAllocationStrategy"):
        assert (
            getattr(stub_tensorrt, kind).__members__.keys()
            <= getattr(real, kind).__members__.keys()
        )
    assert hasattr(real.Logger, "WARNING")
    assert hasattr(real.ICudaEngine, "num_io_tensors") and hasattr(
        real.ICudaEngine, "device_memory_size_v2"
    )
    for kind in ("Runtime", "ICudaEngine", "IExecutionContext"):
        for name, method in inspect.getmembers(getattr(stub_tensorrt, kind), inspect.isfunction):
            if not name.startswith("_"):
                overloads = re.findall(
                    rf"{name}\((self:.*)\) ->", getattr(getattr(real, kind), name).__doc__
                )
                arguments = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
                assert list(inspect.signature(method).parameters) in arguments, name


def rtx_build(*arguments):
    pytest.importorskip("tensorrt_rtx")
    lines = python("tests/support/rtx_build.py", *arguments).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def assert_half_products(engine, in_fp32):
    """`in_fp32` counts the small products that each network does in fp32 on purpose."""
    half = "HALF" if engine["precision"] == "fp16" else "BF16"
    others = {name: types for name, types in engine["products"].items() if types != [half]}
    assert list(others.values()) == [["FLOAT"]] * in_fp32.get(engine["network"], 0), others
    assert len(engine["products"]) > 4 and engine["norm_types"] == ["FLOAT"]
    assert engine["tensors"][0][2] == half


@pytest.mark.slow
def test_tensorrt_rtx_builds_every_network_whole(micro_bundle):
    *engines, failure = rtx_build(micro_bundle, "fp16", "bf16", "fp8", "unbuildable")
    built = {(x["precision"], x["network"]): x for x in engines}
    assert len(built) == 7 and built["fp8", "encoder"]["quantize"] == 8
    for (_, network), engine in built.items():
        assert_half_products(engine, {"head": 1})
        assert engine["bytes"] > 100_000 and engine["workspace"] == 1 << 30
        assert engine["attention"] == {"encoder": 4, "predictor": 1, "head": 0}[network]
        varying = [name for name, shape, _ in engine["tensors"] if -1 in shape]
        assert varying == (["kept_rows", "kept", "output1"] if network == "encoder" else [])
    assert re.match("TensorRT could not build the predictor: .*no tactic fits", failure["error"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "in_fp32"),
    [("micro_bundle", {"head": 1}), ("light_bundle", {"observer": 1, "head": 2})],
)
def test_tensorrt_rtx_builds_them_for_batches(bundle, in_fp32, request):
    model = Bundle.open(request.getfixturevalue(bundle))
    built = rtx_build(model.folder, "fp16x8")
    assert [x["network"] for x in built if x["bytes"]] == network_names(model.config)
    for engine in built:
        assert_half_products(engine, in_fp32)
        assert all(shape[0] == -1 for _, shape, _ in engine["tensors"])


@pytest.mark.slow
def test_a_light_models_batches_pass_the_check(stand_in, light_bundle, tmp_path, monkeypatch):
    model = Bundle.open(light_bundle)
    monkeypatch.setattr(stub_tensorrt.ICudaEngine, "most_kept", model.config.tokens)
    monkeypatch.setattr(stub_tensorrt.ICudaEngine, "most_batch", 4)
    stand_in.update(batching_plans(model, tmp_path))
    manifest = build_plans(model, "fp32", largest_batch=4) / "manifest.json"
    errors = json.loads(manifest.read_text())["checked"]
    assert sum("in 4 windows" in x for x in errors) == 4 and max(errors.values()) < 1e-4
