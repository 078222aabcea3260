"""An MLP whose layers are hooked, wrapped or replaced does what calling them does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

from bwgen.torch import MLP, Linear
from tests.torch.layers import ACTIVATIONS, assert_near, expected_of, loss_of, network

BF16 = torch.bfloat16
rarely = pytest.mark.exhaustive


class Adapter(torch.nn.Module):
    """As PEFT's LoRA does, it shows its layer's weight and bias as its own."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.a = torch.nn.Parameter(torch.randn(4, layer.in_features).to(layer.weight) / 4)
        self.b = torch.nn.Parameter(torch.randn(layer.out_features, 4).to(layer.weight) / 4)

    weight = property(lambda self: self.base_layer.weight)
    bias = property(lambda self: self.base_layer.bias)

    def forward(self, x):
        return self.base_layer(x) + x @ self.a.T @ self.b.T


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(torch.Tensor):
    """As a quantized weight does, it stands for other values than those it holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return F.linear(args[0], 2 * args[1], *args[2:])


def doubled(module, *values):
    """A hook of any kind, for the layers of `changed`."""
    if not hasattr(module, "marked"):
        return None
    return 2 * values[-1] if isinstance(values[-1], torch.Tensor) else (2 * values[0][0],)


def with_forward(layer):
    layer.forward = lambda x: 2 * Linear.forward(layer, x)
    return layer


def with_activation(layer):
    layer.activation = "gelu"
    return layer


HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
CHANGES = {
    **{
        hook: lambda layer, hook=hook: getattr(layer, f"register_{hook}")(doubled) and layer for hook in HOOKS
    },
    "adapter": Adapter,
    "subclass": lambda layer: Doubled(16, 16).to(layer.weight),
    "forward": with_forward,
    "activation": with_activation,
    "parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", torch.nn.Tanh()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "replacement": lambda layer: torch.nn.Tanh(),
    "checkpoint": checkpoint_wrapper,
}


def changed(device, name, change, **options):
    torch.manual_seed(0)
    model = MLP(16, 16, 16, True, device, BF16, **({"activation": "silu", "gated": True} | options))
    getattr(model, name).marked = True
    setattr(model, name, change(getattr(model, name)))
    with torch.no_grad():  # as a step of training does, which leaves a pruned weight stale
        for parameter in model.parameters():
            parameter *= 1.5
    return model


def layer_by_layer(model, x):
    activation = ACTIVATIONS[model.activation]
    return model.down(activation(model.gate(x)) * model.up(x) if model.gate else activation(model.up(x)))


def assert_calls_its_layers(model, device, call=None, error=0):
    x, results = torch.randn(10, 16, device=device, dtype=BF16, requires_grad=True), []
    for each in (model if call is None else call, lambda x: layer_by_layer(model, x)):
        y = each(x)
        results.append([y, *torch.autograd.grad(loss_of(y), [x, *model.parameters()])])
    assert_near(*results, error)


def is_fused(model, x):
    """Whether one node of the graph takes the input and all the parameters."""
    y = model(x)  # whose node lives only as long as it does
    return len(y.grad_fn.next_functions) == 1 + len([*model.parameters()])


@pytest.mark.parametrize(
    ("change", "name"), [(change, ("gate", "up", "down")[index % 3]) for index, change in enumerate(CHANGES)]
)
def test_an_mlp_calls_its_layers_when_one_is_not_plain(device, change, name):
    assert_calls_its_layers(changed(device, name, CHANGES[change]), device)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_an_mlp_that_calls_its_layers_applies_its_activation_between_them(device, activation):
    assert_calls_its_layers(changed(device, "up", Adapter, activation=activation, gated=False), device)


def test_a_weight_of_a_tensor_subclass_multiplies_in_its_own_way(device):
    model, x = network(device), torch.randn(10, 16, device=device, dtype=BF16)
    expected = expected_of(model, x)[0]
    for layer in (model[0], model[1].gate):
        layer.weight = torch.nn.Parameter((layer.weight / 2).as_subclass(Halved))

    assert_near([model(x)], [expected])


def test_torchs_own_linear_is_plain_and_a_removed_parametrization_leaves_a_layer_so(device):
    model = changed(device, "up", CHANGES["parametrization"])
    model.down = torch.nn.Linear(16, 16, device=device, dtype=BF16)
    parametrize.remove_parametrizations(model.up, "weight")
    assert is_fused(model, torch.ones(10, 16, device=device, dtype=BF16))


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_on_every_module_sees_the_layers_until_it_is_removed(device, hook, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # torch never resets it
    model = changed(device, "up", lambda layer: layer)
    with getattr(every_module, f"register_module_{hook}")(doubled):
        assert_calls_its_layers(model, device)
    assert is_fused(model, torch.ones(10, 16, device=device, dtype=BF16))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(change, marks=() if change in ("adapter", "forward_hook", "forward") else rarely)
        for change in CHANGES
        if "backward" not in change  # which torch.compile cannot put in one graph, for any module
    ],
)
def test_a_compiled_mlp_calls_its_layers_too(device, change):
    model = changed(device, "up", CHANGES[change])
    assert_calls_its_layers(model, device, torch.compile(model, fullgraph=True, backend="aot_eager"), 0.01)


@pytest.mark.parametrize("built", [True, False])
def test_layers_that_are_called_still_accumulate_in_the_kernel(device, built):
    model = changed(device, "up", checkpoint_wrapper, fuse_grad_accum=built)
    if not built:
        model.fuse_grad_accum = True
    batches, arrived = torch.randn(2, 10, 16, device=device, dtype=BF16), []
    loss_of(model(batches[0])).backward()
    loss = loss_of(model(batches[1]))
    for layer in model.children():
        torch.autograd.graph.get_gradient_edge(layer.weight).node.register_prehook(arrived.extend)

    loss.backward()

    assert arrived == [None] * 3
    expected = expected_of(changed(device, "up", lambda layer: layer), *batches)[2]
    assert_near([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.parametrize(
    ("marks", "activation", "warns"),
    [
        (["adapter_layer_names"], "gelu", True),
        (["adapter_layer_names"], None, False),
        (["adapter_layer_names", "parameter_name"], "gelu", False),
        ([], "gelu", False),
    ],
)
def test_only_a_peft_wrapper_that_adds_after_an_activation_warns(marks, activation, warns, recwarn):
    wrapper = type("Wrapper", (Adapter,), dict.fromkeys(marks, ()))
    wrapper(Linear(16, 16, activation=activation))
    assert any("after the activation" in str(each.message) for each in recwarn) == warns


def test_pefts_lora_trains_and_merges_as_on_torchs_layers(device):
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(Linear(16, 16, activation="gelu"), MLP(16, 24, gated=True)).to(device, BF16)
    x = torch.randn(10, 16, device=device, dtype=BF16)
    with pytest.warns(UserWarning, match="target_parameters"):
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear"))
    targets = {"target_modules": ["gate", "up", "down"], "target_parameters": ["0.weight"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))
    adapters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]

    y = adapted(x)

    first = model[0].base_layer
    hidden = F.gelu(F.linear(x, first.weight + model[0].get_delta_weight("default"), first.bias))
    expected = layer_by_layer(model[1], hidden)
    grads = [torch.autograd.grad(loss_of(each), adapters) for each in (y, expected)]
    assert len(adapters) == 8
    assert_near([y, *grads[0]], [expected, *grads[1]], 0.03)
    merged = adapted.merge_and_unload()
    assert_near([merged(x)], [y], 0.03)
    assert is_fused(merged[1], x.requires_grad_())
