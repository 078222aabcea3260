"""The page of `bwgen explain --html`, and the simulated run on it."""

import os
import random
from html.parser import HTMLParser
from itertools import combinations, pairwise

import pytest

import bwgen
from bwgen.cli import main
from bwgen.explain import explain
from bwgen.explain.graph import graph
from bwgen.explain.page import page
from bwgen.explain.timeline import timeline
from bwgen.explain.trial import trial
from bwgen.isa.targets import TARGETS
from bwgen.runtime.samples import samples
from tests.support.random_specs import random_spec

SAMPLES = samples()
SMALL = {"tile": (128, 32, 64), "stages": 2, "cluster": (1, 1), "split_k": 1, "scheduler": "static"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def status_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["explain", *map(str, arguments)])
    return ended.value.code


def lanes_of(sample, arch, schedule, dims=None):
    explanation = explain(SAMPLES[sample], arch, schedule, dims)
    return timeline(explanation.compiled, trial(explanation.compiled, explanation.dims).report)


def captions(lane):
    return [step.caption for step in lane.steps if step.kind != "sync"]


def test_a_hostile_file_name_and_comment_stay_text(tmp_path):
    comment = "# </pre></style><script>alert(1)</script> {{ 6 * 7 }} &amp; `<b>` 行列"
    spec, html = tmp_path / "\"><img src=x onerror='alert(1)'>.bwk", tmp_path / "the page.html"
    spec.write_text(f"{comment}\n{SAMPLES['gemm'].read_text()}", encoding="utf-8")
    assert status_of(spec, "--html", html) == 0

    parsed = Page(html.read_text(encoding="utf-8"))
    assert comment in parsed.text
    assert spec.name in parsed.text
    assert not parsed.tags & {"script", "img", "link", "iframe", "object"}
    assert all(value.startswith("#") for name, value in parsed.attributes if name in ("href", "src"))
    assert "url(" not in parsed.text  # which holds the style sheet


def test_a_file_name_that_is_not_utf8_still_gives_a_page(tmp_path):
    spec = tmp_path / os.fsdecode(b"caf\xe9.bwk")
    try:
        spec.write_text(SAMPLES["gemm"].read_text())
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert "caf\ufffd.bwk".encode() in page(explain(spec)).encode()


def test_a_refused_schedule_leaves_the_old_page_and_the_spec_is_never_overwritten(tmp_path):
    spec, html = tmp_path / "gemm.bwk", tmp_path / "page.html"
    spec.write_text(SAMPLES["gemm"].read_text())
    html.write_text("old")
    assert status_of(spec, "--html", html, "--set", "stages=64") == 2
    assert status_of(spec, "--html", spec) == 2
    assert (html.read_text(), spec.read_text()) == ("old", SAMPLES["gemm"].read_text())


def test_the_run_shows_each_role_going_round_its_pipelines():
    load, mma, epilogue = lanes_of("gemm", "sm_100a", SMALL)
    fill = ["wait operands.empty[{}]", "2 × TMA → operands.full[{}]"]
    use = ["wait operands.full[{}]", "4 × tcgen05.mma", "commit operands.empty[{}]"]
    assert captions(load)[:8] == [text.format(slot) for slot in (0, 1, 0, 1) for text in fill]
    assert captions(mma)[:8] == [
        "wait accumulators.empty[0]",
        *(text.format(slot) for slot in (0, 1) for text in use),
        "commit accumulators.full[0]",
    ]
    assert [text for text in captions(epilogue) if "wait" in text] == [
        "wait accumulators.full[0]",
        "wait accumulators.full[1]",
    ]

    first_fill, _, refill, *_ = (step for step in load.steps if step.kind == "wait")
    first_release = next(step for step in mma.steps if step.kind == "signal")
    assert (first_fill.causes, refill.causes) == ([], [first_release])


def test_the_run_is_of_the_plan_for_large_sizes_and_small_itself():
    explanation = explain(SAMPLES["gemm"], "sm_100a", {"stages": 2}, dict.fromkeys("MNK", 1 << 20))
    run, geometry = trial(explanation.compiled, explanation.dims), explanation.compiled.plan.geometry
    assert max(run.dims.values()) <= 2048
    (mma,) = (lane for lane in timeline(explanation.compiled, run.report) if lane.role == "mma")
    stages = sum(text.startswith("wait operands.full") for text in captions(mma))
    assert stages == 2 * run.dims["K"] // geometry.k


@pytest.mark.parametrize(
    ("sample", "arch", "schedule"),
    [
        ("gemm", "sm_90a", SMALL | {"accumulators": 2, "cluster": (2, 1)}),
        ("moe", "sm_100a", SMALL | {"scheduler": "dynamic"}),
        ("weight_grad", "sm_100a", {"cta_group": 2, "stages": 2}),
    ],
)
def test_a_step_lies_below_all_that_it_follows_and_every_full_slot_has_a_cause(sample, arch, schedule):
    for lane in lanes_of(sample, arch, schedule):
        rows = [step.row for step in lane.steps]
        assert rows == sorted(set(rows))
        assert all(cause.row < step.row for step in lane.steps for cause in step.causes)
        assert all(step.causes for step in lane.steps if step.text.startswith("wait operands.full"))


def test_the_graph_follows_the_data_and_its_nodes_lie_apart():
    drawn = graph(bwgen.compile(SAMPLES["fast_f32"], "sm_100a", {"scheduler": "static"}).built)
    flow = ["load", "operands", "convert", "converted", "mma", "accumulators", "epilogue"]
    flow = ["global memory", *flow, "global memory"]
    solid = {(edge.source.name, edge.target.name) for edge in drawn.edges if not edge.release}
    assert solid == set(pairwise(flow))
    assert all(a.y != b.y or abs(a.x - b.x) > a.width for a, b in combinations(drawn.nodes, 2))


def test_the_ends_of_runs_which_every_role_reads_add_no_edges():
    drawn = graph(bwgen.compile(SAMPLES["moe"], "sm_100a", {"scheduler": "dynamic"}).built)
    readers = {edge.target.name for edge in drawn.edges if edge.source.kind == "memory"}
    assert {"load", "copy"} <= readers
    assert not readers & {"mma", "scheduler", "notify"}


def test_each_warpgroup_in_ping_pong_has_a_lane():
    lanes = lanes_of("gemm", "sm_90a", SMALL | {"accumulators": 2})
    assert [(lane.role, lane.warp) for lane in lanes] == [("load", 0), ("math", 4), ("math", 8)]


def test_the_schedulers_request_is_one_signal_though_it_expects_its_bytes_first():
    scheduler, *_ = lanes_of("gemm", "sm_100a", SMALL | {"scheduler": "dynamic"})
    assert "try_cancel → work.full[0]" in captions(scheduler)
    assert "arrive work.full[0]" not in captions(scheduler)


def test_sizes_fixed_too_large_to_simulate_give_a_page_without_a_run():
    spec = """kernel big { in a: bf16[65536, 65536]; in b: bf16[65536, 65536]; out d: f32[65536, 65536]
                           d[m, n] = sum(k, a[m, k] * b[n, k]) }"""
    assert "too large" in Page(page(explain(spec))).text


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 120))]
)
def test_any_spec_has_a_page_with_a_run(seed):
    arch = list(TARGETS)[seed % 2 * 2]
    text = Page(page(explain(random_spec(random.Random(seed), arch, False), arch))).text
    assert "wait operands." in text
