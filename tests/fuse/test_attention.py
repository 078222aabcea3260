"""However attention is written, it reaches the attention family, and its loop visits few keys in vain."""

import numpy as np
import pytest

from bwgen.fuse import passes_of
from bwgen.fuse.attention import BLOCK, Attention
from bwgen.fuse.problem import Axis
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.reference.reference import reference
from bwgen.signature import Call
from tests.fuse.attention_forms import CAUSAL, CUTS, FORMS, MASKS, written_out
from tests.fuse.problem_values import evaluator
from tests.reference.layers import stored

LARGE = {"B": 2, "H": 16, "G": 4, "S": 2048, "T": 2048, "D": 64, "C": 512}
# The masks whose keys are no one stretch, or none that the bounds can be solved for.
WITH_GAPS = {
    *("bool tensor", "key padding", "sinks and window", "global tokens", "float window", "not diagonal"),
    *("dilated", "both positions", "documents", "neighbourhood"),
}


def cut(statements, sizes, sms=132):
    spec = load(written_out(statements))
    dims = {dim: sizes[dim] for dim in spec.dims}
    return spec, dims, passes_of(spec, Call(dims, sms)).passes


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_cut_into_the_fewest_passes(name):
    _, dims, passes = cut(FORMS[name], LARGE)
    assert "".join(each.family[0] for each in passes) == CUTS.get(name, "a")
    for problem in (each.attention for each in passes if each.attention and name in CAUSAL):
        value, _ = evaluator(problem, dims, {})
        assert value(problem.end).ravel().tolist() == list(range(1, LARGE["S"] + 1))
        assert not (problem.first or problem.conditions)


class Masked:
    """One head under a mask. Each array is by query and key."""

    def __init__(self, name, **given):
        condition, reads = MASKS[name]
        spec, dims, passes = cut(FORMS[name], {"B": 1, "H": 1, "S": 384, "T": 640, "D": 8}, sms=1)
        memory = example_inputs(spec, dims) | given
        truth = load(
            written_out(f"{reads} in z: f32[B, H, S, T]; out y: i32[B, H, S, T]; y[b, h, i, j] = {condition}")
        )
        self.seen = reference(truth, dims, memory | {"z": np.zeros((1, 1, 384, 640))})["y"][0, 0] != 0
        for each in passes[:-1]:
            memory |= stored(each.spec, dims, memory)
        self.problem: Attention = passes[-1].attention
        self._value, _ = evaluator(self.problem, dims, memory)

    def values(self, expr, otherwise=None):
        assert [*self.problem.sizes][:3] == [Axis.M, Axis.N, Axis.K]
        values = self._value(expr) if expr else np.array(otherwise)
        shape = (384, 1, 640, *[1] * len(self.problem.batch_axes))
        return np.broadcast_to(values, shape).reshape(self.seen.shape)

    @property
    def visited(self):
        keys = np.arange(640)
        return (self.values(self.problem.first, 0) <= keys) & (keys < self.values(self.problem.end, 640))


@pytest.mark.parametrize("name", MASKS)
def test_the_bounds_and_the_other_conditions_are_the_mask(name):
    mask = Masked(name)
    rest = np.all([mask.values(each) for each in mask.problem.conditions], axis=0)
    assert np.array_equal(mask.visited & rest, mask.seen)
    assert bool(mask.problem.conditions) == (name in WITH_GAPS)
    assert np.all(mask.values(mask.problem.anywhere, True) >= rest)
    assert np.all(mask.values(mask.problem.everywhere, False) <= rest)


def _documents(length):
    return np.searchsorted([100, 256, 500], np.arange(length), "right").astype(np.int32)[None]


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("bool tensor", {"a": abs(np.arange(384)[:, None] - np.arange(640)) < 150}),
        ("key padding", {"a": np.arange(640)[None] > 130}),
        ("documents", {"a": _documents(384), "c": _documents(640)}),
        ("both positions", {"a": _documents(384), "c": _documents(640)}),
        ("sinks and window", {}),
        ("global tokens", {}),
        ("not diagonal", {}),
    ],
)
def test_a_block_that_a_mask_hides_is_skipped_and_one_that_it_shows_is_not_masked(name, given):
    mask = Masked(name, **given)

    def blocks(values):
        return values.reshape(3, BLOCK, 5, BLOCK).swapaxes(1, 2).reshape(3, 5, -1)

    kept = mask.visited & mask.values(mask.problem.anywhere)
    bare = mask.visited & mask.values(mask.problem.everywhere)
    assert np.array_equal(blocks(kept).any(-1), blocks(mask.seen).any(-1))
    assert np.array_equal(blocks(bare).all(-1), blocks(mask.seen).all(-1))
