// A ranker's program: a list of steps that gatekern/serving/program.py writes once, and that
// RankRequest runs for each request.
//
// The steps read and write two kinds of scratch row: one for the request, and one for each item.
// A step whose result lies in the request's row runs once, before any of the others.
#pragma once

#include <variant>

#include "record.h"

namespace gatekern {

// `width` floats from `offset` on, in each item's row or in the request's. Width 0 means absent.
// A step may read up to the next multiple of 16 floats, and unless it says otherwise write them.
struct Slot {
  int64_t offset, width;
  bool per_item;
  GK_RECORD(Slot, offset, width, per_item)
};

// out = a column of the call's numbers. It writes no padding.
struct ReadNumbers {
  int64_t column;
  Slot out;
  GK_RECORD(ReadNumbers, column, out)
};

enum class UnknownId { kRaise, kRow, kFirstHash, kSecondHash };
inline auto choices(UnknownId) { return std::array{"raise", "row", "hash 1", "hash 2"}; }

// out = the sum or the mean of the vectors of a column of the call's ids. It writes no padding.
// An id's row is table[r] * scale[r], where r = row_of[id]. Its vector is that row, plus the row of
// second[id]. `row_of`, `scale` and `second` may be absent. An int32 table holds four int8 values
// in each element. `id`, if present, gets the last id. In a list, the id `padding` is left out, and
// so is `negative`, but `alias` stands for the id `padding` and counts. A negative `padding`, or 0
// for either of the others, means none.
struct ReadRows {
  int64_t column, values;
  UnknownId unknown;
  int64_t padding, negative, alias;
  bool mean;
  Tensor table, row_of, scale, second;
  Slot id, out;
  GK_RECORD(ReadRows, column, values, unknown, padding, negative, alias, mean, table, row_of, scale,
            second, id, out)
};

// out = start + the sum over f of table[first_f + id_f]. Row f of `ids` holds the offset of
// id_f, which is in the same kind of row as `out`, and first_f.
struct AddRows {
  Tensor table, ids;
  Slot start, out;
  GK_RECORD(AddRows, table, ids, start, out)
};

// out = start + x @ weight, over the columns of x that are not zero. The weight is in panels: see
// cpu/panels.h. With `rectify`, x first becomes relu(x), in place.
struct Multiply {
  Slot x;
  bool rectify;
  Tensor weight;
  Slot start, out;
  GK_RECORD(Multiply, x, rectify, weight, start, out)
};

// out = start + (relu(z) * gate) @ weight, which may be found faster from the knowledge that
// z = z_start + x @ first. `first` is a plain matrix. `gate`, `z_start` and `start` are the
// request's. It overwrites z. `index` counts the program's earlier such steps.
struct MultiplyRectified {
  int64_t index;
  Slot z, gate;
  Tensor weight;
  Slot start, x;
  Tensor first;
  Slot z_start, out;
  GK_RECORD(MultiplyRectified, index, z, gate, weight, start, x, first, z_start, out)
};

// out = activation(x) * times + plus. With `slopes`, the activation is followed by a PReLU.
// `times` and `plus` may be absent too. It writes no padding.
struct Pointwise {
  Slot x;
  Activation activation;
  Slot slopes, times, plus, out;
  GK_RECORD(Pointwise, x, activation, slopes, times, plus, out)
};

enum class GroupRule { kMax, kSoftmax, kNormalise, kSize };
inline auto choices(GroupRule) { return std::array{"max", "softmax", "normalise", "size"}; }

// Each run of `size` values of x gives its maximum, its softmax, its LayerNorm with no weights,
// or its size, which is (its mean square + eps) ^ (1/4).
struct ByGroup {
  Slot x;
  int64_t size;
  GroupRule rule;
  float eps;
  Slot out;
  GK_RECORD(ByGroup, x, size, rule, eps, out)
};

// out[p] = the dot product of two vectors of `size` values, whose places are row p of `pairs`.
// A place is 2 * offset + per_item.
struct DotPairs {
  Tensor pairs;
  int64_t size;
  Slot out;
  GK_RECORD(DotPairs, pairs, size, out)
};

// Numbers the distinct vectors x among the items from 0. `out` gets each item's, as an int32.
struct NumberVectors {
  Slot x, out;
  GK_RECORD(NumberVectors, x, out)
};

// Adds M of FiBiNET's pairs to its first layer:
//   out += sum over p of ((a_p @ U_p) * b_p) @ A_p + g_p * h_p * ((a_p @ V_p) * b_p) @ B_p
// Row p of `pairs` holds the places of the fields a_p and b_p, of `size` values each, and the
// indices of their gates g_p and h_p. `matrices` has a row for each U_p and then each V_p, and
// `weight` stacks each A_p and then each B_p; all are in panels.
// The pairs involve no more than two item fields, whose NumberVectors are `first` and `second`.
struct AddPairs {
  Tensor pairs, matrices, weight;
  int64_t size;
  Slot gates, first, second, out;
  GK_RECORD(AddPairs, pairs, matrices, weight, size, gates, first, second, out)
};

// Adds M pairs of request fields as AddPairs would, from their precomputed rows. Row p of `pairs`
// holds the offsets of the fields' ids a and b, the indices of their gates, `first` and `count`.
// Row first + a * count + b of `table` is the raw pair's share of the layer and then the reweighted
// one's, each padded.
struct AddTabledPairs {
  Tensor pairs, table;
  Slot gates, out;
  GK_RECORD(AddTabledPairs, pairs, table, gates, out)
};

using Step = std::variant<ReadNumbers, ReadRows, AddRows, Multiply, Pointwise, ByGroup, DotPairs,
                          NumberVectors, AddPairs, AddTabledPairs, MultiplyRectified>;

// `steps` holds the bytes of a Step in each row, and `constants` what the request's row starts
// with. Each item's row has `item_width` floats, and up to `tile` items go through the steps
// together.
struct Program {
  Tensor steps, constants;
  int64_t item_width, tile;
  Slot result;
  GK_RECORD(Program, steps, constants, item_width, tile, result)
};

// Fills out [N, result.width]. The call's columns lie end to end in `ids` (int64) and `numbers`
// (float32). Row c of `columns` has column c's start there, its number of values per sample, and
// the distance between its samples, which is 0 if it has one row.
// An id that must raise an error makes the kernel throw std::out_of_range.
struct RankRequest {
  Program program;
  Tensor ids, numbers, columns, out;
  GK_RECORD(RankRequest, program, ids, numbers, columns, out)
};

}  // namespace gatekern
