// Products of a few rows by a loose or encoded weight, which go at the speed of memory.
//
// Nothing is packed: the weight is read once, in the order in which it lies, and widened in registers.

#pragma once

#include "operands.h"

namespace lastuse {

constexpr int kRuns = 4;                               // of the weight, that are read side by side
constexpr int kRowsAtOnce = kRegisters == 32 ? 4 : 3;  // whose sums for these runs fit in the registers
constexpr int64_t kFewRows = 16, kDeep = 512;          // more than a strip are few only if they are deep

// Calls `step(at, count, vectors)` for each vector along the runs, and `prefetch(at)` for each line.
// `vectors` are zero past `length`.
template <typename Element>
INLINE void stream(const Element* const (&runs)[kRuns], int64_t length, const auto& prefetch,
                   const auto& step) {
  constexpr int64_t kInLine = kLine / sizeof(Element);
  Vector vectors[kRuns];
  int64_t at = 0;
  for (; at + kInLine <= length; at += kInLine) {
    prefetch(at);
    for (int64_t part = at; part < at + kInLine; part += kLanes) {
      UNROLLED (run, kRuns) vectors[run] = load(runs[run] + part);
      step(part, kLanes, vectors);
    }
  }
  for (; at < length; at += kLanes) {
    UNROLLED (run, kRuns) vectors[run] = load_spaced(runs[run] + at, 1, length - at);
    step(at, length - at, vectors);
  }
}

// The memory that is wanted next: `kRuns` runs of bytes, along which each line read moves on by `pace`.
struct Ahead {
  const void* first;
  int64_t apart, pace = kLine;

