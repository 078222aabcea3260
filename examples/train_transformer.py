"""Train a small transformer twice from the same start, on torch.nn's layers and on bwgen's, and compare.

    python examples/train_transformer.py            # on a GPU
    python examples/train_transformer.py --tiny     # anywhere: without a GPU, the kernels are simulated

The task needs no data set: each sequence is a few random tokens repeated, which attention learns to continue.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import bwgen.torch


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    vocabulary: int
    length: int
    batch: int  # sequences in each of the parts whose gradients a step adds up
    parts: int
    steps: int


SMALL = Shape(
    layers=4, width=1024, hidden=4096, heads=8, vocabulary=1024, length=512, batch=32, parts=2, steps=60
)
TINY = Shape(layers=1, width=32, hidden=64, heads=2, vocabulary=32, length=16, batch=2, parts=2, steps=2)
TOLERANCE = 0.03  # both sides round activations to bf16, at different points


class TorchMLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(width, hidden),
            nn.Linear(width, hidden),
            nn.Linear(hidden, width),
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def bwgen_linear(inputs, outputs):
    return bwgen.torch.Linear(inputs, outputs, fuse_grad_accum=True)


def bwgen_mlp(width, hidden):
    return bwgen.torch.MLP(width, hidden, activation="silu", gated=True, fuse_grad_accum=True)


class Block(nn.Module):
    def __init__(self, shape, linear, mlp):
        super().__init__()
        self.heads = shape.heads
        self.before_attention, self.before_mlp = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)
        self.qkv, self.mix = linear(shape.width, 3 * shape.width), linear(shape.width, shape.width)
        self.mlp = mlp(shape.width, shape.hidden)

    def forward(self, x):
        qkv = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Transformer(nn.Module):
    def __init__(self, shape, linear, mlp):
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.randn(shape.length, shape.width))
        self.blocks = nn.Sequential(*(Block(shape, linear, mlp) for _ in range(shape.layers)))
        self.norm, self.head = nn.LayerNorm(shape.width), linear(shape.width, shape.vocabulary)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))


def sequences(shape, device):
    """Some tokens are far more likely than others, so there is something to learn from the first step."""
    motifs = (torch.rand(shape.parts, shape.batch, 8, device=device) ** 4 * shape.vocabulary).long()
    return motifs.repeat(1, 1, shape.length // 8 + 1)[..., : shape.length + 1]


def step(model, optimizer, parts):
    """One update. It returns the loss and the seconds taken, and leaves the gradients in place."""
    start = time.perf_counter()
    optimizer.zero_grad()
    total = 0
    for tokens in parts:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()) / len(parts)
        loss.backward()
        total += loss.detach()
    optimizer.step()
    return total.item(), time.perf_counter() - start


def gradient_difference(ours, theirs):
    """The largest relative difference of any parameter's gradient."""
    expected = dict(theirs.named_parameters())
    pairs = ((parameter.grad, expected[name].grad) for name, parameter in ours.named_parameters())
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="a model small enough for the simulator")
    shape = TINY if parser.parse_args(arguments).tiny else SMALL
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and shape is not TINY:
        parser.error("there is no GPU; add --tiny to train in the simulator")

    torch.manual_seed(0)
    theirs = Transformer(shape, nn.Linear, TorchMLP).to(device)
    ours = Transformer(shape, bwgen_linear, bwgen_mlp).to(device)
    ours.load_state_dict(theirs.state_dict())
    runs = [(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)) for model in (theirs, ours)]

    print("step  torch.nn  bwgen")
    history = []
    for number in range(shape.steps):
        parts = sequences(shape, device)
        (their_loss, their_time), (our_loss, our_time) = (step(*run, parts) for run in runs)
        history.append((abs(our_loss - their_loss) / their_loss, their_time, our_time))
        if number == 0:
            gradients = gradient_difference(ours, theirs)
        if number % 10 == 0 or number == shape.steps - 1:
            print(f"{number:4}  {their_loss:8.4f}  {our_loss:.4f}")

    drift, their_times, our_times = zip(*history, strict=True)
    print(f"first gradients differ by at most {gradients:.2%}, and losses by at most {max(drift):.2%}")
    if device == "cuda":
        card = torch.cuda.get_device_name()
        their_time, our_time = (1e3 * statistics.median(times) for times in (their_times, our_times))
        print(f"median step on {card}: torch.nn {their_time:.1f} ms, bwgen {our_time:.1f} ms")
    return 0 if all(difference < TOLERANCE for difference in (gradients, *drift)) else 1


if __name__ == "__main__":
    sys.exit(main())
