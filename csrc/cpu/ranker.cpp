// Runs a ranker's program: the request's steps once, then the items' steps on a tile at a time.
#include "cpu/ranker.h"

#include <deque>
#include <stdexcept>

#include "cpu/entry.h"
#include "cpu/parallel.h"
#include "cpu/ranker_pairs.h"
#include "cpu/ranker_second_layer.h"
#include "cpu/square_root.h"

namespace gatekern::GK_TARGET {
namespace {

// A row of RankRequest's `columns`, starting at the tile's first sample.
struct Column {
  int64_t start, length, stride;
};
Column column_of(const ItemTile& tile, int64_t index) {
  const int64_t* row = tile.call.columns.row<int64_t>(index);
  return {row[0] + tile.first * row[2], row[1], row[2]};
}

void run(const ReadNumbers& step, const ItemTile& tile) {
  const Column column = column_of(tile, step.column);
  const float* from = tile.call.numbers.row<float>(0) + column.start;
  const RowList out = tile[step.out];
  for (int64_t i = 0; i < tile.count; ++i, from += column.stride) {
    for_lanes(step.out.width, [&](int64_t d, auto lanes)
                                  GK_LAMBDA { store(out[i] + d, load(from + d, lanes), lanes); });
  }
}

// The twin of `_hash` in gatekern/fields/lookup.py, where division rounds down.
int64_t hashed(int64_t id, UnknownId rule) {
  constexpr int64_t kPrime = 2147483647, kMultiplier = 1583458089;
  constexpr int64_t kHigh = 950706376, kMixer = 1226874159;
  const auto remainder = [](int64_t x) { return (x % kPrime + kPrime) % kPrime; };
  const int64_t low = remainder(id) * kMultiplier;
  if (rule == UnknownId::kFirstHash) return low % kPrime;
  const int64_t mixed = (low + remainder(id / kPrime - (id % kPrime < 0)) * kHigh) % kPrime;
  return mixed * (mixed + kMixer) % kPrime;
}

GK_INLINE int64_t known_id(const ReadRows& step, int64_t id) {
  if (id >= 0 && id < step.values) return id;
  if (step.unknown == UnknownId::kRaise) throw std::out_of_range("an id is out of range");
  return step.unknown == UnknownId::kRow ? step.values : hashed(id, step.unknown) % step.values;
}

template <class Lanes>
GK_INLINE V load_int8(const int8_t* p, Lanes lanes) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  Bytes bytes{};
  std::memcpy(&bytes, p, size_t(lanes.count));
  return __builtin_convertvector(__builtin_convertvector(bytes, Ints), V);
}

GK_INLINE int64_t row_of(const ReadRows& step, int64_t id) {
  const int64_t row = step.row_of.present() ? step.row_of.index(id) : id;
  if (row < 0 || row >= step.table.rows) throw std::out_of_range("a row is out of range");
  return row;
}

GK_INLINE float scale_of(const ReadRows& step, int64_t row) {
  return step.scale.present() ? *step.scale.row<float>(row) : 1.f;
}

// to = an id's row, or with `adds`, to += that row.
GK_INLINE void read_row(const ReadRows& step, int64_t id, bool adds, float* to) {
  const Tensor& table = step.table;
  const int64_t row = row_of(step, id);
  const float scale = scale_of(step, row);
  for_lanes(step.out.width, [&](int64_t d, auto lanes) GK_LAMBDA {
    const V v = table.dtype == DType::kInt32
                    ? load_int8(reinterpret_cast<int8_t*>(table.row<int32_t>(row)) + d, lanes)
                    : load(table, row * table.stride + d, lanes);
    store(to + d, adds ? v * scale + load(to + d, lanes) : v * scale, lanes);
  });
}

// The usual field, with one float32 row for each sample. Its loop is short enough for the processor
// to fetch several rows at once.
void read_single_rows(const ReadRows step, const int64_t* ids, int64_t stride,
                      const ItemTile& tile) {
  const RowList out = tile[step.out], last = tile[step.id];
  with_width(step.out.width, [&, count = tile.count](auto width) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = known_id(step, ids[i * stride]), row = row_of(step, id);
      if (last.data) put_int(last[i], int32_t(id));
      const float *from = step.table.row<float>(row), scale = scale_of(step, row);
      width.each([&](int64_t d, auto lanes)
                     GK_LAMBDA { store(out[i] + d, load(from + d, lanes) * scale, lanes); });
    }
  });
}

