"""The elementwise quantizing ops and their surrogate gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from qnet.errors import ArgumentError
from qnet.memory.debugging import is_debugging
from qnet.memory.places import current_layer, in_layer
from qnet.ops.backend import backend_for
from qnet.ops.defining import gradient_op

Gradients = tuple[Tensor | None, ...]


def _output_like(x: Tensor, *_: object) -> Tensor:
    if not x.is_floating_point():
        raise ArgumentError(f"only floating-point tensors can be quantized, not {x.dtype}")
    return torch.empty_like(x)


@custom_op("qnet::sign", mutates_args=())
def sign(x: Tensor, window: float = 1.0, polynomial: bool = False) -> Tensor:
    """+1 where `x >= 0`, else -1.

    The gradient passes where `|x| <= window` or, if `polynomial`, is `2 - 2|x|` where `|x| < 1`.
    """
    out = _output_like(x)
    backend_for(x.device).sign(x, out)
    return out


@custom_op("qnet::unit_quantize", mutates_args=())
def unit_quantize(x: Tensor, bits: int) -> Tensor:
    """`round(clip(x, 0, 1) * n) / n` with `n = 2^bits - 1`. The gradient passes inside the clip."""
    if not 1 <= bits <= 31:
        raise ArgumentError(f"bits must be from 1 to 31, not {bits}")
    out = _output_like(x)
    backend_for(x.device).unit_quantize(x, bits, out)
    return out


@custom_op("qnet::uniform_quantize", mutates_args=())
def uniform_quantize(x: Tensor, step: Tensor, low: int, high: int, rounding_term: bool) -> Tensor:
    """`clip(round(x / step), low, high) * step`, for one float32 `step`.

    Strictly inside the clip `x` gets the gradient, and with `rounding_term` the step gets
    `round(x / step) - x / step` times it. Elsewhere the step gets the level times it.
    """
    out = _output_like(x)
    if step.numel() != 1 or step.dtype != torch.float32 or step.device != x.device:
        raise ArgumentError(f"the step must be one float32 value on {x.device}")
    backend_for(x.device).uniform_quantize(x, step, low, high, out)
    return out


@gradient_op
def _uniform_gradients(
    x: Tensor, grad: Tensor, step: Tensor, low: int, high: int, rounding_term: bool
) -> tuple[Tensor, Tensor]:
    return _output_like(x), torch.empty_like(step)


@gradient_op
def _clip_gradient(x: Tensor, grad: Tensor, low: float, high: float) -> Tensor:
    return _output_like(x)


@gradient_op
def _polynomial_gradient(x: Tensor, grad: Tensor) -> Tensor:
    return _output_like(x)


def _sign_backward(grad: Tensor, x: Tensor, window: float, polynomial: bool) -> Gradients:
    if polynomial:
        return _polynomial_gradient(x, grad), None, None
    return _clip_gradient(x, grad, -window, window), None, None


def _unit_quantize_backward(grad: Tensor, x: Tensor, bits: int) -> Gradients:
    return _clip_gradient(x, grad, 0.0, 1.0), None


def _uniform_quantize_backward(grad: Tensor, x: Tensor, step: Tensor, *options: Any) -> Gradients:
    return *_uniform_gradients(x, grad, step, *options), None, None, None


def _register_gradient(
    op: Any, gradients: Callable[..., Gradients], uses_pool: bool = False
) -> None:
    """`gradients` takes the output's gradient and the op's inputs, whose tensors come first.

    No module is running in a backward pass, so it gets its layer's name here, if it needs one.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor)))
        ctx.options = [value for value in inputs if not isinstance(value, Tensor)]
        ctx.layer = current_layer() if output.is_cuda and (uses_pool or is_debugging()) else ""

    def backward(ctx: Any, grad: Tensor) -> Gradients:
        with in_layer(ctx.layer):
            return gradients(grad, *ctx.saved_tensors, *ctx.options)

    op.register_autograd(backward, setup_context=save)


_register_gradient(sign, _sign_backward)
_register_gradient(unit_quantize, _unit_quantize_backward)
_register_gradient(uniform_quantize, _uniform_quantize_backward, uses_pool=True)
for _op in (sign, unit_quantize, uniform_quantize):
    _op.register_fake(_output_like)
