"""The switch for debug mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_requests = 0  # One count for the process, because autograd runs backward on threads of its own.
is_on = False  # The latest answer of `is_debugging`, for code that runs at every launch.


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_debugging() -> bool:
    """Whether `debug_mode` or `QNET_DEBUG` asks for it."""
    global is_on
    is_on = _requests > 0 or is_switched_on("QNET_DEBUG")
    return is_on


@contextmanager
def debug_mode() -> Iterator[None]:
    """Within the block, guard every pool's new blocks and check every launch, as `QNET_DEBUG=1`."""
    global _requests
    _requests += 1
    is_debugging()
    try:
        yield
    finally:
        _requests -= 1
        is_debugging()
