"""What lies between a residual unit's input and its binary convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qnet.ops.reference.activations import clip_gradient, polynomial_gradient, widen


def pack_shifted(x: Tensor, shift: Tensor | None, out: Tensor) -> None:
    """Fills `out[image, row, column]` with 64 channels a word, lowest bit first, 1 for +1."""
    bits = (_shifted(x, shift) >= 0).movedim(1, -1).long()
    bits = F.pad(bits, (0, -x.shape[1] % 64)).unflatten(-1, (-1, 64))
    out.copy_((bits << torch.arange(64, device=x.device)).sum(-1))


def unpack_signs(bits: Tensor, out: Tensor) -> None:
    ones = (bits[..., None] >> torch.arange(64, device=bits.device) & 1).flatten(-2)
    out.copy_(2 * ones[..., : out.shape[1]].movedim(-1, 1) - 1)


def halve(x: Tensor, out: Tensor) -> None:
    """2×2 averages, with the size rounded up."""
    height, width = x.shape[2:]
    x = F.pad(widen(x), (0, width % 2, 0, height % 2), "replicate")
    pairs = x[..., ::2] + x[..., 1::2]
    out.copy_((pairs[:, :, ::2] + pairs[:, :, 1::2]) / 4)


def sign_gradients(
    x: Tensor,
    shift: Tensor | None,
    grad: Tensor,
    carried: Tensor | None,
    window: float,
    polynomial: bool,
    out: Tensor,
    shift_out: Tensor,
) -> None:
    """`grad` is that of the signs, and `carried` that of `x` itself, or of `x` halved."""
    x = _shifted(x, shift)
    total = torch.empty_like(x)
    if polynomial:
        polynomial_gradient(x, grad, total)
    else:
        clip_gradient(x, grad, -window, window, total)
    if shift is not None:
        shift_out.copy_(total.sum((0, 2, 3)))
    if carried is not None:
        total += carried if carried.shape == x.shape else _halve_gradient(widen(carried), x)
    out.copy_(total)


def _shifted(x: Tensor, shift: Tensor | None) -> Tensor:
    return widen(x) if shift is None else widen(x) + shift[:, None, None]


def _halve_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.avg_pool2d_backward(grad, x, [2, 2], [2, 2], [0, 0], True, False, None)
