// A dense layer on embeddings, where a block of columns has few distinct rows in a batch.
//
// Forward multiplies each of those once, into a table, and a sample adds up its rows of the table.
// Backward adds each sample's gradient to its rows, and multiplies those sums. Tasks take the
// layer's units in slices, whose tables stay in the cache. Where threads outnumber the slices,
// both passes also cut the batch. Backward then needs a result for each part, so where those are
// large it cuts the blocks instead.
#include "cpu/blocks.h"
#include "cpu/columns.h"
#include "cpu/dense_routes.h"
#include "cpu/epilogue.h"
#include "cpu/numbering.h"
#include "cpu/sharing.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kBlock = kBlockColumns, kSlice = kSliceUnits, kTileRows = 32;
constexpr int kSliceVectors = kSlice / kLanes;
constexpr int64_t kPerTerm = 3;  // adding a row of a table costs so many multiply-adds

// The rows of one task's table. All the tables together hold 16 MiB, or 256 KiB for each task.
int64_t table_room(int64_t tasks) { return std::clamp<int64_t>(65536 / tasks, 1024, 8192); }

int64_t width_of(const Tensor& x, int64_t block) {
  return std::min(kBlock, x.width() - block * kBlock);
}

template <class Bytes>
void number_block(const NumberBlocks& p, int64_t block, Bytes bytes) {
  const int64_t row_bytes = p.x.stride * p.x.item_size(), first = block * kBlock * p.x.item_size();
  const auto of = [&](int64_t b) {
    return static_cast<const char*>(p.x.data) + b * row_bytes + first;
  };
  const auto hash = [&](int64_t b) {
    prefetch_at(of(b), 16 * row_bytes);
    uint64_t words[kBlock / 2] = {}, mixed = 0;
    std::memcpy(words, of(b), bytes);
#pragma GCC unroll 8
    for (uint64_t i = 0; i < kBlock / 2; ++i)
      mixed += (words[i] ^ words[i] >> 29) * (0xbf58476d1ce4e5b9u + i * 0x3c6ef372fe94f82au);
    return mixed ^ mixed >> 32;
  };
  number(p.into, block, hash, [&](int64_t a, int64_t b) {
    uint64_t first[kBlock / 2] = {}, second[kBlock / 2] = {}, differs = 0;
    std::memcpy(first, of(a), bytes), std::memcpy(second, of(b), bytes);
#pragma GCC unroll 8
    for (int i = 0; i < kBlock / 2; ++i) differs |= first[i] ^ second[i];
    return !differs;
  });
}

// What one unit costs in multiply-adds, for a block with so many distinct rows and samples.
int64_t cost_of(int64_t rows, int64_t most, int64_t samples) {
  return rows > most ? kBlock * samples : kBlock * rows + kPerTerm * samples;
}

// x as the distinct rows of the blocks that have at most `most`, and the other blocks side by side.
struct Blocks {
  struct Block {
    int64_t index, column, width;
    int64_t first, rows;  // in `distinct`, or else `first` is its column in `rest`
  };

  std::vector<Block> repeating, others;
  int64_t table_rows = 0, rest_width = 0;
  UnsetMatrix distinct{0, 0}, rest{0, 0};
  std::unique_ptr<int32_t[]> terms;  // [samples, repeating]: each sample's rows of `distinct`

  Blocks(const Repeats& p, int64_t most, int threads) {
    const int64_t batch = p.x.rows;
    for (int64_t i = 0; i < p.numbering.codes.rows; ++i) {
      const int64_t rows = p.numbering.counts.index(i), width = width_of(p.x, i);
      int64_t& total = rows > most ? rest_width : table_rows;
      (rows > most ? others : repeating).push_back({i, i * kBlock, width, total, rows});
      total += rows > most ? width : rows;
    }
    distinct = UnsetMatrix(table_rows, kBlock), rest = UnsetMatrix(batch, rest_width);
    const int64_t each = int64_t(repeating.size());
    terms.reset(new int32_t[size_t(batch * each)]);
    const Tasks tasks(threads, batch, p.x.width() / 4);
    tasks.run([&](int task, int64_t begin, int64_t end) {
      for (int64_t k = 0; k < each; ++k) {
        const Block& block = repeating[size_t(k)];
        const int32_t* codes = p.numbering.codes.row<int32_t>(block.index);
        for (int64_t b = begin; b < end; ++b) terms[b * each + k] = int32_t(block.first) + codes[b];
        for (int64_t b = 0, next = 0; k % tasks.count() == task && next < block.rows; ++b) {
          if (codes[b] == next) copy(p.x, b, block, distinct[block.first + next++]);
        }
      }
      for (int64_t b = begin; b < end; ++b) {
        for (const Block& block : others) copy(p.x, b, block, rest[b] + block.first);
      }
    });
  }

