// gatekern._cuda: each kernel is called as name(device, stream, arguments). The CUDA runtime is
// linked statically and looks for the driver on first use, so importing needs neither.
#include "bind.h"
#include "cuda/kernels.h"

namespace gatekern {
namespace {

template <class Params>
void run(int device, uintptr_t stream, const py::tuple& arguments) {
  const Params params = unpack<Params>(arguments);
  const py::gil_scoped_release release;
  cuda::check(cudaSetDevice(device), "cudaSetDevice");
  cuda::run(params, reinterpret_cast<cudaStream_t>(stream));
}

std::string driver_problem() {
  int count;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace

PYBIND11_MODULE(_cuda, m) {
  names();
  m.attr("built_for") = GK_BUILT_FOR;
  m.def("driver_problem", driver_problem);
  m.def("squeeze_excite_forward", run<SqueezeExciteForward>);
  m.def("squeeze_excite_backward", run<SqueezeExciteBackwardInBlocks>);
  m.def("gate_multiply_forward", run<GateMultiplyForward>);
  m.def("gate_multiply_backward", run<GateMultiplyBackward>);
  m.def("gate_multiply_backward_by_group", run<GateMultiplyBackwardByGroup>);
  m.def("masked_embedding_forward", run<MaskedEmbeddingForward>);
  m.def("masked_embedding_backward", run<MaskedEmbeddingBackward>);
  m.def("gate_penalties_forward", run<GatePenaltiesInBlocks>);
  m.def("gate_penalties_backward", run<GatePenaltiesBackward>);
  m.def("bilinear_interaction_forward", run<BilinearForward>);
  m.def("bilinear_interaction_backward", run<BilinearBackward>);
  m.def("gated_mixture_forward", run<GatedMixtureForward>);
  m.def("gated_mixture_backward", run<GatedMixtureBackward>);
  m.def("sum_rows", run<SumRows>);
}

}  // namespace gatekern
