// The encodings of weights that are decoded in registers, as GGUF or `memory/scaled.py` has their blocks.
//
// An encoding has the elements and the bytes of a block, and `decode`, which calls `step(at, vector)` for
// each vector of one block. To add one, write such a struct and name it in `with_encoding`, and in `NATIVE`
// of `memory/encodings.py`.
//
// If a block's scales take long to unpack, the encoding has a `Head` that is made of the block, and that
// `decode` takes too. The heads of several blocks are made first, so that no decoding waits for one. It may
// also have `decode_pairs`, whose vectors hold twice as many elements, rounded to bfloat16.

#pragma once

#include <torch/headeronly/util/Half.h>

#include <string_view>

#include "common.h"

namespace lastuse {

#ifdef X86
INLINE __m128i load_lanes(const uint8_t* from) {
  return kLanes == 16 ? read_as<__m128i>(from) : __m128i{read_as<int64_t>(from)};
}
INLINE Integers load_bytes(const uint8_t* from) { return Integers(X86(cvtepu8_epi32)(load_lanes(from))); }
INLINE Integers load_signed(const uint8_t* from) { return Integers(X86(cvtepi8_epi32)(load_lanes(from))); }
INLINE float half_at(const uint8_t* from) { return _cvtsh_ss(read_as<uint16_t>(from)); }
#else
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
INLINE Integers load_bytes(const uint8_t* from) {
  return __builtin_convertvector(read_as<Bytes>(from), Integers);
}
INLINE Integers load_signed(const uint8_t* from) { return (load_bytes(from) ^ 128) - 128; }
INLINE float half_at(const uint8_t* from) { return read_as<c10::Half>(from); }
#endif

INLINE Vector as_floats(Integers numbers) { return __builtin_convertvector(numbers, Vector); }

// `value` of the lowest four bits of each code. With 16 lanes one vector holds the table of all values.
template <typename Value>
INLINE Vector of_nibbles(Integers codes, const Value& value) {
#if defined(X86) && LASTUSE_LANES == 16
  return _mm512_permutexvar_ps(__m512i(codes), value(lane_numbers()));
#else
  return value(codes & 15);
#endif
}

// Numbers of single or half precision as they are.
template <typename Element>
struct Plain {
  static constexpr int kElements = 32, kBytes = kElements * sizeof(Element);

  INLINE static void decode(const uint8_t* block, const auto& step) {
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, load(reinterpret_cast<const Element*>(block) + part * kLanes));
  }
};

// 32 elements in 16 bytes: the first half in their low nibbles, and the second in their high ones.
INLINE void decode_nibbles(const uint8_t* bytes, const auto& value, const auto& step) {
  UNROLLED (part, 16 / kLanes) {
    const Integers codes = load_bytes(bytes + part * kLanes);
    step(part * kLanes, of_nibbles(codes, value));
    step(16 + part * kLanes, of_nibbles(codes >> 4, value));
  }
}

// A scale, and nibbles that count from -8.
struct Q4_0 {
  static constexpr int kElements = 32, kBytes = 18;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = half_at(block);
    decode_nibbles(block + 2, [&](Integers codes) { return scale * as_floats(codes - 8); }, step);
  }
};

// A scale, each element's fifth bit, and nibbles. The codes count from -16.
struct Q5_0 {
  static constexpr int kElements = 32, kBytes = 22;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = half_at(block);
    const Integers fifths = Integers{} + read_as<int32_t>(block + 2);
    UNROLLED (part, kElements / kLanes) {
      const int at = part * kLanes;
      const Integers low = load_bytes(block + 6 + at % 16) >> at / 16 * 4 & 15;
      step(at, scale * as_floats((fifths >> (lane_numbers() + at) & 1) ? low : low - 16));
    }
  }
};

// A scale, and signed bytes.
struct Q8_0 {
  static constexpr int kElements = 32, kBytes = 34;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = half_at(block);
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, scale * as_floats(load_signed(block + 2 + part * kLanes)));
  }
};

