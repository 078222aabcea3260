"""What a kernel declares before its roles run: its cluster, its roles, and the memory that they share.

Declaring emits nothing and takes little time, so a planner can try a program for its budgets alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bwgen.ir.emitter import identifier
from bwgen.ir.launch import Formula, Term, plain
from bwgen.isa.targets import MOST_THREADS, NAMED_BARRIERS, Target
from bwgen.tile.arguments import Arguments
from bwgen.tile.cluster import Cluster
from bwgen.tile.origin import check_count, check_kind, misuse
from bwgen.tile.regions import Region, Space, lay_out
from bwgen.tile.roles import WARPGROUP, Role, place_warps

_current: ContextVar[Program] = ContextVar("program")


class Part:
    """Something that roles share. Making one adds it to the program that is being declared."""

    def __init__(self) -> None:
        self.program = declaring()
        self.program.parts.append(self)

    def complete(self) -> None:
        """Called once every role is known."""

    def set_up(self) -> None:
        """Emits what one thread does before any role starts."""

    def end_role(self, role: Role) -> None:
        """Emits what a role does last, and checks that it has done its share."""

    def leave(self) -> None:
        """Emits what every thread does after the teardown, which so costs no time of its own."""


class Program:
    def __init__(self, name: str, target: Target, arguments: Arguments) -> None:
        self.name, self.target, self.arguments = name, target, arguments
        self.cluster: Cluster = Cluster()
        self.fallback: Cluster | None = None
        self.grid: Term | None = None  # in clusters
        self.ctas_per_sm = 1  # that ptxas leaves registers for; more only if no role holds tiles
        # ptxas spills an address that roles share, where one of them has no register to spare.
        self.roles_own_addresses = False
        self.starts_early = True  # while the kernel before is ending
        self.roles: list[Role] = []
        self.parts: list[Part] = []
        self.shared: list[Region] = []
        self.tmem: list[Region] = []
        self.barriers: list[Region] = []  # those of `shared` that hold mbarriers
        self.tmem_address: Region | None = None
        self._regions: list[Region] = []
        self._named_barriers = 1  # the first is the whole CTA's

    @contextmanager
    def declared(self) -> Iterator[Program]:
        """What is made inside belongs to this program. Afterwards it is complete, and its memory laid out."""
        token = _current.set(self)
        try:
            yield self
            for part in self.parts:
                part.complete()
            if any(region.space is Space.TMEM for region in self._regions):
                self.tmem_address = self.reserve(Region("tmem_address", Space.SHARED, 4, alignment=4))
        finally:
            _current.reset(token)
        self.roles = place_warps(self.roles)
        self.shared, self.tmem = lay_out(self._regions, Space.SHARED), lay_out(self._regions, Space.TMEM)

    @property
    def shared_bytes(self) -> int:
        return self.shared[-1].end if self.shared else 0

    @property
    def tmem_columns(self) -> int:
        """As allocated: a power of two from 32."""
        return max(32, 1 << (self.tmem[-1].end - 1).bit_length()) if self.tmem else 0

    def add_role(self, role: Role) -> Role:
        check_count("warps", role.warps, MOST_THREADS // 32)
        if not role.is_light:
            check_count("warps", role.warps, MOST_THREADS // 32, multiple=WARPGROUP)
        if role.ping_pong and role.warps <= WARPGROUP:
            raise misuse("bad-value", "it takes two warpgroups or more to take turns", fix="write `warps=8`")
        role.name = self._fresh(role.name, [other.name for other in self.roles])
        self.roles.append(role)
        return role

    def reserve(self, region: Region) -> Region:
        if region.space is Space.TMEM and not self.target.has_tmem:
            fix = "ask `tile.target().has_tmem`, and use registers without it"
            raise misuse("target-lacks", f"{self.target} has no tensor memory", fix=fix)
        region.name = self._fresh(region.name, [r.name for r in self._regions if r.space is region.space])
        self._regions.append(region)
        return region

    def named_barriers(self, count: int) -> int:
        """Reserves that many, and returns the number of the first."""
        self._named_barriers += count
        if self._named_barriers > NAMED_BARRIERS:
            message = (
                f"this kernel needs {self._named_barriers} named barriers, and a CTA has {NAMED_BARRIERS}"
            )
            raise misuse("barrier-overflow", message, fix="join roles by a `tile.Pipeline`, which needs none")
        return self._named_barriers - count

    @staticmethod
    def _fresh(name: str, taken: list[str]) -> str:
        """A name goes into the PTX, as a label or a register."""
        clean = ".".join(map(identifier, name.split(".")))
        clean = clean if clean[:1].isalpha() else f"x{clean}"
        return next(n for n in (clean, *(f"{clean}_{i + 2}" for i in range(len(taken)))) if n not in taken)


def declaring() -> Program:
    if program := _current.get(None):
        return program
    raise misuse(
        "not-declaring",
        "roles, pipelines, buffers and schedulers are declared in the kernel's own function",
        cause="all memory is shared out before any role runs",
        fix="move this out of the role",
    )


def role(
    warps: int = 1, *, ping_pong: bool = False, holds: int | None = None
) -> Callable[[Callable[[], None]], Role]:
    """Makes a function a role. It runs after the kernel's function, and so can name all that that makes."""
    check_count("warps", warps, MOST_THREADS // 32)

    def declare(function: Callable[[], None]) -> Role:
        purpose = (function.__doc__ or "").strip().partition("\n")[0].removesuffix(".")
        purpose = purpose[:1].lower() + purpose[1:]
        return declaring().add_role(Role(function.__name__, function, warps, purpose, holds, ping_pong))

    return declare


def set_cluster(x: int, y: int = 1, *, pairs: bool = False, fallback: tuple[int, int] | None = None) -> None:
    """`x` CTAs down the result by `y` across it. With `pairs`, two neighbours along x share each MMA."""
    program = declaring()
    if program.parts:
        raise misuse("not-declaring", "the cluster is set before any pipeline or scheduler is declared")
    for count in (x, y, *(fallback or ())):
        check_count("cluster", count, 64)
    program.cluster = Cluster(x, y, 1 + pairs)
    program.cluster.check(program.target)
    if fallback:
        program.fallback = Cluster(*fallback, 1 + pairs)
        program.fallback.check_fallback(program.target, program.cluster)


def set_grid(clusters: Term) -> None:
    """For a kernel with no scheduler, whose roles ask `tile.cluster_index()`."""
    program = declaring()
    if program.grid is not None:
        raise misuse("two-grids", "a kernel has one scheduler, or one call of `tile.set_grid`")
    check_kind("the size of a grid", clusters, int | Formula)
    program.grid = plain(clusters)
