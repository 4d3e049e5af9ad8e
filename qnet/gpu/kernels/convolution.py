"""Launching the binary convolutions: cuda/conv_wgmma.cu, conv_mma.cu and conv_xnor.cu.

A `ConvShape` describes the problem, `choose_form` picks one of the three kernels, and that form
compiles for the shape. It takes packed operands: `prepare` the weights, and then `run`.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qnet.errors import ArgumentError
from qnet.geometry import Pair, Window
from qnet.gpu.context import architecture, multiprocessors
from qnet.gpu.kernels.common import (
    THREADS,
    Scratch,
    aligned,
    c_type,
    ceil_div,
    new_images,
    shipped_kernel,
    wide,
)
from qnet.gpu.kernels.packing import WORD_BITS, pack_signs, packed_shape
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.gpu.plans import Launch, plan
from qnet.memory import default_pool

MIN_ARCHITECTURE = 80  # for 1-bit tensor cores
PREPARED: dict[str, Parameter] = {"fragments": torch.int64, "table": torch.int64}
_PREPARING: dict[str, Parameter] = {**PREPARED, "weights": torch.int64}
_HOPPER = 90
_STEP_BYTES = 32  # of one filter
_FEWEST_MMA_FILTERS = 8  # With fewer in a group, nearly all of a 64-filter tile is wasted.


@dataclass(frozen=True, kw_only=True)
class ConvShape:
    size: Pair
    channels: int  # of one group
    filters: int  # of one group
    window: Window
    groups: int = 1
    pad_value: int = 0
    dtype: torch.dtype
    channels_last: bool = True
    has_scale: bool = False
    has_bias: bool = False

    @cached_property
    def out_size(self) -> Pair:
        return self.window.output_size(*self.size)

    def parameters(self, **weights: Parameter) -> dict[str, Parameter]:
        return {
            "pixels": np.int64,
            "out": self.dtype,
            "x": torch.int64,
            **weights,
            "scale": wide(self.dtype),
            "bias": wide(self.dtype),
        }

    def constants(self) -> dict[str, int | str]:
        window = self.window
        rows, columns = window.padded_size(*self.size)
        if rows * columns * self.groups * ceil_div(self.channels, WORD_BITS) >= 2**31:
            raise ArgumentError(f"one {rows}×{columns} image is too large for 32-bit addressing")
        pairs = {
            ("HEIGHT", "WIDTH"): self.size,
            ("OUT_H", "OUT_W"): self.out_size,
            ("KERNEL_H", "KERNEL_W"): window.kernel,
            ("STRIDE_H", "STRIDE_W"): window.stride,
            ("DILATION_H", "DILATION_W"): window.dilation,
            ("PAD_TOP", "PAD_LEFT"): window.padding[::2],
        }
        return {
            **{k: v for names, pair in pairs.items() for k, v in zip(names, pair, strict=True)},
            "GROUPS": self.groups,
            "CHANNELS": self.channels,
            "FILTERS": self.filters,
            "PAD_VALUE": self.pad_value,
            "OUTPUT": c_type(self.dtype),
            "CHANNELS_LAST": int(self.channels_last),
            "HAS_SCALE": int(self.has_scale),
            "HAS_BIAS": int(self.has_bias),
        }

    @property
    def steps(self) -> int:
        """The tensor-core instructions that one filter takes."""
        return ceil_div(self.window.taps * ceil_div(self.channels, WORD_BITS) * 8, _STEP_BYTES)

    @property
    def kinds(self) -> int:
        """How many ways there are for a window to overhang the image."""
        return math.prod(size - self.interior(axis)[1] for axis, size in enumerate(self.out_size))

    def interior(self, axis: int) -> tuple[int, int]:
        """The first output position that does not overhang, and how many more follow it."""
        before, stride = self.window.padding[2 * axis], self.window.stride[axis]
        first = ceil_div(before, stride)
        last = (self.size[axis] + before - self.window.reach[axis]) // stride
        return first, max(0, last - first)


class Form:
    """One way to convolve, compiled for a shape. The last of its `kernels` convolves."""

    kernels: tuple[Kernel, ...]
    prepared_words: tuple[int, ...] = ()  # the sizes of the buffers that `prepare` fills

    def grid(self, pixels: int, device: torch.device) -> tuple[int, int]:
        """The blocks and threads for so many output pixels."""
        raise NotImplementedError

    def prepare(self, weights: Tensor, buffers: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """What `run` needs of the packed weights, in `buffers` or in new blocks of the pool."""
        return (weights,)

    def run(
        self,
        x: Tensor,
        prepared: Sequence[Tensor],
        scale: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        launch = plan_form(self, self.kernels[-1], out.numel() // out.shape[1], out.device)
        launch(out, x, *prepared, scale, bias)


@plan
def plan_form(form: Form, kernel: Kernel, pixels: int, device: torch.device) -> Launch:
    """The launch of a kernel that was compiled with the form's constants."""
    return Launch(kernel, device, *form.grid(pixels, device), pixels=pixels)


