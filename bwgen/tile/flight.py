"""Hopper's MMAs that have been issued, and not yet waited for.

A wait is emitted where something first needs an MMA to be complete, and at the latest where the branch or
loop that issued it ends. It lets the later MMAs run on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from bwgen.ir import ops
from bwgen.ir.builder import Builder
from bwgen.ir.values import Reg, Scope
from bwgen.tile.origin import misuse


@dataclass(eq=False)
class Group:
    """MMAs that are committed, and waited for, together."""

    scope: Scope
    writes: set[Reg] = field(default_factory=set)
    reads: set[object] = field(default_factory=set)  # registers, and the leases of slots
    reads_registers: bool = False
    outlives_loop: bool = False
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class InFlight:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.groups: list[Group] = []
        self._open: Group | None = None

    @contextmanager
    def group(self) -> Iterator[Group]:
        """The MMAs inside have one fence before them, and one commit after."""
        if self._open:
            yield self._open
            return
        self.b.emit(ops.WgmmaFence())
        self._open = group = Group(self.b.scope)
        yield group
        self._open = None
        self.b.emit(ops.WgmmaCommit())
        self._add(group)

    def _add(self, group: Group) -> None:
        self.groups.append(group)
        group.scope.closing.append(lambda: self.wait(lambda each: each is group and not each.outlives_loop))

    def wait(self, needed: Callable[[Group], bool]) -> None:
        if self._open and needed(self._open):
            message = "this needs the result of an MMA whose group has not been committed"
            raise misuse("mma-in-flight", message, fix="move it after `with tile.mma_group()`")
        while last := next((group for group in reversed(self.groups) if needed(group)), None):
            peers = [group for group in self.groups if group.scope is last.scope]
            done = peers[: peers.index(last) + 1]
            self.groups = [group for group in self.groups if group not in done]
            with self.b.outside(last.scope):  # on every path, and not just in this branch
                self.b.emit(ops.WgmmaWait(len(peers) - len(done)))
                for action in (action for group in done for action in group.afterwards):
                    action()

    def wait_to_read(self, registers: Sequence[Reg]) -> None:
        if self.groups or self._open:
            self.wait(lambda group: not group.writes.isdisjoint(registers))

    def wait_to_write(self, registers: Sequence[Reg]) -> None:
        self.wait(lambda group: not (group.writes | group.reads).isdisjoint(registers))

    def can_lag(self) -> bool:
        """Whether this lap's MMAs can run on into the next, which would overwrite an A in registers."""
        own = [group for group in self.groups if group.scope is self.b.scope]
        return bool(own and self.b.scope.counter) and not any(group.reads_registers for group in own)

    def lag(self, owner: object, afterwards: Callable[[], None]) -> None:
        """Waits for the lap before. The last is waited for when needed, and then `afterwards` is called."""
        loop = self.b.scope
        own = [group for group in self.groups if group.scope is loop]
        if not own[-1].outlives_loop:
            self.b.emit(ops.WgmmaWait(len(own)))
        for group in own:
            group.outlives_loop = True
        assert loop.parent
        last = Group(
            loop.parent, {reg for group in own for reg in group.writes}, {owner}, afterwards=[afterwards]
        )

        def carry() -> None:
            self.groups = [group for group in self.groups if group.scope is not loop]
            if self.groups and self.groups[-1].afterwards and self.groups[-1].writes == last.writes:
                self.groups[-1].reads.add(owner)  # another pipeline of the same loop
                self.groups[-1].afterwards.append(afterwards)
            else:
                self._add(last)

        loop.closing.append(carry)
