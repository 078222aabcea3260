"""`bwgen explain` on kernels that are written on the tile layer."""

import io
import runpy
from pathlib import Path

import pytest
from rich.console import Console

import bwgen
from bwgen import tile
from bwgen.explain import explain
from bwgen.explain.graph import graph
from bwgen.explain.page import page
from bwgen.explain.terminal import show
from bwgen.explain.timeline import timeline
from bwgen.explain.trial import trial
from tests.explain.test_page import Page, captions, status_of
from tests.explain.test_sections import EXAMPLES, column, masks, prose, tables

GEMM, TWO_PRODUCTS = (runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in ("gemm", "two_products"))
PURPOSE = "brings </title><script>alert(1)</script> [bold]rows[/bold] \x1b[2J {{ 6 * 7 }} with one ` left"
BUFFER = '"><img src=x> [red]`\x1b[2J'


@tile.kernel("kernel add { dim M = 300, N = 200; in x: bf16[M, N]; in y: bf16[M, N]; out z: bf16[M, N] }")
def add(x, y, z):
    """It has no equations, fills two pipelines at once, and names things carelessly."""
    scheduler = tile.Scheduler((*z.shape, 1), (64, 64, 1))

    def fetch():
        for work in scheduler:
            with tile.elected(), left.produce() as (x_tile,), right.produce() as (y_tile,):
                tile.load(x_tile, x.at(work.row, work.column))
                tile.load(y_tile, y.at(work.row, work.column))

    fetch.__doc__ = PURPOSE
    fetch = tile.role(warps=1)(fetch)

    @tile.role(warps=4)
    def combine():
        layout = tile.fragment_layout(64, 64)
        for work in scheduler:
            with left.consume() as (x_tile,), right.consume() as (y_tile,):
                tile.store(z.at(work.row, work.column), x_tile.load(layout) + y_tile.load(layout))

    ends = {"producers": {fetch: tile.TMA}, "consumers": {combine: tile.THREADS}}
    left = tile.Pipeline("side.left", 2, tile.Buffer(BUFFER, x.shared_layout(64, 64)), **ends)
    right = tile.Pipeline("side.right", 2, tile.Buffer("y", y.shared_layout(64, 64)), **ends)


@tile.kernel("kernel number { dim N = 100000; inout y: i32[N] }")
def number(y):
    """It has no scheduler, no pipeline and no shared memory."""
    tile.set_grid(tile.ceil_div(y.shape[0], 128))

    @tile.role(warps=4)
    def count():
        index = tile.cluster_index() * 128 + tile.thread_index()
        y[index] = y[index] + index


def lanes_of(kernel, arch):
    explanation = explain(kernel, arch)
    report = trial(explanation.compiled, explanation.dims).report
    return {lane.role: lane for lane in timeline(explanation.compiled, report)}


def solid_edges(kernel, arch):
    edges = graph(bwgen.compile(kernel, arch).built).edges
    return {(edge.source.name, edge.target.name) for edge in edges if not edge.release}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", ["gemm.py", "two_products.py"])
