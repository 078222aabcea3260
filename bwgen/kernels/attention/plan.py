"""Every decision about one attention kernel, as one frozen value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import lcm

from bwgen import tile
from bwgen.fuse.attention import Attention, Pairs
from bwgen.fuse.problem import Axis, Expr, Read, Store
from bwgen.isa.formats import Format
from bwgen.isa.targets import TMEM_COLUMNS, Target
from bwgen.signature import Compound, Size

HEIGHTS = {"wgmma": (64, 128, 192), "tcgen05": (64, 128, 256)}  # of a tile
WIDEST = 256  # columns of an MMA
_CLOSING = 512  # tiles, which is about four to an SM
_ALIGNED_KEYS = 16  # where keys are neighbours in memory


@dataclass(frozen=True)
class Load:
    read: Read
    matrix: tile.Matrix
    buffer: tile.Buffer[tile.SharedLayout]
    via: tile.Transport
    page: int = 0  # the keys of one box, if they lie in pages
    converted: tile.Buffer[tile.SharedLayout] | None = None  # if the tensor cores cannot take it as stored
    first_column: int = 0  # of the matrix, that the buffer starts with

    def __str__(self) -> str:
        pages = f", {self.page} keys at a time" * bool(self.page)
        then = f"; then as {self.converted.layout.format}, {self.converted.layout}" if self.converted else ""
        return f"load {self.buffer.name}: {self.buffer.layout}, by {self.via}{pages}{then}"


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int, int]  # queries, keys, and columns of the values
    stages: int
    scheduler: str
    raster: int  # heads whose tiles run together, since their keys and values fit in L2
    slice: int
    cluster: tuple[int, int] = (1, 1)  # CTAs whose tiles share keys: by multicast, or on Blackwell as a pair
    a_source: str = "smem"  # of the queries
    promote_every: int = 0  # steps

    def keys(self) -> dict[str, object]:
        return dict(vars(self))


@dataclass(frozen=True)
class Tiling:
    """What a plan of the backward kernel has too."""

    problem: Pairs
    target: Target
    schedule: Schedule
    value_tiles: int
    is_packed: bool  # a tile's rows are the heads that share keys, for one query after another
    skips: tuple[Expr, ...]  # conditions that are the same all over a step's tile of scores
    facts: tuple[object, ...]  # of the call, that the kernel relies on
    arguments: tile.Arguments = field(compare=False, repr=False)
    tensors: Mapping[str, tile.GlobalTensor] = field(compare=False, repr=False)
    clear: Expr | None = field(default=None, kw_only=True)  # where it holds, a step needs no other condition

    def __hash__(self) -> int:
        return hash(self.schedule)

    @property
    def by_element(self) -> list[Expr]:
        """The conditions that are tested for each score."""
        return [each for each in self.problem.conditions if each not in self.skips]

    @property
    def rows(self) -> int:
        return self.schedule.tile[0]

    @property
    def keys(self) -> int:
        return self.schedule.tile[1]

    @property
    def width(self) -> int:
        return self.schedule.tile[2]

    @property
    def loads(self) -> tuple[Load, ...]:
        raise NotImplementedError

    @property
    def ctas(self) -> int:
        return self.schedule.cluster[0]

    @property
    def is_cut(self) -> bool:
        """Whether several CTAs may each have some of a tile's steps."""
        return self.schedule.scheduler == "stream_k"

    @property
    def closing(self) -> int:
        """The tiles of the last heads, which go longest first: with too few, a long one ends alone."""
        bounds = (each for each in (self.problem.first, self.problem.end) if each)
        return _CLOSING * (self.schedule.scheduler == "dynamic" and any(Axis.M in x.axes for x in bounds))

    @property
    def stepped(self) -> tuple[Load, ...]:
        """The loads of each step."""
        return tuple(load for load in self.loads if Axis.K in load.read.axes)

    @property
    def alignment(self) -> int:
        """Of the keys at which a step can start."""
        transposed = (_ALIGNED_KEYS for load in self.stepped if load.matrix.adjacent is tile.ROWS)
        by_blocks = self.keys if self.skips or self.clear else 1
        return lcm(*(load.page or 1 for load in self.stepped), *transposed, by_blocks)

    @property
    def packing(self) -> tuple[Axis, Size] | None:
        return self.problem.sharing if self.is_packed else None

    def size(self, axis: Axis) -> tile.Int:
        return tile.extent(self.problem.sizes[axis])

    def describe(self) -> list[str]:
        return [str(load) for load in self.loads]


@dataclass(frozen=True)
class Plan(Tiling):
    problem: Attention
    depth: int  # that the first product sums over, with zeros past the spec's
    weights: Format  # in which they meet the values
    polynomial_period: int  # two of this many exponentials take a polynomial; none if it is 0
    overlaps: bool  # a step's first product is issued ahead of the step before's second
    is_streamed: bool  # no other tile reads a tile's keys and values
    q: Load
    k: Load
    v: Load | None  # None where the values are columns of the keys, and one load serves both
    outputs: tuple[tuple[Store, tile.Output], ...]
    output_depth: int  # 0 where threads store from their registers

    __hash__ = Tiling.__hash__

    @property
    def group_rows(self) -> int:
        return group_rows(self.target, self.rows)

    @property
    def groups(self) -> int:
        """The warpgroups that take a softmax each."""
        return self.rows // self.group_rows * (self.keys // self.own_keys)

    @property
    def own_keys(self) -> int:
        """Of a step, for one softmax. A lone warpgroup would leave each of Blackwell's pipes idle in turn.

        So two share out the keys of 128 queries, each with an output of its own, if there is room for those.
        """
        is_lone = self.target.has_tmem and self.rows == 128 and self.ctas == 1 and self.problem.is_softmax
        return (
            self.keys // 2 if is_lone and self.v and self.keys % 128 == 0 and self.width <= 128 else self.keys
        )

    @property
    def shares_scores(self) -> bool:
        """Whether tensor memory is so short that the warpgroups' scores take turns in the same columns."""
        columns = self.own_keys * (32 + self.weights.bits) // 32 + self.own_width
        return self.groups * columns > TMEM_COLUMNS

    @property
    def asks_late(self) -> bool:
        """Long tiles that differ balance best if none is taken early. Those of 64 heads in L2 are short."""
        return bool(self.problem.end) and not self.problem.first and self.schedule.raster < 64

    @property
    def is_shared_out(self) -> bool:
        """Whether `v` has the first columns of a cache that is also the keys, and `k` the others.

        Each warpgroup then frees its own half of the values, so the two can lag behind each other.
        """
        return bool(self.k.first_column)

    @property
    def cta_group(self) -> int:
        return self.ctas if self.target.has_tmem else 1

    @property
    def loads(self) -> tuple[Load, ...]:
        return (self.q, self.k, self.v) if self.v else (self.q, self.k)

    @property
    def values(self) -> Load:
        return self.v or self.k

    @property
    def own_width(self) -> int:
        """The columns of one accumulator. Past `WIDEST`, there are two."""
        return self.width if self.width <= WIDEST else self.width // 2


def group_rows(target: Target, rows: int) -> int:
    """The queries of one warpgroup."""
    return min(rows, 128) if target.has_tmem else 64


def rows_of(problem: Pairs, is_packed: bool) -> Size:
    """Of one batch."""
    queries = problem.sizes[Axis.M]
    return Size(Compound("*", queries, problem.sharing[1])) if is_packed and problem.sharing else queries
