"""Resolves each extra with pip, offline, against a local index of metadata-only wheels.

The GPU packages have the requirements that their x86-64 Linux releases declare on one another.
Every other package has no requirements, and only the versions that pyproject.toml names.
"""

import json
import os
import sys
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT, python

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

# torch-tensorrt release -> the TensorRT release and the TensorRT distributions that it requires.
COMPILER_REQUIREMENTS = {
    "2.8": ("10.12", ["tensorrt", "tensorrt-cu12-libs"]),
    "2.9": ("10.13", ["tensorrt", "tensorrt-cu13"]),
    "2.10": ("10.14", ["tensorrt", "tensorrt-cu13"]),
    "2.11": ("10.15", ["tensorrt", "tensorrt-cu13"]),
    "2.12": ("10.16", ["tensorrt", "tensorrt-cu13"]),
    "2.13": ("11.0", ["tensorrt", "tensorrt-cu13"]),
    "2.14": ("11.1", ["tensorrt-cu13"]),
    "2.15": ("11.4", ["tensorrt-cu13"]),
}


def get_torch_requirements(release):
    """Release 2.10 is a CUDA 12 build, and later ones are CUDA 13 builds."""
    cuda_12 = {"2.8": [], "2.9": [], "2.10": ["cuda-bindings==12.9.4"]}
    return cuda_12.get(release, ["cuda-bindings>=13.0.3,<14"])


def iter_gpu_packages():
    """Yield (name, version, requirements). The newest torch and TensorRT have no compiler."""
    for release in [*COMPILER_REQUIREMENTS, "2.16"]:
        yield "torch", f"{release}.0", get_torch_requirements(release)
    for release, (tensorrt, names) in COMPILER_REQUIREMENTS.items():
        requirements = [f"torch=={release}.*", *(f"{name}=={tensorrt}.*" for name in names)]
        yield "torch-tensorrt", f"{release}.0", requirements
    yield "torch-tensorrt-rtx", "2.13.0", ["torch==2.13.*"]
    for release in [*(tensorrt for tensorrt, _ in COMPILER_REQUIREMENTS.values()), "11.5"]:
        variant = "tensorrt-cu12" if release == "10.12" else "tensorrt-cu13"
        yield "tensorrt", f"{release}.0", [f"{variant}=={release}.0"]
        yield variant, f"{release}.0", [f"{variant}-libs=={release}.0"]
        yield f"{variant}-libs", f"{release}.0", []
    for version in ("12.8.0", "12.9.4", "12.9.11", "13.5.1"):
        yield "cuda-bindings", version, []
        yield "cuda-python", version, [f"cuda-bindings~={version}"]


def format_metadata(name, version, requirements, extras=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    return "\n".join(lines + [f"Requires-Dist: {x}" for x in requirements]) + "\n"


def write_wheel(directory, name, version, requirements, extras=()):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        metadata = format_metadata(name, version, requirements, extras)
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    requirements = list(PROJECT["dependencies"])
    for extra, entries in EXTRAS.items():
        for entry in entries:
            specifier, _, marker = entry.partition(";")
            condition = f"({marker.strip()}) and " if marker else ""
            requirements.append(f"{specifier}; {condition}extra == '{extra}'")
    write_wheel(directory, PROJECT["name"], PROJECT["version"], requirements, EXTRAS)
    written_names = {PROJECT["name"]}
    for name, version, dependencies in iter_gpu_packages():
        write_wheel(directory, name, version, dependencies)
        written_names.add(name)
    for requirement in map(Requirement, requirements):
        if (name := canonicalize_name(requirement.name)) not in written_names:
            for version in [x.version for x in requirement.specifier] or ["1.0"]:
                write_wheel(directory, name, version, [])
    return directory


@pytest.fixture
def resolve(index, tmp_path):
    """Return a function that gives {name: version} of what pip would install."""
    venv.create(tmp_path, symlinks=True)
    site_packages = next(tmp_path.glob("lib/python*/site-packages"))

    def resolve_extra(extra, *requirements, installed_torch=None):
        if installed_torch:
            (directory := site_packages / f"torch-{installed_torch}.0.dist-info").mkdir()
            dependencies = get_torch_requirements(installed_torch)
            metadata = format_metadata("torch", f"{installed_torch}.0", dependencies)
            (directory / "METADATA").write_text(metadata)
        result = python(
            *("-m", "pip", "--python", tmp_path, "--isolated", "--disable-pip-version-check"),
            *("install", "--dry-run", "--quiet", "--report", "-"),
            *("--no-index", "--find-links", index, f"{PROJECT['name']}[{extra}]", *requirements),
            env={"PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": ""},
        )
        packages = [x["metadata"] for x in json.loads(result.stdout)["install"]]
        return {x["name"]: x["version"] for x in packages}

    return resolve_extra


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev", "tensorrt"}))
def test_extra_keeps_an_installed_cuda_12_torch(resolve, extra):
    versions = resolve(extra, installed_torch="2.10")
    assert "torch" not in versions and versions["cuda-bindings"] == "12.9.4"
    assert {canonicalize_name(Requirement(x).name) for x in EXTRAS[extra]} <= versions.keys()


def test_cuda_extra_selects_the_newest_torch_in_an_empty_environment(resolve):
    versions = resolve("cuda")
    assert (versions["torch"], versions["cuda-bindings"]) == ("2.16.0", "13.5.1")


def test_dev_extra_keeps_the_torch_that_the_makefile_installs(resolve):
    versions = resolve("dev", installed_torch="2.13")
    assert "torch" not in versions and {"cuda-bindings", "ray", "pytest"} <= versions.keys()


def test_tensorrt_extra_selects_the_newest_compiler(resolve):
    versions = resolve("tensorrt")
    assert versions["torch"] == versions["torch-tensorrt"] == "2.15.0"
    assert versions["tensorrt-cu13"] == "11.4.0" and "tensorrt-cu12" not in versions


@pytest.mark.parametrize(("release", "expected"), [("2.10", "10.14.0"), ("2.14", "11.1.0")])
def test_tensorrt_extra_keeps_torch_given_the_matching_compiler(resolve, release, expected):
    versions = resolve("tensorrt", f"torch-tensorrt=={release}.*", installed_torch=release)
    assert "torch" not in versions and versions["tensorrt-cu13"] == expected
