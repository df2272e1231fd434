// The sum of a run of equal keys, for the thread at its start. That thread reads the run's rows
// within its own chunk, and one carry for each later chunk.
#pragma once

#include "cuda/threads.cuh"
#include "params/sums.h"

namespace gatekern::cuda {

// The first place in (first, limit] whose key differs from the one at `first`.
GK_DEVICE int64_t run_end(const Tensor& keys, int64_t first, int64_t limit) {
  const int64_t key = keys.index(first);
  if (first + 1 == limit || keys.index(first + 1) != key) return first + 1;
  while (first + 1 < limit) {
    const int64_t middle = (first + limit) / 2;
    (keys.index(middle) == key ? first : limit) = middle;
  }
  return limit;
}

GK_DEVICE int64_t chunk_end(const SortedRuns& p, int64_t at) {
  const int64_t end = (at / p.chunk + 1) * p.chunk;
  return end < p.keys.rows ? end : p.keys.rows;
}

template <int N>
GK_DEVICE Floats<N> sum_sorted(const SortedRuns& p, int64_t begin, int64_t end, int64_t column) {
  Floats<N> sum{};
#pragma unroll 4
  for (int64_t at = begin; at < end; ++at) {
    const Floats<N> row = load<N>(p.values, *p.order.row<int64_t>(at), column);
    sum = each<N>([&](int i) { return sum[i] + row[i]; });
  }
  return sum;
}

struct Run {
  int64_t at, key = -1, end = 0;
  bool starts = false;  // whether a run begins at `at`, with a key that is a row of the table

  GK_DEVICE Run(const SortedRuns& p, int64_t at, int64_t table_rows) : at(at) {
    if (at >= p.keys.rows) return;
    key = p.keys.index(at);
    starts = key >= 0 && key < table_rows && (at == 0 || p.keys.index(at - 1) != key);
    if (starts) end = run_end(p.keys, at, p.keys.rows);
  }

  template <int N>
  GK_DEVICE Floats<N> sum(const SortedRuns& p, int64_t column) const {
    const int64_t limit = chunk_end(p, at), last_chunk = (end - 1) / p.chunk;
    const Floats<N> own = sum_sorted<N>(p, at, end < limit ? end : limit, column);
    double carried[N] = {};  // a hot row has thousands of carries
#pragma unroll 4
    for (int64_t chunk = at / p.chunk + 1; chunk <= last_chunk; ++chunk) {
      const Floats<N> carry = load<N>(p.carries.row<float>(chunk) + column);
#pragma unroll
      for (int i = 0; i < N; ++i) carried[i] += carry[i];
    }
    return each<N>([&](int i) { return own[i] + float(carried[i]); });
  }
};

}  // namespace gatekern::cuda
