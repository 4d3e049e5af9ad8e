"""Fused training layers: autograd functions made of a few passes over memory.

The signs of an input are kept as bits, and a large output of a binary convolution is not kept at
all: computing it again from those bits costs little more than reading it would.

Under `create_graph=True`, a backward pass rebuilds what it kept from the layer's inputs and runs
the reference, so that torch can differentiate it again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from qnet.geometry import Window
from qnet.gpu import kernels
from qnet.gpu.plans import planned
from qnet.memory.places import note_layer
from qnet.ops import passes, reference
from qnet.ops.activations import Gradients, sign
from qnet.ops.backend import backend_for
from qnet.ops.binary import binary_conv2d, convolution_gradients
from qnet.ops.reference.norm import batch_moments, has_activation

Surrogate = tuple[float, bool]  # the gradient of a sign: `window` and `polynomial`, as in `sign`

_LARGEST_KEPT_BYTES = 16 << 20  # A larger binary convolution runs again in the backward pass.


class ConvOptions(NamedTuple):
    window: tuple[int, ...]  # as `Window.as_list`
    pad_value: int
    dtype: torch.dtype  # of the output
    of_input: Surrogate
    of_weight: Surrogate | None  # None for a weight that is quantized already
    direction: int  # of the shift: -1 for a threshold


class Operands(NamedTuple):
    """Those of `conv2d(sign(x ± shift), sign(weight) * scale, bias)`.

    As in `binary_conv2d`, `scale` gets its gradient through a weight of ±`scale`.
    """

    x: Tensor
    shift: Tensor | None
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None


class Origin(NamedTuple):
    """What a binary convolution's output can be computed from."""

    options: ConvOptions
    tensors: Sequence[Tensor | None]  # the `Operands`, then the bits of the input and of the weight


_ORIGIN = len(Operands._fields) + 2  # tensors


class NormOptions(NamedTuple):
    eps: float
    momentum: float
    relu: bool


def passes_for(x: Tensor) -> ModuleType:
    """The back end itself or, where something traces the calls, the ops that lead to it."""
    is_traced = is_compiling() or torch._C._len_torch_dispatch_stack() or type(x) is not Tensor
    return passes if is_traced else backend_for(x.device)


def is_worth_keeping(y: Tensor) -> bool:
    """Whether a binary convolution's output is too small to be computed again."""
    return y.numel() * y.element_size() <= _LARGEST_KEPT_BYTES


class SignConv(Function):
    """The convolution of `Operands`, a shortcut's input, and both signs as bits.

    A shortcut gets `x` or, if `halves`, its 2×2 averages; `None` means that there is none. Its
    gradient comes back here, so that it joins the sign's without a pass of its own.
    """

    @staticmethod
    def forward(ctx: Any, options: ConvOptions, halves: bool | None, *operands: Any) -> Any:
        run, x = passes_for(operands[0]), operands[0]
        y, bits, weight_bits = _sign_conv(run, options, *operands)
        _keep(ctx, options, *operands, bits, weight_bits)
        ctx.mark_non_differentiable(bits, weight_bits)
        ctx.set_materialize_grads(False)  # Zeros for the others would cost a launch each.
        ctx.result = y.shape
        carried = None if halves is None else run.halve(x) if halves else x.view_as(x)
        return y, carried, bits, weight_bits

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, carried: Tensor | None, *_: None) -> Gradients:
        origin, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if grad is None:
            grad = origin[0].new_zeros(ctx.result, dtype=ctx.options.dtype)
        run, grad = _receive(grad)
        of_signs = _conv_gradients(ctx.options, grad, _signs(run, ctx.options, *origin), needs)
        return None, None, *_operand_gradients(run, ctx.options, origin, of_signs, carried, needs)


class Normalize(Function):
    """A training BatchNorm, a shortcut and an activation. With its `origin`, `y` is not kept.

    `state` is the running mean, variance and count of batches, and then the vectors that
    `reference.norm` describes.
    """

    @staticmethod
    def forward(
        ctx: Any,
        origin: Origin | None,
        norm: NormOptions,
        y: Tensor,
        shortcut: Tensor | None,
        *state: Tensor,
    ) -> Tensor:
        (out, moments), vectors = _batch_norm(passes_for(y), norm, y, shortcut, *state), state[3:]
        options, source = (None, (y,)) if origin is None else origin
        kept_shortcut = shortcut if has_activation(vectors, norm.relu) else None
        _keep(ctx, options, *source, kept_shortcut, moments, *vectors)
        ctx.norm = norm
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        run, grad = _receive(grad)
        if ctx.options is None:
            gradients = _norm_gradients(run, ctx.norm, grad, *ctx.saved_tensors)
        else:
            gradients = _gradients_again(run, (ctx.options, ctx.norm), grad, *ctx.saved_tensors)
        grad_y, inner, sums = gradients
        of_shortcut = inner if ctx.needs_input_grad[3] else None
        return None, None, grad_y, of_shortcut, None, None, None, *sums.unbind()