void run(const ReadRows& step, const ItemTile& tile) {
  const Column column = column_of(tile, step.column);
  const int64_t* ids = tile.call.ids.row<int64_t>(0) + column.start;
  const bool single = column.length == 1 && step.padding < 0 && !step.second.present();
  if (single && step.table.dtype == DType::kFloat32)
    return read_single_rows(step, ids, column.stride, tile);
  const RowList out = tile[step.out], last = tile[step.id];
  for (int64_t i = 0; i < tile.count; ++i, ids += column.stride) {
    int64_t found = 0;
    for (int64_t k = 0; k < column.length; ++k) {
      const int64_t given = ids[k];
      if (step.padding >= 0 && (given == step.padding || (given && given == step.negative)))
        continue;
      const int64_t id = known_id(step, given && given == step.alias ? step.padding : given);
      if (last.data) put_int(last[i], int32_t(id));
      read_row(step, id, found++, out[i]);
      if (step.second.present()) read_row(step, step.second.index(id), true, out[i]);
    }
    if (!found) std::fill_n(out[i], step.out.width, 0.f);
    for (int64_t d = 0; d < step.out.width && step.mean && found > 1; ++d)
      out[i][d] /= float(found);
  }
}

void run(const AddRows& step, const ItemTile& tile) {
  const RowList ids = tile.at(step.out.per_item), start = tile[step.start], out = tile[step.out];
  const int64_t width = step.table.width();
  constexpr int kAtOnce = 8;
  for (int64_t i = 0; i < tile.count; ++i) {
    const float* from = start[i];
    float* to = out[i];
    for (int64_t first = 0; first < step.ids.rows; first += kAtOnce, from = to) {
      const int count = int(std::min<int64_t>(kAtOnce, step.ids.rows - first));
      const float* rows[kAtOnce];
      for (int f = 0; f < count; ++f) {
        const int64_t* field = step.ids.row<int64_t>(first + f);
        rows[f] = step.table.row<float>(field[1] + get_int(ids[i] + field[0]));
      }
      for (int64_t j = 0; j < width; j += kLanes) {
        V sum = load(from + j);
#pragma GCC unroll 8
        for (int f = 0; f < kAtOnce; ++f) {
          if (f < count) sum += load(rows[f] + j);
        }
        store(to + j, sum);
      }
    }
  }
}

void run(const Multiply& step, const ItemTile& tile) {
  const PackedWeight weight(step.weight.row<float>(0), step.x.width, step.out.width);
  multiply_non_zeros(tile[step.x], tile.count, step.x.width, weight, 0, tile[step.start],
                     tile[step.out], step.rectify);
}

void run(const MultiplyRectified& step, const ItemTile& tile) {
  thread_local std::deque<SecondLayer> layers;  // each keeps its plan from one tile to the next
  if (layers.size() <= size_t(step.index)) layers.resize(size_t(step.index) + 1);
  layers[size_t(step.index)].run(step, tile);
}

template <class Activate>
void run_pointwise(const Pointwise& step, const ItemTile& tile, Activate activation) {
  const RowList all[] = {tile[step.x], tile[step.slopes], tile[step.times], tile[step.plus]};
  const RowList out = tile[step.out];
  for (int64_t i = 0; i < tile.count; ++i) {
    const float *x = all[0][i], *slopes = all[1][i], *times = all[2][i], *plus = all[3][i];
    float* to = out[i];
    for_lanes(step.out.width, [&](int64_t j, auto lanes) GK_LAMBDA {
      V v = activation(load(x + j, lanes));
      if (slopes) v = v > 0.f ? v : v * load(slopes + j, lanes);
      if (times) v *= load(times + j, lanes);
      if (plus) v += load(plus + j, lanes);
      store(to + j, v, lanes);
    });
  }
}

