// MultiplyRectified: a ReLU on a wide first layer z = z_start + x @ first, and the layer after it.
//
// Within one request, most of z has the same sign for nearly all items. Let m be 1 for the units
// that most items fire, and 0 for the others. Then
//   relu(z) = m * z + relu(s * z), where s = 1 - 2m,
// and the second term is zero wherever an item agrees with the majority. The first term is linear
// in x, which is much narrower than z. So its way through the next layer is one small matrix, which
// is made once for the request, and the wide product takes only the second term.
#pragma once

#include "cpu/ranker.h"

namespace gatekern::GK_TARGET {

class SecondLayer {
 public:
  void run(const MultiplyRectified& step, const ItemTile& tile) {
    const PackedWeight weight(step.weight.row<float>(0), step.z.width, step.out.width);
    if (tile.first == tile.share_begin) plan(step, tile, weight);
    const RowList z = tile[step.z], out = tile[step.out];
    const float *gate = tile[step.gate].data, *signs = signs_;
    for (int64_t i = 0; i < tile.count; ++i) {
      for_lanes(step.z.width, [=, own = z[i]](int64_t j, auto lanes) GK_LAMBDA {
        store(own + j, relu(load(own + j, lanes) * load(signs + j)) * load(gate + j), lanes);
      });
    }
    if (linear_) {
      const PackedWeight matrix(matrix_, step.x.width, step.out.width);
      multiply_panels(tile[step.x], tile.count, step.x.width, matrix, 0, {bias_, 0}, out);
    }
    multiply_non_zeros(z, tile.count, step.z.width, weight, 0, linear_ ? out : tile[step.start],
                       out);
  }

 private:
  // Finds the majority in the first tile. With s = 1 throughout, the formula is the plain one.
  void plan(const MultiplyRectified& step, const ItemTile& tile, PackedWeight weight) {
    const int64_t units = step.z.width, inputs = step.x.width;
    const int64_t items = tile.share_end - tile.share_begin;
    signs_ = signs_scratch_.take<float>(units);
    linear_ = items > inputs && saves_work(tile[step.z], tile.count, units, inputs, items);
    if (!linear_) return void(std::fill_n(signs_, units, 1.f));

    // Row k of `through` is what x[k] adds to the next layer, and the last is what z_start adds.
    const RowList kept = kept_.rows(inputs + 1, units);
    const RowList through = through_.rows(inputs + 1, weight.width);
    const float* gate = tile[step.gate].data;
    for (int64_t k = 0; k <= inputs; ++k) {
      const float* row = k < inputs ? step.first.row<float>(k) : tile[step.z_start].data;
      for_lanes(units, [&](int64_t j, auto lanes) GK_LAMBDA {
        store(kept[k] + j, load(signs_ + j) < 0.f ? load(row + j, lanes) * load(gate + j) : V{});
      });
    }
    multiply_non_zeros(kept, inputs + 1, units, weight, 0, kZeros, through);
    matrix_ = matrix_scratch_.take<float>(inputs * weight.width), bias_ = through[inputs];
    for (int64_t j = 0; j < weight.width; j += kPanel) {
      const int64_t width = weight.at(0, j).width;
      for (int64_t k = 0; k < inputs; ++k)
        std::copy_n(through[k] + j, width, matrix_ + j * inputs + k * width);
    }
    for (int64_t j = 0; j < weight.width; j += kLanes)
      add_to(bias_ + j, load(tile[step.start].data + j));
  }

  // Writes s, and compares the two ways' costs, counted in rows of the next layer's weight. A group
  // multiplies a unit that has the share p of non-zeros with probability 1 - (1 - p)^6.
  bool saves_work(RowList z, int64_t count, int64_t units, int64_t inputs, int64_t items) {
    static_assert(kGroup == 6);
    const auto multiplied = [](V p) {
      const V zero = (1.f - p) * (1.f - p);
      return 1.f - zero * zero * zero;
    };
    V saved{};
    for_lanes(units, [&](int64_t j, auto lanes) GK_LAMBDA {
      V p{};
      for (int64_t i = 0; i < count; ++i) p += load(z[i] + j, lanes) > 0.f ? splat(1.f) : V{};
      p /= float(count);
      store(signs_ + j, p > 0.5f ? splat(-1.f) : splat(1.f));
      const V gain = (multiplied(p) - multiplied(1.f - p)) * float(items) - float(inputs + 1);
      saved += p > 0.5f ? gain : V{};
    });
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += saved[lane];
    return total > 1.25f * float(items * inputs);  // with a margin for the passes over memory
  }

  Scratch signs_scratch_, matrix_scratch_, kept_, through_;
  float *signs_ = nullptr, *matrix_ = nullptr, *bias_ = nullptr;
  bool linear_ = false;
};

}  // namespace gatekern::GK_TARGET
