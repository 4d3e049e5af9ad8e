"""A block of memory, who holds it, and which queues have used it."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from qnet.memory.backend import Backend, Fence, Queue, Span

GUARD_BYTES = 4096


class Holder(NamedTuple):
    """Who asked for some memory."""

    serial: int
    nbytes: int
    tag: str
    site: str  # file:line

    def __str__(self) -> str:
        return f"{self.nbytes:,} bytes, tag {self.tag!r}, from {self.site}"


class Kind(NamedTuple):
    """Blocks of one kind can stand in for each other."""

    queue: Queue
    size: int
    is_guarded: bool


_by_address: weakref.WeakValueDictionary[int, "Block"] = weakref.WeakValueDictionary()
_in_graphs: dict[tuple[int, "Block"], Fence] = {}  # A graph can outlive tensors and pools.
# Live blocks of other queues than the default. Without any, work on that one needs no `note_use`.
side_leases: weakref.WeakSet[Span] = weakref.WeakSet()


class Block:
    """Memory from the back end, given back when this object dies."""

    def __init__(self, backend: Backend, kind: Kind, holder: Holder) -> None:
        margin = GUARD_BYTES if kind.is_guarded else 0
        allocation = backend.allocate(margin + kind.size + margin)
        weakref.finalize(self, backend.free, allocation)
        self.backend, self.kind, self.address = backend, kind, allocation.address + margin
        self.holder = holder  # the present one, or else the last
        self.other_queues: set[Queue] = set()
        self.is_sealed = False  # guarded, released, and filled so that a write shows
        _by_address[self.address] = self

    def note_use(self, queue: Queue) -> None:
        if queue != self.kind.queue:
            self.other_queues.add(queue)
        if queue.capture is not None and (queue.capture, self) not in _in_graphs:
            _in_graphs[queue.capture, self] = self.backend.fence(queue)


def block_of(tensor: Tensor) -> Block | None:
    """The block under a pool's tensor, or under a view of one."""
    return _by_address.get(tensor.untyped_storage().data_ptr())


def note_use(tensors: Iterable[Tensor]) -> None:
    """Record that the current queue uses these tensors of one device, where they are a pool's."""
    if blocks := list(filter(None, map(block_of, tensors))):
        queue = blocks[0].backend.current_queue()
        for block in blocks:
            block.note_use(queue)


def forget_dead_graphs() -> None:
    for key, has_died in list(_in_graphs.items()):
        if has_died():
            _in_graphs.pop(key, None)
