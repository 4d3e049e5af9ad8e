"""A whole packed model."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from qnet.errors import FormatError, QNetError
from qnet.graph.node import Node, Spec, require
from qnet.graph.tensors import Floats, Value, as_floats
from qnet.images import Preprocess

MAX_NODES = 10_000
MAX_VALUES = 2**26  # in one sample of any tensor, padding included; also pixels × window taps


@dataclass(frozen=True, eq=False, kw_only=True)
class Graph:
    """Nodes in running order. A graph that can be constructed has consistent shapes."""

    input: str
    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    output: str
    classes: tuple[str, ...] | None = None
    preprocess: Preprocess | None = None
    specs: dict[str, Spec] = field(init=False, repr=False, default_factory=dict)

    def __post_init__(self) -> None:
        require(len(self.nodes) <= MAX_NODES, f"a graph has at most {MAX_NODES:,} nodes")
        self.specs[self.input] = _within_limits(Spec(self.input_shape))
        for node in self.nodes:
            try:
                self.specs[node.name] = self._infer(node)
            except QNetError as error:
                raise FormatError(f"node {node.name!r} ({node.op}): {error}") from None
        require(self.output in self.specs, f"no node computes the output {self.output!r}")
        if self.classes is not None:
            is_binary = self.output_shape == (1,) and len(self.classes) == 2  # one logit
            require(
                is_binary or self.output_shape == (len(self.classes),),
                f"{len(self.classes)} class names for an output of shape {self.output_shape}. Give "
                "one for each output, with no heading",
            )
        if self.preprocess is not None:
            require(
                self.preprocess.shape == self.input_shape,
                f"preprocessing gives {self.preprocess.shape}; the input is {self.input_shape}",
            )

    def _infer(self, node: Node) -> Spec:
        require(node.name not in self.specs, "the name is taken")
        count = len(node.inputs)
        require(count > 0 and node.arity in (count, None), f"cannot take {count} inputs")
        for name in node.inputs:
            require(name in self.specs, f"its input {name!r} is not computed before it")
        inputs = [self.specs[name] for name in node.inputs]
        if window := getattr(node, "window", None):
            _within_limits(Spec((inputs[0].channels, *window.padded_size(*inputs[0].size))))
            _within_limits(Spec((window.taps, *window.output_size(*inputs[0].size))))
        return _within_limits(node.infer(*inputs))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.specs[self.output].shape

    @property
    def ends_in_sigmoid(self) -> bool:
        """Whether the outputs are probabilities already."""
        nodes, name = {node.name: node for node in self.nodes}, self.output
        while name in nodes and nodes[name].op == "reshape":
            name = nodes[name].inputs[0]
        return name in nodes and nodes[name].op == "sigmoid"

    def uses(self) -> Counter[str]:
        """How often each value is read, counting the graph's output."""
        return Counter([self.output, *(name for node in self.nodes for name in node.inputs)])

    def evaluate(self, x: Floats) -> Floats:
        """Run a batch in plain NumPy."""
        values: dict[str, Value] = {self.input: x}
        remaining = self.uses()
        with np.errstate(invalid="ignore", over="ignore"):
            for node in self.nodes:
                values[node.name] = node.evaluate(*(values[name] for name in node.inputs))
                remaining.subtract(node.inputs)
                values = {name: value for name, value in values.items() if remaining[name]}
        return as_floats(values[self.output])


def _within_limits(spec: Spec) -> Spec:
    require(
        len(spec.shape) in (1, 3) and min(spec.shape) > 0,
        f"a sample is (channels,) or (channels, height, width), not {spec.shape}",
    )
    require(math.prod(spec.shape) <= MAX_VALUES, f"{spec.shape} exceeds {MAX_VALUES:,} values")
    return spec
