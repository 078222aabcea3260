// Prints a CUTLASS kernel's launch as JSON, with no GPU or driver: its Params are built at made-up addresses.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include "variant.h"
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>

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

// The rest of the JSON object, after its "layouts".
template <class Kernel> void describe(const typename Kernel::Arguments& args, int cluster_x = 1, int cluster_y = 1) {
  printf("\"maps\": [");
  static typename Kernel::Params params = Kernel::to_underlying_arguments(args, nullptr);
  dim3 grid = Kernel::get_grid_shape(params);
  printf("], \"grid\": [%u, %u, %u], \"block\": [%u, 1, 1], \"cluster\": [%d, %d, 1], \"shared_bytes\": %d",
         grid.x, grid.y, grid.z, Kernel::get_block_shape().x, cluster_x, cluster_y, int(Kernel::SharedStorageSize));
  printf(", \"bytes\": \"");
  for (size_t i = 0; i < sizeof params; i++) printf("%02x", ((uint8_t*)&params)[i]);
  printf("\"}\n");
}
