// The element-wise formulas, written once for any value type V: a SIMD vector or a float.
// Include it after declaring, in namespace gatekern::GK_TARGET: V; fused(a, b, c), which is
// a * b + c; minus_magnitude(x); at_least(x, limit), which keeps NaN; and as_exponent(x), which
// moves x's lowest bits to the exponent.
#pragma once

#include <type_traits>

#include "record.h"

namespace gatekern::GK_TARGET {

GK_INLINE V splat(float x) { return x - V{}; }
GK_INLINE V relu(V x) { return x <= 0.f ? V{} : x; }  // keeps NaN

// exp(x) = power * (1 + rest) for x <= 0, in two parts so that expm1 keeps its digits too.
struct Exponential {
  V power, rest;
  GK_INLINE V value() const { return fused(power, rest, power); }
  GK_INLINE V minus_one() const { return fused(power, rest, power - 1.f); }
};

GK_INLINE Exponential exponential(V x) {
  // Adding 1.5 * 2^23 rounds to a whole number, held in the lowest bits. 127 is the exponent's
  // bias.
  constexpr float kRounder = 12582912.f + 127.f;
  x = at_least(x, -88.f);  // where the power is 0
  const V biased = fused(x, splat(1.44269504f), splat(kRounder)), n = biased - kRounder;
  const V r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
  // A minimax fit of (expm1(r) - r) / r^2 on |r| <= ln(2) / 2. expm1 is off by 2e-8, relative.
  V p = fused(r, splat(0.0013882519f), splat(0.00836654194f));
  p = fused(p, r, splat(0.0416672006f));
  p = fused(p, r, splat(0.166665435f));
  p = fused(p, r, splat(0.49999997f));
  return {as_exponent(biased), fused(p, r * r, r)};
}

// A function's value and derivative. The compiler drops whichever is not used.
struct Sloped {
  V value, slope;
};

// The slope is sigmoid(u) * sigmoid(-u), which keeps its digits where s * (1 - s) has none.
GK_INLINE Sloped sigmoid(V u) {
  const V e = exponential(minus_magnitude(u)).value();
  const V high = 1.f / (1.f + e), low = e * high;
  return {u < 0.f ? low : high, low * high};
}

GK_INLINE Sloped hyperbolic_tangent(V x) {
  const Exponential e = exponential(2.f * minus_magnitude(x));
  const V r = 1.f / (1.f + e.value()), negative = e.minus_one() * r;
  return {x < 0.f ? negative : -negative, 4.f * e.value() * r * r};
}

GK_INLINE Sloped gelu(V x) {
  // The normal tail is exp(-x^2 / 2) * t * p(t). p is a minimax fit on |x| <= 14, off by 2e-7.
  const V t = 1.f / fused(minus_magnitude(x), splat(-0.3f), splat(1.f));
  V p = fused(t, splat(0.0356752351f), splat(-0.157204971f));
  p = fused(p, t, splat(0.206356689f));
  p = fused(p, t, splat(-0.0536865331f));
  p = fused(p, t, splat(0.128563136f));
  p = fused(p, t, splat(0.0999130383f));
  p = fused(p, t, splat(0.120754026f));
  p = fused(p, t, splat(0.119629294f));
  const V bell = exponential(-0.5f * x * x).value(), tail = bell * t * p;
  const V cdf = x < 0.f ? tail : 1.f - tail;
  return {x * cdf, fused(x * 0.398942280f, bell, cdf)};
}

// An activation's value, and `grad` taken back through it.
struct Activated {
  V value, grad;
};

GK_INLINE Activated activate(Activation kind, V x, V grad = V{}) {
  Sloped f;
  switch (kind) {
    case Activation::kIdentity:
      return {x, grad};
    case Activation::kRelu:
      return {relu(x), x <= 0.f ? V{} : grad};
    case Activation::kSigmoid:
      f = sigmoid(x);
      break;
    case Activation::kTanh:
      f = hyperbolic_tangent(x);
      break;
    case Activation::kGelu:
      f = gelu(x);
      break;
    default: {
      const Sloped s = sigmoid(x);
      f = {x * s.value, fused(x, s.slope, s.value)};
    }
  }
  return {f.value, grad * f.slope};
}

// MultiFS's mask, from the logits of an id's shared gate and of its scenario's own gate.
struct MaskRule {
  float temperature, scale, threshold;
  bool hard;

  struct Mask {
    V mask, shared;
  };
  struct Gradients {
    V shared_logit, own_logit, threshold;
  };

  // 1 above the threshold, 0 at or below it, NaN for NaN.
  GK_INLINE V step(V s) const {
    return s > threshold ? splat(1.f) : s <= threshold ? V{} : s + threshold;
  }

  GK_INLINE Mask forward(V shared_logit, V own_logit) const {
    if (hard) {
      const V s = shared_logit > 0.f ? splat(scale) : V{}, o = own_logit > 0.f ? splat(scale) : V{};
      return {s > o ? s : o, s};
    }
    const V s = scale * sigmoid(temperature * shared_logit).value;
    const V o = scale * sigmoid(temperature * own_logit).value;
    const V q = step(s);
    return {q * s + (1.f - q) * o, s};
  }

  // dm and ds are the gradients of the two results of a soft forward().
  GK_INLINE Gradients backward(V shared_logit, V own_logit, V dm, V ds) const {
    const Sloped shared = sigmoid(temperature * shared_logit),
                 own = sigmoid(temperature * own_logit);
    const V s = scale * shared.value, o = scale * own.value, q = step(s);
    const V through_step = s <= threshold ? V{} : dm * (s - o);
    const float chain = scale * temperature;
    return {(dm * q + through_step + ds) * (chain * shared.slope),
            dm * (1.f - q) * (chain * own.slope), -through_step};
  }
};

}  // namespace gatekern::GK_TARGET
