// The kernels on encoded weights: decoding them, and a product of a few rows that decodes in registers.

#pragma once

#include <torch/headeronly/util/BFloat16.h>

#include "encodings.h"
#include "operands.h"

namespace lastuse {

// The memory of a tensor of single or half precision, which is read and written as floats.
class Reals {
 public:
  explicit Reals(const Tensor& tensor)
      : data_(const_cast<void*>(tensor.const_data_ptr())),
        is_bfloat16_(holds(tensor, aoti_torch_dtype_bfloat16())),
        is_float16_(holds(tensor, aoti_torch_dtype_float16())) {
    require(is_bfloat16_ || is_float16_ || holds(tensor, aoti_torch_dtype_float32()),
            "expected floats on the CPU");
  }

  void read(float* to, int64_t count) const {
    if (is_bfloat16_) return void(std::copy_n(static_cast<const c10::BFloat16*>(data_), count, to));
    if (is_float16_) return void(std::copy_n(static_cast<const c10::Half*>(data_), count, to));
    std::copy_n(static_cast<const float*>(data_), count, to);
  }

  void write(Span place, const float* from) const {
    if (is_float16_)
      return void(std::copy_n(from, place.count, static_cast<c10::Half*>(data_) + place.first));
    if (!is_bfloat16_) return void(std::copy_n(from, place.count, static_cast<float*>(data_) + place.first));
    uint16_t* const to = static_cast<uint16_t*>(data_) + place.first;
    for (int64_t at = 0; at < place.count; at += kLanes) {
      typedef uint16_t Rounded __attribute__((vector_size(2 * kLanes)));
      const Vector some = load(from + at, place.count - at);
      const Bits to_even = (Bits(some) + 0x7fff + (Bits(some) >> 16 & 1)) >> 16;
      const Rounded rounded = __builtin_convertvector(some == some ? to_even : Bits{} + 0x7fc0, Rounded);
      if (at + kLanes <= place.count)
        std::memcpy(to + at, &rounded, sizeof rounded);
      else
        std::memcpy(to + at, &rounded, 2 * (place.count - at));
    }
  }

 private:
  void* data_;
  bool is_bfloat16_, is_float16_;
};

// The functions of one encoding, so that the kernels around them are compiled once.
struct Decoder {
  // The dot products of one row of a weight with some rows of the input, which are each `depth` long.
  using Dots = void (*)(const uint8_t* weight, const float* input, int64_t depth, float* sums);

  explicit Decoder(std::string_view name) {
    with_encoding(name, [&]<typename Encoding>(Encoding) {
      elements = Encoding::kElements, bytes = Encoding::kBytes, decode = decode_blocks<Encoding>;
      dots = {dot_rows<Encoding, 1>, dot_rows<Encoding, 2>, dot_rows<Encoding, 4>};
    });
  }

  int64_t elements, bytes;  // of a block
  void (*decode)(const uint8_t* from, int64_t count, float* to);
  std::array<Dots, 3> dots;  // for 1, 2 and 4 rows

 private:
  template <typename Encoding>
  static void decode_blocks(const uint8_t* from, int64_t count, float* to) {
    for (; count > 0; count -= Encoding::kElements, from += Encoding::kBytes, to += Encoding::kElements)
      Encoding::decode(from,
                       [&](int at, Vector some) __attribute__((always_inline)) { store(to + at, some); });
  }

  template <typename Encoding, int kRows>
  static void dot_rows(const uint8_t* weight, const float* input, int64_t depth, float* sums) {
    constexpr int kChains = kRows == 1 ? 4 : 2;  // sums of each row, so that additions overlap
    constexpr int kAhead = 4096;
    Vector totals[kRows][kChains] = {};
    for (const float* end = input + depth; input < end;
         input += Encoding::kElements, weight += Encoding::kBytes) {
      UNROLLED (line, (Encoding::kBytes + kLine - 1) / kLine)
        __builtin_prefetch(weight + kAhead + line * kLine, 0, 2);
      Encoding::decode(weight, [&](int at, Vector some) __attribute__((always_inline)) {
        UNROLLED (row, kRows) {
          Vector& total = totals[row][at / kLanes % kChains];
          total = fmadd(load(input + row * depth + at), some, total);
        }
      });
    }
    UNROLLED (row, kRows) {
      UNROLLED (chain, kChains - 1) totals[row][0] += totals[row][chain + 1];
      sums[row] = sum_lanes(totals[row][0]);
    }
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
  require(all.count % decoder.elements == 0 && all.count / decoder.elements * decoder.bytes == blocks.numel(),
          "the blocks do not fit the result");
  for_each_task(parts(all.count, kATask), true, [&](int64_t task) {
    const Span own = all.part(task * kATask, kATask);
    alignas(kLine) float decoded[kAtOnce];
    for (int64_t start = 0; start < own.count; start += kAtOnce) {
      const Span some = own.part(start, kAtOnce);
      decoder.decode(from + some.first / decoder.elements * decoder.bytes, some.count, decoded);
      elements.write(some, decoded);
    }
  });
}

// Fills columns of `made` from `first_column` on, one for each row of the weight that `order` lists.
// Without an order it takes all the rows in `blocks`.
inline void encoded_product(const Tensor& made, const Tensor& input, const Tensor& blocks,
                            std::string_view encoding, int64_t first_column, const MaybeTensor& order) {
  constexpr int64_t kMostRows = 16, kATask = 64;
  const Decoder decoder(encoding);
  require(input.dim() > 0 && made.dim() > 0 && input.numel(), "the result does not fit the input");
  const int64_t depth = input.size(input.dim() - 1), rows = input.numel() / depth,
                width = made.size(made.dim() - 1);
  require(rows <= kMostRows && rows * width == made.numel(), "expected a few rows");
  require(input.is_contiguous() && made.is_contiguous(), "expected contiguous rows");
  require(depth % decoder.elements == 0, "a row is not whole blocks");
  const int64_t row_bytes = depth / decoder.elements * decoder.bytes,
                weight_rows = blocks.numel() / row_bytes;
  require(!order || (holds(*order, aoti_torch_dtype_int64()) && order->is_contiguous()),
          "expected dense indices");
  const int64_t* const picked = order ? static_cast<const int64_t*>(order->const_data_ptr()) : nullptr;
  const Span columns{0, order ? order->numel() : weight_rows};
  require(0 <= first_column && first_column + columns.count <= width, "the weight does not fit the result");
  require(!picked || std::all_of(picked, picked + columns.count,
                                 [&](uint64_t row) { return row < uint64_t(weight_rows); }),
          "a row is outside the weight");
  const uint8_t* const weight = bytes_in(blocks);
  const Reals results(made);
  float* const left = workspace(input.numel());
  Reals(input).read(left, input.numel());
  for_each_task(parts(columns.count, kATask), true, [&](int64_t task) {
    const Span some = columns.part(task * kATask, kATask);
    float sums[kMostRows][kATask], dots[4];
    for (int64_t row = 0, count; row < rows; row += count) {
      count = std::bit_floor(std::min<uint64_t>(rows - row, 4));
      for (int64_t at = 0; at < some.count; ++at) {
        const int64_t column = some.first + at;
        decoder.dots[count / 2](weight + (picked ? picked[column] : column) * row_bytes, left + row * depth,
                                depth, dots);
        for (int64_t other = 0; other < count; ++other) sums[row + other][at] = dots[other];
      }
    }
    for (int64_t row = 0; row < rows; ++row)
      results.write({row * width + first_column + some.first, some.count}, sums[row]);
  });
}

}  // namespace lastuse
