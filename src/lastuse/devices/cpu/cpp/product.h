// Matrix products.
//
// A task owns a block of the result. For some levels at a time it takes the panels of those columns, which
// stay in the second-level cache, and passes its rows over them in strips, while the next panels are
// prefetched. A frozen weight is stored as panels already. Any other is packed, and widened, block by block.

#pragma once

#include "few_rows.h"

namespace lastuse {

constexpr int64_t kLevels = 512, kBlockFloats = 32 << 10, kColumns = 512;  // the most in a block of panels
constexpr int64_t kPackedRows = 288, kLooseRows = 1056;                    // the most that pass over a block
constexpr int64_t kThreadedProduct = 1 << 17;

inline bool is_worth_threads(const Weight& weight, const Output& output) {
  return std::max<int64_t>(output.rows, kTileRows) * weight.columns * weight.depth >= kThreadedProduct;
}

// How a product is cut. Each element is summed in one order, however many threads there are.
struct Blocks {
  Blocks(int64_t rows, int64_t columns, int64_t depth, int64_t most_rows, int64_t threads)
      : levels(depth ? even_part(depth, parts(depth, kLevels), kStretch) : 1) {
    down = parts(rows, most_rows);
    across = parts(columns, std::clamp(kBlockFloats / levels / kPanel * kPanel, kPanel, kColumns));
    while (down * across % threads && down * across < 8 * threads)
      ++(rows / down > columns / across || across * kPanel >= columns ? down : across);
    height = even_part(rows, down, kTileRows), width = even_part(columns, across, kPanel);
    down = parts(rows, height), across = parts(columns, width);
  }

  int64_t levels, height, width, down, across;
};

template <typename Input>
void multiply(const Input& input, const Weight& weight, const Output& output) {
  const bool threaded = is_worth_threads(weight, output);
  const Span all_rows{0, output.rows}, all_columns{0, output.columns}, all_levels{0, weight.depth};
  const Blocks blocks(output.rows, output.columns, weight.depth, weight.loose ? kLooseRows : kPackedRows,
                      thread_count(threaded));
  const auto columns_of = [&](int64_t task) {
    return all_columns.part(task % blocks.across * blocks.width, blocks.width);
  };
  const int64_t packed_floats = weight.loose ? blocks.levels * blocks.width : 0;
  for_each_task(blocks.down * blocks.across, threaded, [&](int64_t task) {
    const Span rows = all_rows.part(task / blocks.across * blocks.height, blocks.height),
               columns = columns_of(task);
    float* const packed =
        workspace(packed_floats + kTileRows * blocks.levels + Output::spare_floats(blocks.width));
    float *const gathered = packed + packed_floats, *const spare = gathered + kTileRows * blocks.levels;
    for (int64_t level = 0; level < std::max<int64_t>(weight.depth, 1); level += blocks.levels) {
      const Span levels = all_levels.part(level, blocks.levels);
      const bool is_last = level + blocks.levels >= weight.depth;
      const Panels panels = weight.panels(levels, columns, packed);
      Lookahead ahead = weight.lookahead(all_levels.part(is_last ? 0 : level + blocks.levels, blocks.levels),
                                         columns_of(task + is_last));
      ahead.spread_over(rows.count, panels);
      for_each_strip(rows.count, [&](int64_t first, int64_t count) {
        const Span strip = rows.part(first, count);
        const Target target = level ? output.resume(strip, columns) : output.start(strip, columns, spare);
        multiply_strip(input.read(strip, levels, gathered), count, panels, target, ahead);
        if (is_last) output.finish(strip, columns);
      });
    }
  });
}

inline Tensor product(const Tensor* into, const Tensor& input, const Tensor& matrix, const MaybeTensor& bias,
                      const MaybeTensor& addend, std::string_view activation) {
  const Sizes sizes = input.sizes();
  const Weight weight(matrix, bias);
  require(!sizes.empty() && sizes.back() == weight.depth, "the input's rows do not fit the weight");
  Numbers shape(sizes.begin(), sizes.end()), order;
  shape.back() = weight.columns;
  for (size_t dim = 0; dim < shape.size(); ++dim) order.push_back(dim);
  const Tensor made = result(shape, order, into);
  const Matrix rows(input, order.back());
  const Output output(made, order.back(), bias, addend, activation);
  if (!output.rows) return made;
  if (has_few_rows(rows, weight, output))
    multiply_few_rows(rows, weight, output, is_worth_threads(weight, output));
  else
    multiply(rows, weight, output);
  return made;
}

}  // namespace lastuse
