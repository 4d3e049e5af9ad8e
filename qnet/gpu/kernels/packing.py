"""Launching cuda/packing.cu."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qnet.gpu.kernels.common import (
    THREADS,
    c_type,
    ceil_div,
    channels_last,
    in_either_order,
    shipped_kernel,
)
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.gpu.plans import Launch, plan
from qnet.memory import default_pool

WORD_BITS = 64


@cache
def packing_kernels(dtype: torch.dtype, grad_dtype: torch.dtype | None = None) -> dict[str, Kernel]:
    common: dict[str, Parameter] = {"count": np.int64, "words": torch.int64, "x": dtype}
    signatures: dict[str, dict[str, Parameter]] = {
        "pack_in_order": common,
        "pack_strided": {
            **common,
            "pixels": np.int64,
            **dict.fromkeys(("groups", "channels"), np.int32),
            **dict.fromkeys(("pixel_stride", "channel_stride"), np.int64),
        },
        "latent_gradient": {
            "count": np.int64,
            **dict.fromkeys(("out", "weight"), dtype),
            "grad": grad_dtype or dtype,
            **dict.fromkeys(("channels", "taps"), np.int32),
            "window": np.float32,
            "polynomial": np.int32,
        },
    }
    constants = {"ELEMENT": c_type(dtype), "GRADIENT": c_type(grad_dtype or dtype)}
    return {
        name: shipped_kernel("packing.cu", name, parameters, constants)
        for name, parameters in signatures.items()
    }


def packed_shape(shape: Sequence[int], groups: int = 1) -> tuple[int, ...]:
    images, channels, height, width = shape
    return images, height, width, groups * ceil_div(channels // groups, WORD_BITS)


@plan
def _packing(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, groups: int, is_channels_last: bool
) -> Launch:
    channels, pixels = shape[1] // groups, shape[2] * shape[3]
    count, kernels = math.prod(packed_shape(shape, groups)), packing_kernels(dtype)
    if is_channels_last and channels % WORD_BITS == 0:
        return _launch(kernels["pack_in_order"], device, 8 * count)
    pixel_stride, channel_stride = (shape[1], 1) if is_channels_last else (1, pixels)
    sizes = {"pixels": pixels, "groups": groups, "channels": channels}
    strides = {"pixel_stride": pixel_stride, "channel_stride": channel_stride}
    return _launch(kernels["pack_strided"], device, count, **sizes, **strides)


@plan
def _latent(
    shape: torch.Size,
    dtypes: tuple[torch.dtype, torch.dtype],
    device: torch.device,
    is_channels_last: bool,
    window: float,
    polynomial: bool,
) -> Launch:
    kernel, taps = packing_kernels(*dtypes)["latent_gradient"], shape[2] * shape[3]
    sizes = {"channels": shape[1], "taps": 1 if is_channels_last else taps}
    return _launch(kernel, device, math.prod(shape), **sizes, window=window, polynomial=polynomial)


def _launch(kernel: Kernel, device: torch.device, count: int, **scalars: float) -> Launch:
    return Launch(kernel, device, ceil_div(count, THREADS), THREADS, count=count, **scalars)


def pack_signs(x: Tensor, groups: int = 1, words: Tensor | None = None) -> Tensor:
    """The signs of an NCHW tensor in `packed_shape`, by default in a new block of the pool."""
    if words is None:
        words = default_pool(x.device).empty(packed_shape(x.shape, groups), torch.int64)
    x, is_channels_last = in_either_order(x)
    _packing(x.shape, x.dtype, x.device, groups, is_channels_last)(words, x)
    return words


def pack_weights(weight: Tensor) -> Tensor:
    return pack_signs(weight, 1, weight.new_empty(packed_shape(weight.shape), dtype=torch.int64))


def latent_gradient(weight: Tensor, grad: Tensor, window: float, polynomial: bool) -> Tensor:
    (weight, is_channels_last), dtypes = in_either_order(weight), (weight.dtype, grad.dtype)
    launch = _latent(weight.shape, dtypes, weight.device, is_channels_last, window, polynomial)
    launch(out := torch.empty_like(weight), weight, channels_last(grad))
    return out
