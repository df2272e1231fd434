// Floating-point arithmetic. The approximate functions are as accurate as the host's.
#include <cfloat>
#include <cmath>

#include "statement.h"

namespace ptx {
namespace {

template <class T, size_t>
using Each = T;

float flush(float x, float below) { return std::abs(x) < below ? std::copysign(0.f, x) : x; }

// Applies f, which takes floats or doubles, to the operands of any floating type.
template <size_t kOperands, class F>
Action apply(Statement& s, Type type, F f) {
  const float tiny = type == kF32 && s.take("ftz") ? FLT_MIN : 0;
  return [&]<size_t... I>(std::index_sequence<I...>) {
    if (type == kF64) return lanewise<double, Each<double, I>...>(s, f);
    if (type == kF32) {
      return lanewise<float, Each<float, I>...>(
          s, [=](auto... x) { return flush(f(flush(x, tiny)...), tiny); });
    }
    return lanewise<uint32_t, Each<uint32_t, I>...>(s, [=](auto... halves) {
      uint32_t result = 0;
      for (int i = 0; i < type.count; ++i)
        result |= type.encode(f(type.decode(halves, i)...)) << 16 * i;
      return result;
    });
  }(std::make_index_sequence<kOperands>{});
}

Action compare(Statement& s, Type type) {
  const uint32_t comparison = take_comparison(s);
  if (type == kF32) {
    return lanewise<uint32_t, float, float>(
        s, [=, tiny = s.take("ftz") ? FLT_MIN : 0](float a, float b) {
          return holds(comparison, flush(a, tiny), flush(b, tiny));
        });
  }
  s.expect_operands(3);
  if (std::ssize(s.list(0)) != type.count) throw Fault("unexpected number of predicates");
  return [=, to = s.list(0), a = s.scalar(1), b = s.scalar(2)](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      for (int i = 0; i < type.count; ++i) {
        const auto value = [&](int r) { return type.decode(warp[r].get<uint64_t>(lane), i); };
        warp[to[i]].put(lane, holds(comparison, value(a), value(b)));
      }
    });
  };
}

Action extreme(Statement& s, Type type) {
  return apply<2>(s, type, [greatest = s.name == "max", keeps_nan = s.take("NaN")](auto a, auto b) {
    if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
    const bool less = a < b || (a == b && std::signbit(a));
    return less == greatest ? b : a;
  });
}

Action divide(Statement& s, Type type) {
  if (s.take("rn")) return apply<2>(s, type, std::divides());
  // These two multiply by a rounded reciprocal. The full one first scales an extreme divisor.
  return apply<2>(s, type, [full = s.require_any({"approx", "full"})](auto a, auto b) {
    return full && !std::isnormal(1 / b) ? a / b : a * (1 / b);
  });
}

}  // namespace

Action decode_floating(Statement& s, Type type) {
  const auto name = s.name;
  if (name == "setp") return compare(s, type);
  if (name == "min" || name == "max") return extreme(s, type);
  if (name == "div") return divide(s, type);
  if (name == "neg") return apply<1>(s, type, std::negate());
  if (name == "abs") return apply<1>(s, type, [](auto a) { return std::abs(a); });
  if (name == "copysign")
    return apply<2>(s, type, [](auto a, auto b) { return std::copysign(b, a); });
  s.take("rn");
  if (name == "add") return apply<2>(s, type, std::plus());
  if (name == "sub") return apply<2>(s, type, std::minus());
  if (name == "mul") return apply<2>(s, type, std::multiplies());
  if (name == "fma") return apply<3>(s, type, [](auto... x) { return std::fma(x...); });
  s.take("approx");
  if (name == "rcp") return apply<1>(s, type, [](auto a) { return 1 / a; });
  if (name == "sqrt") return apply<1>(s, type, [](auto a) { return std::sqrt(a); });
  if (name == "rsqrt") return apply<1>(s, type, [](auto a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return apply<1>(s, type, [](auto a) { return std::exp2(a); });
  if (name == "lg2") return apply<1>(s, type, [](auto a) { return std::log2(a); });
  return {};
}

}  // namespace ptx
