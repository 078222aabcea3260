"""Patched models beside the stock ones."""

import copy
import inspect
import logging
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch

import bwgen.torch
from tests.torch.layers import assert_near

transformers = pytest.importorskip("transformers")

from tests.torch.models import (  # noqa: E402
    CONFIGS,
    MODEL_ERROR,
    assert_trains_alike,
    batch,
    patched,
    step,
    stock,
)

exhaustive = pytest.mark.exhaustive


def sampled(names, default=()):
    return [pytest.param(name, marks=() if name in default else exhaustive) for name in names]


def kernels_in(specs):
    return {re.match(r"kernel (\w+)", text)[1] for text in specs}


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.parametrize("family", sampled(CONFIGS, ["llama"]))
def test_a_padded_batch_trains_as_in_the_stock_model(family, device):
    theirs = stock(family, device)
    with bwgen.torch.record_specs() as specs:
        assert_trains_alike(patched(theirs), theirs, batch(device))
    experts = {"gpt_oss": {"clamped_moe"}}.get(
        family, {"moe"} if "moe" in family or "mix" in family else set()
    )
    assert kernels_in(specs) >= {"qkv", "linear", "attention", "rms_norm", "rotary", *experts}


@pytest.mark.parametrize("family", sampled(CONFIGS, ["llama"]))
def test_an_adapter_that_is_added_afterwards_trains_as_in_the_stock_model(family, device):
    theirs = stock(family, device)
    targets = ["q_proj", "v_proj"] + ["up_proj"] * ("num_experts_per_tok" not in CONFIGS[family])
    ours, theirs = (with_lora(model, target_modules=targets) for model in (patched(theirs), theirs))
    theirs.load_state_dict(ours.state_dict())
    assert_trains_alike(ours, theirs, batch(device))


@exhaustive
def test_a_model_that_has_an_adapter_is_patched_and_merges(device):
    theirs = with_lora(stock("llama", device), target_modules="all-linear")
    ours, tokens = patched(theirs), batch(device)["input_ids"]
    assert_trains_alike(ours, theirs, batch(device))
    with torch.no_grad():
        assert_near([ours.merge_and_unload()(tokens).logits], [theirs(tokens).logits], MODEL_ERROR)


@exhaustive
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_sequences_that_are_packed_into_a_row_do_not_see_each_other(family, device):
    positions = torch.tensor([[*range(7), *range(5)], [*range(2), 0, *range(9)]], device=device)
    inputs = batch(device, padded=False) | {"position_ids": positions, "use_cache": False}
    theirs = stock(family, device)
    with bwgen.torch.record_specs() as specs:
        assert_trains_alike(patched(theirs), theirs, inputs)
    assert not any("mask" in text for text in specs)


@exhaustive
@pytest.mark.parametrize("changes", [{"use_bidirectional_attention": True}, {"is_causal": False}])
def test_a_mask_that_is_not_causal_holds(changes, device):
    theirs = stock("gemma3_text", device, **changes)
    assert_trains_alike(patched(theirs), theirs, batch(device))


@exhaustive
def test_a_mask_of_four_axes_is_added_to_the_scores(device):
    theirs = stock("llama", device)
    inputs = batch(device, padded=False) | {"attention_mask": torch.randn(2, 1, 12, 12, device=device)}
    assert_trains_alike(patched(theirs), theirs, inputs)


@exhaustive
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_float32_weights_train_under_autocast_with_checkpoints(family, device):
    theirs = stock(family, device)
    ours = patched(theirs, torch.float32)
    ours.gradient_checkpointing_enable()
    assert_trains_alike(ours, theirs, batch(device), torch.autocast(device, torch.bfloat16)(ours))


@exhaustive
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_a_float32_model_keeps_its_precision(family, device):
    theirs = stock(family, device)
    assert_near(step(patched(theirs, torch.float32), batch(device)), step(theirs, batch(device)), 1e-4)


