// The encodings of weights that are decoded in registers, as GGUF lays out their blocks.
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

// A power of two, and nibbles that are floats with two bits of exponent.
struct MXFP4 {
  static constexpr int kElements = 32, kBytes = 17;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const uint32_t exponent = block[0];
    const float half_scale =
        std::bit_cast<float>(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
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

// Asks for the bytes that come some way after a block.
template <typename Encoding>
INLINE void prefetch_ahead(const uint8_t* block) {
  constexpr int kAhead = 4096;
  UNROLLED (line, (Encoding::kBytes + kLine - 1) / kLine)
    __builtin_prefetch(block + kAhead + line * kLine, 0, 2);
}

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
  if (name == "BF16") return use(Plain<BFloat16>{});
  require(name == "F16", "no kernel decodes this encoding");
  use(Plain<Float16>{});
}

}  // namespace lastuse
