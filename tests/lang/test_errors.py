import pytest

import bwgen
from bwgen.diagnostics import render
from bwgen.errors import ArgumentError, Error, Label, ScheduleError, Source, Span, SpecError
from bwgen.lang import parse_setting
from bwgen.lang.syntax import KEYWORDS
from tests.support.specs import kernel, sample

D = "out d: f32[M, N]; "
GEMM = D + "d[m, n] = P; "

# The statements, the text under the caret, and a part of what is said.
MISTAKES = [
    (D + "d[m, n] = (P", "}", "close the bracket with `)`"),
    (D + "d[m, n] = P * c[m n]", "n", "expected `]`"),
    (D + "d[m, n] = P *", "}", "expected a value"),
    (D + "d[m, n] -= P", "-", "expected `=`"),
    (D + "d[m, n] = P × 2", "×", "write `*`"),
    (D + "d[m, n] = P − 2", "−", "U+2212 minus sign"),
    (D + "d[m, n] = P ^ 2", "^", "`x ** 2`"),
    (D + "d[m, n] = pow(P, 2)", "pow", "`x ** 2`"),
    (D + "d[m, n] = P ** c[m, n]", "c[m, n]", "`exp(y * log(x))`"),
    (D + "d[m, n] = (-2) ** n", "n", "an exponent is a number"),
    (D + "d[m, n] = P\u200b", "\u200b", "zero width space"),
    (D + "d[m, n] = P // half", "half", "a comment starts with `#`"),
    (D + "d[m, n] = P // the product, as it is.", "//", "a comment starts with `#`"),
    (D + "d[m, n] = P\n  // c[m, n]\n", "//", "a comment starts with `#`"),
    (D + "d[m, n] = P /* half */", "/", "a comment starts with `#`"),
    (D + "d[m, n] = P * (n // 2 or m", "}", "close the bracket"),
    (GEMM + "// the end", "//", "a comment starts with `#`"),
    (GEMM + "in v: bf16[..., K]", "...", "leading axes fold into M"),
    (GEMM + "dim Q, R", ",", "give each dim an example"),
    (GEMM + "const eps = 1e-6", "const", "`let eps = 1e-6`"),
    (GEMM + "in v: i64[N]", "i64", "write `i32`"),
    (GEMM + "in v: bool", "bool", "`i32`, which takes True and False"),
    (GEMM + "in v: bool[N, K] sparse", "sparse", "cannot be sparse"),
    (GEMM + "in v: float64[N]", "float64", "write `f32`"),
    (GEMM + "in v: f32[N // 4]", "N // 4", "`K / 32`"),
    (GEMM + "in v: f32[N % 4]", "N % 4", "cannot be the size"),
    (GEMM + "in ends: i32[4]; let e = group(m, ends)", "m", "`let e[m] = ...`"),
    (D + "in s: f32[N / 4]; let q[n] = n / 4; d[m, n] = P * s[q[n]]", "q[n]", "write `//` there"),
    (D + "in x: f32; d[m, n] = P * max(x, 0)", "x", "`maximum(x, y)`"),
    (D + "d[m, n] = P * max(n, 0)", "n", "`maximum(x, y)`"),
    (D + "d[m, n] = P * uniform(0, 1.0)", "1.0", "takes integers"),
    (D + "d[m, n] = P * uniform()", "uniform()", "`uniform(seed, m, n)`"),
    (D + "d[m, n] = clip(P, 0, 1)", "clip", "did you mean `clamp`?"),
    (D + "d[m, n] = clamp(P, 0)", "clamp(sum(k, a[m, k] * b[n, k]), 0)", "`clamp(x, low, high)`"),
    ("out d f32[M, N]", "f32", "`in a: bf16[M, K]`"),
    ("inn v: f32[N]", "inn", "did you mean `in`?"),
    ("in größe: f32[N]", "größe", "ASCII"),
    (GEMM + "shedule { }", "shedule", "did you mean `schedule`?"),
    (GEMM + "precison = tf32", "precison", "did you mean `precision`?"),
    (GEMM + "tile = 128x128x64", "128x128x64", "schedule sm_90a {"),
    (GEMM + "schedule { tile = 128 x }", "}", "schedule sm_90a {"),
    (GEMM + "schedule { precision = tf32 }", "precision", "outside any schedule"),
    (GEMM + "schedule { stages = 2.5 }", "2.5", "whole number"),
    (GEMM + "schedule { stages = 2; STAGES = 3 }", "STAGES", "set twice"),
    (GEMM + "schedule sm_100 { }", "sm_100", "did you mean `sm_100a`?"),
    (GEMM + "precision = bf16x7", "bf16x7", "`bf16x9`, `bf16x8`, `bf16x6` or `tf32`"),
    (GEMM + "accumulate = i32", "accumulate = i32", "cannot be summed in i32"),
    (GEMM + "dim Q = 2.5", "2.5", "whole number"),
    (GEMM + "dim Q = 3000000000", "3000000000", "2,147,483,647"),
    (GEMM + "in a: f32", "a", "declared twice"),
    (GEMM + "in v: bf61[N]", "bf61", "did you mean `bf16`?"),
    (GEMM + "in v: f32[n]", "n", "did you mean `N`?"),
    (GEMM + "in v: f32[N + 1]", "N + 1", "`2 * N` or `K / 32`"),
    (GEMM + "in v: f32[N / 0]", "N / 0", "cannot be the size"),
    (GEMM + "in v: bf16", "bf16", "write `bf16[]`"),
    (GEMM + "in v: f32[N, K] blocked", "blocked", "e8m0 or e4m3"),
    (GEMM + "in v: e2m3[N, K] sparse", "sparse", "8-bit operands"),
    ("", "test", "no output"),
    (D, "out d: f32[M, N]", "never written"),
    ("dim Q = 2; out d: f32[Q, M, N]; d[q, m, n] = P", "out d: f32[Q, M, N]", "no input has an axis of `Q`"),
    (GEMM + "d[m, n] = 0", "d[m, n]", "defined twice"),
    (GEMM + "c[m, n] = 0", "c", "cannot be written"),
    (D + "d[m, n] = P + d[m, n]", "d[m, n]", "declare it `inout`"),
    (D + "out r: f32[M]; let h[m] = d[m, 0]; r[m] = h[m]; d[m, n] = P", "d[m, 0]", "above this one"),
    (
        D + "out r: f32[M]; d[m, n] += P; r[m] = d[m, 0]; d[m, n] += 1",
        "d[m, 0]",
        "before it has been written",
    ),
    (GEMM + "d[m, n] += 1", "d[m, n]", "defined twice"),
    ("out d: bool[M, N]; d[m, n] += P > 0", "d", "count in a `let`"),
    (D + "let h[m] += c[m, 0]; d[m, n] = h[m]; let h[m] += 1", "h[m]", "above the first use"),
    (D + "let h[2 * m] = 1", "2 * m", "write `+=`"),
    (D + "d[m % 2, n] += 1", "m", "nothing says what `m` ranges over"),
    (D + "d[m, n] = softmax(j, c[m, j])", "j", "binds none"),
    (D + "d[m, n] = min(c[m, n], 0)", "c[m, n]", "`minimum(x, y)`"),
    (D + "d[m, n] = argmin(j, c[m, j])", "argmin", "`argmax(n, -h[m, n])`"),
    (D + "in w: f32[N / 2]; let h[j] = w[j]; d[m, n] = h[n]", "n", "`n` ranges over N"),
    (D + "d[m, n] = group(0.5, c)", "0.5", "a row's number"),
    (D + "in bias: f32[N]; d[m, n] = P + bais[n]", "bais", "did you mean `bias`?"),
    (D + "d[m, n] = gleu(P)", "gleu", "did you mean `gelu`?"),
    (D + "d[m, n] = P + c(m, n)", "c", "square brackets"),
    (D + "d[m, n] = max(P, 0)", "sum(k, a[m, k] * b[n, k])", "`maximum(x, y)`"),
    (D + "d[m, n] = where(P, 0)", "where(sum(k, a[m, k] * b[n, k]), 0)", "takes 3 arguments"),
    (D + "dim W = 128; d[m, n] = P / W", "W", "`let W = 128`"),
    (D + "d[m, n] = P / K[0]", "K", "delete the brackets"),
    (D + "d[m, n] = P + c[m]", "c[m]", "has 2 axes, but is given 1 index"),
    (D + "d[m, n] = P + c[n, m]", "m", "`m` ranges over M"),
    (D + "d[m, n] = P + c[m, 0.5]", "0.5", "`i32(...)`"),
    (D + "d[m, n] = P + c[m, n / 0]", "0", "not positive"),
    (D + "d[m, m] = 0", "m", "already an index"),
    (D + "d[M, N] = 0", "M", "such as `m`"),
    (D + "d[m, n] = h[m, n]; let h[m, n] = P", "h", "before it is defined"),
    (D + "let h[m, n] = h[m, n]", "h", "before it is defined"),
    (D + "d[m, n] = sum(j, 1)", "j", "nothing says what `j` ranges over"),
    (D + "d[m, n] = max(i < n, c[m, i])", "n", "`where(i < n, ...)`"),
    (D + "in s: f32[M, K / 32]; d[m, n] = sum(k, a[m, k] * s[m, k / 16] * b[n, k])", "k / 16", "`K / 16`"),
    (D + "d[m, n] = P + group(m, c)", "c", "i32 with one axis"),
    (D + "in e: i32[4]; d[m, n] = P + c[group(m, e), n]", "group(m, e)", "there are 4 runs"),
]


