"""Attention, norms and experts beside torch's own operations in float64, with their gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import bwgen.torch
from bwgen.torch import experts
from tests.torch.layers import assert_near, loss_of

exhaustive = pytest.mark.exhaustive


def normal(device, *shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_agree(ours, theirs, tensors):
    """The result, and the gradient of every tensor."""

    def results(function, tensors):
        tensors = [each.detach().requires_grad_() for each in tensors]
        y = function(*tensors)
        return [y, *torch.autograd.grad(loss_of(y.sin()), tensors)]

    assert_near(results(ours, tensors), results(theirs, [each.double() for each in tensors]))


def attended(q, k, v, is_causal=True, window=None, softcap=None, sinks=None):
    """Of one sequence, as [tokens, heads, size]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    sees, last = torch.ones_like(scores, dtype=torch.bool), len(k) - len(q)
    sees = sees.tril(last) if is_causal else sees
    scores = scores.masked_fill(~(sees.triu(last - window + 1) if window else sees), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hij,jhe->ihe", scores.softmax(2)[..., : len(k)], v)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 4, 9, 32), (1, 2, 14, 32), (1, 2, 14, 16)], {"is_causal": True, "enable_gqa": True}),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ([(2, 2, 14, 32), (2, 2, 9, 32), (2, 2, 9, 32)], {"is_causal": True, "scale": -0.3}),
                ([(9, 32), (14, 32), (14, 32)], {}),
                ([(3, 9, 20), (14, 20), (1, 14, 12)], {}),
                ([(2, 1, 1, 9, 32), (1, 2, 2, 14, 32), (2, 1, 14, 32)], {}),
                ([(1, 4, 9, 32), (1, 2, 14, 32), (1, 1, 14, 32)], {"enable_gqa": True}),
                ([(2, 2, 9, 32), (2, 2, 14, 32), (2, 2, 14, 32), (2, 9, 14)], {}),
                ([(2, 2, 9, 32), (2, 2, 14, 32), (2, 2, 14, 32), (2, 1, 1, 14)], {}),
                ([(2, 2, 2, 9, 32), (2, 2, 2, 14, 32), (2, 2, 2, 14, 32), (2, 1, 1, 9, 14)], {}),
            ]
        ),
    ],
)
def test_scaled_dot_product_attention_means_what_torchs_does(shapes, options, device):
    assert_agree(
        lambda *tensors: bwgen.torch.scaled_dot_product_attention(*tensors, **options),
        sdpa_kernel(SDPBackend.MATH)(lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)),
        normal(device, *shapes),
    )


@exhaustive
def test_a_query_that_a_mask_leaves_no_key_gives_zeros(device):
    mask = torch.rand(2, 1, 9, 14, device=device) < 0.5
    mask[1, 0, 4] = False
    tensors = normal(device, (2, 2, 9, 32), (2, 2, 14, 32), (2, 2, 14, 32))
    assert_agree(
        lambda *tensors: bwgen.torch.scaled_dot_product_attention(*tensors, mask),
        lambda *tensors: F.scaled_dot_product_attention(*tensors, mask),
        tensors,
    )
    assert not bwgen.torch.scaled_dot_product_attention(*tensors, mask)[1, :, 4].any()


@exhaustive
def test_dropout_follows_torchs_seed_and_drops_the_same_weights_in_backward(device):
    def dropped(q, k, v, seed=1):
        torch.manual_seed(seed)
        return bwgen.torch.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    q, k, v = normal(device, *[(1, 2, 32, 32)] * 3)
    identity = torch.eye(32, dtype=v.dtype, device=device).expand_as(v).contiguous()
    kept = dropped(q, k, identity) != 0
    assert 0.7 < kept.float().mean() < 0.8 and (kept != (dropped(q, k, identity, 2) != 0)).any()
    assert_agree(dropped, lambda q, k, v: (q @ k.mT / 32**0.5).softmax(3) * kept / 0.75 @ v, [q, k, v])
    assert not bwgen.torch.scaled_dot_product_attention(q, k, v, dropout_p=1.0).any()


def test_float32_attention_is_torchs_own():
    tensors = normal("cpu", *[(1, 2, 5, 8)] * 3, dtype=torch.float32)
    assert bwgen.torch.scaled_dot_product_attention(*tensors).equal(F.scaled_dot_product_attention(*tensors))


@exhaustive
@pytest.mark.parametrize("options", [{"is_causal": False}, {"is_causal": True, "window": 4, "softcap": 2.0}])
def test_packed_sequences_attend_each_to_its_own_keys(options, device):
    queries, keys = [5, 0, 9], [7, 2, 9]
    ends = [torch.tensor(lengths, device=device).cumsum(0) for lengths in (queries, keys)]

    def apart(q, k, v, sinks):
        parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([attended(*part, sinks=sinks, **options) for part in parts])

    assert_agree(
        lambda q, k, v, sinks: bwgen.torch.packed_attention(q, k, v, *ends, sinks=sinks, **options),
        apart,
        normal(device, (14, 4, 32), (18, 2, 32), (18, 2, 32), (4,)),
    )


@exhaustive
@pytest.mark.parametrize("options", [{}, {"window": 12, "softcap": 2.0}])
def test_paged_attention_follows_each_sequences_table(options, device):
    table, lengths = torch.tensor([[4, 0, 2], [4, 3, 1]], device=device), [21, 11]

    def apart(q, k, v, sinks):
        own = [[x[table[b]].flatten(0, 1)[: lengths[b]] for x in (k, v)] for b in range(2)]
        return torch.stack([attended(q[b], *own[b], sinks=sinks, **options) for b in range(2)])

    counts = torch.tensor(lengths, device=device)
    assert_agree(
        lambda q, k, v, sinks: bwgen.torch.paged_attention(q, k, v, table, counts, sinks=sinks, **options),
        apart,
        normal(device, (2, 3, 4, 32), (5, 8, 2, 32), (5, 8, 2, 32), (4,)),
    )


