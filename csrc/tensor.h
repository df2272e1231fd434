// What a kernel knows about a tensor. Python allocates it and has checked its shape.
#pragma once

#include <cstdint>

// Forced inlining would make a sanitized or unoptimised build take many times longer.
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define GK_LAMBDA __attribute__((always_inline))  // marks the bodies of vector loops
#else
#define GK_LAMBDA
#endif

#ifdef __CUDACC__
#define GK_INLINE __host__ __device__ __forceinline__
#else
#define GK_INLINE inline GK_LAMBDA
#endif

namespace gatekern {

enum class DType { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

GK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GK_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A [rows, middle, inner] array whose rows are contiguous and `stride` elements apart. Missing
// dimensions are 1, and those past the third are folded into `inner`. Python's None has no data.
struct Tensor {
  void* data;
  DType dtype;
  int64_t rows, middle, inner, stride;

  GK_INLINE bool present() const { return data != nullptr; }
  GK_INLINE int64_t width() const { return middle * inner; }
  GK_INLINE int64_t numel() const { return rows * width(); }
  GK_INLINE bool contiguous() const { return rows <= 1 || stride == width(); }
  GK_INLINE int item_size() const {
    return dtype == DType::kInt64 ? 8 : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 2;
  }

  template <class T>
  GK_INLINE T* row(int64_t i) const {
    return static_cast<T*>(data) + i * stride;
  }

  // An element of an int32 or int64 tensor.
  GK_INLINE int64_t index(int64_t i, int64_t column = 0) const {
    return dtype == DType::kInt64 ? row<int64_t>(i)[column] : row<int32_t>(i)[column];
  }
};

// Calls f with a value of the element type of a floating tensor.
template <class F>
void with_element_type(const Tensor& tensor, F&& f) {
  switch (tensor.dtype) {
    case DType::kFloat16:
      return f(Half{});
    case DType::kBFloat16:
      return f(BFloat16{});
    default:
      return f(float{});
  }
}

}  // namespace gatekern
