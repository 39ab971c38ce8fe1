"""Checks every kernel, graph and the dispatcher on a real GPU, then times them. It works offline.

    python bench/gpu_check.py [SECTION ...] [--out FOLDER] [--deadline SECONDS]

Without the compiled module, it first builds that with the tools already installed. Sections run
in the order below, each in a process of its own, until the deadline. Every figure and failure is
appended to FOLDER/figures.jsonl as it comes, and a later run into that folder skips the sections
that are done.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = {
    "kernels": "each Triton kernel against its twin, and each stage against the recordings",
    "dispatcher": "every graph, the recorded cases, device inputs, threads, and a disturbed start",
    "masks": "base's and edge's masks against the CPU's, for a clip, an image and a stream",
    "shipped": "the shipped models' latency, in their default precision",
    "vitG": "ViT-G's latency in bf16 and in FP8",
    "stream": "how many objects hold 30 frames a second",
    "sizes": "the default model on a still, a long clip, 4K and a crowd",
    "tune": "candidate kernel settings, GELU epilogues and attention kernels",
    "baselines": "eager and transformers, and the device's time under GIL pressure",
    "ablations": "each optimisation taken out",
    "compiled": "the default model and ViT-G beside torch.compile; needs a longer --deadline",
    "tensorrt": "builds engines and runs the recorded cases, where TensorRT is installed",
}
_SECTION_SECONDS = 240  # so that one that hangs leaves time for the next
_COMPILING = ("compiled", "tensorrt")  # these take longer than that
_BUILD = ROOT / "build" / "gpu-check"
_TARGETS = (  # label, target, and the section, step and figure that answer it
    ("ViT-G bf16, ms", "70 or less", "vitG", "bf16", "runtime_ms"),
    ("ViT-G FP8, ms", "52 or less", "vitG", "fp8", "runtime_ms"),
    ("base, ms", "35 or less", "shipped", "base", "runtime_ms"),
    ("edge, ms", "", "shipped", "edge", "runtime_ms"),
    ("vitl-256, ms", "20 or less", "shipped", "vitl-256", "runtime_ms"),
    ("vitl-128, 8 objects, ms each", "4 or less", "shipped", "vitl-128", "runtime_ms"),
    ("objects at 30 frames a second", "32 or more", "stream", "vitl-128", "objects_at_30_fps"),
    (
        "p99 device time with the GIL hogged, over p50",
        "1.15 or less",
        "baselines",
        "vitG",
        "gil.ratio",
    ),
    ("ViT-G eager, ms", "", "baselines", "vitG", "baselines_ms.eager"),
    ("ViT-G transformers, ms", "", "baselines", "vitG", "baselines_ms.transformers"),
    ("ViT-G compiled, ms", "", "compiled", "vitG", "baselines_ms.compiled"),
)


class Figures:
    """A line for each: its section, step and name, and a `value` or a `failure`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "figures.jsonl"
        self._path.touch()

    def add(self, section: str, step: str, name: str, **outcome: Any) -> None:
        with self._path.open("a") as file:
            file.write(
                json.dumps({"section": section, "step": step, "name": name, **outcome}) + "\n"
            )
        print(f"  {step} {name}: {next(iter(outcome.values()))}", flush=True)

    def latest(self) -> list[dict[str, Any]]:
        """Of each section's last run."""
        runs: dict[str, list[dict[str, Any]]] = {}
        for line in map(json.loads, self._path.read_text().splitlines()):
            if line["name"] == "started":
                runs[line["section"]] = []
            runs.setdefault(line["section"], []).append(line)
        return [line for run in runs.values() for line in run]

    def failed(self) -> set[str]:
        return {line["section"] for line in self.latest() if "failure" in line}

    def passed(self) -> set[str]:
        return {
            line["section"] for line in self.latest() if line["name"] == "ended"
        } - self.failed()


