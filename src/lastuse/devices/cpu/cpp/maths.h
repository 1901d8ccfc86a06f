// Elementary functions on vectors. Each is good to a few units in the last place unless it says otherwise,
// and treats NaN and infinity as the C library does. The polynomials are minimax fits of the relative error.

#pragma once

#include "vectors.h"

namespace lastuse {

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // multiples of the first are exact
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
constexpr uint32_t kSign = 1u << 31;

template <typename... Rest>
INLINE Vector polynomial(Vector x, float highest, Rest... rest) {
  Vector sum = splat(highest);
  ((sum = fmadd(sum, x, splat(rest))), ...);
  return sum;
}

INLINE Vector magnitude(Vector x) { return Vector(Bits(x) & ~kSign); }
INLINE Vector maximum(Vector a, Vector b) { return a != a ? a : greater(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return a != a ? a : lesser(a, b); }
INLINE Vector within_six(Vector x) { return lesser(splat(6), greater(Vector{}, x)); }
INLINE Vector power_of_two(Integers exponent) { return Vector((Bits(exponent) + 127) << 23); }

// `exp(x)` as `2^exponent * (1 + fraction)`.
struct Exponential {
  Integers exponent;
  Vector fraction;
};

INLINE Exponential split_exponential(Vector x) {
  const Vector rounded = fmadd(x, splat(kLog2E), splat(kRounder)), whole = rounded - kRounder;
  const Vector rest = fmadd(whole, splat(-kLn2Low), fmadd(whole, splat(-kLn2High), x));
  const Vector series = polynomial(rest, 0.00138825226f, 0.00836651395f, 0.0416671996f, 0.166665437f, 0.5f);
  return {Integers(Bits(rounded) - Bits(splat(kRounder))), fmadd(rest * rest, series, rest)};
}

// Scaling in two steps reaches both the subnormal numbers and infinity.
INLINE Vector exponential(Vector x) {
  const auto [exponent, fraction] = split_exponential(lesser(splat(89), greater(splat(-104), x)));
  const Integers half = exponent >> 1;
  return (fraction + 1) * power_of_two(half) * power_of_two(exponent - half);
}

// `exp(x)` for `x <= 0`, within 2e-7 of the largest result. It is zero below -88.
INLINE Vector decay(Vector x) {
  x = greater(splat(-88), x);
  const Vector rounded = fmadd(x, splat(kLog2E), splat(kRounder + 127));
  const Vector rest = fmadd(x, splat(kLog2E), (kRounder + 127) - rounded);
  return polynomial(rest, 0.00132647269f, 0.00967151266f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f) *
         Vector(Bits(rounded) << 23);
}

// `x` is `2^exponent * m` with `m` within a factor of √2 of one, and `log(m) = 2 atanh((m - 1) / (m + 1))`.
INLINE Vector logarithm(Vector x) {
  const Integers is_subnormal = x < 0x1p-126f;
  const Bits bits = Bits(is_subnormal ? x * 0x1p24f : x);
  const Integers exponent = Integers(bits - Bits(splat(M_SQRT1_2))) >> 23;
  const Vector m = Vector(bits - (Bits(exponent) << 23)), ratio = (m - 1) / (m + 1), square = ratio * ratio;
  const Vector series =
      fmadd(ratio * square, polynomial(square, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3), 2 * ratio);
  const Vector whole = __builtin_convertvector(exponent - (is_subnormal & 24), Vector);
  const Vector usual = fmadd(whole, splat(kLn2High), fmadd(whole, splat(kLn2Low), series));
  return x > 0 ? (x < INFINITY ? usual : x) : (x == 0 ? splat(-INFINITY) : splat(NAN));
}

// From `exp(2x) - 1`, which loses nothing near zero.
INLINE Vector hyperbolic_tangent(Vector x) {
  const auto [exponent, fraction] = split_exponential(lesser(splat(20), 2 * magnitude(x)));
  const Vector scale = power_of_two(exponent), grown = fmadd(scale, fraction, scale - 1);
  return Vector(Bits(grown / (grown + 2)) | (Bits(x) & kSign));
}

// With the approximation of erf that ATen's vectors use (Abramowitz and Stegun 7.1.26), good to 2e-7.
INLINE Vector gelu(Vector x) {
  const Vector t = 1 / fmadd(magnitude(x), splat(0.3275911 * M_SQRT1_2), splat(1));
  const Vector series = polynomial(t, 1.061405429f / 2, -1.453152027f / 2, 1.421413741f / 2,
                                   -0.284496736f / 2, 0.254829592f / 2);
  const Vector tail = series * t * decay(x * x * -0.5f);
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE Vector gelu_tanh(Vector x) {
  constexpr float kFactor = -M_SQRT2 * M_2_SQRTPI;
  return x / (1 + exponential(x * polynomial(x * x, 0.044715f * kFactor, kFactor)));
}

}  // namespace lastuse
