"""The tile scheduler: which tiles of a result each CTA computes, and over which steps along K."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from bwgen.ir.launch import Formula, Resident, Term, plain, product
from bwgen.ir.values import Condition, Int
from bwgen.isa.targets import Target
from bwgen.tile.cluster import Side
from bwgen.tile.dispatch import WorkQueue
from bwgen.tile.origin import caller, check_count, check_kind, misuse
from bwgen.tile.program import Part, set_grid
from bwgen.tile.roles import Role
from bwgen.tile.runs import Runs
from bwgen.tile.scalars import (
    Index,
    ceil_div,
    choose,
    divided,
    elected,
    from_first_lane,
    integer,
    least,
    loop,
    most,
    named,
    times,
)
from bwgen.tile.shares import Shares
from bwgen.tile.splits import Split, SplitK, StreamK
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_LETTERS = "mn"


class Source(Enum):
    """Where a cluster's units of work come from."""

    STRIDED = "each cluster takes every n-th unit"
    STREAM_K = "whole waves, then the last wave's K steps shared evenly"
    COUNTER = "an atomic counter hands out units"
    LAUNCH_CONTROL = "a cluster cancels one that has not started, and does its unit"

    @staticmethod
    def of(kind: str, target: Target, counts: bool) -> Source:
        """Launch control needs the whole grid, which fills every SM, and with runs is an upper bound."""
        dynamic = Source.LAUNCH_CONTROL if target.has_tmem and not counts else Source.COUNTER
        sources = {"static": Source.STRIDED, "dynamic": dynamic, "stream_k": Source.STREAM_K}
        if kind not in sources:
            raise misuse(
                "bad-value", f"there is no scheduler {kind!r}", fix=f"use one of {', '.join(sources)}"
            )
        return sources[kind]


@dataclass(frozen=True, eq=False)
class Work:
    """One tile, over a range of steps."""

    row: Int  # this CTA's first
    column: Int
    batch: tuple[Int, ...]
    end: tuple[Int, Int]  # of the rows and columns that it may write
    split: Split
    run: Int  # that its rows lie in
    index: tuple[Int, Int]  # among the tiles along each side
    count: tuple[Int, Int]  # of those
    batch_number: Int
    cta: Int  # among those of its unit
    edges: Callable[[Side], tuple[Int, Int]]  # the first and the last row or column of its whole unit

    @property
    def steps(self) -> Iterator[Int]:
        """A loop on the GPU. With K = 0 there is one step, whose operands are zeros."""
        return loop(self.split.first, self.split.end, name="step", empty=False)

    @property
    def first_step(self) -> Int:
        return self.split.first


