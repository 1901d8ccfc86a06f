// The encodings of weights that are decoded in registers, as GGUF lays out their blocks.
//
// An encoding has the elements and the bytes of a block, and `decode`, which calls `step(at, vector)` for
// each vector of one block. To add one, write such a struct and name it in `with_encoding`, and in `NATIVE`
// of `memory/encodings.py`.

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
  INLINE explicit GroupScales(const uint8_t* block) {
    constexpr uint32_t kSix = 0x3f3f3f3f, kFour = 0x0f0f0f0f, kTwo = 0x30303030;
    const auto [first, second, rest] = read_as<std::array<uint32_t, 3>>(block + 4);
    const uint32_t words[] = {first & kSix, (rest & kFour) | (first >> 2 & kTwo), second & kSix,
                              (rest >> 4 & kFour) | (second >> 2 & kTwo)};
    UNROLLED (part, 16 / kLanes) {
      const Vector shared =
          lane_numbers() + int(part * kLanes) < 8 ? splat(half_at(block)) : splat(half_at(block + 2));
      store(numbers + part * kLanes,
            shared * as_floats(load_bytes(reinterpret_cast<const uint8_t*>(words) + part * kLanes)));
    }
    asm("" : "+m"(numbers));  // a broadcast from memory costs no shuffle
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

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const GroupScales scales(block);
    UNROLLED (pair, 4)
      UNROLLED (part, 32 / kLanes) {
        const Integers codes = load_bytes(block + 16 + 32 * pair + part * kLanes);
        UNROLLED (high, 2) {
          const auto value = [&](Integers nibbles) { return scales.value(2 * pair + high, nibbles); };
          step(64 * pair + 32 * high + part * kLanes, of_nibbles(codes >> 4 * high, value));
        }
      }
  }
};

// As Q4_K, with 32 bytes of fifth bits before the nibbles. Each group has one bit of each of those bytes.
struct Q5_K {
  static constexpr int kElements = 256, kBytes = 176;

  INLINE static void decode(const uint8_t* block, const auto& step) {
    const GroupScales scales(block);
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

  INLINE static void decode(const uint8_t* block, const auto& step) {
    typedef uint64_t Words __attribute__((vector_size(32)));
    typedef uint8_t Codes __attribute__((vector_size(32)));
    constexpr uint64_t kEach = 0x0101010101010101;
    alignas(kLine) float scales[16];
    alignas(kLine) uint8_t codes[kElements];
    UNROLLED (part, 16 / kLanes)
      store(scales + part * kLanes,
            half_at(block + 208) * as_floats(load_signed(block + 192 + part * kLanes)));
    UNROLLED (group, 8) {
      Words low, high;
      std::memcpy(&low, block + group / 4 * 64 + group % 2 * 32, sizeof low);
      std::memcpy(&high, block + 128 + group / 4 * 32, sizeof high);
      const Codes some =
          Codes((low >> group % 4 / 2 * 4 & 15 * kEach) | (high >> group % 4 * 2 & 3 * kEach) << 4) - 32;
      std::memcpy(codes + 32 * group, &some, sizeof some);
    }
    asm("" : "+m"(scales), "+m"(codes));
    UNROLLED (part, kElements / kLanes)
      step(part * kLanes, scales[part * kLanes / 16] * as_floats(load_signed(codes + part * kLanes)));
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
  if (name == "BF16") return use(Plain<BFloat16>{});
  require(name == "F16", "no kernel decodes this encoding");
  use(Plain<Float16>{});
}

}  // namespace lastuse
