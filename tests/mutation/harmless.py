"""Why a mutant that nothing catches is a correct kernel. A rule holds only in the context that it names."""

import re
from typing import NamedTuple

# The statements that synchronise or touch memory, without their guards.
STEP = re.compile(
    r"(?:\s*|.*; )(?:@!?%\w+ )?((?:mbarrier|bar|barrier|fence|griddepcontrol|tcgen05|wgmma|cp|atom|shfl|"
    r"clusterlaunchcontrol\.try_cancel|ld|st|ldmatrix|stmatrix)\.\S*)"
)


class Rule(NamedTuple):
    """Patterns for "label, change: statement", for the steps above it (nearest first) and for those below."""

    reason: str
    mutation: str
    above: str = ""
    below: str = ""


def any_but(*names):
    return rf"((?!{'|'.join(names)})\S+ )*"


HANDS_OVER = "mbarrier.arrive", "bar.sync", "barrier", "atom", "cp.async.bulk.tensor"
USES_TMEM = "tcgen05.mma", "tcgen05.ld", "tcgen05.st", "tcgen05.cp"
REPEATED = "The same fence or `bar.warp.sync` comes again before anything that it orders"

RULES = [
    Rule(
        "A later `tcgen05.wait` covers the access before its columns are handed on",
        r"deleted: tcgen05\.wait::(ld|st)",
        below=any_but("tcgen05.fence::before", "bar.sync", "barrier") + r"tcgen05\.wait::\1",
    ),
    Rule(REPEATED, r"deleted: (fence\.proxy\.async)", below=any_but(*HANDS_OVER) + r"\1"),
    Rule(REPEATED, r"deleted: (bar\.warp\.sync)", below=any_but(*HANDS_OVER, "st", "ld") + r"\1"),
    Rule(
        REPEATED, r"deleted: (tcgen05\.fence::after)", below=any_but(*USES_TMEM) + r"mbarrier\.try_wait\S* \1"
    ),
    Rule(
        "Staging buffers alternate, so an earlier `bar.warp.sync` already follows the reads of this one",
        r"deleted: bar\.warp\.sync",
        below=r"((stmatrix|st\.shared)\S* )+bar\.warp\.sync ld\.shared",
    ),
    Rule(
        "The same fence or `bar.warp.sync` has just run, with no access since",
        r"deleted: (fence\.proxy\.async|bar\.warp\.sync)",
        above=r"((mbarrier\.arrive|fence|bar\.warp)\S* )*\1",
    ),
    Rule(
        "The lanes have just met in another instruction that needs them all",
        r"deleted: bar\.warp\.sync",
        above=r"(\S*fence\S* )*(tcgen05\.wait|wgmma\.(wait|commit)_group|shfl\.sync)",
    ),
    Rule(
        "The warp lies outside the result, and has loaded nothing from tensor memory for the fence to order",
        r"_unreleased, deleted: tcgen05\.fence::before",
    ),
    Rule(
        "The role reaches global memory only after a stage that the loader filled after its own wait",
        r"never run: griddepcontrol\.wait",
        below=any_but("ld.global", "st.global", "atom", "cp.async") + r"mbarrier\.try_wait",
    ),
    Rule(
        "The next wait is for converted operands or for weights, whose writers waited for the same stage",
        r"(math_wait_operands|other_half_wait_keys)_full, passes at once",
        below=r"mbarrier\.try_wait",
    ),
    Rule(
        "With more steps than stages, the loader's own fence comes between; with one step it is caught",
        r"(mma|notify|convert|reduce|copy)_wait_work_full, deleted: fence\.proxy\.async",
    ),
    Rule(
        "In the first CTA, the throttle puts another fence before the response's slot is reused",
        r"(load|scheduler)_wait_work_full, deleted: fence\.proxy\.async",
    ),
    Rule(
        "In a lone CTA, the throttle holds the slot's reuse until the lanes meet in the next hand-over",
        r"(convert|reduce)_wait_work_full, deleted: bar\.warp\.sync",
    ),
    Rule(
        "The warp has waited for this phase already, to use the slot as it came back",
        r"mma_wait_(scores\d*|second|added)_empty\w*, (passes at once|deleted: tcgen05\.fence::after)",
        below=r"(tcgen05\.fence::after\S* )?tcgen05\.mma",
    ),
    Rule(
        "The warp has waited for this phase already, to start on the slot while it held others",
        r"mma_wait_(q|grad_o)_full\w*, passes at once",
        below=r"mbarrier\.try_wait|bar\.warp\.sync tcgen05\.commit",
    ),
    Rule(
        "What is loaded is stored over the same cells, and a `tcgen05.wait::st` follows",
        r"_rescale\w*, deleted: tcgen05\.wait::ld",
        below=r"tcgen05\.st",
    ),
    Rule(
        "A `Barrier` fences tensor memory too, but the rows that were cleared are in shared memory",
        r"has_piece\w*_end, deleted: tcgen05\.fence",
    ),
    Rule(
        "The same fence has just run, and only a `wgmma` has touched the registers since",
        r"deleted: (wgmma\.fence)",
        above=r"((wgmma\.commit_group|wgmma\.mma_async|mbarrier\.try_wait)\S* )+\1",
    ),
    Rule(
        "The next commit takes these `wgmma`s too, and the next wait is for them all",
        r"_wait_weights_empty, deleted: (wgmma\.commit_group)",
        below=any_but("wgmma.wait_group") + r"\1",
    ),
    Rule(
        "The loader next waits for the last values, which every consumer hands back after the keys",
        r"load_wait_keys_empty\w*, passes at once",
        below=r"mbarrier\.try_wait",
    ),
    Rule(
        "The same fence has run after the wait for the last share of dQ, which is issued later",
        r"epilogue_wait_kept_full, deleted: tcgen05\.fence::after",
    ),
    Rule(
        "The merged output goes back later, after the same wait and fence, and the MMAs wait for it first",
        r"^correction_\w+, deleted: tcgen05\.(wait::ld|fence::before)",
        below=any_but("mbarrier")
        + r"mbarrier\.arrive\S* "
        + any_but("mbarrier", "tcgen05.ld")
        + r"tcgen05\.wait::st\S* tcgen05\.ld",
    ),
    Rule(
        "Threads have since stored another sum through every slot, so TMA is reading none",
        r"^epilogue_elected\w*, (deleted|one more group): cp\.async\.bulk\.(wait|commit)_group",
        above=any_but("cp.reduce", "cp.async.bulk.tensor") + r"st\.global",
    ),
    Rule(
        "Each warp fences again between the barrier and its `wgmma`",
        r"has_piece\w*_end, deleted: (fence\.proxy\.async)",
        below=r"bar\.sync " + any_but("wgmma") + r"\1",
    ),
    Rule(
        "The last wait for a turn only takes up an arrival before the end", r"_last_turn, deleted: bar\.sync"
    ),
    Rule(
        "Saturation shows only in a sum past 2³¹, which `tests/kernels/test_formats.py` checks apart",
        r"another value: .*// saturate = 0",
    ),
]