// Half of the power of two that has this exponent in a float.
INLINE float half_power(uint32_t exponent) {
  return std::bit_cast<float>(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
}

// A power of two, and nibbles that are floats with two bits of exponent.
struct MXFP4 {
  static constexpr int kElements = 32, kBytes = 17;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float half_scale = half_power(block[0]);
    const auto value = [&](Integers codes) {
      const Integers size = codes & 7, twice = size < 4 ? size : (2 + (size & 1)) << ((size >> 1) - 1 & 3);
      return half_scale * as_floats(codes < 8 ? twice : -twice);
    };
    decode_nibbles(block + 1, value, step);
  }
};

// The start of a block of Q4_K or Q5_K: for each group of 32 elements a scale, and a minimum to subtract.
// Each is six bits, times a half that the groups share.
struct GroupScales {
  GroupScales() = default;
  INLINE explicit GroupScales(const uint8_t* block) {
    typedef uint32_t Words __attribute__((vector_size(16)));
    constexpr uint32_t kSix = 0x3f3f3f3f, kFour = 0x0f0f0f0f, kTwo = 0x30303030;
    const Words start = read_as<Words>(block), low{start[1], start[3], start[2], start[3]};
    const Words high{start[1], start[1], start[2], start[2]};
    const Words words =
        (low >> Words{0, 0, 0, 4} & Words{kSix, kFour, kSix, kFour}) | (high >> 2 & Words{0, kTwo, 0, kTwo});
    const Vector halves = load(reinterpret_cast<const Float16*>(block));
    UNROLLED (part, 16 / kLanes) {
      const Vector shared = kLanes == 16 ? shuffle<[](int lane) { return lane / 8; }>(halves, halves)
                                         : splat(halves[part * kLanes / 8]);
      store(numbers + part * kLanes,
            shared * as_floats(load_bytes(reinterpret_cast<const uint8_t*>(&words) + part * kLanes)));
    }
  }

  INLINE Vector value(int group, Integers codes) const {
    return numbers[group] * as_floats(codes) - numbers[8 + group];
  }

  alignas(kLine) float numbers[16];
};

// Group scales, and 32 bytes for each two groups: the first in their low nibbles, the second in their high
// ones.
struct Q4_K {
  static constexpr int kElements = 256, kBytes = 144;
  using Head = GroupScales;

  INLINE static void decode(const uint8_t* block, const Head& scales, const auto& step) {
    UNROLLED (pair, 4)
      UNROLLED (part, 32 / kLanes) {
        const Integers codes = load_bytes(block + 16 + 32 * pair + part * kLanes);
        UNROLLED (high, 2) {
          const auto value = [&](Integers nibbles) { return scales.value(2 * pair + high, nibbles); };
          step(64 * pair + 32 * high + part * kLanes, of_nibbles(codes >> 4 * high, value));
        }
      }
  }

#if defined(X86) && defined(__AVX512BF16__)
  // One vector holds the tables of two groups.
  INLINE static void decode_pairs(const uint8_t* block, const Head& scales, const auto& step) {
    UNROLLED (pair, 4) {
      const Vector low = scales.value(2 * pair, lane_numbers()),
                   high = scales.value(2 * pair + 1, lane_numbers());
      const __m512i table = __m512i(_mm512_cvtne2ps_pbh(high, low));
      const __m512i codes = _mm512_cvtepu8_epi16(read_as<__m256i>(block + 16 + 32 * pair));
      step(64 * pair, Vector(_mm512_permutexvar_epi16(codes & _mm512_set1_epi16(15), table)));
      step(64 * pair + 32,
           Vector(_mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 4) | _mm512_set1_epi16(16), table)));
    }
  }
#endif
};

// As Q4_K, with 32 bytes of fifth bits before the nibbles. Each group has one bit of each of those bytes.
struct Q5_K {
  static constexpr int kElements = 256, kBytes = 176;
  using Head = GroupScales;

