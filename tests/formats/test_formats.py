import itertools

import ml_dtypes
import numpy as np
import pytest

from bwgen import formats
from bwgen.errors import ArgumentError
from bwgen.isa.formats import FORMATS

QUANTIZED = {
    "mxfp8": ("e4m3", 8),
    "mxfp8_e5m2": ("e5m2", 15),
    "mxfp6": ("e3m2", 4),
    "mxfp6_e2m3": ("e2m3", 2),
    "mxfp4": ("e2m1", 2),
}


def random_bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def normal(*shape):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * np.exp2(rng.integers(-6, 6, (*shape[:-1], 1)))).astype(np.float32)


def pruned(dtype, *shape):
    group = 2 if dtype == "float32" else 4
    rng, groups = np.random.default_rng(0), -(-shape[-1] // group)
    kept = rng.random((*shape[:-1], groups, group)).argsort(-1) < group // 2
    return (rng.integers(1, 8, shape) * kept.reshape(*shape[:-1], groups * group)[..., : shape[-1]]).astype(
        dtype
    )


def test_the_lower_index_is_packed_in_the_lower_bits():
    assert formats.pack(np.array([0.5, -6, 1], ml_dtypes.float4_e2m1fn)).tolist() == [0xF1, 0x02]
    assert formats.pack(np.array([-1, 2], ml_dtypes.int4)).tolist() == [0x2F]
    codes = np.array([0b000001, 0b100011, 0b110111, 0b101010, 0b111111], np.uint8)
    assert formats.pack(codes, "e3m2").tolist() == [0b11000001, 0b01111000, 0b10101011, 0b00111111]


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "i4", "u4"])
def test_unpacking_undoes_packing(name):
    format = FORMATS[name]
    for length in range(10):
        codes = random_bytes(2, 3, length) >> 8 - format.bits
        unpacked = formats.unpack(formats.pack(codes.view(format.dtype_name)), name, length)
        assert unpacked.dtype == format.dtype_name and np.array_equal(unpacked.view(np.uint8), codes)


