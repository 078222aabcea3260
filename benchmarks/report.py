"""Renders what `python -m benchmarks` wrote into docs/performance.md, between its marks, and into its plot.

    python -m benchmarks.report [DIR ...]

A suite in a later folder replaces the same suite in an earlier one. The tables of the products, of the
layers, of attention, of the cliffs or of the rest are left as they are if no folder has figures for them.
Figures for only some of a table's suites are refused.
"""

import json
import re
import sys
from pathlib import Path

from benchmarks import lines, targets

DOCS = Path(__file__).parents[1] / "docs"
_MET, _MISSED = "#2a7ab0", "#d0662a"


def _table(heads, rows):
    return [f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows)]


def _machines(rows):
    return "; ".join(dict.fromkeys(row["machine"] for row in rows))


def _target(text, met):
    return f"{text}{'' if met else ', **missed**'}"


def _gpu_cells(row):
    if "failure" in row:
        return row["suite"], row["case"], "", "", f"failed: {row['failure']}", ""
    ratios = ", ".join(f"**{ratio:.2f}** {peer}" for peer, ratio in row["ratios"].items())
    wanted = _target(", ".join(map(str, targets.ratios(row).values())), targets.is_met(row))
    return row["suite"], row["case"], f"{row['seconds'] * 1e6:,.1f}", lines.rate_text(row), ratios, wanted