  INLINE static void decode(const uint8_t* block, const Head& scales, const auto& step) {
    UNROLLED (part, 32 / kLanes) {
      const Integers fifths = load_bytes(block + 16 + part * kLanes) << 4;
      UNROLLED (group, 8) {
        const Integers low = load_bytes(block + 48 + group / 2 * 32 + part * kLanes) >> group % 2 * 4 & 15;
        step(32 * group + part * kLanes, scales.value(group, low | (fifths >> group & 16)));
      }
    }
  }
};

// Nibbles, pairs of upper bits, a signed scale for each 16 elements, and a half. The codes count from -32.
struct Q6_K {
  static constexpr int kElements = 256, kBytes = 210;

  struct Head {
    Head() = default;
    INLINE explicit Head(const uint8_t* block) {
      typedef uint8_t Codes __attribute__((vector_size(4 * kLanes)));
      const float shared = load(reinterpret_cast<const Float16*>(block + kBytes) - kLanes)[kLanes - 1];
      UNROLLED (part, 16 / kLanes)
        store(scales + part * kLanes, shared * as_floats(load_signed(block + 192 + part * kLanes)));
      UNROLLED (part, kElements / 4 / kLanes) {
        const int at = part * 4 * kLanes;
        const Bits low = read_as<Bits>(block + at / 128 * 64 + at % 64) >> at % 128 / 64 * 4;
        Bits high = read_as<Bits>(block + 128 + (kLanes == 16 ? 0 : at / 128 * 32 + at % 32));
        if (kLanes == 16)  // each half of the vector has other bits of the same 32 bytes
          high = Bits(at < 128 ? shuffle<[](int lane) { return lane % 8; }>(Vector(high), Vector(high))
                               : shuffle<[](int lane) { return lane % (kLanes / 2) + kLanes / 2; }>(
                                     Vector(high), Vector(high)));
        high >>= Bits(lane_numbers() / 8 * 2 + at % 128 / 32 * 2);
        const Codes some = Codes((low & 0x0f0f0f0f) | (high << 4 & 0x30303030)) - 32;
        std::memcpy(codes + at, &some, sizeof some);
      }
    }

    alignas(kLine) float scales[16];
    uint8_t codes[kElements];
  };

  INLINE static void decode(const uint8_t*, const Head& head, const auto& step) {
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes,
           head.scales[part * kLanes / 16] * as_floats(load_signed(head.codes + part * kLanes)));
  }
};

// Asks for the bytes that come some way after a block of `kBytes`.
template <int kBytes>
INLINE void prefetch_ahead(const void* block) {
  constexpr int kAhead = 4096;
  UNROLLED (line, (kBytes + kLine - 1) / kLine)
    __builtin_prefetch(static_cast<const char*>(block) + kAhead + line * kLine);
}

// The vector from `at` on, of codes that lie two in a byte. Each lane has further bits above its four.
template <bool kHighFirst>
INLINE Integers load_nibbles(const uint8_t* bytes, int at) {
  const uint8_t* const from = bytes + at / 8 * 4;
  Integers words = Integers{} + read_as<int32_t>(from);
  if constexpr (kLanes == 16) words = lane_numbers() < 8 ? words : Integers{} + read_as<int32_t>(from + 4);
  return words >> 4 * (((lane_numbers() + at) & 7) ^ int(kHighFirst));
}

// The entry of a table for each code from 0 to 15.
INLINE Vector look_up(const float (&table)[16], Integers codes) {
#if defined(X86) && LASTUSE_LANES == 8
  return codes < 8 ? _mm256_permutevar8x32_ps(load(table), __m256i(codes))
                   : _mm256_permutevar8x32_ps(load(table + 8), __m256i(codes));
#else
  Vector found;
  UNROLLED (lane, kLanes) found[lane] = table[codes[lane]];
  return found;
#endif
}

// A scale, a zero point, and nibbles or signed bytes.
template <int kBits, int kCount>
struct Affine {
  static constexpr int kElements = kCount, kBytes = 6 + kCount * kBits / 8;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = read_as<float>(block), zero = half_at(block + 4);
    const auto value = [&](Integers codes) { return (as_floats(codes) - zero) * scale; };
    UNROLLED (part, kElements / kLanes) {
      const int at = part * kLanes;
      step(at, kBits == 4 ? of_nibbles(load_nibbles<false>(block + 6, at), value)
                          : value(load_signed(block + 6 + at)));
    }
  }
};

