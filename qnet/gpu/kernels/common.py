"""What the kernel wrappers share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qnet.errors import ArgumentError
from qnet.files import shipped
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.memory import default_pool
from qnet.memory.debugging import is_debugging

THREADS = 256
VECTOR_BYTES = 16
_LINE_WORDS = 16  # of 64 bits, in a cache line
_OUTPUTS = {"out", "words", "step_sums", "partials"}
_C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}


def c_type(dtype: torch.dtype) -> str:
    if dtype not in _C_TYPES:
        raise ArgumentError(f"the kernels take {', '.join(map(str, _C_TYPES))}, not {dtype}")
    return _C_TYPES[dtype]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel computes."""
    return torch.promote_types(dtype, torch.float32)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shipped_kernel(
    file: str,
    name: str,
    parameters: Mapping[str, Parameter],
    constants: Mapping[str, int | str],
    min_architecture: int = 0,
    *,
    alignment: int = VECTOR_BYTES,
    outputs: Collection[str] = _OUTPUTS,
    **options: Any,
) -> Kernel:
    return Kernel(
        (shipped("cuda") / file).read_text(encoding="utf-8"),
        name,
        parameters,
        constants=constants,
        options=["--fmad=false"],  # Round every operation, as the reference does.
        min_architecture=min_architecture,
        alignment=alignment,
        outputs=parameters.keys() & outputs,
        **options,
    )


def aligned(x: Tensor) -> Tensor:
    """A dense tensor, copied if it starts in the middle of a vector."""
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x


def vector(x: Tensor | None) -> Tensor | None:
    """Per-channel parameters, as the kernels read them."""
    return None if x is None else aligned(x.contiguous())


def channels_last(x: Tensor) -> Tensor:
    return aligned(x.contiguous(memory_format=torch.channels_last))


def laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    """`x` with the type and memory order of a dense tensor, copied only if need be."""
    if x.dtype == model.dtype and x.stride() == model.stride():
        return aligned(x)
    return torch.empty_like(model).copy_(x)


def scratch(device: torch.device, *counts: int, is_brief: bool = False) -> Sequence[Tensor]:
    """Buffers of so many 64-bit words, each aligned and perhaps a little longer.

    They share one block, which is quicker, unless a check needs to see where each ends. Brief
    ones are the pool's workspace.
    """
    pool = default_pool(device)
    if is_debugging() or not pool.is_caching:
        return [pool.empty(count, torch.int64) for count in counts]
    sizes = [ceil_div(count, _LINE_WORDS) * _LINE_WORDS for count in counts]
    take = pool.workspace if is_brief else pool.empty
    return take(sum(sizes), torch.int64).split_with_sizes(sizes)
