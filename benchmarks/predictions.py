"""Sets each prediction against a measurement on this GPU. None of these cases was used to fit a constant.

    python -m benchmarks.predictions [TEXT ...]

The measured bound is memory where a kernel moves its tensors at over 70% of DRAM's rate, the tensor cores
where they work for over 80% of what the power limit allows, and else the threads or the launch.
"""

import sys
from statistics import median

import bwgen
from benchmarks.budgets import spec_of
from bwgen.budget import jobs, predict
from bwgen.budget.chips import TENSOR_CORES, chip_of
from bwgen.budget.limits import DRAM
from bwgen.reference.examples import example_inputs
from bwgen.signature import extent

CASES = (
    "gemm M=6144 N=5120 K=3072",
    "attention B=2 H=32 G=8 S=8192 T=8192 D=128",
    "layer_norm M=16384 N=8192",
    "attention_backward B=4 H=16 G=16 S=4096 T=4096 D=128",
    "paged B=128 H=64 G=8 T=2048 Pages=16384",
    "gemm M=32 N=14336 K=4096",
    "layer_norm M=65536 N=768",
    "fp8_blockwise M=8192 N=2048 K=7168",
    "swiglu_mxfp8 M=8192 N=4096 K=2048",
    "attention B=4 H=8 G=8 S=4096 T=4096 D=256",
    "layer_norm M=2048 N=2048",
    "linear_gelu M=16384 N=3072 K=768",
    "varlen B=20 H=16 S=32768 T=32768",
    "cross_entropy M=4096 V=32000 K=2048",
    "expert_grad T=4096 M=16384 N=1536 K=2048 E=32",
    "block_sparse H=16 S=8192",
    "rope_cache M=8192 H=32 K=4096 Slots=8192",
    "lora M=4096 N=4096 K=4096",
    "norm_linear M=16 N=6144 K=4096",
    "gemm M=65536 N=256 K=256",
    "attention B=8 H=16 G=16 S=2048 T=2048 D=64",
    "gemm_pair L=8 M=2048 N=2048 K=1024",
    "fp8_rowwise M=8192 N=8192 K=2048",
    "gemm M=768 N=3072 K=768",
)
_NEAR_DRAM, _NEAR_POWER = 0.7, 0.8


def parsed(case):
    name, *sizes = case.split()
    spec = spec_of(name)
    return spec, spec.with_dims({dim: int(size) for dim, size in (each.split("=") for each in sizes)})


def steering(spec, dims):
    """The integers, which are the same for the prediction and the measurement."""
    return example_inputs(spec, dims, only=[each.name for each in spec.tensors if not _is_drawn(each)])


def _is_drawn(tensor):
    return bool(tensor.shape) and (tensor.format.is_float or tensor.format.name == "i8")


def measured(card, case):
    import torch

    from bwgen.measure.tensors import bytes_of, uploaded
    from bwgen.measure.timing import Effort, compare, rotation

    spec, dims = parsed(case)
    given = uploaded(steering(spec, dims), card.device)

    def drawn(tensor):
        values = torch.randn([extent(size, dims) for size in tensor.shape], device=card.device)
        return (values if tensor.format.is_float else 40 * values).to(getattr(torch, tensor.dtype_name))

    def inputs():
        return given | {
            each.name: drawn(each) for each in spec.tensors if each.role != "out" and _is_drawn(each)
        }

    kernel = bwgen.build(spec, card.target.name, dims=dims)
    return compare(card, {case: kernel}, rotation(card, inputs, bytes_of), Effort(10, 0.01, 0.15)).seconds(
        case
    )


def _kind(is_memory, is_tensor):
    return "memory" if is_memory else TENSOR_CORES if is_tensor else "threads or launch"


def compared(case, arch, seconds):
    """Its family, the error, and whether the bound is named rightly."""
    spec, dims = parsed(case)
    compiled = bwgen.compile(spec, arch, dims=dims)
    budgets, chip = predict(compiled, inputs=steering(spec, dims)), chip_of(compiled.target)
    predicted, main = (
        sum(each.seconds for each in budgets.values()),
        max(budgets, key=lambda k: budgets[k].seconds),
    )
    moving = chip.dram_byte * sum(job.read_bytes + job.written_bytes for job in jobs(compiled).values())
    multiplying = sum(b.limits.get(TENSOR_CORES, 0) * b.tiles * b.filled for b in budgets.values())
    hot = chip.cycle + chip.hot_cycle
    truth = _kind(moving > _NEAR_DRAM * seconds * 1e9, multiplying * hot > _NEAR_POWER * seconds * 1e9)
    bound = budgets[main].bound if budgets[main].overhead < predicted / 2 else "the launch"
    error = predicted / seconds - 1
    print(
        f"{case:54} predicted {predicted * 1e6:7.1f} µs, measured {seconds * 1e6:7.1f} ({error:+4.0%}); "
        f"predicted bound: {bound}; measured: {truth}",
        flush=True,
    )
    return main.family, abs(error), truth == _kind(bound == DRAM, bound == TENSOR_CORES)


def summarise(rows):
    for family in (*dict.fromkeys(row[0] for row in rows), "all"):
        _, errors, named = zip(*(row for row in rows if family in (row[0], "all")), strict=True)
        print(
            f"{family}: median error {median(errors):.1%}, worst {max(errors):.0%}; "
            f"the bound is right in {sum(named)} of {len(named)}"
        )


def main():
    from bwgen.measure.card import Card

    card = Card()
    print(card.name)
    chosen = [case for case in CASES if any(text in case for text in sys.argv[1:] or [""])]
    summarise([compared(case, card.target.name, measured(card, case)) for case in chosen])


if __name__ == "__main__":
    main()
