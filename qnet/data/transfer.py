"""Feeding the training device without waiting for it, or running far ahead of it."""

import math
import mmap
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy values to the device without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array that forked processes share. It takes nothing from /dev/shm, which may be small."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1)))


@contextmanager
def pinned(array: NDArray[Any], device: torch.device) -> Iterator[None]:
    """Lock an array's pages, if the system allows it, so that a GPU reads them directly."""
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        is_pinned = not int(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 0))
        if not is_pinned:
            with suppress(RuntimeError):  # CUDA reports the failure again at the next launch.
                torch.ones(1, device=device)
    try:
        yield
    finally:
        if is_pinned:
            runtime.cudaHostUnregister(array.ctypes.data)


class Pacer:
    """Keeps the host two steps ahead of a GPU at most, so waiting for data means an idle GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[torch.cuda.Event] = deque()

    def step_queued(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._events) > 1:
                self._events.popleft().synchronize()
