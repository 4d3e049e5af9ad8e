"""Binary convolution from float tensors: choose a kernel, pack both operands, and multiply."""

import math
import os
from collections.abc import Callable
from functools import cache

from torch import Tensor

from qnet.errors import ArgumentError
from qnet.geometry import Pair, Window
from qnet.gpu.context import architecture
from qnet.gpu.kernels import conv_wgmma
from qnet.gpu.kernels.and_form import AndForm
from qnet.gpu.kernels.common import aligned, scratch, vector, wide
from qnet.gpu.kernels.conv_mma import MIN_ARCHITECTURE, MmaConv
from qnet.gpu.kernels.conv_shape import ConvShape
from qnet.gpu.kernels.conv_wgmma import WgmmaConv
from qnet.gpu.kernels.conv_xnor import XnorConv
from qnet.gpu.kernels.packing import pack_signs, packed_shape

FORMS: dict[str, Callable[[ConvShape], AndForm | XnorConv]] = {
    "wgmma": WgmmaConv,
    "mma": MmaConv,
    "xnor": XnorConv,
}
_FEWEST_MMA_FILTERS = 8  # With fewer in a group, nearly all of a 64-filter tile is wasted.


def forms_for(gpu_architecture: int) -> list[str]:
    """Those that such a GPU can run, the fastest first."""
    hopper = ["wgmma"] if gpu_architecture == conv_wgmma.ARCHITECTURE else []
    return [*hopper, "mma", "xnor"] if gpu_architecture >= MIN_ARCHITECTURE else ["xnor"]


def choose_form(filters_per_group: int, gpu_architecture: int) -> str:
    """The fastest, unless `QNET_GPU_KERNEL` forces one."""
    if forced := os.environ.get("QNET_GPU_KERNEL"):
        if forced not in FORMS:
            raise ArgumentError(f"QNET_GPU_KERNEL must be wgmma, mma or xnor, not {forced!r}")
        return forced
    return forms_for(gpu_architecture)[0] if filters_per_group >= _FEWEST_MMA_FILTERS else "xnor"


@cache
def convolution(form: str, shape: ConvShape) -> AndForm | XnorConv:
    """A filter that is too large for `wgmma` gets `mma`."""
    return FORMS["mma" if form == "wgmma" and not WgmmaConv.suits(shape) else form](shape)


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
    size = x.shape[2], x.shape[3]
    conv = _choose(size, weight.shape[1], scale, bias, window, groups, pad_value, out, form)
    counts = math.prod(packed_shape(x.shape, groups)), math.prod(packed_shape(weight.shape))
    x_words, weight_words, *buffers = scratch(x.device, *counts, *conv.prepared_words)
    prepared = conv.prepare(pack_signs(weight, 1, weight_words), buffers)
    conv.run(pack_signs(x, groups, x_words), prepared, _wide(scale, out), _wide(bias, out), out)


def packed_conv2d(
    bits: Tensor,
    weight_bits: Tensor,
    scale: Tensor | None,
    channels: int,
    window: Window,
    pad_value: int,
    out: Tensor,
) -> None:
    size = bits.shape[1], bits.shape[2]
    conv = _choose(size, channels, scale, None, window, 1, pad_value, out)
    buffers = scratch(out.device, *conv.prepared_words, is_brief=True)
    prepared = conv.prepare(aligned(weight_bits.contiguous()), buffers)
    conv.run(aligned(bits.contiguous()), prepared, _wide(scale, out), None, out)


def _wide(values: Tensor | None, out: Tensor) -> Tensor | None:
    return None if values is None else vector(values.to(wide(out.dtype)))


def _choose(
    size: Pair,
    channels: int,
    scale: Tensor | None,
    bias: Tensor | None,
    window: Window,
    groups: int,
    pad_value: int,
    out: Tensor,
    form: str | None = None,
) -> AndForm | XnorConv:
    shape = ConvShape(
        size=size,
        channels=channels,
        filters=out.shape[1] // groups,
        window=window,
        groups=groups,
        pad_value=pad_value,
        dtype=out.dtype,
        channels_last=out.stride(1) == 1,
        has_scale=scale is not None,
        has_bias=bias is not None,
    )
    return convolution(form or choose_form(shape.filters, architecture(out.device)), shape)
