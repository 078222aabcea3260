"""SmolLM2's first layers, with their trained weights. Run with `-m checkpoint`: it downloads 270 MB."""

import copy

import pytest
import torch

import bwgen.torch
from bwgen import formats

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.checkpoint

NAME, LAYERS, BLOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 64


@pytest.fixture
def model(device):
    layers = {} if device == "cuda" else {"num_hidden_layers": LAYERS}
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, **layers).to(device)


@torch.no_grad()
def logits_of(model):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("The capital of France is the city of")
    return model(torch.tensor([tokens.input_ids], device=model.device)).logits.double()


def assert_within_bf16s_error(ours, stock):
    """No further from the model in float64 than twice as far as the stock model in bfloat16."""
    exact = logits_of(copy.deepcopy(stock).double())
    own, usual = ((logits_of(each) - exact).norm() / exact.norm() for each in (ours, stock))
    print(f"error {own:.4f}, and the stock model's {usual:.4f}")
    assert own <= 2 * usual < 0.1


def test_patched_it_gives_the_stock_logits(model):
    with bwgen.torch.record_specs() as specs:
        assert_within_bf16s_error(bwgen.torch.patch(copy.deepcopy(model)), model)
    assert {text.split()[1] for text in specs} == {"rms_norm", "rotary", "attention", "mlp"}


def test_with_weights_of_4_bits_it_gives_the_logits_of_those_weights(model):
    ours = bwgen.torch.patch(copy.deepcopy(model))
    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            q = formats.quantize(layer.weight.detach(), "int4", block=BLOCK)
            ours.model.set_submodule(name, bwgen.torch.QuantizedLinear(q, block=BLOCK))
            nibbles = torch.stack([q.values << 4, q.values], 2).flatten(1).view(torch.int8) >> 4
            layer.weight.data = nibbles * q.scales.repeat_interleave(BLOCK, 1)
    assert_within_bf16s_error(ours, model)
