"""Finding torch tensors that outlive the code that made them."""

import gc
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from qnet.memory.places import current_layer, is_called_from, users_line

_PRUNE_AFTER = 4096


class Origin(NamedTuple):
    device: torch.device
    nbytes: int
    dtype: torch.dtype
    shape: torch.Size
    layer: str
    line: str

    def __str__(self) -> str:
        what = f"{self.dtype} {tuple(self.shape)} on {self.device}"
        place = f", in {self.layer}" if self.layer else ""
        return f"{self.nbytes:,} bytes, {what}{place}, from {self.line}"


class TensorTracker(TorchDispatchMode):
    """Notes where each storage is allocated, on this thread and in its backward passes.

    Gradients of earlier tensors do not count, and neither does a tensor that takes the place of an
    earlier one of its type and at least its size, as the next `loss` does.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[StorageWeakRef, Origin] = {}
        self._prune_at = _PRUNE_AFTER
        self._earlier = {
            StorageWeakRef(t.untyped_storage()): (t.device, t.dtype, t.untyped_storage().nbytes())
            for t in _reachable_tensors()
        }

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.lift_fresh.default or _may_allocate(op):  # The first: a literal.
            for tensor in _plain([result]):
                self._note(tensor)
        return result

    def survivors(self) -> list[Origin]:
        self._prune()
        if not self._made:
            return []
        for device in {origin.device for origin in self._made.values()}:
            _wait_for_autograd(device)
        gradients = {
            StorageWeakRef(t.grad.untyped_storage())
            for t in _reachable_tensors()
            if _has_gradient(t) and StorageWeakRef(t.untyped_storage()) in self._earlier
            if t.grad is not None
        }
        vacancies: dict[object, list[int]] = defaultdict(list)
        for storage, (device, dtype, nbytes) in self._earlier.items():
            if storage.expired():
                insort(vacancies[device, dtype], nbytes)
        alive = [(s, origin) for s, origin in reversed(self._made.items()) if not s.expired()]
        leaked = []
        for storage, origin in sorted(alive, key=lambda i: (i[0] not in gradients, -i[1].nbytes)):
            sizes = vacancies[origin.device, origin.dtype]
            if (place := bisect_left(sizes, origin.nbytes)) < len(sizes):
                if storage not in gradients or sizes[place] == origin.nbytes:
                    del sizes[place]
            elif storage not in gradients:
                leaked.append(origin)
        return leaked

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        if not storage.resizable() or not storage.nbytes():  # not torch's memory, or none
            return
        # torch keeps a captured graph's random state for the life of the process.
        if key in self._made or key in self._earlier or is_called_from("torch.cuda.graphs"):
            return
        facts = tensor.device, storage.nbytes(), tensor.dtype, tensor.shape
        self._made[key] = Origin(*facts, current_layer(), users_line())
        if len(self._made) > self._prune_at:
            self._prune()

    def _prune(self) -> None:
        for storage in list(self._made):
            if storage.expired():
                self._made.pop(storage, None)
        self._prune_at = 2 * len(self._made) + _PRUNE_AFTER


def _wait_for_autograd(device: torch.device) -> None:
    """A GPU's autograd thread may hold a pass's tensors after `backward` has returned.

    It has let go of them by the time that it takes up another pass.
    """
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False), torch.enable_grad():
            torch.empty((), device=device, requires_grad=True).backward()


@cache
def _may_allocate(op: Any) -> bool:
    """Views and in-place ops say in their schema that they return an argument's memory."""
    return not hasattr(op, "_schema") or any(r.alias_info is None for r in op._schema.returns)


def _plain(values: Iterable[Any]) -> Iterator[Tensor]:
    """The ordinary tensors in nested sequences."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _plain(value)
        elif _is_plain(value):
            yield value


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not value.is_meta
        and torch._C._has_storage(value)
    )


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.is_leaf and _is_plain(tensor.grad)


def _reachable_tensors() -> list[Tensor]:
    gc.collect()
    tensors = [value for value in gc.get_objects() if _is_plain(value)]
    return tensors + [tensor.grad for tensor in tensors if _has_gradient(tensor)]
