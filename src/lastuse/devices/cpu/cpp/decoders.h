// The loops that each encoding needs of its own, so that the kernels around them are compiled once.

#pragma once

#include <array>

#include "byte_codes.h"
#include "reals.h"

namespace lastuse {

template <typename Encoding>
constexpr bool kDecodesPairs = requires(typename Encoding::Head head, void (*step)(int, Vector)) {
  Encoding::decode_pairs(nullptr, head, step);
};

struct Decoder {
  using Decode = void (*)(const uint8_t* from, int64_t count, float* to);
  using Dot = float (*)(const uint8_t* weight, const float* input, int64_t depth);

  explicit Decoder(std::string_view name) {
    with_encoding(name, [&]<typename Encoding>(Encoding) {
      elements = Encoding::kElements, bytes = Encoding::kBytes;
      to_floats = decode<Encoding, false>, dot = dot_row<Encoding>;
      if constexpr (kHasPairs) to_pairs = decode<Encoding, true>;
      if constexpr (kHasByteCodes<Encoding>)
        arrange = CodeProduct<Encoding>::arrange, dot_arranged = CodeProduct<Encoding>::dot;
    });
  }

  // Of whole blocks.
  int64_t bytes_of(int64_t count) const { return count / elements * bytes; }

  int64_t elements, bytes;  // of a block
  Decode to_floats, to_pairs = nullptr;
  Dot dot;  // which decodes in registers
  // Those of `CodeProduct`, if the encoding has one.
  void (*arrange)(const float* input, int64_t depth, float* to) = nullptr;
  Dot dot_arranged = nullptr;

 private:
  static constexpr int kChains = 4;  // sums of a row, so that additions overlap

  // Calls `step(start, at, vector)` for each vector of some blocks. It is the elements from `start + at` on,
  // and `at` is a constant. With `kPrefetches` the bytes that follow are asked for on the way.
  template <typename Encoding, bool kPaired, bool kPrefetches>
  INLINE static void for_each_vector(const uint8_t* from, int64_t count, const auto& step) {
    constexpr int kElements = Encoding::kElements, kBytes = Encoding::kBytes, kHeads = 8;
    int64_t start = 0;
    const auto decode = [&](int block, const auto&... head) __attribute__((always_inline)) {
      if (kPrefetches) prefetch_ahead<kBytes>(from);
      const auto take = [&](int at, Vector some)
                            __attribute__((always_inline)) { step(start, block * kElements + at, some); };
      if constexpr (kPaired)
        Encoding::decode_pairs(from, head..., take);
      else
        Encoding::decode(from, head..., take);
      from += kBytes;
    };
    if constexpr (requires { typename Encoding::Head; }) {
      typename Encoding::Head heads[kHeads];
      while (start < count) {
        const int64_t blocks = std::min<int64_t>((count - start) / kElements, kHeads);
        for (int64_t at = 0; at < blocks; ++at) new (heads + at) typename Encoding::Head(from + at * kBytes);
#pragma GCC unroll 1
        for (int64_t at = 0; at < blocks; ++at, start += kElements) decode(0, heads[at]);
      }
    } else {
      constexpr int kBlocks = std::max<int>(kChains * kLanes / kElements, 1);
      if constexpr (kBlocks > 1) {
#pragma GCC unroll 1
        for (; start + kBlocks * kElements <= count; start += kBlocks * kElements) {
          UNROLLED (block, kBlocks) decode(block);
        }
      }
#pragma GCC unroll 1
      for (; start < count; start += kElements) decode(0);
    }
  }

  template <typename Encoding, bool kPaired>
  static void decode(const uint8_t* from, int64_t count, float* to) {
    constexpr bool kAsPairs = kPaired && kDecodesPairs<Encoding>;
    for_each_vector<Encoding, kAsPairs, false>(
        from, count, [&](uint64_t start, int at, Vector some) __attribute__((always_inline)) {
          float* const place = to + (start >> kPaired) + (at >> kPaired);
          kPaired && !kAsPairs ? store_pairs(place, some) : store(place, some);
        });
  }

  template <typename Encoding>
  static float dot_row(const uint8_t* weight, const float* input, int64_t depth) {
    Vector first{}, second{}, third{}, fourth{};  // which take turns
    for_each_vector<Encoding, false, true>(
        weight, depth, [&](uint64_t start, int at, Vector some) __attribute__((always_inline)) {
          const Vector sum = fmadd(load(input + start + at), some, first);
          first = second, second = third, third = fourth, fourth = sum;
        });
    return sum_lanes((first + second) + (third + fourth));
  }
};

// The encoded rows of a weight. They lie in groups, within each of which `order` says where a row is.
struct EncodedRows {
  const uint8_t* data;
  int64_t row_bytes;
  const Decoder& decoder;
  Sizes order;

  const uint8_t* at(int64_t row, int64_t level = 0) const {
    const uint32_t inside = uint32_t(row) % uint32_t(order.size());
    return data + (row - inside + order[inside]) * row_bytes + (level ? decoder.bytes_of(level) : 0);
  }

  // Decodes some levels of some rows, each `stride` floats after the last.
  void decode(Span rows, Span levels, float* to, int64_t stride, bool paired) const {
    const Decoder::Decode decode = paired ? decoder.to_pairs : decoder.to_floats;
    for (int64_t row = 0; row < rows.count; ++row)
      decode(at(rows.first + row, levels.first), levels.count, to + row * stride);
  }
};

inline const uint8_t* bytes_in(const Tensor& blocks) {
  require(holds(blocks, aoti_torch_dtype_uint8()) && blocks.is_contiguous(),
          "expected dense bytes on the CPU");
  return static_cast<const uint8_t*>(blocks.const_data_ptr());
}

inline void decode(const Tensor& made, const Tensor& blocks, std::string_view encoding) {
  constexpr int64_t kAtOnce = 2048, kATask = 16 * kAtOnce;
  const Decoder decoder(encoding);
  require(made.is_contiguous(), "expected a contiguous result");
  const Reals elements(made);
  const uint8_t* const from = bytes_in(blocks);
  const Span all{0, made.numel()};
  require(all.count % decoder.elements == 0 && decoder.bytes_of(all.count) == blocks.numel(),
          "the blocks do not fit the result");
  for_each_task(parts(all.count, kATask), true, [&](int64_t task) {
    const Span own = all.part(task * kATask, kATask);
    alignas(kLine) float decoded[kAtOnce];
    for (int64_t start = 0; start < own.count; start += kAtOnce) {
      const Span some = own.part(start, kAtOnce);
      decoder.to_floats(from + decoder.bytes_of(some.first), some.count, decoded);
      (elements + some.first).write(decoded, some.count);
    }
  });
}

}  // namespace lastuse
