"""Each node in torch, rounding just where the NumPy evaluator does."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qnet import graph as g
from qnet.geometry import Window
from qnet.gpu.kernels.rows import THREAD_CHANNELS
from qnet.gpu.kernels.signs import halve_into
from qnet.ops.reference import pad
from qnet.runtime.gpu.products import compile_product
from qnet.runtime.gpu.storage import Run, Storage


def compile_node(node: g.Node, graph: g.Graph, storage: Storage, dtype: torch.dtype) -> Run:
    """`dtype` is that of the node's inputs and output."""
    source = graph.specs[node.inputs[0]]
    vector = partial(storage.per_channel, spec=source, tag=node.name)
    match node:
        case g.Product():
            return compile_product(node, source, storage, dtype)
        case g.Sign():
            return _sign(node, graph, vector)
        case g.Round():
            return _round(node, vector)
        case g.AvgPool() if dtype != torch.float32 and _is_halving(node, source):
            return halve_into
        case g.Pool():
            return _pool(node, graph, storage)
        case g.Affine():
            scale, shift = vector(node.scale), vector(node.shift)
            return lambda out, x: torch.mul(x, scale, out=out).add_(shift)
        case g.PRelu():
            slope = vector(node.slope)
            return lambda out, x: torch.where(x >= 0, x, torch.mul(x, slope, out=out), out=out)
        case g.Clip():
            return lambda out, x: torch.clamp(x, node.low, node.high, out=out)
        case g.Tanh():
            return lambda out, x: out.copy_(x.double().tanh_())
        case g.Sigmoid():
            return lambda out, x: out.copy_(x.double().sigmoid_())
        case g.Add():
            return lambda out, a, b: torch.add(a, b, out=out)
        case g.Multiply():
            return lambda out, a, b: torch.mul(a, b, out=out)
        case g.Reshape():
            return lambda out, x: out.copy_(x.reshape(out.shape))
        case g.Concat():
            return _concatenate
    raise NotImplementedError(f"the GPU runtime has no form of {node.op}")


def _sign(node: g.Sign, graph: g.Graph, vector: partial[Tensor]) -> Run:
    direction, lowered = vector(node.direction), vector(-node.threshold)
    scale, offset = vector(node.grid.scale), vector(node.grid.offset)

    def margin(out: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(lowered, x, direction, out=out)

    # Binary layers read only signs, and the margin over the threshold has the right ones.
    readers = [other for other in graph.nodes if node.name in other.inputs]
    only_signs = all(isinstance(r, g.Product) and r.is_binary(node.grid) for r in readers)
    if only_signs and node.name != graph.output:
        return margin
    return lambda out, x: margin(out, x).ge_(0).mul_(scale).add_(offset)


def _round(node: g.Round, vector: partial[Tensor]) -> Run:
    # Tensors, not numbers: torch would multiply by a number's reciprocal.
    origin, scale, offset = vector(node.origin), vector(node.scale), vector(node.offset)

    def run(out: Tensor, x: Tensor) -> None:
        torch.sub(x, origin, out=out).div_(scale).round_().add_(float(node.origin_code))
        out.nan_to_num_(0).clamp_(0, float(2**node.bits - 1)).mul_(scale).add_(offset)

    return run


def _is_halving(node: g.AvgPool, source: g.Spec) -> bool:
    height, width = source.size
    return (
        node.window == Window((2, 2), (2, 2), (0, height % 2, 0, width % 2))
        and not any(node.counted_padding)
        and source.channels % THREAD_CHANNELS == 0
    )


def _pool(node: g.Pool, graph: g.Graph, storage: Storage) -> Run:
    window = node.window

    def padded(x: Tensor, value: float) -> Tensor:
        return pad(x, window, value) if any(window.padding) else x

    if isinstance(node, g.AvgPool):
        counts = node.counts(*graph.specs[node.inputs[0]].size).reshape(graph.specs[node.name].size)
        divisors = storage.constant(counts, node.name)
        total = partial(F.avg_pool2d, kernel_size=window.kernel, stride=window.stride)
        return lambda out, x: torch.div(total(padded(x, 0), divisor_override=1), divisors, out=out)
    options = window.kernel, window.stride, 0, window.dilation
    return lambda out, x: out.copy_(F.max_pool2d(padded(x, -torch.inf), *options))


def _concatenate(out: Tensor, *parts: Tensor) -> None:
    for target, part in zip(out.split([x.shape[1] for x in parts], 1), parts, strict=True):
        target.copy_(part)
