"""Launching cuda/stem_forward.cu and cuda/stem_backward.cu."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qnet.geometry import Window
from qnet.gpu.context import multiprocessors
from qnet.gpu.kernels.common import (
    aligned,
    c_type,
    ceil_div,
    channels_last,
    shipped_kernel,
    vector,
)
from qnet.gpu.kernels.conv_mma import MIN_ARCHITECTURE
from qnet.gpu.kernels.sums import finish_moments
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.memory import default_pool

CONVOLUTION = Window((7, 7), (2, 2), (3, 3, 3, 3))
POOL = Window((3, 3), (2, 2), (1, 1, 1, 1))
_THREADS, _BLOCK_FILTERS, _MOST_CHANNELS = 128, 64, 4
_RESIDENT_BLOCKS = {"stem_pool": 4, "stem_gradient": 2}
_TILES = {"stem_pool": (14, 7), "stem_gradient": (8, 8)}  # of the pooled output


def suits_stem(filters: int, image: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether the kernels can compute such a stem in that type, from sm_80 on."""
    channels, height, width = image
    return (
        dtype in (torch.bfloat16, torch.float16)
        and filters % _BLOCK_FILTERS == 0
        and channels <= _MOST_CHANNELS
        and max(channels, filters // 4) * height * width < 2**30
    )


@cache
def stem_kernel(
    name: str,
    dtype: torch.dtype,
    input_dtype: torch.dtype,
    image: tuple[int, ...],
    is_channels_last: bool,
    filters: int,
    training: bool = True,
) -> Kernel:
    floats = torch.float32
    operands: dict[str, Parameter] = {"partials": floats, "x": input_dtype, "weight": floats}
    parameters: dict[str, Parameter] = {"images": np.int64}
    if name == "stem_pool":
        file, outputs = "stem_forward.cu", ["out", "places", "partials"]
        parameters |= {"out": dtype, "places": torch.uint8, **operands, "vector": floats}
    else:
        file, outputs = "stem_backward.cu", ["partials"]
        parameters |= {**operands, "grad": dtype, "places": torch.uint8, "moments": floats}
        parameters |= {"eps": np.float32, "norm_weight": floats, "sums": floats}
    constants: dict[str, int | str] = {
        **dict(zip(("CHANNELS", "HEIGHT", "WIDTH"), image, strict=True)),
        "ELEMENT": c_type(dtype),
        "INPUT": c_type(input_dtype),
        "CHANNELS_LAST": int(is_channels_last),
        "FILTERS": filters,
        "TRAINING": int(training),
        "RESIDENT_BLOCKS": _RESIDENT_BLOCKS[name],
    }
    return shipped_kernel(file, name, parameters, constants, MIN_ARCHITECTURE, outputs=outputs)


class _Launch:
    def __init__(
        self, name: str, x: Tensor, weight: Tensor, pooled: Tensor, training: bool = True
    ) -> None:
        is_channels_last = x.is_contiguous(memory_format=torch.channels_last)
        self.operands = aligned(x if is_channels_last else x.contiguous()), channels_last(weight)
        options = tuple(x.shape[1:]), is_channels_last, len(weight), training
        self._kernel = stem_kernel(name, pooled.dtype, x.dtype, *options)
        down, across = map(ceil_div, pooled.shape[2:], _TILES[name])
        self._filter_tiles = len(weight) // _BLOCK_FILTERS
        room = _RESIDENT_BLOCKS[name] * multiprocessors(x.device) // self._filter_tiles
        self._images, self.parts = len(x), min(max(1, room), len(x) * down * across)

    def __call__(self, *values: Tensor | float | None) -> None:
        blocks = self._filter_tiles, self.parts
        self._kernel(self._images, *values, blocks=blocks, threads=_THREADS)


def stem(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    launch = _Launch("stem_pool", x, weight, out, training=False)
    launch(out, None, None, *launch.operands, vector(bias))


def stem_pool(
    x: Tensor, weight: Tensor, norm_weight: Tensor, out: Tensor, places: Tensor, moments: Tensor
) -> None:
    launch = _Launch("stem_pool", x, weight, out)
    partials = default_pool(x.device).workspace((launch.parts, *moments.shape))
    launch(out, places, partials, *launch.operands, vector(norm_weight))
    height, width = CONVOLUTION.output_size(*x.shape[2:])
    finish_moments(partials, len(x) * height * width, None, moments)


def stem_gradient(
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    places: Tensor,
    moments: Tensor,
    norm_weight: Tensor,
    sums: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    launch = _Launch("stem_gradient", x, weight, grad)
    partials = default_pool(x.device).workspace((launch.parts, len(weight), 7, 8, _MOST_CHANNELS))
    pooled = channels_last(grad), channels_last(places)
    norm = vector(moments), eps, vector(norm_weight), vector(sums)
    launch(partials, *launch.operands, *pooled, *norm)
    out.copy_(partials.sum(0)[:, :, :7, : x.shape[1]].permute(0, 3, 1, 2))
