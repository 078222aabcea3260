import numpy as np
import pytest

from bwgen import formats
from bwgen.errors import ArgumentError


def words(codes, order=range(8)):
    """Eight neighbouring columns to an int32, of which nibble i holds column `order[i]`."""
    nibbles = np.asarray(codes, np.uint32).reshape(len(codes), -1, 8)[..., [*order]] & 15
    return (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def dense(q, length=None):
    """The weights, with their columns back in the activations' order."""
    zeros, scales = (each.astype(float).repeat(q.block, 1)[:, : q.values.shape[1]] for each in q[1:3])
    weights = (q.values.astype(float) - zeros) * scales
    return weights if q.order is None else weights @ np.eye(length)[q.order]


def layer(group_of, rows=16, groups=None):
    """Codes, zero points and scales by row, and the weights that they mean."""
    rng, shape = np.random.default_rng(0), (rows, groups or max(group_of) + 1)
    codes, zeros = rng.integers(0, 16, (rows, len(group_of))), rng.integers(0, 16, shape)
    scales = (rng.integers(1, 9, shape) / 4).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales[:, group_of]


def gptq(codes, zeros, scales):
    return words(codes).T, words(zeros.T - 1), scales.T


@pytest.mark.parametrize(
    ("code", "stored", "v2", "weight"),
    [(9, 7, False, 0.5), (9, 8, True, 0.5), (3, 15, False, 1.5), (3, 0, True, 1.5)],
)
def test_gptq_stores_zero_points_less_one_in_four_bits_and_v2_as_they_are(code, stored, v2, weight):
    qweight, qzeros = words(np.full((8, 128), code)).T, words(np.full((1, 8), stored))
    assert (
        dense(formats.from_gptq(qweight, qzeros, np.full((1, 8), 0.5, np.float16), v2=v2)) == weight
    ).all()


def test_an_awq_word_holds_its_even_columns_first():
    q = formats.from_awq(*[np.int32([[0x75316420]])] * 2, np.ones((1, 8), np.float16))
    assert q.values.astype(int).ravel().tolist() == q.zeros.ravel().tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("length", "block"), [(10944, 128), (7392, 128), (7392, 32), (10944, 64), (7392, 7392)]
)
def test_each_format_gives_the_weights_that_it_stores_in_contiguous_rows(length, block):
    group_of, awq = np.arange(length) // block, (0, 2, 4, 6, 1, 3, 5, 7)
    codes, zeros, scales, weights = layer(group_of)
    for q in (
        formats.from_gptq(*gptq(codes, zeros, scales)),
        formats.from_gptq(*gptq(codes, zeros, scales), group_of),
        formats.from_awq(words(codes.T, awq), words(zeros.T, awq), scales.T),
        formats.from_compressed_tensors(words(codes), scales, words(zeros.T).T, np.full(length, -1)),
    ):
        assert (q.order, q.block, q.zeros.dtype, q.scales.dtype) == (None, block, np.uint8, np.float16)
        assert (dense(q) == weights).all() and all(each.flags.c_contiguous for each in q[:3])


def test_compressed_tensors_without_zero_points_are_symmetric_about_eight():
    q = formats.from_compressed_tensors(words(np.arange(16)[None]), np.float32([[2]]))
    assert dense(q).tolist() == [[*range(-16, 16, 2)]]


@pytest.mark.parametrize(
    ("group_of", "block"),
    [
        (np.arange(512) % 4, 64),
        (np.arange(512) // 128, 128),
        (np.random.default_rng(0).permutation(512) // 128, 32),
    ],
)
def test_each_half_along_k_indexes_the_whole_table_of_scales(group_of, block):
    codes, zeros, scales, weights = layer(group_of)
    whole = formats.from_gptq(*gptq(codes, zeros, scales), group_of)
    assert whole.block == 128 and (dense(whole, 512) == weights).all()
    for half in (slice(256), slice(256, 512)):
        q = formats.from_gptq(*gptq(codes[:, half], zeros, scales), group_of[half])
        assert q.block == block and (dense(q, 256) == weights[:, half]).all()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "qzeros",
            lambda x: x[:1],
            r"`qzeros` has the shape \[1, 2\], and `scales` of \[2, 16\] needs \[2, 2\]",
        ),
        ("scales", lambda x: x.T, r"`scales` has the shape \[16, 2\], and `qweight`"),
        (
            "g_idx",
            lambda x: x[1:],
            r"`g_idx` has the shape \[255\], and `qweight` of \[32, 16\] needs \[256\]",
        ),
        ("g_idx", lambda x: x + 1, r"`g_idx\[128\]` is 2, and there are 2 groups"),
        ("qweight", lambda x: x.astype(np.uint8), "`qweight` is uint8, not int32"),
        ("qzeros", lambda x: None, "`qzeros` is None"),
        ("scales", lambda x: x[None], "`scales` has the shape .* must be a matrix"),
    ],
)
def test_a_tensor_that_disagrees_is_refused_by_name(name, change, message):
    group_of = np.arange(256) // 128
    given = dict(
        zip(("qweight", "qzeros", "scales"), gptq(*layer(group_of)[:3]), strict=True), g_idx=group_of
    )
    with pytest.raises(ArgumentError, match=message):
        formats.from_gptq(**given | {name: change(given[name])})


def test_scales_that_are_no_whole_groups_are_refused():
    with pytest.raises(ArgumentError, match=r"`weight_scale` .* 256 columns, which are not 3 groups"):
        formats.from_compressed_tensors(np.zeros((8, 32), np.int32), np.ones((8, 3), np.float16))
