"""Finding the runs of nodes that one kernel can compute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qnet import graph as g
from qnet.gpu.kernels.rows import THREAD_CHANNELS
from qnet.gpu.kernels.stems import CONVOLUTION, POOL

Readers = dict[str, list[g.Node]]


@dataclass(frozen=True)
class Chain:
    """A binary convolution or nothing, elementwise steps, and perhaps a sign as bits."""

    source: str
    conv: g.Conv | None
    steps: tuple[g.Node, ...]
    addend: str | None  # of the one `Add` among the steps
    result: str | None  # of the last step, unless only the sign reads it
    sign: g.Sign | None

    @property
    def nodes(self) -> list[g.Node]:
        return [node for node in (self.conv, *self.steps, self.sign) if node is not None]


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
    readers, taken = readers_of(graph), set(taken)

    def is_step(node: g.Node, addend: str | None) -> bool:
        if isinstance(node, g.Add) and addend is None:
            return len({graph.specs[name].shape for name in node.inputs}) == 1
        return isinstance(node, g.Affine | g.PRelu | g.Clip)

    def is_packable(node: g.Node) -> bool:
        return (
            isinstance(node, g.Sign)
            and node.name != graph.output
            and all(_is_binary(reader, graph) for reader in readers[node.name])
        )

    for first in graph.nodes:
        spec = graph.specs[first.name]
        if first.name in taken or len(spec.shape) != 3 or spec.channels % THREAD_CHANNELS:
            continue
        is_led = isinstance(first, g.Conv) and _is_binary(first, graph) and can_lead(first)
        conv = first if is_led and isinstance(first, g.Conv) else None
        steps: list[g.Node] = []
        name, addend = first.name if conv else first.inputs[0], None
        following = readers[name] if conv else [first]
        while len(following) == 1 and (node := following[0]).name not in taken:
            if not is_step(node, addend) or (name == graph.output and (conv or steps)):
                break
            if isinstance(node, g.Add):
                addend = node.inputs[node.inputs[0] == name]
            steps.append(node)
            name, following = node.name, readers[node.name]
        signs = (n for n in following if isinstance(n, g.Sign) and is_packable(n))
        sign = next(signs, None)
        is_read = name == graph.output or following != [sign]
        result = name if (conv or steps) and is_read else None
        chain = Chain(first.inputs[0], conv, tuple(steps), addend, result, sign)
        if chain.nodes:
            taken.update(node.name for node in chain.nodes)
            yield chain


def _is_binary(node: g.Node, graph: g.Graph) -> bool:
    grid = graph.specs[node.inputs[0]].grid
    return isinstance(node, g.Conv) and node.groups == 1 and node.is_binary(grid)
