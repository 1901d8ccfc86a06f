// Matrix products.
//
// A task owns a block of the result. For some levels at a time it takes the panels of those columns, which
// stay in the second-level cache, and passes its rows over them in strips, while the next panels are
// prefetched. A frozen weight is stored as panels already. Any other is packed block by block, and on the
// way widened or decoded.

#pragma once

#include "few_rows.h"

namespace lastuse {

constexpr int64_t kLevels = 512, kBlockFloats = 32 << 10, kColumns = 512;  // the most in a block of panels
constexpr int64_t kPackedRows = 288, kLooseRows = 1056;                    // the most that pass over a block
constexpr int64_t kShortestRun = 96;
constexpr int64_t kThreadedProduct = 1 << 17;

inline bool is_worth_threads(const Weight& weight, const Output& output) {
  return std::max<int64_t>(output.rows, kTileRows) * weight.columns * weight.depth >= kThreadedProduct;
}

// How a product is cut. Each element is summed in one order, however many threads there are.
struct Blocks {
  // If it can, it keeps each block of levels inside one `run` of the input, which is then read in place.
  Blocks(int64_t rows, const Weight& weight, int64_t run, int64_t threads) {
    const int64_t columns = weight.columns, depth = std::max<int64_t>(weight.depth, 1);
    levels = even_part(depth, parts(depth, kLevels << weight.is_paired), weight.level_step());
    const int64_t piece =
        run ? even_part(run, parts(run, kLevels << weight.is_paired), weight.level_step()) : 0;
    if (weight.floats_of(piece) >= kShortestRun && run % piece == 0) levels = piece;
    down = parts(rows, weight.is_packed() ? kPackedRows : kLooseRows);
    const int64_t widest = kBlockFloats / weight.floats_of(levels) / kPanel * kPanel;
    across = parts(columns, std::clamp(widest, kPanel, kColumns));
    while (down * across % threads && down * across < 8 * threads)
      ++(rows / down > columns / across || across * kPanel >= columns ? down : across);
    height = even_part(rows, down, kTileRows), width = even_part(columns, across, kPanel);
    down = parts(rows, height), across = parts(columns, width);
  }

  int64_t levels, height, width, down, across;
};

template <typename Input>
void multiply(const Input& input, const Weight& weight, const Output& output, int64_t run = 0) {
  const bool threaded = is_worth_threads(weight, output);
  const Span all_rows{0, output.rows}, all_columns{0, output.columns}, all_levels{0, weight.depth};
  const Blocks blocks(output.rows, weight, run, thread_count(threaded));
  const auto columns_of = [&](int64_t task) {
    return all_columns.part(task % blocks.across * blocks.width, blocks.width);
  };
  const bool is_deep = weight.depth > blocks.levels;  // so that a strip's sums must wait for further levels
  const int64_t packed_floats = weight.spare_floats(blocks.levels, blocks.width);
  const int64_t gathered_floats = kTileRows * weight.floats_of(blocks.levels);
  const int64_t staged_floats = output.staged_floats(is_deep ? blocks.height : kTileRows, blocks.width);
  for_each_task(blocks.down * blocks.across, threaded, [&](int64_t task) {
    const Span rows = all_rows.part(task / blocks.across * blocks.height, blocks.height);
    const Span columns = columns_of(task);
    float* const packed =
        workspace(packed_floats + gathered_floats + staged_floats + Output::spare_floats(blocks.width));
    float *const gathered = packed + packed_floats, *const staging = gathered + gathered_floats;
    float* const spare = staging + staged_floats;
    for (int64_t level = 0; level < std::max<int64_t>(weight.depth, 1); level += blocks.levels) {
      const Span levels = all_levels.part(level, blocks.levels);
      const bool is_last = level + blocks.levels >= weight.depth;
      const Panels panels = weight.panels(levels, columns, packed);
      Lookahead ahead = weight.lookahead(all_levels.part(is_last ? 0 : level + blocks.levels, blocks.levels),
                                         columns_of(task + is_last));
      ahead.spread_over(rows.count, panels);
      for_each_strip(rows.count, [&](int64_t first, int64_t count) {
        const Span strip = rows.part(first, count);
        float* const staged = staging + (is_deep ? output.staged_floats(first, columns.count) : 0);
        const Target target =
            level ? output.resume(strip, columns, staged) : output.start(strip, columns, staged, spare);
        multiply_strip(input.read(strip, levels, gathered, weight.is_paired), count, panels,
                       is_last ? output.last(target) : target, ahead);
        if (is_last) output.finish(strip, columns, staged);
      });
    }
  });
}

inline void multiply_matrix(const Matrix& input, const Weight& weight, const Output& output) {
  if (!output.rows || !output.columns) return;
  if (FewRows::suits(output.rows, weight))
    multiply_few_rows(input, weight, output, is_worth_threads(weight, output));
  else
    multiply(input, weight, output);
}

inline Tensor result_of_product(const Tensor& input, int64_t columns, const Tensor* into) {
  const Sizes sizes = input.sizes();
  require(!sizes.empty(), "the input has no rows");
  Numbers shape(sizes.begin(), sizes.end()), order(sizes.size());
  shape.back() = columns;
  std::iota(order.begin(), order.end(), 0);
  return result(shape, order, into, dtype_of(precision_of(input)));
}

inline Tensor product(const Tensor* into, const Tensor& input, const Tensor& matrix, const MaybeTensor& bias,
                      const MaybeTensor& addend, std::string_view activation) {
  const Weight weight(matrix, bias, precision_of(input));
  const int64_t last = input.dim() - 1;
  require(last >= 0 && input.size(last) == weight.depth, "the input's rows do not fit the weight");
  const Tensor made = result_of_product(input, weight.columns, into);
  multiply_matrix(Matrix(input, last), weight, Output(made, last, bias, addend, activation));
  return made;
}

// Adds a product to a float32 total. So a half-precision product can be made in parts, and rounded once.
inline void add_to_total(const Tensor& total, const Tensor& input, const Tensor& matrix) {
  const Weight weight(matrix, {}, precision_of(input));
  require(input.dim() == 2 && input.size(1) == weight.depth, "the input's rows do not fit the weight");
  const Numbers shape{input.size(0), weight.columns};
  require(total.sizes().equals(shape) && total.is_contiguous() && precision_of(total) == Precision::kSingle,
          "the total does not fit the product");
  multiply_matrix(Matrix(input, 1), weight, Output(total, 1, {}, total, ""));
}

}  // namespace lastuse