  // The rows of `distinct` that some repeating blocks have, and the columns of `rest` that some
  // others have.
  Range rows_of(Range blocks) const {
    return {start(repeating, blocks.begin, table_rows), start(repeating, blocks.end, table_rows)};
  }
  Range columns_of(Range blocks) const {
    return {start(others, blocks.begin, rest_width), start(others, blocks.end, rest_width)};
  }

  // Cuts some repeating blocks into groups whose rows fit in one table. There is at least one.
  std::vector<Range> groups(Range blocks, int64_t room) const {
    std::vector<Range> found{{blocks.begin, blocks.begin}};
    for (int64_t k = blocks.begin; k < blocks.end; found.back().end = ++k) {
      if (rows_of({found.back().begin, k + 1}).size() > room) found.push_back({k, k});
    }
    return found;
  }

 private:
  static int64_t start(const std::vector<Block>& list, int64_t i, int64_t end) {
    return size_t(i) < list.size() ? list[size_t(i)].first : end;
  }

  GK_INLINE static void copy(const Tensor& x, int64_t row, const Block& block, float* to) {
    for_lanes(block.width, [&](int64_t i, auto lanes) GK_LAMBDA {
      store(to + i, load(x, row * x.stride + block.column + i, lanes), lanes);
    });
  }
};

// Adds each sample's rows of a group's table to its row of the tile, or with kBack the other way.
template <bool kBack>
__attribute__((noinline)) void add_terms(const Blocks& x, Range group, int64_t first,
                                         int64_t samples, float* table, Rows tile) {
  const int64_t each = int64_t(x.repeating.size()), top = x.rows_of(group).begin;
  const int32_t* terms = x.terms.get() + first * each + group.begin;
  for (int64_t r = 0; r < samples; ++r, terms += each) {
    V own[kSliceVectors];
#pragma GCC unroll 16
    for (int j = 0; j < kSliceVectors; ++j) own[j] = load(tile[r] + j * kLanes);
    for (const int32_t *term = terms, *last = terms + group.size(); term < last; ++term) {
      float* row = table + (*term - top) * kSlice;
#pragma GCC unroll 16
      for (int j = 0; j < kSliceVectors; ++j) {
        if (kBack) add_to(row + j * kLanes, own[j]);
        if (!kBack) own[j] += load(row + j * kLanes);
      }
    }
#pragma GCC unroll 16
    for (int j = 0; j < kSliceVectors && !kBack; ++j) store(tile[r] + j * kLanes, own[j]);
  }
}

// Writes some slices of units for some samples. Between groups, the sums so far wait in the result,
// unless that would round them.
void multiply_slices(const RepeatsProduct& p, const Blocks& x, int64_t room, Range samples,
                     Range slices) {
  const FlushSubnormals flush;
  const Tensor &weight = p.weight, &out = p.then.out;
  const std::vector<Range> groups = x.groups({0, int64_t(x.repeating.size())}, room);
  Matrix table(std::min(room, x.table_rows), kSlice), tile(kTileRows, kSlice);
  Matrix block(kBlock, kSlice), rest(x.rest_width + 1, kSlice);
  const bool in_result = out.dtype == DType::kFloat32 || groups.size() == 1;
  const UnsetMatrix waiting(in_result ? 0 : samples.size(), kSlice);
  for (int64_t unit = slices.begin * kSlice; unit < slices.end * kSlice; unit += kSlice) {
    const int64_t units = std::min(kSlice, weight.rows - unit);
    const auto lay_out = [&](const Blocks::Block& b, Rows to) {
      transpose(matrix_in(weight, unit * weight.stride + b.column, units, b.width, weight.stride),
                to);
    };
    for (const auto& b : x.others) lay_out(b, at(rest, b.first));
    for (const Range& group : groups) {
      for (int64_t k = group.begin, top = x.rows_of(group).begin; k < group.end; ++k) {
        const Blocks::Block& b = x.repeating[size_t(k)];
        lay_out(b, block);
        for (int64_t u = 0; u < b.rows; u += kTileRows) {
          multiply(as_is(at(x.distinct, b.first + u)), block, at(table, b.first - top + u),
                   std::min(kTileRows, b.rows - u), b.width, units);
        }
      }
      for (int64_t first = samples.begin; first < samples.end; first += kTileRows) {
        const int64_t n = std::min(kTileRows, samples.end - first);
        const Tensor so_far = in_result
                                  ? matrix_in(out, first * out.stride + unit, n, units, out.stride)
                                  : tensor_of(at(waiting, first - samples.begin), n, units);
        if (&group == &groups.front()) {
          multiply(as_is(at(x.rest, first)), rest, tile, n, x.rest_width, kSlice);
        } else {
          load_block(so_far, tile);
        }
        add_terms<false>(x, group, first, n, table[0], tile);
        if (&group != &groups.back()) store_block(tile, so_far);
        for (int64_t r = 0; r < n; ++r) {
          const float* from = tile[r];
          prefetch_piece(out, first + r + kTileRows, unit, units);
          if (&group != &groups.back()) continue;
          finish_row(p.then, first + r, unit, units,
                     [=](int64_t i, auto) GK_LAMBDA { return load(from + i); });
        }
      }
    }
  }
}

