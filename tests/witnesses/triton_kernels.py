"""The source of the Triton and Gluon witnesses. An argument in capitals is the buffer of that name."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw


@triton.jit
def tma(A, B, D, depth, a_mn_major: tl.constexpr, b_mn_major: tl.constexpr):
    tile: tl.constexpr = (D.block_shape[0], D.block_shape[1])
    m, n = tl.program_id(0) * tile[0], tl.program_id(1) * tile[1]
    total = tl.zeros(tile, D.dtype)
    for k in range(0, depth, A.block_shape[0 if a_mn_major else 1]):
        a = A.load([k, m]).T if a_mn_major else A.load([m, k])
        b = B.load([k, n]) if b_mn_major else B.load([n, k]).T
        total = tl.dot(a, b, total, out_dtype=D.dtype)
    D.store([m, n], total)


@triton.jit
def persistent(A, B, D, rows, columns, depth):
    across = tl.cdiv(columns, 128)
    tiles = tl.cdiv(rows, 128) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True, warp_specialize=True):
        m, n = tile // across * 128, tile % across * 128
        total = tl.zeros((128, 128), tl.float32)
        for k in range(tl.cdiv(depth, 64)):
            total = tl.dot(A.load([m, k * 64]), B.load([n, k * 64]).T, total)
        D.store([m, n], total.to(D.dtype))


@triton.jit
def scales(S, tile, k):
    """S is stored as 512-byte blocks of [32 rows][4 groups of rows][4 along K], as tcgen05.cp takes them."""
    down: tl.constexpr = S.block_shape[1]
    along: tl.constexpr = S.block_shape[2]
    blocks = S.load([0, tile * down, k * along, 0, 0]).reshape(down, along, 32, 4, 4)
    return blocks.trans(0, 3, 2, 1, 4).reshape(down * 128, along * 4)


@triton.jit
def scaled(A, B, S, T, D, steps, a_format: tl.constexpr, b_format: tl.constexpr):
    tile: tl.constexpr = (D.block_shape[0], D.block_shape[1])
    i, j = tl.program_id(0), tl.program_id(1)
    m, n = i * tile[0], j * tile[1]
    total = tl.zeros(tile, tl.float32)
    for k in range(steps):
        a, b = A.load([m, k * A.block_shape[1]]), B.load([n, k * B.block_shape[1]])
        total = tl.dot_scaled(a, scales(S, i, k), a_format, b.T, scales(T, j, k), b_format, total)
    D.store([m, n], total)


@triton.jit
def pointers(A, B, D, columns, depth):
    m = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    n = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for first in range(0, depth, 64):
        k = first + tl.arange(0, 64)
        total = tl.dot(tl.load(A + m * depth + k[None, :]), tl.load(B + n * depth + k[:, None]), total)
    tl.store(D + m * columns + n, total)


@triton.jit
def reversed_rows(A, B, D, rows, depth):
    """Each CTA takes its rows from the far end, by gather4 and scatter4."""
    m, n = rows - 1 - tl.program_id(0) * 128 - tl.arange(0, 128), tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, depth, 64):
        total = tl.dot(A.gather(m, k), B.load([n, k]).T, total)
    D.scatter(total.to(D.dtype), m, n)


@triton.jit
def chained(A, B, V, D, columns):
    """The first product is the second's A, from tensor memory on Blackwell and from registers on Hopper."""
    tile: tl.constexpr = (D.block_shape[0], D.block_shape[1])
    m = tl.program_id(0) * tile[0]
    a = A.load([m, 0])
    total = tl.zeros(tile, tl.float32)
    for n in range(0, columns, 128):
        total = tl.dot(tl.dot(a, B.load([n, 0]).T).to(V.dtype), V.load([0, n]).T, total)
    D.store([m, 0], total)


