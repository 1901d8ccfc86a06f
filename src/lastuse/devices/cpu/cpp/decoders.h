// The loops that each encoding needs of its own, so that the kernels around them are compiled once.

#pragma once

#include <array>

#include "encodings.h"
#include "reals.h"

namespace lastuse {

struct Decoder {
  using Decode = void (*)(const uint8_t* from, int64_t count, float* to);

  explicit Decoder(std::string_view name) {
    with_encoding(name, [&]<typename Encoding>(Encoding) {
      elements = Encoding::kElements, bytes = Encoding::kBytes;
      to_floats = decode<Encoding, false>, dot = dot_row<Encoding>;
      if constexpr (kHasPairs) to_pairs = decode<Encoding, true>;
    });
  }

  // Of whole blocks.
  int64_t bytes_of(int64_t count) const { return count / elements * bytes; }

  int64_t elements, bytes;  // of a block
  Decode to_floats, to_pairs = nullptr;
  float (*dot)(const uint8_t* weight, const float* input, int64_t depth);  // which decodes in registers

 private:
  template <typename Encoding>
  INLINE static void prefetch_ahead(const uint8_t* block) {
    constexpr int kAhead = 4096;
    UNROLLED (line, (Encoding::kBytes + kLine - 1) / kLine)
      __builtin_prefetch(block + kAhead + line * kLine, 0, 2);
  }

  template <typename Encoding, bool kPaired>
  static void decode(const uint8_t* from, int64_t count, float* to) {
    for (; count > 0;
         count -= Encoding::kElements, from += Encoding::kBytes, to += Encoding::kElements >> kPaired)
      Encoding::decode(from, [&](int at, Vector some) __attribute__((always_inline)) {
        kPaired ? store_pairs(to + at / 2, some) : store(to + at, some);
      });
  }

  template <typename Encoding>
  static float dot_row(const uint8_t* weight, const float* input, int64_t depth) {
    constexpr int kChains = 4;  // so that additions overlap
    constexpr int kBlocks = std::max<int>(kChains * kLanes / Encoding::kElements, 1);
    Vector totals[kChains] = {};
    const auto add = [&](int block) __attribute__((always_inline)) {
      Encoding::decode(weight, [&](int at, Vector some) __attribute__((always_inline)) {
        Vector& total = totals[(block * Encoding::kElements + at) / kLanes % kChains];
        total = fmadd(load(input + at), some, total);
      });
      input += Encoding::kElements, weight += Encoding::kBytes;
    };
    const float* const end = input + depth;
    while (end - input >= kBlocks * Encoding::kElements)
      UNROLLED (block, kBlocks) prefetch_ahead<Encoding>(weight), add(block);
    if constexpr (kBlocks > 1)
      while (input < end) add(0);
    return sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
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
