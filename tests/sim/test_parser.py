import pickle
import random
import re

import numpy as np
import pytest

import bwgen
from bwgen import sim
from bwgen.sim.parser import parse
from bwgen.sim.tokens import MAX_CHARACTERS
from tests.sim.kernels import STORE_R0, fault, kernel, line_of, run
from tests.sim.test_tensor_cores import BLACKWELL, HOPPER, gemm


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(64 >> 3) << 17 // N\n | 1 << 4 /* f32 */", 0x100010),
        ("1 + 2 * 3 - 8 / 4", 5),
        ("-7 / 2", 0xFFFFFFFD),
        ("~0 ^ 0b11 & 017", 0xFFFFFFFC),
        ("3 > 2 ? WARP_SZ : 0", 32),
        ("(.u64) -1 >> 60", 15),
        ("0f3F800000", 0x3F800000),
        ("-1.5e+0", 0xBFC00000),
    ],
)
def test_a_constant_expression_has_the_value_that_c_gives_it(text, value):
    assert run(f"mov.b32 %r0, {text}; {STORE_R0}")[0] == value


def test_braces_give_registers_and_labels_a_scope_of_their_own():
    count = "{ .reg .b32 %r0; mov.u32 %r0, 3; L: add.u32 %r1, %r1, 1; sub.u32 %r0, %r0, 1;"
    count += "setp.ne.u32 %p0, %r0, 0; @%p0 bra L; }"
    assert run(f"mov.u32 %r0, 10; mov.u32 %r1, 0; {count} {count} add.u32 %r0, %r0, %r1; {STORE_R0}")[0] == 16


def test_ptx_saved_with_a_byte_order_mark_and_crlf_runs_the_same():
    data = np.zeros(32, np.uint32)
    sim.launch("\ufeff" + kernel(f"mov.u32 %r0, 7; // é\n{STORE_R0}").replace("\n", "\r\n"), [data], block=32)
    assert (data == 7).all()


@pytest.mark.parametrize(
    "statement",
    ["frobnicate.b32 %r0, %t;", "ld.global.sideways.u32 %r0, [%data];", "mov.u32 %r0, %pm3;", "call f, ();"],
)
def test_a_statement_outside_the_instruction_set_is_unsupported_and_its_line_is_named(statement):
    found = fault(run, statement)
    assert (found.kind, found.lines) == ("unsupported", (line_of(kernel(statement), statement),))
    assert statement in str(found)


def test_a_fault_survives_being_sent_to_another_process():
    found = fault(run, "trap;")
    copy = pickle.loads(pickle.dumps(found))
    assert (copy.kind, copy.lines, copy.seed, str(copy)) == (found.kind, found.lines, found.seed, str(found))


@pytest.mark.parametrize(
    ("ptx", "limit"),
    [
        (kernel("{" * 5000), "64"),
        (kernel("mov.u32 %r0, " + "(" * 5000), "64"),
        (kernel("mov.u32 %r0, " + "-" * 5000), "64"),
        (kernel(".shared .b8 big[1 << 40];"), "16777216"),
        (" " * (MAX_CHARACTERS + 1), "16777216"),
    ],
    ids=["scopes", "brackets", "signs", "variable", "text"],
)
def test_ptx_past_a_limit_is_refused_with_the_limit(ptx, limit):
    with pytest.raises(sim.Fault, match=limit):
        sim.launch(ptx, [np.zeros(1)])


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([], {}, "takes 1 arguments"),
        ([3], {}, "`data` was given a int"),
        ([np.int32(3)], {}, "`data` takes 8 bytes"),
        ([sim.Struct(bytes(8), {4: np.zeros(1)})], {}, "do not fit"),
        ([np.zeros(1)], {"grid": (0, 1, 1)}, "positive integers"),
        ([np.zeros(1)], {"entry": "other"}, "the PTX has: test"),
        ([np.zeros(1)], {"block": 2048}, "2048 threads"),
        ([np.zeros(1)], {"shared_bytes": 240_000}, "232448"),
        ([np.zeros(1)], {"grid": 3, "cluster": 2}, "do not divide"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_with_the_cause(arguments, options, words):
    with pytest.raises(bwgen.Error, match=words):
        sim.launch(kernel(""), arguments, **options)


@pytest.mark.parametrize("rounds", [150, pytest.param(6000, marks=pytest.mark.exhaustive)])
def test_mangled_ptx_runs_or_raises_an_error_of_ours(rounds):
    generator, refused = random.Random(0), 0
    for _ in range(rounds):
        ptx = generator.choice([BLACKWELL, HOPPER])
        words = re.findall(r"[%\w]+|\s+|.", ptx)
        strays = [*words, "-1", "1e999", "0x", "99999999999999999999", "_", "/*", '"', "\0", "٣", "{}"]
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(len(words))
            words[at : at + generator.choice([0, 1, 1, 1, 3])] = generator.choices(
                strays, k=generator.randint(0, 1)
            )
        try:
            gemm("".join(words), steps=1)
        except bwgen.Error:
            refused += 1
    assert rounds / 3 < refused < rounds


def test_names_of_shared_memory_belong_to_the_entry_that_follows_them():
    entries = "".join(f"// shared 0x0..0x8 of_{name}\n.visible .entry {name}() {{ ret; }}\n" for name in "ab")
    module = parse(f".version 8.8\n.target sm_90a\n.address_size 64\n{entries}")
    assert [entry.shared_names for entry in module.entries.values()] == [[(0, 8, "of_a")], [(0, 8, "of_b")]]
