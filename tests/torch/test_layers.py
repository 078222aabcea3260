import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import bwgen
from bwgen.autodiff import Gradient
from bwgen.lang import load
from bwgen.torch import MLP, Linear, linear, specs
from tests.torch.layers import ACTIVATIONS, assert_near, assert_trains, expected_of, loss_of, network

BF16 = torch.bfloat16
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_transformer.py"
rarely = pytest.mark.exhaustive


def batch(device, *shape, dtype=BF16):
    return torch.randn(*shape, 16, device=device, dtype=dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_linear_layer_has_torchs_output_and_gradients(device, activation):
    layer = Linear(16, 24, activation != "relu", device, BF16, activation=activation)
    assert_trains(layer, batch(device, 2, 5))


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        ("gelu", False),
        ("silu", True),
        pytest.param("relu", True, marks=rarely),
        pytest.param("gelu_tanh", False, marks=rarely),
    ],
)
def test_an_mlp_has_torchs_output_and_gradients(device, activation, gated):
    assert_trains(MLP(16, 24, 8, True, device, BF16, activation=activation, gated=gated), batch(device, 10))


@rarely
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float16, 2e-3)])
def test_layers_keep_the_accuracy_of_their_type(device, dtype, error):
    assert_trains(network(device, dtype), batch(device, 10, dtype=dtype), error=error)


def test_a_linear_layer_takes_the_state_and_the_shapes_that_torchs_does(device):
    theirs, ours = (kind(16, 24, device=device, dtype=BF16) for kind in (torch.nn.Linear, Linear))
    ours.load_state_dict(theirs.state_dict())

    with torch.inference_mode():
        for x in (batch(device), batch(device, 0), batch(device, 3, 2).transpose(0, 1)):
            assert_near([ours(x)], [theirs(x).double()])
    assert_trains(ours, batch(device, 0))
    assert ours.to("meta")(batch("meta", 3)).shape == (3, 24)


def test_the_preactivation_can_be_returned_and_differentiated(device):
    x, weight = batch(device, 10), batch(device, 24).requires_grad_()
    exact = weight.detach().double().requires_grad_()

    y, pre = linear(x, weight, activation="silu", return_preactivation=True)
    loss_of(y + 2 * pre).backward()

    product = F.linear(x.double(), exact)
    loss_of(F.silu(product) + 2 * product).backward()
    assert_near([y, pre, weight.grad], [F.silu(product), product, exact.grad])


def test_frozen_parameters_get_no_gradient(device):
    model = network(device)
    model[0].weight.requires_grad_(False)
    model[1].up.requires_grad_(False)
    assert_trains(model, batch(device, 10))


@pytest.mark.parametrize("accumulated", [(), ("gate", "up", "down")], ids=["returned", "accumulated"])
def test_an_mlp_is_two_products_forward_and_four_backward_with_no_other_pass(accumulated):
    gradient = Gradient(load(specs.mlp(BF16, [("gate", BF16), ("up", BF16)], "silu", BF16)))
    dims = {"M": 16384, "N": 4096, "K": 1024, "D": 1024}
    for text, count in (gradient.forward, 2), (gradient.backward(["y"], {}, accumulated), 4):
        passes = bwgen.compile(text, dims=dims).passes
        assert [each.family for each in passes] == ["gemm"] * count
    written = [{tensor.name for tensor in each.spec.tensors if tensor.role != "in"} for each in passes]
    assert {"grad_gate", "grad_gate_bias", "grad_up", "grad_up_bias"} in written


def test_the_first_releases_gradient_specs_are_still_there():
    texts = specs.input_grad(BF16, BF16, True), specs.hidden_grad(BF16, "silu", True)
    texts += (specs.weight_grad(BF16, torch.float32, BF16, True),)
    assert [" ".join(tensor.name for tensor in load(text).tensors) for text in texts] == [
        "dy weight earlier dx",
        "dy weight pre up dpre dup",
        "dy x dw db",
    ]


def test_under_autocast_outputs_are_bf16_and_gradients_have_their_parameters_type(device):
    model = network(device, torch.float32)

    def mixed(x):
        with torch.autocast(device, BF16):
            y = model(x)
        assert y.dtype == BF16
        return y

    assert_trains(model, batch(device, 10, dtype=torch.float32), mixed)
    grad = model[0].weight.grad
    assert not torch.equal(grad, grad.bfloat16().float()), "it was rounded to bf16 on the way"


