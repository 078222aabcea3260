"""What each figure should reach. A ratio is the peer's time over bwgen's."""

from statistics import geometric_mean

PRODUCT_SUITES = ("dense", "layouts", "decode", "gelu", "swiglu", "fp8", "f32", "experts", "host", "unseen")
GPU_SUITES = (*PRODUCT_SUITES, "layers")
OTHER_SUITES = ("compile", "simulator", "instructions")

MEANS = {"dense": 1.03, "decode": 1.08, "unseen": 1.0}
_RATIOS = {  # by suite or by case, then by peer
    "dense": {"cuBLAS": 0.97},
    "layouts": {"cuBLAS": 0.98},
    "decode": {"cuBLAS": 1.0},
    "gelu": {"cuBLASLt": 1.05},
    "swiglu": {"eager": 1.2, "torch.compile": 1.0},
    "fp8": {"_scaled_mm": 1.0},
    "bf16x9": {"cuBLAS": 1.25},
    "bf16x6": {"cuBLAS": 1.8},
    "experts": {"_grouped_mm": 1.2},
    "host": {"F.linear": 1.0},
    "bound launch": {"F.linear": 3.0},
}
_RATIOS |= {
    case: {"torch.compile": least}
    for case, least in {
        "norm_linear 8192x6144x4096": 1.03,
        "norm_linear 16x6144x4096": 1.1,
        "rope_cache 8192x6144x4096": 1.12,
        "rope_cache 16x6144x4096": 1.1,
        "lora 8192x6144x4096": 1.2,
        "lora 16x6144x4096": 1.25,
        "swiglu_mxfp8 8192x14336x4096": 1.03,
        "layer_norm 32768x4096": 0.98,
        "cross_entropy 8192x128256x2048": 1.1,
        "moe_mlp 65536x768x2048": 1.3,
        "expert_grad 1536x2048x65536": 1.0,
    }.items()
}
# The most that bwgen's error may be, as a multiple of the first peer's.
_ERRORS = {"fp8": 1.02, "f32": 1.0}


def ratios(row):
    return _RATIOS.get(row["case"]) or _RATIOS.get(row["suite"], {})


def compares_errors(row):
    return row["suite"] in _ERRORS and bool(row.get("peer_errors"))


def bounded_row(case, value, unit, most):
    return {"case": case, "value": value, "unit": unit, "most": most}


def is_met(row):
    if "failure" in row or row.get("spill_bytes"):
        return False
    if "value" in row:
        return row["most"] is None or row["value"] <= row["most"]
    if compares_errors(row) and row["error"] > _ERRORS[row["suite"]] * next(
        iter(row["peer_errors"].values())
    ):
        return False
    return all(row["ratios"].get(peer, 0) >= least for peer, least in ratios(row).items())


def means(rows):
    """The geometric mean of each suite that has a target for it, and in which nothing failed."""
    found = {
        suite: [row.get("ratios", {}).get("cuBLAS") for row in rows if row["suite"] == suite]
        for suite in MEANS
    }
    return {suite: geometric_mean(values) for suite, values in found.items() if values and all(values)}
