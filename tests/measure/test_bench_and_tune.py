import re
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import bwgen  # noqa: E402
from bwgen import tuned  # noqa: E402
from bwgen.compiler import Compiler  # noqa: E402
from bwgen.isa.targets import SM_100A  # noqa: E402
from bwgen.lang import load  # noqa: E402
from bwgen.measure import subject as subjects  # noqa: E402
from bwgen.measure import tuning  # noqa: E402
from bwgen.measure.subject import Subject, WrongResult  # noqa: E402
from bwgen.measure.timing import Timings  # noqa: E402
from bwgen.runtime.samples import samples  # noqa: E402
from bwgen.signature import Call  # noqa: E402

SMALL = {"M": 64, "N": 64, "K": 128, "T": 64}
QUICK = ("nvfp4", "sparse", "weight_grad")
TWO = """kernel two {
  dim M = 64, N = 64, K = 128, R = 32
  in x: bf16[M, K]; in a: bf16[N, K]; in b: bf16[R, N]; out first: bf16[M, N]; out second: bf16[M, R]
  first[m, n] = sum(k, x[m, k] * a[n, k])
  second[m, r] = sum(n, first[m, n] * b[r, n])
}"""


def subject_of(card, sample, sizes=SMALL):
    spec = load(samples()[sample])
    return Subject(card, spec, {dim: sizes[dim] for dim in spec.dims if dim in sizes})


@pytest.mark.parametrize(
    "sample", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in samples()]
)
def test_any_spec_is_checked_and_then_timed_beside_its_bare_products_or_a_copy(card, plain_peer, sample):
    card.target = SM_100A
    subject = subject_of(card, sample)
    kernel = subject.build({})
    subject.check(kernel)
    (figures,) = subject.figures([kernel])
    subject.check(kernel)  # the timing has changed no input that it uses
    assert figures.tflops == pytest.approx(subject.operations / figures.seconds / 1e12)
    assert figures.peer.startswith("a copy" if sample == "layer_norm" else ("cuBLAS", "cuDNN"))


@pytest.mark.parametrize("after_a_right_result", [False, True])
def test_one_wrong_element_outside_the_sample_is_found(card, monkeypatch, after_a_right_result):
    subject = subject_of(card, "gemm", {"M": 3000, "N": 3000, "K": 16})
    kernel, right = subject.build({}), subject.inputs["a"] @ subject.inputs["b"].T
    monkeypatch.setattr(subjects, "results_of", lambda *_: {"d": right.clone()})
    if after_a_right_result:
        subject.check(kernel)
    right[1234, 2345] += 0.25 if after_a_right_result else float("nan")
    with pytest.raises(WrongResult, match=r"d\[1234, 2345\]"):
        subject.check(kernel)


def test_bench_prints_time_rate_bandwidth_and_the_ratio(on_paper, command):
    status, text = command("bench", "gemm", "--dim", "M=64,N=64,K=64", "--set", "stages=3")
    assert status == 0
    assert re.search(r"bwgen +[\d,.]+ µs +[\d.]+ TFLOP/s +\d+ GB/s +[\d.]+ x cuBLAS", text)
    assert re.search(r"stages += 3", text)


@pytest.mark.parametrize(
    ("sample", "sizes"),
    [
        ("rope_cache", ["200 x 256 x 256"]),
        ("expert_grad", ["256 x 128 x 400"]),
        ("lora", ["200 x 16 x 256", "200 x 384 x 272"]),
    ],
)
def test_the_bare_products_have_the_multiplications_of_the_spec(card, sample, sizes):
    assert [str(each) for _, each in subject_of(card, sample, {}).products] == sizes


def test_bench_refuses_an_empty_problem(on_paper, command):
    status, text = command("bench", "gemm", "--dim", "M=0")
    assert status == 2 and "nothing to time" in text


