// One CUTLASS GEMM, D = A @ B.T, chosen by the macros of variant.h. The device side gives the PTX. main()
// needs no GPU or driver: it builds the kernel's Params at made-up addresses, and prints the launch as JSON.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include "variant.h"
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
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

// Stands in for the driver: the map gets a tag that can be found in Params, and its arguments are printed.
extern "C" CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* dims,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  static int count = 0;
  auto list = [](const char* key, auto* values, int n) {
    printf(", \"%s\": [", key);
    for (int i = 0; i < n; i++) printf("%s%llu", i ? ", " : "", (unsigned long long)values[i]);
    printf("]");
  };
  memset(map, 0, sizeof *map);
  sprintf((char*)map, "TENSORMAP%03d", count);
  printf("%s{\"buffer\": \"%c\", \"dtype\": %d, \"swizzle\": %d", count++ ? ", " : "",
         char((uint64_t)address >> 32), type, swizzle);
  list("dims", dims, rank), list("strides", strides, rank - 1), list("box", box, rank);
  printf("}");
  return CUDA_SUCCESS;
}

// A buffer's address spells its name, a letter, and then "ptr".
template <class T> void place(T*& pointer, char name) { pointer = (T*)((0x72747000ull + name) << 32); }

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
  printf("}, \"maps\": [");
  static Gemm::Params params = Gemm::to_underlying_arguments(args, nullptr);
  dim3 grid = Gemm::get_grid_shape(params);
  printf("], \"grid\": [%u, %u, %u], \"block\": [%u, 1, 1], \"cluster\": [%d, %d, 1], \"shared_bytes\": %d",
         grid.x, grid.y, grid.z, Gemm::get_block_shape().x, int(size<0>(Cluster{})), int(size<1>(Cluster{})),
         int(Gemm::SharedStorageSize));
  printf(", \"bytes\": \"");
  for (size_t i = 0; i < sizeof params; i++) printf("%02x", ((uint8_t*)&params)[i]);
  printf("\"}\n");
}
