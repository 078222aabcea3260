"""`linear_cross_entropy`, beside torch's two operations in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import bwgen
from bwgen.torch import linear_cross_entropy, losses
from tests.torch.layers import assert_near, loss_of

rarely = pytest.mark.exhaustive


def plain(x, w, target, softcap=None, **options):
    logits = F.linear(x, w).flatten(0, -2)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def arguments(device, dtype=torch.bfloat16, rows=6):
    x, w = ((torch.randn(*shape, 16, device=device) / 2).to(dtype) for shape in ((2, rows), (35,)))
    target = torch.randint(35, (2, rows), device=device)
    target[0, 1:3] = -100
    return x.requires_grad_(), w.requires_grad_(), target


def results(function, x, w, target, **options):
    loss = function(x, w, target, **options)
    return loss, *torch.autograd.grad(3 * loss_of(loss), [each for each in (x, w) if each.requires_grad])


def assert_as_torch(x, w, target, ours=linear_cross_entropy, **options):
    exact = (each.detach().double().requires_grad_(each.requires_grad) for each in (x, w))
    assert_near(results(ours, x, w, target, **options), results(plain, *exact, target, **options))


def test_a_mean_takes_three_products_by_chunks(device, monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_BYTES", 6 * 35 * 2)
    x, w, target = arguments(device)
    assert_as_torch(x, w, target)
    with FlopCounterMode(display=False) as counter:
        results(linear_cross_entropy, *(each.to("meta") for each in (x, w, target)))
    assert counter.get_total_flops() == 3 * 2 * 12 * 35 * 16


@rarely
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_many_chunks_of_a_capped_sum(device, dtype, monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_BYTES", 3 * 35 * dtype.itemsize)
    x, w, target = arguments(device, dtype, rows=7)
    assert_as_torch(x, w, target.clamp(min=3), reduction="sum", softcap=1.5, ignore_index=3)


@rarely
@pytest.mark.parametrize("softcap", [None, 2])
def test_each_rows_loss_has_its_own_gradient(device, softcap):
    assert_as_torch(*arguments(device), reduction="none", softcap=softcap)


@rarely
def test_it_compiles_under_autocast_with_any_length_and_a_frozen_weight(device):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(x, w, target):
        with torch.autocast(device, torch.bfloat16):
            return linear_cross_entropy(x, w, target, softcap=30.0)

    for rows in (6, 9):
        x, w, target = arguments(device, torch.float32, rows)
        with torch.compiler.set_stance("default" if rows == 6 else "fail_on_recompile"):
            assert_as_torch(x, w.detach(), target, lambda *given, softcap: compiled(*given), softcap=30.0)


@rarely
@pytest.mark.parametrize("rows", [0, 6])
def test_a_mean_of_no_losses_is_nan_with_gradients_of_zero(device, rows):
    x, w, target = arguments(device, rows=rows)
    loss, *gradients = results(linear_cross_entropy, x, w, torch.full_like(target, -100))
    assert loss.isnan() and not any(each.any() for each in gradients)


@rarely
def test_torch_func_takes_its_gradient(device):
    x, w, target = arguments(device)
    found = torch.func.grad(linear_cross_entropy, (0, 1))(x.detach(), w.detach(), target)
    assert_near(found, torch.func.grad(plain, (0, 1))(x.double(), w.double(), target))


def test_bad_arguments_are_errors_and_a_bad_target_is_nan(device):
    x, w, target = (each.detach() for each in arguments(device))
    with pytest.raises(bwgen.ArgumentError, match="`mean`"):
        linear_cross_entropy(x, w, target, reduction="Mean")
    with pytest.raises(bwgen.ArgumentError, match=r"not \[2, 6, 16\], \[35, 16\] and \[12\]"):
        linear_cross_entropy(x, w, target.flatten())
    with pytest.raises(bwgen.ArgumentError, match="`softcap` must be positive"):
        linear_cross_entropy(x, w, target, softcap=0)
    target[1, :2] = torch.tensor([-1, 35])
    found = linear_cross_entropy(x, w, target, reduction="none")
    assert found.isnan().nonzero().tolist() == [[1, 0], [1, 1]]