class ResidualUnit(Function):
    """`SignConv` and then `Normalize`, with `x` for the shortcut. Takes the tensors of both."""

    @staticmethod
    def forward(ctx: Any, options: ConvOptions, norm: NormOptions, *tensors: Any) -> Tensor:
        run, operands, state = passes_for(tensors[0]), tensors[:5], tensors[5:]
        out, moments, y, bits, weight_bits = _unit(run, (options, norm), *tensors)
        kept = y if is_worth_keeping(y) else None
        _keep(ctx, options, *operands, bits, weight_bits, kept, moments, *state[3:])
        ctx.norm = norm
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (run, grad), saved, needs = _receive(grad), ctx.saved_tensors, ctx.needs_input_grad[2:]
        grad, inner, sums, *signs = _unit_gradients(run, (ctx.options, ctx.norm), grad, *saved)
        of_signs = _conv_gradients(ctx.options, grad, signs, needs)
        del grad, signs  # The next results can take their memory.
        gradients = _operand_gradients(run, ctx.options, saved, of_signs, inner, needs)
        return None, None, *gradients, None, None, None, *sums.unbind()


class Stem(Function):
    """A 7×7 convolution, BatchNorm, perhaps a ReLU, and a max pool. `x` gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any, norm: NormOptions, dtype: torch.dtype, x: Tensor, weight: Tensor, *state: Tensor
    ) -> Tensor:
        filters, ctx.norm = weight.contiguous(memory_format=torch.channels_last), norm
        out, *kept = _stem(passes_for(x), (norm, dtype), x, filters, *state)
        _keep(ctx, None, x, weight, *kept, *state[3:])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (run, grad), (eps, _, relu) = _receive(grad), ctx.norm
        x, weight, pooled, places, moments, *vectors = ctx.saved_tensors
        if torch.is_grad_enabled():
            spare = (torch.zeros_like(vectors[0]) for _ in range(3))  # statistics
            pooled, places, moments = run.stem_pool(x, weight, vectors[0], pooled.dtype, 0, *spare)
        sums, *inner = run.activation_gradients(grad, pooled, None, moments, vectors, eps, relu)
        grad_weight = None
        if ctx.needs_input_grad[3]:
            inputs = x, weight, inner[0] if inner else grad, places, moments, vectors[0], sums
            grad_weight = run.stem_gradient(*inputs, eps)
        return None, None, None, grad_weight, None, None, None, *sums.unbind()


class ToChannelsLast(Function):
    """A copy in that layout. Its gradient goes back in the default one, which `view` needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.contiguous()


def _keep(ctx: Any, options: ConvOptions | None, *tensors: Tensor | None) -> None:
    ctx.options = options
    ctx.save_for_backward(*tensors)
    if not is_compiling():
        note_layer(ctx)


def _receive(grad: Tensor) -> tuple[ModuleType, Tensor]:
    """The passes for a backward pass, and its gradient in their layout."""
    run = reference if torch.is_grad_enabled() else passes_for(grad)
    return run, grad.contiguous(memory_format=torch.channels_last)


