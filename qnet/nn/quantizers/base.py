"""What layers, the converter and the engines know of a quantizer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from qnet.errors import ConversionError

FLOAT_BITS = 32


class MissingGridError(ConversionError, NotImplementedError):
    """A quantizer trains without `grid`, but cannot be packed."""


class Encoded(NamedTuple):
    """Values as `codes * scale + offset`, with codes from 0 to 2^bits - 1."""

    codes: Tensor
    scale: Tensor
    offset: Tensor


class Quantizer(nn.Module):
    """Rounds a tensor to evenly spaced values, with a surrogate gradient.

    A subclass sets `bits`, and defines `forward`, which returns the rounded values, and `grid`.
    """

    bits: int

    def grid(self, x: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The scale and offset of `forward(x)`'s values, each broadcastable to `x`."""
        raise MissingGridError(
            f"{type(self).__name__} must define `grid(self, x)`, which returns the scale and "
            "offset of its values, before it can be packed"
        )

    @torch.no_grad()
    def encode(self, x: Tensor) -> Encoded:
        """`forward(x)` as the nearest codes on the grid."""
        values = self(x)  # First, since it may calibrate the grid.
        scale, offset = (torch.as_tensor(v, dtype=x.dtype, device=x.device) for v in self.grid(x))
        steps = (values.double() - offset) / torch.where(scale == 0, 1, scale)
        return Encoded(steps.round().long(), scale, offset)


class BinaryQuantizer(Quantizer):
    """A quantizer whose values are -m and +m. A layer with two of them has exact sums."""

    bits = 1

    def magnitude(self, x: Tensor) -> Tensor | float | None:
        """Return m, or None for 1. A weight may have one for each output channel."""
        return None

    def grid(self, x: Tensor) -> tuple[Tensor | float, Tensor | float]:
        magnitude = magnitude_of(self, x)
        return (2.0, -1.0) if magnitude is None else (2 * magnitude, -magnitude)


def magnitude_of(quantizer: BinaryQuantizer, x: Tensor) -> Tensor | None:
    """The quantizer's magnitude as a positive tensor, even if a learned one has turned negative."""
    if (magnitude := quantizer.magnitude(x)) is None:
        return None
    if isinstance(magnitude, Tensor):
        return magnitude.abs()
    return x.new_full((), abs(magnitude), dtype=torch.promote_types(x.dtype, torch.float32))


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Exactly `value`, with the derivative of `x` in reverse and in forward mode."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return (x - x.detach()).add_(value.detach())
    return value.detach()
