// PTX's types, and the conversions that C++ lacks.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

namespace ptx {

// What the executor refuses, or what a kernel did wrong.
using Fault = std::runtime_error;

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kBrainFloat, kTensorFloat } kind;
  int bits;       // of one element
  int count = 1;  // of elements in a register: 2 for f16x2

  bool operator==(const Type&) const = default;
  bool is_integer() const { return kind <= kSigned; }

  // An integer's low bits, extended to 64.
  uint64_t extend(uint64_t value) const {
    const int spare = 64 - bits;
    return kind == kSigned ? int64_t(value << spare) >> spare : value << spare >> spare;
  }

  // Element `index` of a floating register. A tensor core ignores a TF32 value's last 13 bits.
  double decode(uint64_t value, int index = 0) const {
    value >>= bits * index;
    if (kind == kBrainFloat) return std::bit_cast<float>(uint32_t(value << 16));
    if (kind == kTensorFloat) return std::bit_cast<float>(uint32_t(value & 0xffffe000));
    if (bits == 16) return float(std::bit_cast<_Float16>(uint16_t(value)));
    return bits == 32 ? std::bit_cast<float>(uint32_t(value)) : std::bit_cast<double>(value);
  }

  // Rounds to nearest. Ties go to even, except that TF32's go away from zero.
  uint64_t encode(double value) const {
    if (bits == 64) return std::bit_cast<uint64_t>(value);
    if (value != value) return (1u << (bits - 1)) - 1;
    const uint32_t single = std::bit_cast<uint32_t>(float(value));
    if (kind == kBrainFloat) return (single + 0x7fff + (single >> 16 & 1)) >> 16;
    if (kind == kTensorFloat) return (single + 0x1000) & 0xffffe000;
    return bits == 16 ? std::bit_cast<uint16_t>(_Float16(float(value))) : single;
  }
};

constexpr Type kF32{Type::kFloat, 32}, kF64{Type::kFloat, 64};

}  // namespace ptx
