// gatekern._cpu: each kernel is called as name(instruction_set, threads, arguments).
#include "bind.h"
#include "cpu/kernels.h"

namespace gatekern {
namespace {

// In Isa's order, so the last is the best.
py::list instruction_sets() {
  py::list found;
  found.append("portable");
#ifdef GK_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.append("avx512");
  }
#endif
  return found;
}

template <class Params>
void run([[maybe_unused]] int isa, int threads, const py::tuple& arguments) {
  const Params params = unpack<Params>(arguments);
  const py::gil_scoped_release release;
#ifdef GK_X86
  if (Isa(isa) == Isa::avx512) return CpuKernels<Isa::avx512>::run(params, threads);
  if (Isa(isa) == Isa::avx2) return CpuKernels<Isa::avx2>::run(params, threads);
#endif
  CpuKernels<Isa::portable>::run(params, threads);
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  names();
  m.def("instruction_sets", instruction_sets);
#ifdef GK_WITHOUT_CUDA
  m.attr("without_cuda") = GK_WITHOUT_CUDA;
#endif
#ifdef _OPENMP
  m.attr("openmp") = true;
#else
  m.attr("openmp") = false;
#endif
  m.def("squeeze_excite_forward", run<SqueezeExciteForward>);
  m.def("squeeze_excite_backward", run<SqueezeExciteBackward>);
  m.def("gate_multiply_forward", run<GateMultiplyForward>);
  m.def("gate_multiply_backward", run<GateMultiplyBackward>);
  m.def("masked_embedding_forward", run<MaskedEmbeddingForward>);
  m.def("masked_embedding_backward", run<MaskedEmbeddingBackward>);
  m.def("gate_penalties_forward", run<GatePenaltiesForward>);
  m.def("gate_penalties_backward", run<GatePenaltiesBackward>);
  m.def("bilinear_interaction_forward", run<BilinearForward>);
  m.def("bilinear_interaction_backward", run<BilinearBackward>);
  m.def("gated_mixture_forward", run<GatedMixtureForward>);
  m.def("gated_mixture_backward", run<GatedMixtureBackward>);
}

}  // namespace gatekern
