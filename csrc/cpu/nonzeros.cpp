// Counts a matrix's non-zero values, and checks that tensors are finite.
#include "cpu/nonzeros.h"

#include "cpu/columns.h"
#include "cpu/entry.h"
#include "cpu/sharing.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr float kTiny = 0x1p-90f;  // times a small gradient, it is subnormal

// Checks one of `parts` parts of t's rows.
bool is_finite(const Tensor& t, int64_t parts, int64_t part) {
  const Range rows = part_of(t.present() ? t.rows : 0, parts, part);
  Bits largest{};
  with_element_type(t, [&](auto type) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for_lanes(t.width(), [&, from = t.row<decltype(type)>(row)](int64_t i, auto lanes) GK_LAMBDA {
        const Bits size = Bits(load(from + i, lanes)) & 0x7fffffffu;
        largest = size > largest ? size : largest;
      });
    }
  });
  return !lane_bits(largest >= 0x7f800000u);
}

struct Tally {
  std::vector<int64_t> counts;
  std::vector<double> sums;
  bool finite = true, tiny = false, beside_finite = true;
};

Tally tally(const CountNonzeros& p, int64_t begin, int64_t end) {
  const int64_t width = p.of.values.width();
  Tally total{std::vector<int64_t>(size_t(width)), std::vector<double>(size_t(width))};
  const Tensor masked = p.masked;
  Floats count_piece(width), sum_piece(width);
  float *counts = count_piece, *sums = sum_piece;
  Bits largest{}, smallest = ~Bits{};  // magnitudes. Zero wraps around in the second.
  for (int64_t first = begin; first < end; first += kTermsPerPiece) {
    for (int64_t row = first; row < std::min(first + kTermsPerPiece, end); ++row) {
      const OperandRow from(p.of, row);
      for_lanes(width, [&](int64_t i, auto lanes) GK_LAMBDA {
        const V v = from(i, lanes);
        const Bits size = Bits(v) & 0x7fffffffu;
        largest = size > largest ? size : largest;
        smallest = size - 1u < smallest ? size - 1u : smallest;
        add_to(counts + i, size == 0u ? V{} : splat(1.f));
        add_to(sums + i, v);
        if (masked.present()) store(masked, row * masked.stride + i, v, lanes);
      });
    }
    for (int64_t i = 0; i < width; ++i) {
      total.counts[size_t(i)] += int64_t(std::exchange(counts[i], 0.f));
      total.sums[size_t(i)] += std::exchange(sums[i], 0.f);
    }
  }
  total.finite = !lane_bits(largest >= 0x7f800000u);
  total.tiny = lane_bits(smallest < Bits(splat(kTiny)));
  return total;
}

void launch(const CountNonzeros& p, int threads) {
  const Counted counted = count(p, {}, threads);
  std::copy(counted.counts.begin(), counted.counts.end(), p.of.counts.row<int64_t>(0));
}

void launch(const AllFinite& p, int threads) {
  const Tensor all[] = {p.first, p.second, p.third, p.fourth};
  int64_t values = 0;
  for (const Tensor& t : all) values += t.numel();
  const Tasks tasks(threads, values / 4, 1);
  std::vector<char> finite(size_t(tasks.count()), true);
  tasks.run([&](int task, int64_t, int64_t) {
    for (const Tensor& t : all) finite[size_t(task)] &= is_finite(t, tasks.count(), task);
  });
  *p.found.row<int32_t>(0) = std::count(finite.begin(), finite.end(), false) == 0;
}

}  // namespace

Counted count(const CountNonzeros& p, const Tensor& beside, int threads) {
  const Tensor& values = p.of.values;
  const size_t width = size_t(values.width());
  const int64_t each = values.width() + beside.numel() / std::max<int64_t>(1, values.rows);
  const Tasks tasks(threads, values.rows, each, values.rows / 32);
  std::vector<Tally> tallies(size_t(tasks.count()));
  if (p.masked.present()) ask_for_huge_pages(p.masked);
  tasks.run([&](int task, int64_t begin, int64_t end) {
    const FlushSubnormals flush;
    tallies[size_t(task)] = tally(p, begin, end);
    tallies[size_t(task)].beside_finite = is_finite(beside, tasks.count(), task);
  });
  Tally& all = tallies[0];
  for (auto part = tallies.begin() + 1; part < tallies.end(); ++part) {
    for (size_t i = 0; i < width; ++i) all.counts[i] += part->counts[i];
    for (size_t i = 0; i < width && p.sums.present(); ++i) all.sums[i] += part->sums[i];
    all.finite &= part->finite, all.tiny |= part->tiny, all.beside_finite &= part->beside_finite;
  }
  int64_t nonzeros = 0, live = 0;
  for (size_t i = 0; i < width; ++i) {
    if (p.sums.present()) *p.sums.row<float>(int64_t(i)) = float(all.sums[i]);
    nonzeros += all.counts[i], live += all.counts[i] > 0;
  }
  return {values,     p.of.fired, std::move(all.counts), nonzeros, live,
          all.finite, all.tiny,   all.beside_finite};
}

}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(CountNonzeros, launch)
GK_EXPORT_KERNEL(AllFinite, launch)
