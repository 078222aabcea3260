"""Every sample's predicted time on a B200, and what bounds it. It needs no GPU, and measures nothing.

    python -m benchmarks.budgets [--cutlass] [TEXT ...]

It takes the cases whose names hold one of the texts. `--cutlass` adds CUTLASS's kernel for the same job,
under the same rules; building those needs what `tests/witnesses/run` does. A line that misses its target
starts with `!`.
"""

import argparse

import bwgen
from bwgen.budget import predict
from bwgen.budget.limits import MEMORY
from bwgen.lang import load
from bwgen.runtime.samples import samples

_LEAST_USE = 0.9  # of the tensor cores, at 8192³
_TIE = 1.01
_SHAPES = {"8192³": (8192, 8192, 8192), "K=1024": (8192, 8192, 1024), "M=16": (16, 8192, 8192)}
# The dims that are M, N and K, where they have other names. Of a sparse product, A is the weights.
_AXES = {
    "weight_grad": "NKT",
    "expert_grad": "NKM",
    "cross_entropy": "MVK",
    "moe_mlp": "MIK",
    "rope_cache": "M_K",
}
_HEADS = {"B": 4, "H": 16, "G": 16, "S": 4096, "T": 4096, "D": 128}
_OTHERS = {
    "attention": _HEADS,
    "attention_backward": _HEADS,
    "block_sparse": {"H": 16, "S": 8192},
    "chain": {"M": 65536, "I": 4096},
    "fp8_attention": {"H": 16, "S": 16384},
    "latent": {"B": 128, "T": 4096, "Pages": 8192},
    "layer_norm": {"M": 32768, "N": 4096},
    "paged": {"B": 128, "H": 64, "G": 8, "T": 2048, "Pages": 16384},
    "varlen": {"B": 20, "H": 16, "S": 32768, "T": 32768},
    "window_sinks": {"B": 2, "H": 64, "S": 8192},
}


def spec_of(name):
    if name.endswith("_backward"):
        return load(bwgen.grad(samples()[name.removesuffix("_backward")])[1])
    return load(samples()[name])


def cases():
    for name in sorted({*samples(), *_OTHERS}):
        if name in _OTHERS:
            yield name, "", _OTHERS[name]
            continue
        spec = spec_of(name)
        axes = _AXES.get(name, "NMK" if any(tensor.sparse for tensor in spec.tensors) else "MNK")
        for shape, sizes in _SHAPES.items():
            dims = {"T": sizes[0], "H": 64, "Slots": 8192} | dict(zip(axes, sizes, strict=True))
            yield name, shape, {dim: size for dim, size in dims.items() if dim in spec.dims}


def text_of(budget):
    needs = sorted(budget.needs.items(), key=lambda entry: -entry[1])[:4]
    steps = ", ".join(f"{what.removeprefix('the ')} {cycles / budget.steps:,.0f}" for what, cycles in needs)
    return f"{budget.seconds * 1e6:8.1f} µs  tensor cores {budget.tensor_use:4.0%}  a step's cycles: {steps}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="*", default=[""])
    parser.add_argument("--cutlass", action="store_true")
    options = parser.parse_args()
    print("Predictions for a B200. Of a sample with several passes, each line is the one that takes longest.")
    for name, shape, dims in cases():
        if not any(text in f"{name} {shape}" for text in options.texts):
            continue
        budgets = predict(bwgen.compile(spec_of(name), "sm_100a", dims=dims)).values()
        ours, theirs = max(budgets, key=lambda budget: budget.seconds), None
        if options.cutlass and shape != "M=16":
            from benchmarks import cutlass

            theirs = cutlass.budget_of(name, _SHAPES.get(shape))
        misses = (shape == "8192³" and ours.tensor_use < _LEAST_USE) or (
            shape == "M=16" and ours.bound not in MEMORY
        )
        misses |= bool(theirs and ours.seconds > _TIE * theirs.seconds)
        print(f"{' !'[misses]} {name:18} {shape:6} {text_of(ours)}", flush=True)
        if theirs:
            print(f"  {'  CUTLASS':25} {text_of(theirs)}", flush=True)


if __name__ == "__main__":
    main()
