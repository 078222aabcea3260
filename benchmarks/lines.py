"""Rows as short lines of text."""

from benchmarks import targets

_USUAL = {
    "cta_group": 1,
    "cluster": (1, 1),
    "accumulators": 1,
    "swizzle": 128,
    "scheduler": "static",
    "split_k": 1,
}
_USUAL |= {"raster": 8, "a_source": "smem", "promote_every": 0, "swap": 0, "slice": 64}
_DECODING = ("attention paged", "attention uneven", "attention latent")


def schedule_text(keys):
    """Without the keys that have their usual value."""
    keys = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    return " ".join(
        f"{key}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}".removeprefix("tile=")
        for key, value in keys.items()
        if value != _USUAL.get(key) and key != "edge"
    )


def rate_text(row):
    if targets.group(row) in _DECODING:
        return f"{row['terabytes_per_second']:.2f} TB/s, {row['tflops']:,.0f} TFLOP/s"
    if row["suite"] == "attention":
        return f"{row['tflops']:,.0f} TFLOP/s"
    if row["suite"] == "decode" or row.get("tflops") == 0 or " 16x" in row["case"]:
        return f"{row['terabytes_per_second']:.2f} TB/s"
    return f"{row['tflops']:,.0f} TFLOP/s" if "tflops" in row else ""


def peer_errors_text(row):
    return ", ".join(f"{peer} {error:.2e}" for peer, error in row["peer_errors"].items())


def _mark(met):
    return " " if met else "!"


def line(row):
    head = f"{_mark(targets.is_met(row))} {row['suite']:7} {row['case']:15} "
    if "failure" in row:
        return f"{head} FAILED {row['failure']} {schedule_text(row.get('asked', {}))}"
    if "value" in row:
        used = (
            f", {row['registers']} registers, {row['spill_bytes']} bytes spilt" if "registers" in row else ""
        )
        most = "" if row["most"] is None else f" (at most {row['most']:g})"
        return f"{head} {row['value']:.3g} {row['unit']}{most}{used}"
    wanted = targets.ratios(row)
    shows_errors = targets.compares_errors(row) or row["suite"] == "attention"
    parts = [
        f"{row['seconds'] * 1e6:7.1f} µs {rate_text(row):>13}",
        *(
            f"{ratio:.3f} {peer}" + (f" ({wanted[peer]})" if peer in wanted else "")
            for peer, ratio in row["ratios"].items()
        ),
        *(f"{peer} FAILED {text}" for peer, text in row.get("peer_failures", {}).items()),
        f"error {row['error']:.2e}, {peer_errors_text(row)}" if shows_errors else "",
        "+".join(row["passes"]) if row["suite"] in ("layers", "attention", "cliffs", "hunt") else "",
        schedule_text(row.get("schedule", {})),
    ]
    return head + "  ".join(filter(None, parts))


def mean_lines(rows):
    return [
        f"{_mark(mean >= targets.MEANS[suite])} {suite}: geometric mean {mean:.3f} ({targets.MEANS[suite]})"
        for suite, mean in targets.means(rows).items()
    ]
