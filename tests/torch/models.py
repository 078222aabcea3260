"""Tiny models of transformers, each as stock code in float32 and patched in bfloat16."""

import copy

import torch
import transformers

import bwgen.torch
from tests.torch.layers import BF16_ERROR, assert_near

VOCABULARY = 96
MODEL_ERROR = 0.03  # of a norm: some tens of roundings to bf16 lie between a token and its logits
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 48, "head_dim": 32}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
_SIZES |= {"initializer_range": 0.12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_WINDOW = {"sliding_window": 5}
_MIXED = _WINDOW | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# Each token takes every expert, since rounding would change a choice between two close scores.
_EXPERTS = {"num_experts_per_tok": 3, "output_router_logits": True, "router_aux_loss_coef": 0.1}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
CONFIGS = {
    "llama": {},
    "mistral": _WINDOW,
    "ministral": _MIXED,
    "mixtral": _EXPERTS | {"num_local_experts": 3},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "qwen2_moe": _QWEN_EXPERTS | _MIXED | {"shared_expert_intermediate_size": 48, "use_sliding_window": True},
    "qwen3_moe": _QWEN_EXPERTS,
    "gemma": {},
    "gemma2": _MIXED
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 48},
    "gpt_oss": _EXPERTS | _MIXED | {"num_local_experts": 3},
}


def stock(family, device, **changes):
    """Its numbers are all bf16's. Norms, biases and sinks start from constants, which would hide a fault."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter += 0.3 * torch.randn_like(parameter)
            parameter.copy_(parameter.bfloat16())
    return model.to(device)


def converted(model, dtype=torch.bfloat16):
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():  # as `from_pretrained` does, this leaves the rotary angles in f32
        parameter.data = parameter.data.to(dtype)
    return twin


def patched(model, dtype=torch.bfloat16, **options):
    return bwgen.torch.patch(converted(model, dtype), **options)


def batch(device, padded=True):
    """With `padded`, one row starts with padding and the other ends with it."""
    tokens = torch.randint(2, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(1)).to(device)
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1, -2:] = 0
    labels = tokens.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, inputs, call=None):
    """The loss, and every parameter's gradient."""
    model.train().zero_grad()
    loss = (model if call is None else call)(**inputs).loss
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def assert_trains_alike(ours, theirs, inputs, call=None):
    """Each result may be twice as far from float32's as the stock model's in bfloat16 is."""
    runs = step(ours, inputs, call), step(converted(theirs), inputs), step(theirs, inputs)
    assert_near(runs[0][:1], runs[2][:1], MODEL_ERROR / 10)
    for result, usual, exact in zip(*runs, strict=True):
        error = 0 if exact is None else (usual - exact).norm() / exact.norm()
        assert_near([result], [exact], max(2 * error, BF16_ERROR))