  INLINE void prefetch(int64_t line) const {
    UNROLLED (run, kRuns)
      __builtin_prefetch(static_cast<const char*>(first) + run * apart + line * pace, 0, 2);
  }
};

// For a weight whose levels are contiguous: up to `kRuns` columns of the result, each a dot product.
template <int kRows, typename Element, bool kPaired>
void dot_columns(const float* const* rows, const Element* weight, int64_t apart, int64_t levels,
                 int64_t columns, float* sums, int64_t stride, Ahead ahead) {
  const Element* runs[kRuns];
  Vector totals[kRows][kRuns];
  UNROLLED (run, kRuns) {
    runs[run] = weight + std::min<int64_t>(run, columns - 1) * apart;
    UNROLLED (row, kRows) totals[row][run] = Vector{};
  }
  stream(
      runs, levels,
      [&](uint64_t at) __attribute__((always_inline)) { ahead.prefetch(at * sizeof(Element) / kLine); },
      [&](int64_t at, int64_t count, auto& right) __attribute__((always_inline)) {
        UNROLLED (row, kRows) {
          const Vector left = load(rows[row] + at, count);
          UNROLLED (run, kRuns) totals[row][run] = add_product<kPaired>(left, right[run], totals[row][run]);
        }
      });
  UNROLLED (row, kRows) {
    const Vector four = sum_each(totals[row]);
    std::memcpy(sums + row * stride, &four, kRuns * sizeof(float));
  }
}

// One long row by one column. Memory is quickest when it is read as a single stream.
template <typename Element, bool kPaired>
float dot_column(const float* row, const Element* weight, int64_t levels) {
  constexpr int64_t kStep = kRuns * kLanes;
  Vector totals[kRuns] = {};
  int64_t at = 0;
  for (; at + kStep <= levels; at += kStep) {
    prefetch_ahead<kStep * sizeof(Element)>(weight + at);
    UNROLLED (part, kRuns) {
      const int64_t place = at + part * kLanes;
      totals[part] = add_product<kPaired>(load(row + place), load(weight + place), totals[part]);
    }
  }
  for (; at < levels; at += kLanes)
    totals[0] = add_product<kPaired>(load(row + at, levels - at), load_spaced(weight + at, 1, levels - at),
                                     totals[0]);
  return sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// A few rows of the input, in the form in which a weight multiplies them. It lasts as long as their product.
class FewRows {
 public:
  FewRows(const Matrix& input, int64_t count, const Weight& weight)
      : count_(count),
        is_paired_(weight.is_paired && (weight.encoded ? count > 1 : weight.loose->down == 1)),
        depth_(weight.depth),
        floats_(depth_ >> is_paired_) {
    const int64_t apart = input.is_read_in_place(is_paired_) ? 0 : rounded_up(floats_, kLanes);
    float* const spare = workspace<Shared>(count * apart);
    for (int64_t row = 0; row < count; ++row)
      rows_[row] = input.row(row, {0, depth_}, spare + row * apart, is_paired_);
    is_arranged_ = count == 1 && weight.is_paired && weight.encoded && weight.encoded->decoder.arrange;
    if (is_arranged_) weight.encoded->decoder.arrange(spare, depth_, spare);
  }

  static bool suits(int64_t rows, const Weight& weight) {
    if (weight.encoded || (weight.loose && weight.loose->down == 1))
      return rows <= (weight.depth >= kDeep ? kFewRows : kTileRows);
    return weight.loose && weight.loose->along == 1 && rows <= kTileRows;
  }

  int64_t spare_floats(const Weight& weight, int64_t width) const {
    return count_ * width +
           std::max(Output::floats_to_put(width), weight.encoded ? kRuns * (floats_ + kLanes) : 0);
  }

  // Makes the output's columns `some` from the weight's, which begin at `first`.
  void multiply(const Weight& weight, int64_t first, const Output& output, Span some, float* sums) const {
    const int64_t stride = rounded_up(some.count, kLanes);
    float* const spare = sums + count_ * stride;
    if (weight.encoded)
      dot_encoded(*weight.encoded, {first, some.count}, sums, stride, spare);
    else if (weight.loose->down == 1)
      dot_loose(weight.loose->at(0, first), some.count, sums, stride);
    else
      weight.loose->at(0, first).visit([&](const auto& grid) { add_levels(grid, some.count, sums, stride); });
    for_each_strip(count_, [&](int64_t row, int64_t count) {
      output.put({row, count}, some, sums + row * stride, stride, spare);
    });
  }

 private:
  template <typename Element, bool kPaired = false>
  void dot(const Element* weight, int64_t apart, int64_t columns, float* sums, int64_t stride,
           Ahead ahead) const {
    static constexpr auto kDots = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return std::array{dot_columns<kIndex + 1, Element, kPaired>...};
    }(std::make_integer_sequence<int, kRowsAtOnce>());
    if (count_ == 1 && depth_ >= kDeep) {
      for (int64_t at = 0; at < columns; ++at)
        sums[at] = dot_column<Element, kPaired>(rows_[0], weight + at * apart, floats_);
      return;
    }
    for (int64_t row = 0; row < count_; row += kRowsAtOnce)
      kDots[std::min<int64_t>(count_ - row, kRowsAtOnce) - 1](&rows_[row], weight, apart, floats_, columns,
                                                              sums + row * stride, stride, ahead);
  }

  void dot_floats(const float* weight, int64_t apart, int64_t columns, float* sums, int64_t stride,
                  Ahead ahead) const {
    if constexpr (kHasPairs)
      if (is_paired_) return dot<float, true>(weight, apart, columns, sums, stride, ahead);
    dot(weight, apart, columns, sums, stride, ahead);
  }

  void dot_loose(Plane weight, int64_t columns, float* sums, int64_t stride) const {
    const int64_t apart = weight.along, at_once = is_paired_ && apart % 2 ? 1 : kRuns;
    for (int64_t column = 0; column < columns; column += at_once) {
      const Reals first = weight.at(0, column).data;
      const Ahead ahead{(first + kRuns * apart).data, apart * first.bytes()};
      const int64_t count = std::min(columns - column, at_once);
      float some[kFewRows * kRuns];
      if (is_paired_ || first.is_single())
        dot_floats(first.as<float>(), apart >> is_paired_, count, some, kRuns, ahead);
      else if (first.precision == Precision::kBFloat16)
        dot(first.as<BFloat16>(), apart, count, some, kRuns, ahead);
      else
        dot(first.as<Float16>(), apart, count, some, kRuns, ahead);
      for (int64_t row = 0; row < count_; ++row)
        std::copy_n(some + row * kRuns, count, sums + row * stride + column);
    }
  }

  // For several rows the weight's are decoded into the cache, `kRuns` at a time.
  void dot_encoded(const EncodedRows& weight, Span columns, float* sums, int64_t stride, float* spare) const {
    if (count_ == 1) {
      const Decoder::Dot dot = is_arranged_ ? weight.decoder.dot_arranged : weight.decoder.dot;
      for (int64_t at = 0; at < columns.count; ++at)
        sums[at] = dot(weight.at(columns.first + at), rows_[0], depth_);
      return;
    }
    const int64_t apart = floats_ + kLanes, pace = parts(weight.row_bytes * kLine, floats_ * sizeof(float));
    for (int64_t at = 0; at < columns.count; at += kRuns) {
      const Span some = columns.part(at, kRuns);
      weight.decode(some, {0, depth_}, spare, apart, is_paired_);
      const Ahead ahead{weight.data + (some.first + kRuns) * weight.row_bytes, weight.row_bytes, pace};
      dot_floats(spare, apart, some.count, sums + at, stride, ahead);
    }
  }

  // For a weight whose columns are contiguous: adds up the multiples of its levels, `kRuns` at a time.
  template <typename Element>
  void add_levels(Grid<Element> weight, int64_t columns, float* sums, int64_t stride) const {
    const int64_t rows = count_;
    std::fill_n(sums, rows * stride, 0.0f);
    for (int64_t first = 0; first < depth_; first += kRuns) {
      const int64_t levels = std::min<int64_t>(depth_ - first, kRuns);
      const Element* runs[kRuns];
      Vector factors[kTileRows][kRuns];
      UNROLLED (run, kRuns) {
        const int64_t level = first + std::min<int64_t>(run, levels - 1);
        runs[run] = weight.at(level, 0).data;
        for (int64_t row = 0; row < rows; ++row) factors[row][run] = splat(rows_[row][level]);
      }
      const Ahead ahead{runs[0] + 2 * kRuns * weight.down, weight.down * int64_t(sizeof(Element))};
      stream(
          runs, columns,
          [&](uint64_t at) __attribute__((always_inline)) { ahead.prefetch(at * sizeof(Element) / kLine); },
          [&](int64_t at, int64_t, auto& right) __attribute__((always_inline)) {
            for (int64_t row = 0; row < rows; ++row) {
              Vector sum{};
              UNROLLED (run, kRuns)
                if (run < levels) sum = fmadd(factors[row][run], right[run], sum);
              store(sums + row * stride + at, load(sums + row * stride + at) + sum);
            }
          });
    }
  }

  int64_t count_;
  bool is_paired_, is_arranged_;
  int64_t depth_, floats_;  // of a row
  const float* rows_[kFewRows];
};

// Where columns are contiguous, tasks are as wide as they can be, since their width is the length of a run.
inline void multiply_few_rows(const Matrix& input, const Weight& weight, const Output& output,
                              bool threaded) {
  constexpr int64_t kWidest = 4096, kDotsATask = 64;
  const Span columns{0, output.columns};
  const FewRows rows(input, output.rows, weight);
  const int64_t across = rounded_up(parts(columns.count, kWidest), thread_count(threaded));
  const bool is_by_dots = weight.encoded || weight.loose->down == 1;
  const int64_t width = is_by_dots ? kDotsATask : even_part(columns.count, across, kLine / 2);
  for_each_task(parts(columns.count, width), threaded, [&](int64_t task) {
    const Span some = columns.part(task * width, width);
    rows.multiply(weight, some.first, output, some, workspace(rows.spare_floats(weight, width)));
  });
}

}  // namespace lastuse
