"""Attention at sizes that only a GPU has time for, beside plain torch."""

from math import inf

import pytest

import bwgen
from tests.support.exact import sample

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def softmax(scores, sees=None):
    """A row that sees nothing has no weights."""
    return (scores if sees is None else scores.masked_fill(~sees, -inf)).softmax(-1).nan_to_num()


def places(queries, keys):
    return torch.arange(queries, device="cuda")[:, None], torch.arange(keys, device="cuda")


def attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    i, j = places(q.shape[2], k.shape[2])
    return softmax(q @ k.mT / q.shape[3] ** 0.5, j <= i + len(j) - len(i)) @ v


def block_sparse(q, k, v, keep, slope):
    i, j = places(q.shape[1], q.shape[1])
    bias = (slope[:, None, None] * (i - j).abs()).to(q.dtype)
    return softmax(q @ k.mT / q.shape[2] ** 0.5 - bias, keep[:, i // 128, j // 128] != 0) @ v


def chain(x, up, down):
    return (x @ up.T).relu() @ down.T


def fp8_attention(q, k, v, sq, sk, sv):
    """torch multiplies no batch of fp8 matrices, so the weights are rounded to fp8 and held in bf16."""
    weights = softmax(q @ k.mT * (sq * sk / q.shape[2] ** 0.5).to(q.dtype)[:, None, None])
    if q.dtype != torch.float64:
        peak = weights.amax(-1, keepdim=True)
        weights = (weights / peak * 256).to(torch.float8_e4m3fn).to(q.dtype) / 256 * peak
    return weights @ v * sv.to(q.dtype)[:, None, None]


def latent(q, cache, table, length, scale):
    c = cache[table].flatten(1, 2)
    return softmax(q @ c.mT * scale, places(1, c.shape[1])[1] < length[:, None, None]) @ c[..., :512]


def paged(q, k, v, table, length):
    def sequence(b):
        own = (x[table[b]].flatten(0, 1)[: length[b]] for x in (k, v))
        return attention(*(x.transpose(0, 1)[None] for x in (q[b], *own)))[0].transpose(0, 1)

    return torch.stack([sequence(b) for b in range(len(q))])


def varlen(q, k, v, q_ends, k_ends):
    pieces = (x.tensor_split(ends[:-1].tolist()) for x, ends in ((q, q_ends), (k, k_ends), (v, k_ends)))
    each = [attention(*(x.transpose(0, 1)[None] for x in own)) for own in zip(*pieces, strict=True)]
    return torch.cat(each, 2)[0].transpose(0, 1)


def window_sinks(q, k, v, sink, window):
    q, k, v = q.transpose(1, 2), *(x.transpose(1, 2).repeat_interleave(4, 1) for x in (k, v))
    i, j = places(q.shape[2], q.shape[2])
    scores = (30 * (q @ k.mT / q.shape[3] ** 0.5 / 30).tanh()).masked_fill((j > i) | (i - j >= window), -inf)
    sinks = sink.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return (softmax(torch.cat([scores, sinks], -1))[..., :-1] @ v).transpose(1, 2)


PLAIN = {
    attention: {"S": 1000, "T": 1500},
    block_sparse: {"S": 1536},
    chain: {"M": 1000, "I": 2048},
    fp8_attention: {"S": 1024},
    latent: {"B": 5, "T": 2048, "Pages": 100},
    paged: {"B": 5, "S": 2, "T": 2048, "Pages": 400},
    varlen: {"B": 6, "S": 1500, "T": 2500},
    window_sinks: {"S": 1200},
}


def on_gpu(value):
    if not hasattr(value, "dtype"):
        return value
    return torch.from_numpy(value.view("u1")).cuda().view(getattr(torch, value.dtype.name))


def examples(name, **dims):
    kernel = bwgen.build(sample(name), dims=dims)
    return kernel, {name: on_gpu(value) for name, value in kernel.example_inputs().items()}


def assert_as_close_as_torch(output, plain, given):
    def as_type(wide):
        def converted(x):
            if not (torch.is_tensor(x) and x.is_floating_point()):
                return x
            return x.double() if wide else x.bfloat16() if x.element_size() == 1 else x

        return plain(**{name: converted(x) for name, x in given.items()})

    exact = as_type(wide=True)
    ours, theirs = ((x.double() - exact).abs() for x in (output, as_type(wide=False)))
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 2 * theirs.mean()


@pytest.mark.parametrize("plain", PLAIN, ids=lambda plain: plain.__name__)
def test_a_samples_error_is_at_most_twice_that_of_plain_torch(plain):
    kernel, given = examples(plain.__name__, **PLAIN[plain])
    results = kernel(**given)
    assert_as_close_as_torch(results[0] if plain is attention else results, plain, given)


def test_131072_tokens_run_in_little_more_memory_than_their_tensors():
    q, k, v = (torch.randn(1, heads, 131_072, 128, device="cuda").bfloat16() for heads in (2, 1, 1))
    kernel, before = bwgen.build(sample("attention")), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    o, _ = kernel(q, k, v)
    assert torch.cuda.max_memory_allocated() - before < 2 * o.nbytes
    for end in (100, 70_001, 131_072):
        given = {"q": q[:, :, end - 100 : end], "k": k[:, :, :end], "v": v[:, :, :end]}
        assert_as_close_as_torch(o[:, :, end - 100 : end], attention, given)


def test_a_page_may_lie_past_two_to_the_31_elements():
    kernel, given = examples("latent", B=1, T=128, Pages=2)
    given["table"][:], given["length"][:] = torch.tensor([1, 0]), 100
    cache = torch.empty(58_256, 64, 576, dtype=torch.bfloat16, device="cuda")
    cache[-2:] = given["cache"]
    far = kernel(**given | {"cache": cache, "table": given["table"] + 58_254})
    assert torch.equal(far, kernel(**given))
    assert_as_close_as_torch(far, latent, given)


@pytest.mark.parametrize("plain", [paged, latent], ids=lambda plain: plain.__name__)
def test_a_graph_stays_right_when_the_lengths_change(plain):
    (kernel, given), graph = examples(plain.__name__, **PLAIN[plain]), torch.cuda.CUDAGraph()
    kernel(**given)
    with torch.cuda.graph(graph):
        o = kernel(**given)
    for lengths in ([2048] * 5, [2, 2048, 17, 700, 129], [3, 2, 2, 2, 2], [1500, 2, 2047, 256, 257]):
        given["length"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_as_close_as_torch(o, plain, given)


def test_a_graph_stays_right_when_the_sequences_move():
    (kernel, given), graph = examples("varlen", **PLAIN[varlen]), torch.cuda.CUDAGraph()
    kernel(**given)
    with torch.cuda.graph(graph):
        o = kernel(**given)
    given["q_ends"].copy_(torch.tensor([1, 1, 900, 1029, 1400, 1500]))
    given["k_ends"].copy_(torch.tensor([700, 800, 1700, 1700, 2490, 2500]))
    graph.replay()
    assert_as_close_as_torch(o, varlen, given)
