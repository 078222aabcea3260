"""A spec at one size with its inputs on the GPU, on which schedules are checked and timed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from bwgen.errors import ArgumentError, Error
from bwgen.fuse import passes_of, problem_of
from bwgen.jit import Kernel, build
from bwgen.lang import Spec
from bwgen.masks import Mask
from bwgen.measure.assembly import assemble_all
from bwgen.measure.attention import Heads, as_cudnn_has_them
from bwgen.measure.card import Card
from bwgen.measure.peers import Peer, Sizes, bare_products, copy_of, in_turn
from bwgen.measure.sampling import judge_sample
from bwgen.measure.tensors import agree, bytes_of, packed, results_of, uploaded
from bwgen.measure.timing import FULL, Effort, Side, Timings, compare, rotation
from bwgen.reference.examples import example_inputs
from bwgen.runtime.arrays.arguments import inspect
from bwgen.runtime.hosted import host_values
from bwgen.signature import Call

Keys = Mapping[str, Any]


class WrongResult(Error):
    """A kernel's result is not the reference's."""


@dataclass(frozen=True)
class Figures:
    seconds: float
    tflops: float
    gigabytes_per_second: float  # with each argument and result counted once
    peer: str
    peer_seconds: float
    ratio: float  # the peer's time over the kernel's


class Subject:
    def __init__(self, card: Card, spec: Spec, dims: Mapping[str, int]) -> None:
        self.card, self.spec, self.dims = card, spec, spec.with_dims(dims)
        if 0 in self.dims.values():
            raise ArgumentError("a size is 0, so there is nothing to time", code="bad-size")
        call = Call(self.dims, card.sms)
        cut, self.examples = passes_of(spec, call, target=card.target), example_inputs(spec, self.dims)
        problems = (problem_of(each.spec) for each in cut.passes if each.family == "gemm")
        self.products = [(problem, Sizes.of(problem, call)) for problem in problems]
        masks = (Mask(cut, each.attention, self.dims) for each in cut.passes if each.attention)
        self.heads = as_cudnn_has_them([Heads.of(mask.given(self.examples)) for mask in masks])
        self.operations = sum(sizes.operations for _, sizes in self.products)
        self.operations += sum(each.operations for each in self.heads)
        upload = partial(uploaded, packed(spec, self.examples), card.device)
        self.inputs = upload()  # never timed, so that an `inout` stays as it was
        self._sets = rotation(card, upload, bytes_of)
        self._right: dict[str, Any] = {}  # the first results that the judge passed

    def build(self, schedule: Keys) -> Kernel:
        return build(self.spec, self.card.target.name, schedule=schedule, dims=self.dims, sms=self.card.sms)

    def schedule_of(self, kernel: Kernel) -> Keys:
        return kernel.compiled_for(**self.inputs).plan.schedule.keys()

    def assemble(self, kernels: list[Kernel]) -> None:
        assemble_all(partial(kernel.compiled_for, **self.inputs) for kernel in kernels)

    def check(self, kernel: Kernel) -> None:
        """Raises WrongResult. The judge is spared if every element agrees with a result that it passed."""
        results = results_of(kernel, self.inputs)
        if self._right and all(agree(result, self._right[name]) for name, result in results.items()):
            return
        others = self._on_host(self._right) if self._right else None
        compiled = kernel.compiled_for(**self.inputs)
        verdict = judge_sample(compiled, self.dims, self.examples, self._on_host(results), others)
        if not verdict:
            raise WrongResult(f"of those judged, {verdict}", code="wrong-result")
        self._right = self._right or results

    def compare(self, sides: Mapping[str, Side], effort: Effort = FULL) -> Timings:
        return compare(self.card, sides, self._sets, effort)

    def figures(self, kernels: list[Kernel], effort: Effort = FULL) -> list[Figures]:
        """Of kernels that have been checked."""
        peer, side = self.peer.name, self.peer.side
        ours = {str(number): kernel for number, kernel in enumerate(kernels)}
        timings = self.compare({**ours, peer: side}, effort)
        return [
            Figures(
                seconds := timings.seconds(name),
                self.operations / seconds / 1e12,
                self.moved / seconds / 1e9,
                peer,
                timings.seconds(peer),
                timings.ratio(peer, name),
            )
            for name in ours
        ]

    @property
    def moved(self) -> int:
        """The bytes of the arguments and the results, once a kernel has been checked."""
        return bytes_of(self.inputs) + bytes_of(self._right)

    @cached_property
    def peer(self) -> Peer:
        peers = [bare_products(self.card, self.products)] if self.products else []
        peers += [each.peer(self.card) for each in self.heads]
        return in_turn(peers) if peers else copy_of(self.card, self.moved)

    def _on_host(self, results: Mapping[str, Any]) -> dict[str, Any]:
        return host_values(inspect(self.spec, self.dims, {**self.inputs, **results}), but="in")
