// The samples of each distinct pair of ids add up their gradients, and that sum meets the pair's
// block of `dense` once. Tasks share out the pairs of fields. Each keeps sums only for the fields
// of its own pairs, and a last pass adds those up in the tasks' order.
#include "cpu/columns.h"
#include "cpu/distinct_pairs.h"
#include "cpu/entry.h"
#include "cpu/nonzeros.h"
#include "cpu/skipping.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kTileRows = 32;
constexpr int64_t kSamplesAhead = 8;

// Reduces each sample's vector of partial dots to one number, a vector of samples at a time.
class Dots {
 public:
  explicit Dots(int64_t batch) : totals(batch) {}

  GK_INLINE void put(int64_t sample, V terms) {
    samples_[held_] = sample, terms_[held_] = terms;
    if (++held_ == kLanes) flush();
  }

  __attribute__((noinline)) void flush() {
    const V sums = reduce_each(kLanes, Sum{}, [&](int r) GK_LAMBDA { return terms_[r]; });
    for (int r = 0; r < held_; ++r) totals[samples_[r]] = sums[r];
    held_ = 0;
  }

  Floats totals;  // by sample

 private:
  V terms_[kLanes] = {};
  int64_t samples_[kLanes];
  int held_ = 0;
};

// Adds N samples' scaled gradients to `sum`. With kDots, each one's products with `row` go to
// `dots`.
template <int N, bool kDots>
GK_INLINE void add_samples(Rows grad, int64_t columns, const int32_t* samples, const float* scales,
                           const float* row, float* sum, Dots& dots) {
  const float *from[N], *next[N];
  V scale[N], dot[N] = {};
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) {
    from[k] = grad[samples[k]], next[k] = grad[samples[k + kSamplesAhead]];
    scale[k] = splat(scales[samples[k]]);
  }
  for (int64_t i = 0; i < columns; i += kLanes) {
    V total = load(sum + i);
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) {
      const V g = load(from[k] + i);
      __builtin_prefetch(next[k] + i);
      total = fused(scale[k], g, total);
      if (kDots) dot[k] = fused(g, load(row + i), dot[k]);
    }
    store(sum + i, total);
  }
#pragma GCC unroll 4
  for (int k = 0; k < N && kDots; ++k) dots.put(samples[k], dot[k]);
}

// One task's sums for one field. They are empty until one of its pairs has that field.
struct FieldSums {
  bool used = false;
  Matrix dids{0, 0};
  Floats dscales;
};

class Task {
 public:
  // No field of the task's pairs has more than `most_ids` distinct ids.
  Task(const DistinctPairsBackward& p, const PairedFields& fields, const Columns& live, Rows grad,
       int64_t most_ids, FieldSums* by_field)
      : p_(p),
        fields_(fields),
        live_(live),
        grad_(grad),
        batch_(fields.batch),
        width_(fields.width),
        columns_(live.size()),
        block_(columns_, width_),
        turned_(width_, columns_),
        dblock_(width_, columns_),
        square_(width_, width_),
        vectors_(kTileRows, width_),
        dvectors_(kTileRows, width_),
        products_(p.dscale.present() ? kTileRows : 0, columns_),
        sums_(kTileRows, columns_),
        by_id_(3 * most_ids, width_),
        scales_(batch_),
        dots_(p.dscale.present() ? batch_ : 0),
        by_field_(by_field) {}

  void add(Pair pair) {
    const int64_t first_column = pair.index * width_, left_ids = fields_.distinct(pair.left);
    const int64_t right_ids = fields_.distinct(pair.right);
    projected_ = by_id_, dprojected_ = at(projected_, left_ids);
    dright_ = at(dprojected_, left_ids), rights_ = fields_.vectors(pair.right);
    left_ = fields_.codes(pair.left), right_ = fields_.codes(pair.right);
    load_block(fields_.matrix(pair), square_);
    multiply(as_is(fields_.vectors(pair.left)), square_, projected_, left_ids, width_, width_);
    for (int64_t b = 0; b < batch_; b += kLanes) store(scales_ + b, fields_.scales(pair, b));
    for (int64_t h = 0; h < columns_; ++h) {
      const float* from = p_.dense.row<float>(live_[h]) + first_column;
      for_lanes(width_, [&](int64_t d, auto lanes)
                            GK_LAMBDA { store(block_[h] + d, load(from + d, lanes)); });
    }
    std::fill(dblock_[0], dblock_[width_], 0.f);
    std::fill(dprojected_[0], dright_[right_ids], 0.f);
    fields_.by_sample(pair) ? add_by_sample() : add_distinct(pair);

    if (p_.ddense.present()) {
      transpose(tensor_of(dblock_, width_, columns_), block_);
      for (int64_t h = 0; h < columns_; ++h)
        add_row(p_.ddense.row<float>(live_[h]) + first_column, block_[h]);
    }
    if (p_.dweight.present()) {
      multiply(transposed(fields_.vectors(pair.left)), dprojected_, square_, width_, left_ids,
               width_);
      for (int64_t d = 0; d < width_; ++d)
        add_row(p_.dweight.row<float>(pair.index) + d * width_, square_[d]);
    }
    FieldSums &of_left = sums_of(pair.left), &of_right = sums_of(pair.right);
    if (p_.dx.present()) {
      for (int64_t id = 0; id < right_ids; ++id) add_row(of_right.dids[id], dright_[id]);
      transpose(fields_.matrix(pair), square_);
      multiply<true>(as_is(dprojected_), square_, of_left.dids, left_ids, width_, width_);
    }
    dots_.flush();
    for (int64_t b = 0; p_.dscale.present() && b < batch_; b += kLanes) {
      const V dot = load(dots_.totals + b);
      add_to(of_left.dscales + b, dot * load(fields_.scale(pair.right) + b));
      add_to(of_right.dscales + b, dot * load(fields_.scale(pair.left) + b));
    }
  }

