"""As much of a Jetson as another machine can try: its install script, and Arm under emulation."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT


def run(*command, check=True, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def install(python, folder, torch_source):
    """With a torch 2.8 that is only this source."""
    (folder / "torch.py").write_text(torch_source)
    (info := folder / "torch-2.8.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0\n")
    environment = {"PYTHON": str(python), "PYTHONPATH": str(folder)}
    return run(ROOT / "scripts" / "install-jetson.sh", "--dry-run", check=False, **environment)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('libcudss.so.0: no such file')", "no such file\nRun: sudo scripts/"),
        ("raise ImportError('libnvpl_lapack_lp64_gomp.so.0')", "so.0\nRun: sudo scripts/"),
        ("raise OSError('an illegal instruction')", "import PyTorch: OSError: an illegal"),
        ("class version: cuda = None", "without CUDA"),
    ],
)
def test_the_script_says_what_is_wrong_with_torch(tmp_path, source, message):
    done = install(sys.executable, tmp_path, source)
    assert done.returncode == 1 and message in done.stderr


def run_library_script(directory, machine, ubuntu):
    """Run a copy whose /etc is `directory`, with fake commands that print their arguments."""
    (directory / "os-release").write_text(f'NAME="Ubuntu"\nVERSION_ID="{ubuntu}"\n')
    (directory / "ld.so.conf.d").mkdir()
    commands = {name: f'echo {name} "$@"' for name in ("apt-get", "curl", "ldconfig")}
    commands |= {"uname": f"echo {machine}", "dpkg": 'echo dpkg "$@"; [ "$1" != -s ]'}
    for name, source in commands.items():
        (directory / name).write_text(f"#!/bin/sh\n{source}\n")
        (directory / name).chmod(0o755)
    script = (ROOT / "scripts" / "install-jetson-libraries.sh").read_text()
    script = script.replace("/etc/", f"{directory}/")
    return run("bash", "-c", script, check=False, PATH=f"{directory}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("ubuntu", "repository", "packages", "cuda_major"),
    [
        ("22.04", "ubuntu2204/arm64", {"libopenblas0", "libcudss0-cuda-12"}, 12),
        ("24.04", "ubuntu2404/sbsa", {"libnvpl-lapack0", "libcudss0-cuda-13"}, 13),
    ],
)
def test_library_script_selects_packages_by_jetpack(
    tmp_path, ubuntu, repository, packages, cuda_major
):
    result = run_library_script(tmp_path, "aarch64", ubuntu)
    assert result.returncode == 0, result.stderr
    assert f"/{repository}/cuda-keyring" in result.stdout and packages <= set(result.stdout.split())
    assert result.stdout.endswith("ldconfig\ndpkg --purge cuda-keyring\n")
    assert f"/libcudss/{cuda_major}\n" in (tmp_path / "ld.so.conf.d/occjepa.conf").read_text()


@pytest.mark.parametrize(("machine", "ubuntu"), [("x86_64", "24.04"), ("aarch64", "20.04")])
def test_library_script_rejects_other_systems(tmp_path, machine, ubuntu):
    result = run_library_script(tmp_path, machine, ubuntu)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"got version '{ubuntu}' on {machine}" in result.stderr


@pytest.mark.slow
def test_the_script_raises_jetpacks_numpy_and_keeps_its_torch(tmp_path):
    python = shutil.which("python3.10")
    if not python or run(python, "-m", "venv", tmp_path / "venv", check=False).returncode:
        pytest.skip("there is no Python 3.10, which is JetPack 6.2's")
    run(python := tmp_path / "venv/bin/python", "-m", "pip", "install", "numpy==1.21.5")
    done = install(python, tmp_path, "class version: cuda = '12.6'")
    assert done.returncode == 0, done.stderr[-3000:]
    planned = done.stdout.rpartition("Would install")[2].split()
    assert "numpy-1.26.4" in planned and not any(x.startswith("torch") for x in planned)
    assert any(x.startswith("cuda-bindings-12.") for x in planned)


@pytest.mark.slow
def test_the_native_code_builds_for_arm_and_passes_its_tests_there(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not all(map(shutil.which, (compiler, emulator, "cmake"))):
        pytest.skip("it needs Debian's cmake, g++-aarch64-linux-gnu and qemu-user")
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CROSSCOMPILING_EMULATOR": f"{emulator};-L;/usr/aarch64-linux-gnu",
        "OCCJEPA_TESTS": "ON",
        "OCCJEPA_STRICT": "ON",
    }
    run("cmake", "-S", ROOT, "-B", tmp_path, *(f"-D{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", tmp_path)
    assert "100% tests passed" in run("ctest", "--test-dir", tmp_path, "--output-on-failure").stdout

    # The Python module's own sources have no tests that run without PyTorch, so they only compile.
    includes = sysconfig.get_path("include"), pytest.importorskip("pybind11").get_include()
    flags = ["-std=c++17", "-fopenmp", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]
    flags += [f"-isystem{folder}" for folder in includes]
    flags.append(f"-I{ROOT / 'csrc'}")
    others = "bindings/*.cpp", "cpu/*.cpp"
    for source in (x for pattern in others for x in (ROOT / "csrc").glob(pattern)):
        run(compiler, *flags, "-c", source, "-o", tmp_path / "part.o")
