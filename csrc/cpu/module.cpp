// gatekern._cpu: each kernel is called as Kernel(instruction_set, threads, record).
#include "bind.h"
#include "cpu/entry.h"
#include "kernels.h"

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
void run([[maybe_unused]] int isa, int threads, py::handle record) {
  Params params{};
  Reader<false>::read(record, params);
  const py::gil_scoped_release release;
#ifdef GK_X86
  if (Isa(isa) == Isa::avx512) return run_on_cpu<Isa::avx512>(params, threads);
  if (Isa(isa) == Isa::avx2) return run_on_cpu<Isa::avx2>(params, threads);
#endif
  run_on_cpu<Isa::portable>(params, threads);
}

// A step of a ranker's program is not run when Python calls it. It gives its bytes as a Step, for
// the program's `steps`.
template <class Kind>
py::bytes compile_step(py::handle record) {
  static_assert(std::is_trivially_copyable_v<Step> && sizeof(Step) % sizeof(int64_t) == 0);
  Step step = Kind{};
  Reader<false>::read(record, std::get<Kind>(step));
  return {reinterpret_cast<const char*>(&step), sizeof step};
}

template <class... Kinds>
void publish_steps(py::module_& m, std::variant<Kinds...>) {
  (publish<Kinds>(m, compile_step<Kinds>), ...);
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
  for_each_kernel([&](auto r) { publish<decltype(r)>(m, run<decltype(r)>); }, [](auto) {});
  publish_steps(m, Step{});
}

}  // namespace gatekern
