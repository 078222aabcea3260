"""Attention's variants, and a derived backward pass that runs on what the reference's forward pass gives."""

import numpy as np

import bwgen
from bwgen.fuse.backward.problem import Backward
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.reference import reference
from tests.support.exact import dense, guarded_run, spec_of
from tests.support.given import Given

PRODUCT = "sum(d, q[h, i, d] * k[h / (H / G), j, d]) / sqrt(D)"
CAUSAL = "j <= i + T - S"
_TOLERANCE = 2**-6  # of the largest element: bf16 rounds the weights, and then their sum


def attention(*lines, mask=None, score=PRODUCT, weight="softmax(j, s[h, i, j])", lse=False, type="bf16"):
    return spec_of(
        f"in q: {type}[H, S, D]; in k: {type}[G, T, D]; in v: {type}[G, T, E]; out o: {type}[H, S, E]",
        *lines,
        f"let s[h, i, j] = {f'where({mask}, {score}, -inf)' if mask else score}",
        f"o[h, i, e] = sum(j, {weight} * v[h / (H / G), j, e])",
        *["out lse: f32[H, S]; lse[h, i] = logsumexp(j, s[h, i, j])"] * lse,
        dims="H = 1, G = 1, S = 70, T = 140, D = 16, E = 16",
    )


PACKED = spec_of(
    "in q: bf16[S, H, D]; in k: bf16[T, G, D]; in v: bf16[T, G, D]",
    "in q_ends: i32[B]; in k_ends: i32[B]; out o: bf16[S, H, D]",
    "let own[i] = group(i, q_ends)",
    "let score[h, i, j] = sum(d, q[i, h, d] * k[j, h / (H / G), d]) / sqrt(D)",
    "let s[h, i, j] = where(own[i] < B and group(j, k_ends) == own[i], score[h, i, j], -inf)",
    "o[i, h, e] = sum(j, softmax(j, s[h, i, j]) * v[j, h / (H / G), e])",
    dims="B = 1, H = 1, G = 1, S = 8, T = 8, D = 16",
)
_WITH_SINK = "exp(s[h, i, j] - log(exp(sink[h]) + sum(t, exp(s[h, i, t]))))"
_DROPPED = "where(uniform(seed, h, i, j) < 0.25, 0, softmax(j, s[h, i, j]) / 0.75)"
VARIANTS = {
    "full": attention(),
    "causal": attention(mask=CAUSAL, type="f16"),
    "window": attention(mask=f"{CAUSAL} and i + T - S - j < 40"),
    "prefix": attention(mask=f"{CAUSAL} or j < 90"),
    "documents": attention("in own: u8[S]; in other: u8[T]", mask="own[i] % 2 == other[j] % 2"),
    "blocks": attention("in keep: u8[H, S / 128, T / 128]", mask="keep[h, i / 128, j / 128]"),
    "starts": attention("in start: u8[S]", mask=f"start[i] * T / 256 <= j and {CAUSAL}"),
    "chunks": attention(mask="j / 48 == i / 48"),
    "cap": attention(mask=CAUSAL, score=f"2 * tanh({PRODUCT} / 2)"),
    "logsumexp": attention(mask=CAUSAL, lse=True),
    "dropout": attention("in seed: i32", mask=CAUSAL, weight=_DROPPED),
    "sinks": attention("in sink: f32[H]", mask=CAUSAL, weight=_WITH_SINK),
    "slopes": attention("in slope: f32[H]", score=f"{PRODUCT} - slope[h] * abs(i - j) / T"),
    "temperature": attention("in scale: f32[]", mask=CAUSAL, score=f"scale[] * {PRODUCT}"),
    "bias": attention("in bias: bf16[H, S, T]", score=f"{PRODUCT} + bias[h, i, j]"),
    "shared bias": attention("in bias: f32[S, T]", mask=CAUSAL, score=f"{PRODUCT} + bias[i, j]"),
    "key bias": attention("in bias: f32[T]", mask=CAUSAL, score=f"{PRODUCT} + bias[j]"),
    "relative bias": attention("in table: f32[H, 2 * T]", score=f"{PRODUCT} + table[h, i - j + T]"),
    "buckets": attention("in table: f32[H, 8]", score=f"{PRODUCT} + table[h, minimum(abs(i - j) / 16, 7)]"),
    "sigmoid": attention(weight=f"where({CAUSAL}, sigmoid(s[h, i, j]), 0)"),
}


class Training(Given):
    """`given` has the forward pass's inputs and the outputs' gradients, which a test may change."""

    def __init__(self, machine, spec, schedule=None, wrt=None, sms=8, **dims):
        forward, backward = bwgen.grad(spec, wrt)
        self.forward = load(forward)
        self.dims = self.forward.with_dims(dims)
        self.kernel = bwgen.build(backward, machine.arch, machine.device, schedule, dims, sms=sms)
        self._drawn = example_inputs(self.kernel.spec, self.kernel.dims)
        seeds = {name: x for name, x in self._drawn.items() if name.startswith("grad_")}
        self.given = example_inputs(self.forward, self.dims) | seeds

    def arguments(self):
        with np.errstate(all="ignore"):
            saved = reference(self.forward, self.dims, self.given)
        return {
            name: self.given[name] if name in self.given else saved[name].astype(like.dtype)
            for name, like in self._drawn.items()
        }

    def gradients(self, place=dense, arguments=None):
        self.compiled, outputs = guarded_run(self.kernel, arguments or self.arguments(), place)
        return {name.removeprefix("grad_"): array.astype(float) for name, array in outputs.items()}

    def judged(self, place=dense, arguments=None):
        """The judge allows each rounding its worst, so a tolerance for the usual stands beside it."""
        spec, dims, arguments = self.kernel.spec, self.kernel.dims, arguments or self.arguments()
        gradients = self.gradients(place, arguments)
        verdict = judge(spec, dims, arguments, {f"grad_{name}": x for name, x in gradients.items()})
        assert verdict.passed, verdict.text
        for name, exact in reference(spec, dims, arguments).items():
            error = np.abs(gradients[name.removeprefix("grad_")] - exact).max(initial=0)
            assert error <= _TOLERANCE * np.abs(exact).max(initial=1e-3), name
        return gradients


def sweeps_of(compiled):
    """The problems of its passes of the backward kernel."""
    problems = (each.plan.problem for each in compiled.passes if each.family == "attention")
    return [each for each in problems if isinstance(each, Backward)]
