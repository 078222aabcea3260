"""Branches, exit, the register pool, and hints."""

from __future__ import annotations

from math import prod

from bwgen.sim.decoding import Decoding, family, nothing
from bwgen.sim.faults import Fault
from bwgen.sim.grid import REGISTERS
from bwgen.sim.machine import BLOCK, GRID_COLUMN, SWITCH, Cta, Step, Strand, wake_all
from bwgen.sim.syntax import Name
from bwgen.sim.values import Value, lanes_of


@family("bra")
def _bra(d: Decoding) -> Step:
    promised = d.has("uni")
    target, d.falls_through = d.label(*d.take(1)), False

    def step(s: Strand, r: list[Value]) -> int:
        if s.active == s.lanes:
            return target
        if promised:
            raise Fault("illegal", f"bra.uni diverges: only lanes {s.active:#010x} take it")
        s.branch(target)
        return SWITCH

    return step


@family("brx.idx")
def _brx(d: Decoding) -> Step:
    d.has("uni")
    index, name = d.take(2)
    table = d.instruction.scope.table(name.text) if isinstance(name, Name) else None
    if table is None:
        raise Fault("illegal", "brx.idx names no .branchtargets")
    slot, targets, d.falls_through = d.source(index), [d.label(Name(label)) for label in table], False

    def step(s: Strand, r: list[Value]) -> int:
        masks: dict[int, int] = {}
        for lane in lanes_of(s.active):
            choice = s.at(r[slot], lane, "a branch")
            if choice >= len(targets):
                raise Fault("bounds", f"brx.idx takes entry {choice} of {len(targets)}")
            masks[targets[choice]] = masks.get(targets[choice], 0) | 1 << lane
        for target, s.active in masks.items():
            if s.active == s.lanes and len(masks) == 1:
                return target
            s.branch(target)
        return SWITCH

    return step


@family("ret", "exit")
def _exit(d: Decoding) -> Step:
    d.has("uni")
    d.falls_through = False

    def step(s: Strand, r: list[Value]) -> int:
        s.exit()
        return SWITCH

    return step


@family("trap", "brkpt")
def _trap(d: Decoding) -> Step:
    d.falls_through = False

    def step(s: Strand, r: list[Value]) -> None:
        raise Fault("illegal", "the kernel traps")

    return step


@family("nanosleep", "pmevent", "griddepcontrol.launch_dependents", "prefetch", "prefetchu", "applypriority")
def _hint(d: Decoding) -> Step:
    d.has("u32", "mask", "L1", "L2", "tensormap")
    d.space()
    d.prefixed("L2::")
    return nothing


@family("griddepcontrol.wait")
def _wait_for_grid(d: Decoding) -> Step:
    def step(s: Strand, r: list[Value]) -> None:
        s.warp.clock.learn(GRID_COLUMN, 1)

    return step


class RegisterPool:
    """A CTA starts with the kernel's register limit in every warp, and nothing spare."""

    def __init__(self, cta: Cta) -> None:
        directives, warps = cta.gpu.kernel.entry.directives, cta.gpu.grid.warps
        bound = directives.get("reqntid") or directives.get("maxntid")
        threads = max(
            1,
            -(-prod(bound or cta.gpu.grid.block) // 128)
            * 128
            * max((1, *directives.get("minnctapersm", ()))),
        )
        self.start = -(-min((255, REGISTERS // threads // 8 * 8, *directives.get("maxnreg", ()))) // 8) * 8
        self.held = [self.start] * warps
        self.free = 0
        self.requests: dict[tuple[int, int], int] = {}  # by warpgroup and turn
        self.turns = [0] * warps
        self.sleepers: list[Strand] = []


@family("setmaxnreg")
def _setmaxnreg(d: Decoding) -> Step:
    d.has("sync", "aligned", "u32")
    grows, count = d.pick("inc", "dec") == "inc", d.constant(*d.take(1))
    if count % 8 or not 24 <= count <= 256:
        raise Fault("illegal", f"setmaxnreg takes 24 to 256 in steps of 8, not {count}")

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        if not any(map(s.warp.gpu.kernel.entry.directives.get, ("maxnreg", "maxntid", "reqntid"))):
            message = "ptxas ignores setmaxnreg in a kernel with no .maxnreg, .maxntid or .reqntid"
            s.warp.gpu.report.note("register-limit", message, (d.site, s.warp.name))
            return None
        pool, index = s.warp.cta.unit(RegisterPool), s.warp.index
        held, others = pool.held[index], pool.requests.setdefault((index // 4, pool.turns[index]), count)
        if others != count:
            message = f"the warps of a warpgroup ask for both {others} and {count} registers"
            s.warp.gpu.report.note("register-counts", message, (d.site, s.warp.name))
        if count < held if grows else count > held:
            raise Fault(
                "illegal", f"setmaxnreg.{'inc' if grows else 'dec'} goes from {held} to {count} registers"
            )
        if count - held > pool.free:
            return s.block(
                lambda: (
                    f"asks for {32 * (count - held)} more registers, and the pool has {32 * pool.free}; "
                    f"each thread started with {pool.start}, and the warps now hold {pool.held}"
                ),
                pool.sleepers,
                rank=0,
            )
        pool.free -= count - held
        pool.held[index] = count
        pool.turns[index] += 1
        wake_all(pool.sleepers)
        return None

    return step
