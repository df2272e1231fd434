// Work split over PyTorch's own OpenMP threads.
#pragma once

#include <algorithm>
#include <exception>

#include "cpu/vec.h"

namespace gatekern::GK_TARGET {

// Under this many elements a thread costs more to wake than it saves.
constexpr int64_t kGrain = 16384;

// A split of [0, n) that depends only on the sizes and the thread count, so sums repeat exactly.
class Tasks {
 public:
  Tasks(int threads, int64_t n, int64_t elements_each, int64_t most = INT64_MAX)
      : threads_(threads),
        count_(int(std::max<int64_t>(
            1, std::min<int64_t>({threads, most, n, n * elements_each / kGrain})))),
        n_(n) {}

  int count() const { return count_; }

  // Calls f(task, begin, end). One task enters no parallel region, which a forked child needs.
  template <class F>
  void run(F&& f) const {
    if (count_ == 1) return run_one(0, f);
    std::exception_ptr failure;
    // Always the whole team: libgomp ends and restarts threads when the team's size changes.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
    for (int task = 0; task < count_; ++task) {
      try {
        run_one(task, f);
      } catch (...) {
#pragma omp critical(gatekern_failure)
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

 private:
  template <class F>
  __attribute__((noinline)) void run_one(int task, F& f) const {
    f(task, n_ * task / count_, n_ * (task + 1) / count_);
    finish_streaming();
  }

  [[maybe_unused]] int threads_;
  int count_;
  int64_t n_;
};

}  // namespace gatekern::GK_TARGET
