"""Writes the pickles of the installed version, given torch: `python write_pickles.py FOLDER`."""

import lzma
import pickle
import sys
from pathlib import Path

import bwgen

SCHEDULE = {"raster": 3}
KERNELS = {  # a sample, its target and its sizes
    "gemm": ("sm_90a", {"M": 24, "N": 40, "K": 36}),
    "weight_grad": ("sm_90a", {"T": 40, "N": 24, "K": 32}),
    "fast_f32": ("sm_90a", {"M": 8, "N": 17, "K": 32}),
    "moe": ("sm_100a", {"T": 16, "M": 24, "N": 40, "K": 64}),
    "mxfp8": ("sm_100a", {"M": 24, "N": 40, "K": 128}),
    "sparse": ("sm_100a", {"M": 24, "N": 40, "K": 128}),
}


def kernels():
    """Each as it is when new, and once it has been used and holds more."""
    for name, (arch, dims) in KERNELS.items():
        text = bwgen.sample(name).read_text()
        kernel, compiled = (
            bwgen.build(text, arch, "sim", SCHEDULE, dims),
            bwgen.compile(text, arch, SCHEDULE, dims),
        )
        yield f"new {name}", pickle.dumps((kernel, compiled))
        _ = kernel(), compiled.cuda
        yield f"used {name}", pickle.dumps((kernel, compiled))


def layers():
    import torch

    import bwgen.torch

    torch.manual_seed(0)
    network = torch.nn.Sequential(
        bwgen.torch.Linear(16, 16, activation="gelu"), bwgen.torch.MLP(16, 8, gated=True)
    ).bfloat16()
    x = torch.randn(4, 16).bfloat16()
    with torch.no_grad():
        yield "network", pickle.dumps((network, x, network(x)))
    if "__reduce__" in vars(bwgen.torch.Operator):  # the first release could not pickle one
        yield (
            "operator",
            pickle.dumps(bwgen.torch.operator(bwgen.sample("gemm").read_text(), "sm_90a", "sim")),
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for group in (kernels, layers):
        (folder / f"{group.__name__}.xz").write_bytes(lzma.compress(pickle.dumps(dict(group()))))
