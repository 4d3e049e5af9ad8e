"""CUDA graph captures, through NVIDIA's own bindings, since PyCUDA knows nothing of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_MOVE_REFERENCE = 1  # CU_GRAPH_USER_OBJECT_MOVE
_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_deaths: dict[int, Any] = {}  # a flag for each capture


def capture_of(stream: int) -> int | None:
    """The number of the capture that a stream is in. Needs an active context."""
    if stream == 0:  # The default stream cannot be captured.
        return None
    error, status, capture, graph, *_ = _api().cuStreamGetCaptureInfo(stream)
    if int(error) or status != _api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    if int(capture) not in _deaths:
        _deaths[int(capture)] = _watch(graph)
    return int(capture)


def has_died(capture: int) -> bool:
    """Whether the graph and its executables are destroyed, and their last replays have ended."""
    return _deaths[capture].is_set


@contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread allocate and query without breaking a capture, as torch's allocator does."""
    api = _api()
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    error, previous = api.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if not int(error):
            api.cuThreadExchangeStreamCaptureMode(previous)


def _watch(graph: Any) -> Any:
    """A flag that the driver sets when the graph has died, or never if it cannot tell."""
    flag = import_module("qnet._engine").HostFlag()
    error, watcher = _api().cuUserObjectCreate(*flag.callback(), 1, _NO_DESTRUCTOR_SYNC)
    if not int(error):
        _api().cuGraphRetainUserObject(graph, watcher, 1, _MOVE_REFERENCE)
    return flag


def _api() -> Any:
    from cuda.bindings import driver

    return driver
