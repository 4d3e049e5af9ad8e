"""A block that each thread keeps between requests, since taking one outlasts most kernels."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from threading import get_ident

import torch
from torch import Tensor

Shape = tuple[int, ...]

_KEPT_VIEWS = 64


class Workspaces:
    def __init__(self) -> None:
        self._by_thread: dict[int, Callable[[Shape, torch.dtype], Tensor | None]] = {}

    def find(self, shape: Shape, dtype: torch.dtype) -> Tensor | None:
        """The start of this thread's block. One that is too small is released."""
        front = self._by_thread.get(thread := get_ident())
        if front is None or (view := front(shape, dtype)) is None:
            self._by_thread.pop(thread, None)
            return None
        return view

    def keep(self, tensor: Tensor) -> None:
        memory = tensor.view(-1).view(torch.uint8)
        self._by_thread[get_ident()] = lru_cache(_KEPT_VIEWS)(partial(_front, memory))

    def clear(self) -> None:
        """A block that is in use stays with its tensor, as any other does."""
        self._by_thread.clear()


def _front(memory: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor | None:
    nbytes = math.prod(shape) * dtype.itemsize
    return memory[:nbytes].view(dtype).view(shape) if 0 < nbytes <= len(memory) else None
