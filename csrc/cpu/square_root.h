// The vector extension has no square root.
#pragma once

#include <cmath>

#include "cpu/vec.h"

namespace gatekern::GK_TARGET {

GK_INLINE V square_root(V x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

}  // namespace gatekern::GK_TARGET
