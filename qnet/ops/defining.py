"""Making an op of a function that only allocates results. Its namesake in a back end fills them."""

from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import custom_op

from qnet.ops import reference
from qnet.ops.backend import backend_for

Function = Callable[..., Any]
Inputs = Callable[..., Sequence[Any]]


def _unchanged(*arguments: Any) -> Sequence[Any]:
    return arguments


def pass_op(inputs: Inputs = _unchanged) -> Callable[[Function], Function]:
    """An op without a gradient. The back end gets what `inputs` makes of the arguments."""
    return lambda allocate: direct_unless_traced(*_register(allocate, inputs))


def gradient_op(allocate: Function) -> Function:
    """Under `create_graph=True` the reference runs, since torch can differentiate that again."""
    op, _ = _register(allocate, _unchanged)

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return _fill(reference, allocate(*arguments), _name(allocate), arguments)
        return op(*arguments)

    return call


def direct_unless_traced(op: Function, run: Function) -> Function:
    """torch's dispatch of a Python op takes longer than most of these kernels do."""

    def call(*arguments: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        is_direct = not is_traced and type(arguments[0]) in (Tensor, nn.Parameter)
        return run(*arguments) if is_direct else op(*arguments)

    return call


def _register(allocate: Function, inputs: Inputs) -> tuple[Function, Function]:
    """The op, and the plain function that it runs."""
    name = _name(allocate)

    @wraps(allocate)
    def run(*arguments: Any) -> Any:
        backend = backend_for(arguments[0].device)
        return _fill(backend, allocate(*arguments), name, inputs(*arguments))

    op = custom_op(f"qnet::{name}", run, mutates_args=())
    op.register_fake(allocate)
    return op, run


def _name(allocate: Function) -> str:
    return allocate.__name__.removeprefix("_")


def _fill(backend: ModuleType, results: Any, name: str, inputs: Sequence[Any]) -> Any:
    getattr(backend, name)(*inputs, *(results if isinstance(results, tuple) else [results]))
    return results
