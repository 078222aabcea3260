"""The functions of the language by name, and what to say to a name that is none."""

from __future__ import annotations

from bwgen.diagnostics import closest, listed
from bwgen.isa.formats import FORMATS
from bwgen.lang.declarations import absent_type

FLOAT_FUNCTIONS = (
    *("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "gelu", "gelu_tanh", "silu"),
    *("relu_grad", "gelu_grad", "gelu_tanh_grad", "silu_grad"),
    *("exp2", "log2", "sin", "cos", "softplus"),
)
ROUNDINGS = ("round", "floor", "ceil")
REDUCTIONS = ("sum", "max", "min", "mean", "logsumexp", "argmax")
ARITIES = {
    **dict.fromkeys(("where", "clamp"), 3),
    **dict.fromkeys(("maximum", "minimum"), 2),
    **dict.fromkeys(("abs", "relu", *ROUNDINGS, *FLOAT_FUNCTIONS), 1),
}
EXAMPLES = {
    **{name: f"{name}(n, h[m, n])" for name in (*REDUCTIONS, "softmax")},
    "sum": "sum(k, a[m, k] * b[n, k])",
    "group": "group(m, ends)",
    "where": "where(condition, x, y)",
    "clamp": "clamp(x, low, high)",
    "uniform": "uniform(seed, m, n)",
}
_FAMILIAR = {
    "swish": "silu",
    "ln": "log",
    "select": "where",
    "clip": "clamp",
    "rint": "round",
    "rand": "uniform",
    "random": "uniform",
    "amax": "max",
    "amin": "min",
    "avg": "mean",
    "lse": "logsumexp",
}
_INSTEAD = {
    "pow": "write `x ** 2`",
    "square": "write `x ** 2`",
    "mod": "write `x % y`",
    "dropout": "write `where(uniform(seed, m, n) < p, 0, x / (1 - p))`",
    "argmin": "write `argmax(n, -h[m, n])`",
    "log_softmax": "write `h[m, n] - logsumexp(c, h[m, c])`",
    "var": "write `mean(n, (h[m, n] - mean(c, h[m, c])) ** 2)`",
    "cumsum": "write `sum(c, where(c <= n, h[m, c], 0))`",
}


def instead_of(word: str) -> str:
    if instead := _INSTEAD.get(word) or absent_type(word):
        return instead
    if near := _FAMILIAR.get(word) or closest(word, [*ARITIES, *EXAMPLES, *FORMATS]):
        return f"did you mean `{near}`?"
    return f"write it with {listed(ARITIES)}"
