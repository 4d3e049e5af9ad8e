"""Where a plan's activations and constants live. Offsets and strides count bytes."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qnet.errors import FormatError
from qnet.geometry import Pair
from qnet.graph import Spec
from qnet.runtime.cpu.native import native

Array = NDArray[Any]
LINE: int = native.LINE  # channels
WORD = 4  # bytes
_CACHE_LINE = 64
_MAX_TENSOR = 2**32  # Offsets inside a tensor are uint32.
_MAX_SPACE = 2**33


def round_up(count: int, multiple: int = LINE) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """Channels × height × width values, somewhere in one sample's memory."""

    space: Any
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    kept_rows: int | None = None  # In a ring, each row overwrites the one this far above it.

    @classmethod
    def planar(cls, space: Any, spec: Spec, item: int = WORD, row: int | None = None) -> "Layout":
        """Channel by channel, as NumPy and torch have it."""
        height, width = spec.size
        row = row or width * item
        return cls(space, 0, (spec.channels, height, width), (height * row, row, item))

    @classmethod
    def interleaved(
        cls, space: Any, spec: Spec, item: int = WORD, pixel: int | None = None
    ) -> "Layout":
        """Pixel by pixel, and by default in whole lines."""
        height, width = spec.size
        pixel = pixel or round_up(spec.channels) * item
        return cls(space, 0, (spec.channels, height, width), (item, width * pixel, pixel))

    @property
    def nbytes(self) -> int:
        channels, height, width = self.shape
        counts = channels, self.kept_rows or height, width
        return max(count * stride for count, stride in zip(counts, self.strides, strict=True))

    @property
    def place(self) -> Any:
        return native.Place(self.space, self.offset)

    @property
    def view(self) -> Any:
        return native.View(self.place, *self.strides)

    def inside(self, padding: tuple[int, int, int, int]) -> "Layout":
        top, bottom, left, right = padding
        channels, height, width = self.shape
        return replace(
            self,
            offset=self.offset + top * self.strides[1] + left * self.strides[2],
            shape=(channels, height - top - bottom, width - left - right),
        )

    def by_rows(self) -> "Layout":
        """A planar layout seen with each row of each plane as a pixel, and columns as channels."""
        (channels, height, width), (channel, row, column) = self.shape, self.strides
        return replace(self, shape=(width, height, channels), strides=(column, row, channel))

    def pixels(self, counts: Pair | None = None, steps: Pair = (1, 1)) -> Array:
        """The offsets of a grid of pixels, row by row. By default, of all of them."""
        counts = counts or self.shape[1:]
        rows, columns = (np.arange(counts[axis]) * steps[axis] for axis in (0, 1))
        if self.kept_rows:
            rows %= self.kept_rows
        return (rows[:, None] * self.strides[1] + columns * self.strides[2]).ravel()


def _grown(size: int, start: int, nbytes: int) -> int:
    if nbytes > _MAX_TENSOR or start + nbytes > _MAX_SPACE:
        raise FormatError("one sample needs more than the engine's 8 GiB of working memory")
    return max(size, start + round_up(nbytes, _CACHE_LINE))


class Arena:
    """One block that tensors reuse as others die."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[int, int] = {}  # start to end

    def take(self, layout: Layout) -> Layout:
        start = 0
        for other_start, other_end in sorted(self._taken.items()):
            if start + layout.nbytes <= other_start:
                break
            start = other_end
        self._taken[start] = _grown(0, start, layout.nbytes)
        self.size = max(self.size, self._taken[start])
        return replace(layout, offset=start)

    def release(self, layout: Layout) -> None:
        del self._taken[layout.offset]


class Frames:
    """Padded inputs. A frame is reused only where the same bytes are written, so its border and
    any spare bits stay zero without ever being cleared."""

    def __init__(self) -> None:
        self.size = 0
        self._free: defaultdict[Hashable, list[Layout]] = defaultdict(list)
        self._keys: dict[Layout, Hashable] = {}

    def take(self, layout: Layout, written: Hashable) -> Layout:
        if free := self._free[layout, written]:
            return free.pop()
        frame = replace(layout, offset=self.size)
        self._keys[frame] = layout, written
        # A word that starts at the last value reaches past it.
        self.size = _grown(self.size, self.size, layout.nbytes + WORD)
        return frame

    def release(self, frame: Layout) -> None:
        self._free[self._keys[frame]].append(frame)


class Tables:
    """The constant arrays of a plan, each starting on a cache line."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._offsets: dict[bytes, Array] = {}

    def add(self, values: Array, dtype: DTypeLike) -> Array:
        room = np.empty(values.size * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
        start = -room.ctypes.data % _CACHE_LINE
        array = room[start : start - _CACHE_LINE].view(dtype)
        array.reshape(values.shape)[...] = values
        self._arrays.append(array)
        return array

    def offsets(self, values: Array) -> Array:
        """Layers of one shape share these, which keeps them in cache."""
        key = values.astype(np.uint32).tobytes()
        if key not in self._offsets:
            self._offsets[key] = self.add(values, np.uint32)
        return self._offsets[key]

    def per_channel(self, rows: list[ArrayLike], channels: int, spare: ArrayLike = 0) -> Array:
        """Rows of one float a channel, each filled up to a whole line with its `spare` value."""
        values = np.empty((len(rows), round_up(channels)), np.float32)
        values.T[...] = spare
        for row, given in zip(values, rows, strict=True):
            row[:channels] = given
        return self.add(values, np.float32)
