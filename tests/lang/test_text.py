"""Specs as people save them, specs past the limits, and specs that are noise."""

import dataclasses
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bwgen
from bwgen.errors import Error, SpecError
from bwgen.fuse import problem_of, transposed_of
from bwgen.lang import Setting, load, parse_setting
from bwgen.lang.syntax import KEYWORDS
from tests.support.random_specs import random_spec
from tests.support.specs import FOLDER, SAMPLES, kernel, sample

SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "a byte-order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("  ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "comments in any script": lambda text: text.replace("\n", ' # 行列 שלום \u2028 🙂 */ } "\n'),
    "types in capitals": lambda text: re.sub(r"\b(b?f\d+|e\dm\d|i\d+)\b", lambda m: m[0].upper(), text),
    "long type names": lambda text: re.sub(r"\b(b?)f(16|32)\b", r"\1float\2", text),
    "× in shapes": lambda text: re.sub(r"(?<=\d) x (?=\d)", "×", text),
    "trailing commas": lambda text: re.sub(r"(?<!\[)([])])", r",\1", text),
    "one line": lambda text: re.sub(r"#.*|\n", " ", text),
    "semicolons": lambda text: re.sub(r"(?<=[^\n])\n", ";\n", text),
}

D = "out d: f32[M, N]; "


def chain(count, step):
    """`let`s from h1 on, each made from the one before it, which `step` calls h."""
    return "".join(f"let h{i + 1}{step.replace('h[', f'h{i}[')} " for i in range(count))


TOO_LARGE = [
    ("1,000,000 characters", "#" * 1_000_000),
    ("10,000 tokens", ";" * 10_000),
    ("100 characters", "dim Q = " + "9" * 5000),
    ("64 tensors", "".join(f"in t{i}: f32 " for i in range(64))),
    ("8 axes", "in t: f32[" + "M, " * 9 + "]"),
    ("128 levels", D + "d[m, n] = " + "(" * 3000 + "P" + ")" * 3000),
    ("128 levels", D + "d[m, n] = P" + " + 1" * 3000),
    ("128 levels", "let h0[] = 1 " + chain(500, "[] = h[] * h[]")),
    ("4,096 distinct operations", "let h0[n] = exp(n) " + chain(40, "[n] = h[2 * n] + h[2 * n + 1]")),
    ("64 distinct reductions", D + "d[m, n] = P" + " + P" * 64),
    ("16 factors", D + "let h0[k] = a[0, k] " + chain(60, "[k] = h[k] * h[k]") + "d[m, n] = sum(k, h60[k])"),
    (
        "4 matrix products",
        D + "d[m, n] = 0" + "".join(f" + sum(k, a[m, k] * b[n + {i}, k])" for i in range(5)),
    ),
    ("3 batch indices", "out d: f32[2, 2, 2, 2, M, N]; d[p, q, r, s, m, n] = P"),
]


def meaning(value):
    """A problem without its spans, as something that compares by value."""
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.name != "span")
        return [meaning(getattr(value, name)) for name in fields]
    return [meaning(item) for item in value] if isinstance(value, tuple) else value


@pytest.mark.parametrize("way", SAVED)
def test_a_spec_saved_another_way_means_the_same(way, tmp_path):
    for name in ("gemm_pair", "nvfp4", "moe", "residual_norm"):
        clean, path = sample(name), tmp_path / f"my {{copy}} of {name}.bwk"
        text = SAVED[way](clean.source.text)
        path.write_bytes(text.encode())
        for spec in (load(path), load(str(path)), load(text)):
            assert meaning(problem_of(spec)) == meaning(problem_of(clean))
            assert spec.settings("sm_100a") == clean.settings("sm_100a")


def test_a_targets_settings_follow_the_general_ones():
    spec = load(
        kernel(D + "d[m, n] = P schedule SM_90a { stages = 3 } schedule { stages = Auto, tile = 8 X 16x32 }")
    )
    general = (Setting("stages", "auto"), Setting("tile", (8, 16, 32)))
    assert spec.settings("sm_100a") == general
    assert spec.settings("sm_90a") == (*general, Setting("stages", 3))
    assert parse_setting(" Tile = 8×16x32 ") == general[1]


def test_a_number_before_a_name_like_x2_is_not_a_shape():
    assert load(kernel("out x2: f32[M, N] dim Q = 4 x2[m, n] = P * 1_000")).dims["Q"] == 4


def test_the_names_of_functions_and_types_and_of_c_are_free():
    text = "in exp: f32[N]; in int: f32; in f32: f32; d[m, n] = exp(P * exp[n]) * int + f32(f32)"
    assert [tensor.name for tensor in problem_of(load(kernel(D + text))).tensors][-3:] == [
        "exp",
        "int",
        "f32",
    ]


@pytest.mark.parametrize(("limit", "statements"), TOO_LARGE, ids=[limit for limit, _ in TOO_LARGE])
def test_a_spec_past_a_limit_is_refused_by_its_name(limit, statements):
    with pytest.raises(SpecError, match=f"past the limit of {limit}"):
        _ = problem_of(load(kernel(statements)))


def test_a_chain_of_lets_that_doubles_at_each_step_stays_as_small_as_its_text():
    lets = chain(120, "[m, n] = h[m, n] * h[m, n]")
    spec = load(kernel(f"out d: f32[N, M]; let h0[m, n] = P {lets} d[j, i] = h120[i, j]"))
    assert len(list(transposed_of(spec).stores[0].value.walk())) == 121


def mutated(rng, text):
    words = re.findall(r"\w+|\s+|.", re.sub("#.*", "", text))
    extra = [
        *sorted(KEYWORDS),
        *"()[]{},;=+-*/<:#×\0\ud800٣",
        "0",
        "1e999",
        "2x2",
        "4294967296",
        "where",
        "i32",
    ]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.choice([i for i, word in enumerate(words) if word.strip()]) for _ in range(2))
        alike = [word for word in words if word.strip() and word.isalnum() == words[at].isalnum()]
        indices = [i for i, word in enumerate(words) if word in ("m", "n", "k")]
        match rng.randrange(6):
            case 0:
                del words[at : at + rng.randint(1, 4)]
            case 1:
                words[at] = rng.choice(extra)
            case 2:
                words[at:at] = words[other : other + rng.randint(1, 12)]
            case 3:
                words[at] = rng.choice(alike)
            case _:
                words[rng.choice(indices or [at])] = rng.choice(
                    ["m", "n", "k", "0", "m + n", "k / 2", "2 * n", "-m"]
                )
    return "".join(words) + "\n"


@pytest.mark.parametrize("count", [1000, pytest.param(30_000, marks=pytest.mark.exhaustive)])
def test_a_mutated_spec_is_analysed_or_refused_at_a_place(count):
    rng, codes = random.Random(0), set()
    seeds = [sample(name).source.text for name in SAMPLES] + [
        random_spec(rng, "sm_100a", False) for _ in range(15)
    ]
    for _ in range(count):
        try:
            _ = transposed_of(load(mutated(rng, rng.choice(seeds))))
        except Error as error:
            assert error.fix and re.search(r"<spec>:\d+:\d+", str(error).encode().decode())
            codes.add(error.code)
    assert len(codes) > 10


def test_the_examples_of_the_language_page_compile():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
    examples = re.findall(r"```bwk\n(.*?)```", page, re.DOTALL)
    assert examples and all(bwgen.compile(example).passes for example in examples)


def test_analysing_a_spec_does_not_import_numpy():
    code = "import sys, bwgen; bwgen.compile(sys.argv[1]).ptx; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, FOLDER / "moe.bwk"], check=False).returncode == 0
