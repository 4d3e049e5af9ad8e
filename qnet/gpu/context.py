"""Sharing torch's CUDA context and stream order with PyCUDA."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from qnet.errors import DeviceError

OLDEST_PYCUDA = (2025, 1, 2)
INSTALL_PYCUDA = (
    "With the CUDA toolkit's nvcc on the PATH, run: "
    f"pip install 'pycuda>={'.'.join(map(str, OLDEST_PYCUDA))}'"
)
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


def has_pycuda() -> bool:
    return find_spec("pycuda") is not None


@cache
def driver() -> Any:
    """`pycuda.driver`, initialised."""
    try:
        import pycuda
        import pycuda.driver
    except ImportError as error:
        raise DeviceError(f"PyCUDA cannot be imported ({error}). {INSTALL_PYCUDA}") from error
    if pycuda.VERSION < OLDEST_PYCUDA:
        raise DeviceError(f"PyCUDA {pycuda.VERSION_TEXT} is too old. {INSTALL_PYCUDA}")
    try:
        pycuda.driver.init()
    except pycuda.driver.Error as error:
        raise DeviceError(f"PyCUDA cannot reach a GPU ({error}). Run `qnet doctor`") from error
    return pycuda.driver


@cache
def architecture(device: torch.device) -> int:
    """The compute capability as one number, such as 90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def stream_handle(device: torch.device) -> int:
    """torch's current stream, without the cost of building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_default_stream(device: torch.device) -> bool:
    """Whether torch's work now goes to that device, and to its default stream."""
    index = device.index
    return torch._C._cuda_getDevice() == index and not torch._C._cuda_getCurrentRawStream(index)


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For captures. One serves all, since cuBLAS keeps a workspace for every stream it has seen."""
    return torch.cuda.Stream(device)


class _Activation:
    def __init__(self, device: torch.device) -> None:
        self._context = driver().Device(device.index).retain_primary_context()

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, *_: object) -> None:
        self._context.pop()


@cache
def activated(device: torch.device) -> AbstractContextManager[None]:
    """Make the context that torch uses current for PyCUDA, on this thread and for a block.

    It is never left pushed: backward runs on another thread, and PyCUDA would abort at exit.
    """
    return _Activation(device)


@cache
def _bridge(device: torch.device, foreign_handle: int) -> tuple[Any, torch.cuda.Stream]:
    """A stream that both libraries know, for the launches of one foreign stream."""
    stream = driver().Stream(_NON_BLOCKING)
    return stream, torch.cuda.ExternalStream(stream.handle, device)


def launch_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Yield a PyCUDA stream whose work is ordered as if it were on torch's current stream.

    PyCUDA can launch only on the default stream and on its own, so any other is bridged by events.
    """
    return activated(device) if stream_handle(device) == 0 else _bridged(device)


@contextmanager
def _bridged(device: torch.device) -> Iterator[Any]:
    with activated(device):
        current = torch.cuda.current_stream(device)
        stream, bridge = _bridge(device, current.cuda_stream)
        bridge.wait_stream(current)
        try:
            yield stream
        finally:
            current.wait_stream(bridge)