// The size that a code of 127 stands for, and signed bytes.
struct Absmax8 {
  static constexpr int kElements = 64, kBytes = 68;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = read_as<float>(block);
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, as_floats(load_signed(block + 4 + part * kLanes)) * scale * float(1. / 127));
  }
};

// A scale, and bytes that are floats with four bits of exponent. They have NaN, and no infinity.
struct E4M3 {
  static constexpr int kElements = 64, kBytes = 68;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = read_as<float>(block);
    UNROLLED (part, kElements / kLanes) {
      const Integers codes = load_signed(block + 4 + part * kLanes), size = codes & 127;
      const Integers normal = size == 127 ? Integers{} + 0x7fc00000 : (size << 20) + (120 << 23);
      const Integers bits = size < 8 ? Integers(as_floats(size) * 0x1p-9f) : normal;
      step(part * kLanes, Vector(bits | (codes & INT32_MIN)) * scale);
    }
  }
};

constexpr float kNF4[16] = {-1.f,          -0.696192801f, -0.525073051f,  -0.394917488f,
                            -0.284441382f, -0.18477343f,  -0.0910500363f, 0.f,
                            0.0795802996f, 0.160930201f,  0.246112302f,   0.337915242f,
                            0.440709829f,  0.562617004f,  0.722956836f,   1.f};
constexpr float kFP4[16] = {0, 1.f / 192,  2.f / 3,  1,  1.f / 3,  .5f,  1.f / 6,  .25f,
                            0, -1.f / 192, -2.f / 3, -1, -1.f / 3, -.5f, -1.f / 6, -.25f};
constexpr float kTwiceE2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, -0.f, -1, -2, -3, -4, -6, -8, -12};

// A scale, and nibbles that are places in a table. The high one of each byte comes first.
template <const float (&kTable)[16]>
struct Tabled {
  static constexpr int kElements = 64, kBytes = 36;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float scale = read_as<float>(block);
    const auto value = [&](Integers codes) { return look_up(kTable, codes) * scale; };
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, of_nibbles(load_nibbles<true>(block + 4, part * kLanes), value));
  }
};

// As MXFP4, with neighbours in one byte, and a zero that has a sign.
struct E2M1 {
  static constexpr int kElements = 32, kBytes = 17;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const float half_scale = half_power(block[0]);
    const auto value = [&](Integers codes) { return look_up(kTwiceE2M1, codes) * half_scale; };
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, of_nibbles(load_nibbles<false>(block + 1, part * kLanes), value));
  }
};

// Calls `use` with a value of the encoding that has this name.
void with_encoding(std::string_view name, const auto& use) {
  if (name == "Q4_K") return use(Q4_K{});
  if (name == "Q6_K") return use(Q6_K{});
  if (name == "Q8_0") return use(Q8_0{});
  if (name == "Q5_K") return use(Q5_K{});
  if (name == "Q4_0") return use(Q4_0{});
  if (name == "Q5_0") return use(Q5_0{});
  if (name == "MXFP4") return use(MXFP4{});
  if (name == "F32") return use(Plain<float>{});
  if (name == "INT4/128") return use(Affine<4, 128>{});
  if (name == "INT4/32") return use(Affine<4, 32>{});
  if (name == "INT8/64") return use(Affine<8, 64>{});
  if (name == "ABSMAX8/64") return use(Absmax8{});
  if (name == "E4M3/64") return use(E4M3{});
  if (name == "NF4/64") return use(Tabled<kNF4>{});
  if (name == "FP4/64") return use(Tabled<kFP4>{});
  if (name == "E2M1/32") return use(E2M1{});
  if (name == "BF16") return use(Plain<BFloat16>{});
  require(name == "F16", "no kernel decodes this encoding");
  use(Plain<Float16>{});
}

}  // namespace lastuse
