"""What a pool needs from the memory under it, and that interface on host memory."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from qnet.errors import ArgumentError

_ALIGNMENT = 256  # as on a GPU

Fence = Callable[[], bool]  # Tells, without waiting, whether some work is over.


class Queue(NamedTuple):
    """Where work goes now. A block that is released can be reused at once in the same queue."""

    stream: int = 0
    capture: int | None = None  # which CUDA graph is being recorded


DEFAULT_QUEUE = Queue()


class Allocation(NamedTuple):
    address: int
    handle: Any


class Span:
    """Bytes at an address. A tensor made from a span keeps the span alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.interface = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


class Backend(Protocol):
    device: torch.device

    def allocate(self, nbytes: int) -> Allocation:
        """Raises `MemoryError` if there is no room."""

    def free(self, allocation: Allocation) -> None:
        """Waits for any queued work that uses the memory."""

    def current_queue(self) -> Queue: ...

    def is_default_queue(self) -> bool:
        """Whether that is the current one, found more quickly."""

    def fence(self, queue: Queue) -> Fence:
        """Passes when the work that is in a stream now is done, or when a graph has died."""

    def synchronize(self) -> None:
        """Wait for every stream."""

    def empty_torch_cache(self) -> None: ...

    def as_tensor(self, span: Span) -> torch.Tensor: ...


class HostBackend:
    device = torch.device("cpu")

    def allocate(self, nbytes: int) -> Allocation:
        try:
            array = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except ValueError:  # More than any address space holds.
            raise MemoryError from None
        return Allocation(array.ctypes.data + -array.ctypes.data % _ALIGNMENT, array)

    def free(self, allocation: Allocation) -> None:
        """NumPy frees the array with its last reference."""

    def current_queue(self) -> Queue:
        return DEFAULT_QUEUE

    def is_default_queue(self) -> bool:
        return True

    def fence(self, queue: Queue) -> Fence:
        return lambda: True

    def synchronize(self) -> None:
        """The host has no queued work."""

    def empty_torch_cache(self) -> None:
        """torch caches nothing on the host."""

    def as_tensor(self, span: Span) -> torch.Tensor:
        vars(span)["__array_interface__"] = span.interface
        return torch.from_numpy(np.asarray(span))


def backend_for(device: str | torch.device) -> Backend:
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ArgumentError(f"a pool is on 'cuda' or 'cpu', not {device!r}")
    if kind == "cpu":
        return HostBackend()
    backend: Backend = import_module("qnet.gpu.allocator").DeviceBackend(torch.device(device))
    return backend