def refusal(text):
    with pytest.raises(Error) as raised:
        bwgen.compile(text)
    return raised.value


@pytest.mark.parametrize(("statements", "marked", "said"), MISTAKES)
def test_a_mistake_is_shown_at_its_place_with_a_fix(statements, marked, said):
    error = refusal(kernel(statements))
    assert error.labels[0].span.text == marked
    assert said in str(error)
    assert error.fix and error.code


@pytest.mark.parametrize("word", sorted(KEYWORDS))
@pytest.mark.parametrize("use", ["in {}: f32[N]", "dim {} = 4", "let {}[m] = 1", "let h[{}] = 1"])
def test_a_keyword_used_as_a_name_says_so(use, word):
    error = refusal(kernel(GEMM + use.format(word)))
    assert f"`{word}` is a reserved word" in error.message


def test_half_of_an_axis_is_read_as_the_error_says():
    halves = "kernel k {{ dim N = 8; in x: f32[2 * N]; out y: f32[N]; {} y[n] = {name}[n] * {name}[N + n] }}"
    assert "first N, read it through a `let`" in refusal(halves.format("", name="x")).fix
    assert bwgen.compile(halves.format("let both[j] = x[j];", name="both")).family == "rows"


def test_an_error_gives_the_place_the_source_the_cause_and_the_fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my gemm.bwk").write_text(sample("gemm").source.text.replace("b[n, k]", "b[k, n]"))
    assert str(refusal("my gemm.bwk")).split("\n") == [
        "error[index-size]: `k` ranges over K, which does not match this axis",
        "  --> my gemm.bwk:9:32",
        "   |",
        " 9 |   d[m, n] = sum(k, a[m, k] * b[k, n])",
        "   |                                ^ this axis has size N",
        "   |                         - the range comes from this one, of size K",
        "   = cause: each index ranges over one size",
        "   = fix: check the order of the indices, or declare this axis as `K`",
    ]


