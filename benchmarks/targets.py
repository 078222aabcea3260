"""What each figure should reach. A ratio is the peer's time over bwgen's."""

from statistics import geometric_mean

PRODUCT_SUITES = ("dense", "layouts", "decode", "gelu", "swiglu", "fp8", "f32", "experts", "host", "unseen")
GPU_SUITES = (*PRODUCT_SUITES, "layers", "weights", "attention", "cliffs")
OTHER_SUITES = ("compile", "simulator", "instructions")

MEANS = {"dense": 1.03, "decode": 1.08, "unseen": 1.06}
MEANS |= {"attention dense": 1.02, "attention dense_grad": 1.0, "attention paged": 1.0}
_RATIOS = {  # by group or by case, then by peer
    "dense": {"cuBLAS": 0.97},
    "layouts": {"cuBLAS": 0.98},
    "decode": {"cuBLAS": 1.0},
    "gelu": {"cuBLASLt": 1.05},
    "swiglu": {"eager": 1.2, "torch.compile": 1.0},
    "fp8": {"_scaled_mm": 1.0},
    "bf16x9": {"cuBLAS": 1.25},
    "bf16x6": {"cuBLAS": 1.8},
    "experts": {"_grouped_mm": 1.2},
    "cliffs": {"torch": 0.9},
    "fp8 by blocks 4096x4096x4096": {"_scaled_mm by blocks": 1.0},
    "hunt": {"torch": 0.9},
    "host": {"F.linear": 1.0},
    "bound launch": {"F.linear": 3.0},
    "attention dense": {"cuDNN": 0.95},
    "attention flex": {"FlexAttention": 1.4},
    "attention dense_grad": {"cuDNN": 0.92},
    "attention flex_grad": {"FlexAttention": 1.3},
    "attention varlen": {"varlen_attn": 1.8},
    "attention paged": {"cuDNN": 0.95},
    "attention uneven": {"even lengths": 0.91},
    "attention fp8": {"bwgen in bf16": 1.5},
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
        "linear_cross_entropy 8192x128256x2048": 1.0,
        "moe_mlp 65536x768x2048": 1.3,
        "moe_mlp_grad 65536x768x2048": 1.25,
        "expert_grad 1536x2048x65536": 1.0,
    }.items()
}
_BY_ROWS = {4: (2.8, 2.8, 2.0, 1.0, 0.92), 8: (1.75, 1.75, 1.5, 1.0, 0.92)}  # for weights of so many bits
_RATIOS |= {
    f"{kind} {rows}x{shape}": {"cuBLAS": least}
    | ({"_weight_int4pack_mm": 1.0} if (kind, rows) == ("w4a16", 1) else {})
    for kind, bits in (("w4a16", 4), ("mxfp4", 4), ("w8a16", 8))
    for rows, least in zip((1, 16, 64, 256, 4096), _BY_ROWS[bits], strict=True)
    for shape in ("14336x4096", "4096x14336", "6144x4096")
}
_RATIOS |= {f"mxfp4_experts {rows}x5760x2880": {"_grouped_mm": x} for rows, x in ((64, 2.5), (16384, 0.85))}
# The most that bwgen's error may be, as a multiple of the first peer's.
_ERRORS = {"fp8": 1.02, "f32": 1.0}
# Of cases that have no peer.
RATES = {"latent 16 heads": ("terabytes_per_second", 2.7), "latent 128 heads": ("tflops", 560)}


def group(row):
    """Its suite, and for attention the first word of its case too."""
    return f"attention {row['case'].split()[0]}" if row["suite"] == "attention" else row["suite"]


def ratios(row):
    return _RATIOS.get(row["case"]) or _RATIOS.get(group(row), {})


def compares_errors(row):
    return row["suite"] in _ERRORS and bool(row.get("peer_errors"))


def bounded_row(case, value, unit, most):
    return {"case": case, "value": value, "unit": unit, "most": most}


def is_met(row):
    if "failure" in row or row.get("spill_bytes"):
        return False
    if "value" in row:
        return row["most"] is None or row["value"] <= row["most"]
    if row["case"] in RATES:
        rate, least = RATES[row["case"]]
        return row[rate] >= least
    if compares_errors(row) and row["error"] > _ERRORS[row["suite"]] * next(
        iter(row["peer_errors"].values())
    ):
        return False
    return all(row["ratios"].get(peer, 0) >= least for peer, least in ratios(row).items())


def means(rows):
    """The geometric mean of each group that has a target for it, and in which nothing failed."""
    found = {
        name: [row.get("ratios", {}).get(peer) for row in rows if group(row) == name]
        for name in MEANS
        for peer in ["cuDNN" if name.startswith("attention") else "cuBLAS"]
    }
    return {name: geometric_mean(values) for name, values in found.items() if values and all(values)}
