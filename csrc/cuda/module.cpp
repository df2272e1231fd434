// gatekern._cuda: Kernel(device, record) prepares a launch, which is then called with the stream,
// the addresses and the floats. The CUDA runtime is linked statically and looks for the driver on
// first use, so importing needs neither.
#include "bind.h"
#include "cuda/entry.h"
#include "kernels.h"

namespace gatekern {
namespace {

template <class Params>
py::cpp_function prepare(int device, py::handle record) {
  Params planned{};
  Reader<true>::read(record, planned);
  return py::cpp_function([device, planned](uintptr_t stream, const py::args& values) {
    Params params = planned;
    size_t next = 0;
    supply(params, values, next);
    const py::gil_scoped_release release;
    cuda::check(cudaSetDevice(device), "cudaSetDevice");
    cuda::run(params, reinterpret_cast<cudaStream_t>(stream));
  });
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
  for_each_kernel([](auto) {}, [&](auto r) { publish<decltype(r)>(m, prepare<decltype(r)>); });
}

}  // namespace gatekern