 private:
  GK_INLINE void add_row(float* to, const float* from) const {
    for_lanes(width_,
              [&](int64_t d, auto lanes) GK_LAMBDA { add_to(to + d, load(from + d), lanes); });
  }

  FieldSums& sums_of(int64_t field) {
    FieldSums& sums = by_field_[field];
    if (std::exchange(sums.used, true)) return sums;
    if (p_.dx.present()) sums.dids = Matrix(fields_.distinct(field), width_);
    if (p_.dscale.present()) sums.dscales.resize(batch_);
    return sums;
  }

  GK_INLINE void write_vector(int64_t sample, float scale, float* to) const {
    write_pair(projected_[left_[sample]], rights_[right_[sample]], scale, width_, to);
  }

  // From the gradients of n rows of the result to those of their vectors, and of the block.
  void multiply_tile(Rows sums, int64_t n) {
    multiply(as_is(sums), block_, dvectors_, n, columns_, width_);
    if (p_.ddense.present())
      multiply<true>(transposed(vectors_), sums, dblock_, width_, n, columns_);
  }

  // Takes a vector's gradient to its two factors. Gives the terms of its dot with the vector.
  GK_INLINE V add_to_factors(int64_t sample, const float* dvector, float scale) {
    const float *left = projected_[left_[sample]], *right = rights_[right_[sample]];
    float *dleft = dprojected_[left_[sample]], *dright = dright_[right_[sample]];
    V dot{};
    for_lanes(width_, [&](int64_t d, auto lanes) GK_LAMBDA {
      const V g = load(dvector + d), a = load(left + d), by_right = g * load(right + d);
      dot += or_else(by_right * a, lanes, V{});
      add_to(dleft + d, by_right * scale);
      add_to(dright + d, g * a * scale);
    });
    return dot;
  }

  void add_by_sample() {
    for (int64_t first = 0; first < batch_; first += kTileRows) {
      const int64_t n = std::min(kTileRows, batch_ - first);
      for (int64_t r = 0; r < n; ++r) write_vector(first + r, scales_[first + r], vectors_[r]);
      multiply_tile(at(grad_, first), n);
      for (int64_t r = 0; r < n; ++r) {
        const V dot = add_to_factors(first + r, dvectors_[r], scales_[first + r]);
        if (p_.dscale.present()) dots_.put(first + r, dot);
      }
    }
  }

  template <bool kDots>
  __attribute__((noinline)) void sum_runs(int64_t first, int64_t n) {
    const int32_t* order = runs_.order.data();
    const Rows grad = grad_;
    const int64_t columns = columns_;
    std::fill(sums_[0], sums_[n], 0.f);
    for (int64_t r = 0; r < n; ++r) {
      int64_t at = runs_.starts[size_t(first + r)];
      const int64_t end = runs_.starts[size_t(first + r + 1)];
      for (; at + 4 <= end; at += 4)
        add_samples<4, kDots>(grad, columns, order + at, scales_, products_[r], sums_[r], dots_);
      for (; at < end; ++at)
        add_samples<1, kDots>(grad, columns, order + at, scales_, products_[r], sums_[r], dots_);
    }
  }

  void add_distinct(Pair pair) {
    const int64_t row = fields_.count + pair.index, distinct = fields_.distinct(row);
    runs_.sort(p_.numbering, row);
    runs_.order.resize(size_t(batch_ + kSamplesAhead));
    const auto sample = [&](int64_t u) { return runs_.order[size_t(runs_.starts[size_t(u)])]; };
    if (p_.dscale.present()) transpose(tensor_of(block_, columns_, width_), turned_);
    for (int64_t first = 0; first < distinct; first += kTileRows) {
      const int64_t n = std::min(kTileRows, distinct - first);
      for (int64_t r = 0; r < n; ++r) write_vector(sample(first + r), 1.f, vectors_[r]);
      if (p_.dscale.present()) multiply(as_is(vectors_), turned_, products_, n, width_, columns_);
      p_.dscale.present() ? sum_runs<true>(first, n) : sum_runs<false>(first, n);
      multiply_tile(sums_, n);
      for (int64_t r = 0; r < n; ++r) add_to_factors(sample(first + r), dvectors_[r], 1.f);
    }
  }

