// The columns of a matrix that hold anything, and moving rows to and from those columns alone.
#pragma once

#include "cpu/matmul.h"
#include "params/dense_layer.h"

namespace gatekern::GK_TARGET {

// The processor's own prefetcher does not follow narrow pieces of long rows.
GK_INLINE void prefetch_piece(const Tensor& t, int64_t row, int64_t column, int64_t n) {
  const int64_t size = t.item_size(), first = size * (row * t.stride + column);
  for (int64_t i = 0; i < n * size; i += 64) prefetch_at(t.data, first + i);
}

// Reads one row of an operand, a vector at a time.
class OperandRow {
 public:
  GK_INLINE OperandRow(const Operand& a, int64_t row)
      : values_(static_cast<char*>(a.values.data) + row * a.values.stride * a.values.item_size()),
        float32_(a.values.dtype == DType::kFloat32),
        fired_(a.fired.present() ? a.fired.row<uint32_t>(row) : nullptr) {}

  template <class Lanes>
  GK_INLINE V operator()(int64_t column, Lanes lanes) const {
    const V v = __builtin_expect(float32_, 1)
                    ? load(static_cast<const float*>(values_) + column, lanes)
                    : load(static_cast<const BFloat16*>(values_) + column, lanes);
    if (!fired_) return v;
    const Bits word = Bits{} + (fired_[column >> 5] >> (column & 31));
    const Bits own = (Bits{} + 1u) << Bits(kLaneNumbers);
    return (word & own) == own ? v : V{};
  }

 private:
  const void* values_;
  bool float32_;
  const uint32_t* fired_;
};

// Of the columns [first, last), those whose count is not 0, or all if there are no counts.
// `first` is a multiple of kLanes.
class Columns {
 public:
  Columns(const Tensor& counts, int64_t first, int64_t last)
      : first_(first), width_(last - first), moves_(size_t(ceil_div(width_, kLanes))) {
    for (int64_t i = 0; i < width_; ++i) {
      Move& move = moves_[size_t(i / kLanes)];
      const int lane = int(i % kLanes);
      if (lane == 0) move.offset = size();
      if (counts.present() && !counts.index(first + i)) continue;
      const int place = int(size() - move.offset);
      move.pack[place] = lane, move.unpack[lane] = place, move.kept[lane] = -1;
      kept_.push_back(first + i);
    }
  }

  int64_t size() const { return int64_t(kept_.size()); }
  int64_t operator[](int64_t i) const { return kept_[size_t(i)]; }
  bool all() const { return size() == width_; }

  GK_INLINE void prefetch(const Operand& a, int64_t row) const {
    prefetch_piece(a.values, row, first_, width_);
  }

  // Leaves a vector of zeros after the last.
  GK_INLINE void gather(OperandRow row, float* to) const {
    const Move* move = moves_.data();
    for_lanes(width_, [&, first = first_](int64_t i, auto lanes) GK_LAMBDA {
      store(to + move->offset, permuted(row(first + i, lanes), move->pack));
      ++move;
    });
    store(to + size(), V{});
  }

  // The vector at `column` of the row whose kept columns are in `from`, and whose others are zero.
  GK_INLINE V spread(const float* from, int64_t column) const {
    const Move& move = moves_[size_t(column) / kLanes];
    return V(Ints(permuted(load(from + move.offset), move.unpack)) & move.kept);
  }

 private:
  struct Move {
    Ints pack, unpack, kept;
    int64_t offset;
  };

  int64_t first_, width_;
  std::vector<Move> moves_;
  std::vector<int64_t> kept_;
};

}  // namespace gatekern::GK_TARGET
