"""A kernel while its roles run in Python: the builder, the role at hand, and who this thread is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from bwgen.ir import launch, ops
from bwgen.ir.builder import Builder
from bwgen.ir.launch import Term
from bwgen.ir.values import Int, Reg, Scope, Type
from bwgen.isa.targets import Target
from bwgen.tile.cluster import Cta
from bwgen.tile.flight import InFlight
from bwgen.tile.origin import Origin, caller, misuse
from bwgen.tile.program import Program, declaring
from bwgen.tile.regions import Region, Space
from bwgen.tile.roles import WARPGROUP, Role

T = TypeVar("T")
_WINDOW = 0x3FFFF  # a shared address without the rank of its CTA
_current: ContextVar[Trace] = ContextVar("trace")


class Trace:
    role: Role
    role_scope: Scope

    def __init__(self, program: Program) -> None:
        self.program, self.b = program, (b := Builder(program.target))
        self.cta_group: ops.CtaGroup = 2 if program.cluster.cta_group == 2 else 1
        self.flight = InFlight(b)
        self.workspace_bytes: dict[str, Term] = {"counters": 0, "scratch": 0}
        self.state: dict[Hashable, Any] = {}  # of the parts, in the role at hand
        self.tile_scope: Scope | None = None  # the body of the scheduler's loop
        self.leases: list[Any] = []  # all that have been taken, in order
        self.broken_loop: Origin | None = None
        self.most_held = 0
        self.sum_bits = 24
        self._held: list[tuple[Scope, int]] = []
        self.shared = b.register(Type.I32, "shared")
        self.thread = b.special("tid.x")
        self.lane = b.named("lane", self.thread & 31)
        # The shuffle tells ptxas that the lanes agree, so that it keeps what follows in uniform registers.
        self.warp = b.named("warp", b.shuffle("idx", self.thread >> 5, 0))
        self.cta = Cta(b, program.cluster, program.fallback)
        self._regions = {
            region: b.anchor(region.name, self.shared, region.start) for region in program.shared
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def start_role(self, role: Role) -> None:
        self.role, self.role_scope, self.state, self.most_held = role, self.b.scope, {}, 0

    def hoisted(self) -> AbstractContextManager[None]:
        """Emits at the role's own level, so that no loop holds the arithmetic."""
        return self.b.outside(self.role_scope)

    def for_role(self, key: Hashable, make: Callable[[], T]) -> T:
        """Made once in each role, ahead of the loop or branch that first needs it."""
        if key not in self.state:
            with self.hoisted():
                self.state[key] = make()
        made: T = self.state[key]
        return made

    def hold(self, registers: int, lasting: bool) -> None:
        """Counts a tile towards the role's registers: a variable for all its scope, and any other alone."""
        if lasting:
            self._held = [*(held for held in self._held if held[0].open), (self.b.scope, registers)]
            registers = sum(count for _, count in self._held)
        self.most_held = max(self.most_held, registers)

    @contextmanager
    def unbroken(self) -> Iterator[None]:
        """Round the `yield` of a loop on the GPU, which Python's `break` would leave half written."""
        origin = caller()
        try:
            yield
        except GeneratorExit:
            self.broken_loop = self.broken_loop or origin
            raise

    # Who this thread is

    @property
    def member(self) -> Reg:
        """Its number among the threads that work on one tile."""
        return self.for_role("member", lambda: self._within("member", self.thread, 32))

    @property
    def warp_in_tile(self) -> Reg:
        return self.for_role("warp in tile", lambda: self._within("warp_in_tile", self.warp, 1))

    @property
    def warp_in_role(self) -> Reg:
        def make() -> Reg:
            number = self.b.binary("sub", self.warp, self.role.first_warp)
            return self.b.named(
                "warp_in_role", self.b.held(number % self.role.warps) if self.role.twin else number
            )

        return self.for_role("warp", make)

    @property
    def twin_index(self) -> Int:
        role = self.role
        if not role.twin:
            return 0
        return self.for_role(
            "twin", lambda: self.b.named("twin", self.b.held((self.warp - role.first_warp) // role.warps))
        )

    def _within(self, name: str, number: Reg, per_warp: int) -> Reg:
        if self.role.twin:  # each is one warpgroup
            return self.b.named(name, number & (per_warp * WARPGROUP - 1))
        number = self.b.binary("sub", number, per_warp * self.role.first_warp)
        wraps = self.role.ping_pong
        return self.b.named(name, self.b.held(number % (per_warp * self.role.width)) if wraps else number)

    # Memory

    def address(self, region: Region) -> Reg:
        """In tensor memory it is that of lane 0."""
        if self.role_scope.open and self.role.twin and (other := self.role.twin.regions().get(region)):
            return self.for_role(region, lambda: self._of_twins(region, other))
        if region.space is Space.SHARED:
            if self.program.roles_own_addresses and self.role_scope.open:
                return self.for_role(region, lambda: self.b.anchor(region.name, self.shared, region.start))
            return self._regions[region]
        return self.for_role(
            region, lambda: self.b.anchor(f"{region.name}_columns", self.tmem(), region.start)
        )

    def _of_twins(self, region: Region, other: Region) -> Reg:
        base = self.shared if region.space is Space.SHARED else self.tmem()
        return self.b.anchor(
            region.name, self.b.held(base + self.twin_index * (other.start - region.start)), region.start
        )

    def descriptor_start(self, region: Region) -> Reg:
        """A region's address as a descriptor has it, in units of 16 bytes."""
        if self.role.twin and region in self.role.twin.regions():
            raise misuse("bad-value", f"twins reach `{region.name}` by threads alone")

        def make() -> Reg:
            start = self.b.named("shared_start", (self.shared & _WINDOW) // 16)
            return self.b.anchor(f"{region.name}_start", start, region.start // 16)

        return self.for_role((region, "start"), make)

    def tmem(self) -> Reg:
        def load() -> Reg:
            assert self.program.tmem_address
            (base,) = self.b.load("shared", self.address(self.program.tmem_address))
            return self.b.named("tmem", self.b.shuffle("idx", base, 0))

        return self.b.once("tmem", load)

    def workspace(self, part: Literal["counters", "scratch"], size: Term) -> Reg:
        """Reserves global memory. Counters are zero at launch, and must be left so."""
        start = self.workspace_bytes[part]
        self.workspace_bytes[part] = start + launch.plain(size)
        base = self.b.parameter(part, launch.Pointer(launch.Workspace(part)), Type.I64)
        if isinstance(start, int):
            return base + start
        return base + self.b.parameter(f"{part}_offset", launch.Integer(start, 64), Type.I64)

    def tensor_map(self, value: launch.TensorMap) -> Reg:
        self.follow_earlier_kernel()
        return self.b.parameter(f"map_{value.base.tensor}", value, Type.I64)

    def follow_earlier_kernel(self) -> None:
        """No global access may come before this. Once the earlier kernel is done, it passes at once.

        It comes as late as it can without being in a tile's loops, so that finding the first tile overlaps
        that kernel too. Only a branch keeps it there: ptxas lifts it to the top of its basic block.
        """
        if self.b.recalled("followed"):
            return
        start = self.tile_scope if self.tile_scope and self.tile_scope.open else self.role_scope
        place, scope = start, self.b.scope
        while scope is not start and scope.parent:
            if scope.repeats:
                place = scope.parent
            scope = scope.parent
        with self.b.outside(place):
            self.b.emit(ops.GridDependency("wait"))
            self.b.remember("followed", True)


def trace() -> Trace:
    if current := _current.get(None):
        return current
    raise misuse(
        "outside-role",
        "this runs on the GPU, so it belongs in a role",
        fix="move it into a function under `@tile.role`",
    )


def is_tracing() -> bool:
    return _current.get(None) is not None


def target() -> Target:
    """The GPU that the kernel is being compiled for."""
    current = _current.get(None)
    return (current.program if current else declaring()).target


def cta() -> Cta:
    """This CTA's place in its cluster: `rank`, `x`, `y`, and in a pair `half` and `is_leader`."""
    return trace().cta


def cluster_index() -> Int:
    t = trace()
    return t.b.special("ctaid.x") // t.program.cluster.x


def thread_index() -> Reg:
    """Among the role's threads. Warpgroups that take turns each count from 0."""
    return trace().member


def warp_index() -> Reg:
    """Among the role's warps."""
    return trace().warp_in_role


def lane_index() -> Reg:
    return trace().lane
