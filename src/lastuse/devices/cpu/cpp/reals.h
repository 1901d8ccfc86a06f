// Numbers in memory whose precision is known only when a kernel runs. Kernels compute in single precision.

#pragma once

#include <torch/headeronly/util/Half.h>

#include "common.h"
#include "copies.h"

namespace lastuse {

enum class Precision { kSingle, kBFloat16, kFloat16, kFlag };

inline Precision precision_of(const Tensor& tensor, bool may_be_flag = false) {
  if (holds(tensor, aoti_torch_dtype_float32())) return Precision::kSingle;
  if (holds(tensor, aoti_torch_dtype_bfloat16())) return Precision::kBFloat16;
  if (holds(tensor, aoti_torch_dtype_float16())) return Precision::kFloat16;
  require(may_be_flag && holds(tensor, aoti_torch_dtype_bool()), "expected floats on the CPU");
  return Precision::kFlag;
}

inline int32_t dtype_of(Precision precision) {
  if (precision == Precision::kSingle) return aoti_torch_dtype_float32();
  return precision == Precision::kBFloat16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float16();
}

INLINE void store(BFloat16* to, Vector vector) {
  const Halves halves = __builtin_convertvector(Bits(to_bfloat16(vector)) >> 16, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE void store(Float16* to, Vector vector) {
#ifdef X86
  const auto halves = X86(cvtps_ph)(vector, _MM_FROUND_TO_NEAREST_INT);
#else
  Halves halves;
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = c10::Half(vector[lane]).x;
#endif
  std::memcpy(to, &halves, sizeof halves);
}

INLINE Vector to_float16(Vector vector) {
  Float16 halves[kLanes];
  store(halves, vector);
  return load(halves);
}

// A pointer to such numbers.
struct Reals {
  Reals(const void* data, Precision precision) : data(static_cast<const char*>(data)), precision(precision) {}
  explicit Reals(const Tensor& tensor, bool may_be_flag = false)
      : Reals(tensor.const_data_ptr(), precision_of(tensor, may_be_flag)) {}

  bool is_single() const { return precision == Precision::kSingle; }
  int64_t bytes() const { return is_single() ? 4 : precision == Precision::kFlag ? 1 : 2; }
  Reals operator+(int64_t count) const { return {data + count * bytes(), precision}; }

  template <typename Element = float>
  Element* as() const {
    return reinterpret_cast<Element*>(const_cast<char*>(data));
  }

  // Calls `use` with the typed pointer. It is not for flags.
  INLINE void visit(const auto& use) const {
    if (is_single()) return use(as<float>());
    precision == Precision::kBFloat16 ? use(as<BFloat16>()) : use(as<Float16>());
  }

  // Copies elements that lie `step` apart into a dense row: widened, or as they are if they are `paired`.
  void copy(float* to, int64_t step, int64_t count, bool paired = false) const {
    if (precision == Precision::kFlag) return copy_row(to, as<Flag>(), step, count);
    if (!paired) return visit([&](const auto* from) { copy_row(to, from, step, count); });
    if (step == 1) return copy_row(to, as<float>(), 1, count / 2);
    for (int64_t at = 0; at < count; ++at)
      std::memcpy(reinterpret_cast<char*>(to) + 2 * at, data + 2 * at * step, 2);
  }

  bool is_read_in_place(int64_t step, bool paired = false) const {
    return step == 1 && (paired || is_single());
  }

  // Such a row, which is made in `spare` unless it exists.
  const float* row(int64_t step, int64_t count, float* spare, bool paired = false) const {
    if (is_read_in_place(step, paired)) return as<float>();
    copy(spare, step, count, paired);
    return spare;
  }

  // Rounds floats into a dense row.
  [[gnu::noinline]] void write(const float* from, int64_t count) const {
    visit([&]<typename Element>(Element* to) {
      int64_t at = 0;
      for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
      if (at == count) return;
      Element rest[kLanes];
      store(rest, load(from + at, count - at));
      std::copy_n(rest, count - at, to + at);
    });
  }

  const char* data;
  Precision precision;
};

// A `Grid` of such numbers.
struct Plane {
  Reals data;
  int64_t down, along;

  Plane at(int64_t row, int64_t column) const { return {data + (row * down + column * along), down, along}; }
  Plane transposed() const { return {data, along, down}; }

  INLINE void visit(const auto& use) const {
    data.visit([&]<typename Element>(const Element* first) { use(Grid<Element>{first, down, along}); });
  }

  // If `paired`, each two rows of bfloat16 become one of pairs. An odd last row is paired with zeros.
  [[gnu::noinline]] void copy(float* to, int64_t stride, int64_t rows, int64_t columns,
                              bool paired = false) const {
    if (paired) return copy_pairs(to, stride, rows, columns);
    if (data.precision == Precision::kFlag)
      return Grid<Flag>{data.as<Flag>(), down, along}.copy(to, stride, rows, columns);
    visit([&](const auto& grid) { grid.copy(to, stride, rows, columns); });
  }

 private:
  void copy_pairs(float* to, int64_t stride, int64_t rows, int64_t columns) const {
    if (down == 1 && along % 2 == 0 && rows % 2 == 0)
      return Grid<float>{data.as<float>(), 1, along / 2}.copy(to, stride, rows / 2, columns);
    for (int64_t row = 0; row < rows; row += 2, to += stride) {
      const BFloat16* const first = at(row, 0).data.as<BFloat16>();
      for (int64_t column = 0; column < columns; column += kLanes) {
        const Vector low = load_along(first, along, column, columns);
        const Vector high = row + 1 < rows ? load_along(first + down, along, column, columns) : Vector{};
        store(to + column, Vector(Bits(low) >> 16 | Bits(high)), columns - column);
      }
    }
  }
};

}  // namespace lastuse
