"""A model as a list of operations, each with the name that it will have in the packed file."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from qnet.errors import ConversionError, QNetWarning
from qnet.nn.inference import copy_of
from qnet.nn.leaves import Tracer
from qnet.nn.quantizers import Calibrated, Stage
from qnet.nn.quantizers.calibration import is_blank
from qnet.text import listing


@dataclass(frozen=True)
class Trace:
    """A traced model. `source` is the model itself, or its copy if tracing had to calibrate it."""

    source: nn.Module
    module: fx.GraphModule
    names: dict[fx.Node, str]
    values: dict[fx.Node, Any]  # on the example batch

    def module_of(self, node: fx.Node) -> nn.Module:
        return self.module.get_submodule(str(node.target))


def input_codes(layer: str) -> str:
    """The name of a Q layer's quantized input."""
    return f"{layer}/input"


@torch.no_grad()
def trace(model: nn.Module, example: Tensor, first_batch: Tensor | None = None) -> Trace:
    """Trace a float32 copy of the model, on the CPU and in evaluation mode.

    Quantizers that have seen no data are fitted to `first_batch`, by default `example`.
    """
    root = copy_of(model).cpu().float().eval()
    unfitted = {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, Calibrated) and module.reached_stage() == Stage.UNFITTED
    }
    if Tracer().is_leaf_module(root, ""):  # A tracer sees a layer only inside a parent.
        root = nn.Sequential(root).eval()
    try:
        if unfitted and first_batch is not None:
            root(first_batch.clone())
        expected = root(example.clone())
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        shape = tuple(example.shape)
        raise ConversionError(f"the model fails on an input of shape {shape}: {error}") from error
    _report_first_fit(unfitted, example if first_batch is None else first_batch)
    if not isinstance(expected, Tensor):
        raise ConversionError(f"the model must return one tensor, not {type(expected).__name__}")
    try:
        module = fx.GraphModule(root, Tracer().trace(root, _default_arguments(root)))
    except Exception as error:  # Tracing runs the user's code on proxies.
        raise ConversionError(f"torch.fx cannot trace the model: {error}") from error

    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    if not torch.allclose(interpreter.run(example.clone()), expected, 1e-5, 1e-6, equal_nan=True):
        raise ConversionError(
            "the traced model differs from the model. Look for randomness, a hook on the model, or "
            "an in-place operation such as += on a tensor that is read again"
        )
    return Trace(root if unfitted else model, module, _name_nodes(module.graph), interpreter.env)


def _default_arguments(model: nn.Module) -> dict[str, Any]:
    """`forward`'s optional parameters, which a packed model leaves at their defaults."""
    _, *others = inspect.signature(model.forward).parameters.values()
    return {p.name: p.default for p in others if p.default is not p.empty}


def _report_first_fit(quantizers: dict[str, Calibrated], batch: Tensor) -> None:
    """Name those that have just been given a scale. A threshold may have stayed at 0."""
    if not (fitted := [name for name, q in quantizers.items() if q.stage and q.fitted.any()]):
        return
    names = listing(fitted, most=3)
    if is_blank(batch):
        raise ConversionError(
            "these quantizers have seen no data, and a blank example cannot give them scales. "
            f"Train or calibrate the model, or pass real inputs as the example: {names}"
        )
    warnings.warn(
        f"these quantizers have seen no data, so their scales are fitted to the example: {names}",
        QNetWarning,
        stacklevel=5,
    )


def _name_nodes(graph: fx.Graph) -> dict[fx.Node, str]:
    """A layer goes by its path, and a function by its name under the module that calls it."""
    names: dict[fx.Node, str] = {}
    taken: set[str] = set()
    for node in graph.nodes:
        if node.op in ("call_function", "call_method"):
            callers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            base = ".".join([*callers[-1:], getattr(node.target, "__name__", str(node.target))])
        else:
            base = "input" if node.op == "placeholder" else str(node.target)
        name, number = base, 1
        while name in taken:
            name = f"{base}#{(number := number + 1)}"
        taken.add(name)
        names[node] = name
    return names
