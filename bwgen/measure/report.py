"""The self-test's report, in Markdown."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import metadata

from bwgen.kernels.gemm.schedule import written
from bwgen.measure.selftest import Row
from bwgen.runtime.cuda.driver import Gpu, call

_PACKAGES = ("bwgen", "nvidia-cuda-nvrtc", "cuda-bindings", "numpy", "llvmlite", "torch")


def machine_lines(gpu: Gpu) -> list[str]:
    major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
    installed = (found for name in _PACKAGES for found in metadata.distributions(name=name))
    return [
        f"{gpu}, {gpu.sms} SMs, {gpu.target}, a driver for CUDA {major}.{minor}",
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(dict.fromkeys(f"{package.name} {package.version}" for package in installed)),
    ]


def summary(rows: Sequence[Row], planned: int) -> str:
    counts = Counter(row.status for row in rows) + Counter({"not run": planned - len(rows)})
    return f"{planned} checks: " + ", ".join(f"{count} {status}" for status, count in counts.most_common())


def speed(row: Row) -> str:
    if not (figures := row.figures):
        return ""
    rate = f"{figures.tflops:,.0f} TFLOP/s" if figures.tflops else f"{figures.gigabytes_per_second:,.0f} GB/s"
    return f"{rate}, {figures.ratio:.2f} x {figures.peer}" + f"; {row.prediction}" * bool(row.prediction)


def report(notes: Sequence[str], rows: Sequence[Row]) -> str:
    table = [(row.status, f"`{row.check.name}`", row.text.replace("|", "\\|"), speed(row)) for row in rows]
    lines = [
        "# bwgen selftest\n",
        *(f"- {note}" for note in notes),
        "\n| Status | Check | Result | Speed at 4096³ |\n|---|---|---|---|",
        *(f"| {' | '.join(cells)} |" for cells in table),
        *(line for row in rows if row.failed for line in _failure(row)),
    ]
    return "\n".join(lines) + "\n"


def _failure(row: Row) -> Iterator[str]:
    check = row.check
    options = [f"--dim {dim}={size}" for dim, size in check.dims.items()]
    options += [f"--set {setting}" for setting in check.settings]
    yield f"\n## {check.name}\n\n{row.status}: {row.text}\n\n```"
    yield " ".join(["bwgen run", check.stem + ".bwk" * isinstance(check.spec, str), *options])
    if isinstance(check.spec, str):
        yield check.spec
    if row.schedule:
        yield "schedule { " + "; ".join(f"{key} = {written(v)}" for key, v in row.schedule.items()) + " }"
    yield f"{row.detail}```"
