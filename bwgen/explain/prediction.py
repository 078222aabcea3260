"""The predicted time, what bounds it, and any slow path."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen import tile
from bwgen.budget import Budget, predict
from bwgen.budget.chips import TENSOR_CORES
from bwgen.budget.limits import MEMORY
from bwgen.compiler import Compiled
from bwgen.errors import Error
from bwgen.explain.document import Block, Section, Table, code, printable
from bwgen.signature import Call

TITLE = "Prediction"
_NOTABLE = 1.1  # times the cycles that the tensor cores or memory need
_WELL_FILLED = 0.75
_LEAST_SHOWN = 0.05  # of a tile's cycles


def prediction(compiled: Compiled, call: Call) -> Section:
    try:
        budgets = predict(compiled, call)
    except Error as error:
        reasons = (error.message, error.cause, error.fix)
        return Section(TITLE, [f"There is none: {'; '.join(filter(None, reasons))}."])
    if not budgets:
        return Section(TITLE, ["At these sizes nothing is launched."])
    main = max(budgets.values(), key=lambda budget: budget.seconds)
    chunks = compiled.temporaries.chunks
    laps = {compiled.passes[at]: call.size(chunks.count) for at in chunks.passes} if chunks else {}
    total = sum(budget.seconds * laps.get(kernel, 1) for kernel, budget in budgets.items())
    card = compiled.target.gpu.partition(" ")[0]
    blocks: list[Block] = [
        f"Predicted time: {microseconds(total)} on the {card}, {bound_of(main)}. "
        "This is worked out from the machine code, and is no measurement."
    ]
    names = {kernel: f"{code(kernel.name)}: " * (len(budgets) > 1) for kernel in budgets}
    blocks += [
        f"{names[kernel]}A loop's length depends on the data, and is taken to be one lap."
        for kernel, budget in budgets.items()
        if budget.is_least
    ]
    notable = {
        k: each for k, each in budgets.items() if each.seconds * laps.get(k, 1) >= _LEAST_SHOWN * total
    }
    slow = [f"Slow path: {names[k]}{cause}." for k, budget in notable.items() for cause in _slow(k, budget)]
    blocks += slow or ["There is no slow path."]
    return Section(TITLE, [*blocks, *(_table(names[kernel], budget) for kernel, budget in budgets.items())])


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f} µs"


def bound_of(budget: Budget) -> str:
    if budget.overhead > budget.seconds / 2:
        return "most of it the launch, the first load and the last store"
    return f"bound by {'the ' * (budget.bound == TENSOR_CORES)}{printable(budget.bound)}"


def _slow(kernel: Compiled, budget: Budget) -> Iterator[str]:
    floor = max(budget.limits.get(name, 0) for name in (TENSOR_CORES, *MEMORY))
    if floor and budget.overhead < budget.seconds / 2 and budget.most > _NOTABLE * floor:
        yield (
            f"{printable(budget.bound)} takes {budget.most / floor:.1f} times as long as "
            "the tensor cores or memory do"
        )
    if budget.filled < _WELL_FILLED and budget.bound not in MEMORY:
        yield f"the tiles keep only {budget.filled:.0%} of the SMs busy"
    if budget.spills:
        yield f"registers spill, which takes {budget.spills:,} loads and stores in a tile"
    for load in kernel.plan.loads if kernel.family in ("gemm", "attention") else ():
        name, layout = code(load.matrix.tensor.name), load.buffer.layout
        if not isinstance(layout, tile.BlockLayout):
            if isinstance(load.via, tile.Elements):
                yield f"threads load {name} an element at a time, as TMA cannot reach it"
        elif layout.repeats == 1 and not isinstance(load.via, tile.Tma):
            yield f"threads fetch the scales {name} row by row; TMA brings only whole `blocked` ones"


def _table(name: str, budget: Budget) -> Table:
    rows = [
        (printable(what), round(cycles), round(cycles / budget.steps), f"{cycles / budget.cycles:.0%}")
        for what, cycles in sorted(budget.needs.items(), key=lambda entry: -entry[1])
        if cycles >= _LEAST_SHOWN * budget.cycles
    ]
    title = (
        f"{name}{microseconds(budget.seconds)} predicted, "
        f"for {round(budget.tiles, 1):g} x {budget.cycles:,.0f} cycles in an SM"
    )
    return Table(("What", "Cycles in a tile", "In a step", "Busy"), rows, title)
