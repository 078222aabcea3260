import pytest
import torch

import bwgen.torch
from bwgen import formats
from tests.runtime.test_no_product import COUNT, NARROW
from tests.torch.layers import assert_near

CHECKS = ("test_schema", "test_faketensor")


def integers(device, *shape):
    return torch.randint(-2, 3, shape, device=device).bfloat16()


def test_an_operator_with_a_number_and_two_outputs_compiles(device):
    operator = bwgen.torch.operator(bwgen.sample("residual_norm"))
    x, w, skip = integers(device, 10, 16), integers(device, 24, 16), integers(device, 10, 24)
    compiled = torch.compile(
        lambda x: operator(x, w, alpha=2.0, skip=skip), fullgraph=True, backend="aot_eager"
    )

    y, squares = compiled(x)

    assert torch.equal(y, 2 * x @ w.T + skip) and torch.equal(squares, y.float().square().sum(1))
    assert bwgen.torch.operator(bwgen.sample("residual_norm")) is operator
    torch.library.opcheck(operator.op, (x, w, skip, 2.0), test_utils=CHECKS)


def test_a_compiled_operator_updates_its_inout_in_place(device):
    operator = bwgen.torch.operator(bwgen.sample("weight_grad"))
    dy, x, dw = integers(device, 16, 24), integers(device, 16, 40), torch.ones(24, 40, device=device)

    result, db = torch.compile(lambda *args: operator(*args), fullgraph=True, backend="aot_eager")(dy, x, dw)

    assert torch.equal(dw, 1 + dy.T.float() @ x.float()) and torch.equal(result, dw)
    assert torch.equal(db, dy.float().sum(0))


def test_an_operator_casts_under_autocast_and_takes_a_backward(device):
    gemm = bwgen.torch.operator(bwgen.sample("gemm"), dims={"M": 16})
    a, b = (integers(device, rows, 16).float().requires_grad_() for rows in (8, 24))

    def loss():
        with torch.autocast(device, torch.bfloat16):
            return gemm(a, b).sum()

    gemm.register_autograd(
        lambda ctx, d: (gemm(d, ctx.saved_tensors[1].T), gemm(d.T, ctx.saved_tensors[0].T)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert_near(torch.autograd.grad(loss(), (a, b)), torch.autograd.grad((a @ b.T).sum(), (a, b)), 0)
    with pytest.raises(bwgen.ArgumentError, match="`b` is missing"):
        gemm(a)
    with pytest.raises(bwgen.ArgumentError, match="makes its own outputs"):
        gemm(a, b, d=a)


def test_packed_blocked_and_sparse_operands_trace_to_the_real_shapes():
    a, b = integers("cpu", 24, 64), integers("cpu", 40, 64)
    a[:, ::2] = 0
    sparse, nvfp4 = (
        bwgen.torch.operator(bwgen.sample(name), "sm_100a", "sim") for name in ("sparse", "nvfp4")
    )
    codes = [torch.randint(256, (rows, 32), dtype=torch.uint8) for rows in (24, 40)]
    scales = formats.block_scales(torch.ones(128, 4).to(torch.float8_e4m3fn)).view(torch.uint8)

    compiled = torch.compile(lambda a, b: sparse(a, b), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(formats.compress(a), b), a @ b.T)
    torch.library.opcheck(nvfp4.op, (codes[0], scales, codes[1], scales, torch.ones(())), test_utils=CHECKS)


def test_a_compiled_operator_takes_and_gives_bool(device):
    masked = bwgen.torch.operator("""kernel masked {
      dim M = 8, N = 8, K = 8
      in a: bf16[M, K]; in b: bf16[N, K]; in keep: bool[N]; out d: bool[M, N]
      d[m, n] = keep[n] and sum(k, a[m, k] * b[n, k]) > 0
    }""")
    a, b = (torch.randint(-2, 3, (rows, 32), device=device).bfloat16() for rows in (20, 24))
    keep = torch.arange(24, device=device) % 3 > 0
    got = torch.compile(lambda *given: ~masked(*given), fullgraph=True, backend="aot_eager")(a, b, keep)
    assert torch.equal(got, ~(keep & (a @ b.T > 0)))


def test_leading_axes_fold_whatever_their_strides_and_stay_symbols(device):
    gemm = bwgen.torch.operator(bwgen.sample("gemm"))
    compiled = torch.compile(
        lambda a, b: gemm(a, b).sum(1), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    b = torch.randint(-1, 2, (24, 16), device=device).bfloat16()
    for batch, length in [(2, 5), (3, 7)]:
        a = torch.randint(-1, 2, (batch, length + 1, 16), device=device).bfloat16()[:, 1:]
        assert torch.equal(gemm(a, b), a @ b.T)
        assert torch.equal(compiled(a, b), (a @ b.T).sum(1))


def test_blocked_packed_and_e8m0_outputs_are_traced_as_they_are_made(device):
    narrow = bwgen.torch.operator(NARROW)
    compiled = torch.compile(lambda x: narrow(x), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, columns in [(5, 6), (130, 9)]:
        x = integers(device, rows, columns).float()
        for got, expected in zip(compiled(x), narrow.kernel(x), strict=True):
            assert got.dtype == expected.dtype and torch.equal(
                got.view(torch.uint8), expected.view(torch.uint8)
            )
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = narrow(mode.from_tensor(x))
    assert [(y.shape, y.dtype) for y in fakes] == [(y.shape, y.dtype) for y in narrow(x)]


def test_an_operator_with_no_array_makes_its_outputs_on_the_default_device(device):
    with torch.device(device):
        assert torch.equal(bwgen.torch.operator(COUNT)(3), 3 + torch.arange(7, dtype=torch.int32))
