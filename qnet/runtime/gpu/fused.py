"""Chains and stems as launches."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnet import graph as g
from qnet.gpu import kernels
from qnet.gpu.kernels.convolution import plan_form
from qnet.gpu.kernels.packing import pack_signs
from qnet.gpu.kernels.steps import conv_steps_kernel, plan_steps, steps_kernel
from qnet.memory.places import in_layer
from qnet.runtime.gpu.chains import Chain
from qnet.runtime.gpu.products import binary_shape, prepared
from qnet.runtime.gpu.storage import BITS, Run, Storage


def compile_chain(chain: Chain, graph: g.Graph, storage: Storage, dtype: torch.dtype) -> Run:
    """The run takes the result and the sign's bits, each perhaps `None`, and then the inputs."""
    name = chain.nodes[0].name
    steps, channels = list(_steps(chain, graph)), graph.specs[name].channels
    names = tuple(step for step, _ in steps)
    rows = [np.broadcast_to(row, channels) for _, parameters in steps for row in parameters]
    vectors = storage.constant(np.array(rows, np.float32), name) if rows else None

    def typed(x: Tensor | None) -> Tensor | None:
        return None if x is None else x.to(dtype)

    if chain.conv is None:
        kernel = steps_kernel(dtype, names)
        return lambda out, bits, x, addend=None: plan_steps(kernel, x.shape, x.device)(
            out, bits, typed(x), typed(addend), vectors
        )

    shape = binary_shape(chain.conv, graph.specs[chain.source], dtype)
    conv, kernel = conv_steps_kernel(shape, names)
    weights, layer = prepared(chain.conv, conv, storage), chain.conv.layer

    def run(out: Tensor | None, bits: Tensor | None, x: Tensor, addend: Any = None) -> None:
        with in_layer(layer):
            pixels, x = len(x) * math.prod(shape.out_size), x if x.dtype == BITS else pack_signs(x)
            plan_form(conv, kernel, pixels, x.device)(
                out, bits, x, *weights, typed(addend), vectors
            )

    return run


def _steps(chain: Chain, graph: g.Graph) -> Iterator[tuple[str, list[Any]]]:
    """Each step's name in cuda/steps.cuh, and its parameters."""
    if (conv := chain.conv) is not None and (grid := graph.specs[chain.source].grid):
        scale = conv.sum_scale(grid)
        if conv.bias is not None or (scale != 1).any():
            yield "Affine", [scale, 0 if conv.bias is None else conv.bias]
    for node in chain.steps:
        match node:
            case g.Affine():
                yield "Affine", [node.scale, node.shift]
            case g.PRelu():
                yield "PRelu", [node.slope]
            case g.Clip():
                yield "Clip", [node.low, np.inf if node.high is None else node.high]
            case _:
                yield "Add", []
    if chain.result is not None:
        yield "Store", []
    if chain.sign is not None:
        yield "Sign", [chain.sign.direction, chain.sign.threshold]


def compile_stem(nodes: list[Any], storage: Storage) -> Run:
    conv, *clips, _ = nodes
    weight = storage.constant(g.as_floats(conv.weight), conv.layer)
    bias = storage.constant(np.zeros(len(weight)) if conv.bias is None else conv.bias, conv.layer)

    def run(out: Tensor, x: Tensor) -> None:
        kernels.stem(x, weight, bias, out)
        for clip in clips:  # It commutes with the pool.
            out.clamp_(clip.low, clip.high)

    return run
