"""What `bwgen explain` says, against the PTX and against figures worked out by hand."""

import io
import re
from pathlib import Path

import pytest
from rich.console import Console

import bwgen
from bwgen.cli import main
from bwgen.explain import explain
from bwgen.explain.document import Map, Table
from bwgen.explain.terminal import show
from bwgen.handwritten import load_python
from bwgen.runtime.samples import samples

SAMPLES = samples()
EXAMPLES = Path(__file__).parents[2] / "examples" / "tile"
TILE_KERNELS = {name: load_python(str(EXAMPLES / name)) for name in ("gemm.py", "two_products.py")}
PAIRS = {"tile": (256, 256, 64), "cta_group": 2, "cluster": (4, 2), "scheduler": "static", "stages": 4}
HOPPER = {"tile": (128, 256, 64), "cluster": (2, 2), "accumulators": 1, "scheduler": "static"}


def tables(section):
    return [block for block in section.blocks if isinstance(block, Table)]


def prose(section):
    return " ".join(block for block in section.blocks if isinstance(block, str))


def column(table, header):
    return [row[table.headers.index(header)] for row in table.rows]


def masks(table, header):
    return [None if cell == "-" else int(cell.strip("`"), 2) for cell in column(table, header)]


@pytest.fixture(scope="module")
def pairs():
    return explain(SAMPLES["gemm"], "sm_100a", PAIRS)


@pytest.fixture(scope="module")
def hopper():
    return explain(SAMPLES["gemm"], "sm_90a", HOPPER)


def test_it_explains_the_kernel_that_compile_gives(pairs):
    assert pairs.compiled.ptx == bwgen.compile(SAMPLES["gemm"], "sm_100a", PAIRS).ptx


def test_it_tells_the_keys_that_were_set_from_those_that_were_chosen(pairs):
    given, chosen, *_ = pairs["Schedule"].blocks
    assert re.findall(r"`(\w+) =", given) == ["tile", "cta_group", "cluster", "stages", "scheduler"]
    assert "`accumulators = 2`" in chosen


def test_a_section_is_still_found_by_its_released_title(pairs):
    assert pairs["Streams"] is pairs["Loads"]
    assert column(tables(pairs["Streams"])[0], "Transport") == ["TMA multicast, in 2 slices"] * 2


def test_a_count_comes_with_its_arithmetic(pairs, hopper):
    operands, accumulators = tables(pairs["Pipelines"])
    assert column(operands, "Count") == ["1", "3"]  # two pairs along M and two along N, less itself
    assert column(operands, "Arrivals")[1] == "3 pairs x 1 `tcgen05.commit`"
    assert column(accumulators, "Arrivals")[1] == "2 CTAs x 4 warps x 1 lane"
    assert "65,536 bytes = 2 CTAs x (16,384 of `a` + 16,384 of `b`)" in prose(pairs["Pipelines"])
    assert column(tables(hopper["Pipelines"])[0], "Arrivals")[1] == "3 CTAs x 8 warps x 1 lane"


def test_the_masks_of_pairs_follow_the_rows_and_columns_of_the_cluster(pairs):
    (table,) = tables(pairs["Masks"])
    assert masks(table, "Loads a for") == [0x11, 0x22, 0x44, 0x88] * 2
    assert masks(table, "Loads b for") == [0x05, 0x0A, 0x05, 0x0A, 0x50, 0xA0, 0x50, 0xA0]
    assert masks(table, "Commits operands.empty") == [0x3F, None, 0xCF, None, 0xF3, None, 0xFC, None]
    assert masks(table, "Commits accumulators.full") == [0x03, None, 0x0C, None, 0x30, None, 0xC0, None]


def test_a_hopper_cta_releases_a_stage_to_its_row_and_its_column(hopper):
    assert masks(tables(hopper["Masks"])[0], "Arrives operands.empty") == [0b0111, 0b1011, 0b1101, 0b1110]


def test_a_fallback_cluster_has_its_own_counts_and_masks():
    explanation = explain(
        SAMPLES["gemm"], "sm_100a", PAIRS | {"fallback_cluster": (2, 1), "scheduler": "dynamic"}
    )
    assert column(tables(explanation["Pipelines"])[0], "Count")[1] == "3 (1 in 2 x 1)"
    assert masks(tables(explanation["Masks"])[1], "Commits operands.empty") == [0b11, None]