class XnorConv(Form):
    """Binary convolution on CUDA cores."""

    _THREADS = 128

    def __init__(self, shape: ConvShape) -> None:
        thread_filters = 16 if shape.filters >= 16 else 1 << (shape.filters - 1).bit_length()
        constants = shape.constants() | {"TILE_FILTERS": thread_filters}
        parameters = shape.parameters(weights=torch.int64)
        self.kernels = (shipped_kernel("conv_xnor.cu", "conv_xnor", parameters, constants),)
        self._filter_tiles = shape.groups * ceil_div(shape.filters, thread_filters)

    def grid(self, pixels: int, device: torch.device) -> tuple[int, int]:
        return ceil_div(pixels, self._THREADS) * self._filter_tiles, self._THREADS


class Tile(NamedTuple):
    filters: int  # of a block
    warps: int  # in a block
    pixels: int  # that a warp takes at a time
    resident_blocks: int  # on a multiprocessor


class AndForm(Form):
    """What cuda/and_form.cuh needs. The first of a subclass's `kernels` prepares the weights."""

    def __init__(self, shape: ConvShape, tile: Tile, steps: int) -> None:
        (edge_h, merged_h), (edge_w, merged_w) = shape.interior(0), shape.interior(1)
        self.constants = shape.constants() | {
            "TILE_FILTERS": tile.filters,
            "WARPS": tile.warps,
            "RESIDENT_BLOCKS": tile.resident_blocks,
            "STEPS": steps,
            "EDGE_H": edge_h,
            "EDGE_W": edge_w,
            "MERGED_H": merged_h,
            "MERGED_W": merged_w,
        }
        self._tile, self._filter_tiles = tile, shape.groups * ceil_div(shape.filters, tile.filters)
        filters = self._filter_tiles * tile.filters
        fragments, terms = filters * steps * _STEP_BYTES // 16, filters * shape.kinds
        self.prepared_words = 2 * fragments, terms // 2  # of 16 and of 4 bytes
        self.preparing_blocks = ceil_div(max(fragments, 32 * terms), THREADS)

    def grid(self, pixels: int, device: torch.device) -> tuple[int, int]:
        """No more blocks than fit the GPU at once."""
        tile, tiles = self._tile, self._filter_tiles
        room = max(1, tile.resident_blocks * multiprocessors(device) // tiles)
        return min(room, ceil_div(pixels, 4 * tile.pixels)) * tiles, 32 * tile.warps

    def prepare(self, weights: Tensor, buffers: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        device = weights.device
        buffers = buffers or [
            default_pool(device).empty(n, torch.int64) for n in self.prepared_words
        ]
        _preparing(self, device)(*buffers, weights)
        return buffers


@plan
def _preparing(form: AndForm, device: torch.device) -> Launch:
    return Launch(form.kernels[0], device, form.preparing_blocks, THREADS)


class MmaConv(AndForm):
    """Binary convolution on the 1-bit tensor cores of any GPU that has them."""

    WIDE = Tile(filters=64, warps=4, pixels=32, resident_blocks=3)
    NARROW = Tile(filters=64, warps=4, pixels=16, resident_blocks=4)  # It leaves more registers.
    _MOST_STAGED_STEPS = 18  # 36 KB of shared memory

    def __init__(self, shape: ConvShape, tile: Tile = WIDE) -> None:
        chunks = ceil_div(shape.steps, self._MOST_STAGED_STEPS)
        super().__init__(shape, tile, chunks * ceil_div(shape.steps, chunks))
        self.constants |= {"PIXEL_TILES": tile.pixels // 8, "CHUNKS": chunks}
        options = self.constants, MIN_ARCHITECTURE
        self.kernels = (
            shipped_kernel(
                "conv_mma.cu", "prepare_weights", _PREPARING, *options, outputs=PREPARED
            ),
            shipped_kernel("conv_mma.cu", "conv_mma", shape.parameters(**PREPARED), *options),
        )


class WgmmaConv(AndForm):
    """Binary convolution on Hopper's tensor cores."""

    _NARROW = Tile(filters=64, warps=16, pixels=32, resident_blocks=1)
    _WIDE = Tile(filters=128, warps=12, pixels=32, resident_blocks=1)
    _MOST_STEPS, _MOST_TAPS, _MOST_KINDS = 18, 32, 64
    _ONES_BYTES = 256

    def __init__(self, shape: ConvShape) -> None:
        tile = self._NARROW if shape.filters <= 64 else self._WIDE
        super().__init__(shape, tile, shape.steps)
        staged = tile.filters * (shape.steps * _STEP_BYTES + 4 * shape.kinds) + self._ONES_BYTES
        kernel = partial(
            shipped_kernel, "conv_wgmma.cu", constants=self.constants, only_architecture=_HOPPER
        )
        self.kernels = (
            kernel("prepare_columns", _PREPARING, outputs=PREPARED),
            kernel("conv_wgmma", shape.parameters(**PREPARED), shared_bytes=staged),
        )

    @classmethod
    def suits(cls, shape: ConvShape) -> bool:
        return (
            shape.steps <= cls._MOST_STEPS
            and shape.window.taps <= cls._MOST_TAPS
            and shape.kinds <= cls._MOST_KINDS
        )


FORMS: dict[str, Callable[[ConvShape], Form]] = {
    "wgmma": WgmmaConv,
    "mma": MmaConv,
    "xnor": XnorConv,
}


def forms_for(gpu_architecture: int) -> list[str]:
    """Those that such a GPU can run, the fastest first."""
    hopper = ["wgmma"] if gpu_architecture == _HOPPER else []
    return [*hopper, "mma", "xnor"] if gpu_architecture >= MIN_ARCHITECTURE else ["xnor"]


def choose_form(filters_per_group: int, gpu_architecture: int) -> str:
    """The fastest, unless `QNET_GPU_KERNEL` forces one."""
    if forced := os.environ.get("QNET_GPU_KERNEL"):
        if forced not in FORMS:
            raise ArgumentError(f"QNET_GPU_KERNEL must be wgmma, mma or xnor, not {forced!r}")
        return forced
    return forms_for(gpu_architecture)[0] if filters_per_group >= _FEWEST_MMA_FILTERS else "xnor"


@cache
def convolution(form: str, shape: ConvShape) -> Form:
    """A filter that is too large for `wgmma` gets `mma`."""
    return FORMS["mma" if form == "wgmma" and not WgmmaConv.suits(shape) else form](shape)


class _Plan:
    """The form for a layer and a batch, and its scratch. `weight` is the shape of the filters."""

    def __init__(
        self,
        x: Sequence[int],
        weight: Sequence[int],
        device: torch.device,
        window: tuple[int, ...],
        pad_value: int,
        dtype: torch.dtype,
        has_vectors: tuple[bool, bool],
        is_packed: bool = True,
        is_channels_last: bool = True,
        form: str | None = None,
    ) -> None:
        groups = x[1] // weight[1]
        shape = ConvShape(
            size=(x[2], x[3]),
            channels=weight[1],
            filters=weight[0] // groups,
            window=Window.from_list(window),
            groups=groups,
            pad_value=pad_value,
            dtype=dtype,
            channels_last=is_channels_last,
            has_scale=has_vectors[0],
            has_bias=has_vectors[1],
        )
        self.form = convolution(form or choose_form(shape.filters, architecture(device)), shape)
        self.out_shape, self.real = (x[0], weight[0], *shape.out_size), wide(dtype)
        operands = [] if is_packed else [packed_shape(x, groups), packed_shape(weight)]
        self.scratch = Scratch(device, *map(math.prod, operands), *self.form.prepared_words)

    def run(
        self,
        bits: Tensor,
        weight_bits: Tensor,
        buffers: Sequence[Tensor],
        scale: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        scale = None if scale is None else aligned(scale.to(self.real))
        bias = None if bias is None else aligned(bias.to(self.real))
        self.form.run(bits, self.form.prepare(weight_bits, buffers), scale, bias, out)


_plan = plan(_Plan)


def binary_conv2d(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    window: Window,
    groups: int,
    pad_value: int,
    out: Tensor,
    *,
    form: str | None = None,
) -> None:
    problem = x.shape, weight.shape, x.device, tuple(window.as_list()), pad_value, out.dtype
    has_vectors = scale is not None, bias is not None
    chosen = _plan(*problem, has_vectors, False, out.stride(1) == 1, form)
    bits, weight_bits, *buffers = chosen.scratch.take()
    chosen.run(
        pack_signs(x, groups, bits), pack_signs(weight, 1, weight_bits), buffers, scale, bias, out
    )


def packed_conv2d(
    bits: Tensor,
    weight_bits: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    channels: int,
    window: Sequence[int],
    pad_value: int,
    dtype: torch.dtype,
) -> Tensor:
    (images, height, width, _), device = bits.shape, bits.device
    shapes = (images, channels, height, width), (weight_bits.shape[0], channels, *window[:2])
    has_vectors = scale is not None, bias is not None
    chosen = _plan(*shapes, device, tuple(window), pad_value, dtype, has_vectors)
    out = new_images(chosen.out_shape, dtype, device)
    chosen.run(aligned(bits), aligned(weight_bits), chosen.scratch.take(), scale, bias, out)
    return out
