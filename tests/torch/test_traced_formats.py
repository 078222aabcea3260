"""`bwgen.formats` gives NumPy's bytes on any device, and inside graphs, where Python sees no values."""

import re

import numpy as np
import pytest
import torch

import bwgen.torch
from bwgen import ArgumentError, formats

NAMES = ["nvfp4", "mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e2m3", "mxfp4"]
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]


def activations(device, rows=300, length=200):
    """In bf16, many quotients are ties."""
    x = torch.randn(rows, length) * torch.logspace(-3, 3, rows)[:, None]
    x[0], x[1, 0], x[2, -1] = 0, torch.inf, torch.nan
    return x.to(device, torch.bfloat16)


def as_bytes(arrays):
    """The NaNs of f32 are made alike."""
    if isinstance(arrays[0], torch.Tensor):
        arrays = [x.where(x == x, torch.nan) if x.dtype == torch.float32 else x for x in arrays]
        return [each.contiguous().view(torch.uint8).cpu().numpy().tobytes() for each in arrays]
    is_packed = re.compile("float[46]_|int4").match
    return [(formats.pack(each) if is_packed(each.dtype.name) else each).tobytes() for each in arrays]


def in_numpy(x, name, global_scale=1.0):
    return as_bytes(formats.quantize(x.float().cpu().numpy(), name, global_scale=global_scale))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.each_value
def test_quantize_compiles_to_one_graph_with_the_same_bytes(device, name, backend):
    x, compiled = activations(device), torch.compile(formats.quantize, fullgraph=True, backend=backend)
    traced, eager = compiled(x, name), formats.quantize(x, name)
    assert as_bytes(traced) == as_bytes(eager) == in_numpy(x, name)
    assert [(each.dtype, each.shape) for each in traced] == [(each.dtype, each.shape) for each in eager]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sample", ["mxfp8", "nvfp4"])
def test_quantizing_and_multiplying_compile_to_one_graph(device, sample, backend):
    operator = bwgen.torch.operator(bwgen.sample(sample), "sm_100a", "sim")

    def product(x):
        values, scales = formats.quantize(x, sample)
        operand, alpha = (values, formats.block_scales(scales)), [x.new_ones(())] * (sample == "nvfp4")
        return operator(*operand, *operand, *alpha)

    x = torch.randn(24, 64, device=device)
    assert torch.equal(torch.compile(product, fullgraph=True, backend=backend)(x), product(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_global_scale_is_found_and_used_in_one_graph_for_any_number_of_rows(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def compiled(x):
        scale = formats.nvfp4_global_scale(x)
        values, scales = formats.quantize(x, "nvfp4", global_scale=scale)
        return scale, values, scales, formats.block_scales(scales)

    for rows, stance in ((300, "default"), (177, "fail_on_recompile")):
        torch._dynamo.mark_dynamic(x := activations(device, rows), 0)
        with torch.compiler.set_stance(stance):
            scale, *quantized, blocked = compiled(x)
        assert scale.item() == formats.nvfp4_global_scale(x.float().cpu().numpy())
        assert as_bytes(quantized) == in_numpy(x, "nvfp4", scale)
        assert as_bytes([blocked]) == as_bytes([formats.block_scales(quantized[1])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_quantize_takes_a_number_that_changes(device, backend):
    x, compiled = activations(device), torch.compile(formats.quantize, fullgraph=True, backend=backend)
    for scale, stance in ((0.3, "default"), (7.0, "default"), (0.6, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert as_bytes(compiled(x, "nvfp4", global_scale=scale)) == in_numpy(x, "nvfp4", scale)


def test_a_global_scale_may_come_from_either_library_and_any_device(device):
    x, scales = activations(device), np.linspace(0, 3, 300)[:, None]
    for given in (scales, torch.tensor(scales), torch.tensor(scales, device=device, requires_grad=True)):
        assert as_bytes(formats.quantize(x, "nvfp4", global_scale=given)) == in_numpy(x, "nvfp4", scales)
    assert formats.quantize(x.to("meta"), "nvfp4", global_scale=scales).scales.shape == (300, 13)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wrong_global_scale_is_an_error_where_it_can_be_read_and_a_nan_scale_in_a_graph(device, backend):
    x = torch.tensor([0.0, 600, 6, 6, 6, 6], device=device)[:, None].repeat(1, 16)
    given = torch.tensor([0, 100, 0, -1, torch.inf, torch.nan], device=device)[:, None]
    with pytest.raises(ArgumentError, match=r"for x\[2, :\] it is 0"):
        formats.quantize(x, "nvfp4", global_scale=given)

    compiled = torch.compile(formats.quantize, fullgraph=True, backend=backend)
    values, scales = compiled(x, "nvfp4", global_scale=given)

    assert values[:, 0].tolist() == [0, 0x77, 0, 0, 0, 0]
    assert scales.view(torch.uint8)[:, 0].tolist() == [1, 0x38, 0x7F, 0x7F, 0x7F, 0x7F]


@pytest.mark.parametrize("backend", BACKENDS)
def test_packing_blocking_and_compressing_compile_and_so_do_their_inverses(device, backend):
    def there_and_back(a):
        packed, blocked, compressed = formats.pack(a, "e3m2"), formats.block_scales(a), formats.compress(a)
        back = formats.unpack(packed, "e3m2", 70), formats.unblock_scales(blocked, a.shape)
        return packed, blocked, compressed.values, compressed.metadata, *back, formats.decompress(compressed)

    a = torch.randint(64, (130, 70), dtype=torch.uint8, device=device)
    a[:, ::2] = 0
    compiled = torch.compile(there_and_back, fullgraph=True, backend=backend)
    assert as_bytes(compiled(a)) == as_bytes(there_and_back(a))


@pytest.mark.parametrize(
    ("call", "message"), [(lambda a: formats.pack(a, "u4"), "from 0 to 15"), (formats.compress, "not 2:4")]
)
def test_a_graph_still_refuses_what_would_be_lost(call, message):
    a = torch.full((2, 4), 16, dtype=torch.uint8)
    with pytest.raises(ArgumentError, match=message):
        call(a)
    with pytest.raises(RuntimeError, match=message):
        torch.compile(call, fullgraph=True, backend="aot_eager")(a)


@pytest.mark.gpu
def test_quantize_replays_from_a_cuda_graph():
    x, graph = torch.zeros_like(activations("cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale = formats.nvfp4_global_scale(x)
        nvfp4, mxfp8 = formats.quantize(x, "nvfp4", global_scale=scale), formats.quantize(x, "mxfp8")

    x.copy_(activations("cuda"))
    graph.replay()

    assert as_bytes(nvfp4) == in_numpy(x, "nvfp4", scale) and as_bytes(mxfp8) == in_numpy(x, "mxfp8")
