"""An operator differentiates itself."""

import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bwgen.torch
from bwgen import formats
from bwgen.runtime.notices import notice
from bwgen.torch.flat import FlatKernel
from tests.torch.layers import assert_near, loss_of

BF16 = torch.bfloat16
rarely = pytest.mark.exhaustive

# Two outputs, a number and a saved statistic, in kernels that are quick to simulate.
NORM = """kernel scaled_norm {
  dim M = 8, N = 16
  in x: bf16[M, N]; in gain: f32[N]; in eps: f32; in skipped: i32
  out y: bf16[M, N]; out lse: f32[M]; out best: i32[M]
  y[m, n] = where(n == skipped, 0, x[m, n] * rsqrt(mean(c, x[m, c] ** 2) + eps) * gain[n])
  lse[m] = logsumexp(n, x[m, n])
  best[m] = argmax(n, x[m, n])
}"""


def norm(x, gain):
    return bwgen.torch.operator(NORM)(x, gain, 0.25, 3)[:2]


def plain_norm(x, gain):
    y = F.rms_norm(x, gain.shape, gain, 0.25)
    return y.index_fill(-1, torch.tensor(3, device=x.device), 0), x.logsumexp(-1)


def leaves(device, *shapes, dtypes=(BF16, torch.float32)):
    return [
        torch.randn(x, device=device, dtype=t).requires_grad_() for x, t in zip(shapes, dtypes, strict=False)
    ]


def gradients(function, inputs, used=slice(None)):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    wanted = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(sum(map(loss_of, outputs[used])), wanted, materialize_grads=True)


def assert_differentiates(ours, theirs, inputs, used=slice(None)):
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs
    ]
    found = gradients(ours, inputs, used)
    assert [x.dtype for x in found] == [x.dtype for x in inputs if x.requires_grad]
    assert_near(found, gradients(theirs, exact, used))


@pytest.fixture
def launched(monkeypatch):
    """The inputs and outputs of each spec that runs."""
    specs, launch = [], FlatKernel.launch

    def noted(self, flat):
        specs.append(([x.name for x in self.inputs], [x.name for x in self.outputs]))
        return launch(self, flat)

    monkeypatch.setattr(FlatKernel, "launch", noted)
    return specs


def test_an_operator_has_torchs_gradients_with_leading_axes(device):
    assert_differentiates(norm, plain_norm, leaves(device, (2, 3, 24), (24,)))


def test_only_what_is_needed_is_saved_and_computed(device, launched):
    x, gain = leaves(device, (5, 24), (24,))

    assert_differentiates(norm, plain_norm, [x, gain.detach()], slice(1, 2))
    with torch.no_grad():
        norm(x, gain)

    forward, backward, inference = launched
    assert forward[1] == ["y", "lse", "best", "rstd"] and inference[1] == ["y", "lse", "best"]
    assert backward == (["x", "lse", "grad_lse"], ["grad_x"])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=rarely)])
