// The operands of attention, as a matrix for each head.

#pragma once

#include "common.h"
#include "tiles.h"

namespace lastuse {

// A tensor of shape (batch, heads, rows, columns), in which a size of 1 broadcasts.
template <typename Element>
class Heads {
 public:
  Heads(const Element* data, const Tensor& tensor, int64_t heads) : data_(data) {
    const Sizes sizes = tensor.sizes();
    require(sizes.size() == 4 && sizes[1] && heads % sizes[1] == 0, "bad heads");
    for (int dim = 0; dim < 4; ++dim) strides_[dim] = sizes[dim] == 1 ? 0 : tensor.stride(dim);
    group_ = heads / sizes[1];
  }

  Grid<Element> of(int64_t batch, int64_t head) const {
    return {data_ + batch * strides_[0] + head / group_ * strides_[1], strides_[2], strides_[3]};
  }

 private:
  const Element* data_;
  int64_t strides_[4], group_;
};

}  // namespace lastuse
