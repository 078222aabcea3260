"""Plain products in the formats and layouts that no sample has, so that `selftest` reaches those too."""

from __future__ import annotations


def _product(a: str, b: str, scale: str = "", block: int = 0, *, how: str = "", result: str = "f32") -> str:
    """`how` has any of: sparse, blocked, mn (both operands are MN-major), tf32 and f16 (the accumulator)."""
    words = how.split()
    name = "_".join(filter(None, (a, b, scale and f"{scale}per{block}", *words, result * (result != "f32"))))
    lines = ["dim M = 264, N = 272, K = 512"]
    lines += ["precision = tf32"] * ("tf32" in words) + ["accumulate = f16"] * ("f16" in words)
    factors = []
    for tensor, format, row in (("a", a, "m"), ("b", b, "n")):
        place = f"k, {row}" if "mn" in words else f"{row}, k"
        lines.append(
            f"in {tensor}: {format}[{place.upper()}]" + " sparse" * ("sparse" in words and row == "m")
        )
        factors.append(f"{tensor}[{place}]")
        if scale:
            lines.append(
                f"in s{tensor}: {scale}[{row.upper()}, K / {block}]" + " blocked" * ("blocked" in words)
            )
            factors.append(f"s{tensor}[{row}, k / {block}]")
    lines += [f"out d: {result}[M, N]", f"d[m, n] = sum(k, {' * '.join(factors)})"]
    return "\n".join((f"kernel {name} {{", *(f"  {line}" for line in lines), "}"))


_ONE, _PAIR = "tile=128x128x{} cta_group=1", "tile=256x128x{} cta_group=2"

# Each is a spec and its settings.
ANYWHERE = (
    (_product("f32", "f32", how="tf32"), ""),
    (_product("f32", "f32", how="tf32"), "a_source={near}"),
    (_product("f32", "f32", how="mn tf32"), ""),
    (_product("u8", "u8", result="i32"), ""),
    (_product("f16", "f16", how="f16", result="f16"), ""),
    (_product("e5m2", "e4m3", how="f16"), ""),
    (_product("e4m3", "e5m2", how="mn"), ""),
    (_product("u8", "i8", how="mn", result="i32"), ""),
    (_product("i8", "u8", result="i32"), "a_source={near}"),
    (_product("bf16", "e4m3"), "swap=0"),
    (_product("e3m2", "f16"), ""),
    (_product("i8", "bf16"), "a_source=smem"),
)
BLACKWELL = (
    (_product("e3m2", "e2m3"), _ONE.format(128) + " a_source=tmem"),
    (_product("e2m1", "e3m2"), _ONE.format(128) + " a_source=tmem"),
    (_product("e2m3", "e2m1"), _PAIR.format(128) + " a_source=tmem"),
    (_product("e2m1", "e4m3"), _PAIR.format(128) + " a_source=tmem"),
    (_product("f16", "f16"), "tile=64x64x64 cta_group=1 a_source=tmem"),
    (_product("f32", "f32", how="tf32"), "tile=128x128x32 cta_group=2 a_source=tmem"),
    (_product("e2m1", "e2m1", "e8m0", 32, how="blocked"), _PAIR.format(256)),
    (_product("e2m1", "e2m1", "e8m0", 32), _ONE.format(256) + " a_source=tmem"),
    (_product("e2m1", "e2m1", "e8m0", 16, how="blocked"), _ONE.format(256) + " a_source=tmem"),
    (_product("e2m1", "e2m1", "e4m3", 16), "tile=128x128x256 cta_group=2"),
    (_product("e2m3", "e2m1", "e8m0", 32, how="blocked"), _ONE.format(128) + " a_source=tmem"),
    (_product("e5m2", "e3m2", "e8m0", 32, how="blocked"), "tile=128x128x128 cta_group=2"),
    (_product("e4m3", "e4m3", "e8m0", 128, how="mn"), ""),
    (_product("f32", "f32", how="sparse tf32"), ""),
    (_product("e4m3", "e4m3", how="sparse"), _ONE.format(128) + " a_source=tmem"),
    (_product("i8", "i8", how="sparse", result="i32"), ""),
    (_product("e4m3", "e4m3", "e8m0", 64, how="sparse blocked"), _PAIR.format(256)),
    (_product("e2m1", "e2m1", "e8m0", 64, how="sparse blocked"), _ONE.format(256)),
    (_product("e2m1", "e2m1", "e8m0", 32, how="sparse blocked"), _PAIR.format(256)),
)
