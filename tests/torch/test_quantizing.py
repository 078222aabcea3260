"""The kernel behind `formats.quantize` gives NumPy's bytes. CPU tensors take it in the simulator."""

import numpy as np
import pytest
import torch

from bwgen import formats
from bwgen.torch import quantizing
from bwgen.torch.operators import kernel_of
from bwgen.torch.specs import TYPES
from tests.torch.test_traced_formats import as_bytes, in_numpy

FORMATS = {
    "nvfp4": ("e2m1", 6.0, 16, "e4m3"),
    "mxfp8": ("e4m3", 448.0, 32, "e8m0"),
    "mxfp8_e5m2": ("e5m2", 57344.0, 32, "e8m0"),
    "mxfp6": ("e3m2", 28.0, 32, "e8m0"),
    "mxfp6_e2m3": ("e2m3", 7.5, 32, "e8m0"),
    "mxfp4": ("e2m1", 6.0, 32, "e8m0"),
    "int4": ("i4", 7.0, 128, "f32"),
    "fp8": ("e4m3", 448.0, 128, "f32"),
}


def every_magnitude(rows, length):
    """Rows from subnormal to nearly overflowing, of few bits so that many quotients are ties."""
    random = np.random.default_rng(0)
    x = random.integers(-255, 256, (rows, length)) * np.exp2(np.linspace(-149, 119, rows).round())[:, None]
    x[1], x[2, :2], x[3, 5], x[4, -1] = 0, (-0.0, 3e38), -np.inf, np.nan
    x[5] = np.nextafter(np.float32(2.0**-118), np.float32(0))
    return torch.tensor(x, dtype=torch.float32)


QUICK = {("mxfp8", 64), ("mxfp6", 77), ("nvfp4", 96), ("int4", 77)}
CASES = [
    pytest.param(name, length, scale, marks=() if (name, length) in QUICK else pytest.mark.exhaustive)
    for name in FORMATS
    for length, scale in ((64, None), (77, 0.3), (96, 3.0))
]


@pytest.mark.parametrize(("name", "length", "global_scale"), CASES)
def test_the_kernel_gives_the_bytes_that_numpy_does(device, name, length, global_scale):
    x = every_magnitude(90 if device == "cpu" else 9000, length).to(device)
    scales = global_scale and torch.tensor(global_scale, device=device)
    with np.errstate(over="ignore"):
        wanted = in_numpy(x, name, global_scale or 1.0)
    assert as_bytes(quantizing.quantized(x, scales, *FORMATS[name])) == wanted


def test_the_kernel_rounds_scales_up_as_numpy_does(device):
    x = every_magnitude(90, 64).to(device)
    wanted = formats.quantize(x.cpu().numpy(), "mxfp8", rounding="up")
    assert as_bytes(quantizing.quantized(x, None, *FORMATS["mxfp8"], up=True)) == as_bytes(wanted)


@pytest.mark.parametrize("block", [32, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_gives_int4_scales_of_the_inputs_type(device, dtype, block):
    x, tiny = every_magnitude(90, 70).to(dtype), torch.tensor(2.0**-6)
    wanted = formats.quantize(x, "int4", block=block, global_scale=tiny)
    found = quantizing.quantized(x.to(device), tiny.to(device), "i4", 7.0, block, TYPES[dtype])
    assert as_bytes(found[:1]) == as_bytes(wanted[:1])
    torch.testing.assert_close(found[1].cpu(), wanted.scales, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rounding", ["standard", "up"])
@pytest.mark.parametrize("name", ["int4", "fp8", "nvfp4"])
def test_torch_and_numpy_quantize_bf16_alike(device, name, rounding):
    x = every_magnitude(90, 200).to(device, torch.bfloat16)
    found = formats.quantize(x, name, rounding=rounding)
    values, scales = formats.quantize(x.float().cpu().numpy().astype("bfloat16"), name, rounding=rounding)
    assert as_bytes(found[:1]) == [(values if name == "fp8" else formats.pack(values)).tobytes()]
    np.testing.assert_array_equal(found.scales.float().cpu(), scales.astype("float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_quantize_takes_the_kernel_on_a_gpu_for_any_view(name):
    x, scales = torch.randn(50, 3, 200).half().transpose(0, 1)[..., 1:], torch.rand(3, 1, 1)
    kernel_of.cache_clear()
    found = formats.quantize(x.cuda(), name, global_scale=scales)
    wanted = formats.quantize(x, name, global_scale=scales)
    assert kernel_of.cache_info().currsize == 1 and as_bytes(found) == as_bytes(wanted)
    assert [(each.dtype, each.shape) for each in found] == [(each.dtype, each.shape) for each in wanted]
