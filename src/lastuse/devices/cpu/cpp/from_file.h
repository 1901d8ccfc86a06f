// Products of a few rows by a weight that is still in its file.
//
// Each task reads some of the weight's rows into its own cache and uses them there. That is faster than
// mapping them, whose faults cost more than the copy, and it adds next to nothing to the resident set.

#pragma once

#include <unistd.h>

#include <cerrno>

#include "few_rows.h"

namespace lastuse {

constexpr int64_t kReadBytes = 160 << 10;

inline bool read_fully(int descriptor, char* to, int64_t length, int64_t offset) {
  for (int64_t done = 0, count; done < length; done += std::max<int64_t>(count, 0)) {
    count = pread(descriptor, to + done, length - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
  }
  return true;
}

template <typename Element>
bool multiply_from_file(const RowPointers& left, int64_t depth, int descriptor, int64_t offset,
                        const Output& output) {
  const Span strip{0, output.rows}, columns{0, output.columns};
  const int64_t run = depth * sizeof(Element), tasks = rounded_up(parts(columns.count * run, kReadBytes), 2);
  const int64_t width = even_part(columns.count, tasks, kLanes);
  const int64_t read_floats = rounded_up(width * run, kLine) / sizeof(float);
  std::atomic<bool> is_whole = true;
  for_each_task(parts(columns.count, width), columns.count * run > kReadBytes / 2, [&](int64_t task) {
    const Span some = columns.part(task * width, width);
    float* const read = workspace(read_floats + strip.count * width + Output::spare_floats(width));
    if (!read_fully(descriptor, reinterpret_cast<char*>(read), some.count * run, offset + some.first * run)) {
      is_whole = false;
      return;
    }
    float* const sums = read + read_floats;
    const Grid<Element> weight{reinterpret_cast<const Element*>(read), 1, depth};
    sum_few_rows(left, strip.count, weight, depth, some.count, sums, width);
    output.start(strip, some, sums + strip.count * width).put(sums, width, strip.count, 0, some.count);
  });
  return is_whole;
}

// The weight starts at `offset`, with a row for each column of `made`. Returns whether all of it could be read.
inline bool product_from_file(const Tensor& made, const Tensor& input, const MaybeTensor& bias,
                              int64_t descriptor, int64_t offset, std::string_view dtype) {
  require(input.dim() > 0 && made.dim() == input.dim(), "the result does not fit the input");
  require(holds(made, aoti_torch_dtype_float32()) && made.is_contiguous(), "the result is not dense float32");
  const int64_t last = input.dim() - 1, depth = input.size(last);
  const Matrix rows(input, last);
  const Output output(made, last, bias, {}, "");
  require(output.rows * depth == input.numel() && input.numel(), "the result does not fit the input");
  require(output.rows <= kTileRows && rows.has_dense_rows(), "expected a few dense rows");
  require(!bias || (bias->dim() == 1 && bias->size(0) == output.columns), "the bias does not fit the result");
  const RowPointers left = rows.read({0, output.rows}, {0, depth}, nullptr);
  if (dtype == "bfloat16") return multiply_from_file<BFloat16>(left, depth, descriptor, offset, output);
  if (dtype == "float16") return multiply_from_file<Float16>(left, depth, descriptor, offset, output);
  require(dtype == "float32", "a weight has single or half precision");
  return multiply_from_file<float>(left, depth, descriptor, offset, output);
}

}  // namespace lastuse
