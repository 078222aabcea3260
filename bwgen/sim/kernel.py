"""What the PTX declares of a kernel, and where its variables lie. None of it needs decoding."""

from __future__ import annotations

from dataclasses import dataclass, field

from bwgen.sim.faults import Fault
from bwgen.sim.memory import SHARED_START
from bwgen.sim.syntax import Entry, Module, Variable

MAX_MEMORY = {"param": 32764, "local": 1 << 19, "global": 1 << 26}


@dataclass(slots=True)
class Layout:
    """Where the variables are."""

    offsets: dict[Variable, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=lambda: {"shared": SHARED_START, "param": 0, "local": 0})
    globals: list[Variable] = field(default_factory=list)
    dynamic_start: int = 0

    @staticmethod
    def of(parameters: list[Variable], variables: list[Variable]) -> Layout:
        layout = Layout(globals=[v for v in variables if v.space in ("global", "const")])
        for parameter in parameters:
            if parameter.space != "param" or not parameter.size:
                raise Fault("illegal", f"the parameter `{parameter.name}` needs .param and a size")
        for variable in parameters + [v for v in variables if v.space in ("shared", "local")]:
            if variable.size:
                offset = -(-layout.sizes[variable.space] // variable.align) * variable.align
                layout.offsets[variable], layout.sizes[variable.space] = offset, offset + variable.size
        layout.dynamic_start = -(-layout.sizes["shared"] // 1024) * 1024
        layout.offsets |= {v: layout.dynamic_start for v in variables if v.space == "shared" and not v.size}
        for space, size in (layout.sizes | {"global": sum(v.size for v in layout.globals)}).items():
            if size > MAX_MEMORY.get(space, size):
                raise Fault(
                    "unsupported", f"{size} bytes of .{space} are past the limit of {MAX_MEMORY[space]}"
                )
        return layout


class Kernel:
    def __init__(self, module: Module, entry: Entry) -> None:
        self.module, self.entry = module, entry
        self.layout = Layout.of(entry.parameters, module.variables_of(entry))
        self.waits_for_grid = any(i.opcode[:2] == ("griddepcontrol", "wait") for i in entry.instructions)
