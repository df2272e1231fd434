#pragma once

#include "record.h"

namespace gatekern {

struct AddUp {
  Tensor partials, first, second, third, fourth;
  GK_RECORD(AddUp, partials, first, second, third, fourth)
};

struct SumRows {
  Tensor values, keys, order;
  int64_t chunk;
  Tensor carries, first, second;
  GK_RECORD(SumRows, values, keys, order, chunk, carries, first, second)
};

}  // namespace gatekern
