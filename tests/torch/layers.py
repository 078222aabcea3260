"""bwgen's layers beside the same mathematics in torch's own operations."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

import bwgen.torch

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
BF16_ERROR = 0.012  # of a norm: a few roundings, of 2^-9 each at most


def plain(module, x):
    if isinstance(module, torch.nn.Sequential):
        for layer in module:
            x = plain(layer, x)
        return x
    activation = ACTIVATIONS[module.activation]
    if isinstance(module, bwgen.torch.Linear):
        return activation(F.linear(x, module.weight, module.bias))
    up = plain(module.up, x)
    return plain(module.down, activation(plain(module.gate, x)) * up if module.gate else activation(up))


def network(device, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    first = bwgen.torch.Linear(16, 16, activation="gelu", **options)
    second = bwgen.torch.MLP(16, 24, activation="silu", gated=True, **options)
    return torch.nn.Sequential(first, second).to(device, dtype)


def loss_of(y):
    return (y.double() * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)).sum()


def expected_of(module, *batches):
    """In float64: the last output, the last input's gradient, and the parameters' over all the batches."""
    exact = copy.deepcopy(module).double()
    exact.zero_grad()
    for x in batches:
        x = x.detach().double().requires_grad_()
        loss_of(y := plain(exact, x)).backward()
    return y, x.grad, [parameter.grad for parameter in exact.parameters()]


def assert_near(results, expected, error=BF16_ERROR):
    for result, wanted in zip(results, expected, strict=True):
        assert (result is None) == (wanted is None)
        if wanted is not None:
            assert result.shape == wanted.shape
            assert (result.double() - wanted).norm() <= error * wanted.norm()


def assert_trains(module, x, call=None, error=BF16_ERROR):
    """`call` is the module under some wrapper."""
    y, dx, grads = expected_of(module, x)
    module.zero_grad()
    x = x.detach().requires_grad_()
    loss_of(result := (call or module)(x)).backward()
    assert_near([result, x.grad, *(each.grad for each in module.parameters())], [y, dx, *grads], error)