def test_a_blocked_scale_is_at_the_byte_that_cublas_reads_and_the_padding_is_zero():
    scales = random_bytes(2, 200, 7)
    expected = np.zeros((2, 2 * 2 * 512), np.uint8)
    r, s = np.indices(scales.shape[1:])
    expected[:, 512 * (r // 128 * 2 + s // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + s % 4] = scales
    blocked = formats.block_scales(scales.view(ml_dtypes.float8_e8m0fnu))
    assert blocked.dtype == ml_dtypes.float8_e8m0fnu and blocked.flags.c_contiguous
    assert np.array_equal(blocked.view(np.uint8), expected.reshape(2, 2, 2, 512))
    assert np.array_equal(formats.unblock_scales(blocked.ravel(), scales.shape).view(np.uint8), scales)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
def test_a_code_is_where_the_tensor_core_reads_it_and_places_its_values(dtype):
    a = pruned(dtype, 200, 301)
    compressed, group = formats.compress(a), 2 if dtype == "float32" else 4
    m, g = np.indices((200, -(-301 // group)))
    if a.itemsize > 1:
        lane, nibble = 16 * (m % 128 // 16) + 8 * (g % 8 // 4) + m % 8, 4 * (m // 8 % 2) + g % 4
    else:
        lane, nibble = m % 128, g % 8
    codes = (
        compressed.metadata[m // 128, g // 32, 16 * lane + 4 * (g % 32 // 8) + nibble // 2]
        >> 4 * (nibble % 2)
        & 15
    )
    dense = np.zeros((200, 304), dtype)
    if group == 2:
        dense[m, 2 * g + (codes == 0xE)] = compressed.values
    else:
        dense[m, 4 * g + (codes & 3)], dense[m, 4 * g + (codes >> 2)] = (
            compressed.values[:, ::2],
            compressed.values[:, 1::2],
        )
    assert np.array_equal(dense[:, :301], a)
    assert compressed.values.strides[0] % 128 == 0 and compressed.metadata.shape[1] % 4 == 0
    nibbles = {*(compressed.metadata & 15).flat, *(compressed.metadata >> 4).flat}
    assert nibbles == ({4, 14} if group == 2 else {4, 8, 9, 12, 13, 14})


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (1, 1), (2, 3, 130, 514)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_decompressing_undoes_compressing(dtype, shape):
    a = pruned(dtype, *shape)
    assert np.array_equal(formats.decompress(formats.compress(a)), a)


def test_groups_with_two_non_zeros_or_fewer_equal_dense_whatever_the_sign_of_their_zeros():
    groups = [g for g in itertools.product([0.0, -0.0, 3.0, np.nan], repeat=4) if np.count_nonzero(g) <= 2]
    a = np.array(groups, np.float16)
    np.testing.assert_array_equal(formats.decompress(formats.compress(a)) + 0, a + 0)


def test_three_non_zeros_in_a_group_are_refused_with_their_position():
    a = np.zeros((2, 6, 16), np.float16)
    a[1, 4, 9:12] = 1
    with pytest.raises(ArgumentError, match=r"not 2:4 sparse: \[1, 4, 8:12\]"):
        formats.compress(a)


@pytest.mark.parametrize("name", QUANTIZED)
def test_microscaling_follows_the_ocp_conversion(name):
    (element, top), x = QUANTIZED[name], normal(3, 40, 96)
    dtype = FORMATS[element].dtype_name
    largest = float(ml_dtypes.finfo(dtype).max)
    x[0] = np.rint(x[0] * 4) / 4 + 64 * (np.arange(96) % 32 == 0)  # ties
    scales = np.exp2(np.floor(np.log2(np.abs(x).reshape(3, 40, 3, 32).max(-1))) - top)
    expected = np.clip(x / scales.repeat(32, -1), -largest, largest).astype(dtype)
    quantized = formats.quantize(x, name)
    assert quantized.scales.dtype == ml_dtypes.float8_e8m0fnu
    assert np.array_equal(quantized.scales.astype(float), scales)
    assert quantized.values.dtype == dtype and quantized.values.tobytes() == expected.tobytes()


def test_nvfp4_scales_each_16_elements_by_their_largest_over_six():
    x = normal(20, 40)
    alpha = formats.nvfp4_global_scale(x)
    values, scales = formats.quantize(x, "nvfp4", global_scale=alpha)
    assert scales.shape == (20, 3) and scales.astype(float).max() == 448
    assert np.array_equal(
        scales[:, 0], (np.abs(x[:, :16] / alpha).max(1) / 6).astype(ml_dtypes.float8_e4m3fn)
    )
    restored = values.astype(float) * scales.astype(float).repeat(16, 1)[:, :40] * alpha
    assert (np.linalg.norm(restored - x, axis=1) < 0.15 * np.linalg.norm(x, axis=1)).all()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_a_block_of_zeros_stays_zero_and_one_that_is_not_finite_gets_a_nan_scale(name):
    values, scales = formats.quantize(np.array([[0.0, 0], [1, np.inf], [np.nan, 1]]), name)
    np.testing.assert_equal(values.astype(float) * scales.astype(float), [[0, 0], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(1,), (3, 1), (3, 1, 1), (3, 3, 1), (3, 3, 1, 1)], ids=str)
def test_each_row_or_expert_is_quantized_as_it_is_alone_with_its_global_scale(name, shape):
    x = normal(3, 3, 48 if name == "nvfp4" else 96)  # three of every axis, so that a wrong one broadcasts
    given = np.geomspace(0.01, 30, np.prod(shape)).reshape(shape)
    values, scales = formats.quantize(x, name, global_scale=given)
    for row, scale in np.ndenumerate(np.broadcast_to(given.reshape(shape[:3]), (3, 3, 1))[..., 0]):
        alone = formats.quantize(x[row], name, global_scale=float(scale))
        assert (values[row].tobytes(), scales[row].tobytes()) == tuple(each.tobytes() for each in alone)


def test_rows_come_back_by_their_own_global_scale_which_is_zero_for_zeros():
    x = np.array([[600], [6], [0]], np.float32).repeat(48, 1)
    given = x[:, :1] / 6
    values, scales = formats.quantize(x, "nvfp4", global_scale=given)
    assert np.array_equal(values.astype(float) * scales.astype(float).repeat(16, 1) * given, x)


@pytest.mark.parametrize("wrong", [0, -2, np.inf, np.nan])
def test_a_global_scale_that_cannot_give_x_back_is_refused_in_any_form(wrong):
    for given in (wrong, np.float32(wrong), np.array(wrong), [wrong]):
        with pytest.raises(ArgumentError, match="positive and finite"):
            formats.quantize(normal(2, 32), "nvfp4", global_scale=given)
    with pytest.raises(ArgumentError, match=rf"for x\[1, :\] it is {wrong}"):
        formats.quantize(normal(2, 32), "nvfp4", global_scale=np.array([[1], [wrong]]))


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value encountered in cast")
@pytest.mark.parametrize("global_scale", [1e-30, 1.0, 1e30])
def test_no_e4m3_scale_is_negative_and_only_inf_and_nan_make_one_nan(global_scale):
    x = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)[:, None]
    codes = formats.quantize(x, "nvfp4", global_scale=global_scale).scales.view(np.uint8)
    assert codes.max() < 0x80 and np.array_equal(codes == 0x7F, ~np.isfinite(x))


@pytest.mark.parametrize(
    ("dtype", "name", "least", "most"),
    [
        ("uint8", "u4", 0, 15),
        ("uint8", "i4", 0, 15),
        ("uint8", "e3m2", 0, 63),
        ("int8", "i4", -8, 7),
        ("int8", "u4", 0, 15),
        ("int8", "e2m1", 0, 15),
    ],
)
def test_pack_takes_the_bytes_that_fit_and_refuses_all_others(dtype, name, least, most):
    for value in np.arange(256).astype(dtype):
        elements = np.array([[0, 0], [value, 0]], dtype)
        if least <= value <= most:
            assert formats.pack(elements, name)[1, 0] == value % (most - least + 1)
        else:
            with pytest.raises(ArgumentError, match=rf"from {least} to {most}: \[1, 0\] holds {value},"):
                formats.pack(elements, name)


def test_torch_tensors_give_the_bytes_that_numpy_arrays_do():
    torch = pytest.importorskip("torch")

    def same(tensor, array):
        return tensor.contiguous().view(torch.uint8).numpy().tobytes() == array.tobytes()

    x = normal(2, 70, 130).swapaxes(1, 2)
    for name in [*QUANTIZED, "nvfp4"]:
        ours, theirs = formats.quantize(x, name), formats.quantize(torch.tensor(x, requires_grad=True), name)
        narrow = ours.values.dtype.name[5] != "8"
        assert same(theirs.values, formats.pack(ours.values) if narrow else ours.values)
        assert same(formats.block_scales(theirs.scales), formats.block_scales(ours.scales))
    assert same(formats.unpack(theirs.values, "e2m1"), ours.values)
    assert formats.nvfp4_global_scale(torch.tensor(x)).item() == formats.nvfp4_global_scale(x)
    for dtype in ("float32", "bfloat16", "float8_e5m2", "int8"):
        a = pruned(dtype, 2, 130, 70)
        tensor = torch.tensor(a.astype(np.float32)).to(getattr(torch, dtype))
        ours, theirs = formats.compress(a), formats.compress(tensor)
        assert theirs.values.dtype == tensor.dtype and theirs.values.stride(1) * a.itemsize % 128 == 0
        assert same(theirs.values, ours.values) and same(theirs.metadata, ours.metadata)
        assert same(formats.decompress(theirs), a)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: formats.quantize(normal(2, 2), "mxfp5"), "did you mean `mxfp"),
        (lambda: formats.quantize(random_bytes(2), "mxfp8"), "floating-point"),
        (lambda: formats.quantize(normal(2, 2), "nvfp4", global_scale=1e-50), "positive"),
        (lambda: formats.quantize(normal(2, 2), "nvfp4", global_scale="max"), "a number or an array"),
        (lambda: formats.quantize(normal(2, 32), "nvfp4", global_scale=np.ones(2)), r"\[2, 1\] for each row"),
        (lambda: formats.quantize(normal(2, 3, 4), "nvfp4", global_scale=np.ones((2, 1))), r"\[2, 1, 1\]"),
        (lambda: formats.quantize(normal(1, 4), "nvfp4", global_scale=np.ones((2, 1))), "does not broadcast"),
        (lambda: formats.block_scales(normal(2, 2)), "one byte"),
        (lambda: formats.block_scales(random_bytes(4)), "at least 2 axes"),
        (lambda: formats.unblock_scales(random_bytes(4), (2, 2)), "512 single bytes"),
        (lambda: formats.compress([[0, 0]]), "not list"),
        (lambda: formats.compress(np.zeros((2, 4))), "float64 cannot be sparse"),
        (lambda: formats.pack(random_bytes(2)), "not a 4- or 6-bit type"),
        (lambda: formats.pack(normal(2, 2), "e2m1"), "does not hold codes"),
        (lambda: formats.unpack(random_bytes(2), "e2m1", 5), "holds 4 elements"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


@pytest.mark.parametrize("name", [*QUANTIZED, "nvfp4"])
def test_a_scale_that_is_rounded_up_is_the_least_with_which_nothing_saturates(name):
    x, block = normal(40, 96), 16 if name == "nvfp4" else 32
    values, scales = formats.quantize(x, name, rounding="up")
    least = np.abs(x).reshape(40, -1, block).max(-1) / np.float32(ml_dtypes.finfo(values.dtype).max)
    below = (scales.view(np.uint8) - 1).view(scales.dtype)
    assert (scales.astype(float) >= least).all() and (below.astype(float) < least).all()
    assert (values == (x / scales.astype(np.float32).repeat(block, -1)).astype(values.dtype)).all()


@pytest.mark.parametrize("block", [None, 32, 200, 10**12])
@pytest.mark.parametrize(
    ("name", "type", "scale_type", "largest"),
    [
        ("int4", "float16", "float16", 7),
        ("int4", "float32", "float32", 7),
        ("fp8", "bfloat16", "float32", 448),
    ],
)
def test_int4_and_fp8_scale_each_blocks_peak_to_the_largest_element(name, type, scale_type, largest, block):
    x, size = normal(6, 200).astype(type), min(block or 128, 200)
    x[0], x[1, 0] = 0, np.inf
    values, scales = formats.quantize(x, name, block=block)
    peaks = np.maximum.reduceat(np.abs(x.astype(np.float32)), range(0, 200, size), -1)
    assert scales.dtype == scale_type and (scales[2:] == (peaks[2:] / largest).astype(scale_type)).all()
    quotients = x[2:].astype(np.float32) / scales[2:].astype(np.float32).repeat(size, -1)[:, :200]
    assert (values[2:] == (quotients.round() if name == "int4" else quotients).astype(values.dtype)).all()
    assert not values[0].astype(float).any() and (scales[0] > 0).all() and np.isnan(scales[1, 0])


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("mxfp8", {"block": 64}, "has blocks of 32"),
        ("int4", {"block": 0}, "a number of elements"),
        ("fp8", {"rounding": "upp"}, "no rounding `upp`"),
    ],
)
def test_a_block_or_a_rounding_that_a_format_lacks_is_refused(name, keys, message):
    with pytest.raises(ArgumentError, match=message):
        formats.quantize(normal(2, 64), name, **keys)
