"""What `bwgen explain` says of a spec that is cut."""

import io
import re

import pytest
from rich.console import Console

from bwgen.explain import explain
from bwgen.explain.document import Listing, Table
from bwgen.explain.page import page
from bwgen.explain.terminal import show
from bwgen.lang import load
from bwgen.runtime.samples import samples
from tests.runtime.chains import CHAIN, cut_by_hand  # noqa: F401

SMALL = {"tile": (64, 16, 64), "stages": 2, "cluster": (1, 1)}


def shown(explanation):
    console = Console(file=io.StringIO())
    show(explanation, console)
    return console.file.getvalue()


def test_it_opens_with_each_pass_and_what_that_stores_and_then_explains_each(cut_by_hand):  # noqa: F811
    explanation = explain(CHAIN, "sm_90a", {"third.stages": 3})
    blocks = explanation.sections[0].blocks
    (table,) = (block for block in blocks if isinstance(block, Table))

    assert table.rows[1] == (
        "2",
        "`second`",
        "gemm",
        "`first`, `down`",
        "`second: f16[M, K]`",
        "3.4 KiB",
        "workspace",
    )
    assert table.rows[3][-2:] == ("6.8 KiB", "result")
    assert [load(block.text).name for block in blocks if isinstance(block, Listing)][2] == "chain_third"
    assert explanation.passes[2]["Schedule"].blocks[0] == "You set `stages = 3`."
    assert explanation["Schedule"] is explanation.passes[0]["Schedule"]
    assert re.findall(r"^Pass \d: (\w+)", shown(explanation), re.M) == ["first", "second", "third", "y"]


def test_the_page_has_a_run_of_each_product_and_its_links_lead_to_one_place_each(cut_by_hand):  # noqa: F811
    keys = {
        f"{name}.{key}": value for name in ("first", "second", "third", "y") for key, value in SMALL.items()
    }
    html = page(explain(CHAIN, "sm_90a", keys))
    ids = re.findall(r' id="([^"]*)"', html)

    assert html.count("ran in the simulator") == 4
    assert len(ids) == len(set(ids)) and set(re.findall(r'(?:href="|url\()#([^")]*)', html)) <= set(ids)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples())
def test_every_sample_has_a_page_and_a_text(name):
    explanation = explain(samples()[name])
    assert "Registers" in shown(explanation)
    products = sum(each.family != "rows" for each in explanation.compiled.passes)
    assert page(explanation).count("ran in the simulator") == products