@pytest.mark.parametrize(
    ("sample", "arch", "schedule"),
    [
        ("fast_f32", "sm_100a", {"cta_group": 2}),
        ("moe", "sm_90a", {}),
        *((name, arch, {}) for name in TILE_KERNELS for arch in ("sm_90a", "sm_100a")),
        ("mxfp8", "sm_100a", {}),
        ("weight_grad", "sm_90a", {"scheduler": "dynamic", "cluster": (2, 1)}),
    ],
)
def test_its_counts_bytes_fences_and_descriptors_are_those_in_the_ptx(sample, arch, schedule):
    explanation = explain((SAMPLES | TILE_KERNELS)[sample], arch, schedule)
    ptx, section = explanation.compiled.ptx, explanation["Pipelines"]

    initialised = dict(re.findall(r"mbarrier\.init.* \[%(\w+)\], (\d+);", ptx))
    counts = {
        f"{table.title.split('`')[1]}_{barrier.strip('`')}": count.split()[0]
        for table in tables(section)
        for barrier, count, *_ in table.rows
        if barrier
    }
    assert counts == initialised != {}
    said = {size.replace(",", "") for size in re.findall(r"expects ([\d,]+) bytes", prose(section))}
    whole = dict(re.findall(r"sub\.s32 (%\w+), (\d+), ", ptx))  # less what lies past an edge
    assert said == {whole.get(size, size) for size in re.findall(r"expect_tx.*\], (%?\w+);", ptx)}
    assert ("tcgen05.fence" in prose(section)) == ("tcgen05.fence" in ptx)

    expressions = re.findall(r"mov\.b\d\d %\w+,  // .*descriptor.*\n([^;]*);", ptx)
    words = {sum(int(a) << int(b) for a, b in re.findall(r"\((\d+) << (\d+)\)", e)) for e in expressions}
    titles = " ".join(table.title for table in tables(explanation["Descriptors"]))
    assert words == {int(word, 16) for word in re.findall(r"0x\w+", titles)} != set()


def test_an_instruction_descriptor_is_decoded_field_by_field(pairs):
    (table,) = (table for table in tables(pairs["Descriptors"]) if table.title.startswith("Instruction"))
    assert table.title.endswith("`0x10400490`")
    assert {("7-9", "`a_type`", 1, "bf16"), ("17-22", "`n`", 32, "256")} < set(table.rows)


def test_the_budgets_add_up(pairs, hopper):
    def caption(section):
        return next(block.caption for block in section.blocks if isinstance(block, Map))

    assert f"{pairs.compiled.launch.shared_bytes:,} of 232,448 bytes" in caption(pairs["Shared memory"])
    assert column(tables(pairs["Tensor memory"])[0], "Made of") == ["2 x 256 columns"]
    assert column(tables(hopper["Registers"])[0], "In all") == [128 * 40, 256 * 232]
    assert "Tensor memory" not in [section.title for section in hopper.sections]


def test_the_most_stages_that_it_names_compile_and_one_more_does_not(pairs, hopper):
    text = prose(pairs["What limits the stages"])
    most = int(re.search(r"because you set `stages = 4`; up to (\d+) fit", text)[1])
    bwgen.compile(SAMPLES["gemm"], "sm_100a", PAIRS | {"stages": most})
    with pytest.raises(bwgen.ScheduleError) as refused:
        bwgen.compile(SAMPLES["gemm"], "sm_100a", PAIRS | {"stages": most + 1})
    assert refused.value.message in text
    assert "4 stages, the most that fit" in prose(hopper["What limits the stages"])


@pytest.mark.parametrize("width", [30, 80])
def test_a_narrow_terminal_wraps_and_cuts_nothing(pairs, width):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, record=True)
    show(pairs, console)
    text = console.export_text()
    assert "…" not in text
    assert max(map(len, text.splitlines())) <= width


def test_the_command_prints_every_section_as_plain_text(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["explain", "gemm_pair", "--dim", "M=4096", "--set", "stages=3"])
    lines = capsys.readouterr().out.splitlines()
    assert "M = 4096" in lines[0]
    assert [line for line in lines[1:] if line[:1].isalpha()] == [
        "Prediction",
        "Schedule",
        "Scheduler",
        "Warps",
        "Loads",
        "Pipelines",
        "Masks",
        "Shared memory",
        "What limits the stages",
        "Tensor memory",
        "Registers",
        "Descriptors",
    ]
    assert any("you set `stages = 3`" in line for line in lines)
