// One nvfp4 tile, D = A @ B.T, on a pair with M = 128, for which CUTLASS has an atom and no kernel.
// CuTe makes every descriptor and every address in tensor memory. The barriers are ours.
#include "variant.h"
#include <cute/tensor.hpp>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/arch/barrier.h>

using namespace cute;
using Element = cutlass::float_e2m1_t;
using Scale = cutlass::float_ue4m3_t;
using M = _128;
using N = Int<COLUMNS>;
using K = _256;
using Mma = decltype(make_tiled_mma(
    SM100_MMA_MXF4_2x1SM_SS<Element, Element, float, Scale, M{}, N{}, 16, UMMA::Major::K, UMMA::Major::K>{}));

// Scales in shared memory, by ((row, k within an MMA), 1, MMA), in the blocks that one tcgen05.cp takes.
using WithinMma = Shape<_16, _4>;
using ScalesOfA = Layout<Shape<Shape<Shape<Shape<_32, _2>, _1>, WithinMma>, _1, Shape<_2, _2>>,
                         Stride<Stride<Stride<Stride<_16, _4>, _0>, Stride<_0, _1>>, _0, Stride<_8, _512>>>;
using HalfOfN = Int<COLUMNS / 64>;  // in columns of tensor memory
using ScalesOfB = Layout<
    Shape<Shape<Shape<Shape<_32, HalfOfN, _2>, _1>, WithinMma>, _1, Shape<Int<4 / HalfOfN{}>, HalfOfN>>,
    Stride<Stride<Stride<Stride<_16, _4, _512>, _0>, Stride<_0, _1>>, _0, Stride<Int<4 * HalfOfN{}>, _1024>>>;

struct Shared {
  alignas(1024) uint8_t a[64 * 128], b[128 * 128];
  Scale a_scales[cosize_v<ScalesOfA>], b_scales[cosize_v<ScalesOfB>];
  uint64_t done;
  uint32_t columns;
};

template <class From, class To> __device__ void copy_together(From from, To to) {
  for (int i = threadIdx.x; i < size(to); i += blockDim.x) to(i) = from(i);
}

template <class Part> __device__ auto staged(Part part, uint8_t* place) {
  auto layout = UMMA::tile_to_mma_shape(UMMA::Layout_K_SW128_Atom<Element>{}, part.shape());
  Tensor tile = make_tensor(make_smem_ptr<Element>(place), layout);
  copy_together(recast<uint32_t const>(part), recast<uint32_t>(tile));
  return tile;
}

template <class Blocks> __device__ auto staged_scales(const Scale* rows, Blocks layout, Scale* place) {
  Tensor blocks = make_tensor(make_smem_ptr(place), layout);
  for (int i = threadIdx.x; i < size<0, 0>(layout) * 16; i += blockDim.x)
    blocks(make_coord(i / 16, i % 4 * 16), 0, i % 16 / 4) = rows[i];
  return blocks;
}

template <class Op, class From, class To> __device__ void copy_scales(Op op, From from, To to) {
  auto compact = [](auto tensor) { return make_tensor(tensor.data(), filter_zeros(tensor.layout())); };
  auto tiled = make_utccp_copy(op, compact(to));
  auto thread = tiled.get_slice(0);
  copy(tiled, get_utccp_smem_desc_tensor<Op>(thread.partition_S(compact(from))), thread.partition_D(compact(to)));
}

extern "C" __global__ void folded_scales(const void* A, const void* B, const Scale* S, const Scale* T, float* D) {
  extern __shared__ __align__(1024) char smem[];
  Shared& shared = *reinterpret_cast<Shared*>(smem);
  const int rank = block_rank_in_cluster();
  const bool first_warp = threadIdx.x < 32;
  Mma mma;
  auto cta = mma.get_slice(rank);
  auto matrix = [](auto pointer, auto... shape) { return make_tensor(pointer, make_shape(shape...), GenRowMajor{}); };

  Tensor a = cta.make_fragment_A(staged(cta.partition_A(matrix(make_gmem_ptr<Element>(A), M{}, K{})), shared.a));
  Tensor b = cta.make_fragment_B(staged(cta.partition_B(matrix(make_gmem_ptr<Element>(B), N{}, K{})), shared.b));
  Tensor a_blocks = staged_scales(S + rank * 64 * 16, ScalesOfA{}, shared.a_scales);
  Tensor b_blocks = staged_scales(T, ScalesOfB{}, shared.b_scales);
  cutlass::arch::fence_view_async_shared();
  TMEM::Allocator2Sm allocator;
  if (first_warp) allocator.allocate(256, &shared.columns);
  if (threadIdx.x == 0) initialize_barrier(shared.done, 1);
  cluster_sync();

  Tensor d = cta.partition_C(matrix(make_gmem_ptr(D), M{}, N{}));
  Tensor sums = cta.make_fragment_C(d);
  Tensor a_scales = make_tensor<Mma::FrgTypeSFA>(shape(ScalesOfA{}));
  Tensor b_scales = make_tensor<Mma::FrgTypeSFB>(shape(ScalesOfB{}));
  sums.data() = shared.columns;
  a_scales.data() = shared.columns + 128;
  b_scales.data() = shared.columns + 192;
  if (rank == 0 && first_warp) {
    if (elect_one_sync()) {
      copy_scales(SM100_UTCCP_4x32dp128bit_2cta{}, a_blocks, a_scales);
      copy_scales(SM100_UTCCP_2x64dp128bitlw0123_2cta{}, b_blocks, b_scales);
    }
    for (int k = 0; k < size<2>(a); k++) {
      auto scaled = mma.with(k ? UMMA::ScaleOut::One : UMMA::ScaleOut::Zero, a_scales(_, _, k), b_scales(_, _, k));
      gemm(scaled, a(_, _, k), b(_, _, k), sums);
    }
    cutlass::arch::umma_arrive_multicast_2x1SM(&shared.done, 3);
  }
  wait_barrier(shared.done, 0);

  auto load = make_tmem_copy(SM100_TMEM_LOAD_32dp32b32x{}, sums);
  auto thread = load.get_slice(threadIdx.x);
  Tensor values = make_tensor<float>(shape(thread.partition_D(d)));
  copy(load, thread.partition_S(sums), values);
  cutlass::arch::fence_view_async_tmem_load();
  copy(values, thread.partition_D(d));
  cluster_sync();
  if (first_warp) allocator.free(shared.columns, 256);
}
