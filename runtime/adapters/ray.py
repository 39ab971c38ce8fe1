"""Spreads a dataset over a Ray cluster, with one Engine in each worker."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from runtime.batch.dataset import Outcome, Sequence, run_sequence
from runtime.batch.job import Settings
from runtime.engine import Engine
from runtime.errors import BackendError, explain

_ATTEMPTS = 3  # a sequence that kills this many workers is reported, not retried for ever


class _Worker:
    def __init__(self, settings: Settings, backend: str, precision: str) -> None:
        self._settings, self._options = settings, (settings.model, backend, precision)
        self._engine: Engine | None = None

    def run(self, sequence: Sequence, overwrite: bool) -> Outcome:
        try:
            self._engine = self._engine or Engine(*self._options)
        except Exception as error:
            return Outcome(failure=explain(error) or repr(error))
        return run_sequence(self._engine, sequence, self._settings, overwrite)


def run_on_ray(
    sequences: list[Sequence],
    settings: Settings,
    overwrite: bool,
    backend: str,
    precision: str,
    address: str | None = None,
    workers: int | None = None,
) -> Iterator[tuple[Sequence, Outcome]]:
    """Yields each sequence as it ends. No address starts a local instance."""
    try:
        import ray
    except ImportError as error:
        raise BackendError("--ray needs the extra: pip install '.[ray]'") from error
    try:
        ray.init(
            address or "local",
            log_to_driver=False,
            **({} if address else {"include_dashboard": False}),
        )
    except (ConnectionError, ValueError) as error:
        raise BackendError(f"cannot reach Ray at {address}: {error}") from error
    try:
        count, needs = _layout(ray, backend, workers)
        actor = ray.remote(**needs)(_Worker)
        idle = [
            actor.remote(settings, backend, precision) for _ in range(min(count, len(sequences)))
        ]
        waiting, losses = deque(sequences), Counter[str]()
        running: dict[Any, tuple[Any, Sequence]] = {}
        while waiting or running:
            while idle and waiting:
                worker, sequence = idle.pop(), waiting.popleft()
                running[worker.run.remote(sequence, overwrite)] = worker, sequence
            (finished,), _ = ray.wait(list(running))
            worker, sequence = running.pop(finished)
            try:
                yield sequence, ray.get(finished)
            except ray.exceptions.RayError as error:
                ray.kill(worker)
                worker = actor.remote(settings, backend, precision)
                losses[sequence.name] += 1
                if losses[sequence.name] < _ATTEMPTS:
                    waiting.append(sequence)
                else:
                    cause = f"its worker died {_ATTEMPTS} times ({type(error).__name__})"
                    yield sequence, Outcome(failure=cause)
            idle.append(worker)
    finally:
        ray.shutdown()


def _layout(ray: Any, backend: str, workers: int | None) -> tuple[int, dict[str, float]]:
    """A worker for each GPU or, without any, for each machine; `workers` share what there is."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    use_gpus = backend != "cpu" and any(node.get("GPU") for node in nodes)
    sizes = [node["CPU"] for node in nodes if node.get("CPU")]
    units = int(sum(node.get("GPU", 0) for node in nodes)) if use_gpus else len(sizes)
    if not units:
        raise BackendError("the Ray cluster has no CPUs or GPUs to work with")
    count = workers or units
    each = -(-count // units)
    if use_gpus:
        # Ray sets a worker's thread count to its num_cpus, and the host stages use that count.
        cpus = min(node.get("CPU", 0) / (node["GPU"] * each) for node in nodes if node.get("GPU"))
        return count, {"num_gpus": 1 / each, "num_cpus": cpus // 1 or cpus}
    return count, {"num_cpus": min(sizes) // each or min(sizes) / each}
