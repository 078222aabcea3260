"""What only a real driver and real GPU libraries can show."""

import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from tests.runtime.samples import BF16, SCALED, cuda, exact, integers, product, sample

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

A, B = integers(200, 64), integers(136, 64)


def test_numpy_views_go_to_the_gpu_and_back():
    a, room = integers(200, 65)[::-1, 1:], np.full((202, 138), np.nan, np.float32)
    bwgen.build(SCALED, device="gpu")(a, B, 1.0, d=room[1:-1, 1:-1])
    assert_array_equal(room, np.pad(product(a, B), 1, constant_values=np.nan))


@pytest.mark.parametrize("device", range(torch.cuda.device_count()))
def test_repeated_and_bound_calls_follow_their_tensors_on_each_gpu(device):
    kernel, kept = bwgen.build(SCALED), []
    for alpha in (1, 2.0, -0.5):
        a, b = cuda(200, 64, device=device), cuda(136, 64, device=device)
        launch = kernel.bind(a, b, alpha)
        kept += [(d, alpha * exact(a, b), a, b) for d in (kernel(a, b, alpha), launch(), launch())]
    assert all(torch.equal(d, expected) for d, expected, *_ in kept)


def test_a_thread_that_has_no_context_can_launch():
    kernel, a, b, d = (
        bwgen.build(SCALED),
        cuda(200, 64),
        cuda(136, 64),
        cuda(2, 200, 136, dtype=torch.float32),
    )
    launch = kernel.bind(a, b, 1.0, d=d[0])
    launch().zero_()
    for work in (launch, lambda: kernel(a, b, 1.0, d=d[1])):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert torch.equal(d, exact(a, b).expand(2, -1, -1))


def test_gpu_tensors_are_simulated_when_asked():
    a, b = cuda(24, 32), cuda(40, 32)
    assert torch.equal(bwgen.build(SCALED, "sm_100a", "sim")(a, b, 1.0), exact(a, b))


@pytest.mark.parametrize(
    "views",
    [
        pytest.param(lambda: (cuda(300, 65)[:, :64], cuda(200, 65)[:, 1:]), id="stride 65"),
        pytest.param(lambda: (cuda(64, 128), cuda(50257, 128)), id="N = 50257"),
        pytest.param(lambda: (cuda(1 + 300 * 64)[1:].view(300, 64), cuda(64, 200).T), id="off by one"),
        pytest.param(lambda: (cuda(300, 0), cuda(200, 0)), id="K = 0"),
        pytest.param(lambda: (cuda(0, 64), cuda(200, 64)), id="M = 0"),
        pytest.param(lambda: (cuda(1, 64), cuda(64).expand(200, 64)), id="one row, and a broadcast"),
    ],
)
def test_awkward_views_are_right(views):
    kernel = bwgen.build(SCALED)
    for a, b in (views(), views()):
        assert torch.equal(kernel(a, b, 1.0), exact(a, b))


def test_an_output_of_more_than_2_to_the_31_elements_is_right():
    a, b = cuda(65664, 64, dtype=torch.bfloat16), cuda(32768, 64, dtype=torch.bfloat16)
    d = sample("gemm")(a, b)
    assert all(torch.equal(rows, part @ b.T) for rows, part in zip(d.split(8192), a.split(8192), strict=True))


def test_row_524288_is_gathered_with_k_of_4096():
    x = torch.zeros(524289, 4096, dtype=torch.bfloat16, device="cuda")
    token = torch.tensor([524288, 7, 524287], dtype=torch.int32, device="cuda")
    x[token], w = cuda(3, 4096, dtype=torch.bfloat16), cuda(1, 64, 4096, dtype=torch.bfloat16)
    y = sample("moe")(x, token, token.new_tensor([3]), w)
    assert torch.equal(y, exact(x[token], w[0]).bfloat16())


def test_a_call_is_ordered_on_the_current_stream():
    kernel, a, b, stream = bwgen.build(SCALED), cuda(200, 64), cuda(136, 64), torch.cuda.Stream()
    launch = kernel.bind(a, b, 1.0)
    kernel(a, b, 1.0), launch(), a.neg_(), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        a.neg_()
        results = kernel(a, b, 1.0), launch()
    torch.cuda.synchronize()
    assert all(torch.equal(d, exact(a, b)) for d in results)


def test_a_graph_replays_with_new_inputs_and_run_ends():
    kernel, x, w = sample("moe"), cuda(100, 64, dtype=torch.bfloat16), cuda(3, 128, 64, dtype=torch.bfloat16)
    token = torch.randint(100, (300,), dtype=torch.int32, device="cuda")
    ends, graph = token.new_tensor([100, 200, 300]), torch.cuda.CUDAGraph()
    kernel(x, token, ends, w)
    with torch.cuda.graph(graph):
        y = kernel(x, token, ends, w)

    x.neg_(), ends.copy_(ends.new_tensor([0, 5, 290])), graph.replay()

    assert_array_equal(y.float().cpu(), kernel.reference(x, token, ends, w))


def test_a_kernel_and_a_bound_launch_are_copied_after_they_have_run():
    kernel, a, b = bwgen.build(SCALED), cuda(200, 64), cuda(136, 64)
    launch = kernel.bind(a, b, 1.0)
    kernel(a, b, 1.0), launch()
    for twin, bound in (copy.deepcopy((kernel, launch)), pickle.loads(pickle.dumps((kernel, launch)))):
        assert torch.equal(twin(a, b, 1.0), exact(a, b)) and torch.equal(bound(), exact(a, b))


def test_a_forked_process_is_told_to_spawn():
    program = f"""
import os, bwgen
fresh, used = (bwgen.build({SCALED!r}) for _ in range(2))
for kernel in (fresh, used):
    if not os.fork():
        for attempt in (kernel, lambda: bwgen.build({SCALED!r})()):
            try: attempt()
            except bwgen.DeviceError as error: print(error.code, flush=True)
        os._exit(0)
    os.wait()
    assert used.check().passed
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["forked"] * 4


def test_cupy_arrays_give_cupy_arrays_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    kernel = bwgen.build(SCALED)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):
            d = kernel(cupy.asarray(A.T.copy()).T, cupy.asarray(B), 1.0)
            assert_array_equal(d.get(), product(A, B))
        mixed = kernel(cupy.asarray(A), torch.from_numpy(B).cuda(), 1.0)
        assert_array_equal(mixed.get(), product(A, B))


@pytest.mark.parametrize("protocol", [("__cuda_array_interface__",), ("__dlpack__", "__dlpack_device__")])
def test_foreign_arrays_are_read_and_written_by_either_protocol(protocol):
    a, b = cuda(64, 200).T, cuda(136, 64)
    d = torch.empty(200, 136, device="cuda")
    x, w, y = (type("Foreign", (), {name: getattr(each, name) for name in protocol})() for each in (a, b, d))
    bwgen.build(SCALED)(x, w, 1.0, d=y)
    assert torch.equal(d, exact(a, b))


def test_jax_arrays_on_the_gpu_give_jax_arrays_there(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    a, b = (jax.numpy.asarray(each.astype(BF16)) for each in (A, B))
    kernel = sample("gemm")

    first, second = kernel(a, b), kernel(-a, b)

    assert first.devices() == a.devices()
    assert_array_equal(np.asarray(first, np.float32), product(A, B))
    assert_array_equal(np.asarray(second, np.float32), -product(A, B))
