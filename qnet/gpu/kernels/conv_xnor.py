"""Launching cuda/conv_xnor.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qnet.gpu.kernels.common import ceil_div, shipped_kernel
from qnet.gpu.kernels.conv_shape import ConvShape

_THREADS = 128


class XnorConv:
    """Binary convolution on CUDA cores."""

    prepared_words = ()

    def __init__(self, shape: ConvShape) -> None:
        thread_filters = 16 if shape.filters >= 16 else 1 << (shape.filters - 1).bit_length()
        constants = shape.constants() | {"TILE_FILTERS": thread_filters}
        parameters = shape.parameters(weights=torch.int64)
        self.kernels = (shipped_kernel("conv_xnor.cu", "conv_xnor", parameters, constants),)
        self._filter_tiles = shape.groups * ceil_div(shape.filters, thread_filters)

    def prepare(self, weights: Tensor, buffers: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """What `run` needs of the packed weights."""
        return (weights,)

    def run(
        self,
        x: Tensor,
        prepared: tuple[Tensor, ...],
        scale: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        pixels = out.numel() // out.shape[1]
        blocks = ceil_div(pixels, _THREADS) * self._filter_tiles
        self.kernels[0](pixels, out, x, *prepared, scale, bias, blocks=blocks, threads=_THREADS)
