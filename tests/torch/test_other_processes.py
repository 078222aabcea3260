"""What one process compiles, exports or pickles runs in another, which has never seen its specs."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bwgen.torch
from tests.torch.layers import assert_near, network

BF16 = torch.bfloat16
# All that could end a comment or a literal in Python or C++.
SPEC = """kernel twice {  # "a" \"\"\" ''' \\n */ × \\
  dim M = 16, N = 16, K = 16
  in  a: bf16[M, K]
  in  b: bf16[N, K]
  out d: bf16[M, N]
  d[m, n] = 2 * sum(k, a[m, k] * b[n, k])
}
"""


def elsewhere(function, device, folder):
    """Call a function of this file in a new process."""
    script = f"import sys, {__name__} as tests; tests.{function.__name__}(*sys.argv[1:])"
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    command = [sys.executable, "-c", script, device, folder]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=300)


def integers(device):
    return (torch.arange(256, device=device).view(16, 16) % 5 - 2).to(BF16)


def inference(x):
    return bwgen.torch.linear(x * 2, x) + torch.ops.bwgen.run(SPEC, [x + 1, x])[0] + 1


def assert_infers(compiled, x):
    product = x @ x.T
    assert torch.equal(compiled(x), 2 * product + 2 * (x + 1) @ x.T + 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_node_that_inductor_would_paste_into_a_comment_is_one_line(device, mode):
    from torch._dynamo.backends.common import aot_autograd

    lines = []

    def compiler(module, inputs):
        lines.extend(node.format_node() for node in module.graph.nodes if "bwgen" in str(node.target))
        return module

    with mode():
        compiled = torch.compile(inference, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
        assert_infers(compiled, integers(device))
    assert len(lines) == 2 and all(line.isprintable() and not {*"\"'\\"} & {*line} for line in lines)


def compile_inference(device, folder):
    is_cached = Path(folder, "inductor", "fxgraph").exists()
    with torch.no_grad():
        assert_infers(torch.compile(inference, fullgraph=True), integers(device))
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == is_cached


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inference_compiles_with_inductor_and_then_comes_from_its_cache(device, tmp_path):
    for _ in range(2):
        elsewhere(compile_inference, device, tmp_path)


def keep_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


class Backward:
    """A backward pass that holds its own operator."""

    def __init__(self, operator):
        self.operator = operator

    def __call__(self, ctx, d):
        a, b = ctx.saved_tensors
        return self.operator(d, b.T), self.operator(d.T, a.T)


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = bwgen.torch.operator(SPEC, dims={"M": 8})
        self.twice.register_autograd(Backward(self.twice), setup_context=keep_inputs)

    def forward(self, x):
        return self.twice(x, x + 1)


def test_a_copy_of_an_operator_is_the_operator():
    model = Holder()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin is not model and twin.twice is model.twice
    assert copy.copy(model.twice) is model.twice


def load_and_run(device, folder):
    x, y = torch.load(Path(folder, "results.pt"))
    for name in ("exported", "decomposed"):
        with torch.no_grad():
            assert_near([torch.export.load(Path(folder, f"{name}.pt2")).module()(x)], [y.double()], 0)

    model, x = torch.load(Path(folder, "model.pt"), weights_only=False), integers(device).requires_grad_()
    results = [[y, *torch.autograd.grad(y.sum(), x)] for y in (model(x), 2 * x @ (x + 1).T)]
    assert_near(*results, 0)
    assert model.twice.kernel.dims["M"] == 8 and model.twice is Holder().twice


def test_exported_layers_and_a_pickled_operator_run_in_a_new_process(device, tmp_path):
    model, x = network(device), torch.randn(10, 16, device=device, dtype=BF16)
    with torch.no_grad():
        exported = torch.export.export(model, (x[:5],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
        torch.save((x, model(x)), tmp_path / "results.pt")
    torch.export.save(exported, tmp_path / "exported.pt2")
    torch.export.save(exported.run_decompositions(), tmp_path / "decomposed.pt2")
    holder = Holder()
    holder(x)  # what a call leaves behind must not stop it
    torch.save(holder, tmp_path / "model.pt")

    elsewhere(load_and_run, device, tmp_path)
