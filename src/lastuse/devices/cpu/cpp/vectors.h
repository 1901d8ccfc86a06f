// Vectors of floats, as wide as the compiler's target has them. Nothing else depends on the instruction set.
//
// They are the vector extension of GCC and Clang, so the operators work on any CPU; a few functions have a
// quicker form on x86. `LASTUSE_LANES` forces a width and `LASTUSE_PAIRS` products of pairs, so that any
// machine can test them.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__) && !defined(LASTUSE_LANES)
#define LASTUSE_LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && !defined(LASTUSE_LANES)
#define LASTUSE_LANES 8
#define X86(name) _mm256_##name
#elif !defined(LASTUSE_LANES)
#define LASTUSE_LANES 4
#endif

#ifdef X86
#include <immintrin.h>
#endif

#define INLINE [[gnu::always_inline]] inline
// A loop that is written out, so that the arrays which it indexes can live in registers.
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; ++index)

namespace lastuse {

constexpr int64_t kLanes = LASTUSE_LANES;
constexpr int64_t kLine = 64;  // bytes of a cache line
#ifdef __x86_64__
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#else
constexpr int kRegisters = 32;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

struct Span {
  int64_t first, count;

  // The part from `start` on, of at most `most`.
  Span part(int64_t start, int64_t most) const { return {first + start, std::min(most, count - start)}; }
};

inline int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }
inline int64_t rounded_up(int64_t whole, int64_t unit) { return parts(whole, unit) * unit; }

// The size of a part, a multiple of `unit`, when `whole` is cut into `count` that are nearly equal.
inline int64_t even_part(int64_t whole, int64_t count, int64_t unit) {
  return rounded_up(parts(whole, count), unit);
}

INLINE Vector splat(float number) { return number - Vector{}; }

INLINE Integers lane_numbers() {
  constexpr Integers kNumbers = []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Integers{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
  return kNumbers;
}

template <typename Whole>
INLINE Whole read_as(const void* from) {
  Whole whole;
  std::memcpy(&whole, from, sizeof whole);
  return whole;
}

// `greater` and `lesser` give `b` if either is NaN.
#ifdef X86
INLINE Vector fmadd(Vector a, Vector b, Vector c) { return X86(fmadd_ps)(a, b, c); }
INLINE Vector greater(Vector a, Vector b) { return X86(max_ps)(a, b); }
INLINE Vector lesser(Vector a, Vector b) { return X86(min_ps)(a, b); }
INLINE Vector square_root(Vector x) { return X86(sqrt_ps)(x); }
#else
INLINE Vector fmadd(Vector a, Vector b, Vector c) { return a * b + c; }
INLINE Vector greater(Vector a, Vector b) { return a > b ? a : b; }
INLINE Vector lesser(Vector a, Vector b) { return a < b ? a : b; }
INLINE Vector square_root(Vector x) {
  UNROLLED (lane, kLanes) x[lane] = std::sqrt(x[lane]);
  return x;
}
#endif

// What memory may hold besides floats. `load` widens each; a mask's flag becomes 0 or minus infinity.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Flag : uint8_t {};

INLINE Vector load(const float* from) { return read_as<Vector>(from); }

#ifdef X86
typedef long long Shorts __attribute__((vector_size(2 * kLanes)));
INLINE Bits load_bits(const void* from) { return Bits(X86(cvtepu16_epi32)(read_as<Shorts>(from))); }
INLINE Vector load(const Float16* from) { return X86(cvtph_ps)(read_as<Shorts>(from)); }
#else
INLINE Bits load_bits(const void* from) { return __builtin_convertvector(read_as<Halves>(from), Bits); }
INLINE Vector load(const Float16* from) {
  const Bits bits = load_bits(from), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  const Vector subnormal = __builtin_convertvector(Integers(size), Vector) * 0x1p-24f;
  return Vector((size < 0x400 ? Bits(subnormal) : normal) | (bits ^ size) << 16);
}
#endif

INLINE Vector load(const BFloat16* from) { return Vector(load_bits(from) << 16); }

INLINE Vector load(const Flag* from) {
  Integers flags;
  UNROLLED (lane, kLanes) flags[lane] = uint8_t(from[lane]);
  return flags != 0 ? Vector{} : splat(-INFINITY);
}

// Up to a vector of elements that lie `step` apart.
template <typename Element>
Vector load_spaced(const Element* from, int64_t step, int64_t count) {
  Element some[kLanes] = {};
  for (int64_t lane = 0; lane < std::min(count, kLanes); ++lane) some[lane] = from[lane * step];
  return load(some);
}

// The vector from `at` on, of a row of `length` such elements.
template <typename Element>
INLINE Vector load_along(const Element* row, int64_t step, int64_t at, int64_t length) {
  return step == 1 && at + kLanes <= length ? load(row + at)
                                            : load_spaced(row + at * step, step, length - at);
}

// Reads nothing past `count`, which is at most the lanes. The other lanes are zero.
INLINE Vector load_first(const float* from, int64_t count) {
#if defined(X86) && LASTUSE_LANES == 16
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(X86)
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < int32_t(count)));
#else
  return count == kLanes ? load(from) : load_spaced(from, 1, count);
#endif
}

// Likewise for any count, with `rest` in the other lanes.
INLINE Vector load(const float* from, int64_t count, float rest = 0) {
  if (count >= kLanes) return load(from);
  return lane_numbers() < int32_t(count) ? load_first(from, count) : splat(rest);
}

