"""What lies between a residual unit's input and its binary convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qnet.ops.reference.activations import as_images, clip_gradient, polynomial_gradient, widen


def pack_shifted(x: Tensor, shift: Tensor | None, direction: int) -> Tensor:
    """The signs of `x + direction * shift`, for a direction of ±1.

    They are `[image, row, column, word]`, with 64 channels a word, lowest bit first, 1 for +1.
    """
    bits = (_shifted(x, shift, direction) >= 0).movedim(1, -1).long()
    bits = F.pad(bits, (0, -x.shape[1] % 64)).unflatten(-1, (-1, 64))
    return (bits << torch.arange(64, device=x.device)).sum(-1).contiguous()


def pack_weights(weight: Tensor) -> Tensor:
    """As `pack_shifted`, for any layout and any number of channels."""
    return pack_shifted(weight, None, 1)


def unpack_signs(bits: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    ones = (bits[..., None] >> torch.arange(64, device=bits.device) & 1).flatten(-2)
    return as_images(2 * ones[..., :channels].movedim(-1, 1) - 1, dtype)


def halve(x: Tensor) -> Tensor:
    """2×2 averages, with the size rounded up."""
    height, width = x.shape[2:]
    even = F.pad(widen(x), (0, width % 2, 0, height % 2), "replicate")
    pairs = even[..., ::2] + even[..., 1::2]
    return as_images((pairs[:, :, ::2] + pairs[:, :, 1::2]) / 4, x.dtype)


def sign_gradients(
    x: Tensor,
    shift: Tensor | None,
    direction: int,
    grad: Tensor,
    carried: Tensor | None,
    window: float,
    polynomial: bool,
) -> list[Tensor]:
    """The gradient of `x`, and that of `shift` if there is one.

    `grad` is that of the signs, and `carried` that of `x` itself, or of `x` halved.
    """
    total = _surrogate(shifted := _shifted(x, shift, direction), grad, window, polynomial)
    of_shift = [] if shift is None else [direction * total.sum((0, 2, 3))]
    if carried is not None:
        is_whole = carried.shape == x.shape
        total = total + (carried if is_whole else _halve_gradient(widen(carried), shifted))
    return [as_images(total, x.dtype), *of_shift]


def latent_gradient(weight: Tensor, grad: Tensor, window: float, polynomial: bool) -> Tensor:
    """The gradient of a weight from that of its signs, channels-last only if the weight is."""
    is_channels_last = weight.is_contiguous(memory_format=torch.channels_last)
    return _surrogate(weight if is_channels_last else weight.contiguous(), grad, window, polynomial)


def _surrogate(x: Tensor, grad: Tensor, window: float, polynomial: bool) -> Tensor:
    out = torch.empty_like(x)
    if polynomial:
        polynomial_gradient(x, grad, out)
    else:
        clip_gradient(x, grad, -window, window, out)
    return out


def _shifted(x: Tensor, shift: Tensor | None, direction: int) -> Tensor:
    return widen(x) if shift is None else widen(x) + direction * shift[:, None, None]


def _halve_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.avg_pool2d_backward(grad, x, [2, 2], [2, 2], [0, 0], True, False, None)
