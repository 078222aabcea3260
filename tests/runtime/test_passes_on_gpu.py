"""Specs of several passes on a real GPU, with torch's allocator, graphs and deterministic mode."""

import pytest

import bwgen
from tests.runtime.chains import CHAIN, chain_inputs, chain_of, cut_by_hand  # noqa: F401
from tests.runtime.test_no_product import SCATTER

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def on_gpu(arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def exact(inputs, alpha):
    return torch.from_numpy(chain_of(*inputs, alpha)).float().cuda()


def test_calls_on_two_streams_have_temporaries_of_their_own_wherever_those_lie():
    kernel, streams = bwgen.build(CHAIN), [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [chain_inputs(4000, 41, 72, seed) for seed in (0, 1)]
    arrays, results, held = list(map(on_gpu, inputs)), [], []
    torch.cuda.synchronize()
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(kernel(*arrays[turn % 2], float(turn)))
            held.append(torch.full([1 << 18], torch.nan, device="cuda"))  # where the workspace was
    torch.cuda.synchronize()
    assert all(torch.equal(y, exact(inputs[turn % 2], turn)) for turn, y in enumerate(results))
    assert all(each.isnan().all() for each in held)


@pytest.mark.parametrize("bound", [False, True])
def test_a_graph_replays_every_pass_on_new_values(bound):
    kernel, inputs, graph = bwgen.build(CHAIN), chain_inputs(300), torch.cuda.CUDAGraph()
    x, up, down = on_gpu(inputs)
    launch = kernel.bind(x, up, down, 2.0) if bound else lambda: kernel(x, up, down, 2.0)
    with torch.cuda.graph(graph):
        y = launch()
    torch.cuda.empty_cache()
    x.neg_()
    graph.replay()
    assert torch.equal(y, exact(inputs, -2.0)) and torch.equal(launch(), y)


@pytest.mark.parametrize(("share", "words"), [(2, "of memory"), (0.6, "that much free")])
@pytest.mark.usefixtures("cut_by_hand")
def test_a_workspace_that_cannot_fit_is_refused_and_the_gpu_stays_usable(share, words):
    total = torch.cuda.get_device_properties().total_memory
    tall = torch.ones(int((share * total / 2) ** 0.5), 8, device="cuda").half()
    kernel = bwgen.build(CHAIN)
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        with pytest.raises(bwgen.DeviceError, match=rf"(?s){words}.*, f16\["):
            kernel(tall, tall, tall.T.contiguous(), 1.0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(kernel(*on_gpu(chain_inputs()), 1.0), exact(chain_inputs(), 1.0))


def test_torchs_deterministic_mode_gives_the_bits_of_the_key_even_to_a_launch_that_was_bound_before():
    x, like = torch.randn(20000, 64, device="cuda"), torch.empty(4, device="cuda")
    token = torch.randint(4, [20000], device="cuda")
    expected = bwgen.build(SCATTER, schedule={"deterministic": 1})(x, token, like)
    kernel = bwgen.build(SCATTER)
    launch = kernel.bind(x, token, like)
    assert not torch.equal(kernel(x, token, like), expected)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(kernel(x, token, like), expected) and torch.equal(launch(), expected)
    finally:
        torch.use_deterministic_algorithms(False)