@pytest.fixture
def modelled(on_paper, monkeypatch, tmp_path):
    """Nothing runs. A tile of 128 x 96, a raster of 16 and the dynamic scheduler each save a tenth."""

    def seconds(side):
        keys = side.compiled.plan.schedule if isinstance(side, bwgen.Kernel) else None
        return (
            0.9 ** sum([keys.tile[:2] == (128, 96), keys.raster == 16, keys.scheduler == "dynamic"])
            if keys
            else 1
        )

    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Subject, "assemble", lambda *_: None)
    monkeypatch.setattr(Subject, "check", lambda *_: None)
    monkeypatch.setattr(
        Subject, "compare", lambda _, sides, effort: Timings({n: [seconds(s)] for n, s in sides.items()})
    )


def stored(card):
    spec = load(samples()["gemm"])
    return tuned.lookup(spec, card.target, card.name, Call(spec.dims, card.sms))


def test_tune_finds_the_best_keys_and_stores_them_and_prints_a_block_that_compiles(modelled, card, command):
    status, text = command("tune", "gemm")
    best = stored(card)
    assert status == 0
    assert (best["tile"][:2], best["raster"], best["scheduler"]) == ((128, 96), 16, "dynamic")
    block = re.search(r"schedule sm_90a \{.*?\}", text, re.DOTALL)[0]
    pasted = samples()["gemm"].read_text().rstrip().removesuffix("}") + block + "}"
    assert bwgen.compile(pasted, "sm_90a").plan.schedule.keys() == best


def test_tune_keeps_the_keys_that_were_set_and_then_stores_nothing(modelled, card, command):
    status, text = command("tune", "gemm", "--set", "tile=64x64x64", "--set", "raster=2")
    assert status == 0 and stored(card) is None
    assert all(
        re.search(key, text) for key in ("tile += 64 x 64 x 64", "raster += 2", "= dynamic", "swap += 0")
    )


@pytest.mark.parametrize("name", ["", "second"])
def test_tune_varies_one_pass_and_stores_its_schedule(modelled, card, command, monkeypatch, tmp_path, name):
    def compare(subject, sides, effort):
        rasters = {
            n: s.compiled.schedule[key] if isinstance(s, bwgen.Kernel) else 0 for n, s in sides.items()
        }
        return Timings({n: [1 - 0.1 * (raster == 16)] for n, raster in rasters.items()})

    (tmp_path / "two.bwk").write_text(TWO)
    key = f"{name or 'first'}.raster"
    monkeypatch.setattr(Subject, "compare", compare)
    monkeypatch.setattr(tuning, "_STEPS", tuning._STEPS[-1:])

    status, text = command("tune", tmp_path / "two.bwk", "--pass", name)

    assert (
        status == 0
        and f"schedule {name or 'first'} sm_90a {{" in text
        and "64 x 64 x 128 and 64 x 32 x 64" in text
    )
    spec = load(TWO)
    later = Compiler(spec, card.target).compile(Call(spec.dims, card.sms), partial(tuned.usable, card.name))
    assert [other for other, value in later.schedule.items() if "raster" in other and value == 16] == [key]


def test_a_spec_with_no_product_is_timed_beside_a_copy_and_has_nothing_to_tune(on_paper, command):
    status, text = command("bench", "layer_norm", "--dim", "M=4,N=64")
    assert status == 0 and "x a copy" in text and "TFLOP" not in text
    status, text = command("tune", "layer_norm", "--dim", "M=4,N=64")
    assert status == 2 and "has no matrix product" in text


def test_a_schedule_with_a_wrong_result_cannot_win_and_is_reported(modelled, card, command, monkeypatch):
    def check(subject, kernel):
        if kernel.compiled.plan.schedule.raster == 16:
            raise WrongResult("d[0, 0] is off")

    monkeypatch.setattr(Subject, "check", check)
    monkeypatch.setattr(tuning, "_STEPS", tuning._STEPS[-1:])
    status, text = command("tune", "gemm")
    assert status == 1 and "d[0, 0] is off" in text
    assert stored(card)["raster"] != 16


@pytest.mark.gpu
def test_on_a_gpu_a_tuned_schedule_is_what_later_builds_use(command):
    status, text = command("tune", "gemm", "--seconds", 3)
    assert status == 0, text
    block = re.search(r"schedule .*?\}", text, re.DOTALL)[0]
    status, text = command("bench", "gemm")
    assert status == 0 and block in text