def test_fused_accumulation_adds_into_the_gradient_in_the_kernel(device):
    model, batches = network(device, fuse_grad_accum=True), [batch(device, 10), batch(device, 10)]
    loss_of(model(batches[0])).backward()
    loss, arrived = loss_of(model(batches[1])), []
    torch.autograd.graph.get_gradient_edge(model[1].up.weight).node.register_prehook(arrived.extend)

    loss.backward()

    assert arrived == [None]
    assert_near([parameter.grad for parameter in model.parameters()], expected_of(model, *batches)[2])


@pytest.mark.parametrize(
    ("device", "dtype", "rows", "columns", "order"),
    [
        ("cpu", BF16, 24, 19, "padded rows"),
        *(
            pytest.param("cuda", dtype, *shape, order, marks=pytest.mark.gpu)
            for dtype in (BF16, torch.float32)
            for shape in ((1, 19), (24, 19), (19, 24), (19, 1))
            for order in ("rows", "padded rows", "padded columns")
        ),
    ],
)
def test_fused_accumulation_into_a_bucket_leaves_its_neighbours_alone(device, dtype, rows, columns, order):
    layer = Linear(columns, rows, False, device, dtype, fuse_grad_accum=True)
    strides = {"rows": (columns, 1), "padded rows": (32, 1), "padded columns": (1, 32)}[order]
    bucket = torch.full((1024,), 7, device=device, dtype=dtype)
    expected, arrived = bucket.clone(), []
    layer.weight.grad = bucket.as_strided((rows, columns), strides, 64)
    x, dy = (torch.randint(-2, 3, (16, length), device=device).to(dtype) for length in (columns, rows))
    expected.as_strided((rows, columns), strides, 64).add_(dy.T @ x)
    y = layer(x)
    torch.autograd.graph.get_gradient_edge(layer.weight).node.register_prehook(arrived.extend)

    y.backward(dy)

    assert arrived == [None] and torch.equal(bucket, expected)


def test_fused_accumulation_leaves_the_gradient_alone_when_autograd_would(device):
    layer, x = Linear(16, 24, True, device, BF16, fuse_grad_accum=True), batch(device, 10).requires_grad_()
    layer.weight.grad = torch.zeros_like(layer.weight)
    expected, hooked = expected_of(layer, x)[2][:1], []

    torch.autograd.grad(loss_of(layer(x)), x)
    loss_of(layer(x)).backward(inputs=[x])
    assert_near(torch.autograd.grad(loss_of(layer(x)), layer.weight), expected)
    assert not layer.weight.grad.any()

    layer.weight.register_hook(hooked.append)
    loss_of(layer(x)).backward()
    assert_near([*hooked, layer.weight.grad], expected * 2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=rarely)])
def test_layers_compile_to_one_graph_under_autocast_with_any_batch_size(device, backend):
    model = network(device, torch.float32, fuse_grad_accum=True)

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def compiled(x):
        with torch.autocast(device, BF16):
            return model(x)

    assert_trains(model, batch(device, 2, 5, dtype=torch.float32), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains(model, batch(device, 3, 4, dtype=torch.float32), compiled)


def test_what_a_layer_cannot_do_is_an_error_that_says_so(device):
    x, weight = batch(device, 10), batch(device, 24).requires_grad_()

    with pytest.raises(bwgen.ArgumentError, match="`gelu`"):
        Linear(16, 24, activation="GELU ")
    with pytest.raises(bwgen.ArgumentError, match="`weight` holds float32"):
        linear(x, weight.float())
    with pytest.raises(bwgen.ArgumentError, match=r"torch\.float64"):
        linear(x.double(), weight.double())
    with pytest.raises(bwgen.Error, match="no second derivative"):
        torch.autograd.grad(linear(x, weight).sum(), weight, create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_a_whole_training_step_replays_from_a_cuda_graph(fuse):
    model, x, graph = network("cuda", fuse_grad_accum=fuse), batch("cuda", 3000), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss_of(model(x)).backward()
    with torch.cuda.graph(graph):
        loss_of(model(x)).backward()
    model.zero_grad(set_to_none=False)

    batches = [batch("cuda", 3000), batch("cuda", 3000)]
    for each in batches:
        x.copy_(each)
        graph.replay()

    assert_near([parameter.grad for parameter in model.parameters()], expected_of(model, *batches)[2])


@pytest.mark.gpu
def test_layers_run_under_the_cuda_graphs_of_torch_compile():
    model = network("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_trains(model, batch("cuda", 3000), compiled)


@pytest.mark.parametrize(
    "arguments", [pytest.param(["--tiny"], marks=rarely), pytest.param([], marks=pytest.mark.gpu)]
)
def test_the_example_transformer_follows_torch_nn(arguments):
    assert runpy.run_path(EXAMPLE)["main"](arguments) == 0
