"""The pipeline graph. Roles lie in one row and what joins them in the next, so no edge crosses a node."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.explain.document import counted, joined
from bwgen.explain.pipelines import expected_bytes
from bwgen.explain.structure import in_flow, warps_of
from bwgen.fuse.problem import Axis
from bwgen.plan.memory import Box
from bwgen.plan.pipelines import Pipeline
from bwgen.plan.plan import Plan
from bwgen.plan.roles import PURPOSES, WARPGROUP, Step

_WIDTH, _PITCH, _GAP, _LINE = 156, 180, 72, 17  # pixels
_LEAST_WIDTH = 900
_LONGEST = 21  # characters in a line of a node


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


def graph(plan: Plan) -> Graph:
    roles = {
        role.step: Node(
            "role",
            role.step,
            [f"warp{'s' * (role.warps > 1)} {warps_of(role)}", f"≤ {role.registers} registers"],
            PURPOSES[role.step],
        )
        for role in in_flow(plan)
    }
    rings = {pipeline.name: _ring(plan, pipeline) for pipeline in plan.pipelines}
    sources = _memory([stream.read.tensor.name for stream in plan.operands.streams])
    sinks = _memory([tensor.name for tensor in plan.problem.tensors if tensor.role != "in"])
    edges = [edge for pipeline in plan.pipelines for edge in _edges(pipeline, rings[pipeline.name], roles)]
    fetchers = {Step.LOAD if isinstance(s.transport, Box) else Step.COPY for s in plan.operands.streams}
    writers = {role.step for role in plan.roles.all if role.first_warp == WARPGROUP}
    writers |= {Step.TALLY for reduction in plan.problem.reductions if reduction.over is Axis.K}
    edges += [Edge(sources, node) for step, node in roles.items() if step in fetchers]
    edges += [Edge(node, sinks) for step, node in roles.items() if step in writers]
    above = [[rings.pop("work")]] if "work" in rings else []
    return _laid_out([*above, list(roles.values()), [sources, *rings.values(), sinks]], edges)


def _ring(plan: Plan, pipeline: Pipeline) -> Node:
    lines = [
        f"{name}: {counted(pipeline.counter(name)(plan.cluster), 'arrival')}" for name in pipeline.barriers
    ]
    ctas, shares = expected_bytes(plan, pipeline)
    if shares:
        lines.insert(1, f"and {ctas * sum(shares.values()):,} bytes")
    return Node("pipeline", pipeline.name, lines, counted(pipeline.depth, "slot"), pipeline.depth)


def _memory(tensors: list[str]) -> Node:
    names = joined(tensors)
    return Node(
        "memory", "global memory", [names if len(names) <= _LONGEST else names[: _LONGEST - 1] + "…"], names
    )


def _edges(pipeline: Pipeline, ring: Node, roles: dict[Step, Node]) -> list[Edge]:
    relays = [pipeline.relay.step] if pipeline.relay else []
    fillers, readers = ([end.step for end in ends] for ends in (pipeline.producers, pipeline.consumers))
    releasers = readers if "empty" in pipeline.barriers else []
    return [
        *(Edge(roles[step], ring, pipeline.name) for step in dict.fromkeys(fillers + relays)),
        *(Edge(ring, roles[step], pipeline.name) for step in readers + relays),
        *(Edge(roles[step], ring, pipeline.name, release=True) for step in releasers),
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
