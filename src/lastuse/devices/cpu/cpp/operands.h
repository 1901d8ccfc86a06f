// The input of a product, and what is done to its result.

#pragma once

#include "functions.h"
#include "weight.h"

namespace lastuse {

// A tensor as a matrix: dimension `along` runs along a row, and the others number the rows.
class Matrix {
 public:
  Matrix(const Tensor& tensor, size_t along) : data_(tensor), step_(tensor.stride(along)) {
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (dim == along || sizes[dim] == 1) continue;
      if (!sizes_.empty() && strides_.back() == sizes[dim] * strides[dim])
        sizes_.back() *= sizes[dim], strides_.back() = strides[dim];
      else
        sizes_.push_back(sizes[dim]), strides_.push_back(strides[dim]);
    }
  }

  Precision precision() const { return data_.precision; }
  bool is_read_in_place(bool paired) const { return data_.is_read_in_place(step_, paired); }

  const float* row(int64_t number, Span columns, float* spare, bool paired = false) const {
    return (data_ + (start(number) + columns.first * step_)).row(step_, columns.count, spare, paired);
  }

  RowPointers read(Span rows, Span columns, float* spare, bool paired = false) const {
    RowPointers found{};
    for (int64_t at = 0; at < rows.count; ++at)
      found[at] = row(rows.first + at, columns, spare + at * (columns.count >> paired), paired);
    return found;
  }

 private:
  int64_t start(int64_t row) const {
    int64_t offset = 0;
    for (int64_t dim = sizes_.size() - 1; dim > 0; row /= sizes_[dim--])
      offset += row % sizes_[dim] * strides_[dim];
    return sizes_.empty() ? offset : offset + row * strides_[0];
  }

  Reals data_;
  int64_t step_;
  Numbers sizes_, strides_;
};

// Columns of a result that is a dense matrix, and what surrounds the product:
// `activation(product + bias + addend)`.
//
// Sums are made in the result itself. In half precision they are `staged` instead, and rounded at the end.
class Output {
 public:
  Output(const Tensor& made, size_t along, const MaybeTensor& bias, const MaybeTensor& addend,
         std::string_view activation)
      : columns(made.size(along)), rows(columns ? made.numel() / columns : 0), data_(made), stride_(columns) {
    require(!addend || addend->sizes().equals(made.sizes()), "the addend does not fit the result");
    require(!bias || (bias->dim() == 1 && bias->size(0) == columns), "the bias does not fit the result");
    if (bias) bias_.emplace(*bias, 0);
    if (addend) addend_.emplace(*addend, along);
    rectifies_ = activation == "relu";
    if (!activation.empty() && !rectifies_) activation_ = &function_called(activation);
    require(!activation_ || activation_->kind == Kind::kUnary, "an activation takes one operand");
  }

  Output part(Span some) const {
    require(0 <= some.first && 0 <= some.count && some.count <= columns - some.first,
            "the weight does not fit the result");
    Output made = *this;
    made.first_ += some.first, made.columns = some.count;
    return made;
  }

  static int64_t spare_floats(int64_t columns) { return (kTileRows + 1) * columns; }
  int64_t staged_floats(int64_t rows, int64_t columns) const {
    return data_.is_single() ? 0 : rows * columns;
  }

  // For the first of the sums that make a strip. The addend may be the result itself.
  Target start(Span strip, Span some, float* staged, float* spare) const {
    Target target = place(strip, some, staged);
    some.first += first_;
    if (bias_) target.bias = bias_->row(0, some, spare);
    if (addend_) target.addend = addend_->read(strip, some, spare + some.count);
    return target;
  }

  Target resume(Span strip, Span some, float* staged) const {
    Target target = place(strip, some, staged);
    target.addend = spaced_rows(target.to, target.stride, strip.count);
    return target;
  }

  // For the last of those sums.
  Target last(Target target) const {
    target.rectifies = rectifies_;
    return target;
  }

  void finish(Span strip, Span some, float* staged) const {
    if (!activation_ && data_.is_single()) return;
    const Target sums = place(strip, some, staged);
    const int64_t runs = sums.stride == some.count ? 1 : strip.count,
                  length = strip.count / runs * some.count;
    for (int64_t run = 0; activation_ && run < runs; ++run)
      activation_->loop(sums.to + run * sums.stride, {sums.to + run * sums.stride, 0, length}, {}, 1, length);
    for (int64_t row = 0; !data_.is_single() && row < strip.count; ++row)
      at(strip.first + row, some.first).write(staged + row * some.count, some.count);
  }

  // Finishes a strip whose sums are whole, and lie `step` apart. `spare` has room for staging too.
  void put(Span strip, Span some, const float* sums, int64_t step, float* spare) const {
    float* const staged = spare + spare_floats(some.count);
    last(start(strip, some, staged, spare)).put(sums, step, strip.count, 0, some.count);
    finish(strip, some, staged);
  }

  static int64_t floats_to_put(int64_t columns) { return spare_floats(columns) + kTileRows * columns; }

  int64_t columns, rows;

 private:
  Reals at(int64_t row, int64_t column) const { return data_ + (row * stride_ + first_ + column); }

  Target place(Span strip, Span some, float* staged) const {
    return data_.is_single() ? Target{at(strip.first, some.first).as<float>(), stride_}
                             : Target{staged, some.count};
  }

  Reals data_;
  int64_t stride_, first_ = 0;
  std::optional<Matrix> bias_, addend_;
  const Function* activation_ = nullptr;
  bool rectifies_;  // in place of an activation, since that is done in registers
};

}  // namespace lastuse
