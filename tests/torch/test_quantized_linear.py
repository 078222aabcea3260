import copy

import pytest
import torch

import bwgen.torch
from bwgen import formats
from tests.torch.layers import assert_near, loss_of

ROWS, LENGTH = 24, 96


def assert_applies(layer, weight, dtype, device):
    x = torch.randn(2, 3, LENGTH, device=device).to(dtype).requires_grad_()
    exact, bias = (each.detach().double().requires_grad_() for each in (x, layer.bias))
    y, expected = layer(x), exact @ weight.double().T + bias
    grads = torch.autograd.grad(loss_of(y), [x, layer.bias])
    assert y.dtype == dtype
    assert_near([y, *grads], [expected, *torch.autograd.grad(loss_of(expected), [exact, bias])])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)])
def test_a_checkpoints_layer_with_reordered_groups_gives_its_weights_product(dtype, device):
    codes, zeros = torch.randint(16, (ROWS, LENGTH)), torch.randint(16, (ROWS, 3))
    scales, group_of = (torch.rand(ROWS, 3) + 0.5).half(), torch.randperm(LENGTH) // 32

    def words(nibbles):
        return (nibbles.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()

    q = formats.from_gptq(words(codes).T, words(zeros.T), scales.T, group_of, v2=True)
    layer = copy.deepcopy(bwgen.torch.QuantizedLinear(q, torch.randn(ROWS))).to(device)
    assert_applies(layer, ((codes - zeros[:, group_of]) * scales[:, group_of]).to(device), dtype, device)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "block"), [("int4", 64), ("fp8", None), ("mxfp4", None), ("mxfp8_e5m2", None)]
)
def test_what_quantize_makes_survives_a_cast_and_compiles(name, block, device):
    weight = torch.tensor([-4.0, -2, 0, 1, 2, 4], device=device)[torch.randint(6, (ROWS, LENGTH))]
    weight[:, ::32] = 6 if "mx" in name else 7  # so that each format holds these weights exactly
    weight *= 2.0 ** torch.randint(-3, 3, (ROWS, 1), device=device)
    q = formats.quantize(weight, name, block=block)
    layer = bwgen.torch.QuantizedLinear(q, torch.randn(ROWS, device=device), block=block).bfloat16()
    assert_applies(torch.compile(layer, fullgraph=True, backend="aot_eager"), weight, torch.bfloat16, device)


@pytest.mark.parametrize(
    ("name", "options", "message"), [("int4", {"block": 32}, "each `block` of 128"), ("nvfp4", {}, "nvfp4")]
)
def test_weights_that_it_would_misread_are_refused(name, options, message):
    with pytest.raises(bwgen.ArgumentError, match=message):
        bwgen.torch.QuantizedLinear(formats.quantize(torch.ones(ROWS, LENGTH), name, **options))
