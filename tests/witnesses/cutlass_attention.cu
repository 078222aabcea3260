// The forward or the backward kernel of CUTLASS's example 77, chosen by the macros of variant.h.
// main() prints its launch. problems.py names the buffers.
#include "describe.h"
#include <cutlass/gemm/collective/collective_builder.hpp>
#include "collective/fmha_fusion.hpp"
#if IS_BACKWARD
#include "kernel/sm100_fmha_bwd_kernel_tma_warpspecialized.hpp"
#else
#include "collective/sm100_fmha_fwd_epilogue_tma_warpspecialized.hpp"
#include "collective/sm100_fmha_fwd_mainloop_tma_warpspecialized.hpp"
#include "kernel/sm100_fmha_fwd_kernel_tma_warpspecialized.hpp"
#endif

using namespace cute;
using namespace cutlass::fmha::collective;
using namespace cutlass::fmha::kernel;
using Element = cutlass::ELEMENT;
using Out = cutlass::OUT;
using Heads = tuple<tuple<int, int>, int>;  // (head in its group, group), batch
using ByQuery = tuple<int, _1, Heads>;
using ByKey = tuple<int, _1, tuple<tuple<_0, int>, int>>;
using ByRow = tuple<_1, Heads>;

#if IS_BACKWARD
using Kernel = Sm100FmhaBwdKernelTmaWarpSpecialized<
    tuple<int, int, int, int, Heads>, Element, float, Shape<_128, _128, Int<DEPTH>, Int<DEPTH>>, MASK>;
#else
using Mainloop = Sm100FmhaFwdMainloopTmaWarpspecialized<
    Element, float, float, Shape<_256, _128, Int<DEPTH>>, ByQuery, ByKey, ByKey, MASK>;
using Epilogue = Sm100FmhaFwdEpilogueTmaWarpspecialized<Out, float, Mainloop::TileShapePV, ByQuery, ByRow>;
using Kernel = Sm100FmhaFwdKernelTmaWarpspecialized<tuple<int, int, int, Heads>, Mainloop, Epilogue, SCHEDULER>;
#endif

extern "C" __global__ __launch_bounds__(Kernel::MaxThreadsPerBlock, Kernel::MinBlocksPerMultiprocessor)
void cutlass_attention(__grid_constant__ const Kernel::Params params) {
  extern __shared__ char smem[];
  Kernel{}(params, smem);
}

template <class T = Element> T* buffer(char name) {
  T* pointer;
  place(pointer, name);
  return pointer;
}

int main(int, char** argv) {
  const int batch = atoi(argv[1]), heads = atoi(argv[2]), groups = atoi(argv[3]);
  const int queries = atoi(argv[4]), keys = atoi(argv[5]), group = heads / groups;
  auto apart = [&](int head) { return make_stride(make_stride(head, head * group), head * heads); };
  const Heads all = make_shape(make_shape(group, groups), batch);
  const ByRow by_row = make_stride(_1{}, apart(queries));
  const ByQuery by_query = make_stride(DEPTH, _1{}, apart(queries * DEPTH));
  const ByKey by_key = make_stride(DEPTH, _1{}, make_stride(make_stride(_0{}, keys * DEPTH), keys * DEPTH * groups));
#if IS_BACKWARD
  Kernel::Arguments args{
      make_shape(queries, keys, DEPTH, DEPTH, all),
      {buffer('Q'), by_query, buffer('K'), by_key, buffer('V'), by_key, buffer('G'), by_query,
       buffer<float>('L'), by_row, buffer<float>('R'), by_row, buffer<float>('X'), by_query},
      {buffer('Y'), by_key, buffer('Z'), by_key}};
#else
  Kernel::Arguments args{
      make_shape(queries, keys, DEPTH, all),
      {{buffer('Q'), by_query, buffer('K'), by_key, buffer('V'), by_key}},
      {buffer<Out>('O'), by_query, buffer<float>('L'), by_row}};
#endif
  args.hw_info.sm_count = 2;  // so that a persistent CTA has several tiles
  if (!Kernel::can_implement(args)) return 1;
  printf("{\"layouts\": {}, ");
  describe<Kernel>(args);
}
