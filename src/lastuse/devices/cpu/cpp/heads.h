// The operands of attention, as a matrix for each head.

#pragma once

#include "reals.h"

namespace lastuse {

// A tensor of shape (batch, heads, rows, columns), in which a size of 1 broadcasts.
class Heads {
 public:
  Heads(const Tensor& tensor, int64_t heads, bool may_be_flag = false) : data_(tensor, may_be_flag) {
    const Sizes sizes = tensor.sizes();
    require(sizes.size() == 4 && sizes[1] && heads % sizes[1] == 0, "bad heads");
    for (int dim = 0; dim < 4; ++dim) strides_[dim] = sizes[dim] == 1 ? 0 : tensor.stride(dim);
    group_ = heads / sizes[1];
  }

  Plane of(int64_t batch, int64_t head) const {
    return {data_ + (batch * strides_[0] + head / group_ * strides_[1]), strides_[2], strides_[3]};
  }

  int64_t group() const { return group_; }       // the query heads that share each of its own
  int64_t apart() const { return strides_[1]; }  // from one of its own to the next

 private:
  Reals data_;
  int64_t strides_[4], group_;
};

// One call of attention. With an `offset` it is causal, and the first query is at that position among the
// keys.
struct AttentionCall {
  AttentionCall(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                std::optional<int64_t> offset, float scale, const Tensor& made, float* totals)
      : batches(query.size(0)),
        heads(query.size(1)),
        queries(query.size(2)),
        depth(query.size(3)),
        keys(key.size(2)),
        offset(offset),
        scale(scale),
        query(query, heads),
        key(key, heads),
        value(value, heads),
        made(made, heads),
        totals(totals) {
    if (mask) this->mask.emplace(*mask, heads, true);
  }

  // The keys that some queries see between them.
  int64_t seen_by(Span rows) const {
    return offset ? std::min(keys, *offset + rows.first + rows.count) : keys;
  }

  // Takes one query's result, and the largest of its scores with the sum of their weights.
  void put(int64_t batch, int64_t head, int64_t row, const float* result, float peak, float sum) const {
    made.of(batch, head).at(row, 0).data.write(result, depth);
    if (totals) totals[(batch * heads + head) * queries + row] = peak + std::log(sum);
  }

  int64_t batches, heads, queries, depth, keys;
  std::optional<int64_t> offset;
  float scale;
  Heads query, key, value, made;
  std::optional<Heads> mask;
  float* totals;  // the logarithm of each query's sum of exponentials, if that is wanted
};

}  // namespace lastuse
