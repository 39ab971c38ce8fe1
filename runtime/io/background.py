"""Background threads with bounded queues, for decoding and encoding."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_QUEUE_DEPTH = 4


@contextmanager
def _start_executor() -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(1, "occjepa-files")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def read_ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over `items` that a background thread prefetches.

    No item may be None. An exception is raised at the position of the item that caused it.
    """

    def iter_items() -> Iterator[T]:
        pending = deque(executor.submit(next, items, None) for _ in range(_QUEUE_DEPTH))
        while (item := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, items, None))
            yield item

    with _start_executor() as executor:
        yield iter_items()


@contextmanager
def write_behind(write: Callable[[T], None]) -> Iterator[Callable[[T], None]]:
    """Yield a function that queues an item for `write` on a background thread.

    Calls run in order and complete before the block exits. An exception from `write` is raised by a
    later call, or on exit.
    """
    pending: deque[Future[Any]] = deque()

    def submit(item: T) -> None:
        pending.append(executor.submit(write, item))
        if len(pending) > _QUEUE_DEPTH:
            pending.popleft().result()

    with _start_executor() as executor:
        yield submit
        for future in pending:
            future.result()
