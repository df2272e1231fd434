// What a dense table's gradient takes: the batch's positions sorted by id, and a writer that goes
// through the table once. Adding into the table at random would cost a cache miss and a page walk
// per row on top of filling it with zeros.
#pragma once

#include <memory>
#include <stdexcept>

#include "cpu/memory.h"

namespace gatekern::GK_TARGET {

constexpr int64_t kRowsAligned = 2 * kLanes;  // that many rows of any type are whole vectors

// Each task owns the ids in [bounds[task], bounds[task + 1]), so no two write one row. The bounds
// even out the work, as estimated from a sample of the batch, however skewed the ids are.
// `rows_per_position` rows that the batch lacks take as long as one position.
inline std::vector<int64_t> id_bounds(const Tensor& ids, int64_t rows, int64_t padding, int tasks,
                                      double rows_per_position = 12) {
  const int samples = tasks > 1 ? 256 + 16 * tasks : 0;
  std::vector<int64_t> sample, bounds(tasks + 1, 0);
  for (uint64_t i = 1; i <= uint64_t(samples); ++i) {
    const int64_t at = int64_t((i * 0x9e3779b97f4a7c15u >> 16) % uint64_t(ids.numel()));
    const int64_t id = ids.index(at / ids.width(), at % ids.width());
    if (id != padding) sample.push_back(id);
  }
  std::sort(sample.begin(), sample.end());
  const auto work_below = [&](int64_t id) {
    const auto positions = std::lower_bound(sample.begin(), sample.end(), id) - sample.begin();
    return double(id) + rows_per_position * double(positions) * double(ids.numel()) / samples;
  };
  for (int task = 1; task < tasks; ++task) {
    int64_t& bound = bounds[task];
    for (int64_t step = int64_t{1} << 48; step >= kRowsAligned; step /= 2) {
      if (work_below(bound + step) * tasks < work_below(rows) * task) bound += step;
    }
  }
  bounds[tasks] = rows;
  return bounds;
}

struct Position {
  int64_t id, sample, slot;  // slot: the place within the sample
};

// The positions whose id lies in [first, last) and is not the padding, by id and then by place.
class SortedPositions {
 public:
  SortedPositions(const Tensor& all, int64_t first, int64_t last, int64_t padding)
      : first_(first), slot_bits_(bits(all.width())), place_bits_(slot_bits_ + bits(all.rows)) {
    const Tensor ids = all;
    const int id_bits = bits(last - first), slot_bits = slot_bits_, place_bits = place_bits_;
    if (id_bits + place_bits > 63) throw std::length_error("gatekern: rows x ids exceeds 2^61");
    keys_.reset(new uint64_t[size_t(ids.numel() + 1)]);
    uint64_t* next = keys_.get();
    for (int64_t b = 0; b < ids.rows; ++b) {
      for (int64_t j = 0; j < ids.width(); ++j) {
        const int64_t id = ids.index(b, j);
        *next = uint64_t(id - first) << place_bits | uint64_t(b) << slot_bits | uint64_t(j);
        next += (uint64_t(id - first) < uint64_t(last - first)) & (id != padding);
      }
    }
    size_ = next - keys_.get();
    size_ < 256 ? std::sort(keys_.get(), next) : radix_sort(id_bits);
  }

  int64_t size() const { return size_; }

  GK_INLINE Position operator[](int64_t i) const {
    const int64_t key = int64_t(keys_[i]), place = key & ((int64_t{1} << place_bits_) - 1);
    return {first_ + (key >> place_bits_), place >> slot_bits_,
            place & ((int64_t{1} << slot_bits_) - 1)};
  }

 private:
  static int bits(int64_t count) {
    return count > 1 ? 64 - __builtin_clzll(uint64_t(count - 1)) : 0;
  }

  void radix_sort(int id_bits) {
    const int passes = int(ceil_div(id_bits, 10)),
              digit_bits = int(ceil_div(id_bits, std::max(passes, 1)));
    const int64_t n = size_;
    std::unique_ptr<uint64_t[]> sorted(new uint64_t[size_t(n)]);
    for (int pass = 0; pass < passes; ++pass) {
      const uint64_t *from = keys_.get(), mask = (uint64_t{1} << digit_bits) - 1;
      const int shift = place_bits_ + pass * digit_bits;
      uint64_t *to = sorted.get(), starts[1 << 10] = {};
      for (int64_t i = 0; i < n; ++i) ++starts[from[i] >> shift & mask];
      for (uint64_t digit = 0, total = 0; digit <= mask; ++digit)
        total += std::exchange(starts[digit], total);
      for (int64_t i = 0; i < n; ++i) to[starts[from[i] >> shift & mask]++] = from[i];
      keys_.swap(sorted);
    }
  }

  int64_t first_, size_;
  int slot_bits_, place_bits_;
  std::unique_ptr<uint64_t[]> keys_;
};

// Writes rows [first, last) of a table once, in order: the sums that it is given, and zeros
// between. `first` is a multiple of kRowsAligned. The tile has the table's type, so that the zeros
// need no rounding.
class TableWriter {
 public:
  TableWriter(const Tensor& table, const Result& result, int64_t first, int64_t last)
      : result_(result),
        dtype_(table.dtype),
        width_(table.width()),
        row_bytes_(width_ * table.item_size()),
        tile_rows_(round_up(ceil_div(4096, std::max<int64_t>(row_bytes_, 1)), kRowsAligned)),
        start_(first),
        last_(last),
        tile_(tile_rows_ * row_bytes_ / 4) {}

  // Rows come in ascending order, each once.
  GK_INLINE void write(int64_t row, const float* sum) {
    while (row >= start_ + tile_rows_) flush();
    const Tensor tile{tile_, dtype_, tile_rows_, width_, 1, width_};
    store_row(tile, row - start_, sum);
  }

  void finish() {
    while (start_ < last_) flush();
  }

 private:
  __attribute__((noinline)) void flush() {
    result_.move_in(start_ * row_bytes_, tile_, std::min(tile_rows_, last_ - start_) * row_bytes_);
    start_ += tile_rows_;
  }

  Result result_;
  DType dtype_;
  int64_t width_, row_bytes_, tile_rows_, start_, last_;
  Floats tile_;
};

}  // namespace gatekern::GK_TARGET
