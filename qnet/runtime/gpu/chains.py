"""Finding the runs of nodes that one kernel can compute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from qnet import graph as g
from qnet.gpu.kernels.rows import THREAD_CHANNELS
from qnet.gpu.kernels.stems import CONVOLUTION, POOL

Readers = dict[str, list[g.Node]]


@dataclass(frozen=True)
class Chain:
    """A binary convolution or nothing, elementwise steps, and perhaps a sign as bits."""

    source: str
    conv: g.Conv | None = None
    steps: tuple[g.Node, ...] = ()
    addend: str | None = None  # of the one `Add` among the steps
    result: str | None = None  # the last value before the sign, unless only the sign reads it
    sign: g.Sign | None = None

    @property
    def nodes(self) -> list[g.Node]:
        return [node for node in (self.conv, *self.steps, self.sign) if node is not None]

    @property
    def end(self) -> str:
        return self.result or self.source

    @property
    def last_to_read(self) -> g.Node:
        """The node at which all the chain's inputs are there. A sign reads nothing new."""
        return self.steps[-1] if self.steps else self.nodes[0]

    def then(self, step: g.Node) -> "Chain":
        addend = self.addend
        if isinstance(step, g.Add):
            left, right = step.inputs
            addend = right if left == self.end else left
        return replace(self, steps=(*self.steps, step), addend=addend, result=step.name)


def readers_of(graph: g.Graph) -> Readers:
    readers: Readers = {name: [] for name in graph.specs}
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    return readers


def find_stem(graph: g.Graph) -> list[g.Node]:
    """A float convolution, perhaps a ReLU, and a max pool, with ImageNet's windows; or nothing."""
    readers, name = readers_of(graph), graph.input
    nodes: list[g.Node] = []
    while len(nodes) < 3 and len(readers[name]) == 1 and name != graph.output:
        nodes.append(node := readers[name][0])
        name = node.name
    match nodes:
        case [g.Conv() as conv, g.MaxPool() as pool, *_]:
            nodes = nodes[:2]
        case [g.Conv() as conv, g.Clip(), g.MaxPool() as pool]:
            pass
        case _:
            return []
    return nodes if (conv.window, conv.groups, pool.window) == (CONVOLUTION, 1, POOL) else []


def find_chains(
    graph: g.Graph, taken: set[str], can_lead: Callable[[g.Conv], bool]
) -> Iterator[Chain]:
    """The chains among nodes that are not `taken`. `can_lead` approves a binary convolution."""
    finder = _Finder(graph, readers_of(graph), set(taken))
    chain: Chain | None
    for first in graph.nodes:
        spec = graph.specs[first.name]
        if first.name in finder.taken or len(spec.shape) != 3 or spec.channels % THREAD_CHANNELS:
            continue
        if isinstance(first, g.Conv) and _is_binary(first, graph) and can_lead(first):
            chain = finder.extended(Chain(first.inputs[0], conv=first, result=first.name))
        else:
            chain = finder.started_at(first)
        if chain is not None:
            finder.taken.update(node.name for node in chain.nodes)
            yield chain


@dataclass
class _Finder:
    graph: g.Graph
    readers: Readers
    taken: set[str]

    def started_at(self, node: g.Node) -> Chain | None:
        empty = Chain(node.inputs[0])
        if isinstance(node, g.Sign) and self._is_packable(node):
            return replace(empty, sign=node)
        return self.extended(empty.then(node)) if self._can_follow(empty, node) else None

    def extended(self, chain: Chain) -> Chain:
        """By each step that is alone in reading the result, and then by a sign."""
        readers, is_output = self.readers[chain.end], chain.end == self.graph.output
        is_private = len(readers) == 1 and not is_output
        if is_private and self._can_follow(chain, readers[0]):
            return self.extended(chain.then(readers[0]))
        for reader in readers:
            if isinstance(reader, g.Sign) and self._is_packable(reader):
                return replace(chain, sign=reader, result=None if is_private else chain.result)
        return chain

    def _can_follow(self, chain: Chain, node: g.Node) -> bool:
        if node.name in self.taken:
            return False
        if isinstance(node, g.Add) and chain.addend is None:
            return len({self.graph.specs[name].shape for name in node.inputs}) == 1
        return isinstance(node, g.Affine | g.PRelu | g.Clip)

    def _is_packable(self, sign: g.Sign) -> bool:
        only_binary = all(_is_binary(reader, self.graph) for reader in self.readers[sign.name])
        return only_binary and sign.name != self.graph.output


def _is_binary(node: g.Node, graph: g.Graph) -> bool:
    grid = graph.specs[node.inputs[0]].grid
    return isinstance(node, g.Conv) and node.groups == 1 and node.is_binary(grid)
