// One CUTLASS GEMM, D = A @ B.T, chosen by the macros of variant.h. main() prints its launch.
#include "describe.h"
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cute;
using namespace cutlass;
using Row = cutlass::layout::RowMajor;
using Col = cutlass::layout::ColumnMajor;
using MmaTile = Shape<TILE>;
using Cluster = Shape<CLUSTER>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::ARCH, arch::OPCLASS, MmaTile, Cluster, epilogue::collective::EpilogueTileAuto, SUM, SUM,
    void, Row, 16 / sizeof(OUT), OUT, Row, 16 / sizeof(OUT), epilogue::EPILOGUE>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::ARCH, arch::OPCLASS, ELEMENT_A, LAYOUT_A, ALIGN_A, ELEMENT_B, LAYOUT_B, ALIGN_B, SUM, MmaTile, Cluster,
    gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>, gemm::SCHEDULE>::CollectiveOp;
using Gemm = gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ __launch_bounds__(Gemm::MaxThreadsPerBlock, Gemm::MinBlocksPerMultiprocessor)
void cutlass_gemm(__grid_constant__ const Gemm::Params params) {
  extern __shared__ char smem[];
  Gemm{}(params, smem);
}

template <class Stride> void pack(Stride& stride, int rows, int depth) {
  if constexpr (is_static_v<decltype(get<1>(Stride{}))>) get<0>(stride) = depth;
  else get<1>(stride) = rows;
}

int main(int, char** argv) {
  const int m = atoi(argv[1]), n = atoi(argv[2]), k = atoi(argv[3]);
  Gemm::Arguments args{gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
  auto& in = args.mainloop;
  place(in.ptr_A, 'A'), place(in.ptr_B, 'B'), place(args.epilogue.ptr_D, 'D');
  pack(in.dB, n, k), pack(args.epilogue.dD, m, n);
  args.hw_info.sm_count = 4;  // so that a persistent CTA has several tiles
  args.hw_info.cluster_shape = dim3(PREFERRED), args.hw_info.cluster_shape_fallback = dim3(FALLBACK);
  printf("{\"layouts\": {");
#if IS_SPARSE
  place(in.ptr_E, 'E');
  in.layout_a = Mainloop::SparseConfig::fill_layoutA(args.problem_shape);
  print("\"E\": \""), print(in.layout_e = Mainloop::SparseConfig::fill_layoutE(args.problem_shape));
  print(IS_SCALED ? "\", " : "\"");
#else
  pack(in.dA, m, k);
#endif
#if IS_SCALED
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  place(in.ptr_SFA, 'S'), place(in.ptr_SFB, 'T');
  print("\"S\": \""), print(in.layout_SFA = Scales::tile_atom_to_shape_SFA(args.problem_shape));
  print("\", \"T\": \""), print(in.layout_SFB = Scales::tile_atom_to_shape_SFB(args.problem_shape)), print("\"");
#endif
  if (!Gemm::can_implement(args) || Gemm::get_workspace_size(args)) return 1;
  printf("}, ");
  describe<Gemm>(args, PREFERRED);
}
