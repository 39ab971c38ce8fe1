"""A model as ONNX files: a whole pass in one graph, and each network by itself."""

import json
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from runtime.atomic import create_directory_atomically
from runtime.backends.choose import require_choice
from runtime.backends.network_spec import GRAPH_VERSION, KEPT, NetworkSpec, Port, kept_profile
from runtime.backends.precision import DTYPES
from runtime.errors import BackendError
from runtime.export.programs import export_program, specs_of
from runtime.export.whole_pass import WholePass, example_pass, pass_spec
from runtime.model.catalog import Model
from runtime.model.network import Network, build_network

OPSET = 20  # JetPack 6's TensorRT reads no Attention or RotaryEmbedding operator
PRECISIONS = ("fp32", "fp16", "bf16")
GRAPHS = ("pass", "networks")
_TEST_VECTOR = "test_vector.npz"
_EMBEDDED_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB, and the graph needs room too


def export_onnx(
    model: Model,
    folder: Path,
    precision: str = "fp32",
    report: Callable[[str], None] = lambda _: None,
    graphs: Collection[str] = ("networks",),
    fixed_shapes: bool = False,
) -> None:
    require_choice("precision", precision, PRECISIONS)
    for kind in graphs:
        require_choice("graphs to export", kind, GRAPHS)
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise BackendError(
            "ONNX export needs the extra: pip install '.[onnx]' (onnx and onnxscript)"
        )
    config, profile = model.config, kept_profile(model.config)
    manifest: dict[str, Any] = {
        "format": "occjepa-onnx",
        "graph_version": GRAPH_VERSION,
        "opset": OPSET,
        "precision": precision,
        "weights": model.digest,
        "licence": model.licence,
        "model": asdict(config),
    }
    with create_directory_atomically(folder) as draft:

        def described(name: str, spec: NetworkSpec) -> dict[str, Any]:
            return {
                "files": sorted(path.name for path in draft.glob(f"{name}.*")),
                "inputs": [_describe(port, profile) for port in spec.inputs],
                "outputs": [_describe(port, profile) for port in spec.outputs],
            }

        if "pass" in graphs:
            report("Running PyTorch for the test vector")
            vector: dict[str, Any] = example_pass(build_network(config, model.weights()))
            np.savez_compressed(draft / _TEST_VECTOR, **vector)
        network = build_network(config, model.weights(), DTYPES[precision])
        if "pass" in graphs:
            report("Exporting the whole pass")
            program = WholePass(network, fixed_shapes).exported()
            write_program(program, pass_spec(config), draft / "pass.onnx")
            extras = {"fixed_shapes": fixed_shapes, "test_vector": _TEST_VECTOR}
            manifest["pass"] = described("pass", pass_spec(config)) | extras
        if "networks" in graphs:
            manifest |= {"networks": {}, "mask_token": network.mask_token.tolist()}
            for name, spec in specs_of(network).items():
                report(f"Exporting the {name}")
                write_onnx(network, name, draft / f"{name}.onnx")
                manifest["networks"][name] = described(name, spec)
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def write_onnx(network: Network, name: str, path: Path) -> None:
    write_program(export_program(network, name), specs_of(network)[name], path)


def write_program(program: ExportedProgram, spec: NetworkSpec, path: Path) -> None:
    from onnxscript import optimizer

    with _quietly():
        exported = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=OPSET,
            input_names=[port.name for port in spec.inputs],
            output_names=[port.name for port in spec.outputs],
            optimize=False,  # its rewrites take x + 1e-9 for x, and so divide by zero
            verbose=False,
        )
        assert exported is not None
        optimizer.fold_constants(exported.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(exported.model)
    graph = exported.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    for value, port in zip(
        [*graph.inputs, *graph.outputs], spec.inputs + spec.outputs, strict=True
    ):
        if KEPT in port.shape and value.shape is not None:
            value.shape = value.shape.copy()
            value.shape[port.shape.index(KEPT)] = "kept_count"
    size = sum(x.const_value.nbytes for x in graph.initializers.values() if x.const_value)
    exported.save(path, external_data=size > _EMBEDDED_BYTES)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _describe(port: Port, profile: tuple[int, int, int]) -> dict[str, Any]:
    fields = {
        "name": port.name,
        "dtype": str(port.dtype).removeprefix("torch."),
        "shape": port.shape,
    }
    if KEPT not in port.shape:
        return fields
    return fields | {
        "profile": dict(zip(("min", "opt", "max"), map(port.shape_at, profile), strict=True))
    }