@pytest.mark.parametrize(
    ("shapes", "normalized"),
    [
        ([(2, 3, 40), (40,)], [40]),
        pytest.param([(40,)], [40], marks=exhaustive),
        pytest.param([(3, 5, 8), (5, 8)], [5, 8], marks=exhaustive),
    ],
)
def test_rms_norm_means_what_torchs_does(shapes, normalized, device):
    assert_agree(
        lambda x, *weight: bwgen.torch.rms_norm(x, normalized, *weight, eps=0.1),
        lambda x, *weight: F.rms_norm(x, normalized, *weight, eps=0.1),
        normal(device, *shapes),
    )


def experts_in_turn(x, ids, weights, up, down):
    y = torch.zeros_like(x)
    for expert in range(len(up)):
        gate, linear = (x @ up[expert].T).chunk(2, 1)
        y = y + torch.where(ids == expert, weights, 0).sum(1, True) * (F.silu(gate) * linear @ down[expert].T)
    return y


@exhaustive
@pytest.mark.parametrize("compiles", [False, True])
def test_moe_adds_nothing_for_an_id_that_is_no_experts_whatever_its_weight(compiles, device):
    ids = torch.tensor([[0, 3], [3, 3], [-1, 1], [4, -7], [1, 2**32], [3, 0]], device=device)
    x, weights, up, down = normal(device, (6, 32), (6, 2), (4, 48, 32), (4, 32, 24))
    moe = torch.compile(bwgen.torch.moe, fullgraph=True, backend="aot_eager") if compiles else bwgen.torch.moe
    assert_agree(
        lambda x, *others: moe(x, ids, *others),
        lambda x, *others: experts_in_turn(x, ids, *others),
        [x, weights.masked_fill((ids < 0) | (ids > 3), torch.nan), up / 8, down / 8],
    )


@exhaustive
def test_attention_and_a_norm_compile_whole_for_any_length(device):
    def block(functions, q, gain, scale):
        x = functions.rms_norm(q, [32], gain, 1e-3)
        return functions.scaled_dot_product_attention(x, q, q, is_causal=True, scale=scale)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, scale in ((9, 0.1), (13, 0.05)):
        assert_agree(
            lambda *tensors, scale=scale: compiled(bwgen.torch, *tensors, scale),
            lambda *tensors, scale=scale: block(F, *tensors, scale),
            normal(device, (2, 2, length, 32), (32,)),
        )


def test_a_functions_spec_can_be_changed_and_run():
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    with bwgen.torch.record_specs() as specs:
        bwgen.torch.rms_norm(x.to("meta"), [8], eps=1e-6)
    assert (bwgen.torch.operator(specs[0].replace("1e-06", "3"))(x) == 0.5).all()


Q, IDS = torch.zeros(1, 4, 3, 16, dtype=torch.bfloat16), torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        ("scaled_dot_product_attention", (Q, Q[:, :2], Q[:, :2]), {}, "needs `enable_gqa`"),
        ("scaled_dot_product_attention", (Q, Q[:, :3], Q[:, :3]), {"enable_gqa": True}, "must divide"),
        ("scaled_dot_product_attention", (Q, Q, Q, Q), {}, "does not broadcast"),
        ("scaled_dot_product_attention", (Q, Q, Q), {"dropout_p": 1.5}, "from 0 to 1"),
        ("scaled_dot_product_attention", (Q, Q, Q.half()), {}, "holds float16"),
        ("packed_attention", (Q[0], Q[0], Q[0], IDS[0]), {"window": 2}, "needs `is_causal`"),
        ("packed_attention", (Q, Q, Q, IDS[0]), {}, "tokens, heads, size"),
        ("paged_attention", (Q.float(), Q, Q, IDS, IDS[0]), {}, "bfloat16 or float16"),
        ("paged_attention", (Q, Q, Q, IDS, IDS[0]), {"softcap": 0}, "above 0"),
        ("rms_norm", (Q, [3]), {}, "must end in"),
        ("rms_norm", (Q.double(), [16]), {}, "holds torch.float64"),
        ("moe", (Q[0, 0], IDS, IDS[:, :1], Q[0], Q[0]), {}, "are both"),
        ("moe", (Q[0, 0], IDS.float(), IDS, Q[0], Q[0]), {}, "must hold integers"),
    ],
)
def test_a_wrong_argument_is_named(function, arguments, options, message):
    with pytest.raises(bwgen.ArgumentError, match=message):
        getattr(bwgen.torch, function)(*arguments, **options)


@pytest.mark.parametrize("tokens", [1, 37])
def test_few_choices_are_routed_by_a_spec_as_many_are_by_a_sort(tokens, device, monkeypatch):
    ids = torch.randint(-1, 7, (tokens, 3), device=device).index_fill(1, torch.tensor([1], device=device), 2)
    ids[0, 0] = 2**32 + 1
    weights = torch.rand(tokens, 3, device=device).bfloat16().requires_grad_()

    def routed():
        with bwgen.torch.record_specs() as specs:
            token, weight, ends = experts.routes(ids, ids, weights, 6)
        (grad,) = torch.autograd.grad(weight, weights, torch.arange(3.0 * tokens, device=device))
        return len(specs), [token, weight, ends, grad]

    few = routed()
    monkeypatch.setattr(experts, "_FEW_CHOICES", 0)
    many = routed()
    assert (few[0], many[0]) == (1, 0)
    torch.testing.assert_close(few[1], many[1], rtol=0, atol=0)
