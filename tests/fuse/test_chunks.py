"""A value that is too large to store goes in chunks."""

import pytest

import bwgen
from bwgen.fuse import chunks
from bwgen.runtime.formulas import Evaluator
from tests.kernels.conftest import machine  # noqa: F401
from tests.runtime.chains import SUMMED_TWICE
from tests.support.exact import sample, spec_of

LOSS = bwgen.grad(sample("cross_entropy"))[1]
WIDE_HEAD = spec_of(
    "in q: bf16[S, D]; in k: bf16[T, D]; in v: f32[T, D]; out o: bf16[S, D]",
    "let s[i, j] = where(j <= i % T + 1, sum(d, q[i, d] * k[j, d]) / sqrt(D), -inf)",
    "o[i, e] = sum(j, softmax(j, s[i, j]) * v[j, e])",
    dims="S = 490, T = 40, D = 8",
)


def held(text, **dims):
    """The bytes of the workspace, and how many chunks there are."""
    compiled = bwgen.compile(text, dims=dims)
    laps = compiled.temporaries.chunks
    return Evaluator(dims, {}, 0)(compiled.temporaries.size), laps and compiled.request.call.size(laps.count)


def test_the_gradient_of_a_loss_holds_a_chunk_of_the_logits():
    assert held(LOSS, M=8192, V=128256, K=2048) == ((252 + 64 + 32) << 20, 8)
    assert held(LOSS, M=65536, V=128256, K=512)[0] < 512 << 20


def test_a_value_that_is_no_larger_than_an_argument_is_stored_whole():
    assert held(LOSS, M=2048, V=128256, K=2048)[1] is None


def test_runs_of_rows_are_not_taken_apart():
    backward = bwgen.grad(sample("moe_mlp"))[1]
    assert held(backward, T=65536, M=524288, K=256, I=768, E=8)[1] is None


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "text", [SUMMED_TWICE, WIDE_HEAD], ids=["sums over the chunks", "chunks of the output"]
)
def test_chunks_pass_the_judge_with_a_short_last_one(machine, monkeypatch, text):  # noqa: F811
    monkeypatch.setattr(chunks, "LARGEST", 1024)
    assert machine.judged(text).temporaries.chunks


@pytest.mark.exhaustive
def test_additions_after_the_chunks_start_from_zero(machine, monkeypatch):  # noqa: F811
    monkeypatch.setattr(chunks, "LARGEST", 1024)
    text = SUMMED_TWICE.replace("dx[m, k] = 2", "dx[m % 7, k] += 2")
    assert machine.judged(text).temporaries.chunks


@pytest.mark.exhaustive
def test_the_gradients_of_a_head_too_wide_for_attentions_kernel_go_in_chunks(machine, monkeypatch):  # noqa: F811
    monkeypatch.setattr(chunks, "LARGEST", 1024)
    monkeypatch.setattr(chunks, "_is_better", lambda *_: True)  # at these sizes the totals outweigh a chunk
    dims = {"B": 1, "H": 1, "G": 1, "S": 600, "T": 280, "D": 264}
    assert machine.judged(bwgen.grad(sample("attention"))[1], dims=dims).temporaries.chunks
