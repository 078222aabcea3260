"""An explanation on a terminal."""

from __future__ import annotations

from itertools import cycle

import rich.table
from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from bwgen.explain.document import Block, Explanation, Listing, Map, Table, spans

_WIDEST = 120
_INDENT = "  "
_BAR = 72  # characters
_FILLS = (("#", "blue"), ("=", "green"), ("%", "yellow"), ("+", "magenta"), ("*", "red"), ("o", "cyan"))


def show(explanation: Explanation, console: Console | None = None) -> None:
    console = console or Console()
    if not console.is_terminal or console.width > _WIDEST:
        console.width = _WIDEST
    console.print(Text.assemble((explanation.title, "bold"), f" ({explanation.subtitle})"))
    _sections(explanation, console)
    for number, each in enumerate(explanation.passes, 1):
        console.print()
        console.rule(
            Text(f"Pass {number}: {each.compiled.name}", "bold"), characters="=", align="left", style="dim"
        )
        _sections(each, console)


def _sections(explanation: Explanation, console: Console) -> None:
    for section in explanation.sections:
        console.print()
        console.print(Text(section.title, "bold underline"))
        for block in section.blocks:
            console.print()
            options = console.options.update_width(max(console.width - len(_INDENT), 1))
            for segments in console.render_lines(_block(block, console), options, pad=False):
                line = Text.assemble(_INDENT, *((segment.text, segment.style or "") for segment in segments))
                line.rstrip()
                console.print(line, soft_wrap=True)


def _block(block: Block, console: Console) -> RenderableType:
    match block:
        case Table():
            return _table(block)
        case Listing():
            return Padding(Text(block.text.rstrip()), (0, 0, 0, len(_INDENT)))
        case Map():
            return _map(block, min(_BAR, console.width - 4))
    return _text(block) if console.color_system else Text(block)  # without colour, the backquotes stay


def _text(cell: str | int, style: str = "") -> Text:
    return Text.assemble(*((piece, "cyan" if code else "") for piece, code in spans(cell)), style=style)


def _table(table: Table) -> RenderableType:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for header, numeric in zip(table.headers, table.numeric, strict=True):
        grid.add_column(Text(header), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_text, row))
    return Group(_text(table.title, "bold"), grid) if table.title else grid


def _map(memory: Map, width: int) -> RenderableType:
    """A part too small for one character is left to the table."""
    bar, legend, fills = Text(), Text(), cycle(_FILLS)
    for part in sorted(memory.parts, key=lambda part: part.start):
        if cells := round((part.start + part.size) * width / memory.capacity) - len(bar):
            fill, colour = next(fills)
            bar.append(fill * cells, colour)
            legend.append(fill, colour).append(f" {part.name}  ")
    free = Text("." * (width - len(bar)), "dim")
    return Group(Text(memory.caption, "bold"), Text.assemble("[", bar, free, "]"), legend)
