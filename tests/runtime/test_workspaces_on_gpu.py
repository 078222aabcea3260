"""Split sums on real streams and graphs, and the memory that they leave."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import bwgen
from bwgen.runtime.cuda import driver, pools, workspace
from bwgen.runtime.cuda.driver import find_gpu
from tests.runtime.samples import SCALED, cuda, exact

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

M, N, K = 256, 1024, 1024
SCRATCH = 4 * M * N * 4  # bytes, for four parts
SLEEP = 20_000_000  # cycles, so that what is queued behind it on several streams runs at once


@pytest.fixture(scope="module")
def kernel():
    return bwgen.build(SCALED, schedule={"split_k": 4, "tile": (128, 128, 64)})


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def b():
    return cuda(N, K)


def foreign(tensor, stream):
    interface = tensor.__cuda_array_interface__ | {"stream": stream, "version": 3}
    return type("Foreign", (), {"__cuda_array_interface__": interface, "tensor": tensor})()


def in_the_drivers_pool():
    used = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
    torch.cuda.synchronize()
    return int(driver.call("cuMemPoolGetAttribute", pools._handle(find_gpu()).value, used))


def test_streams_and_graphs_that_were_captured_cold_run_at_once(b):
    kernel, runs, results = bwgen.build(SCALED, schedule={"split_k": 4}), [], []
    for _ in range(3):
        a, graph = cuda(64, K), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            runs.append((a, graph, kernel(a, b, 1.0), torch.cuda.Stream()))
    torch.cuda.synchronize()
    for turn, (a, graph, d, stream) in enumerate(runs * 20):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLEEP * (turn < len(runs)))
            graph.replay()
            results += [(a, d.clone()), (a, kernel(a, b, 1.0))]
    torch.cuda.synchronize()
    assert all(torch.equal(d, exact(a, b)) for a, d in results)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_run_at_once_while_torch_reuses_their_scratch(kernel, b, own_streams):
    def work(a):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            launch, expected, right = kernel.bind(a, b, 1.0), exact(a, b), []
            torch.cuda._sleep(SLEEP)
            for _ in range(30):
                d, reused = kernel(a, b, 1.0), torch.full((SCRATCH // 4,), 7.0, device="cuda")
                right += [(d == expected).all(), (launch() == expected).all(), (reused == 7).all()]
            return bool(torch.stack(right).all())

    inputs = [cuda(M, K) for _ in range(4)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, inputs))


def test_a_launch_may_write_to_what_was_the_scratch_of_the_launch_that_it_overlaps(kernel, b):
    a, tall, results = cuda(M, K), cuda(4 * M, K), []
    torch.cuda._sleep(SLEEP)
    for _ in range(30):
        results.append((kernel(a, b, 1.0), kernel(tall, b, 1.0)))  # the second is the size of `SCRATCH`
    assert all(torch.equal(d, exact(a, b)) and torch.equal(e, exact(tall, b)) for d, e in results)


def test_torch_lends_the_scratch_and_gets_it_back(kernel, b):
    a, d = cuda(M, K), cuda(M, N, dtype=torch.float32)
    gc.collect(), torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    kernel(a, b, 1.0, d=d)
    assert torch.cuda.max_memory_allocated() >= before + SCRATCH and torch.cuda.memory_allocated() == before
    launches = [kernel.bind(a, b, 1.0, d=d) for _ in range(10)]
    assert all(launch() is d for launch in launches)
    assert SCRATCH <= torch.cuda.memory_allocated() - before < 2 * SCRATCH
    launches.clear()
    assert torch.cuda.memory_allocated() == before


def test_graphs_that_share_a_pool_share_their_scratch(kernel, b):
    a, d, pool = cuda(M, K), cuda(M, N, dtype=torch.float32), torch.cuda.graph_pool_handle()
    kernel(a, b, 1.0), torch.cuda.empty_cache()
    graphs, before = [torch.cuda.CUDAGraph() for _ in range(20)], torch.cuda.memory_reserved()
    outside = in_the_drivers_pool()
    for alpha, graph in enumerate(graphs):
        with torch.cuda.graph(graph, pool=pool):
            kernel(a, b, alpha, d=d)

    assert torch.cuda.memory_reserved() - before < 8 * SCRATCH and in_the_drivers_pool() <= outside
    for alpha, graph in enumerate(graphs):
        graph.replay()
        assert torch.equal(d, alpha * exact(a, b))


def test_the_graphs_of_torch_compile_find_no_stray_memory_in_their_pool(b):
    split = bwgen.torch.operator(SCALED, schedule={"split_k": 4})
    compiled = torch.compile(lambda a: split(a, b, 1.0), mode="reduce-overhead", fullgraph=True)
    for a in [cuda(M, K) for _ in range(4)]:
        assert torch.equal(compiled(a), exact(a, b))


def test_the_branches_of_one_graph_run_at_once(kernel, b):
    inputs, results, graph = [cuda(64, K) for _ in range(4)], [], torch.cuda.CUDAGraph()
    branches = [torch.cuda.Stream() for _ in inputs]
    with torch.cuda.graph(graph):
        trunk = torch.cuda.current_stream()
        for a, branch in zip(inputs, branches, strict=True):
            branch.wait_stream(trunk)
            with torch.cuda.stream(branch):
                results += [(a, kernel(a, b, 1.0)) for _ in range(10)]
        for branch in branches:
            trunk.wait_stream(branch)
    for _ in range(5):
        b.neg_(), graph.replay()
        assert all(torch.equal(d, exact(a, b)) for a, d in results)


@pytest.mark.parametrize("library", ["torch", "cupy", "foreign"])
def test_graphs_that_cupy_captures_own_their_scratch_until_they_end(kernel, b, cupy, library):
    runs, before = [], in_the_drivers_pool()
    for _ in range(4):
        a, d, stream = cuda(M, K), cuda(M, N, dtype=torch.float32), cupy.cuda.Stream(non_blocking=True)
        wrap = {"torch": lambda x: x, "cupy": cupy.asarray, "foreign": lambda x, s=stream: foreign(x, s.ptr)}
        x, w, y = map(wrap[library], (a, b, d))
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stream.begin_capture()
            kernel(x, w, 1.0, d=y)
            runs.append((a, d, stream, stream.end_capture()))
    assert in_the_drivers_pool() >= 4 * SCRATCH
    torch.cuda.empty_cache(), cupy.get_default_memory_pool().free_all_blocks()
    for run in runs * 20:
        run[3].launch(run[2])
    torch.cuda.synchronize()
    assert all(torch.equal(d, exact(a, b)) for a, d, *_ in runs)

    del run, runs
    for _ in range(100):  # the driver tells of a graph's end on a thread of its own
        kernel(a, b, 1.0), torch.cuda.synchronize()
    assert in_the_drivers_pool() <= before


@pytest.mark.parametrize("may_keep_counters", [True, False])
@pytest.mark.parametrize("library", ["cupy", "foreign"])
def test_streams_may_be_destroyed_while_their_launches_wait(
    kernel, b, cupy, monkeypatch, library, may_keep_counters
):
    if not may_keep_counters:
        monkeypatch.setattr(workspace._holdings(find_gpu()), "_left_for_streams", 0)
    runs = [(cuda(64, K), cuda(64, N, dtype=torch.float32)) for _ in range(40)]
    arrays = [[cupy.asarray(each) for each in (a, b, d)] for a, d in runs]
    kernel(*arrays[0][:2], 1.0), torch.cuda.synchronize()
    torch.cuda._sleep(20 * SLEEP)  # which each of these blocking streams waits for
    for given in arrays:
        with cupy.cuda.Stream() as stream:
            x, w, y = given if library == "cupy" else (foreign(each, stream.ptr) for each in given)
            kernel(x, w, 1.0, d=y)
    torch.cuda.synchronize()
    assert all(torch.equal(d, exact(a, b)) for a, d in runs)


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_torchs_other_allocators_serve_streams_and_graphs(setting):
    program = """
import torch, bwgen
from tests.runtime.samples import SCALED, cuda, exact
kernel, a, b = bwgen.build(SCALED, schedule={"split_k": 4}), cuda(256, 1024), cuda(1024, 1024)
d, launch = kernel(a, b, 1.0), kernel.bind(a, b, 1.0)
assert torch.equal(d, exact(a, b)) and torch.equal(launch(), d)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kernel(a, b, -1.0, d=d)
torch.cuda.empty_cache(), graph.replay()
assert torch.equal(d, -exact(a, b))
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}, check=True
    )
