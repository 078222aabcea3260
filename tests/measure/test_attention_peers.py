"""`bwgen bench` and `bwgen tune` on attention."""

import re
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import bwgen  # noqa: E402
from bwgen import tuned  # noqa: E402
from bwgen.compiler import Compiler  # noqa: E402
from bwgen.lang import load  # noqa: E402
from bwgen.measure import attention, tuning  # noqa: E402
from bwgen.measure.subject import Subject  # noqa: E402
from bwgen.measure.timing import Timings  # noqa: E402
from bwgen.signature import Call  # noqa: E402

SMALL = "B=1,H=2,G=1,S=40,T=40,D=16"


def subject_of(card, sample, **dims):
    return Subject(card, load(bwgen.sample(sample)), dims)


@pytest.mark.parametrize(
    ("sample", "dims", "name", "work"),
    [
        (
            "attention",
            {"T": 200},
            "cuDNN bf16",
            "2 x 4 heads on 2 of keys, of size 128: 200 queries by 200 keys, causal",
        ),
        ("attention", {"S": 1}, "cuDNN bf16", "1 query by 300 keys"),
        ("attention", {"S": 101}, "cuDNN bf16", "by 250 keys (the mean that the spec's mask leaves)"),
        ("block_sparse", {}, "cuDNN f16", "mask leaves), with no formula on the scores"),
        ("paged", {}, "cuDNN bf16", "mask leaves), with no pages"),
        ("fp8_attention", {}, "cuDNN bf16", "1 x 2 heads, of size 128: 384 queries by 384 keys"),
        ("chain", {}, "cuBLAS bf16", "300 x 512 x 128 and 300 x 128 x 512, with no formula between them"),
    ],
)
def test_the_peer_says_what_it_computes(card, plain_peer, sample, dims, name, work):
    peer = subject_of(card, sample, **dims).peer
    assert peer.name == name and peer.work.endswith(work)


def test_a_backward_pass_is_timed_beside_cudnns(card, plain_peer):
    subject = Subject(card, load(bwgen.grad(bwgen.sample("attention"))[1]), {"B": 1, "T": 200, "D": 16})
    assert (
        subject.peer.work.startswith("the backward pass of 1 x 4 heads on 2")
        and "causal" in subject.peer.work
    )
    assert subject.operations == 10 * 4 * 16 * 200 * 201 / 2
    assert [x.shape[1] for x in subject.heads[0].peer(card).side()] == [4, 2, 2]


def test_heads_that_cudnn_lacks_are_timed_beside_their_bare_products(card):
    peer = subject_of(card, "latent").peer  # it has no kernel at all for a CPU
    assert peer.name == "cuBLAS bf16" and "cuDNN has no kernel" in peer.work


def test_operations_are_those_of_the_pairs_that_the_mask_leaves(card, monkeypatch):
    card.sms = 132  # so that the keys are cut into parts
    paged = subject_of(card, "paged")
    assert paged.operations == 4 * 8 * 128 * paged.inputs["length"].sum()
    monkeypatch.setattr(attention, "_MOST_PAIRS", 100_000)
    causal = subject_of(card, "attention", B=1, S=1000, T=1000, D=16)
    assert causal.operations == pytest.approx(4 * 4 * 16 * 1000 * 1001 / 2, rel=0.02)


def test_bench_checks_attention_and_prints_its_ratio_to_cudnn(on_paper, plain_peer, command):
    status, text = command("bench", "attention", "--dim", SMALL, "--set", "stages=3")
    assert (
        status == 0 and " x cuDNN\n" in text and "40 keys, causal" in text and re.search("stages += 3", text)
    )


def test_tune_finds_and_stores_the_keys_of_attention(
    on_paper, plain_peer, card, command, monkeypatch, tmp_path
):
    def seconds(side):
        keys = side.compiled.plan.schedule if isinstance(side, bwgen.Kernel) else None
        return 0.9 ** sum([keys.tile[1] == 96, keys.raster == 8]) if keys else 1

    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Subject, "assemble", lambda *_: None)
    monkeypatch.setattr(Subject, "check", lambda *_: None)
    monkeypatch.setattr(
        Subject, "compare", lambda _, sides, effort: Timings({n: [seconds(s)] for n, s in sides.items()})
    )
    monkeypatch.setattr(tuning, "_ATTENTION_STEPS", tuning._ATTENTION_STEPS[::3])

    status, text = command("tune", "attention", "--dim", SMALL, "--seconds", 1000)

    spec = load(bwgen.sample("attention"))
    call = Call(spec.with_dims({name: int(n) for name, n in re.findall(r"(\w)=(\d+)", SMALL)}), card.sms)
    later = Compiler(spec, card.target).compile(call, partial(tuned.usable, card.name)).plan.schedule
    assert status == 0 and (later.tile[1], later.raster) == (96, 8)
    block = re.search(r"schedule .*?\{.*?\}", text, re.DOTALL)[0]
    pasted = spec.source.text.rstrip().removesuffix("}") + block + "}"
    assert bwgen.compile(pasted, "sm_90a", dims=call.dims).plan.schedule == later


@pytest.mark.gpu
@pytest.mark.parametrize("sample", ["attention", "paged", "latent"])
def test_on_a_gpu_attention_is_benched_and_tuned(command, sample):
    status, text = command("tune", sample, "--seconds", 2)
    assert status == 0 and ("x cuDNN" in text or sample == "latent"), text
