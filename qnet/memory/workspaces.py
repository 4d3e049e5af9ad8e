"""A block that each thread keeps between requests, since taking one outlasts most kernels."""

import math
from collections.abc import Hashable
from threading import get_ident

import torch
from torch import Tensor

_KEPT_VIEWS = 256


class Workspaces:
    """Each thread's block, and the views of it that have been asked for."""

    def __init__(self) -> None:
        self._by_thread: dict[int, tuple[Tensor, dict[Hashable, Tensor]]] = {}

    def repeat(self, shape: Hashable, dtype: torch.dtype) -> Tensor | None:
        """The view that this thread got for the same request before."""
        kept = self._by_thread.get(get_ident())
        return kept[1].get((shape, dtype)) if kept else None

    def view(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """The start of this thread's block. One that is too small is released."""
        nbytes, kept = math.prod(shape) * dtype.itemsize, self._by_thread.get(get_ident())
        if kept is None or not 0 < nbytes <= len(kept[0]):
            self._by_thread.pop(get_ident(), None)
            return None
        memory, views = kept
        if len(views) >= _KEPT_VIEWS:
            views.clear()
        return views.setdefault((shape, dtype), memory[:nbytes].view(dtype).view(shape))

    def keep(self, tensor: Tensor) -> None:
        self._by_thread[get_ident()] = tensor.view(-1).view(torch.uint8), {}

    def clear(self) -> None:
        """A block that is in use stays with its tensor, as any other does."""
        self._by_thread.clear()
