"""Launching cuda/signs.cu."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qnet.gpu.kernels.common import aligned, channels_last, new_images
from qnet.gpu.kernels.packing import packed_shape
from qnet.gpu.kernels.rows import Rows, row_kernels
from qnet.gpu.kernels.sums import plan_totals
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.gpu.plans import Launch, plan


@cache
def sign_kernels(
    dtype: torch.dtype, shift: int = 0, polynomial: bool = False, shortcut: str = "kNone"
) -> dict[str, Kernel]:
    shifted: dict[str, Parameter] = {"x": dtype, "shift": torch.float32}
    size: dict[str, Parameter] = {"height": np.int32, "width": np.int32}
    signatures: dict[str, dict[str, Parameter]] = {
        "pack_shifted": {"words": torch.int64, **shifted},
        "unpack_signs": {"out": dtype, "bits": torch.int64},
        "halve": {"out": dtype, "x": dtype, **size},
        "sign_gradients": {
            "out": dtype,
            "partials": torch.float32,
            **shifted,
            "grad": dtype,
            "carried": dtype,
            "window": np.float32,
            **size,
        },
    }
    options = {"SHIFT": shift, "POLYNOMIAL": int(polynomial), "SHORTCUT": shortcut}
    return row_kernels("signs.cu", dtype, signatures, **options)


@plan
def _signs(shape: Sequence[int], dtype: torch.dtype, device: torch.device, shift: int) -> Rows:
    kernels = sign_kernels(dtype, shift)
    return Rows({name: kernels[name] for name in ("pack_shifted", "unpack_signs")}, shape, device)


@plan
def _halving(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Launch:
    kernels, size = {"halve": sign_kernels(dtype)["halve"]}, _size(shape)
    return Rows(kernels, _halved(shape), device, **size).launches["halve"]


@plan
def _gradients(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    shift: int,
    carried: torch.Size | None,
    window: float,
    polynomial: bool,
) -> tuple[Rows, Launch]:
    shortcut = "kNone" if carried is None else "kIdentity" if carried == shape else "kHalved"
    kernels = sign_kernels(dtype, shift, polynomial, shortcut)
    rows = Rows(kernels, shape, device, window=window, **_size(shape))
    return rows, plan_totals(rows.parts, rows.channels, device)


def pack_shifted(x: Tensor, shift: Tensor | None, direction: int) -> Tensor:
    shape, shift = x.shape, None if shift is None else aligned(shift)
    rows = _signs(shape, x.dtype, x.device, 0 if shift is None else direction)
    out = x.new_empty(packed_shape(shape), dtype=torch.int64)
    rows.launches["pack_shifted"](out, channels_last(x), shift)
    return out


def unpack_signs(bits: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    (images, height, width, _), device = bits.shape, bits.device
    out = new_images(shape := (images, channels, height, width), dtype, device)
    _signs(shape, dtype, device, 0).launches["unpack_signs"](out, aligned(bits))
    return out


def halve(x: Tensor) -> Tensor:
    return halve_into(new_images(_halved(x.shape), x.dtype, x.device), x)


def halve_into(out: Tensor, x: Tensor) -> Tensor:
    _halving(x.shape, x.dtype, x.device)(out, channels_last(x))
    return out


def sign_gradients(
    x: Tensor,
    shift: Tensor | None,
    direction: int,
    grad: Tensor,
    carried: Tensor | None,
    window: float,
    polynomial: bool,
) -> list[Tensor]:
    options = 0 if shift is None else direction, None if carried is None else carried.shape
    rows, add_up = _gradients(x.shape, x.dtype, x.device, *options, window, polynomial)
    out, launch = torch.empty_like(x := channels_last(x)), rows.launches["sign_gradients"]
    gradients = channels_last(grad), None if carried is None else channels_last(carried)
    if shift is None:
        launch(out, None, x, None, *gradients)
        return [out]
    launch(out, partials := rows.partials(1), x, shift := aligned(shift), *gradients)
    add_up(shift_grad := torch.empty_like(shift), partials)
    return [out, shift_grad]


def _size(shape: Sequence[int]) -> dict[str, int]:
    return {"height": shape[2], "width": shape[3]}


def _halved(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], shape[1], (shape[2] + 1) // 2, (shape[3] + 1) // 2
