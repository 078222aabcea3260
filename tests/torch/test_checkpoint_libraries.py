"""Each format's own library packs a layer, and the loader finds the weights that the library does."""

import sys
from importlib import import_module, util
from types import ModuleType

import pytest
import torch

from bwgen import formats

ROWS, LENGTH, BLOCK = 32, 256, 64


@pytest.fixture
def module_of(monkeypatch):
    """One module of a library, without the `__init__` that imports models for an older transformers."""

    def load(name):
        parts = name.split(".")
        if not (found := util.find_spec(parts[0])):
            pytest.skip(f"{parts[0]} is not installed")
        for depth in range(1, len(parts)):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = ["/".join([*found.submodule_search_locations, *parts[1:depth]])]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return import_module(name)

    return load


def layer(group_of, least_zero=0):
    torch.manual_seed(0)
    zeros = torch.randint(least_zero, 16, (ROWS, LENGTH // BLOCK))
    scales = torch.randint(1, 9, zeros.shape) / 4
    linear = torch.nn.Linear(LENGTH, ROWS, bias=False, dtype=torch.float16)
    linear.weight.data[:] = (torch.randint(16, (ROWS, LENGTH)) - zeros[:, group_of]) * scales[:, group_of]
    return linear, scales, zeros


def dense(q):
    zeros, scales = (each.float().repeat_interleave(q.block, 1) for each in (q.zeros, q.scales))
    weights = (formats.unpack(q.values, "u4") - zeros) * scales
    return weights if q.order is None else weights[:, q.order.argsort()]


@pytest.mark.parametrize("act_order", [False, True])
def test_auto_gptq(module_of, act_order):
    pytest.importorskip("transformers.pytorch_utils")
    group_of = (torch.randperm(LENGTH) if act_order else torch.arange(LENGTH)).int() // BLOCK
    linear, scales, zeros = layer(group_of, least_zero=1)  # its packer spoils the neighbours of a 0
    packed = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, BLOCK, LENGTH, ROWS, False)
    packed.pack(linear, scales, zeros.float(), group_of)
    q = formats.from_gptq(packed.qweight, packed.qzeros, packed.scales, packed.g_idx)
    assert dense(q).equal(packed(torch.eye(LENGTH).half()).T.float()) and dense(q).equal(
        linear.weight.float()
    )


def test_auto_awq(module_of):
    linear, scales, zeros = layer(torch.arange(LENGTH) // BLOCK)
    kind = module_of("awq.modules.linear.gemm").WQLinear_GEMM
    packed = kind.from_linear(linear, 4, BLOCK, scales=scales.T, zeros=zeros.T)
    assert dense(formats.from_awq(packed.qweight, packed.qzeros, packed.scales)).equal(linear.weight.float())


@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors(symmetric):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, group_size=BLOCK, symmetric=symmetric)
    scheme, kind = QuantizationScheme(targets=[], weights=weights), compressors.PackedQuantizationCompressor
    linear, scales, zeros = layer(torch.arange(LENGTH) // BLOCK)
    points = ((zeros - 8) * (not symmetric)).to(torch.int8)
    plain = {"weight": linear.weight.data, "weight_scale": scales.half(), "weight_zero_point": points}
    state = kind.compress(plain, scheme)
    q = formats.from_compressed_tensors(**{name: x for name, x in state.items() if name != "weight_shape"})
    assert dense(q).equal(kind.decompress(state, scheme)["weight"].float())
