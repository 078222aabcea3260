"""An explanation on a terminal."""

from __future__ import annotations

from itertools import cycle

import rich.table
from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from bwgen.explain.document import Block, Explanation, Listing, Map, Picture, Table, Tile, spans

_WIDEST = 120
_INDENT = "  "
_BAR = 72  # characters
_FILLS = (("#", "blue"), ("=", "green"), ("%", "yellow"), ("+", "magenta"), ("*", "red"), ("o", "cyan"))
_TILES = {Tile.SKIPPED: "dim", Tile.INTERIOR: "blue", Tile.MASKED: "yellow"}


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
    for section in (*explanation.opening, *explanation.sections):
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
        case Picture():
            return _picture(block, console.width - 2 * len(_INDENT))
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


def _picture(picture: Picture, width: int) -> RenderableType:
    """Where a mark stands for several steps, it is that of the costliest."""
    margin, count = max(len(strip.label) for strip in picture.strips), -(-picture.keys // picture.step)
    room = max(min(_BAR, width - margin), 1)
    keys, gap = picture.step * -(-count // room), " " * (2 * count <= room)
    lines = [Text(f"{'':{margin}}  {picture.across}, {keys:,} to a mark", "dim")]
    for strip in picture.strips:
        marks = [Tile.SKIPPED] * -(-picture.keys // keys)
        for key, kind in sorted(strip.steps, key=lambda step: step[1] is Tile.MASKED):
            marks[key // keys] = kind
        lines.append(
            Text.assemble(f"{strip.label:>{margin}}  ", *((x.value[0] + gap, _TILES[x]) for x in marks))
        )
    legend = (Text.assemble((kind.value[0], style), f" {kind.value[1]}") for kind, style in _TILES.items())
    return Group(*lines, Text(), Text("   ").join(legend))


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
