/* Calls an exported kernel from C, on integers, and compares with a plain loop. */
#include <cuda_runtime_api.h>
#include <stdio.h>

#define BWGEN_DECLARATIONS_ONLY
#include "kernel.cu"

enum { M = 200, N = 136, K = 1000, PITCH = 1024 };
static uint16_t a[M][PITCH], b[N][K];
static float d[M][N];

static int value(int row, int k) { return (row * 7 + k * k + row * k) % 5 - 2; }
static uint16_t f16(int v) { return (uint16_t[]){0xC000, 0xBC00, 0, 0x3C00, 0x4000}[v + 2]; }

static void *on_gpu(const void *host, size_t bytes) {
  void *address = NULL;
  cudaMalloc(&address, bytes);
  cudaMemcpy(address, host, bytes, cudaMemcpyHostToDevice);
  return address;
}

static int wrong(const KERNEL_args *args) {
  const char *problem = KERNEL_launch(args, NULL);
  if (problem) return printf("%s\n", problem);
  if (cudaMemcpy(d, args->out_d, sizeof d, cudaMemcpyDeviceToHost)) return printf("the kernel failed\n");
  for (int m = 0; m < M; ++m)
    for (int n = 0; n < N; ++n) {
      int sum = 0;
      for (int k = 0; k < args->dim_K; ++k) sum += value(m, k) * value(n + 3, k);
      if (d[m][n] != args->in_alpha * sum) return printf("d[%d][%d] is %g\n", m, n, d[m][n]);
    }
  return 0;
}

int main(void) {
  for (int k = 0; k < K; ++k) {
    for (int m = 0; m < M; ++m) a[m][k] = f16(value(m, k));
    for (int n = 0; n < N; ++n) b[n][k] = f16(value(n + 3, k));
  }
  KERNEL_args args = {.dim_M = M, .dim_N = N, .dim_K = K, .in_alpha = 2};
  args.in_a = on_gpu(a, sizeof a), args.strides_a = (int64_t[]){sizeof *a, 2};
  args.in_b = on_gpu(b, sizeof b), args.out_d = on_gpu(d, sizeof d);
  if (wrong(&args)) return 1;

  size_t counter_bytes, scratch_bytes;
  if (KERNEL_workspace(&args, &counter_bytes, &scratch_bytes)) return 1;
  cudaMalloc(&args.counters, counter_bytes), cudaMalloc(&args.scratch, scratch_bytes);
  if (counter_bytes) cudaMemset(args.counters, 0, counter_bytes);
  for (args.in_alpha = 3; args.in_alpha < 5; ++args.in_alpha)
    if (wrong(&args)) return 1;

  KERNEL_args empty = args;
  empty.dim_K = 0;
  if (wrong(&empty)) return 1;

  args.in_b = (const char *)args.in_b + 2;
  const char *refusal = KERNEL_launch(&args, NULL);
  printf("right; a misaligned b gives: %s\n", refusal ? refusal : "nothing");
  return 0;
}
