// The CPU kernels' entry points. Each source file is compiled once per instruction set, with
// GK_TARGET naming it, and instantiates its kernels for that one.
#pragma once

#include "params.h"

namespace gatekern {

enum class Isa { portable, avx2, avx512 };

template <Isa>
struct CpuKernels {
  static void run(const SqueezeExciteForward&, int threads);
  static void run(const SqueezeExciteBackward&, int threads);
  static void run(const GateMultiplyForward&, int threads);
  static void run(const GateMultiplyBackward&, int threads);
  static void run(const MaskedEmbeddingForward&, int threads);
  static void run(const MaskedEmbeddingBackward&, int threads);
  static void run(const GatePenaltiesForward&, int threads);
  static void run(const GatePenaltiesBackward&, int threads);
  static void run(const BilinearForward&, int threads);
  static void run(const BilinearBackward&, int threads);
  static void run(const GatedMixtureForward&, int threads);
  static void run(const GatedMixtureBackward&, int threads);
};

}  // namespace gatekern

#define GK_EXPORT_KERNEL(Params, function)                                 \
  template <gatekern::Isa isa>                                             \
  void gatekern::CpuKernels<isa>::run(const Params& params, int threads) { \
    GK_TARGET::function(params, threads);                                  \
  }                                                                        \
  template void gatekern::CpuKernels<gatekern::Isa::GK_TARGET>::run(const Params&, int)
