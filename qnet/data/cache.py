"""Keeping decoded images in host memory, once for all workers and ranks of a machine."""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from qnet.data.crops import Pixels
from qnet.machine import free_memory, machine_id

Gather = Callable[[Any], list[Any]]  # Takes a value from every rank, and gives each rank all.

_FILES = 16  # Linux lets one process at a time write to a file.
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_SHAPE = struct.Struct("3i")
_STRIDE = 2**28  # bytes from one image to the next, which is more than the largest takes
_CHECK_EVERY = 2**24  # bytes


class HostCache:
    """Images by their index, in files that exist only in memory and end with the last process.

    The files are sparse, so every image has a fixed place and nothing needs a lock. Its shape is
    written after its pixels, and reads as zeros until then. The first images to come stay: under a
    shuffle, no other choice is hit more often.

    It takes `share` of the free memory at most, and stops sooner if other programs take some. Each
    of a rank's `writers`, which are forked processes, counts what it adds against an equal part.
    """

    def __init__(self, share: float, writers: int, gather: Gather) -> None:
        free = free_memory() if share else 0
        self._files = _memory_files() if free else []
        links = [(f"/proc/{os.getpid()}/fd/{file}", os.fstat(file)) for file in self._files]
        ranks = [
            rank for name, *rank in gather((machine_id(), free, links)) if name == machine_id()
        ]
        free = min(free for free, _ in ranks)
        self._room = share * free / (len(ranks) * writers) if self._files else 0
        self._floor, self._unchecked = (1 - share) * free, 0
        for own, (link, status) in zip(self._files, ranks[0][1], strict=False):
            with suppress(OSError):  # A rank in another container keeps its own files.
                if os.path.samestat(os.stat(link), status):  # noqa: PTH116
                    os.dup2(shared := os.open(link, os.O_RDWR), own, inheritable=False)
                    os.close(shared)

    def shape(self, index: int) -> tuple[int, ...] | None:
        """That of an image which is kept."""
        if not self._files:
            return None
        file, start = self._place(index)
        header = os.pread(file, _SHAPE.size, start)
        return shape if len(header) == _SHAPE.size and all(shape := _SHAPE.unpack(header)) else None

    def rows(self, index: int, shape: tuple[int, ...], top: int, count: int) -> Pixels:
        """Some rows of an image which is kept."""
        (file, start), rows = self._place(index), np.empty((count, *shape[1:]), np.uint8)
        os.preadv(file, [rows.data], start + _SHAPE.size + top * rows[0].nbytes)
        return rows

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def add(self, index: int, pixels: Pixels) -> None:
        """Keep an image if there is room."""
        # Whole pages are taken, and the kernel lists them.
        size = pixels.nbytes + 2 * mmap.PAGESIZE
        self._room -= size
        if self._room < 0 or size > _STRIDE:
            return
        self._unchecked += size
        if self._unchecked > _CHECK_EVERY:
            self._unchecked = 0
            if free_memory() < self._floor:
                self._room = 0
        file, start = self._place(index)
        with suppress(OSError):  # Memory has run out, or `ulimit` bounds the size of files.
            if os.pwrite(file, pixels.ravel().data, start + _SHAPE.size) == pixels.nbytes:
                os.pwrite(file, _SHAPE.pack(*pixels.shape), start)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def _place(self, index: int) -> tuple[int, int]:
        return self._files[index % _FILES], index // _FILES * _STRIDE


def _memory_files() -> list[int]:
    """All `_FILES` or none. It asks libc, since conda's Python lacks `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", lambda *_: -1)
    files = [create(b"qnet-images", _CLOSE_ON_EXEC) for _ in range(_FILES)]
    if min(files) >= 0:
        return files
    for file in set(files) - {-1}:
        os.close(file)
    return []
