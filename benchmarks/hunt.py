"""Times random products beside plain torch, and lists the slowest.

    python -m benchmarks.hunt [FIRST_SEED [COUNT]]

Each seed draws the types, the layouts, the alignment, the batches, an epilogue and a shape.
"""

import sys
from math import prod
from random import Random

import torch.nn.functional as F

from benchmarks import lines, targets
from benchmarks.cliffs import TYPES, cliff, product, spread, transposed

_WORST = 12
_WORK, _MOST_ELEMENTS = (2**26, 2**36), 2**26  # multiplications; of one tensor


def _shifted(elements):
    return lambda x: F.pad(x.float(), (elements, 16 - elements)).to(x.dtype)[..., elements : elements - 16]


_VIEWS = {
    "": lambda x: x,
    "transposed": transposed,
    "strided": spread,
    "off by 1": _shifted(1),
    "off by 4": _shifted(4),
}
# What each also reads, its formula, and the same in torch.
_EPILOGUES = {
    "": ("", "{}", lambda d: d),
    "bias, gelu": ("in c: {type}[N];", "gelu({} + c[n])", lambda d, c: F.gelu(d + c)),
    "residual": ("in c: {type}[{shape}];", "{} + c[{place}]", lambda d, c: d + c),
    "row scales": ("in c: {type}[M];", "{} * c[m]", lambda d, c: d * c[:, None]),
}


def _dims(random, is_batched, grain):
    """Any one size may be extreme."""
    while True:
        dims = {"B": round(2 ** random.uniform(1, 11))} if is_batched else {}
        for dim in "MNK":
            size, unit = 2 ** random.uniform(0, 19), max(grain, random.choice([1, 8, 8, 64, 64]))
            dims[dim] = max(round(size / unit) * unit, 2 * grain if grain > 1 else round(size) % unit or 1)
        whole = prod(dims.values())
        if _WORK[0] <= whole <= _WORK[1] and whole // min(dims[dim] for dim in "MNK") <= _MOST_ELEMENTS:
            return dims


def drawn(seed):
    random = Random(seed)
    type = random.choice(["bf16"] * 4 + [*TYPES])
    operands, result, option = TYPES[type]
    is_narrow = type in ("e4m3", "i8")  # which torch takes only in multiples of 16, and with one B
    batch = random.choice(["", "", "", "shared B", *["batched"] * (not is_narrow)])
    dims = _dims(random, bool(batch), 16 if is_narrow else 1)
    views = {
        name: random.choices([*_VIEWS], [8, 4, 0.5, 0.5 * (not is_narrow), 0.5 * (not is_narrow)])[0]
        for name in "ab"
    }
    epilogue = "" if type == "i8" else random.choice(["", *_EPILOGUES])
    reads, formula, finish = _EPILOGUES[epilogue]
    a, b, d = (
        f"{'i, ' * has}{axes}"
        for has, axes in ((bool(batch), "m, k"), (batch == "batched", "n, k"), (bool(batch), "m, n"))
    )
    sa, sb, sd = (axes.upper().replace("I", "B") for axes in (a, b, d))
    statements = (
        f"{option} in a: {operands}[{sa}]; in b: {operands}[{sb}]; {reads.format(type=result, shape=sd)}"
        f"out d: {result}[{sd}]; d[{d}] = {formula.format(f'sum(k, a[{a}] * b[{b}])', place=d)}"
    )
    traits = [type, batch, *(f"{name.upper()} {view}" for name, view in views.items() if view), epilogue]
    return cliff(
        f"{seed} {'x'.join(map(str, dims.values()))}, {', '.join(filter(None, traits))}",
        statements,
        dims,
        lambda a, b, **others: finish(product(type, a, b), **others),
        suite="hunt",
        views={name: _VIEWS[view] for name, view in views.items()},
        tolerance=2**-6,
    )


def main(first=0, count=100):
    from benchmarks import gpu  # which finds its cases here

    seeds = range(int(first), int(first) + int(count))
    rows = [*gpu.run([gpu.Job(f"hunt {seed}", effort=gpu.BRIEF) for seed in seeds])]
    rows.sort(key=lambda row: row.get("ratios", {}).get("torch", 0))
    print(*map(lines.line, rows[:_WORST]), sep="\n")
    print(f"{sum(not targets.is_met(row) for row in rows)} of {len(rows)} miss the target.")


if __name__ == "__main__":
    main(*sys.argv[1:])
