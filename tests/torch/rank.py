"""One process of a distributed test: `python -m tests.torch.rank WRAPPER DEVICE RANK RANKS STORE`."""

import copy
import sys
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.torch.layers import assert_near, expected_of, loss_of, network


def ddp(model):
    """With the wrapped model: what defers the exchange of gradients, and a function that gathers them."""
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return wrapped, wrapped.no_sync, lambda: [parameter.grad for parameter in model.parameters()]


def fsdp2(model, layers=()):
    from torch.distributed.fsdp import fully_shard

    for module in (*layers, *model, model):
        fully_shard(module, reshard_after_forward=True)
    return model, nullcontext, lambda: [parameter.grad.full_tensor() for parameter in model.parameters()]


def fsdp2_by_layer(model):
    return fsdp2(model, model[1].children())


def tensor_parallel(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def whole(grad):
        return grad.full_tensor() if isinstance(grad, DTensor) else grad

    mesh = init_device_mesh(model[0].weight.device.type, (dist.get_world_size(),))
    parallelize_module(
        model[1], mesh, {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    return model, nullcontext, lambda: [whole(parameter.grad) for parameter in model.parameters()]


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrapped = FullyShardedDataParallel(model, use_orig_params=True)

    def gathered():
        with wrapped.summon_full_params(wrapped, with_grads=True):
            return [parameter.grad.clone() for parameter in wrapped.parameters()]

    return wrapped, nullcontext, gathered


def main(wrapper, device, rank, ranks, store):
    rank, ranks = int(rank), int(ranks)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store, timedelta(minutes=2), ranks, rank)
    model = network(device, torch.float32, fuse_grad_accum=True)
    original, batches = copy.deepcopy(model), torch.randn(ranks, 2, 10, 16, device=device)
    if wrapper == "tensor_parallel":  # its ranks share their batches
        batches[1:] = batches[0]
    wrapped, deferred, gathered = globals()[wrapper](model)

    for x, context in zip(batches[rank], (deferred, nullcontext), strict=True):
        with context():
            with torch.autocast(device, torch.bfloat16):
                y = wrapped(x)
            loss_of(y).backward()

    assert_near(gathered(), [grad / ranks for grad in expected_of(original, *batches.flatten(0, 1))[2]])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