// Ranges of the units, each with up to kSlice that have a gradient.
std::vector<Range> live_slices(const Tensor& counts) {
  std::vector<Range> slices{{0, 0}};
  for (int64_t first = 0, held = 0; first < counts.rows; first += kLanes) {
    const int64_t end = std::min(first + kLanes, counts.rows);
    int64_t live = 0;
    for (int64_t i = first; i < end; ++i) live += counts.index(i) > 0;
    if (held + live > kSlice) slices.push_back({first, first}), held = 0;
    held += live, slices.back().end = end;
  }
  return slices;
}

// Sums over some samples, for one slice of units, a group of repeating blocks and some of the
// others. It adds to the result, or else overwrites those cells of `apart`.
void sum_slice(const RepeatsSum& p, const Blocks& x, Range batch, Range slice, Range group,
               Range others, Rows table, Rows apart) {
  const Columns units(p.grad.counts, slice.begin, slice.end);
  const Range rows = x.rows_of(group), columns = x.columns_of(others);
  Matrix tile(kTileRows, kSlice + 16), rest(columns.size() + 1, kSlice);
  Matrix block(kBlock, kSlice), turned(kSlice, kBlock);
  std::fill(table[0], table[rows.size()], 0.f);
  for (int64_t first = batch.begin; first < batch.end; first += kTileRows) {
    const int64_t samples = std::min(kTileRows, batch.end - first);
    for (int64_t r = 0; r < samples; ++r) {
      units.prefetch(p.grad, first + r + kTileRows);
      units.gather({p.grad, first + r}, tile[r]);
    }
    add_terms<true>(x, group, first, samples, table[0], tile);
    multiply<true>(transposed(at(x.rest, first, columns.begin)), tile, rest, columns.size(),
                   samples, units.size());
  }
  const auto add_to_result = [&](const Blocks::Block& b, Rows from) {
    transpose(tensor_of(from, b.width, units.size()), turned);
    for (int64_t r = 0; r < units.size(); ++r) {
      float* to = (apart.data ? apart[units[r]] : p.out.row<float>(units[r])) + b.column;
      for_lanes(b.width, [&](int64_t i, auto lanes) GK_LAMBDA {
        store(to + i, load(turned[r] + i) + (apart.data ? V{} : load(to + i, lanes)), lanes);
      });
    }
  };
  for (int64_t k = others.begin; k < others.end; ++k)
    add_to_result(x.others[size_t(k)], at(rest, x.others[size_t(k)].first - columns.begin));
  for (int64_t k = group.begin; k < group.end; ++k) {
    const Blocks::Block& b = x.repeating[size_t(k)];
    std::fill(block[0], block[kBlock], 0.f);
    for (int64_t u = 0; u < b.rows; u += kTileRows) {
      multiply<true>(transposed(at(x.distinct, b.first + u)), at(table, b.first - rows.begin + u),
                     block, b.width, std::min(kTileRows, b.rows - u), units.size());
    }
    add_to_result(b, block);
  }
}

}  // namespace

void run(const NumberBlocks& p, int threads) {
  Tasks(threads, p.into.codes.rows, kBlock * p.x.rows).run([&](int, int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const size_t bytes = size_t(width_of(p.x, block) * p.x.item_size());
      bytes == 64   ? number_block(p, block, std::integral_constant<size_t, 64>())
      : bytes == 32 ? number_block(p, block, std::integral_constant<size_t, 32>())
                    : number_block(p, block, bytes);
    }
  });
}