@triton.jit
def attention(Q, K, V, O, L, queries, keys, causal: tl.constexpr, specialised: tl.constexpr):  # noqa: E741
    """The heads lie one below another. A running peak and sum give the softmax, in base 2."""
    rows: tl.constexpr = Q.block_shape[0]
    step: tl.constexpr = K.block_shape[0]
    depth: tl.constexpr = Q.block_shape[1]
    first, head = tl.program_id(0) * rows, tl.program_id(1)
    i = first + tl.arange(0, rows)
    q = Q.load([head * queries + first, 0])
    peak, total = tl.full((rows,), float("-inf"), tl.float32), tl.zeros((rows,), tl.float32)
    output = tl.zeros((rows, depth), tl.float32)
    end = first + rows + keys - queries if causal else keys
    for key in tl.range(0, end, step, warp_specialize=specialised):
        scores = tl.dot(q, K.load([head * keys + key, 0]).T) * (1.4426950408889634 / depth**0.5)
        if causal:
            seen = key + tl.arange(0, step)[None, :] <= i[:, None] + keys - queries
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        output = tl.dot(weights.to(V.dtype), V.load([head * keys + key, 0]), output * shrink[:, None])
        peak, total = higher, total * shrink + tl.sum(weights, 1)
    O.store([head * queries + first, 0], (output / total[:, None]).to(O.dtype))
    tl.store(L + head * queries + i, (peak + tl.log2(total)) * 0.6931471805599453)


@gluon.jit
def offsets(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    return row * columns + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def staged(pointer, rows: gl.constexpr, columns: gl.constexpr, split: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=split)
    values = gl.load(pointer + offsets(rows, columns, layout))
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, cga_layout=split)
    return gl.allocate_shared_memory(gl.bfloat16, [rows, columns], swizzled, values)


@gluon.jit
def pair(A, B, D):
    """One 256x128x64 product over a CTA pair: each CTA holds 128 rows of A and 64 columns of B."""
    a, b = staged(A, 256, 64, [[1, 0]]), staged(B, 64, 128, [[0, 1]])
    cells: gl.constexpr = bw.TensorMemoryLayout((128, 128), 1, cta_split_num=(2, 1), two_ctas=True)
    layout: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, (256, 128), cells, 4, cga_layout=[[1, 0]])
    total = bw.allocate_tensor_memory(gl.float32, [256, 128], cells)
    done = gl.allocate_shared_memory(gl.int64, [1], bw.mbarrier.MBarrierLayout(cga_layout=[[0]]))
    bw.mbarrier.init(done, count=1)
    bw.fence_async_shared(cluster=True)
    bw.tcgen05_mma(a, b, total, use_acc=False, mbarriers=[done])
    bw.mbarrier.wait(done, 0)
    bw.mbarrier.invalidate(done)
    gl.store(D + offsets(256, 128, layout), total.load(layout))


@gluon.jit
def read_back(cells, D, shape: gl.constexpr):
    layout: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, (128, 32), cells.layout, 4, shape)
    gl.store(D + offsets(128, 32, layout), cells.load(layout))


@gluon.jit
def load_shapes(A, D):
    """Copy A into tensor memory with tcgen05.cp, and read it back once with each shape of tcgen05.ld."""
    values = gl.load(A + offsets(128, 32, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])))
    a = gl.allocate_shared_memory(gl.float32, [128, 32], gl.NVMMASharedLayout(128, 32), values)
    cells = bw.allocate_tensor_memory(gl.float32, [128, 32], bw.TensorMemoryLayout((128, 32), 1))
    done = gl.allocate_shared_memory(gl.int64, [1], bw.mbarrier.MBarrierLayout())
    bw.mbarrier.init(done, count=1)
    bw.fence_async_shared()
    bw.tcgen05_copy(a, cells)
    bw.tcgen05_commit(done)
    bw.mbarrier.wait(done, 0)
    bw.mbarrier.invalidate(done)
    read_back(cells, D, "32x32b")
    read_back(cells, D + 4096, "16x64b")
    read_back(cells, D + 8192, "16x128b")
    read_back(cells, D + 12288, "16x256b")