def _environment() -> dict[str, str]:
    """A module built here comes last, so an installed one wins."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(_BUILD)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def build_native() -> None:
    """With the compiler alone: an offline machine may have neither CMake nor a build frontend."""
    module = _BUILD / "runtime" / "_native.so"
    sources = sorted(path for path in ROOT.glob("csrc/*/*") if path.parent.name != "cpu")
    if module.exists() and module.stat().st_mtime > max(x.stat().st_mtime for x in sources):
        return
    module.parent.mkdir(parents=True, exist_ok=True)
    includes = subprocess.check_output([sys.executable, "-m", "pybind11", "--includes"], text=True)
    compiler = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-O3",
        "-ffp-contract=off",
        "-fPIC",
        "-pthread",
        f"-I{ROOT / 'csrc'}",
    ]

    def compiled(source: Path) -> Path:
        out = _BUILD / f"{source.parent.name}_{source.stem}.o"
        subprocess.run(
            [*compiler, "-fvisibility=hidden", *includes.split(), "-c", source, "-o", out],
            check=True,
        )
        return out

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(compiled, [path for path in sources if path.suffix == ".cpp"]))
    subprocess.run([*compiler, "-shared", *parts, "-ldl", "-o", module], check=True)


def run_here(section: str, figures: Figures) -> None:
    """A step that fails costs only its own remaining figures."""
    from bench import gpu_sections

    for step, measure in gpu_sections.steps(section):
        try:
            for name, value in measure():
                failed = isinstance(value, Exception)
                figures.add(
                    section, step, name, **{"failure": repr(value)} if failed else {"value": value}
                )
        except Exception as error:
            traceback.print_exc()
            figures.add(section, step, "error", failure=repr(error))


def _run_apart(section: str, out: Path, seconds: float) -> None:
    print(f"== {section}: {SECTIONS[section]}", flush=True)
    figures, started = Figures(out), time.monotonic()
    figures.add(section, "", "started", value=time.strftime("%F %T"))
    command = [sys.executable, __file__, section, "--here", "--out", str(out)]
    with subprocess.Popen(command, env=_environment(), start_new_session=True) as child:
        try:
            failure = child.wait(seconds) and f"its process ended with status {child.returncode}"
        except subprocess.TimeoutExpired:
            failure = "it ran out of time"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with any compilers that it started
    if failure:
        figures.add(section, "", "error", failure=failure)
    figures.add(section, "", "ended", value=f"after {time.monotonic() - started:.0f} s")


def print_targets(figures: Figures) -> None:
    """The GPU table of docs/performance.md."""
    values = {(x["section"], x["step"], x["name"]): x.get("value") for x in figures.latest()}
    print("| | target | measured |\n|---|---|---|")
    for label, target, section, step, name in _TARGETS:
        value = values.get((section, step, name))
        print(f"| {label} | {target} | {'not measured' if value is None else f'{value:.4g}'} |")


def run_until(deadline: float, sections: list[str], out: Path) -> str | None:
    """Returns what went wrong, or was not reached."""
    figures = Figures(out)
    waiting = sections or [name for name in SECTIONS if name not in figures.passed()]
    while waiting and (left := deadline - time.monotonic()) > 0:
        section = waiting.pop(0)
        _run_apart(section, out, left if section in _COMPILING else min(left, _SECTION_SECONDS))
    print_targets(figures)
    lists = {"Failed": sorted(figures.failed()), "Not reached": waiting}
    return "\n".join(f"{label}: {' '.join(x)}" for label, x in lists.items() if x) or None


def _python(code: str, **options: Any) -> bool:
    return not subprocess.run(
        [sys.executable, "-c", code], env=_environment(), **options
    ).returncode


def main() -> None:
    listing = "\n".join(f"  {name:<12}{text}" for name, text in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default, all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-results")
    parser.add_argument("--deadline", type=float, default=560, help="seconds for all of it")
    parser.add_argument("--here", action="store_true", help="run one section in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    if arguments.here:
        sys.path.insert(0, str(ROOT))
        run_here(arguments.sections[0], Figures(arguments.out))
        return
    deadline = time.monotonic() + arguments.deadline
    if _BUILD.exists() or not _python("import runtime._native", capture_output=True):
        build_native()
    if not _python(
        "import sys; from runtime.backends.cuda import cuda_obstacle; sys.exit(cuda_obstacle())"
    ):
        sys.exit("Nothing was checked.")
    sys.exit(run_until(deadline, arguments.sections, arguments.out))


if __name__ == "__main__":
    main()