INLINE void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

#if defined(X86) && LASTUSE_LANES == 16
INLINE void store_part(float* to, Vector vector, int64_t count) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, vector);
}
#else
[[gnu::noinline]] inline void store_part(float* to, Vector vector, int64_t count) {
  UNROLLED (lane, kLanes)
    if (lane < count) to[lane] = vector[lane];
}
#endif

INLINE void store(float* to, Vector vector, int64_t count) {
  count >= kLanes ? store(to, vector) : store_part(to, vector, count);
}

// Each lane's nearest bfloat16.
INLINE Vector to_bfloat16(Vector x) {
  const Bits to_even = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) & 0xffff0000;
  return x == x ? Vector(to_even) : splat(NAN);
}

// A *pair* is two bfloat16 in the place of one float. Some CPUs multiply pairs as fast as floats, and add
// both products to a float. They take subnormal numbers for zero, as in torch's own products.
#if defined(X86) && defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
INLINE Vector add_pairs(Vector a, Vector b, Vector sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
INLINE Halves to_halves(Vector x) { return Halves(_mm512_cvtneps_pbh(x)); }
#else
#ifdef LASTUSE_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
INLINE Vector add_pairs(Vector a, Vector b, Vector sum) {
  sum = fmadd(Vector(Bits(a) & 0xffff0000), Vector(Bits(b) & 0xffff0000), sum);
  return fmadd(Vector(Bits(a) << 16), Vector(Bits(b) << 16), sum);
}
INLINE Halves to_halves(Vector x) { return __builtin_convertvector(Bits(to_bfloat16(x)) >> 16, Halves); }
#endif

template <bool kPaired>
INLINE Vector add_product(Vector a, Vector b, Vector sum) {
  return kPaired ? add_pairs(a, b, sum) : fmadd(a, b, sum);
}

// Neighbouring lanes as pairs, which fill half a vector.
INLINE void store_pairs(float* to, Vector x) {
  const Halves halves = to_halves(x);
  std::memcpy(to, &halves, sizeof halves);
}

// The same lanes of two vectors as pairs. Neither may have an infinity, and a tie is rounded up.
INLINE Vector paired(Vector low, Vector high) {
  return Vector((Bits(low) + 0x8000) >> 16 | ((Bits(high) + 0x8000) & 0xffff0000));
}

// Lane `n` of the result is lane `pick(n)` of `a` followed by `b`.
template <auto pick>
INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, pick(kLane)...);
#else
    return __builtin_shuffle(a, b, Integers{pick(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
}

// Lane `n` of the result is lane `lanes[n]` of the vector.
INLINE Vector picked(Vector vector, Integers lanes) {
#if defined(X86) && LASTUSE_LANES == 16
  return _mm512_permutexvar_ps(__m512i(lanes), vector);
#else
  Vector result;
  UNROLLED (lane, kLanes) result[lane] = vector[lanes[lane] % kLanes];
  return result;
#endif
}

template <int kBit>
constexpr int neighbour(int lane) {
  return lane ^ kBit;
}
template <int kBit>
constexpr int lower_blocks(int lane) {
  return lane & kBit ? kLanes + lane - kBit : lane;
}
template <int kBit>
constexpr int upper_blocks(int lane) {
  return lane & kBit ? kLanes + lane : lane + kBit;
}

template <int kBit = kLanes / 2>
INLINE float sum_lanes(Vector vector) {
  if constexpr (kBit) return sum_lanes<kBit / 2>(vector + shuffle<neighbour<kBit>>(vector, vector));
  return vector[0];
}

// The greatest lane, in all lanes.
template <int kBit = kLanes / 2>
INLINE Vector greatest_lane(Vector vector) {
  if constexpr (kBit)
    return greatest_lane<kBit / 2>(greater(vector, shuffle<neighbour<kBit>>(vector, vector)));
  return vector;
}

// Lane `n` of the result is the sum of the lanes of vector `n`. It overwrites the vectors.
template <int kCount, int kBit = kCount / 2>
INLINE Vector sum_each(Vector (&vectors)[kCount]) {
  UNROLLED (at, kBit) {
    const Vector a = vectors[at], b = vectors[at | kBit];
    vectors[at] = shuffle<lower_blocks<kBit>>(a, b) + shuffle<upper_blocks<kBit>>(a, b);
  }
  if constexpr (kBit > 1) return sum_each<kCount, kBit / 2>(vectors);
  Vector sums = vectors[0];
  if constexpr (kCount < kLanes) sums += shuffle<neighbour<kCount>>(sums, sums);
  if constexpr (2 * kCount < kLanes) sums += shuffle<neighbour<2 * kCount>>(sums, sums);
  static_assert(4 * kCount >= kLanes);
  return sums;
}

// Swaps the blocks beside the diagonal of a square, from the largest down to single elements.
template <int kBit = kLanes / 2>
INLINE void transpose(Vector (&square)[kLanes]) {
  UNROLLED (row, kLanes) {
    if (row & kBit) continue;
    const Vector a = square[row], b = square[row | kBit];
    square[row] = shuffle<lower_blocks<kBit>>(a, b), square[row | kBit] = shuffle<upper_blocks<kBit>>(a, b);
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(square);
}

}  // namespace lastuse
