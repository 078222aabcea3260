"""An epilogue's formulas at each cell that a thread holds of a slice. The slice is made of whole blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bwgen import tile
from bwgen.fuse.columns import FRAGMENT, Across, Moved, Periodic
from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Expr, Read, Store
from bwgen.kernels.common.formulas import MERGES, Point
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Condition, Int, Layout, Reg, RegisterTile, Work

_ROW_LANES = (1, 2)  # the bits of a lane's number that go along a row of a fragment

Pairs = dict[tuple[object, ...], Sequence[Reg]]  # by a tensor's name and the indices of the first


class Cells:
    def __init__(
        self,
        plan: Plan,
        work: Work,
        layout: Layout,
        corner: tuple[Int, Int],
        products: Sequence[Sequence[Reg]],
        loaded: Mapping[Expr, Sequence[Reg]],
        fetched: Pairs,
    ) -> None:
        self.plan, self.layout, self.block = plan, layout, plan.problem.block
        self.origin, self.corner = plan.origin(work), corner
        self.points: dict[tuple[int, int], _Cell] = {}
        self._reduced: dict[tuple[Across, int, int], Reg] = {}
        self.pairs, self._pairing = dict(fetched), tile.Pairing()
        for number, (row, column) in enumerate(tile.coordinates(layout, *corner)):
            # Past the end of a run, or of an axis that a tensor lacks, lie elements that others write.
            insides = tile.within(row, work.end[0]), tile.within(column, work.end[1])
            own = [each[number] for each in products]
            if plan.epilogue.masks:  # past B's last row, a stage may hold anything
                own = [tile.where(insides[1], product, 0) for product in own]
            places = {**self.origin.places, Axis.M: row, Axis.N: column}
            known = {read: values[number] for read, values in loaded.items()}
            point = _Cell(self.origin.tensors, places, self.origin.run, own, known, tile.all_of(*insides))
            point.cells, (point.down, point.across) = self, layout.cells[number]
            self.points[point.down, point.across] = point

    @property
    def lane(self) -> Int:
        """Among the four that hold a row."""
        return tile.lane_index() % 4

    def evaluated(self, formula: Expr) -> RegisterTile:
        values = [point.value(formula) for point in self.points.values()]
        # In a block, cells read each other's values, which would then be computed both ways.
        return RegisterTile.of(self.layout, self._pairing.packed(values) if self.block == 1 else values)

    def write(self, store: Store) -> None:
        """One value for several columns, from the thread that holds the first of them."""
        tensor = self.origin.tensors[store.target.tensor.name]
        for point in (point for point in self.points.values() if point.across % store.every == 0):
            guard = tile.all_of(point.owned, self.lane == 0)
            tensor.write(point.indices(store.target), point.value(store.value), guard, store.adds)

    def reduced(self, total: Across, down: int, across: int) -> Reg:
        first, merge = across // total.size * total.size, MERGES[total.function]
        if (total, down, first) not in self._reduced:
            places = [place for place in range(total.size) if (down, first + place) in self.points]
            values = [self.points[down, first + place].value(total.operands[0]) for place in places]
            state = merge.state_of(values, [self.lane * 2 + place for place in places])
            self._reduced[total, down, first] = merge.result(tile.across_lanes(state, _ROW_LANES, merge))
        return self._reduced[total, down, first]

    def pair(self, read: Read, first: _Cell) -> Sequence[Reg]:
        key = read.tensor.name, *first.indices(read)
        if key not in self.pairs:
            self.pairs[key] = self.origin.tensors[read.tensor.name].read_vector(first.indices(read), 2)
        return self.pairs[key]


class _Cell(Point):
    cells: Cells
    down: int  # from the thread's first
    across: int

    def index(self, expr: Expr) -> Int:
        """Columns that share a quotient get one register for it, so what it indexes is read once."""
        cells = self.cells
        if isinstance(expr, Coordinate) and (expr.axis, expr.times, expr.plus) == (Axis.N, 1, 0):
            if expr.over == 2 < cells.block:
                return cells.corner[1] // 2 + cells.lane + self.across // 2
            if expr.over % FRAGMENT == 0 == cells.block % expr.over:
                return cells.corner[1] // expr.over + self.across // expr.over
        return super().index(expr)

    def _periodic(self, expr: Periodic) -> Int | Condition:
        cells, (values, slope) = self.cells, expr.table
        blocks, place = divmod(self.across, cells.block)
        if expr.kind == "bool":
            return bool(values[place])
        start = tile.times(cells.corner[1] // cells.block, slope) + tile.times(cells.lane, expr.lane_step)
        return start + (blocks * slope + values[place])

    def _evaluate(self, expr: Expr) -> Reg:
        cells = self.cells
        match expr:
            case Periodic():
                return tile.held(self._periodic(expr))
            case Apply(function="where", operands=(Periodic() as condition, yes, no)):
                return self.value(yes if self._periodic(condition) else no)
            case Moved(operands=(operand,), shifts=shifts):
                return cells.points[self.down, self.across + shifts[self.across % cells.block]].value(operand)
            case Across():
                return cells.reduced(expr, self.down, self.across)
            case Apply(function="/", operands=(dividend, Cast(format=tile.E8M0) as power)):
                return self.value(dividend) * (1.0 / self.value(power))  # which is exact
            case Read() if expr in cells.plan.epilogue.paired:
                return cells.pair(expr, cells.points[self.down, self.across & ~1])[self.across & 1]
        return super()._evaluate(expr)
