#pragma once

#include "record.h"

namespace gatekern {

struct AddUp {
  Tensor partials, first, second, third, fourth;
  GK_RECORD(AddUp, partials, first, second, third, fourth)
};

struct SortedRuns {
  Tensor values, keys, order;
  int64_t chunk;
  Tensor carries;
  GK_RECORD(SortedRuns, values, keys, order, chunk, carries)
};

struct SumRows {
  SortedRuns runs;
  Tensor first, second;
  GK_RECORD(SumRows, runs, first, second)
};

}  // namespace gatekern
