import fcntl
import json
import signal
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from benchmarks import attention, gpu, lines, report, targets  # noqa: E402
from benchmarks.turns import Turns  # noqa: E402

slow = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "case",
    [
        attention.dense((1, 2, 1, 64, 64), causal=True),
        pytest.param(attention.dense((2, 2, 2, 64, 64)), marks=slow),
        pytest.param(attention.flex("window", (1, 2, 2, 128, 64), window=40), marks=slow),
        pytest.param(attention.flex("cap", (1, 2, 2, 128, 64), cap=2), marks=slow),
        pytest.param(attention.dense((2, 2, 1, 64, 64), causal=True, backward=True), marks=slow),
        pytest.param(attention.varlen([30, 1, 70], 2), marks=slow),
        pytest.param(attention.paged((2, 4, 2, 64)), marks=slow),
        pytest.param(attention.uneven((2, 4, 2, 64)), marks=slow),
        pytest.param(attention.latent(2, 4, 128), marks=slow),
        pytest.param(attention.fp8(2, 128), marks=slow),
    ],
    ids=lambda case: case.label,
)
def test_a_case_and_its_peers_compute_the_same_thing(card, plain_peer, monkeypatch, case):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (row,) = gpu.measure(card, case)
    assert "failure" not in row, row["detail"]
    assert set(row["peer_failures"]) <= {"varlen_attn"}  # which has no kernel for a CPU
    assert max([row["error"], *row["peer_errors"].values()]) < (0.04 if "fp8" in case.label else 0.01)
    assert set(case.peers) == set(targets.ratios(row))
    assert case.label in lines.line(row)


def test_a_window_that_is_one_key_too_wide_is_not_timed(card):
    case, wider = (attention.flex("window", (1, 1, 1, 64, 64), window=width) for width in (40, 41))
    (row,) = gpu.measure(card, replace(case, spec=wider.spec))
    assert "wrong result" in row["failure"]


def test_the_table_has_each_kind_of_target(tmp_path):
    row = {
        "suite": "attention",
        "machine": "Paper",
        "seconds": 1e-3,
        "tflops": 500,
        "terabytes_per_second": 2.8,
    }
    rows = [row | {"case": f"latent {heads} heads", "ratios": {}} for heads in (16, 128)]
    rows.append(row | {"case": "dense 16x16x16x1024x128", "ratios": {"cuDNN": 0.99}})
    (tmp_path / "attention.json").write_text(json.dumps(rows))
    (tmp_path / "performance.md").write_text("<!-- attention figures -->\n<!-- /attention figures -->\n")
    report.render([tmp_path], tmp_path)
    assert (tmp_path / "performance.md").read_text().splitlines()[-5:-1] == [
        "| dense 16x16x16x1024x128 | 1,000.0 | 500 TFLOP/s | **0.99** cuDNN | 0.95 |",
        "| latent 128 heads | 1,000.0 | 2.80 TB/s, 500 TFLOP/s |  | 560, **missed** |",
        "| latent 16 heads | 1,000.0 | 2.80 TB/s, 500 TFLOP/s |  | 2.7 |",
        "| dense, geometric mean |  |  | **0.990** cuDNN | 1.02, **missed** |",
    ]


def test_a_process_that_times_is_alone_and_has_a_limit(tmp_path):
    (path := tmp_path / "lock").touch()
    turns = Turns(str(path), 50)
    with path.open() as other:
        with turns.shared(), turns.shared(), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with turns.alone(), pytest.raises(BlockingIOError):
            assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert signal.getitimer(signal.ITIMER_REAL)[0] == 0
