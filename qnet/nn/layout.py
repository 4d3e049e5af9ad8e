"""Training a whole model channels-last, the kernels' layout, without its user noticing.

A layer on its own answers in the layout that it was given, which for torch's default costs a copy
each way. Converting the model's input instead costs one copy in all. That is done only where a
trial shows that no code in the model, such as a `view`, depends on the layout.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from qnet.nn.eligibility import hooks_of, is_fusing
from qnet.nn.inference import copy_of
from qnet.ops.fused import ToChannelsLast

_TRIAL_IMAGES = 2


def prefer_channels_last(model: nn.Module) -> None:
    """Give the model a `ChannelsLastInput`, unless it has one."""
    if not any(isinstance(hook, ChannelsLastInput) for hook in model._forward_pre_hooks.values()):
        model.register_forward_pre_hook(ChannelsLastInput())


def has_users_hooks(module: nn.Module) -> bool:
    """Whether it has a forward hook that could change a value, as a `ChannelsLastInput` cannot."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return not all(isinstance(hook, ChannelsLastInput) for hook in hooks)


class ChannelsLastInput:
    """A hook that converts a training model's input. It tries again when the modules change."""

    def __init__(self) -> None:
        self._children: list[dict[str, Any]] = []  # each module's own dictionary of them
        self._tried: list[dict[str, Any]] = []  # what those held at the trial
        self._hooks: list[dict[int, Any]] = []
        self._is_unnoticed = False

    def __call__(self, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() or not model.training or len(inputs) != 1:
            return None
        if not is_fusing(x := inputs[0]) or x.stride(1) == 1 or hasattr(model, "_is_replica"):
            return None  # DataParallel's replicas are new at every step, and share this hook.
        is_current = self._children[:1] == [model._modules] and self._children == self._tried
        if not is_current:
            self._hooks = [hooks for module in model.modules() for hooks in hooks_of(module)]
        if sum(map(len, self._hooks)) > 1:  # Another hook could see a tensor inside the model.
            return None
        if not is_current:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return None
            self._children = [module._modules for module in model.modules()]
            self._tried = [dict(children) for children in self._children]
            self._is_unnoticed = _is_unnoticed(model, x)
        return (ToChannelsLast.apply(x),) if self._is_unnoticed else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # A copy makes its own trial.


def _is_unnoticed(model: nn.Module, x: Tensor) -> bool:
    """Whether a copy of the model runs channels-last, and hands out no tensor in that layout."""
    sample = x.detach()[:_TRIAL_IMAGES].clone(memory_format=torch.channels_last)
    try:
        trial, before = copy_of(model), sample.clone()
        for module in trial.modules():
            module.training &= not isinstance(module, _BatchNorm)  # It may wait for other ranks.
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            results = [trial.forward(sample)]
    except Exception:  # It is the user's code. A fault of its own shows again in the real call.
        return False
    for module in trial.modules():
        results += [value for name, value in vars(module).items() if name != "_parameters"]
    tensors = [value for value in tree_leaves(results) if isinstance(value, Tensor)]
    is_understood = all(isinstance(value, Tensor | None) for value in tree_leaves(results[0]))
    return is_understood and all(t.is_contiguous() for t in tensors) and torch.equal(sample, before)
