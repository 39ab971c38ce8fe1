import time


def wait_until(predicate, timeout):
    """Poll `predicate` until it is true. Fail the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate is still false after {timeout} s"
        time.sleep(0.02)
