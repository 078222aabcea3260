"""The first release's functions of `bwgen.torch.specs` that nothing calls now: layers use `bwgen.grad`."""

from __future__ import annotations

_TYPES = {"torch.bfloat16": "bf16", "torch.float16": "f16", "torch.float32": "f32"}
_BACK = "in dy: {0}[M, K]; in weight: {0}[K, N]; let dh[m, n] = sum(k, dy[m, k] * weight[k, n])"


def _kernel(name: str, *lines: str) -> str:
    return "\n  ".join([f"kernel {name} {{", "dim M = 256, N = 256, K = 256", *filter(None, lines)]) + "\n}\n"


def input_grad(dtype: object, result: object, adds: bool) -> str:
    own = _TYPES[str(result)]
    return _kernel(
        "input_grad",
        _BACK.format(_TYPES[str(dtype)]),
        f"in earlier: {own}[M, N]" * adds,
        f"out dx: {own}[M, N]; dx[m, n] = dh[m, n]" + " + earlier[m, n]" * adds,
    )


def hidden_grad(dtype: object, activation: str, gated: bool) -> str:
    own = _TYPES[str(dtype)]
    return _kernel(
        "hidden_grad",
        _BACK.format(own),
        f"in pre: {own}[M, N]" + f"; in up: {own}[M, N]" * gated,
        f"out dpre: {own}[M, N]; dpre[m, n] = dh[m, n] * {activation}_grad(pre[m, n])"
        + " * up[m, n]" * gated,
        f"out dup: {own}[M, N]; dup[m, n] = dh[m, n] * {activation}(pre[m, n])" * gated,
    )


def weight_grad(dtype: object, weight: object, bias: object, accumulates: bool) -> str:
    return _kernel(
        "weight_grad",
        "in dy: {0}[K, M]; in x: {0}[K, N]".format(_TYPES[str(dtype)]),
        f"{'inout' if accumulates else 'out'} dw: {_TYPES[str(weight)]}[M, N]",
        "dw[m, n] = sum(k, dy[k, m] * x[k, n])" + " + dw[m, n]" * accumulates,
        f"out db: {_TYPES[str(bias)]}[M]; db[m] = sum(k, dy[k, m])" if bias else "",
    )
