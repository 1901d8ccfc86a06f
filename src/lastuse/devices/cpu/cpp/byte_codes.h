// A quicker dot product of one row of bfloat16 with blocks of 256 elements, on CPUs that multiply pairs.
//
// Decoding an element takes more instructions than reading it, so here none is decoded. A code below 128 in
// the mantissa of 128 is the bfloat16 `128 + code`. Those are multiplied by the input, and each lane's sum is
// then scaled. What the 128 and a block's minima have added is a multiple of the sums of the input's groups.

#pragma once

#include "encodings.h"

namespace lastuse {

// How an encoding's block is four vectors of codes, a byte each, and one of `numbers`: a scale for each group
// of elements, perhaps followed by a minimum for each.
template <typename Encoding>
struct ByteCodes;

#if LASTUSE_LANES == 16

INLINE Bits in_both_halves(const uint8_t* from) {
#ifdef X86
  return Bits(_mm512_broadcast_i64x4(read_as<__m256i>(from)));
#else
  Bits both;
  UNROLLED (lane, kLanes) both[lane] = read_as<uint32_t>(from + lane % 8 * 4);
  return both;
#endif
}

template <>
struct ByteCodes<Q4_K> {
  static constexpr int kGroup = 32, kZero = 0;  // the code that stands for 0
  static constexpr uint32_t kMask = 15;         // of the bits in a byte that are its code

  // The first of the four elements in each lane.
  INLINE static Integers elements(int part) {
    return part / 2 * 128 + part % 2 * 32 + lane_numbers() / 8 * 64 + lane_numbers() % 8 * 4;
  }
  INLINE static Vector numbers(const uint8_t* block) { return load(GroupScales(block).numbers); }
  INLINE static Bits codes(const uint8_t* block, int part) {
    return read_as<Bits>(block + 16 + part / 2 * 64) >> part % 2 * 4;
  }
};

template <>
struct ByteCodes<Q5_K> : ByteCodes<Q4_K> {
  static constexpr uint32_t kMask = 31;

  INLINE static Bits codes(const uint8_t* block, int part) {
    const Bits fifths = in_both_halves(block + 16) >> Bits(elements(part) / kGroup) << 4;
    return (ByteCodes<Q4_K>::codes(block + 32, part) & 0x0f0f0f0f) | (fifths & 0xf0f0f0f0);
  }
};

template <>
struct ByteCodes<Q6_K> {
  static constexpr int kGroup = 16, kZero = 32;
  static constexpr uint32_t kMask = 63;

  INLINE static Integers elements(int part) { return part * 64 + lane_numbers() * 4; }
  INLINE static Vector numbers(const uint8_t* block) {
    const Vector last = load(reinterpret_cast<const Float16*>(block + Q6_K::kBytes) - kLanes);
    return last[kLanes - 1] * as_floats(load_signed(block + 192));
  }
  INLINE static Bits codes(const uint8_t* block, int part) {
    const Bits high = in_both_halves(block + 128 + part / 2 * 32), half = Bits(lane_numbers() / 8 * 2);
    const Bits low = read_as<Bits>(block + part / 2 * 64) >> part % 2 * 4;
    return (low & 0x0f0f0f0f) | ((part % 2 ? high >> half : high << (4 - half)) & 0xf0f0f0f0);
  }
};

#endif

template <typename Encoding>
constexpr bool kHasByteCodes = kHasPairs && requires { ByteCodes<Encoding>::kGroup; };

template <typename Encoding>
struct CodeProduct {
  using Codes = ByteCodes<Encoding>;
  static constexpr int kParts = 4, kFloats = (2 * kParts + 1) * kLanes;  // of the arranged input, for a block

  // For each part the pairs of its even elements, then of its odd ones; and the factors of a block's numbers.
  // The input holds bfloat16 as floats, and may be overwritten.
  static void arrange(const float* input, int64_t depth, float* to) {
    constexpr int kGroups = Encoding::kElements / Codes::kGroup;
    for (const float* end = input + depth; input < end; input += Encoding::kElements, to += kFloats) {
      uint32_t bits[Encoding::kElements];
      float sums[kGroups] = {};
      std::memcpy(bits, input, sizeof bits);
      for (int at = 0; at < Encoding::kElements; at += kLanes)
        sums[at / Codes::kGroup] += sum_lanes(load(input + at));
      for (int part = 0; part < kParts; ++part) {
        const Integers firsts = Codes::elements(part);
        for (int at = 0; at < 2 * kLanes; ++at) {
          const uint32_t* const pair = bits + firsts[at % kLanes] + at / kLanes;
          to[2 * part * kLanes + at] = std::bit_cast<float>(pair[0] >> 16 | pair[2]);
        }
      }
      for (int at = 0; at < kLanes; ++at)
        to[kFloats - kLanes + at] = sums[at % kGroups] * (at < kGroups ? -128 - Codes::kZero : -1);
    }
  }

  static float dot(const uint8_t* block, const float* input, int64_t depth) {
    constexpr uint32_t kMask = Codes::kMask * 0x00010001, k128 = 0x43004300;
    Vector even{}, odd{}, offsets{};
#pragma GCC unroll 1
    for (; depth > 0; depth -= Encoding::kElements, block += Encoding::kBytes, input += kFloats) {
      prefetch_ahead<Encoding::kBytes>(block);
      const Vector numbers = Codes::numbers(block);
      offsets = fmadd(numbers, load(input + kFloats - kLanes), offsets);
      UNROLLED (part, kParts) {
        const Bits codes = Codes::codes(block, part);
        Vector sum = add_pairs(Vector((codes & kMask) | k128), load(input + 2 * part * kLanes), Vector{});
        sum = add_pairs(Vector((codes >> 8 & kMask) | k128), load(input + (2 * part + 1) * kLanes), sum);
        Vector& total = part % 2 ? odd : even;
        total = fmadd(sum, picked(numbers, Codes::elements(part) / Codes::kGroup), total);
      }
    }
    return sum_lanes(even + odd + offsets);
  }
};

}  // namespace lastuse