void run(const RepeatsProduct& p, int threads) {
  const Tensor& counts = p.of.numbering.counts;
  const int64_t batch = p.of.x.rows, slices = ceil_div(p.weight.rows, kSlice);
  const int64_t tasks = Tasks(threads, batch * slices, p.of.x.width()).count();
  const int64_t room = table_room(tasks);
  // Each part of the batch makes whole tables, which few samples may not repay.
  const auto most = [&](int64_t parts) {
    return std::min({p.of.most, room, batch / parts * 3 / 4});
  };
  const auto cost = [&](int64_t sample_parts, int64_t slice_parts) {
    int64_t each = 0;
    for (int64_t i = 0; i < counts.rows; ++i)
      each += cost_of(counts.index(i), most(sample_parts), batch / sample_parts) + 4 * kBlock;
    return double(each * ceil_div(slices, slice_parts));
  };
  const Grid grid = Grid::cheapest(tasks, batch / kTileRows, slices, cost);
  const Blocks x(p.of, most(grid.rows), threads);
  ask_for_huge_pages(p.then.out);
  grid.run(threads, [&](int64_t row, int64_t column) {
    multiply_slices(p, x, room, part_of(batch, grid.rows, row),
                    part_of(slices, grid.columns, column));
  });
}

void run(const RepeatsSum& p, int threads) {
  const Tensor& counts = p.of.numbering.counts;
  const std::vector<Range> slices = live_slices(p.grad.counts);
  const int64_t batch = p.of.x.rows, count = int64_t(slices.size());
  const int64_t tasks = Tasks(threads, batch * count, p.of.x.width()).count(),
                room = table_room(tasks);
  const auto most = [&](int64_t parts) {
    return std::min({p.of.most, room, batch / parts * 3 / 4});
  };
  // Adding to a table's row both reads and writes it, and gathering the gradient waits on memory.
  const auto block_cost = [&](int64_t rows, int64_t parts) {
    return cost_of(rows, most(parts), batch / parts) + batch / parts + 4 * kBlock;
  };
  const int64_t most_parts =
      std::min({tasks, batch / kTileRows, 1 + kAllPartialSums / p.out.numel()});
  const SharedGrid cut = SharedGrid::cheapest(most_parts, [&](int64_t parts) {
    int64_t total = 0;
    for (int64_t i = 0; i < counts.rows; ++i) total += block_cost(counts.index(i), parts);
    return Grid::cheapest(tasks / parts, counts.rows, count, [&](int64_t rows, int64_t columns) {
      return double((total / rows + 64 * batch / parts) * ceil_div(count, columns));
    });
  });
  const int64_t parts = cut.shares;
  const Blocks x(p.of, most(parts), threads);
  std::vector<int64_t> costs;  // of the repeating blocks, and then of the others
  for (const auto& b : x.repeating) costs.push_back(block_cost(b.rows, parts));
  for (const auto& b : x.others) costs.push_back(block_cost(b.rows, parts));
  const std::vector<Range> shares = balanced(costs, cut.grid.rows);

  const UnsetMatrix later((parts - 1) * p.out.rows, p.out.width());  // the later parts' results
  Grid{cut.grid.rows * parts, cut.grid.columns, 0}.run(threads, [&](int64_t row, int64_t column) {
    const FlushSubnormals flush;
    const int64_t part = row % parts, n = int64_t(x.repeating.size());
    const Range own = shares[size_t(row / parts)],
                own_slices = part_of(count, cut.grid.columns, column);
    const Range repeating{std::min(own.begin, n), std::min(own.end, n)};
    const UnsetMatrix table(std::min(room, x.rows_of(repeating).size()), kSlice);
    const Rows apart = part ? at(later, (part - 1) * p.out.rows) : Rows{};
    for (int64_t s = own_slices.begin; own.size() && s < own_slices.end; ++s) {
      Range others{std::max(own.begin, n) - n, std::max(own.end, n) - n};
      for (const Range group : x.groups(repeating, room)) {
        sum_slice(p, x, part_of(batch, parts, part), slices[size_t(s)], group,
                  std::exchange(others, {0, 0}), table, apart);
      }
    }
  });
  Tasks(threads, p.out.rows, (parts - 1) * p.out.width()).run([&](int, int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      for (int64_t k = 0; k < parts - 1 && p.grad.counts.index(unit); ++k) {
        for_lanes(p.out.width(),
                  [&, from = later[k * p.out.rows + unit]](int64_t i, auto lanes) GK_LAMBDA {
                    add_to(p.out.row<float>(unit) + i, load(from + i, lanes), lanes);
                  });
      }
    }
  });
}

}  // namespace gatekern::GK_TARGET
