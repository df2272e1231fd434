// Cuts a job into tasks whose time and scratch both shrink as threads are added.
//
// Every choice here depends only on the job and the thread count, so results repeat exactly.
#pragma once

#include <memory>
#include <numeric>

#include "cpu/matmul.h"

namespace gatekern::GK_TARGET {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index` of [0, n) cut into `parts` about equal parts, at multiples of `step`.
inline Range part_of(int64_t n, int64_t parts, int64_t index, int64_t step = 1) {
  const int64_t steps = ceil_div(n, step);
  return {std::min(n, steps * index / parts * step),
          std::min(n, steps * (index + 1) / parts * step)};
}

// Cuts a list of items into `parts` runs, so that the dearest run costs as little as it can.
// Some of the last runs may be empty.
inline std::vector<Range> balanced(const std::vector<int64_t>& costs, int64_t parts) {
  std::vector<int64_t> before(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  std::vector<Range> runs(static_cast<size_t>(parts));
  const auto fit_under = [&](int64_t limit) {
    int64_t begin = 0;
    for (Range& run : runs) {
      const auto past = std::upper_bound(before.begin(), before.end(), before[begin] + limit);
      run = {begin, past - before.begin() - 1};
      begin = run.end;
    }
    return begin == int64_t(costs.size());
  };
  int64_t too_low = before.back() / parts - 1, enough = before.back();
  while (enough - too_low > 1 + enough / 256) {
    const int64_t middle = (too_low + enough) / 2;
    (fit_under(middle) ? enough : too_low) = middle;
  }
  fit_under(enough);
  return runs;
}

// A job cut along two axes, with one task for each tile. Tasks in one row of the grid repeat each
// other's preparation of one operand, and those in one column that of the other. So a squarer grid
// repeats less than a cut along either axis alone.
struct Grid {
  int64_t rows, columns;
  double cost;

  // Of the grids with up to `tasks` tiles, the one for which cost(rows, columns), the time of its
  // largest tile, is least.
  template <class Cost>
  static Grid cheapest(int64_t tasks, int64_t most_rows, int64_t most_columns, Cost cost) {
    Grid best{1, 1, cost(1, 1)};
    for (int64_t rows = 1; rows <= std::min(tasks, most_rows); ++rows) {
      const int64_t columns = std::max<int64_t>(1, std::min(tasks / rows, most_columns));
      if (const double time = cost(rows, columns); time < best.cost) best = {rows, columns, time};
    }
    return best;
  }

  // Calls f(row, column) for each tile, on a thread of its own.
  template <class F>
  void run(int threads, F&& f) const {
    Tasks(threads, rows * columns, kGrain).run([&](int task, int64_t, int64_t) {
      f(task / columns, task % columns);
    });
  }
};

// A grid whose every tile is a sum that `shares` tasks make a share of. Those tasks repeat nothing,
// but each holds the whole tile, so a kernel allows only as many shares as its scratch has room
// for.
struct SharedGrid {
  Grid grid;
  int64_t shares;

  // best_grid(k) gives the cheapest grid for k shares.
  template <class BestGrid>
  static SharedGrid cheapest(int64_t most_shares, BestGrid best_grid) {
    SharedGrid best{best_grid(1), 1};
    for (int64_t k = 2; k <= most_shares; ++k) {
      if (const Grid grid = best_grid(k); grid.cost < best.grid.cost) best = {grid, k};
    }
    return best;
  }

  // sum(row, column, share) returns a std::unique_ptr<Share>. Once they all have, the same task
  // calls Share::finish(the tile's shares, their count, its own number) to write its part of their
  // total.
  template <class Share, class Sum>
  void run(int threads, Sum sum) const {
    const Grid tasks{grid.rows * grid.columns, shares, 0};
    std::vector<std::unique_ptr<Share>> all(size_t(tasks.rows * shares));
    const auto finish = [&](int64_t tile, int64_t share) {
      Share::finish(&all[size_t(tile * shares)], shares, share);
    };
    tasks.run(threads, [&](int64_t tile, int64_t share) {
      all[size_t(tile * shares + share)] = sum(tile / grid.columns, tile % grid.columns, share);
      if (shares == 1) finish(tile, share);
    });
    if (shares > 1) tasks.run(threads, finish);
  }
};

// A Matrix that starts with no values, for tasks to fill. Zeroing it would fall to one thread.
class UnsetMatrix {
 public:
  UnsetMatrix(int64_t rows, int64_t columns)
      : stride_(round_up(columns, kLanes)), values_(new V[size_t(rows * stride_ / kLanes)]) {}

  GK_INLINE operator Rows() const { return {reinterpret_cast<float*>(values_.get()), stride_}; }
  GK_INLINE float* operator[](int64_t row) const { return Rows(*this)[row]; }

 private:
  int64_t stride_;
  std::unique_ptr<V[]> values_;
};

}  // namespace gatekern::GK_TARGET