def test_it_compiles_to_one_graph_under_autocast_with_any_batch_size(device, backend):
    operator = bwgen.torch.operator(NORM)

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def compiled(x, gain):
        with torch.autocast(device, BF16):
            return operator(x * 2, gain, 0.25, 3)[0]

    def theirs(x, gain):
        return plain_norm(x * 2, gain)[0]

    assert_differentiates(compiled, theirs, leaves(device, (5, 24), (24,), dtypes=[torch.float32] * 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_differentiates(compiled, theirs, leaves(device, (7, 24), (24,), dtypes=[torch.float32] * 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_can_be_checkpointed(device, reentrant):
    inputs = leaves(device, (5, 24), (24,))
    sum(map(loss_of, checkpoint(norm, *inputs, use_reentrant=reentrant))).backward()
    assert all(map(torch.equal, [x.grad for x in inputs], gradients(norm, inputs)))


def test_the_bare_operator_is_differentiable_too(device):
    op = bwgen.torch.operator(NORM).op
    assert_differentiates(
        lambda x, gain: op(x, gain, 0.25, 3)[:2], plain_norm, leaves(device, (5, 24), (24,))
    )


def test_a_registered_backward_pass_wins_and_only_that_is_pickled(device):
    operator, inputs = bwgen.torch.operator(NORM, dims={"M": 3 + len(device)}), leaves(device, (5, 24), (24,))
    gradients(lambda *given: operator(*given, 0.25, 3)[0], inputs)
    assert operator.__reduce__()[2] is None and pickle.loads(pickle.dumps(operator)) is operator

    torch.library.register_autograd(operator.op, lambda ctx, y, *_: (torch.ones_like(y), None, None, None))

    for call in (
        operator,
        torch.compile(lambda *given: operator(*given), fullgraph=True, backend="aot_eager"),
    ):
        assert (torch.autograd.grad(call(*inputs, 0.25, 3)[0].sum(), inputs[0])[0] == 1).all()


def test_a_product_of_a_sparse_weight_passes_a_gradient_to_its_other_operand():
    sparse = bwgen.torch.operator(bwgen.sample("sparse"), "sm_100a", "sim")
    a, b = leaves("cpu", (8, 32), (16, 32), dtypes=[BF16] * 2)
    a = a.detach().index_fill(1, torch.arange(0, 32, 2), 0)
    compressed = formats.compress(a)
    compiled = torch.compile(lambda b: sparse(compressed, b), fullgraph=True, backend="aot_eager")

    assert_differentiates(compiled, lambda b: a.double() @ b.T, [b])

    compressed.values.requires_grad_()
    with pytest.raises(bwgen.ArgumentError, match="`a` is packed, blocked or sparse"):
        sparse(compressed, b).sum().backward()


def test_a_schedule_that_leaves_no_room_for_what_is_saved_gives_way(caplog):
    spec = bwgen.sample("swiglu")
    operator = bwgen.torch.operator(spec, "sm_90a", "sim", {"tile": (128, 128, 64), "stages": 4, "slice": 64})
    inputs = leaves("meta", (8, 16), (24, 16), (24, 16), dtypes=[BF16] * 3)

    found = torch.autograd.grad(operator(*inputs).sum(), inputs)

    assert [x.shape for x in found] == [x.shape for x in inputs] and "default schedule" in caplog.text


def test_there_is_no_second_derivative(device):
    x, gain = leaves(device, (5, 24), (24,))
    with pytest.raises(bwgen.Error, match="no second derivative"):
        torch.autograd.grad(norm(x, gain)[0].sum(), x, create_graph=True)


def test_torch_func_takes_the_first_derivative_and_no_second(device):
    inputs = leaves(device, (5, 24), (24,))
    gradient = torch.func.grad(lambda *given: sum(map(loss_of, norm(*given))), (0, 1))
    outputs, pull_back = torch.func.vjp(lambda x: norm(x, inputs[1].detach())[1], inputs[0].detach())

    assert all(map(torch.equal, gradient(*(x.detach() for x in inputs)), gradients(norm, inputs)))
    assert_near(pull_back(torch.ones_like(outputs)), [inputs[0].double().softmax(1)])
    with pytest.raises(bwgen.Error, match="no second derivative"):
        torch.func.grad(lambda *given: gradient(*given)[0].sum())(*inputs)


def test_flops_are_counted_as_torch_counts_its_own():
    def flops(function, *shapes):
        inputs = leaves("meta", *shapes, dtypes=[BF16] * 3)
        with FlopCounterMode(display=False) as training:
            gradients(function, inputs)
        with FlopCounterMode(display=False) as inference, torch.no_grad():
            function(*inputs)
        return training.get_total_flops(), inference.get_total_flops()

    shapes, gemm = [(3, 5, 320), (16, 320), (320, 16)], bwgen.torch.operator(bwgen.sample("gemm"))
    assert flops(gemm, *shapes[:2]) == flops(F.linear, *shapes[:2]) == (3 * 153600, 153600)
    assert flops(bwgen.torch.mlp, *shapes) == flops(lambda x, up, down: F.gelu(x @ up.T) @ down.T, *shapes)


def test_a_raw_kernel_says_once_that_it_gives_no_gradient(device, caplog):
    kernel, (x, gain) = bwgen.build(NORM), leaves(device, (5, 24), (24,))
    notice.cache_clear()

    def warnings():
        return [each for each in caplog.records if "will get none" in each.message]

    with caplog.at_level(logging.WARNING, "bwgen"):
        norm(x, gain)
        with torch.no_grad():
            kernel(x, gain, 0.25, 3)
        assert not warnings()
        kernel(x, gain, 0.25, 3)
        kernel(x[:4], gain, 0.25, 3)
    assert len(warnings()) == 1


def attention(q, k, v):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def cross_entropy(x, w, label):
    return F.cross_entropy(x @ w.T, label, ignore_index=-1, reduction="none")


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=rarely), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_attention_and_a_loss_have_torchs_gradients(device):
    ours = bwgen.torch.operator(bwgen.sample("attention"))
    inputs = leaves(device, (1, 4, 40, 32), (1, 2, 72, 32), (1, 2, 72, 32), dtypes=[BF16] * 3)
    assert_differentiates(ours, attention, inputs, slice(1))

    inputs = [*leaves(device, (40, 16), (99, 16), dtypes=[BF16] * 2), torch.arange(-1, 39, device=device)]
    assert_differentiates(bwgen.torch.operator(bwgen.sample("cross_entropy")), cross_entropy, inputs)


@pytest.mark.gpu
def test_a_forward_and_a_backward_pass_replay_from_a_cuda_graph():
    inputs, graph = leaves("cuda", (300, 24), (24,)), torch.cuda.CUDAGraph()
    operator = bwgen.torch.operator(NORM)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients(lambda *given: operator(*given, 0.25, 3)[:2], inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found = gradients(lambda *given: operator(*given, 0.25, 3)[:2], inputs)

    inputs[0].detach().normal_()
    graph.replay()

    assert_near(found, gradients(plain_norm, [x.detach().double().requires_grad_() for x in inputs]))