class Scheduler(Part):
    """Every role loops over it once, as `for work in scheduler`, and all see the same tiles.

    A *unit* is what a cluster does at once: a tile for each pair or CTA, over a range of K. `raster` tiles
    along `raster_side` are visited together. With `runs`, a side is cut at the ends that a tensor holds, and
    no tile spans two runs; `many_runs` suits hundreds of them. With `uncounted`, a static scheduler may then
    start before it has seen them all, and `Work.count` is only an upper bound.
    With `never_empty`, a result that has no rows or no columns still has a tile.
    A batch axis that only one operand has is visited as further tiles along its side in `batch_sides`.
    `narrow` gives the first of a tile's steps and their number, at least 1 and alike for all of a unit.
    `last_first` says at which end every strip starts, for tiles that take longer there.
    With `asks_late`, a dynamic one picks a cluster's next unit only when the loader is done with this one.
    The last strip has at least `closing` units, so that its short ones can even out the end.
    With `weigh`, which counts a tile's steps, stream K gives each cluster an equal share of all of those.
    """

    def __init__(
        self,
        shape: tuple[Term, Term, Term],
        tile: tuple[int, int, int],
        kind: str = "static",
        *,
        batches: Sequence[Term] = (),
        batch_sides: Sequence[Side | None] = (),
        split_k: int = 1,
        raster: int = 8,
        raster_side: Side = Side.ROWS,
        max_sms: int | None = None,
        runs: tuple[GlobalTensor, Side] | None = None,
        never_empty: bool = False,
        narrow: Callable[[Work], tuple[Int, Int]] | None = None,
        last_first: bool | None = None,
        many_runs: bool = False,
        asks_late: bool = False,
        uncounted: bool = False,
        closing: int = 0,
        weigh: Callable[[Work], Int] | None = None,
    ) -> None:
        super().__init__()
        cluster, self.origin = self.program.cluster, caller()
        if len(shape) != 3 or len(tile) != 3:
            raise misuse(
                "bad-value", "a scheduler takes (M, N, K) and a tile's three sizes", fix="give 1 for K"
            )
        for size in (*shape, *batches):
            check_kind("a scheduler's size", size, int | Formula)
        shape, batches = (plain(shape[0]), plain(shape[1]), plain(shape[2])), [*map(plain, batches)]
        for name, count in (*zip(("tile",) * 3, tile, strict=True), ("split_k", split_k), ("raster", raster)):
            check_count(name, count, 1 << 20)
        if max_sms and max_sms < cluster.size:
            raise misuse("max-sms", f"one cluster takes {cluster.size} SMs, more than `max_sms = {max_sms}`")
        self.source = Source.of(
            kind, self.program.target, bool(max_sms or (runs and not self.program.fallback))
        )
        if self.source is Source.COUNTER and self.program.fallback:
            message = "a dynamic scheduler cannot have both `max_sms` and `fallback_cluster`"
            cause = (
                "`max_sms` takes a counter in place of launch control, and a counter hands out whole clusters"
            )
            raise misuse("scheduler", message, cause=cause)
        if weigh and (self.source is not Source.STREAM_K or runs or narrow):
            raise misuse("scheduler", "`weigh` is for stream K, with neither `runs` nor `narrow`")
        self.shape, self.tile, self.batches, self.runs = shape, tile, tuple(batches), runs
        self.narrow, self.many_runs, self.closing, self.weigh = narrow, many_runs, closing, weigh
        self.last_first = False if many_runs and last_first is None else last_first  # runs are found forwards
        self.batch_sides = (*batch_sides, *[None] * (len(batches) - len(batch_sides)))
        self.most_parts, self.never_empty, self.raster_side = split_k, never_empty, raster_side
        together = max(raster // cluster.tiles[raster_side], 1)
        self.strip_height, self.team = (1, together) if weigh else (together, 1)
        self.is_uncounted = False
        if (
            uncounted
            and runs
            and many_runs
            and self.source is Source.STRIDED
            and not (batches or never_empty)
        ):
            # The runs then come in order, so the first unit that is missing is the end.
            self.is_uncounted, self.raster_side, self.strip_height = True, runs[1], 1
        # With runs, these counts are upper bounds.
        self.units_along = [ceil_div(shape[side], tile[side] * cluster.tiles[side]) for side in Side]
        if runs:
            self.units_along[runs[1]] = least(
                self.units_along[runs[1]] + plain(runs[0].shape[0]), shape[runs[1]]
            )
        if never_empty:
            self.units_along = [most(units, 1) for units in self.units_along]
        whole_units = self.units_along[0] * self.units_along[1] * product(batches)
        self.steps = most(ceil_div(shape[2], tile[2]), 1)
        self.parts = least(self.steps, split_k) if split_k > 1 else 1
        units = whole_units * self.parts
        room = least(Resident(), max_sms // cluster.size) if max_sms else Resident()
        clusters = units if self.source is Source.LAUNCH_CONTROL else least(units, room)
        if weigh:
            clusters = most(clusters // together, 1) * together
        set_grid(clusters)
        self.whole_units, self.clusters = whole_units, clusters
        # Of the parts of tiles: how many sets of them meet, and how many there can be.
        self.meetings, self.slots = (
            (clusters, clusters * 2) if self.source is Source.STREAM_K else (whole_units, units)
        )
        self.queue = None
        if self.source in (Source.COUNTER, Source.LAUNCH_CONTROL):
            counted = units if self.source is Source.COUNTER else None
            self.queue = WorkQueue(self._dispatch, counted, asks_late)

    def tiles_along(self, side: Side) -> Term:
        return self.units_along[side] * self.program.cluster.tiles[side]

    def batches_along(self, side: Side | None) -> Term:
        """How many batches lie side by side along it; with None, how many such sets there are."""
        return product(size for size, own in zip(self.batches, self.batch_sides, strict=False) if own is side)

    def __iter__(self) -> Iterator[Work]:
        return self._units(finds_runs=True)

    def without_runs(self) -> Iterator[Work]:
        """For a role that needs no tile's run or place along that side. Blackwell spares it the search."""
        return self._units(
            finds_runs=self.narrow is not None or self.is_uncounted or not self.program.target.has_tmem
        )

    def _units(self, finds_runs: bool) -> Iterator[Work]:
        """The whole warp runs this. A CTA of the grid names the work, whatever cluster came of it."""
        t, queue = trace(), self.queue
        b, cluster = t.b, t.program.cluster
        b.needs_warp("the loop over tiles")
        if queue and (self in t.state or b.scope is not t.role_scope):
            raise misuse(
                "scheduler", "a role loops over a dynamic scheduler once, and in no branch or other loop"
            )
        t.state[self], decoder = True, _Decoder(self)
        x, y = b.variable("work_x", b.special("ctaid.x")), b.variable("work_y", b.special("ctaid.y"))
        with t.unbroken(), b.loop("tiles") as done:
            if queue:
                queue.start_unit()
            column = b.held(x)
            unit = named("unit", column // cluster.x)
            if not queue:
                b.leave(done, unit >= decoder.division.limit)
            whole, split, exists = decoder.division.split(unit)
            if queue and self.runs:  # the grid is then an upper bound
                exists = unit < decoder.division.limit
            place = (column % cluster.x, b.held(y)) if t.program.fallback else (t.cta.x, t.cta.y)
            with b.when(exists, "tile"), b.inline("the loop over tiles"):
                t.tile_scope = b.scope
                work, is_found = decoder.work(whole, split, *place, finds_runs)
                b.leave(done, self.is_uncounted and b.negation(is_found))
                work, has_steps = self._narrowed(work)
                with b.when(has_steps, "part"):
                    yield work
            if queue:
                b.leave(
                    done, b.negation(queue.next_unit(x, y, decoder.division.limit if self.runs else None))
                )
            else:
                x.set(column + b.special("nctaid.x"))

    def _narrowed(self, work: Work) -> tuple[Work, Condition]:
        if self.narrow is None:
            return work, True
        first, count = map(from_first_lane, self.narrow(work))
        split, exists = work.split.among(first, count)
        return replace(work, split=split), exists

    def each_step(self) -> Iterator[Int]:
        """Every step of every tile, in one thread."""
        for work in self.without_runs():
            with elected():
                yield from work.steps

    def _dispatch(self) -> None:
        trace().follow_earlier_kernel()
        for _ in self.without_runs():
            pass

    def end_role(self, role: Role) -> None:
        if self.queue and self not in trace().state:
            message = f"`{role.name}` never loops over the scheduler, which would wait for it"
            raise misuse("unused-end", message, fix="write `for work in scheduler:`", at=role.origin)


class _Decoder:
    """From the number of a unit to this CTA's work."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.cluster = scheduler, scheduler.program.cluster
        steps = integer(scheduler.steps, "steps")
        self.sizes = [integer(scheduler.shape[side], f"size_{_LETTERS[side]}") for side in Side]
        self.units_along: list[Index] = [*scheduler.units_along]  # each the host's formula, if it has one
        if scheduler.runs:
            ends, side = scheduler.runs
            self.runs = Runs(
                ends, self.sizes[side], scheduler.tile[side] * self.cluster.tiles[side], scheduler.many_runs
            )
            if not scheduler.is_uncounted:
                found = most(self.runs.units(), 1) if scheduler.never_empty else self.runs.units()
                self.units_along[side] = least(found, self._units(side))
        self.abreast = [scheduler.batches_along(side) for side in Side]
        self.spans = [self.units_along[side] * self.abreast[side] for side in Side]
        self.per_batch = self.spans[0] * self.spans[1]
        whole_units = integer(self.per_batch * scheduler.batches_along(None), "whole_units")
        self.division: Shares | StreamK | SplitK
        if scheduler.weigh:
            sizes = scheduler.whole_units, scheduler.clusters, scheduler.team, scheduler.most_parts
            self.division = Shares(self._weight, *sizes)
        else:
            division = StreamK if scheduler.source is Source.STREAM_K else SplitK
            self.division = division(whole_units, steps, scheduler.parts)

    def _weight(self, whole: Int) -> Int:
        assert self.scheduler.weigh
        return self.scheduler.weigh(self.work(whole, Split(0, 0), 0, 0, finds_runs=False)[0])

    def _units(self, side: Side) -> Int:
        return integer(self.units_along[side], f"units_{_LETTERS[side]}")

    def work(self, whole: Int, split: Split, x: Int, y: Int, finds_runs: bool) -> tuple[Work, Condition]:
        """With whether the runs have that unit. (x, y) is this CTA's place in it."""
        scheduler, tiles, group = self.scheduler, self.cluster.tiles, self.cluster.cta_group
        number: Int = 0
        if None in scheduler.batch_sides:
            number, whole = divided(whole, self.per_batch, "units_of_batch")
        units, places = self._rasterised(whole), (x // group, y)
        numbers: dict[Side | None, Int] = {None: number}
        for side in (side for side in Side if side in scheduler.batch_sides):
            letter = _LETTERS[side]
            numbers[side], units[side] = divided(units[side], self.units_along[side], f"units_{letter}")
            number = times(number, integer(self.abreast[side], f"batches_{letter}")) + numbers[side]
        index = [units[side] * tiles[side] + places[side] for side in Side]
        corner, end = [index[side] * scheduler.tile[side] for side in Side], [*self.sizes]
        run: Int = 0
        is_found: Condition = True
        if scheduler.runs and finds_runs:
            side = scheduler.runs[1]
            run, first, end[side], is_found = self.runs.find(units[side], scheduler.is_uncounted)
            corner[side] = first + places[side] * scheduler.tile[side]
        batch = self._batch(numbers)

        def edges(side: Side) -> tuple[Int, Int]:
            first = corner[side] - times(places[side], scheduler.tile[side])
            return first, least(first + scheduler.tile[side] * tiles[side], end[side]) - 1

        return Work(
            named("tile_m", corner[0] + times(trace().cta.half, scheduler.tile[0] // group)),
            named("tile_n", corner[1]),
            tuple(named("batch", each) for each in batch),
            (end[0], end[1]),
            split,
            run,
            (index[0], index[1]),
            (self._units(Side.ROWS) * tiles[0], self._units(Side.COLUMNS) * tiles[1]),
            number,
            x + y * self.cluster.x,
            edges,
        ), is_found

    def _batch(self, numbers: dict[Side | None, Int]) -> list[Int]:
        """The axes along each side, and those along neither, are the digits of one number."""
        sides, digits = self.scheduler.batch_sides, []
        for axis, side in reversed([*enumerate(sides)]):
            digit = numbers[side]
            if side in sides[:axis]:
                numbers[side], digit = divided(digit, self.scheduler.batches[axis], "batch_size")
            digits.append(digit)
        return digits[::-1]

    def _rasterised(self, unit: Int) -> list[Int]:
        """Units that run together lie in a strip a few high, so they find each other's operands in L2.

        Every second strip runs backwards, and starts on the columns that the last one left there.
        """
        order = 1 if self.scheduler.raster_side is Side.ROWS else -1
        height, (down, across) = self.scheduler.strip_height, self.spans[::order]
        strip, inside = divided(unit, across * height, "units_of_strip")
        strip, (column, row) = named("strip", strip), divided(inside, height, "")
        if closing := self.scheduler.closing:
            strips = most(down - ceil_div(closing, most(across, 1)), 0) // height
            is_last = strip >= integer(strips, "whole_strips")
            inside = unit - integer(strips * height * across, "units_before_last")
            last = divided(inside, most(down - strips * height, 1), "last_height")
            strip = least(strip, integer(strips))
            column, row = choose(is_last, last[0], column), choose(is_last, last[1], row)
        elif height > 1:  # the last strip may be lower
            is_low = strip == integer(down // height, "whole_strips")
            last = divided(inside, most(down % height, 1), "last_height")
            column, row = choose(is_low, last[0], column), choose(is_low, last[1], row)
        backwards = (strip & 1) == 1 if self.scheduler.last_first is None else self.scheduler.last_first
        column = choose(backwards, integer(across, "units_across") - 1 - column, column)
        return [strip * height + row, column][::order]
