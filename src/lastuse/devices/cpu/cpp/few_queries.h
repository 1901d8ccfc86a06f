// Attention of a few queries in half precision, which reads the cache where it lies.

#pragma once

#include "common.h"
#include "encoded.h"
#include "heads.h"
#include "maths.h"

namespace lastuse {

template <typename Element>
INLINE Vector load_along(const Grid<Element>& row, int64_t at, int64_t length) {
  if (row.along == 1 && at + kLanes <= length) return load(row.data + at);
  return load_spaced(row.data + at * row.along, row.along, length - at);
}

template <typename Element>
class FewQueries {
 public:
  FewQueries(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
             int32_t dtype)
      : depth_(query.size(3)),
        query_(heads_of<Element>(query, query, dtype)),
        key_(heads_of<Element>(key, query, dtype)),
        value_(heads_of<Element>(value, query, dtype)) {
    if (!mask) return;
    if (holds(*mask, dtype))
      mask_.emplace(heads_of<Element>(*mask, query, dtype));
    else if (holds(*mask, aoti_torch_dtype_bool()))
      mask_.emplace(heads_of<Flag>(*mask, query, aoti_torch_dtype_bool()));
    else
      mask_.emplace(heads_of<float>(*mask, query, aoti_torch_dtype_float32()));
  }

  // The result for one query, which sees the first `keys`. It lies in this thread's workspace.
  const float* attend(int64_t batch, int64_t head, int64_t row, int64_t keys, float scale) const {
    const int64_t width = rounded_up(depth_, kLanes);
    float *const query = workspace(2 * width + rounded_up(keys, kLanes)), *const total = query + width;
    float* const scores = total + width;
    const Grid<Element> key = key_.of(batch, head), value = value_.of(batch, head);
    for (int64_t at = 0; at < width; at += kLanes)
      store(query + at, scale * load_along(query_.of(batch, head).at(row, 0), at, depth_));
    for (int64_t number = 0; number < keys; ++number) {
      Vector sum{};
      for (int64_t at = 0; at < width; at += kLanes)
        sum = fmadd(load(query + at), load_along(key.at(number, 0), at, depth_), sum);
      scores[number] = sum_lanes(sum);
    }
    const auto add_mask = [&](const auto& mask) {
      for (int64_t at = 0; at < keys; at += kLanes)
        store(scores + at, load(scores + at) + load_along(mask.of(batch, head).at(row, 0), at, keys));
    };
    if (mask_) std::visit(add_mask, *mask_);
    const float sum = weigh(scores, keys),
                factor = sum == 0 ? 0 : 1 / sum;  // zeros if it sees no key, as in ATen
    for (int64_t at = 0; at < width; at += kChains * kLanes) {
      Vector sums[kChains] = {};
      for (int64_t number = 0; number < keys; ++number)
        UNROLLED (chain, kChains)
          if (const int64_t from = at + chain * kLanes; from < width)
            sums[chain] =
                fmadd(splat(scores[number]), load_along(value.at(number, 0), from, depth_), sums[chain]);
      UNROLLED (chain, kChains)
        if (at + chain * kLanes < width) store(total + at + chain * kLanes, factor * sums[chain]);
    }
    return total;
  }

 private:
  static constexpr int kChains = 4;

  template <typename Own>
  static Heads<Own> heads_of(const Tensor& tensor, const Tensor& query, int32_t dtype) {
    require(holds(tensor, dtype), "an operand of attention has another dtype");
    return {static_cast<const Own*>(tensor.const_data_ptr()), tensor, query.size(1)};
  }

  // Makes scores into weights of at most 1, and returns their sum.
  static float weigh(float* scores, int64_t count) {
    float peak = -INFINITY;
    for (int64_t at = 0; at < count; ++at) peak = std::max(peak, scores[at]);
    Vector sums{};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vector weights = decay(load(scores + at, count - at, -INFINITY) - (peak == -INFINITY ? 0 : peak));
      store(scores + at, weights), sums += weights;
    }
    return sum_lanes(sums);
  }

  int64_t depth_;
  Heads<Element> query_, key_, value_;
  std::optional<std::variant<Heads<Element>, Heads<Flag>, Heads<float>>> mask_;
};

template <typename Element>
Tensor attend_few(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                  std::optional<int64_t> offset, float scale, Sizes order, int32_t dtype) {
  const Tensor made = result(query.sizes(), order, nullptr, dtype);
  if (!made.numel()) return made;
  const FewQueries<Element> attention(query, key, value, mask, dtype);
  const Reals results(made);
  const int64_t heads = query.size(1), queries = query.size(2), depth = query.size(3), keys = key.size(2);
  const int64_t strides[] = {made.stride(0), made.stride(1), made.stride(2)};
  for_each_task(query.size(0) * heads, made.numel() * keys >= 1 << 15, [&](int64_t task) {
    const int64_t batch = task / heads, head = task % heads;
    for (int64_t row = 0; row < queries; ++row) {
      const int64_t seen = offset ? std::clamp<int64_t>(*offset + row + 1, 0, keys) : keys;
      const int64_t place = batch * strides[0] + head * strides[1] + row * strides[2];
      results.write({place, depth}, attention.attend(batch, head, row, seen, scale));
    }
  });
  return made;
}

}  // namespace lastuse
