"""Named barriers, by which the warps of a CTA meet or take turns. This layer numbers them."""

from __future__ import annotations

from bwgen.ir import ops
from bwgen.ir.values import Int
from bwgen.tile.origin import misuse
from bwgen.tile.program import declaring
from bwgen.tile.roles import WARPGROUP, Role
from bwgen.tile.trace import trace


class Barrier:
    """All the threads of some roles. After it, threads, TMA and the tensor cores see what each did before."""

    def __init__(self, *roles: Role) -> None:
        self._roles, self._number = roles, declaring().named_barriers(1)

    def sync(self) -> None:
        t = trace()
        _check_role(self._roles)
        t.flight.wait(lambda group: True)
        t.b.emit(ops.FenceProxy())
        if t.program.tmem:
            t.b.emit(ops.FenceTmem("before"))
        t.b.emit(ops.SyncThreads(self._number, 32 * sum(role.warps for role in self._roles)))
        if t.program.tmem:
            t.b.emit(ops.FenceTmem("after"))


class Turns:
    """A role's warpgroups take turns at something, such as the tensor cores (ping-pong).

    Each `wait` is let through by one `pass_on` of the warpgroup before, so whoever goes first must not wait.
    """

    def __init__(self, role: Role) -> None:
        self._role, self._groups = role, role.warps // WARPGROUP
        if self._groups < 2:
            raise misuse("bad-value", f"it takes two warpgroups to take turns, and `{role.name}` has fewer")
        self._first = declaring().named_barriers(self._groups)

    @property
    def own(self) -> Int:
        """This warpgroup's number."""
        t = trace()
        return t.for_role(self, lambda: t.b.named("warpgroup", t.warp_in_role // WARPGROUP))

    def wait(self) -> None:
        _check_role((self._role,))
        trace().b.emit(ops.SyncThreads(self.own + self._first, 64 * WARPGROUP))

    def pass_on(self) -> None:
        _check_role((self._role,))
        following = (
            self._first + 1 - self.own if self._groups == 2 else (self.own + 1) % self._groups + self._first
        )
        trace().b.emit(ops.SyncThreads(following, 64 * WARPGROUP, "arrive"))


def _check_role(roles: tuple[Role, ...]) -> None:
    t = trace()
    t.b.needs_warp("a barrier")
    if t.role not in roles:
        raise misuse("undeclared-access", f"this barrier was not made for `{t.role.name}`")
