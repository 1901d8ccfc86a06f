// Vector loops over blocks of rows, by name. Each treats NaN and infinity as ATen's kernel does.

#pragma once

#include <string_view>

#include "maths.h"
#include "reals.h"

namespace lastuse {

// Some rows of floats. A width of 1 broadcasts along a row, and a stride of 0 across rows.
struct Rows {
  const float* data;
  int64_t stride, width;

  const float* row(int64_t index) const { return data + index * stride; }
};

// Writes `count` dense rows of `width`. An elementwise loop may write over an operand.
using Loop = void (*)(float* to, Rows left, Rows right, int64_t count, int64_t width);

template <auto function, bool kLeftMoves, bool kRightMoves>
void map_rows(float* to, Rows left, Rows right, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row, to += width) {
    const float *a = left.row(row), *b = right.row(row);
    const Vector first_a = splat(*a), first_b = splat(*b);
    const auto value = [&](int64_t at, int64_t rest) __attribute__((always_inline)) {
      return function(kLeftMoves ? load(a + at, rest, 1) : first_a,
                      kRightMoves ? load(b + at, rest, 1) : first_b);
    };
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) store(to + at, value(at, kLanes));
    if (at < width) store_part(to + at, value(at, width - at), width - at);
  }
}

// Rows that follow each other in memory are one long row, and so is a single number.
inline bool is_flat(Rows rows, int64_t width) {
  return rows.width == width ? rows.stride == width || (width == 1 && !rows.stride) : !rows.stride;
}

template <auto function>
void binary(float* to, Rows left, Rows right, int64_t count, int64_t width) {
  bool left_moves = left.width == width, right_moves = right.width == width;
  if (is_flat(left, width) && is_flat(right, width) && count > 1)
    left_moves = left.stride, right_moves = right.stride, width *= count, count = 1;
  if (left_moves && right_moves) return map_rows<function, true, true>(to, left, right, count, width);
  if (left_moves) return map_rows<function, true, false>(to, left, right, count, width);
  if (right_moves) return map_rows<function, false, true>(to, left, right, count, width);
  map_rows<function, false, false>(to, left, right, count, width);
}

template <auto function>
void unary(float* to, Rows rows, Rows, int64_t count, int64_t width) {
  if (rows.stride == width) width *= count, count = 1;
  map_rows<function, true, false>(to, rows, rows, count, width);
}

// In double precision, so that the mean of equal numbers is that number, and an offset costs no digits.
inline double sum_of(const float* row, int64_t width) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  Doubles even{}, odd{};
  int64_t at = 0;
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    even += __builtin_convertvector(load(row + at), Doubles);
    odd += __builtin_convertvector(load(row + at + kLanes), Doubles);
  }
  for (; at < width; at += kLanes) even += __builtin_convertvector(load(row + at, width - at), Doubles);
  even += odd;
  double sum = 0;
  UNROLLED (lane, kLanes) sum += even[lane];
  return sum;
}

// Four running sums hide the latency of addition and round less.
inline float dot(const float* a, const float* b, int64_t width) {
  Vector sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes)
    UNROLLED (part, 4)
      sums[part] = fmadd(load(a + at + part * kLanes), load(b + at + part * kLanes), sums[part]);
  for (; at < width; at += kLanes)
    sums[0] = fmadd(load(a + at, width - at), load(b + at, width - at), sums[0]);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline float largest(const float* row, int64_t width) {
  Vector most = splat(-INFINITY);
  Integers nans{};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Vector some = load(row + at, width - at, -INFINITY);
    most = greater(some, most), nans |= some != some;
  }
  float found = most[0];
  UNROLLED (lane, kLanes) found = std::max(found, float(most[lane]));
  return found + sum_lanes(Vector(nans));
}

template <bool kIsMean>
void sum_rows(float* to, Rows rows, Rows, int64_t count, int64_t) {
  for (int64_t row = 0; row < count; ++row)
    to[row] = sum_of(rows.row(row), rows.width) / (kIsMean ? rows.width : 1);
}

inline void dot_rows(float* to, Rows left, Rows right, int64_t count, int64_t) {
  for (int64_t row = 0; row < count; ++row) to[row] = dot(left.row(row), right.row(row), left.width);
}

inline void largest_of_rows(float* to, Rows rows, Rows, int64_t count, int64_t) {
  for (int64_t row = 0; row < count; ++row) to[row] = largest(rows.row(row), rows.width);
}

inline void join_rows(float* to, Rows left, Rows right, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row, to += width) {
    copy_row(to, left.row(row), 1, left.width);
    copy_row(to + left.width, right.row(row), 1, right.width);
  }
}

enum class Kind { kUnary, kBinary, kReduce, kDot, kJoin };

struct Function {
  std::string_view name;
  Kind kind;
  Loop loop;
};

#define UNARY(name, value) {name, Kind::kUnary, unary<[](Vector x, Vector) -> Vector { return value; }>}
#define BINARY(name, value) {name, Kind::kBinary, binary<[](Vector x, Vector y) -> Vector { return value; }>}

const Function kFunctions[] = {
    BINARY("add", x + y),
    BINARY("sub", x - y),
    BINARY("mul", x* y),
    BINARY("div", x / y),
    BINARY("maximum", maximum(x, y)),
    BINARY("minimum", minimum(x, y)),
    UNARY("clone", x),
    UNARY("bfloat16", to_bfloat16(x)),
    UNARY("float16", to_float16(x)),
    UNARY("neg", -x),
    UNARY("abs", magnitude(x)),
    UNARY("relu", greater(Vector{}, x)),
    UNARY("relu6", within_six(x)),
    UNARY("hardsigmoid", within_six(x + 3) * (1 / 6.0f)),
    UNARY("hardswish", x* within_six(x + 3) * (1 / 6.0f)),
    UNARY("sqrt", square_root(x)),
    UNARY("rsqrt", 1 / square_root(x)),
    UNARY("exp", exponential(x)),
    UNARY("log", logarithm(x)),
    UNARY("tanh", hyperbolic_tangent(x)),
    UNARY("sigmoid", 1 / (1 + exponential(-x))),
    UNARY("silu", x / (1 + exponential(-x))),
    UNARY("gelu", gelu(x)),
    UNARY("gelu_tanh", gelu_tanh(x)),
    {"sum", Kind::kReduce, sum_rows<false>},
    {"mean", Kind::kReduce, sum_rows<true>},
    {"amax", Kind::kReduce, largest_of_rows},
    {"dot", Kind::kDot, dot_rows},
    {"cat", Kind::kJoin, join_rows},
};

inline const Function& function_called(std::string_view name) {
  for (const Function& function : kFunctions)
    if (function.name == name) return function;
  refuse("a formula calls an unknown function");
}

}  // namespace lastuse
