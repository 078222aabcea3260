"""Time transformers' Llama, at the size of Llama-3.2-1B with random weights, stock and patched.

    python examples/patch_llama.py                  # on a GPU: every row
    python examples/patch_llama.py step --profile   # some rows, with each side's slowest kernels
    python examples/patch_llama.py step --tiny      # anywhere: without a GPU, the kernels are simulated

A step is a forward and a backward pass. A token's time is that of a generation, less that of its first token,
over the other tokens; in eager mode, each prompt has a length that is new. The sides alternate, and a time is
the median of the rounds. It fails if the two losses differ by more than bf16 explains.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass

import torch
import transformers
from torch.profiler import DeviceType, ProfilerActivity, profile

import bwgen.torch


@dataclass(frozen=True)
class Shape:
    config: dict
    batch: tuple[int, int]
    prompt: int
    tokens: int
    rounds: int


def sizes(vocabulary, width, hidden, layers, heads, shared_heads):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
    }


FULL = Shape(sizes(128256, 2048, 8192, 16, 32, 8), batch=(4, 2048), prompt=128, tokens=33, rounds=5)
TINY = Shape(sizes(96, 64, 48, 1, 2, 1), batch=(2, 12), prompt=4, tokens=3, rounds=1)
ROWS = ("step", "compiled-step", "token", "compiled-token")
TOLERANCE = 0.003
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def milliseconds(work):
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return (time.perf_counter() - start) * 1e3


def kernel_times(work):
    """In milliseconds, by name. A kernel that starts early counts from the end of the one before."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        milliseconds(work)
    events = (event for event in profiled.events() if event.device_type == DeviceType.CUDA)
    times, busy_until = Counter(), 0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, busy_until = max(event.time_range.start, busy_until), max(event.time_range.end, busy_until)
        times[event.name] += (busy_until - start) / 1e3
    return times


class Steps:
    def __init__(self, model, shape, tokens, compiles):
        self.model, self.tokens = model.train(), tokens
        self.forward = torch.compile(model) if compiles else model

    def step(self):
        self.model.zero_grad()
        self.loss = self.forward(input_ids=self.tokens, labels=self.tokens).loss
        self.loss.backward()

    def time(self):
        return milliseconds(self.step)

    def kernels(self):
        return kernel_times(self.step)


class Tokens:
    """With a static cache, `generate` compiles the model itself, and replays it as a CUDA graph."""

    def __init__(self, model, shape, tokens, compiles):
        self.model, self.tokens, self.count = model.eval(), tokens.flatten()[None], shape.tokens
        self.options = {"cache_implementation": "static"} if compiles else {}
        self.lengths = itertools.count(shape.prompt, 0 if compiles else shape.tokens)

    def generations(self):
        prompt = self.tokens[:, : next(self.lengths)]
        return [
            lambda count=count: self.model.generate(prompt, max_new_tokens=count, **self.options)
            for count in (self.count, 1)
        ]

    def time(self):
        whole, first = map(milliseconds, self.generations())
        return (whole - first) / (self.count - 1)

    def kernels(self):
        whole, first = map(kernel_times, self.generations())
        return {name: (spent - first.get(name, 0)) / (self.count - 1) for name, spent in whole.items()}


def show(title, stock, patched):
    print(f"{title:30}{stock:9.2f} ms {patched:9.2f} ms {stock / patched:7.2f}", flush=True)


def compare(row, models, shape, tokens, profiles):
    torch.compiler.reset()
    kind = Steps if row.endswith("step") else Tokens
    sides = [kind(model, shape, tokens, row.startswith("compiled")) for model in models]
    bwgen.compile_in_background(False)  # so that the first rounds wait for their kernels
    for side in sides * min(shape.rounds, 2):
        side.time()
    bwgen.compile_in_background()
    rounds = [[side.time() for side in sides] for _ in range(shape.rounds)]
    show(row, *map(statistics.median, zip(*rounds, strict=True)))
    if DEVICE == "cuda":
        kernels = [side.kernels() for side in sides]
        show("  in GPU time", *(sum(each.values()) for each in kernels))
        for name, each in zip(("stock", "patched"), kernels if profiles else (), strict=False):
            for kernel in sorted(each, key=each.get, reverse=True)[:20]:
                print(f"    {name:8}{each[kernel]:9.3f} ms  {kernel[:80]}")
    if kind is Steps:
        stock, patched = (side.loss.item() for side in sides)
        if not abs(patched - stock) <= TOLERANCE * stock:
            sys.exit(f"the loss is {patched:.4f} when patched, and {stock:.4f} when not")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--tiny", action="store_true", help="a model that the simulator can run")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels")
    options = parser.parse_args(arguments)
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if DEVICE == "cpu" and not options.tiny:
        parser.error("without a GPU, give --tiny")
    shape = TINY if options.tiny else FULL
    config = transformers.LlamaConfig(**shape.config, tie_word_embeddings=True, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, shape.batch)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "simulated"
    models = stock, bwgen.torch.patch(copy.deepcopy(stock))
    print(f"{card:30}{'stock':>12}{'patched':>13}   ratio")
    for row in options.rows or ROWS:
        compare(row, models, shape, tokens, options.profile)


if __name__ == "__main__":
    main()