void run(const Pointwise& step, const ItemTile& tile) {
  const Activation kind = step.activation;
  if (kind == Activation::kRelu) return run_pointwise(step, tile, [](V v) { return relu(v); });
  if (kind == Activation::kIdentity) return run_pointwise(step, tile, [](V v) { return v; });
  run_pointwise(step, tile, [kind](V v) { return activate(kind, v).value; });
}

// One row of ByGroup. `a` and `b` are scratch, with a value for each group.
template <class Width>
void by_group(const ByGroup& step, Width width, const float* x, float* out, float* a, float* b) {
  const int64_t size = width.size(), groups = step.x.width / size;
  const auto value = [&](int64_t g, int64_t d, auto lanes)
                         GK_LAMBDA { return load(x + g * size + d, lanes); };
  const auto write = [&](auto formula) GK_LAMBDA {
    for (int64_t g = 0; g < groups; ++g) {
      width.each([&](int64_t d, auto lanes)
                     GK_LAMBDA { store(out + g * size + d, formula(g, d, lanes), lanes); });
    }
  };
  const auto each_group = [&](float* p, auto formula) GK_LAMBDA {
    for (int64_t g = 0; g < groups; g += kLanes) store(p + g, formula(load(p + g)));
  };
  const auto centred = [&](int64_t g, int64_t d, auto lanes)
                           GK_LAMBDA { return value(g, d, lanes) - a[g]; };
  if (step.rule == GroupRule::kSize) {
    reduce_rows(groups, ManyVectors{size}, out, Sum{},
                [&](int64_t g, int64_t d, auto lanes)
                    GK_LAMBDA { return value(g, d, lanes) * value(g, d, lanes); });
    return each_group(
        out, [&](V sum) { return square_root(square_root(sum / float(size) + step.eps)); });
  }
  if (step.rule == GroupRule::kNormalise) {
    reduce_rows(groups, width, a, Sum{}, value);
    each_group(a, [&](V sum) { return sum / float(size); });
    reduce_rows(groups, width, b, Sum{}, [&](int64_t g, int64_t d, auto lanes) GK_LAMBDA {
      return centred(g, d, lanes) * centred(g, d, lanes);
    });
    each_group(b, [&](V squares) { return 1.f / square_root(squares / float(size) + step.eps); });
    return write([&](int64_t g, int64_t d, auto lanes)
                     GK_LAMBDA { return centred(g, d, lanes) * b[g]; });
  }
  reduce_rows(groups, width, step.rule == GroupRule::kMax ? out : a, Max{}, value);
  if (step.rule == GroupRule::kMax) return;
  write([&](int64_t g, int64_t d, auto lanes)
            GK_LAMBDA { return exponential(centred(g, d, lanes)).value(); });
  x = out;
  reduce_rows(groups, ManyVectors{size}, b, Sum{}, value);
  write([&](int64_t g, int64_t d, auto lanes) GK_LAMBDA { return value(g, d, lanes) / b[g]; });
}

void run(const ByGroup& step, const ItemTile& tile) {
  thread_local Scratch scratch;
  const RowList x = tile[step.x], out = tile[step.out];
  const RowList totals = scratch.rows(2, step.x.width / step.size);
  with_width(step.size, [&](auto width) {
    for (int64_t i = 0; i < tile.count; ++i)
      by_group(step, width, x[i], out[i], totals[0], totals[1]);
  });
}

void run(const DotPairs& step, const ItemTile& tile) {
  const int64_t* pairs = step.pairs.row<int64_t>(0);
  with_width(step.size, [&](auto width) {
    for (int64_t i = 0; i < tile.count; ++i) {
      const float* rows[] = {tile.request, tile.items[i]};
      const auto vector = [&](int64_t place) GK_LAMBDA { return rows[place & 1] + (place >> 1); };
      reduce_rows(step.pairs.rows, width, tile[step.out][i], Sum{},
                  [&](int64_t p, int64_t d, auto lanes) GK_LAMBDA {
                    return load(vector(pairs[2 * p]) + d, lanes) *
                           load(vector(pairs[2 * p + 1]) + d, lanes);
                  });
    }
  });
}

