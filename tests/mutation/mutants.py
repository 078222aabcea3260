"""Every way of breaking one wait, arrive, fence, count, mask or descriptor field of a kernel's PTX."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Mutant:
    kind: str
    change: str
    lines: list
    index: int
    replacement: str

    @property
    def ptx(self):
        return "\n".join([*self.lines[: self.index], self.replacement, *self.lines[self.index + 1 :]])

    @property
    def statement(self):
        return self.lines[self.index].strip()

    @property
    def label(self):
        labels = re.findall(r"^\s*(\w+):$", "\n".join(self.lines[: self.index]), re.MULTILINE)
        return labels[-1] if labels else ""

    @property
    def context(self):
        return f"{self.label}, {self.change}: {self.statement}"

    def __str__(self):
        return f"line {self.index + 1}, under {self.label}: {self.change}: {self.statement[:150]}"


def deleted(match):
    return ""


def doubled(match):
    return match.string + match.string


def written(text):
    """Write `text` in place of the group `x`."""
    return lambda match: match.string[: match.start("x")] + text + match.string[match.end("x") :]


def added(amount):
    return lambda match: written(str(int(match["x"]) + amount))(match)


def computed(bits, *steps):
    """Pass the operand `x` through some instructions, which leave it in %y."""

    def mutate(match):
        prelude = f".reg .b{bits} %x, %y; mov.b{bits} %x, {match['x']}; {'; '.join(steps)};"
        return f"{{ {prelude} {written('%y')(match)} }}"

    return mutate


def never_run(match):
    """Deleting griddepcontrol.wait would make a kernel that needs none."""
    return f"{{ .reg .pred %never; mov.pred %never, 0; @%never {match.string} }}"


def other_code(match):
    step = 2 if "swizzle" in match.string and "<< 61" in match.string else 1  # codes 3, 5 and 7 are no mode
    return written(str(int(match["x"]) ^ step))(match)


GUARD, OPERAND = r"\s*(?:@!?%\w+ )?", r"(?P<x>%?\w+)"
ARRIVE = r"mbarrier\.arrive|tcgen05\.commit|cp\.async\.mbarrier\.arrive|bar\.arrive|barrier\.cluster\.arrive"
COUNT = r"mbarrier\.init.*, (?P<x>\d+);"
BYTES = rf"mbarrier\.\S*expect_tx.*, {OPERAND};"
THREADS = r"bar\.(sync|arrive) %?\w+, (?P<x>\d+);"
MASK = rf"\S*multicast::cluster[. ].*\], {OPERAND}(, %?\w+)?;"

OPERATORS = [  # the kind, the change, the statement, and what it becomes
    ("wait", "passes at once", r"mbarrier\.try_wait\S* (%\w+),", lambda match: f"mov.pred {match[1]}, 1;"),
    ("wait", "other parity", rf"mbarrier\.try_wait.*, {OPERAND};", computed(32, "xor.b32 %y, %x, 1")),
    ("wait", "deleted", r"\S*(wait_group|wait_all|wait::|cluster\.wait|bar\.sync|bar\.warp\.sync)", deleted),
    ("wait", "one more group", r"\S*wait_group\S* (?P<x>\d+);", added(1)),
    ("wait", "never run", r"griddepcontrol\.wait", never_run),
    ("arrive", "deleted", rf"({ARRIVE}|\S*commit_group|st\.async)", deleted),
    ("arrive", "doubled", rf"({ARRIVE})", doubled),
    ("fence", "deleted", r"(fence\.|tcgen05\.fence|wgmma\.fence)", deleted),
    ("fence", "relaxed", r"(atom|red|barrier)\S*\.(?P<x>release|acquire|acq_rel)\.", written("relaxed")),
    ("count", "one more", COUNT, added(1)),
    ("count", "one fewer", COUNT, added(-1)),
    ("count", "16 bytes more", BYTES, computed(32, "add.u32 %y, %x, 16")),
    ("count", "16 bytes fewer", BYTES, computed(32, "sub.u32 %y, %x, 16")),
    ("count", "a warp more", THREADS, added(32)),
    ("count", "a warp fewer", THREADS, added(-32)),
    ("count", "one more", rf"atom\S*\.inc.*, {OPERAND};", computed(32, "add.u32 %y, %x, 1")),
    ("count", "halved", rf"tcgen05\.(de)?alloc.*, {OPERAND};", computed(32, "shr.u32 %y, %x, 1")),
    ("count", "deleted", r"setmaxnreg\.dec", deleted),
    ("mask", "a CTA fewer", MASK, computed(16, "sub.u16 %y, %x, 1", "and.b16 %y, %y, %x")),
    ("mask", "a CTA more", MASK, computed(16, "add.u16 %y, %x, 1", "or.b16 %y, %y, %x")),
    ("teardown", "deleted", r"(mbarrier\.inval|tcgen05\.dealloc)", deleted),
    ("descriptor", "another value", r"(\| )?\((?P<x>\d+) << \d+\);?\s*// \w+ =", other_code),
]
KINDS = list(dict.fromkeys(kind for kind, *_ in OPERATORS))


def mutants(ptx):
    lines = ptx.splitlines()
    return [
        Mutant(kind, change, lines, index, mutate(match))
        for index, line in enumerate(lines)
        for kind, change, pattern, mutate in OPERATORS
        if (match := re.match(GUARD + pattern, line))
    ]
