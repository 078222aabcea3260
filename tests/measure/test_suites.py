import json
from dataclasses import replace

import numpy as np
import pytest

from bwgen.isa.targets import TARGETS
from bwgen.kernels.gemm.cost import HOPPER

torch = pytest.importorskip("torch")

from benchmarks import cases, gpu, lines, report, targets  # noqa: E402

ONLY_ON_A_GPU = {"torch.compile", "_scaled_mm by blocks"}


def small(name):
    case = cases.CASES[name]
    peers = {peer: call for peer, call in case.peers.items() if peer not in ONLY_ON_A_GPU}
    sizes = {"M": 80, "N": 64, "K": 64, "E": 3, "T": 40, "I": 32, "V": 50, "R": 16, "H": 2}
    sizes |= {"Positions": 9, "Slots": 90, "B": 3}
    sizes |= {"weights": {"K": 128, "E": 5, "T": 20}, "cliffs": {"N": 128, "K": 128, "E": 5, "L": 150}}.get(
        case.suite, {}
    )
    return replace(case, dims={dim: sizes[dim] for dim in case.dims}, peers=peers)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[pytest.mark.exhaustive] * (not name.startswith(("gelu", "experts", "layers layer_norm"))),
        )
        for name in {
            (case.spec, type(case)): name for name, case in cases.CASES.items() if case.suite != "attention"
        }.values()
    ],
)
def test_a_case_and_its_peers_compute_the_same_thing(card, name):
    (row,) = gpu.measure(card, small(name))
    assert "failure" not in row, row["detail"]
    assert row["peer_failures"] == {}
    assert max([row["error"], *row["peer_errors"].values()]) < max(0.02, small(name).tolerance / 2)  # of e4m3
    assert set(row["ratios"]) >= set(targets.ratios(row)) - ONLY_ON_A_GPU
    assert name.split()[1] in lines.line(row)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 30))])
def test_a_random_case_and_plain_torch_compute_the_same_thing(card, seed):
    case = cases.find(f"hunt {seed}")
    (row,) = gpu.measure(card, replace(case, dims={dim: {"B": 2}.get(dim, 32) for dim in case.dims}))
    assert "failure" not in row, row["detail"]
    assert row["peer_failures"] == {} and row["peer_errors"]["torch"] < 0.02


def test_a_wrong_result_is_not_timed(card):
    case = replace(small("dense 1024x1024x1024"), exact=lambda a, b: a[:, 1:] @ b[:, 1:].T)
    (row,) = gpu.measure(card, case)
    assert "wrong result" in row["failure"]
    assert not card.captured and not targets.is_met(row)


def test_a_refused_schedule_and_a_missing_peer_leave_the_others_to_be_timed(card):
    case = small("dense 1024x1024x1024")
    case = replace(case, peers={**case.peers, "absent": lambda a, b: torch.no_such_function})
    refused, timed = gpu.measure(card, case, [{"stages": 60}, {"stages": 2}])
    assert "shared memory" in refused["failure"]
    assert timed["schedule"]["stages"] == 2
    assert (list(timed["ratios"]), list(timed["peer_failures"])) == (["cuBLAS"], ["absent"])


def test_the_report_fills_only_its_marked_blocks_and_names_the_card_and_what_missed(card, tmp_path):
    pytest.importorskip("matplotlib")
    row = gpu.measure(card, small("dense 1024x1024x1024"))[0] | {"machine": card.name}
    rows = [row | {"case": case, "ratios": {"cuBLAS": ratio}} for case, ratio in (("slow", 0.5), ("fast", 2))]
    for suite in targets.GPU_SUITES:
        (tmp_path / f"{suite}.json").write_text(json.dumps(rows if suite == "dense" else []))
    marks = "<!-- {0} figures -->\nold {0}\n<!-- /{0} figures -->\n"
    (tmp_path / "performance.md").write_text(f"prose\n{marks.format('gpu')}{marks.format('other')}")
    report.render([tmp_path], tmp_path)
    page = (tmp_path / "performance.md").read_text()
    assert page.startswith("prose") and "old other" in page and "old gpu" not in page
    assert [line.split(" | ")[1] for line in page.splitlines() if "missed" in line] == [
        "slow",
        "geometric mean",
    ]
    assert "**1.000** cuBLAS" in page
    assert card.name in page and card.name in (tmp_path / "performance.svg").read_text()


def test_the_layers_have_a_table_of_their_own(tmp_path):
    row = {"suite": "layers", "machine": "Paper", "passes": ["rows", "gemm"], "seconds": 2e-5}
    row |= {"peer_seconds": {"torch.compile": 2.4e-5}, "ratios": {"torch.compile": 1.2}}
    rows = [row | {"case": f"{sample} 16x6144x4096"} for sample in ("norm_linear", "lora")]
    (tmp_path / "layers.json").write_text(json.dumps(rows))
    (tmp_path / "performance.md").write_text("<!-- layer figures -->\n<!-- /layer figures -->\n")
    report.render([tmp_path], tmp_path)
    assert (tmp_path / "performance.md").read_text().splitlines()[-3:-1] == [
        "| `norm_linear` | 16x6144x4096 | rows, gemm | 20.0 | 24.0 |  | **1.20** | 1.1 |",
        "| `lora` | 16x6144x4096 | rows, gemm | 20.0 | 24.0 |  | **1.20** | 1.25, **missed** |",
    ]
    assert all(targets.ratios({"suite": "layers", "case": case.label}) for case in cases.LAYERS)


def test_the_report_refuses_a_run_that_would_erase_other_suites(tmp_path):
    row = targets.bounded_row("gemm", 0.1, "s", 0.3) | {"suite": "compile", "machine": "2 cores"}
    (tmp_path / "compile.json").write_text(json.dumps([row]))
    page = "<!-- other figures -->\nold\n<!-- /other figures -->\n"
    (tmp_path / "performance.md").write_text(page)
    with pytest.raises(SystemExit, match="--suite simulator instructions"):
        report.render([tmp_path], tmp_path)
    assert (tmp_path / "performance.md").read_text() == page


def test_no_unseen_shape_is_one_that_the_costs_were_fitted_to():
    unseen = {job.case.split()[1] for job in gpu.jobs_of(["unseen"])}
    fitted = cases.fitted_shapes()
    assert len(unseen) > 60 and not unseen & fitted


def test_the_fit_recovers_the_costs_that_made_its_times():
    pytest.importorskip("scipy")
    from benchmarks import fit, sweep

    true, shapes = replace(HOPPER, dram_byte=HOPPER.dram_byte * 1.3), []
    for shape in cases.seeded_shapes(8, 0):
        asked = sweep.near_the_best(shape, TARGETS["sm_90a"], 132)
        rows = [{"case": shape, "sms": 132, "asked": keys, "seconds": 1} for keys in asked]
        times = np.exp(fit.Shape(rows).predictions(true)) / 1e9
        shapes.append(fit.Shape([row | {"seconds": time} for row, time in zip(rows, times, strict=True)]))
    assert fit.fit(shapes).dram_byte == pytest.approx(true.dram_byte, rel=0.05)