UNUSED_OFFSET = "A swizzled operand that is one swizzle wide does not use the leading offset"
UNUSED_BY_BLOCKS = (
    "Scales and metadata are unswizzled and 16 bytes wide, so they use no leading or base offset"
)


def steps(lines):
    return "".join(match[1].removesuffix(";") + " " for line in lines if (match := STEP.match(line)))


def ignores_leading_offset(mutant):
    """True of a K-major operand, which bwgen marks with 16, and of the 64 rows of a wgmma in 128 bytes."""
    if not (offset := re.search(r"// leading = (\d+)", mutant.statement)):
        return False
    title, fields = mutant.lines[mutant.index - 2], "".join(mutant.lines[mutant.index : mutant.index + 5])
    wgmma_a = ".target sm_90a" in mutant.lines and title.endswith(" of a") and "swizzle = 128B" in fields
    return wgmma_a or (offset[1] == "16" and "swizzle = none" not in fields)


def is_unused_by_blocks(mutant):
    above = "\n".join(mutant.lines[: mutant.index])
    return (
        re.search(r"// (leading|base_offset) =", mutant.statement)
        and above.rpartition("descriptor of ")[2].startswith("blocks\n")
        and not any("tcgen05.cp" in line and "x128b" not in line for line in mutant.lines)
    )


def excuse(mutant):
    """The reason that a surviving mutant is harmless, or None."""
    if ignores_leading_offset(mutant):
        return UNUSED_OFFSET
    if is_unused_by_blocks(mutant):
        return UNUSED_BY_BLOCKS
    above, below = steps(reversed(mutant.lines[: mutant.index])), steps(mutant.lines[mutant.index + 1 :])
    for rule in RULES:
        if match := re.search(rule.mutation, mutant.context):
            same = re.escape(match[match.re.groups])
            patterns = (pattern.replace(r"\1", same) for pattern in (rule.above, rule.below))
            if all(map(re.match, patterns, (above, below))):
                return rule.reason
    return None