void run(const NumberVectors& step, const ItemTile& tile) {
  thread_local Scratch scratch;
  const RowList x = tile[step.x], out = tile[step.out];
  const int64_t n = tile.count, width = step.x.width;
  const auto hash = [&](int64_t i) {
    uint64_t mixed = 0;
    for (int64_t d = 0; d < width; ++d) mixed = mixed * 33 + uint32_t(get_int(x[i] + d));
    return mixed;
  };
  const auto same = [&](int64_t a, int64_t b) {
    return std::memcmp(x[a], x[b], size_t(width) * sizeof(float)) == 0;
  };
  int32_t* codes = scratch.take<int32_t>(2 * n);
  number_distinct(n, hash, same, codes, codes + n);
  for (int64_t i = 0; i < n; ++i) put_int(out[i], codes[i]);
}

void run(const AddPairs& step, const ItemTile& tile) { PairAdder(step, tile).run(); }

void run(const AddTabledPairs& step, const ItemTile& tile) { add_tabled_pairs(step, tile); }

const Step& step_at(const Program& program, int64_t index) {
  return *reinterpret_cast<const Step*>(program.steps.row<int64_t>(index));
}

// Runs those of the steps from `begin` to `end` that write the items' rows, or the request's.
void run_steps(const ItemTile& tile, int64_t begin, int64_t end, bool per_item) {
  [[maybe_unused]] const FlushSubnormals flush;
  for (int64_t s = begin; s < end; ++s) {
    std::visit([&](const auto& step) { step.out.per_item == per_item ? run(step, tile) : void(); },
               step_at(tile.call.program, s));
  }
}

// Only FiBiNET's pairs gain by a large tile. The steps around them take it in blocks of rows, which
// stay in the cache from one step to the next.
void run_tile(const ItemTile& tile) {
  const Program& program = tile.call.program;
  const auto whole = [&](int64_t s) {
    const Step& step = step_at(program, s);
    return std::holds_alternative<AddPairs>(step) || std::holds_alternative<AddTabledPairs>(step) ||
           std::holds_alternative<NumberVectors>(step);
  };
  for (int64_t begin = 0, end = 0; begin < program.steps.rows; begin = end) {
    while (end < program.steps.rows && whole(end) == whole(begin)) ++end;
    const int64_t size = whole(begin) ? tile.count : even_share(tile.count, kRowBlock);
    for (int64_t i = 0; i < tile.count; i += size) {
      run_steps({tile.call, tile.request, tile.items.from_row(i), tile.first + i,
                 std::min(size, tile.count - i), tile.share_begin, tile.share_end},
                begin, end, true);
    }
  }
}

// Each thread reads all of the weights, which fewer items than this would not repay.
constexpr int64_t kFewestItemsPerThread = 32;

void launch(const RankRequest& call, int threads) {
  thread_local Scratch request_row, item_rows;
  const Program& program = call.program;
  const int64_t n = call.out.rows, constants = program.constants.numel();
  float* request = request_row.take<float>(constants);
  std::copy_n(program.constants.row<float>(0), constants, request);
  run_steps({call, request, {request, 0}, 0, 1, 0, 1}, 0, program.steps.rows, false);
  if (!n) return;
  Tasks(threads, n, kGrain, n / kFewestItemsPerThread).run([&](int, int64_t begin, int64_t end) {
    const int64_t size = std::min(end - begin, even_share(end - begin, program.tile));
    const RowList items = item_rows.rows(size, program.item_width);
    for (int64_t first = begin; first < end; first += size) {
      const ItemTile tile{call, request, items, first, std::min(size, end - first), begin, end};
      run_tile(tile);
      for (int64_t i = 0; i < tile.count; ++i)
        std::copy_n(tile[program.result][i], program.result.width, call.out.row<float>(first + i));
    }
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(RankRequest, launch)
