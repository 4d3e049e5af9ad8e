"""The single passes of a fused layer, as ops without gradients. `fused` composes them.

`reference` says what each computes. Tensors are NCHW in shape, and results are channels-last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.library import custom_op

from qnet.geometry import Window
from qnet.gpu.kernels.common import wide
from qnet.gpu.kernels.packing import packed_shape
from qnet.ops.backend import backend_for
from qnet.ops.defining import direct_unless_traced, pass_op
from qnet.ops.reference.norm import has_activation


def _images(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=wide(like.dtype))


@pass_op()
def pack_shifted(x: Tensor, shift: Tensor | None) -> Tensor:
    return x.new_empty(packed_shape(x.shape), dtype=torch.int64)


@pass_op(lambda bits, *_: [bits])
def unpack_signs(bits: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    return _images(bits, (bits.shape[0], channels, *bits.shape[1:3]), dtype)


@pass_op(lambda *given: [*given[:4], Window.from_list(given[4]), given[5]])
def packed_conv2d(
    bits: Tensor,
    weight_bits: Tensor,
    scale: Tensor | None,
    channels: int,
    window: list[int],
    pad_value: int,
    dtype: torch.dtype,
) -> Tensor:
    size = Window.from_list(window).output_size(*bits.shape[1:3])
    return _images(bits, (bits.shape[0], weight_bits.shape[0], *size), dtype)


@pass_op()
def halve(x: Tensor) -> Tensor:
    return _images(x, (*x.shape[:2], *((side + 1) // 2 for side in x.shape[2:])))


@pass_op()
def sign_gradients(
    x: Tensor,
    shift: Tensor | None,
    grad: Tensor,
    carried: Tensor | None,
    window: float,
    polynomial: bool,
) -> tuple[Tensor, Tensor]:
    return _images(x, x.shape), _floats(x, 0 if shift is None else x.shape[1])


@pass_op()
def moments(y: Tensor) -> Tensor:
    return _floats(y, 2, y.shape[1])


def _track_moments(
    moments: Tensor, count: int, momentum: float, mean: Tensor, variance: Tensor, batches: Tensor
) -> None:
    backend_for(moments.device).track_moments(moments, count, momentum, mean, variance, batches)


track_moments = direct_unless_traced(
    custom_op("qnet::track_moments", _track_moments, mutates_args=("mean", "variance", "batches")),
    _track_moments,
)


@pass_op()
def normalize(
    y: Tensor,
    shortcut: Tensor | None,
    moments: Tensor,
    vectors: list[Tensor],
    eps: float,
    relu: bool,
) -> Tensor:
    return _images(y, y.shape)


@pass_op()
def activation_gradients(
    grad: Tensor,
    y: Tensor,
    shortcut: Tensor | None,
    moments: Tensor,
    vectors: list[Tensor],
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    inner = _images(y, y.shape) if has_activation(vectors, relu) else y.new_empty(0)
    return inner, _floats(y, len(vectors), y.shape[1])


@pass_op()
def norm_gradient(
    grad: Tensor, y: Tensor, moments: Tensor, weight: Tensor, sums: Tensor, eps: float
) -> Tensor:
    return _images(y, y.shape)


@pass_op(lambda *given: given[:3])
def stem_pool(
    x: Tensor, weight: Tensor, norm_weight: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[0], weight.shape[0], *((side + 3) // 4 for side in x.shape[2:])
    return _images(x, shape, dtype), _images(x, shape, torch.uint8), _floats(weight, 2, shape[1])


@pass_op()
def stem_gradient(
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    places: Tensor,
    moments: Tensor,
    norm_weight: Tensor,
    sums: Tensor,
    eps: float,
) -> Tensor:
    return torch.empty_like(weight)
