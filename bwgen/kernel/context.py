"""What every step shares: the plan, the builder, the kernel's parameters, and who this thread is."""

from __future__ import annotations

import re
from itertools import chain, count

from bwgen.fuse.problem import Axis
from bwgen.ir import launch, ops
from bwgen.ir.builder import Builder
from bwgen.ir.launch import Parameter, Term
from bwgen.ir.values import Int, Reg, Type
from bwgen.kernel.peers import Peers
from bwgen.plan.plan import Plan
from bwgen.plan.roles import Step
from bwgen.signature import Size, Tensor

_Argument = launch.Integer | launch.Pointer | launch.Scalar | launch.TensorMap


def identifier(name: str) -> str:
    """A user's name, in the letters that both PTX and C allow. It needs a prefix to be no keyword."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:64]


class Kernel:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.problem, self.geometry = plan, plan.problem, plan.geometry
        self.b = b = Builder()
        self.parameters: dict[_Argument, tuple[Parameter, Reg]] = {}
        self.counter_bytes: Term = 0
        self.scratch_bytes: Term = 0
        self.shared = b.register(Type.I32, "shared")
        self.thread = b.special("tid.x")
        self.lane = b.named("lane", self.thread & 31)
        # The shuffle tells ptxas that the lanes agree, so that it keeps what follows in uniform registers.
        self.warp = b.named("warp", b.shuffle("idx", self.thread >> 5, 0))
        self.peers = Peers(b, plan.cluster, plan.fallback)

    def _parameter(self, name: str, value: _Argument, type: Type) -> Reg:
        if value not in self.parameters:
            stem, taken = identifier(name), {parameter.name for parameter, _ in self.parameters.values()}
            name = next(n for n in chain([stem], (f"{stem}_{i}" for i in count(2))) if n not in taken)
            self.parameters[value] = Parameter(name, value), self.b.register(type, name)
        return self.parameters[value][1]

    def integer(self, name: str, value: Term) -> Int:
        return value if isinstance(value, int) else self.argument(name, value)

    def argument(self, name: str, value: Term) -> Reg:
        """Passed even if it is a constant, so that plans which differ only there share a cubin."""
        return self._parameter(name, launch.Integer(value, 32), Type.I32)

    def extent(self, size: Size) -> Int:
        suffix = "" if size.times == size.over == 1 else f"_{size.times}_over_{size.over}"
        return self.integer(f"dim_{size.dim}{suffix}", launch.extent(size))

    def size(self, axis: Axis) -> Int:
        return self.extent(self.problem.sizes[axis])

    def pointer(self, tensor: Tensor) -> Reg:
        return self._parameter(f"ptr_{tensor.name}", launch.Pointer(launch.Address(tensor.name)), Type.I64)

    def stride(self, tensor: Tensor, axis: int) -> Reg:
        value = launch.Integer(launch.Stride(tensor.name, axis), 64)
        return self._parameter(f"stride_{tensor.name}_{axis}", value, Type.I64)

    def scalar(self, tensor: Tensor) -> Reg:
        floating = tensor.format.is_float
        value = launch.Scalar(tensor.name, "f32" if floating else "s32")
        return self._parameter(f"arg_{tensor.name}", value, Type.F32 if floating else Type.I32)

    def tensor_map(self, value: launch.TensorMap) -> Reg:
        return self._parameter(f"map_{value.base.tensor}", value, Type.I64)

    def counters(self, words: Term) -> Reg:
        """Reserves words in global memory that are zero at launch, and must be left so."""
        start, self.counter_bytes = self.counter_bytes, self.counter_bytes + words * 4
        return self._workspace(launch.Workspace("counters"), start)

    def scratch(self, size: Term) -> Reg:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + size
        return self._workspace(launch.Workspace("scratch"), start)

    def _workspace(self, workspace: launch.Workspace, start: Term) -> Reg:
        base = self._parameter(workspace.part, launch.Pointer(workspace), Type.I64)
        if isinstance(start, int):
            return base + start
        return base + self._parameter(f"{workspace.part}_offset", launch.Integer(start, 64), Type.I64)

    def follow_earlier_kernel(self) -> None:
        """No global access may come before this. Once the earlier kernel is done, it passes at once."""
        self.b.once("followed", lambda: self.b.emit(ops.GridDependency("wait")))

    def region(self, name: str) -> Reg:
        return self.shared + self.plan.shared_at[name]

    def tmem(self, region: str) -> Reg:
        """The address of lane 0."""
        (base,) = self.b.once("tmem", lambda: self.b.load("shared", self.region("tmem_address")))
        uniform = self.b.once("uniform tmem", lambda: self.b.shuffle("idx", base, 0))
        return self.b.named("tmem", uniform) + self.plan.tmem_at[region]

    def own_lanes(self, region: str) -> Reg:
        """The address of the 32 lanes of tensor memory that this warp can reach."""
        return self.tmem(region) + ((self.warp & 3) << 21)

    def member(self, step: Step) -> Reg:
        """This thread's number within a role."""
        return self.b.named(
            "member", self.b.binary("sub", self.thread, 32 * self.plan.roles[step].first_warp)
        )
