"""Downloads from the Hugging Face Hub that fail quickly, with a one-line error."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from runtime.errors import ModelError

T = TypeVar("T")
_CONNECTION_TIMEOUT_SECONDS = 5
_SOCKET_TIMEOUT_SECONDS = 120  # Ends a request that outlives the connection check.


def load_from_hub(load: Callable[..., T], description: str) -> T:
    """Return `load(local_files_only=...)` from the cache if possible, otherwise from the Hub.

    `load` must raise OSError on a cache miss. A failure raises a ModelError that names
    `description` and the root cause.
    """
    try:
        with suppress(OSError):
            return load(local_files_only=True)
        _check_connection()
        with _suppress_retry_warnings():
            return load(local_files_only=False)
    except Exception as error:  # The Hub's errors share no base class with its HTTP client's.
        raise ModelError(
            f"could not download {description} from Hugging Face ({_format_root_cause(error)}). "
            "Check the network and the free disk space, or set HF_HOME to a cache that holds it"
        ) from error


def _check_connection() -> None:
    """Raise unless the endpoint sends any HTTP response. The Hub client would retry for 23 s."""
    from huggingface_hub import constants, get_session

    timeout = int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or _CONNECTION_TIMEOUT_SECONDS)
    endpoint = constants.ENDPOINT
    response: Future[object] = Future()

    def send_request() -> None:
        try:
            response.set_result(get_session().head(endpoint, timeout=_SOCKET_TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    # The client's timeout excludes DNS resolution, and restarts for each of the host's addresses.
    # An executor would join its thread at exit, so this is a daemon thread.
    threading.Thread(target=send_request, name="occjepa-hub", daemon=True).start()
    if not wait([response], timeout).done:
        raise TimeoutError(
            f"no response from {endpoint} in {timeout} s; HF_HUB_ETAG_TIMEOUT sets this timeout"
        )
    response.result()


@contextmanager
def _suppress_retry_warnings() -> Iterator[None]:
    """Hide the Hub client's warnings, unless the user has changed its verbosity."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def _format_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost cause. The outer errors hold only generic advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
