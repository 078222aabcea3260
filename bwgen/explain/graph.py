"""The pipeline graph. Roles lie in one row and what joins them in the next, so no edge crosses a node."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from bwgen.explain.document import counted, joined, printable
from bwgen.explain.pipelines import expected_bytes, rings_of
from bwgen.explain.structure import in_flow, scheduler_of
from bwgen.explain.traffic import traffic
from bwgen.tile import Built, Role
from bwgen.tile.dispatch import WorkQueue
from bwgen.tile.rings import Ring

_WIDTH, _PITCH, _GAP, _LINE = 156, 180, 72, 17  # pixels
_LEAST_WIDTH = 900
_LONGEST_NAME, _LONGEST_LINE = 16, 21  # characters


@dataclass(eq=False)
class Node:
    kind: str  # role, pipeline or memory
    name: str
    lines: list[str]
    hint: str = ""
    slots: int = 0
    x: float = 0  # of its middle
    y: float = 0  # of its top
    height: float = 0
    width: float = _WIDTH

    @property
    def label(self) -> str:
        return _cut(self.name, _LONGEST_NAME)


@dataclass(eq=False)
class Edge:
    source: Node
    target: Node
    pipeline: str = ""
    release: bool = False
    path: str = ""


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    edges: list[Edge]
    width: float
    height: float


def graph(built: Built) -> Graph:
    order = in_flow(built.program)
    roles = {role: _role(role, built.registers[role]) for role in order}
    rings = {ring: _ring(ring) for ring in rings_of(built.program)}
    edges = [edge for ring, node in rings.items() for edge in _edges(ring, node, roles)]
    sources, sinks = _memories(built, roles, edges)

    def place(ring: Ring) -> float:
        return fmean(order.index(end.role) for end in (*ring.producers, *ring.consumers))

    above = [node for ring, node in rings.items() if isinstance(ring, WorkQueue)]
    below = [rings[ring] for ring in sorted(rings, key=place) if rings[ring] not in above]
    return _laid_out([row for row in (above, [*roles.values()], [*sources, *below, *sinks]) if row], edges)


def _role(role: Role, registers: int) -> Node:
    lines = [f"warp{'s' * (role.warps > 1)} {role.warp_numbers}", f"≤ {registers} registers"]
    return Node("role", role.name, lines, printable(role.purpose) or role.name)


def _ring(ring: Ring) -> Node:
    cluster = ring.program.cluster
    lines = [f"{name}: {counted(ring.count(name, cluster), 'arrival')}" for name in ring.barriers]
    ctas, shares = expected_bytes(ring)
    if shares:
        lines.insert(1, f"and {ctas * sum(shares.values()):,} bytes")
    return Node("pipeline", ring.name, lines, counted(ring.stages, "stage"), ring.stages)


def _memories(built: Built, roles: dict[Role, Node], edges: list[Edge]) -> tuple[list[Node], list[Node]]:
    """A node for what is read and one for what is written, unless that is nothing. Adds their edges."""
    found, scheduler = traffic(built), scheduler_of(built.program)
    ends = {scheduler.runs[0].name} if scheduler and scheduler.runs else set()  # which every role reads
    reads = {node: sorted(found[role].reads - ends) for role, node in roles.items()}
    writes = {node: sorted(found[role].writes) for role, node in roles.items()}
    sources, sinks = _memory(reads), _memory(writes)
    edges += [Edge(sources[0], node) for node, tensors in reads.items() if tensors]
    edges += [Edge(node, sinks[0]) for node, tensors in writes.items() if tensors]
    return sources, sinks


def _memory(tensors: dict[Node, list[str]]) -> list[Node]:
    names = joined(name for each in tensors.values() for name in each)
    return [Node("memory", "global memory", [_cut(names, _LONGEST_LINE)], names)] if names else []


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def _edges(ring: Ring, node: Node, roles: dict[Role, Node]) -> list[Edge]:
    notifiers = [ring.notifier] if ring.notifier else []
    fillers, readers, releasers = (
        dict.fromkeys(roles[end.role] for end in ends)
        for ends in (
            [*ring.producers, *notifiers],
            [*ring.consumers, *notifiers],
            ring.barriers.get("empty", []),
        )
    )
    return [
        *(Edge(role, node, ring.name) for role in fillers),
        *(Edge(node, role, ring.name) for role in readers),
        *(Edge(role, node, ring.name, release=True) for role in releasers),
    ]


def _laid_out(rows: list[list[Node]], edges: list[Edge]) -> Graph:
    width, top = max(_LEAST_WIDTH, _PITCH * max(map(len, rows))), 2.0
    for row in rows:
        height = max(32 + _LINE * (len(node.lines) + bool(node.slots)) for node in row)
        for number, node in enumerate(row):
            node.x, node.y, node.height = width * (number + 0.5) / len(row), top, height
        top += height + _GAP
    for edge in edges:
        (x0, y0), (x1, y1) = _port(edge.source, edge, edges), _port(edge.target, edge, edges)
        middle = (y0 + y1) / 2
        edge.path = f"M{x0:.0f} {y0:.0f} C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {y1:.0f}"
    return Graph([node for row in rows for node in row], edges, width, top - _GAP + 2)


def _port(node: Node, edge: Edge, edges: list[Edge]) -> tuple[float, float]:
    """The edges on one side of a node are spread along it, in the order of their other ends."""

    def other(edge: Edge) -> Node:
        return edge.target if edge.source is node else edge.source

    side = [e for e in edges if node in (e.source, e.target) and other(e).y == other(edge).y]
    side.sort(key=lambda e: other(e).x)
    x = node.x + node.width * ((side.index(edge) + 1) / (len(side) + 1) - 0.5)
    return x, node.y + node.height * (other(edge).y > node.y)
