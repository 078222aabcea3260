"""The host's time for one small call with torch tensors, beside `F.linear`. It needs a GPU.

    python benchmarks/host.py

Each side makes a burst of calls that fits the driver's queue, so the GPU's own time is not counted. The sides
alternate, and a ratio is the median over the rounds of `F.linear`'s time over bwgen's. A split sum
also needs a workspace, which takes longer to find on a stream that is not the default one.
"""

import itertools
import statistics
import time

import torch
import torch.nn.functional as F

import bwgen.torch

SIZE, BURST, ROUNDS, INPUT_SETS = 128, 200, 50, 16
TARGETS = {"kernel(a, b)": 1.0, "kernel(a, b), new addresses": 1.0, "bound launch": 3.0}
TARGETS |= {"linear(a, b)": 1.0, "operator(a, b)": 1.0}


def microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) / BURST * 1e6


def measure(schedule=None):
    """For each way of calling, its median time in microseconds and its ratio."""
    kernel = bwgen.build(bwgen.sample("gemm"), device="gpu", schedule=schedule)
    pairs = [tuple(torch.randn(2, SIZE, SIZE, device="cuda").bfloat16()) for _ in range(INPUT_SETS)]
    (a, b), rotation = pairs[0], itertools.cycle(pairs)
    launch, operator = kernel.bind(a, b), bwgen.torch.operator(bwgen.sample("gemm"), schedule=schedule)
    for result in kernel(a, b), launch(), operator(a, b), bwgen.torch.linear(a, b):
        torch.testing.assert_close(result, F.linear(a, b))
    sides = {
        "F.linear": lambda: F.linear(a, b),
        "kernel(a, b)": lambda: kernel(a, b),
        "kernel(a, b), new addresses": lambda: kernel(*next(rotation)),
        "bound launch": launch,
        "linear(a, b)": lambda: bwgen.torch.linear(a, b),
        "operator(a, b)": lambda: operator(a, b),
    }
    rounds = [{name: microseconds(call) for name, call in sides.items()} for _ in range(ROUNDS)]
    return {
        name: (
            statistics.median(times[name] for times in rounds),
            statistics.median(times["F.linear"] / times[name] for times in rounds),
        )
        for name in sides
    }


def new_sizes():
    """The median time in microseconds of a call whose M is new, once the kernels that it needs exist."""
    a, b = torch.randn(2, 4096, SIZE, device="cuda").bfloat16()
    b, rows, figures = b[:SIZE], range(2048, 4096, 7), {}
    for name in ("planned", "after warm_up", "compile_in_background"):
        kernel = bwgen.build(bwgen.sample("gemm"), device="gpu", dims={"N": SIZE, "K": SIZE})
        bwgen.compile_in_background(name == "compile_in_background")
        kernel.warm_up(M=rows if name == "after warm_up" else [m + 1 for m in rows])
        times = []
        for x in [a[:m] for m in rows]:
            start = time.perf_counter()
            result = kernel(x, b)
            times.append((time.perf_counter() - start) * 1e6)
            torch.testing.assert_close(result, F.linear(x, b))
        figures[name] = statistics.median(times)
    return figures


def show(figures, targets):
    for name, (spent, ratio) in figures.items():
        target = f" (target {targets[name]})" if name in targets else ""
        print(f"  {name:30}{spent:6.1f} µs  {ratio:5.2f}{target}")


def main():
    print(f"host time of one bf16 {SIZE}³ call on {torch.cuda.get_device_name()}")
    show(measure(), TARGETS)
    for stream, name in ((None, "the default stream"), (torch.cuda.Stream(), "another stream")):
        print(f"with a split sum, on {name}")
        with torch.cuda.stream(stream):
            show(measure({"split_k": 2, "tile": (64, 64, 64)}), {})
    print("with a size not seen before (target 100 µs)")
    for name, spent in new_sizes().items():
        print(f"  {name:30}{spent:6.1f} µs")


if __name__ == "__main__":
    main()