def _listed(rows):
    """Of the many unseen shapes: the failures, the three slowest, the median and the fastest."""
    timed = [row for row in rows if row["suite"] == "unseen" and "ratios" in row]
    timed.sort(key=lambda row: row["ratios"]["cuBLAS"])
    shown = [row for place, row in enumerate(timed) if place in (0, 1, 2, len(timed) // 2, len(timed) - 1)]
    return [row for row in rows if row not in timed] + shown


def gpu_block(rows):
    means = [
        (suite, "geometric mean", "", "", f"**{mean:.3f}** cuBLAS", _target(least, mean >= least))
        for suite, mean in targets.means(rows).items()
        for least in [targets.MEANS[suite]]
    ]
    cells = sorted(
        [*map(_gpu_cells, _listed(rows)), *means], key=lambda cells: targets.GPU_SUITES.index(cells[0])
    )
    errors = [
        (row["suite"], row["case"], f"{row['error']:.2e}", lines.peer_errors_text(row))
        for row in rows
        if targets.compares_errors(row)
    ]
    return [
        f"Measured on: {_machines(rows)}.\n",
        "![Each case's ratio to its peer](performance.svg)\n",
        *_table(("Suite", "Case", "µs", "Rate", "Ratio", "Target"), cells),
        *["", *_table(("Suite", "Case", "bwgen's error", "Peers' errors"), errors)] * bool(errors),
    ]


def _layer_cells(row):
    sample, work = row["case"].split()
    if "failure" in row:
        return f"`{sample}`", work, "", "", "", "", f"failed: {row['failure']}", ""
    peers = (row["peer_seconds"].get(peer) for peer in ("torch.compile", "bare product"))
    times = ("" if seconds is None else f"{seconds * 1e6:,.1f}" for seconds in (row["seconds"], *peers))
    ratio = row["ratios"].get("torch.compile")
    wanted = _target(targets.ratios(row)["torch.compile"], targets.is_met(row))
    return f"`{sample}`", work, ", ".join(row["passes"]), *times, f"**{ratio:.2f}**" if ratio else "", wanted


def layers_block(rows):
    heads = ("Sample", "Work", "Passes", "µs", "torch.compile", "The bare product", "Ratio", "Target")
    return [f"Measured on: {_machines(rows)}.\n", *_table(heads, map(_layer_cells, rows))]


def _case_cells(row):
    if "failure" in row:
        return row["case"], "", "", f"failed: {row['failure']}", ""
    ratios = ", ".join(f"**{ratio:.2f}** {peer}" for peer, ratio in row["ratios"].items())
    least = [*targets.ratios(row).values(), *targets.RATES.get(row["case"], ())[1:]]
    wanted = _target(", ".join(map(str, least)), targets.is_met(row))
    return row["case"], f"{row['seconds'] * 1e6:,.1f}", lines.rate_text(row), ratios, wanted


def weights_block(rows):
    heads = ("Case", "µs", "Rate", "Ratio", "Target")
    return [f"Measured on: {_machines(rows)}.\n", *_table(heads, map(_case_cells, rows))]


def attention_block(rows):
    means = [
        (f"{name.split()[1]}, geometric mean", "", "", f"**{mean:.3f}** cuDNN", _target(least, mean >= least))
        for name, mean in targets.means(rows).items()
        for least in [targets.MEANS[name]]
    ]
    cells = [*sorted(map(_case_cells, rows)), *means]
    return [f"Measured on: {_machines(rows)}.\n", *_table(("Case", "µs", "Rate", "Ratio", "Target"), cells)]


def cliffs_block(rows):
    heads = ("Case", "µs", "Rate", "Ratio", "Target")
    return [f"Measured on: {_machines(rows)}.\n", *_table(heads, map(_case_cells, rows))]


def _figure(row):
    if "failure" in row:
        return f"failed: {row['failure']}", ""
    return f"{row['value']:.3g} {row['unit']}", _target(row["most"] or "", targets.is_met(row))


def cpu_block(rows):
    times = [(row["suite"], row["case"], *_figure(row)) for row in rows if "registers" not in row]
    counts = [
        (
            row["case"],
            f"`{lines.schedule_text(row['schedule'])}`",
            *(f"{row[key]:.3g}" for key in ("registers", "spill_bytes", "mmas", "value")),
            _target(row["most"] or "", targets.is_met(row)),
        )
        for row in rows
        if "registers" in row
    ]
    heads = (
        "Sample",
        "Schedule",
        "Registers",
        "Spilt bytes",
        "MMAs in a step",
        "Instructions for 4",
        "CUTLASS",
    )
    return [
        f"Measured on: {_machines(rows)}.\n",
        *_table(("Suite", "Case", "Figure", "At most"), times),
        *["", *_table(heads, counts)] * bool(counts),
    ]


def plot(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.get("ratios") and row["suite"] not in ("host", "unseen")]
    figure = Figure(figsize=(8, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        peer, ratio = next(iter(row["ratios"].items()))
        least = targets.ratios(row).get(peer, 1)
        axes.barh(place, ratio - 1, 0.7, left=1, color=_MET if targets.is_met(row) else _MISSED)
        axes.plot(least, place, "k|", markersize=11)
        beside = {"xytext": (5, 0), "textcoords": "offset points", "va": "center", "fontsize": 8}
        axes.annotate(f"{ratio:.2f} {peer}", (max(ratio, least, 1), place), **beside)
    axes.use_sticky_edges = False
    axes.margins(x=0.14, y=0.01)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row['suite']} {row['case']}" for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("the peer's time over bwgen's; a tick marks the target")
    axes.set_title(_machines(rows), fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bwgen"}):  # the same file each time
        figure.savefig(path, metadata={"Date": None})


def _filled(page, mark, block):
    between = rf"(?<=<!-- {mark} -->\n).*?(?=<!-- /{mark} -->)"
    return re.sub(between, lambda _: "\n".join(block) + "\n", page, flags=re.DOTALL)


def _all_or_none(files, suites):
    missing = [suite for suite in suites if suite not in files]
    if 0 < len(missing) < len(suites):
        sys.exit(f"the page would lose rows; first run python -m benchmarks --suite {' '.join(missing)}")
    return [row for suite in suites if suite in files for row in json.loads(files[suite].read_text())]


def render(folders, docs=DOCS):
    files = {file.stem: file for folder in folders for file in Path(folder).glob("*.json")}
    on_gpu, others = _all_or_none(files, targets.PRODUCT_SUITES), _all_or_none(files, targets.OTHER_SUITES)
    layers, attention = _all_or_none(files, ["layers"]), _all_or_none(files, ["attention"])
    weights, cliffs = _all_or_none(files, ["weights"]), _all_or_none(files, ["cliffs"])
    if not on_gpu + layers + weights + attention + cliffs + others:
        sys.exit(f"there are no figures in {', '.join(map(str, folders))}")
    path = docs / "performance.md"
    page = path.read_text()
    if on_gpu:
        page = _filled(page, "gpu figures", gpu_block(on_gpu))
        plot(on_gpu, docs / "performance.svg")
    if layers:
        page = _filled(page, "layer figures", layers_block(layers))
    if weights:
        page = _filled(page, "weight figures", weights_block(weights))
    if attention:
        page = _filled(page, "attention figures", attention_block(attention))
    if cliffs:
        page = _filled(page, "cliff figures", cliffs_block(cliffs))
    path.write_text(_filled(page, "other figures", cpu_block(others)) if others else page)


if __name__ == "__main__":
    render(sys.argv[1:] or ["build/benchmarks"])
