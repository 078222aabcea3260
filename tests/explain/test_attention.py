"""What `bwgen explain` says of an attention pass."""

import io
import re

import pytest
from rich.console import Console

import bwgen
from bwgen.explain import explain
from bwgen.explain.document import Picture, Tile
from bwgen.explain.page import page
from bwgen.explain.terminal import show

SMALL = {"tile": (64, 32, 16)}
slow = pytest.mark.exhaustive


def masked(mask, inputs=""):
    return f"""kernel masked {{
      dim S = 192
      in q: bf16[S, 16]; in k: bf16[S, 16]; in v: bf16[S, 16]; out o: bf16[S, 16]; {inputs}
      o[i, e] = sum(j, softmax(j, where({mask}, sum(d, q[i, d] * k[j, d]), -inf)) * v[j, e])
    }}"""


def strips_of(explanation):
    (picture,) = (block for block in explanation["Tiles"].blocks if isinstance(block, Picture))
    return picture.strips


@pytest.fixture(scope="module")
def window():
    return explain(masked("j <= i and i - j < 97"), "sm_90a", SMALL)


@pytest.fixture(autouse=True)
def unassembled(monkeypatch):
    monkeypatch.setattr("bwgen.explain.budgets._assembled", lambda compiled: [])


def test_the_terminal_draws_a_window_and_has_the_roles_pipelines_and_budgets(window):
    show(window, console := Console(file=io.StringIO()))
    text = console.file.getvalue()
    assert re.findall(r"queries (\S+)  (.*)", text) == [
        ("0-63", "/ / . . . ."),
        ("64-127", "/ # / / . ."),
        ("128-191", ". / / # / /"),
    ]
    assert "skips 7, masks 9 and takes 2 whole" in " ".join(text.split())
    for title in ("Schedule", "Warps", "Loads", "Pipelines", "Shared memory", "Registers"):
        assert f"\n{title}\n" in text


def test_the_page_has_the_same_tiles_and_a_run(window):
    html = page(window)
    assert (html.count('<rect class="masked"'), html.count('<rect class="interior"')) == (9, 2)
    assert "ran in the simulator" in html and "wait values.full" in html


def test_a_mask_that_is_no_range_skips_nothing_and_is_told_so():
    explanation = explain(masked("(i + j) % 2 == 0"), "sm_90a", SMALL)
    assert [kind for strip in strips_of(explanation) for _, kind in strip.steps] == [Tile.MASKED] * 18
    assert "skips nothing" in explanation["Tiles"].blocks[-1]


def test_a_mask_with_a_gap_skips_the_blocks_in_it():
    explanation = explain(masked("j <= i and (j < 4 or i - j < 256)").replace("192", "768"), "sm_90a")
    last = strips_of(explanation)[-1]
    kinds = {0: Tile.MASKED, 384: Tile.MASKED, 512: Tile.INTERIOR, 640: Tile.MASKED}
    assert dict(last.steps) == kinds


def test_a_bound_that_an_earlier_pass_computes_is_drawn():
    spec = masked("j < sum(t, used[t])", "in used: bool[S]")
    count = bwgen.build(spec).example_inputs()["used"].sum()
    for strip in strips_of(explain(spec, "sm_90a", SMALL)):
        assert [key for key, _ in strip.steps] == [*range(0, count, 32)]


def test_the_backward_kernel_is_drawn_with_its_keys_down_the_side():
    explanation = explain(bwgen.grad(masked("j <= i"))[1], "sm_90a", {"tile": (128, 64, 16)})
    assert [(strip.label, [key for key, _ in strip.steps]) for strip in strips_of(explanation)] == [
        ("keys 0-127", [0, 64, 128]),
        ("keys 128-191", [128]),
    ]


def test_long_sequences_are_drawn_in_part_and_empty_ones_not_at_all():
    huge = explain(bwgen.sample("paged"), "sm_90a", dims={"B": 1000, "T": 65536, "Pages": 1 << 22})
    assert "32 of the 1,000 lines" in huge["Tiles"].blocks[-1]
    assert "no scores" in explain(masked("j <= i"), "sm_90a", dims={"S": 0})["Tiles"].blocks[0]


@pytest.mark.parametrize(
    ("spec", "schedule", "dims"),
    [
        (
            masked("keep[i / 64, j / 32] and j <= i + w", "in keep: bool[S / 64, S / 32]; in w: i32"),
            SMALL,
            {},
        ),
        pytest.param(masked("i - w < j and j <= i", "in w: i32"), SMALL, {}, marks=slow),
        pytest.param(bwgen.sample("varlen"), {}, {"H": 1, "D": 16}, marks=slow),
        pytest.param(bwgen.sample("paged"), {}, {"H": 4, "G": 1, "T": 384, "S": 40, "D": 16}, marks=slow),
    ],
    ids=["table", "window", "varlen", "paged"],
)
def test_the_steps_that_are_drawn_are_those_that_the_kernel_loads(spec, schedule, dims):
    kernel = bwgen.build(spec, "sm_90a", "sim", schedule, dims)
    report = kernel.simulation(**kernel.example_inputs()).run(trace=True)
    events = (
        event for each in getattr(report, "passes", [report]) for own in each.events.values() for event in own
    )
    loaded = sum(event.kind == "arrive" and event.name.startswith("keys.full") for event in events)
    assert loaded == sum(
        max(len(strip.steps), 1) for strip in strips_of(explain(spec, "sm_90a", schedule, dims))
    )
