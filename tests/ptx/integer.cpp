// Integer and predicate arithmetic. It wraps round: the build passes -fwrapv.
#include "statement.h"

namespace ptx {
namespace {

using Word = uint32_t;

template <class T>
constexpr Word kBits = 8 * sizeof(T);

// Twice as many bits, with the same sign.
template <class T>
using Wide =
    std::conditional_t<sizeof(T) == 8,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;

uint64_t ones(Word count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; }

template <class T>
T shift_right(T a, Word n) {
  return n < kBits<T> ? a >> n : a < 0 ? T(-1) : 0;
}

template <class T>
T extract_field(T a, Word position, Word length) {
  position &= 255, length &= 255;
  const uint64_t field = shift_right(a, position) & ones(length);
  const bool negative = std::is_signed_v<T> && length && shift_right(a, position + length - 1) & 1;
  return negative ? field | ~ones(length) : field;
}

template <class T>
T insert_field(T field, T into, Word position, Word length) {
  if ((position &= 255) >= kBits<T>) return into;
  const uint64_t place = ones(length & 255) << position;
  return (into & ~place) | (uint64_t(field) << position & place);
}

Word permute_bytes(Word a, Word b, Word selectors) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  Word result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= Word{uint8_t(selectors & 8 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

Word look_up_bits(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

Action funnel_shift(Statement& s) {
  const bool left = s.require_any({"r", "l"}), clamp = s.require_any({"wrap", "clamp"});
  return lanewise<Word, Word, Word, Word>(s, [=](Word low, Word high, Word n) {
    const uint64_t both = uint64_t{high} << 32 | low;
    n = clamp ? std::min(n, 32u) : n & 31;
    return left ? both << n >> 32 : both >> n;
  });
}

template <class T>
Action multiply(Statement& s) {
  using W = Wide<T>;
  const bool adds = s.name == "mad";
  if (s.take("lo")) {
    if (adds) return lanewise<T, T, T, T>(s, [](T a, T b, T c) { return a * b + c; });
    return lanewise<T, T, T>(s, std::multiplies<T>());
  }
  if constexpr (sizeof(T) < 8) {
    if (s.take("wide")) {
      if (adds) return lanewise<W, T, T, W>(s, [](W a, W b, W c) { return a * b + c; });
      return lanewise<W, T, T>(s, std::multiplies<W>());
    }
  }
  s.require("hi");
  return lanewise<T, T, T>(s, [](W a, W b) { return a * b >> kBits<T>; });
}

template <class T>
Action arithmetic(Statement& s) {
  const auto unary = [&](auto f) { return lanewise<T, T>(s, f); };
  const auto binary = [&](auto f) { return lanewise<T, T, T>(s, f); };
  const auto name = s.name;
  if (name == "add") return binary(std::plus<T>());
  if (name == "sub") return binary(std::minus<T>());
  if (name == "mul" || name == "mad") return multiply<T>(s);
  if (name == "min") return binary([](T a, T b) { return std::min(a, b); });
  if (name == "max") return binary([](T a, T b) { return std::max(a, b); });
  if (name == "shr") return lanewise<T, T, Word>(s, [](T a, Word n) { return shift_right(a, n); });
  if (name == "bfe") return lanewise<T, T, Word, Word>(s, extract_field<T>);
  // A GPU does not trap on these. Its result for a zero divisor is unspecified.
  if (name == "div") return binary([](T a, T b) { return b ? T(Wide<T>(a) / b) : T(-1); });
  if (name == "rem") return binary([](T a, T b) { return b ? T(Wide<T>(a) % b) : T(-1); });
  if (name == "setp") {
    return lanewise<Word, T, T>(s, [c = take_comparison(s)](T a, T b) { return holds(c, a, b); });
  }
  if constexpr (std::is_signed_v<T>) {
    if (name == "neg") return unary(std::negate<T>());
    if (name == "abs") return unary([](T a) { return a < 0 ? -a : a; });
  } else {
    if (name == "and") return binary(std::bit_and<T>());
    if (name == "or") return binary(std::bit_or<T>());
    if (name == "xor") return binary(std::bit_xor<T>());
    if (name == "not") return unary(std::bit_not<T>());
    if (name == "popc") return lanewise<Word, T>(s, [](T a) { return std::popcount(a); });
    if (name == "clz") return lanewise<Word, T>(s, [](T a) { return std::countl_zero(a); });
    if (name == "bfi") return lanewise<T, T, T, Word, Word>(s, insert_field<T>);
    if (name == "shl") {
      return lanewise<T, T, Word>(s, [](T a, Word n) { return n < kBits<T> ? a << n : 0; });
    }
  }
  return {};
}

}  // namespace

Action decode_integer(Statement& s, Type type) {
  if (s.name == "prmt") return lanewise<Word, Word, Word, Word>(s, permute_bytes);
  if (s.name == "lop3") return lanewise<Word, Word, Word, Word, Word>(s, look_up_bits);
  if (s.name == "shf") return funnel_shift(s);
  const bool is_signed = type.kind == Type::kSigned;
  if (type.bits == 16) return is_signed ? arithmetic<int16_t>(s) : arithmetic<uint16_t>(s);
  if (type.bits == 32) return is_signed ? arithmetic<int32_t>(s) : arithmetic<uint32_t>(s);
  if (type.bits == 64) return is_signed ? arithmetic<int64_t>(s) : arithmetic<uint64_t>(s);
  return {};
}

}  // namespace ptx
