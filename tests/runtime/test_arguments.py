"""What a call takes and refuses, in the simulator."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import bwgen
from bwgen import formats
from bwgen.runtime.arrays.views import View, aligned_bytes
from bwgen.signature import MemoryLayout
from tests.runtime.samples import BF16, SCALED, SMALL, integers, product, sample

A, B = integers(24, 32), integers(40, 32)
D = np.zeros((24, 40), np.float32)


@pytest.fixture(scope="module")
def kernel():
    return bwgen.build(SCALED, "sm_100a", "sim")


def aligned(*shape):
    return aligned_bytes(2 * int(np.prod(shape))).view(np.float16).reshape(shape)


def test_inputs_go_by_position_or_name_and_an_output_by_name_is_written_in_place(kernel):
    d = D.copy()

    assert kernel(A, alpha=0.5, d=d, b=B) is d
    assert_array_equal(d, product(A, B) / 2)
    assert_array_equal(kernel.reference(A, B, 0.5), d)


def test_without_arguments_a_kernel_runs_on_its_example_inputs(kernel):
    assert_array_equal(kernel(), kernel(**kernel.example_inputs(seed=0)))
    assert kernel.example_inputs(seed=1, M=3)["a"].shape == (3, 32)
    assert bwgen.build(SCALED, device="sim", dims={"N": 8})().shape == (24, 8)


def test_outputs_come_in_the_order_declared_and_the_reference_changes_no_inout():
    kernel = sample("weight_grad", device="sim")
    dy, x, dw = integers(16, 24, dtype=BF16), integers(16, 40, dtype=BF16), np.ones((24, 40), np.float32)
    expected = kernel.reference(dy, x, dw)

    results = kernel(dy, x, dw)

    assert results[0] is dw
    assert_array_equal(dw, 1 + product(dy.T, x.T))
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(result, wanted)


def test_a_bound_launch_sees_its_arrays_as_they_are_now(kernel):
    a = A.copy()
    launch = kernel.bind(a, B, 1.0)
    d = launch()
    a *= 2

    assert launch() is d
    assert_array_equal(d, 2 * product(A, B))


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((A, B), {}, "`alpha` is missing"),
        ((A, B, 1, D), {}, "pass outputs by name"),
        ((A, B, 1), {"a": A}, "`a` was given twice"),
        ((A, B), {"alhpa": 1}, "did you mean `alpha`"),
        ((A.astype(BF16), B, 1), {}, "`a` holds bfloat16, but it is declared f16"),
        ((A.astype(">f2"), B, 1), {}, "`a` holds >f2"),
        ((A.tolist(), B, 1), {}, "`a` must be an array"),
        ((A[0], B, 1), {}, r"`a` has the shape \[32\], but it must be \[M, K\]"),
        ((A, B[:, :8], 1), {}, r"`b` has the shape \[40, 8\].*`a` makes K 32"),
        ((A, B, 1), {"d": D.T}, r"`d` has the shape \[40, 24\]"),
        ((A, B, np.complex64(1j)), {}, "`alpha` must be a number"),
        ((A, B, "1"), {}, "`alpha` must be a number"),
        ((A, B, np.ones(2)), {}, "`alpha` must be a number"),
        ((A, B, 1), {"d": np.broadcast_to(D, D.shape)}, "`d` is read-only"),
        ((A, B, 1), {"d": as_strided(D, D.shape, (156, 4))}, "elements of `d` share memory"),
        ((D.view(np.float16)[:, :32], B, 1), {"d": D}, "`d` overlaps `a`"),
        ((aligned_bytes(1536, 1).view(np.float16).reshape(24, 32), B, 1), {}, "multiples of their 2 bytes"),
        ((as_strided(A, (2**31, 32), (0, 2)), B, 1), {}, "M can be at most 2147483647"),
    ],
)
def test_a_wrong_argument_is_refused_by_name_before_anything_is_written(kernel, args, kwargs, words):
    with pytest.raises(bwgen.ArgumentError, match=words):
        kernel(*args, **kwargs)
    assert not D.any()


def test_two_outputs_may_interleave_but_not_overlap():
    kernel = sample("linear_gelu", device="sim", dims=SMALL)
    inputs, room = kernel.example_inputs(), np.zeros((24, 80), BF16)

    assert kernel.check(**inputs, pre=room[:, :40], y=room[:, 40:]).passed
    with pytest.raises(bwgen.ArgumentError, match="`pre` overlaps `y`"):
        kernel(**inputs, pre=room[:, :40], y=room[:, 39:79])


def test_a_view_overlaps_itself_exactly_when_two_elements_share_an_address():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape, strides = random.integers(1, 5, 3), random.integers(-9, 10, 3)
        offsets = {int(np.dot(index, strides)) for index in np.ndindex(*shape)}
        view = View(1 << 20, tuple(shape.tolist()), tuple(strides.tolist()), "uint8", 1)
        assert view.overlaps_itself() == (len(offsets) < view.size)


@pytest.mark.parametrize(
    ("a", "layout"),
    [
        (aligned(24, 32), MemoryLayout(1, 64)),
        (aligned(32, 24).T, MemoryLayout(0, 16)),
        (aligned(24, 65)[:, :32], MemoryLayout(1, 2)),
        (aligned(24, 64)[:, 4:36], MemoryLayout(1, 8)),
        (aligned(24, 64)[:, ::2], MemoryLayout(None, 4)),
        (aligned(24, 32)[::-1], MemoryLayout(1, 2)),
        (aligned(1, 33)[:, :32], MemoryLayout(1, 128)),
        (np.broadcast_to(aligned(32), (24, 32)), MemoryLayout(1, 2)),
    ],
)
def test_a_view_is_described_by_its_adjacent_axis_and_alignment(kernel, a, layout):
    assert kernel.call_for(a, B, 1).layouts["a"] == layout


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda rows: integers(rows, 65)[:, :64], id="rows of stride 65"),
        pytest.param(lambda rows: integers(rows * 64 + 1)[1:].reshape(rows, 64), id="off by one element"),
        pytest.param(lambda rows: integers(128, rows)[::-2].T, id="transposed, stepped and reversed"),
        pytest.param(lambda rows: np.broadcast_to(integers(64), (rows, 64)), id="broadcast"),
    ],
)
def test_awkward_views_are_right_and_nothing_round_the_output_is_written(arch, view):
    a, b, room = view(24), view(41), np.full((26, 43), np.nan, np.float32)

    bwgen.build(SCALED, arch, "sim")(a, b, 1.0, d=room[1:-1, 1:-1])

    assert_array_equal(room, np.pad(product(a, b), 1, constant_values=np.nan))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_a_vocabulary_of_50257_is_right(arch):
    a, b = integers(8, 16), integers(50257, 16)
    assert_array_equal(bwgen.build(SCALED, arch, "sim")(a, b, 1.0), product(a, b))


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_rows_more_than_2_to_the_32_bytes_apart_are_read_and_gathered(arch):
    x = np.zeros((524289, 4096), BF16)[:, :64]  # the system backs only the pages that are touched
    x[[1, -1]] = integers(2, 64, dtype=BF16)
    w, token = integers(1, 16, 64, dtype=BF16), np.array([524288, 1, 0], np.int32)

    gathered = sample("moe", arch=arch, device="sim")(x, token, np.array([3], np.int32), w)
    strided = sample("gemm", arch=arch, device="sim")(x[::262144], w[0])

    assert_array_equal(gathered.astype(np.float32), product(x[token], w[0]))
    assert_array_equal(strided.astype(np.float32), product(x[::262144], w[0]))


def test_four_bit_operands_are_the_same_packed_or_one_to_a_byte():
    kernel = sample("nvfp4", arch="sm_100a", device="sim", dims={"M": 24, "N": 40, "K": 96})
    inputs = kernel.example_inputs()
    a = integers(24, 96, dtype=ml_dtypes.float4_e2m1fn)
    packed = inputs | {
        "a": formats.pack(a),
        "sa": inputs["sa"].view(np.uint8).ravel(),
        "alpha": np.float32([2]),
    }

    assert_array_equal(kernel(**packed), kernel(**inputs | {"a": a, "alpha": np.float32(2)}))
    assert kernel.check(**packed).passed
    with pytest.raises(bwgen.ArgumentError, match="`sa` has 144 bytes of blocked scales, and needs 1024"):
        kernel(**inputs | {"sa": np.zeros((24, 6), np.uint8)})
    with pytest.raises(bwgen.ArgumentError, match=r"`b` has .* `a` makes K 93 to 94"):
        kernel(**packed | {"a": packed["a"][:, :-1]})


def test_a_sparse_operand_must_come_whole_from_compress():
    kernel = sample("sparse", arch="sm_100a", device="sim", dims=SMALL)
    a, b = kernel.example_inputs().values()

    with pytest.raises(bwgen.ArgumentError, match="`a` is sparse, and was not compressed"):
        kernel(formats.decompress(a), b)
    with pytest.raises(bwgen.ArgumentError, match="`a` has 2048 bytes of metadata, and needs 8192"):
        kernel(formats.Compressed(a.values, a.metadata[:, :1], a.shape), b)
    with pytest.raises(bwgen.ArgumentError, match="the values of `a` have the shape"):
        kernel(formats.Compressed(a.values[:8], a.metadata, a.shape), b)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_producer_is_read_with_its_strides(kernel):
    class Old(Foreign):
        def __init__(self, array):
            super().__init__(array)
            self.__dlpack__ = lambda stream: array.__dlpack__()

    a, frozen = integers(32, 48).T[1::2], np.broadcast_to(D, D.shape)
    assert_array_equal(kernel(Foreign(a), Old(B), 1.0), product(a, B))
    with pytest.raises(bwgen.ArgumentError, match="`d` is read-only"):
        kernel(A, B, 1.0, d=Foreign(frozen))


def test_a_dlpack_producer_may_hold_bool():
    kernel = bwgen.build(SCALED.replace("b: f16", "b: bool"), "sm_90a", "sim")
    assert_array_equal(kernel(A, Foreign(B > 0), 1.0), product(A, B > 0))


def test_torch_tensors_give_torch_tensors_and_autograd_sees_a_write(kernel):
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(integers(32, 24)).T, torch.nn.Parameter(torch.from_numpy(B))

    d = kernel(a, b, torch.tensor(2.0))
    assert torch.equal(d, 2 * a.float() @ b.float().T)

    loss = (d * torch.ones(1, requires_grad=True)).sum()
    kernel(a, b, 1.0, d=d)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(bwgen.ArgumentError, match="`a` cannot be read"):
        kernel(a.to("meta"), b, 1.0)


def test_jax_arrays_give_jax_arrays_and_are_never_written():
    jax = pytest.importorskip("jax")
    kernel = sample("weight_grad")
    dy, x, dw = integers(16, 24, dtype=BF16), integers(16, 40, dtype=BF16), jax.numpy.ones((24, 40))

    new, db = kernel(jax.numpy.asarray(dy), jax.numpy.asarray(x), dw)

    assert isinstance(new, jax.Array) and isinstance(db, jax.Array)
    assert_array_equal(new, 1 + product(dy.T, x.T))
    assert_array_equal(dw, np.ones((24, 40)))
    assert kernel.check(dy, x, dw).passed
    with pytest.raises(bwgen.ArgumentError, match="being traced"):
        jax.jit(kernel)(dy, x, dw)


def test_a_counter_that_a_kernel_leaves_set_is_a_fault():
    kernel = bwgen.build(SCALED, "sm_90a", "sim", {"split_k": 2})
    simulation = kernel.simulation(integers(24, 256), integers(40, 256), 1.0)
    simulation.run()
    simulation.counters[0] = 1
    declarations = simulation.ptx[: simulation.ptx.index("\n{")]

    with pytest.raises(bwgen.sim.Fault, match="left counter 0"):
        simulation.run(declarations + "\n{ ret; }")


@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"arch": "sm_80"}, {"dims": {"Q": 1}}, {"sms": 0}, {"seed": None}]
)
def test_a_bad_option_is_refused_when_the_kernel_is_built(options):
    with pytest.raises(bwgen.Error):
        bwgen.build(SCALED, **options)
