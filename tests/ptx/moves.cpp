// Moves, selections and conversions between registers.
#include <cfloat>
#include <cmath>

#include "statement.h"

namespace ptx {
namespace {

// mov d, {a, b}
Action pack(const Statement& s, Type type) {
  const Type part{Type::kUnsigned, int(type.bits / s.list(1).size())};
  return [part, to = s.scalar(0), from = s.list(1)](Warp& warp, Mask mask) {
    Lanes<uint64_t> whole{};
    for (size_t i = 0; i < from.size(); ++i) {
      for (int lane = 0; lane < kLanes; ++lane)
        whole[lane] |= part.extend(warp[from[i]].low[lane]) << part.bits * i;
    }
    warp[to].set(whole, mask);
  };
}

// mov {a, b}, d
Action unpack(const Statement& s, Type type) {
  return [bits = type.bits / s.list(0).size(), to = s.list(0), from = s.scalar(1)](Warp& warp,
                                                                                   Mask mask) {
    for (size_t i = 0; i < to.size(); ++i) {
      Lanes<uint32_t> part;
      for (int lane = 0; lane < kLanes; ++lane)
        part[lane] = warp[from].get<uint64_t>(lane) >> bits * i;
      warp[to[i]].set(part, mask);
    }
  };
}

Action move(Statement& s) {
  const Type type = s.take_type();
  if (s.list(0).size() > 1) return unpack(s, type);
  if (s.list(1).size() > 1) return pack(s, type);
  if (type.bits == 64) return lanewise<uint64_t, uint64_t>(s, std::identity());
  return lanewise<uint32_t, uint32_t>(s, std::identity());
}

template <class T>
Action select(const Statement& s) {
  return lanewise<T, T, T, uint32_t>(s, [](T a, T b, uint32_t first) { return first & 1 ? a : b; });
}

using Rounding = double (*)(double);

Rounding take_integer_rounding(Statement& s) {
  static const Rounding ways[] = {nullptr, std::nearbyint, std::trunc, std::floor, std::ceil};
  return ways[1 + s.take_any({"rni", "rzi", "rmi", "rpi"})];
}

// Out of range gives the nearest end, and NaN gives zero.
uint64_t saturate(double whole, Type type) {
  if (whole != whole) return 0;
  const bool is_signed = type.kind == Type::kSigned;
  const long double limit = std::ldexp(1.0L, type.bits - is_signed);
  return __int128(std::clamp<long double>(whole, is_signed ? -limit : 0, limit - 1));
}

Action convert(Statement& s) {
  const Type to = s.take_type(), from = s.take_type();
  const auto each = [&](auto f) { return lanewise<uint64_t, uint64_t>(s, f); };
  if (from.is_integer() && to.is_integer())
    return each([=](uint64_t a) { return to.extend(from.extend(a)); });
  s.take(to.kind == Type::kTensorFloat ? "rna" : "rn");
  if (from.is_integer()) {
    return each([=](uint64_t a) {
      a = from.extend(a);
      return to.encode(from.kind == Type::kSigned ? double(int64_t(a)) : double(a));
    });
  }
  if (to.count == 2) {
    return lanewise<uint32_t, float, float>(
        s, [=](float high, float low) { return to.encode(high) << 16 | to.encode(low); });
  }
  const Rounding round = take_integer_rounding(s);
  const double tiny = from == kF32 && s.take("ftz") ? FLT_MIN : 0;
  return each([=](uint64_t a) {
    double value = from.decode(a);
    if (std::abs(value) < tiny) value *= 0;
    if (round) value = round(value);
    return to.is_integer() ? saturate(value, to) : to.encode(value);
  });
}

}  // namespace

Action decode_move(Statement& s) {
  if (s.name == "mov") return move(s);
  if (s.name == "cvta") return s.take("to"), s.require("global"), move(s);
  if (s.name == "st" && s.take("param")) return move(s);
  if (s.name == "selp") return s.take_type().bits == 64 ? select<uint64_t>(s) : select<uint32_t>(s);
  if (s.name == "cvt") return convert(s);
  return {};
}

}  // namespace ptx
