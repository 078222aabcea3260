// DeepGEMM's bf16 kernel, D = A @ B.T, chosen by the macros of variant.h.
#include "variant.h"
#include <deep_gemm/impls/sm100_bf16_gemm.cuh>

using namespace deep_gemm;
constexpr auto k_major = cute::UMMA::Major::K;
constexpr int at_launch = 0, groups = 1, swizzle = 128, threads = 128;

auto kernel = &sm100_bf16_gemm_impl<
    k_major, k_major, at_launch, at_launch, at_launch, TILE, groups, swizzle, swizzle, swizzle, STAGES,
    threads, threads, CLUSTER, /* multicast A */ false, SMS, /* K's alignment */ 128, /* swap */ false,
    /* zero padding */ false, GemmType::Normal, /* accumulate */ false, float, epilogue::operators::Identity,
    /* percent of the tensor cores' time */ 100>;