def test_the_caret_stays_under_its_text_after_tabs_and_wide_characters():
    source = Source("a\x1b[2J\n.bwk", "\t行列 \x07 here")
    lines = render(Error("wrong", labels=[Label(Span(source, 6, 10))])).split("\n")
    assert lines[1:] == ["  --> a?[2J .bwk:1:7", "   |", " 1 |     行列 ? here", "   |            ^^^^"]


def test_a_long_line_is_cut_round_the_caret():
    error = refusal(kernel(D + " " * 5000 + "?" + " x" * 5000))
    *_, line, caret, _ = str(error).split("\n")
    assert len(line) < 250 and line.index("?") == caret.index("^")


@pytest.mark.parametrize(
    "text", ["\n", "# nothing\n", "kernel {", "kernel a {", "Kernel a { }", "kernel a { } }"]
)
def test_a_spec_without_its_frame_is_refused_at_a_place(text):
    assert "<spec>:1:" in str(refusal(text))


def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path):
    (tmp_path / "old.bwk").write_bytes("kernel a {\n# größe\n}".encode("latin-1"))
    assert "0xF6 on line 2" in str(refusal(tmp_path / "old.bwk"))
    assert "No such file" in str(refusal(tmp_path / "none.bwk"))
    assert "directory" in str(refusal(tmp_path))
    assert isinstance(refusal(None), SpecError)


@pytest.mark.parametrize("text", ["tile", "tile=", "=4", "stages=-1", "tile=128x", "tile=1,2", "stages=٣"])
def test_a_malformed_setting_is_refused(text):
    with pytest.raises(ScheduleError):
        parse_setting(text)


@pytest.mark.parametrize(
    ("dims", "said"), [({"m": 4}, "did you mean `M`"), ({"M": -1}, "-1"), ({"M": 2.5}, "2.5")]
)
def test_bad_dims_are_refused(dims, said):
    with pytest.raises(ArgumentError, match=said):
        sample("gemm").with_dims(dims)
