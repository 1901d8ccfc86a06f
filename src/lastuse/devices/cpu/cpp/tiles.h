// The inner loop of every product: a few rows by one panel, summed in registers.
//
// A panel is `kPanel` columns of the right operand with their rows back to back. The left operand is read
// where it lies. A level is one index of the dimension that is summed over.

#pragma once

#include <array>

#include "vectors.h"

namespace lastuse {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int64_t kPanel = kTileVectors * kLanes;
constexpr int64_t kStretch = 16;  // levels between two steps of a `Lookahead`

using RowPointers = std::array<const float*, kTileRows>;

inline RowPointers spaced_rows(const float* first, int64_t stride, int64_t count) {
  RowPointers rows{};
  for (int64_t row = 0; row < count; ++row) rows[row] = first + row * stride;
  return rows;
}

// Panels that lie `stride` apart. The last may be partly used, but is whole in memory.
struct Panels {
  const float* data;
  int64_t stride, levels, columns;
  bool is_paired = false;  // each level is then a pair, as is each element of the left operand
};

// Brings runs of bytes into the cache, a few lines at each step, while something else is computed.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const void* first, int64_t runs, int64_t length, int64_t stride)
      : run_(reinterpret_cast<uintptr_t>(first)), runs_(runs), length_(length), stride_(stride) {}

  // Sets the pace so that it ends with the product of `rows` by these panels.
  void spread_over(int64_t rows, const Panels& panels) {
    const int64_t steps = parts(rows, kTileRows) * parts(panels.columns, kPanel) * (panels.levels / kStretch);
    pace_ = std::min(parts(runs_ * parts(length_, kLine), steps + 1), kMostLines);
  }

  // Asks for the next `count` bytes at once.
  void ask(int64_t count) {
    for (; count > 0 && runs_ > 0; count -= kLine) step();
  }

  INLINE void step() {
    if (runs_ <= 0) return;
    const int64_t end = std::min(done_ + pace_ * kLine, length_);
    for (; done_ < end; done_ += kLine) __builtin_prefetch(reinterpret_cast<void*>(run_ + done_), 0, 2);
    if (done_ >= length_) done_ = 0, run_ += stride_, --runs_;
  }

 private:
  static constexpr int64_t kMostLines = 8;

  uintptr_t run_ = 0;
  int64_t runs_ = 0, length_ = 0, stride_ = 0, done_ = 0, pace_ = 1;
};

// Where the sums of up to `kTileRows` rows go, and what is added to them on the way.
struct Target {
  float* to;
  int64_t stride;
  const float* bias = nullptr;
  RowPointers addend = {};
  bool rectifies = false;  // negative results become zero

  // Takes sums from memory, where their rows lie `step` apart.
  [[gnu::noinline]] void put(const float* sums, int64_t step, int64_t rows, int64_t column,
                             int64_t count) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < count; at += kLanes) {
        Vector sum = load(sums + row * step + at);
        if (bias) sum += load(bias + column + at, count - at);
        if (addend[0]) sum += load(addend[row] + column + at, count - at);
        store(to + row * stride + column + at, rectifies ? greater(Vector{}, sum) : sum, count - at);
      }
    }
  }

  // Takes sums from registers.
  template <int kRows, int kVectors>
  INLINE void put(Vector (&sums)[kRows][kVectors], int64_t rows, int64_t column, int64_t count) const {
    if (rows < kRows || count < kVectors * kLanes) {
      float ragged[kRows * kPanel];
      UNROLLED (row, kRows)
        UNROLLED (at, kVectors) store(ragged + row * kPanel + at * kLanes, sums[row][at]);
      return put(ragged, kPanel, rows, column, count);
    }
    if (bias)
      UNROLLED (row, kRows)
        UNROLLED (at, kVectors) sums[row][at] += load(bias + column + at * kLanes);
    if (addend[0])
      UNROLLED (row, kRows)
        UNROLLED (at, kVectors) sums[row][at] += load(addend[row] + column + at * kLanes);
    if (rectifies)
      UNROLLED (row, kRows)
        UNROLLED (at, kVectors) sums[row][at] = greater(Vector{}, sums[row][at]);
    float* const first = to + column;
    const int64_t apart = stride;
    UNROLLED (row, kRows)
      UNROLLED (at, kVectors) store(first + row * apart + at * kLanes, sums[row][at]);
  }
};

// Makes `count` columns of the target, from `column` on.
template <int kRows, int kVectors, bool kPaired>
void multiply_tile(const RowPointers& left, const float* panel, int64_t levels, const Target& target,
                   int64_t column, int64_t count, Lookahead& ahead) {
  Vector sums[kRows][kVectors];
  const float* rows[kRows];
  UNROLLED (row, kRows) {
    UNROLLED (at, kVectors) sums[row][at] = Vector{};
    rows[row] = left[row];
    UNROLLED (line, (kVectors * kLanes * sizeof(float) + kLine - 1) / kLine) {
      const int64_t place = column + line * kLine / sizeof(float);
      __builtin_prefetch(target.to + row * target.stride + place, 1);
      if (target.addend[0]) __builtin_prefetch(target.addend[row] + place);
    }
  }
  const auto add_level = [&](int64_t level) __attribute__((always_inline)) {
    Vector right[kVectors];
    UNROLLED (at, kVectors) right[at] = load(panel + level * kPanel + at * kLanes);
    UNROLLED (row, kRows) {
      const Vector factor = Vector(Bits{} + read_as<uint32_t>(rows[row] + level));
      UNROLLED (at, kVectors) sums[row][at] = add_product<kPaired>(factor, right[at], sums[row][at]);
    }
  };
  int64_t level = 0;
  while (level + kStretch <= levels) {
    ahead.step();
    for (const int64_t end = level + kStretch; level < end; level += 2)
      add_level(level), add_level(level + 1);
  }
  for (; level < levels; ++level) add_level(level);
  target.put(sums, kRows, column, count);
}

template <bool kPaired, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1, kPaired>...};
}

inline void multiply_strip(const RowPointers& left, int64_t rows, const Panels& right, const Target& target,
                           Lookahead& ahead) {
  constexpr auto kShapes = std::make_integer_sequence<int, kTileRows * kTileVectors>();
  static constexpr std::array kKernels{tile_kernels<false>(kShapes), tile_kernels<kHasPairs>(kShapes)};
  const float* panel = right.data;
  for (int64_t column = 0; column < right.columns; column += kPanel, panel += right.stride) {
    const int64_t count = std::min(kPanel, right.columns - column);
    const auto kernel = kKernels[right.is_paired][(rows - 1) * kTileVectors + parts(count, kLanes) - 1];
    kernel(left, panel, right.levels, target, column, count, ahead);
  }
}

// Calls `strip(first, count)` to cover `rows`. One of very few rows would wait for its own sums.
template <typename Strip>
INLINE void for_each_strip(int64_t rows, const Strip& strip) {
  for (int64_t row = 0, count; row < rows; row += count) {
    const int64_t left = rows - row;
    count = left >= 2 * kTileRows ? kTileRows : left > kTileRows ? (left + 1) / 2 : left;
    strip(row, count);
  }
}

}  // namespace lastuse
