"""The derived specs, compiled and run, give what torch's autograd gives in float64."""

import random

import numpy as np
import pytest

pytest.importorskip("torch")

import bwgen
from bwgen.fuse.temporaries import tensors_read
from bwgen.lang.terms import outermost_reductions
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.numbers import rounded
from bwgen.runtime.formulas import Evaluator
from tests.kernels.test_samples import BLACKWELL_ONLY
from tests.support.autograd import assert_agrees_with_autograd, by_autograd, plain_inputs, seeds_for
from tests.support.exact import guarded_run
from tests.support.gradients import DIFFERENTIABLE_SAMPLES, seeds, shrunk, without_inouts
from tests.support.random_layers import random_layer
from tests.support.random_specs import random_spec
from tests.support.specs import sample

QUICK = {"linear_gelu"}
rarely = pytest.mark.exhaustive
ERROR = 2**-6  # of a gradient's norm: what is saved, an operand and the result are each rounded to bf16
E4M3_ERROR = 2**-3  # where the forward pass rounds the weights of a softmax to e4m3
KINKS = ("abs", "relu", "maximum", "minimum")


def judged(machine, text, dims, values):
    """The outputs of one derived spec, each of whose elements has passed the judge."""
    kernel = machine.build(text, dims={dim: dims[dim] for dim in bwgen.lang.load(text).dims})
    given = {tensor.name: values[tensor.name] for tensor in kernel.spec.tensors if tensor.role == "in"}
    compiled, outputs = guarded_run(kernel, given)
    verdict = judge(kernel.spec, kernel.dims, given, outputs, sum_bits=compiled.sum_bits)
    assert verdict.passed, f"{verdict.text}\n{text}"
    return outputs


def by_kernels(machine, spec, dims, inputs, wrt=None):
    """The gradients, and those of the outputs from which they follow."""
    forward, backward = bwgen.grad(spec, wrt)
    types = {tensor.name: tensor for tensor in bwgen.lang.load(backward).tensors}
    given = {y: rounded(x, types[f"grad_{y}"].format) for y, x in seeds_for(spec, dims).items()}
    values = inputs | judged(machine, forward, dims, inputs)
    values |= {f"grad_{y}": x.astype(types[f"grad_{y}"].dtype_name) for y, x in given.items()}
    results = judged(machine, backward, dims, values)
    return {name.removeprefix("grad_"): x.astype(float) for name, x in results.items()}, given


def has_jumps(spec):
    """Whether rounding a sum can change a gradient by any share: at a kink, or through a stored scale."""
    equations = spec.mathematics.equations
    quantizes = any(x.role == "out" and x.format.bits <= 8 for x in spec.tensors)
    kinks = (x for each in equations for x in each.walk() if getattr(x, "function", "") in KINKS)
    return any(map(outermost_reductions, kinks)) or (
        quantizes and any(x.role == "out" for x in tensors_read(equations))
    )


def assert_kernels_agree_with_autograd(machine, spec, seed=0, error=ERROR):
    """With jumps, in two steps: the kernels pass the judge, and their specs agree when nothing is rounded."""
    dims = shrunk(spec)
    ours, given = by_kernels(machine, spec, dims, example_inputs(spec, dims, seed))
    if has_jumps(spec):
        assert_agrees_with_autograd(spec, dims=dims, seed=seed)
        return
    for name, theirs in by_autograd(spec, dims, plain_inputs(spec, dims, seed), given, [*ours]).items():
        finite = np.isfinite(theirs)  # autograd's `where` lets NaN through
        distance, size = (np.linalg.norm(x[finite]) for x in (ours[name] - theirs, theirs))
        assert distance <= error * size + 1e-5, f"{name}: {distance} of {size}"


@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in DIFFERENTIABLE_SAMPLES],
)
def test_a_sample(machine, name):
    if name in BLACKWELL_ONLY and not machine.has_pairs:
        pytest.skip("Hopper lacks the instruction")
    assert_kernels_agree_with_autograd(
        machine, sample(name), error=E4M3_ERROR if name == "fp8_attention" else ERROR
    )


@pytest.mark.parametrize("seed", seeds(0, 100))
def test_a_random_layer(machine, seed):
    spec = without_inouts(
        lambda rng: random_layer(rng.randrange(2**30), machine.arch).text, random.Random(seed)
    )
    assert_kernels_agree_with_autograd(machine, spec, seed)


@pytest.mark.parametrize("seed", seeds(0, 50))
def test_a_random_product(machine, seed):
    spec = without_inouts(lambda rng: random_spec(rng, machine.arch, False), random.Random(seed))
    assert_kernels_agree_with_autograd(machine, spec, seed)


def experts(ends, **given):
    """A layer of experts, its sizes and its inputs."""
    spec = sample("moe_mlp")
    dims = {"T": 12, "M": len(given.get("token", range(max(ends)))), "K": 32, "I": 16, "E": len(ends)}
    inputs = example_inputs(spec, dims) | {"ends": np.array(ends, np.int32)}
    return spec, dims, inputs | {name: np.array(x, inputs[name].dtype) for name, x in given.items()}


@rarely
@pytest.mark.parametrize("ends", [[5, 5, 135, 135], [0] * 4], ids=str)
def test_an_expert_with_no_rows_gets_gradients_of_exactly_zero(machine, ends):
    gradients, _ = by_kernels(machine, *experts(ends), "up,down")
    for each in gradients.values():
        assert [bool(expert.any()) for expert in each] == [*(np.diff([0, *ends]) > 0)]


@rarely
def test_a_slot_of_no_expert_adds_nothing_to_any_gradient(machine):
    """Sorted by expert, the slots whose id is -1 or E lie past the last end. One has a token of -1."""
    token, weight = [*range(11), *range(8), -1, 9, 10, 11, 11], [0.5] * 19 + [np.nan] + [0] * 4
    spec, dims, inputs = experts([9, 9, 20], token=token, weight=weight)
    clean = inputs | {"token": inputs["token"][:19], "weight": inputs["weight"][:19]}
    clean = {name: x.astype(float if x.dtype != np.int32 else np.int64) for name, x in clean.items()}
    inputs["x"][11] = np.nan

    ours, given = by_kernels(machine, spec, dims, inputs)

    assert not ours["weight"][19:].any() and not ours["x"][11].any()
    theirs = by_autograd(spec, dims | {"M": 19}, clean, given, [*ours])
    for name, found in (ours | {"weight": ours["weight"][:19]}).items():
        assert np.linalg.norm(found - theirs[name]) <= ERROR * np.linalg.norm(theirs[name])


def test_a_layer_of_experts_multiplies_each_product_once_and_copies_no_argument():
    dims = {"T": 8192, "M": 65536, "K": 2048, "I": 768, "E": 128}
    compiled = bwgen.compile(bwgen.grad(sample("moe_mlp"))[1], "sm_90a", dims=dims)
    assert [each.family for each in compiled.passes].count("gemm") == 4
    assert Evaluator(dims, {}, 0)(compiled.temporaries.size) < 65536 * 768 * 10 + 8192 * 2048 * 5
