"""Launching cuda/conv_mma.cu."""

import torch

from qnet.gpu.kernels.and_form import PREPARED, AndForm, Tile, count_steps
from qnet.gpu.kernels.common import ceil_div, shipped_kernel
from qnet.gpu.kernels.conv_shape import ConvShape

MIN_ARCHITECTURE = 80
WIDE_TILE = Tile(filters=64, warps=4, pixels=32, resident_blocks=3)
NARROW_TILE = Tile(filters=64, warps=4, pixels=16, resident_blocks=4)  # It leaves more registers.
_MOST_STAGED_STEPS = 18  # 36 KB of shared memory


class MmaConv(AndForm):
    """Binary convolution on the 1-bit tensor cores of any GPU that has them."""

    def __init__(self, shape: ConvShape, tile: Tile = WIDE_TILE) -> None:
        chunks = ceil_div(count_steps(shape), _MOST_STAGED_STEPS)
        super().__init__(shape, tile, chunks * ceil_div(count_steps(shape), chunks))
        self.constants |= {"PIXEL_TILES": tile.pixels // 8, "CHUNKS": chunks}
        options = self.constants, MIN_ARCHITECTURE
        self.kernels = (
            shipped_kernel(
                "conv_mma.cu", "prepare_weights", PREPARED | {"weights": torch.int64}, *options
            ),
            shipped_kernel("conv_mma.cu", "conv_mma", shape.parameters(**PREPARED), *options),
        )
