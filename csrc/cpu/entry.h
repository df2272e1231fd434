// The CPU kernels' entry points. Each source file is compiled once per instruction set, with
// GK_TARGET naming it, and defines its kernels for that one.
#pragma once

namespace gatekern {

enum class Isa { portable, avx2, avx512 };

template <Isa, class Params>
void run_on_cpu(const Params&, int threads);

}  // namespace gatekern

#define GK_EXPORT_KERNEL(Params, function)                                                 \
  template <>                                                                              \
  void gatekern::run_on_cpu<gatekern::Isa::GK_TARGET>(const Params& params, int threads) { \
    GK_TARGET::function(params, threads);                                                  \
  }