  const DistinctPairsBackward& p_;
  const PairedFields& fields_;
  const Columns& live_;
  const Rows grad_;
  const int64_t batch_, width_, columns_;
  Runs runs_;
  Matrix block_, turned_, dblock_, square_;      // of the pair's weights
  Matrix vectors_, dvectors_, products_, sums_;  // of a tile
  UnsetMatrix by_id_;                            // holds the next three
  Rows projected_{}, dprojected_{}, dright_{};   // of the pair's distinct ids
  Rows rights_{};
  const int32_t *left_ = nullptr, *right_ = nullptr;  // each sample's id
  Floats scales_;
  Dots dots_;
  FieldSums* by_field_;
};

// Adds the tasks' sums, [tasks, fields], to dx and dscale.
void add_up(const DistinctPairsBackward& p, const PairedFields& fields,
            std::vector<FieldSums>& sums, int threads) {
  const Tasks tasks(threads, fields.batch, p.x.width() / 4);
  tasks.run([&](int task, int64_t, int64_t) {
    const Range ids = part_of(p.dx.present() ? fields.total() : 0, tasks.count(), task);
    const Range samples =
        part_of(p.dscale.present() ? fields.batch : 0, tasks.count(), task, kLanes);
    std::vector<FieldSums*> parts;
    for (int64_t f = 0; f < fields.count; ++f) {
      parts.clear();
      for (size_t i = size_t(f); i < sums.size(); i += size_t(fields.count)) {
        if (sums[i].used) parts.push_back(&sums[i]);
      }
      const int64_t start = fields.start(f), end = std::min(ids.end, fields.start(f + 1));
      for (int64_t id = std::max(ids.begin, start); id < end; ++id) {
        float* to = p.dx.row<float>(fields.sample(id)) + f * fields.width;
        for_lanes(fields.width, [&](int64_t d, auto lanes) GK_LAMBDA {
          V total{};
          for (FieldSums* part : parts) total += load(part->dids[id - start] + d);
          add_to(to + d, total, lanes);
        });
      }
      for (int64_t b = samples.begin; b < samples.end; b += kLanes) {
        V total{};
        for (FieldSums* part : parts) total += load(part->dscales + b);
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, samples.end - b); ++i)
          p.dscale.row<float>(b + i)[f] += total[i];
      }
    }
  });
}

void launch(const DistinctPairsBackward& p, int threads) {
  const Counted counted = count({{p.grad, {}, {}}, {}, {}}, {}, threads);
  const Columns live(counted.operand().counts, 0, p.grad.width());
  if (!live.size()) return;
  const PairedFields fields(p, threads);
  const UnsetMatrix grad(fields.batch, live.size() + kLanes);
  Tasks(threads, fields.batch, p.grad.width()).run([&](int, int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) live.gather({{p.grad, {}, {}}, b}, grad[b]);
  });

  // The unit of cost is one sample's products with `dense`. Adding a sample to its row costs a
  // fifth of that, a distinct row has a third product if the scales learn, and an id costs about 3
  // D / H.
  const std::vector<Pair> pairs = all_pairs(fields.count);
  std::vector<int64_t> costs;
  for (const Pair pair : pairs) {
    const int64_t rows =
        fields.distinct(fields.count + pair.index) * (p.dscale.present() ? 10 : 7) / 6;
    const int64_t ids = fields.distinct(pair.left) + fields.distinct(pair.right);
    costs.push_back((fields.by_sample(pair) ? fields.batch : fields.batch / 5 + rows) +
                    3 * ids * fields.width / (live.size() + fields.width));
  }
  const Tasks tasks(threads, int64_t(pairs.size()), fields.batch * live.size() / 4);
  const std::vector<Range> shares = balanced(costs, tasks.count());
  std::vector<FieldSums> sums(size_t(tasks.count() * fields.count));
  tasks.run([&](int task, int64_t, int64_t) {
    const Range own = shares[size_t(task)];
    int64_t most_ids = 0;
    for (int64_t n = own.begin; n < own.end; ++n) {
      const Pair pair = pairs[size_t(n)];
      most_ids = std::max({most_ids, fields.distinct(pair.left), fields.distinct(pair.right)});
    }
    Task part(p, fields, live, grad, most_ids, &sums[size_t(task * fields.count)]);
    for (int64_t n = own.begin; n < own.end; ++n) part.add(pairs[size_t(n)]);
  });
  add_up(p, fields, sums, threads);
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(DistinctPairsBackward, launch)
