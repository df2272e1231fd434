// Numbers each field's distinct ids in a batch, and each pair of fields' distinct pairs of ids.
#include "cpu/distinct_pairs.h"
#include "cpu/entry.h"
#include "cpu/numbering.h"

namespace gatekern::GK_TARGET {
namespace {

// Where the table of all pairs of ids is small, no sample waits for the one before it.
int32_t number_few_pairs(const int32_t* left, const int32_t* right, int32_t right_ids,
                         int64_t batch, std::vector<int32_t>& table, int32_t* codes) {
  for (int64_t b = 0; b < batch; ++b) codes[b] = left[b] * right_ids + right[b];
  for (int64_t b = 0; b < batch; ++b) table[size_t(codes[b])] = 1;
  int32_t count = 0;
  for (int32_t& cell : table) count += std::exchange(cell, count);
  for (int64_t b = 0; b < batch; ++b) codes[b] = table[size_t(codes[b])];
  return count;
}

// Among the samples of one left id, the right id alone tells pairs apart. `last` has each right
// id's latest code, which is this left id's if it is no older than the run.
int32_t number_pair(const Runs& by_left, const int32_t* left, const int32_t* right, int64_t batch,
                    int32_t* last, int32_t* codes) {
  int32_t count = 0, oldest = 0, previous = 0;
  for (int64_t at = 0; at < batch; ++at) {
    const int32_t b = by_left.order[size_t(at)], seen = last[right[b]];
    oldest = left[b] == previous ? oldest : count, previous = left[b];
    const int32_t fresh = seen < oldest;
    codes[b] = last[right[b]] = seen + fresh * (count - seen);
    count += fresh;
  }
  return count;
}

void launch(const NumberPairs& p, int threads) {
  const int64_t batch = p.ids.rows, fields = p.ids.width();
  const Tensor &codes = p.into.codes, &counts = p.into.counts;
  Tasks(threads, fields, 4 * batch).run([&](int, int64_t begin, int64_t end) {
    for (int64_t f = begin; f < end; ++f) {
      const auto id = [&](int64_t b) { return p.ids.index(b, f); };
      number(
          p.into, f, [&](int64_t b) { return uint64_t(id(b) < 0 ? ~b : id(b)); },
          [&](int64_t a, int64_t b) { return id(a) == id(b) && id(a) >= 0; });
    }
  });
  if (codes.rows == fields) return;
  const std::vector<Pair> pairs = all_pairs(fields);
  Tasks(threads, int64_t(pairs.size()), batch).run([&](int, int64_t begin, int64_t end) {
    Runs by_left;
    std::vector<int32_t> table;
    int64_t sorted = -1;
    for (int64_t n = begin; n < end; ++n) {
      const Pair pair = pairs[size_t(n)];
      const int32_t *left = codes.row<int32_t>(pair.left), *right = codes.row<int32_t>(pair.right);
      const int64_t left_ids = counts.index(pair.left), right_ids = counts.index(pair.right);
      int32_t *own = codes.row<int32_t>(fields + n), &count = *counts.row<int32_t>(fields + n);
      if (left_ids * right_ids <= 4 * batch) {
        table.assign(size_t(left_ids * right_ids), 0);
        count = number_few_pairs(left, right, int32_t(right_ids), batch, table, own);
        continue;
      }
      if (std::exchange(sorted, pair.left) != pair.left) by_left.sort(p.into, pair.left);
      table.assign(size_t(right_ids), -1);
      count = number_pair(by_left, left, right, batch, table.data(), own);
    }
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(NumberPairs, launch)
