"""Finding what a model does on the host, which a CUDA graph would refuse or silently leave out."""

import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_TORCHS_OWN = set(vars(nn.Module()))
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
    before = dict(_host_state(model, tensors))
    if waits := _lines_that_wait(work):
        return f"{waits[0]} waits for the GPU"
    for name, value in _host_state(model, tensors):
        if name not in before or before[name] != value:
            return f"each step changes {name}"
    if any(_EARLIER in notes for notes in _autograd_notes(model)):
        return "a tensor that was computed from the weights before the run still has its grad_fn"
    return None


def _autograd_notes(model: nn.Module) -> Iterator[dict[str, bool]]:
    for parameter in model.parameters():
        if parameter.requires_grad:
            node: Any = get_gradient_edge(parameter).node
            yield node.metadata


def _host_state(model: nn.Module, tensors: list[Tensor]) -> Iterator[tuple[str, object]]:
    yield "the state of Python's `random`", random.getstate()
    yield "the state of `numpy.random`", pickle.dumps(np.random.get_state())
    yield "the state of torch's CPU generator", torch.get_rng_state().numpy().tobytes()
    for path, module in model.named_modules(prefix="model"):
        for name, buffer in module.named_buffers(recurse=False):
            tensors.append(buffer)
            yield f"`{path}.{name}`", id(buffer)
        for name in sorted(vars(module).keys() - _TORCHS_OWN):
            yield f"`{path}.{name}`", _summary(vars(module)[name], tensors)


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