def test_the_command_prints_every_general_section_and_draws_a_run(name, arch, tmp_path, capsys):
    assert status_of(EXAMPLES / name, "--arch", arch) == 0
    assert [line for line in capsys.readouterr().out.splitlines()[1:] if line[:1].isalpha()] == [
        "Prediction",
        "Scheduler",
        "Warps",
        "Pipelines",
        *["Masks"] * (name == "gemm.py"),
        "Shared memory",
        *["Tensor memory"] * (arch == "sm_100a"),
        "Registers",
        "Descriptors",
    ]

    assert status_of(EXAMPLES / name, "--arch", arch, "--html", tmp_path / "page.html") == 0
    text = Page((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert "TMA → " in text
    assert f"def {Path(name).stem}(" in text


def test_it_explains_the_kernel_that_compile_gives_and_takes_no_schedule():
    assert explain(GEMM).compiled.ptx == bwgen.compile(GEMM).ptx
    with pytest.raises(bwgen.ScheduleError, match="has no schedule"):
        explain(GEMM, schedule={"stages": 2})


def test_counts_masks_and_purposes_come_from_what_the_kernel_declares():
    explanation = explain(GEMM, "sm_90a")
    assert column(tables(explanation["Warps"])[0], "Work")[0] == "fills stages by TMA"
    assert column(tables(explanation["Pipelines"])[0], "Arrivals")[1] == "2 CTAs x 8 warps x 1 lane"
    assert "49,152 bytes = 16,384 of `a` + 32,768 of `b`" in prose(explanation["Pipelines"])
    (table,) = tables(explanation["Masks"])
    assert table.headers == ["Rank", "Place", "Loads b for", "Arrives operands.empty"]
    assert masks(table, "Loads b for") == masks(table, "Arrives operands.empty") == [0b11, 0b11]


def test_tensor_memory_tells_accumulators_from_operands():
    section = explain(TWO_PRODUCTS, "sm_100a")["Tensor memory"]
    assert column(tables(section)[0], "Made of") == ["2 x 128 columns", "2 x 64 columns", ""]
    assert column(tables(section)[0], "Holds")[1] == "`activations`, from threads"
    assert "`totals` has 1 accumulator, so its MMAs wait while it is read by `epilogue`" in prose(section)


def test_the_graph_follows_the_data_through_two_products():
    assert solid_edges(TWO_PRODUCTS, "sm_100a") == {
        ("global memory", "load"),
        *(("load", name) for name in ("inputs", "ups", "downs")),
        ("inputs", "first"),
        ("ups", "first"),
        ("first", "products"),
        ("products", "activate"),
        ("activate", "activations"),
        ("activations", "second"),
        ("downs", "second"),
        ("second", "totals"),
        ("totals", "epilogue"),
        ("epilogue", "global memory"),
    }


def test_lanes_lie_in_the_order_of_the_data_and_every_full_stage_has_a_cause():
    lanes = lanes_of(TWO_PRODUCTS, "sm_100a")
    assert list(lanes) == ["load", "first", "activate", "second", "epilogue"]
    for consumer in list(lanes.values())[1:]:
        waits = [step for step in consumer.steps if step.kind == "wait" and ".full" in step.barrier]
        assert waits
        assert all(step.causes and all(cause.row < step.row for cause in step.causes) for step in waits)


def test_copies_into_two_pipelines_each_signal_their_own():
    lanes = lanes_of(add, "sm_90a")
    assert captions(lanes["fetch"])[:4] == [
        "wait side.left.empty[0]",
        "wait side.right.empty[0]",
        "TMA → side.left.full[0]",
        "TMA → side.right.full[0]",
    ]
    waits = [step for step in lanes["combine"].steps if step.kind == "wait"]
    assert [step.pipeline for step in waits] == ["side.left", "side.right"] * 2
    assert all(step.causes for step in waits)


def test_a_users_names_and_docstrings_stay_text():
    explanation = explain(add, "sm_90a")
    console = Console(file=io.StringIO(), width=120)
    show(explanation, console)
    parsed = Page(page(explanation))
    assert not parsed.tags & {"script", "img"}
    for text in (" ".join(console.file.getvalue().split()), parsed.text):
        assert "\x1b" not in text
        assert PURPOSE.replace("\x1b", "\\x1b") in text
        assert "\"><img src=x> [red]'\\x1b[2J" in text


def test_a_kernel_of_one_role_and_nothing_else_has_a_page_with_a_small_run():
    explanation = explain(number, "sm_100a")
    assert [section.title for section in explanation.sections] == ["Scheduler", "Warps", "Registers"]
    assert solid_edges(number, "sm_100a") == {("global memory", "count"), ("count", "global memory")}
    assert "on one cluster, at N = 512" in Page(page(explanation)).text