def generated(model, device, **options):
    """The logits of three tokens after prompts that are padded on the left. The tokens are forced."""
    inputs = batch(device)
    inputs["attention_mask"][1] = 1
    output = model.eval().generate(
        inputs["input_ids"][:, :7],
        attention_mask=inputs["attention_mask"][:, :7],
        max_new_tokens=3,
        prefix_allowed_tokens_fn=lambda row, tokens: [10 + row + len(tokens)],
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return list(output.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", sampled(["llama", "mistral", "gemma2", "gpt_oss"]))
def test_generate_gives_the_stock_logits(family, cache, device):
    theirs = stock(family, device, output_router_logits=False)
    results = generated(patched(theirs), device, cache_implementation=cache)
    assert_near(results, generated(theirs, device), MODEL_ERROR)


@exhaustive
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_compiles_whole_with_a_static_cache(family, device):
    theirs = stock(family, device)
    ours = patched(theirs)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    assert_near(
        generated(ours, device, cache_implementation="static"), generated(theirs, device), MODEL_ERROR
    )


@exhaustive
@pytest.mark.parametrize(
    ("family", "padded", "options"),
    [
        ("llama", True, {}),
        ("llama", False, {"backend": "aot_eager", "dynamic": True}),
        ("qwen3_moe", True, {"backend": "aot_eager"}),
        ("gpt_oss", False, {"backend": "aot_eager"}),
    ],
)
def test_a_training_step_compiles_whole(family, padded, options, device):
    theirs = stock(family, device, use_cache=False, output_router_logits=False)
    ours = patched(theirs)
    assert_trains_alike(ours, theirs, batch(device, padded), torch.compile(ours, fullgraph=True, **options))


@exhaustive
def test_every_hook_is_called_as_in_the_stock_model(device):
    def calls(model):
        seen = []
        for name, module in model.named_modules():
            module.register_forward_hook(lambda *_, name=name: seen.append(name))
        step(model, batch(device))
        return seen

    theirs = stock("llama", device)
    assert calls(patched(theirs)) == calls(theirs)


@exhaustive
def test_a_model_under_accelerates_hooks_is_patched_and_keeps_another_attention():
    hooks, model = pytest.importorskip("accelerate.hooks"), stock("llama", "cpu")
    model.config._attn_implementation = "flash_attention_2"
    norm = hooks.add_hook_to_module(model.model.norm, hooks.ModelHook())
    bwgen.torch.patch(model)
    with bwgen.torch.record_specs() as specs:
        norm(torch.ones(2, 64))
    assert kernels_in(specs) == {"rms_norm"} and model.config._attn_implementation == "flash_attention_2"


@exhaustive
def test_attention_weights_are_returned_on_request(device):
    theirs, inputs = stock("mistral", device), batch(device, padded=False) | {"output_attentions": True}
    assert_near(patched(theirs)(**inputs).attentions, theirs(**inputs).attentions, MODEL_ERROR)


@exhaustive
def test_the_loss_takes_a_trainers_arguments_and_stores_logits_only_outside_training(device):
    theirs, inputs = stock("llama", device), batch(device, padded=False)
    shifted = {"num_items_in_batch": torch.tensor(7), "shift_labels": inputs["labels"].flip(1)}
    assert_trains_alike(ours := patched(theirs), theirs, inputs | shifted)
    assert ours(**inputs).logits is None and ours(**inputs, return_dict=False)[0].ndim == 0
    for model in (ours.eval(), patched(theirs, loss=False).train()):
        assert_near([model(**inputs).logits], [theirs(**inputs).logits], MODEL_ERROR)


@exhaustive
def test_fsdp_shards_a_patched_model(device):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    theirs, inputs = stock("llama", device), batch(device)
    ours = patched(theirs)
    expected = step(copy.deepcopy(ours), inputs)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh(device, (1,))
        for module in (*ours.model.layers, ours):
            fully_shard(module, mesh=mesh)
        with bwgen.torch.record_specs() as specs:
            loss, *grads = step(ours, inputs)
    finally:
        torch.distributed.destroy_process_group()
    assert_near([loss, *(grad.to_local() for grad in grads)], expected)
    assert kernels_in(specs) >= {"attention", "rms_norm", "rotary", "mlp"}


@exhaustive
def test_the_example_times_a_step_and_a_token(capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "patch_llama.py")
    example["main"](["step", "token", "--tiny"])
    assert len(re.findall(r"^(step|token) .* ms .* ms", capsys.readouterr().out, re.MULTILINE)) == 2


@pytest.mark.parametrize("copied", sampled([copy.deepcopy, pickle.loads], [copy.deepcopy]))
def test_a_copy_is_patched_and_has_its_own_weights(copied):
    ours = patched(stock("llama", "cpu"))
    twin = copied(pickle.dumps(ours) if copied is pickle.loads else ours)
    twin.model.norm.weight.data.zero_()
    with bwgen.torch.record_specs() as specs:
        assert not twin.model.norm(torch.ones(2, 12, 64, dtype=torch.bfloat16)).any()
    assert kernels_in(specs) == {"rms_norm"} and ours.model.norm.weight.all()


def test_state_signatures_and_other_models_are_untouched(tmp_path):
    model, other = stock("llama", "cpu"), stock("llama", "cpu")
    before = dict(model.named_parameters()), [*model.state_dict()], inspect.signature(model.forward)
    assert bwgen.torch.patch(model, background=False) is model and not bwgen.compile_in_background(False)
    assert bwgen.torch.patch(model) is model and bwgen.compile_in_background(False)
    assert (dict(model.named_parameters()), [*model.state_dict()], inspect.signature(model.forward)) == before
    model.save_pretrained(tmp_path)
    assert "bwgen" not in (tmp_path / "config.json").read_text()
    with bwgen.torch.record_specs() as specs:
        other(**batch("cpu"))
    assert specs == []


def test_it_logs_what_it_changed_and_leaves_what_it_does_not_know(caplog):
    model = stock("llama", "cpu")
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("LlamaMLP", (type(mlp),), {"forward": lambda self, x: x})
    with caplog.at_level(logging.INFO, "bwgen"):
        for each in (model, model, torch.nn.Linear(2, 2)):
            bwgen.torch.patch(each)
    first, again, unknown = caplog.messages
    assert "LlamaRMSNorm's norm (3)" in first and "LlamaModel's attention (1)" in first and "MLP" not in first
    assert "nothing more" in again and "recognises nothing in this Linear" in unknown
    with pytest.raises(bwgen.ArgumentError, match="takes a model, not a str"):
        bwgen.torch.patch("meta-llama/Llama-3.2-1B")
