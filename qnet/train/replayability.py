"""Finding what a model does on the host, which a CUDA graph would refuse or silently leave out."""

import inspect
import pickle
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from qnet.nn.eligibility import hooks_of

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_TORCHS_OWN = set(vars(nn.Module()))
_LIBRARIES = {"torch", "qnet", "numpy", *sys.stdlib_module_names}
_EARLIER = "qnet: made before training"
_SYNC_WARNING = "called a synchronizing CUDA operation"


def mark_earlier_graphs(model: nn.Module) -> None:
    """Call before the first step. A mark lasts only while an autograd graph holds its parameter.

    Such a graph ties the parameter's gradient to its own stream, which a capture cannot join.
    """
    for notes in _autograd_notes(model):
        notes[_EARLIER] = True


def find_obstacle(model: nn.Module, work: Callable[[], object]) -> str | None:
    """Do the work, which runs the model, and say why a replay would not do the same, if so."""
    tensors: list[Tensor] = []  # kept alive, so that no other tensor can get their ids
    before = _host_state(model, tensors)
    if waits := _lines_that_wait(work):
        return f"{waits[0]} waits for the GPU"
    for name, value in _host_state(model, tensors).items():
        if before.get(name) != value:
            return f"each step changes {name}"
    if any(_EARLIER in notes for notes in _autograd_notes(model)):
        return "a tensor that was computed from the weights before the run still has its grad_fn"
    return None


def _autograd_notes(model: nn.Module) -> Iterator[dict[str, bool]]:
    for parameter in model.parameters():
        if parameter.requires_grad:
            node: Any = get_gradient_edge(parameter).node
            yield node.metadata


def _host_state(model: nn.Module, tensors: list[Tensor]) -> dict[str, list[object]]:
    """Return summaries of the values that each name stands for. Closures may share a name."""
    state: dict[str, list[object]] = {
        "the state of Python's `random`": [random.getstate()],
        "the state of `numpy.random`": [pickle.dumps(np.random.get_state())],
        "the state of torch's CPU generator": [torch.get_rng_state().numpy().tobytes()],
    }
    for name, buffer in model.named_buffers(prefix="model"):
        tensors.append(buffer)
        state[f"`{name}`"] = [id(buffer)]
    for name, value in _variables(model):
        state.setdefault(f"`{name}`", []).append(_summary(value, tensors))
    return state


def _variables(model: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield the modules' attributes, then all that a user's code can reach from them, by name."""
    waiting: deque[tuple[str, object]] = deque()
    for path, module in model.named_modules(prefix="model"):
        waiting += [(f"{path}.{n}", v) for n, v in vars(module).items() if n not in _TORCHS_OWN]
        waiting += [(f"{path}'s hook", h) for hooks in hooks_of(module) for h in hooks.values()]
        waiting.append((path, type(module)))
    seen: dict[int, object] = {}
    while waiting:
        name, value = waiting.popleft()
        yield name, value
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _references(name, value)


def _references(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield a function's globals and closure, or the attributes of a user's class or object."""
    if isinstance(value, partial):
        yield from ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, MethodType):
        yield from ((name, part) for part in (value.__func__, value.__self__))
    elif isinstance(value, FunctionType):
        yield from _variables_of(value)
    elif isinstance(value, type):
        for owner in (c for c in value.__mro__ if _is_users(c.__module__)):
            yield from ((f"{owner.__name__}.{key}", part) for key, part in vars(owner).items())
    elif isinstance(value, SimpleNamespace) or (
        _is_users(type(value).__module__) and not isinstance(value, nn.Module | Tensor)
    ):
        yield name, type(value)
        yield from ((f"{name}.{key}", part) for key, part in getattr(value, "__dict__", {}).items())


def _variables_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the variables from outside that a user's function names, behind any decorator."""
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        yield function.__name__, wrapped
    if _is_users(function.__globals__.get("__name__")):
        code, names = function.__code__, function.__globals__
        yield from ((name, names[name]) for name in _names_in(code) if name in names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _is_users(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _summary(value: object, tensors: list[Tensor], depth: int = 2) -> object:
    """Something that differs once the value has been replaced, or changed on the host."""
    if isinstance(value, Tensor):
        tensors.append(value)
        is_small = value.is_cpu and value.numel() == 1 and not value.requires_grad
        return id(value), repr(value.item()) if is_small else None
    if isinstance(value, int | float | str | np.number):
        return repr(value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    if isinstance(value, list | tuple | set | dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [_summary(item, tensors, depth - 1) for item in items]
    return None


def _lines_that_wait(work: Callable[[], object]) -> list[str]:
    """Do the work, and list where torch waits for the GPU, as `.item()` does."""
    if not torch.cuda.is_initialized():
        work()
        return []
    lines, show, mode = [], warnings.showwarning, torch.cuda.get_sync_debug_mode()
    caller = threading.current_thread()

    def note(message: Any, kind: Any, file: str, line: int, *rest: Any) -> None:
        if _SYNC_WARNING not in str(message):
            show(message, kind, file, line, *rest)
        # The loader's threads may wait. Python calls those that autograd starts dummies.
        elif (thread := threading.current_thread()) is caller or thread.name.startswith("Dummy"):
            lines.append(f"{file}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return lines
