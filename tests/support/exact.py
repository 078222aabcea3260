"""Runs a kernel on small integers, between guard zones, and demands the reference's very values."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np

import bwgen
from bwgen import formats
from bwgen.measure.guards import Guarded, launch_with_guards
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.numbers import rounded
from bwgen.reference.reference import elements, reference
from bwgen.runtime.arrays.arguments import stored_form
from bwgen.tile.rings import Ring


def dense(name, array):
    return Guarded(array)


def assert_exact(
    spec, arch, schedule=None, dims=None, *, device="sim", place=dense, inputs=None, seed=0, sms=8
):
    """`place` lays each array out in memory, and `inputs` replaces some. Returns what was compiled."""
    kernel = bwgen.build(spec, arch, device, schedule, dims, seed=seed, sms=sms)
    given = example_inputs(kernel.spec, kernel.dims, seed, integers=True) | (inputs or {})
    expected = reference(kernel.spec, kernel.dims, given)
    compiled, outputs = guarded_run(kernel, given, place)
    for tensor in kernel.spec.tensors:
        if tensor.role != "in":
            result = elements(tensor, kernel.dims, outputs[tensor.name]).astype(np.float64)
            wanted = rounded(expected[tensor.name], tensor.format)
            np.testing.assert_array_equal(result, wanted, err_msg=f"{tensor.name} under\n{heading(compiled)}")
    return compiled


def assert_judged(
    spec, arch, schedule=None, dims=None, *, device="sim", place=dense, inputs=None, seed=0, sms=8
):
    """As `assert_exact`, for a spec that rounds on the way: the example inputs, and the judge."""
    kernel = bwgen.build(spec, arch, device, schedule, dims, seed=seed, sms=sms)
    given = example_inputs(kernel.spec, kernel.dims, seed) | (inputs or {})
    compiled, outputs = guarded_run(kernel, given, place)
    verdict = judge(kernel.spec, kernel.dims, given, outputs, sum_bits=compiled.sum_bits)
    assert verdict.passed, f"{verdict} under\n{heading(compiled)}"
    return compiled


def guarded_run(kernel, given, place=dense):
    """What was compiled, and its outputs as stored. Each `out` starts as all ones, which is NaN."""
    placed = {}
    for tensor in kernel.spec.tensors:
        lay_out = dense if tensor.blocked or tensor.format.bits < 8 else place
        if tensor.role == "out":
            shape, dtype = stored_form(tensor, kernel.dims)
            ones = np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)
            placed[tensor.name] = lay_out(tensor.name, ones)
        elif tensor.role == "inout" and tensor.format.bits < 8:
            placed[tensor.name] = lay_out(tensor.name, formats.pack(given[tensor.name]))
        elif tensor.role == "inout" or not (
            tensor.by_value or tensor.sparse or tensor.blocked or tensor.format.bits < 8
        ):
            placed[tensor.name] = lay_out(tensor.name, given[tensor.name])
    arguments = given | {name: guarded.view for name, guarded in placed.items()}
    compiled = kernel.compiled_for(**arguments)
    launch_with_guards(kernel, arguments)

    written = [tensor.name for tensor in kernel.spec.tensors if tensor.role != "in"]
    for name, guarded in placed.items():
        stray = guarded.stray(written=name in written)
        assert not stray.size, f"bytes {stray} of {name} changed under\n{heading(compiled)}"
    if not kernel.place.gpu and kernel.last_report:
        assert not kernel.last_report.notes, kernel.last_report.notes
    return compiled, {name: placed[name].view for name in written}


def heading(compiled):
    return compiled.ptx.partition(".version")[0]


@dataclass(frozen=True)
class Machine:
    arch: str
    device: str

    @property
    def has_pairs(self):
        return self.arch != "sm_90a"

    def two_ctas(self, n=64, k=64):
        """A schedule that spreads 256 rows over a pair, or on Hopper over a cluster."""
        if self.has_pairs:
            return {"tile": (256, n, k), "cta_group": 2, "cluster": (2, 1)}
        return {"tile": (128, n, k), "cluster": (2, 1)}

    def build(self, spec, schedule=None, dims=None, seed=0):
        return bwgen.build(spec, self.arch, self.device, schedule, dims, seed=seed, sms=8)

    def exact(self, spec, schedule=None, dims=None, **options):
        return assert_exact(spec, self.arch, schedule, dims, device=self.device, **options)

    def judged(self, spec, schedule=None, dims=None, **options):
        return assert_judged(spec, self.arch, schedule, dims, device=self.device, **options)


def rings_of(compiled):
    return {part.name: part for part in compiled.built.program.parts if isinstance(part, Ring)}


def sample(name):
    return (files("bwgen.samples") / f"{name}.bwk").read_text(encoding="utf-8")


def spec_of(*lines, dims="M = 130, N = 72, K = 136"):
    return "\n".join(["kernel test {", f"dim {dims}", *lines, "}"])


def gemm(a="bf16", b=None, d="f32", *options):
    tensors = f"in a: {a}[M, K]; in b: {b or a}[N, K]; out d: {d}[M, N]"
    return spec_of(*options, tensors, "d[m, n] = sum(k, a[m, k] * b[n, k])")