def _sequence(passes: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of `run`, options and tensors. On the kernels, it is planned as a whole."""
    on_kernels = planned(partial(passes, kernels))

    def call(run: ModuleType, *arguments: Any) -> Any:
        return on_kernels(*arguments) if run is kernels else passes(run, *arguments)

    return call


@_sequence
def _sign_conv(run: ModuleType, options: ConvOptions, *operands: Any) -> tuple[Tensor, ...]:
    x, shift, weight, scale, bias = operands
    bits, weight_bits = run.pack_shifted(x, shift, options.direction), run.pack_weights(weight)
    y = run.packed_conv2d(bits, weight_bits, scale, bias, x.shape[1], *options[:3])
    return y, bits, weight_bits


@_sequence
def _batch_norm(
    run: ModuleType, norm: NormOptions, y: Tensor, shortcut: Tensor | None, *state: Tensor
) -> tuple[Tensor, Tensor]:
    moments = run.moments(y, norm.momentum, *state[:3])
    return run.normalize(y, shortcut, moments, state[3:], norm.eps, norm.relu), moments


@_sequence
def _unit(run: ModuleType, options: tuple[ConvOptions, NormOptions], *tensors: Any) -> Any:
    y, *bits = _sign_conv(run, options[0], *tensors[:5])
    return *_batch_norm(run, options[1], y, tensors[0], *tensors[5:]), y, *bits


@_sequence
def _stem(run: ModuleType, options: tuple[NormOptions, torch.dtype], *tensors: Any) -> Any:
    ((eps, momentum, relu), dtype), (x, weight, *state) = options, tensors
    pooled, places, moments = run.stem_pool(x, weight, state[3], dtype, momentum, *state[:3])
    return run.normalize(pooled, None, moments, state[3:], eps, relu), pooled, places, moments


@_sequence
def _norm_gradients(
    run: ModuleType,
    norm: NormOptions,
    grad: Tensor,
    y: Tensor,
    shortcut: Tensor | None,
    moments: Tensor,
    *vectors: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `y` and of the shortcut, and a row for each vector."""
    (eps, _, relu), moments = norm, batch_moments(y) if torch.is_grad_enabled() else moments
    sums, *inner = run.activation_gradients(grad, y, shortcut, moments, vectors, eps, relu)
    grad = inner[0] if inner else grad
    return run.norm_gradient(grad, y, moments, vectors[0], sums, eps), grad, sums


@_sequence
def _gradients_again(
    run: ModuleType, options: tuple[ConvOptions, NormOptions], grad: Tensor, *saved: Any
) -> Any:
    """`_norm_gradients`, with the tensors of its `Origin` in place of `y`."""
    conv, (x, _, _, scale, bias, bits, weight_bits) = options[0], saved[:_ORIGIN]
    if torch.is_grad_enabled():
        (x, weight), window = _signs(run, conv, *saved[:_ORIGIN]), Window.from_list(conv.window)
        y = binary_conv2d(x, weight, bias, scale=scale, window=window, pad_value=conv.pad_value)
    else:
        y = run.packed_conv2d(bits, weight_bits, scale, bias, x.shape[1], *conv[:3])
    return _norm_gradients(run, options[1], grad, y, *saved[_ORIGIN:])


@_sequence
def _unit_gradients(
    run: ModuleType, options: tuple[ConvOptions, NormOptions], grad: Tensor, *saved: Any
) -> Any:
    """All that comes before the convolution's own gradients: `_norm_gradients` and `_signs`."""
    origin, (y, moments, *vectors) = saved[:_ORIGIN], saved[_ORIGIN:]
    rest = origin[0] if has_activation(vectors, options[1].relu) else None, moments, *vectors
    if y is None or torch.is_grad_enabled():
        gradients = _gradients_again(run, options, grad, *origin, *rest)
    else:
        gradients = _norm_gradients(run, options[1], grad, y, *rest)
    return *gradients, *_signs(run, options[0], *origin)


@_sequence
def _signs(run: ModuleType, options: ConvOptions, *origin: Any) -> tuple[Tensor, Tensor]:
    """The quantized input and weight."""
    x, shift, weight, _, _, bits, weight_bits = origin
    if torch.is_grad_enabled():
        x = x if shift is None else x + options.direction * shift[:, None, None]
        weight = weight if options.of_weight is None else sign(weight, *options.of_weight)
        return sign(x, *options.of_input).to(options.dtype), weight.to(options.dtype)
    kind = x.shape[1], options.dtype
    weight = weight if options.of_weight is None else run.unpack_signs(weight_bits, *kind)
    return run.unpack_signs(bits, *kind), weight


@_sequence
def _through_signs(run: ModuleType, options: ConvOptions, *tensors: Any) -> Gradients:
    """The gradients of `x`, `shift` and `weight`, from those of their signs that are given."""
    x, shift, weight, grad_x, carried, grad_weight = tensors
    of_input, shifted = [], (x, shift, options.direction)
    if grad_x is not None:
        of_input = run.sign_gradients(*shifted, grad_x, carried, *options.of_input)
    if grad_weight is not None and options.of_weight is not None:
        grad_weight = run.latent_gradient(weight, grad_weight, *options.of_weight)
    return *[*of_input, None, None][:2], grad_weight


def _conv_gradients(
    options: ConvOptions, grad: Tensor, signs: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    """Those of the two `signs` and of the bias. `needs` has an entry for each of the `Operands`."""
    (x, weight), needed = signs, (needs[0] or needs[1], needs[2], needs[4])
    return convolution_gradients(grad, x, weight, options.window, 1, options.pad_value, needed)


def _operand_gradients(
    run: ModuleType,
    options: ConvOptions,
    origin: Sequence[Any],
    of_signs: Gradients,
    carried: Tensor | None,
    needs: Sequence[bool],
) -> Gradients:
    """Those of the `Operands`. `carried` is the gradient of the shortcut's input."""
    (x, shift, weight), (grad_x, grad_weight, grad_bias) = origin[:3], of_signs
    if grad_x is not None and grad_x.dtype != x.dtype:
        grad_x = grad_x.to(x.dtype)
    given = grad_x, carried, grad_weight
    grad_x, grad_shift, grad_weight = _through_signs(run, options, x, shift, weight, *given)
    of_input = grad_x if needs[0] else None, grad_shift if needs[1] else None
    return *of_input, grad_weight, None, grad_bias
