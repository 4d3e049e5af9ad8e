"""Launching cuda/conv_wgmma.cu."""

from functools import partial

import torch

from qnet.gpu.kernels.and_form import PREPARED, STEP_BYTES, AndForm, Tile, count_kinds, count_steps
from qnet.gpu.kernels.common import shipped_kernel
from qnet.gpu.kernels.conv_shape import ConvShape

ARCHITECTURE = 90
_MOST_STEPS, _MOST_TAPS, _MOST_KINDS = 18, 32, 64
_ONES_BYTES = 256
_NARROW_TILE = Tile(filters=64, warps=16, pixels=32, resident_blocks=1)
_WIDE_TILE = Tile(filters=128, warps=12, pixels=32, resident_blocks=1)


class WgmmaConv(AndForm):
    """Binary convolution on Hopper's tensor cores."""

    def __init__(self, shape: ConvShape) -> None:
        tile, steps = _NARROW_TILE if shape.filters <= 64 else _WIDE_TILE, count_steps(shape)
        super().__init__(shape, tile, steps)
        staged = tile.filters * (steps * STEP_BYTES + 4 * count_kinds(shape)) + _ONES_BYTES
        kernel = partial(
            shipped_kernel,
            "conv_wgmma.cu",
            constants=self.constants,
            only_architecture=ARCHITECTURE,
        )
        self.kernels = (
            kernel("prepare_columns", PREPARED | {"weights": torch.int64}),
            kernel("conv_wgmma", shape.parameters(**PREPARED), shared_bytes=staged),
        )

    @staticmethod
    def suits(shape: ConvShape) -> bool:
        return (
            count_steps(shape) <= _MOST_STEPS
            and shape.window.taps <= _MOST_TAPS
            and count_kinds(shape) <= _MOST_KINDS
        )
