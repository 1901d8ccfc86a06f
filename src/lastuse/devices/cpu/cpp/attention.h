// Attention by blocks of keys, with a running softmax.
//
// Everything is transposed, so that each query has a lane. The softmax then never works across a vector,
// and its result is already the panel that the values multiply.

#pragma once

#include "few_queries.h"
#include "product.h"

namespace lastuse {

constexpr int64_t kKeys = kPanel > 16 ? 96 : 192;  // in a block, whose scores stay in the first-level cache
constexpr int64_t kQueryFloats = 24 << 10;         // of a task's queries, which stay in the second

// One number for each query of a panel.
using Lanes = Vector[kTileVectors];

template <typename Change>
INLINE void for_each_vector(float* panel, int64_t rows, const Change& change) {
  for (int64_t row = 0; row < rows; ++row, panel += kPanel)
    UNROLLED (at, kTileVectors) store(panel + at * kLanes, change(load(panel + at * kLanes), row, at));
}

// The state of the softmax for a panel of queries.
struct Softmax {
  void start() {
    for (int at = 0; at < kTileVectors; ++at) peaks[at] = splat(-INFINITY), sums[at] = Vector{};
  }

  // Makes scores into weights, and brings the totals of earlier keys to the same scale.
  void weigh(float* scores, int64_t keys, float* totals, int64_t depth) {
    Lanes most, shift, factors, added;
    UNROLLED (at, kTileVectors) most[at] = peaks[at], added[at] = Vector{};
    for (int64_t key = 0; key < keys; ++key)
      UNROLLED (at, kTileVectors) most[at] = greater(load(scores + key * kPanel + at * kLanes), most[at]);
    UNROLLED (at, kTileVectors) {
      shift[at] = most[at] == -INFINITY ? Vector{} : most[at];
      factors[at] = decay(peaks[at] - shift[at]);
    }
    for_each_vector(scores, keys, [&](Vector score, int64_t, int at) {
      const Vector weight = decay(score - shift[at]);
      added[at] += weight;
      return weight;
    });
    for_each_vector(totals, depth, [&](Vector total, int64_t, int at) { return total * factors[at]; });
    UNROLLED (at, kTileVectors) peaks[at] = most[at], sums[at] = fmadd(sums[at], factors[at], added[at]);
  }

  // A query that sees no key gives zeros, as in ATen.
  void normalise(float* totals, int64_t depth) const {
    Lanes factors;
    UNROLLED (at, kTileVectors) factors[at] = sums[at] == 0 ? Vector{} : 1 / sums[at];
    for_each_vector(totals, depth, [&](Vector total, int64_t, int at) { return total * factors[at]; });
  }

  Lanes peaks, sums;
};

class Attention {
 public:
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
            std::optional<int64_t> offset, float scale, const Tensor& made)
      : heads_(query.size(1)), depth_(query.size(3)), keys_(key.size(2)), offset_(offset), scale_(scale),
        query_(floats(query), query, heads_), key_(floats(key), key, heads_),
        value_(floats(value), value, heads_), made_(writable(made), made, heads_) {
    if (mask && holds(*mask, aoti_torch_dtype_bool()))
      allowed_.emplace(static_cast<const Flag*>(mask->const_data_ptr()), *mask, heads_);
    else if (mask)
      added_.emplace(floats(*mask), *mask, heads_);
  }

  [[gnu::noinline]] void run(int64_t batch, int64_t head, Span rows) const {
    const int64_t panels = parts(rows.count, kPanel), panel_floats = depth_ * kPanel;
    const int64_t state_floats = panels * sizeof(Softmax) / sizeof(float);
    float* const scores = workspace(2 * kKeys * (kPanel + depth_) + 2 * panels * panel_floats + state_floats);
    float *const keys = scores + 2 * kKeys * kPanel, *const values = keys + kKeys * depth_;
    float *const queries = values + kKeys * depth_, *const totals = queries + panels * panel_floats;
    Softmax* const softmax = new (totals + panels * panel_floats) Softmax[panels];
    std::fill_n(queries, 2 * panels * panel_floats, 0.0f);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Span some = rows.part(panel * kPanel, kPanel);
      query_.of(batch, head)
          .at(some.first, 0)
          .transposed()
          .copy(queries + panel * panel_floats, kPanel, depth_, some.count);
      softmax[panel].start();
    }
    for_each_vector(queries, panels * depth_, [&](Vector query, int64_t, int) { return query * scale_; });
    const Span all_keys{0, seen_by(rows)};
    const int64_t step = all_keys.count > 0 ? even_part(all_keys.count, parts(all_keys.count, kKeys), 48) : 1;
    for (int64_t start = 0; start < all_keys.count; start += step) {
      const Span block = all_keys.part(start, step);
      key_.of(batch, head).at(start, 0).copy(keys, depth_, block.count, depth_);
      value_.of(batch, head).at(start, 0).transposed().copy(values, kKeys, depth_, block.count);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Span some = rows.part(panel * kPanel, kPanel);
        const Span seen{start, std::min(block.count, seen_by(some) - start)};
        if (seen.count <= 0) continue;
        float* const total = totals + panel * panel_floats;
        const int64_t lanes = rounded_up(some.count, kLanes);
        times(keys, depth_, seen.count, {queries + panel * panel_floats, 0, depth_, lanes}, scores, false);
        hide(scores, batch, head, some, seen);
        softmax[panel].weigh(scores, seen.count, total, depth_);
        times(values, kKeys, depth_, {scores, 0, seen.count, lanes}, total, true);
      }
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Span some = rows.part(panel * kPanel, kPanel);
      const Grid<float> to = made_.of(batch, head).at(some.first, 0);
      softmax[panel].normalise(totals + panel * panel_floats, depth_);
      Grid<float>{totals + panel * panel_floats, 1, kPanel}.copy(const_cast<float*>(to.data), to.down,
                                                                 some.count, depth_);
    }
  }

 private:
  int64_t seen_by(Span rows) const {
    return offset_ ? std::min(keys_, *offset_ + rows.first + rows.count) : keys_;
  }

  // Rows that lie `stride` apart by one panel, into another.
  static void times(const float* left, int64_t stride, int64_t rows, const Panels& right, float* to,
                    bool adds) {
    Lookahead nothing;
    for_each_strip(rows, [&](int64_t first, int64_t count) {
      Target target{to + first * kPanel, kPanel};
      if (adds) target.addend = spaced_rows(target.to, kPanel, count);
      multiply_strip(spaced_rows(left + first * stride, stride, count), count, right, target, nothing);
    });
  }

  // The scores are followed by as much room for the mask.
  void hide(float* scores, int64_t batch, int64_t head, Span rows, Span keys) const {
    float* const terms = scores + kKeys * kPanel;
    const auto add_mask = [&](const auto& mask) {
      const auto grid = mask.of(batch, head).at(rows.first, keys.first);
      if (grid.down == 0) {
        copy_row(terms, grid.data, grid.along, keys.count);
        return for_each_vector(scores, keys.count,
                               [&](Vector score, int64_t key, int) { return score + terms[key]; });
      }
      grid.transposed().copy(terms, kPanel, keys.count, rows.count);
      for_each_vector(scores, keys.count, [&](Vector score, int64_t key, int at) {
        return score + load(terms + key * kPanel + at * kLanes);
      });
    };
    if (allowed_) add_mask(*allowed_);
    if (added_) add_mask(*added_);
    if (!offset_) return;
    const int64_t own = *offset_ + rows.first - keys.first;  // the last key that the first query sees
    const int64_t open = std::clamp<int64_t>(own + 1, 0, keys.count);
    for_each_vector(scores + open * kPanel, keys.count - open, [&](Vector score, int64_t key, int at) {
      return lane_numbers() >= int32_t(open + key - own - at * kLanes) ? score : splat(-INFINITY);
    });
  }

  int64_t heads_, depth_, keys_;
  std::optional<int64_t> offset_;
  float scale_;
  Heads<float> query_, key_, value_, made_;
  std::optional<Heads<Flag>> allowed_;
  std::optional<Heads<float>> added_;
};

// With an `offset` it is causal, and the first query is at that position among the keys.
inline Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                     std::optional<int64_t> offset, std::optional<double> scale, Sizes order) {
  const bool fit = query.dim() == 4 && key.dim() == 4 && key.sizes().equals(value.sizes()) &&
                   key.size(0) == query.size(0) && key.size(3) == query.size(3);
  require(fit && order.size() == 4 && order[3] == 3, "queries, keys and values do not fit");
  const int64_t heads = query.size(1), queries = query.size(2), depth = query.size(3);
  const int64_t scores[] = {query.size(0), heads, queries, key.size(2)};
  for (int dim = 0; mask && dim < 4; ++dim)
    require(mask->dim() == 4 && (mask->size(dim) == 1 || mask->size(dim) == scores[dim]),
            "the mask does not fit");
  const float factor = scale.value_or(1 / std::sqrt(depth));
  if (const int32_t dtype = aoti_torch_dtype_bfloat16(); holds(query, dtype))
    return attend_few<BFloat16>(query, key, value, mask, offset, factor, order, dtype);
  if (const int32_t dtype = aoti_torch_dtype_float16(); holds(query, dtype))
    return attend_few<Float16>(query, key, value, mask, offset, factor, order, dtype);
  const Tensor made = result(query.sizes(), order, nullptr);
  if (!made.numel()) return made;
  const Attention attention(query, key, value, mask, offset, factor, made);
  const bool threaded = made.numel() * key.size(2) >= kThreadedProduct / 2;
  const int64_t planes = query.size(0) * heads;
  const int64_t wanted =
      std::max(parts(queries * depth, kQueryFloats), parts(2 * thread_count(threaded), planes));
  const int64_t height = even_part(queries, wanted, kPanel), down = parts(queries, height);
  for_each_task(planes * down, threaded, [&](int64_t task) {
    const int64_t first = (down - 1 - task % down) * height;  // the last queries see the most keys
    attention.run(task / down / heads, task / down % heads, Span{0, queries}.part(first, height));
  });
  return made;
}

}  // namespace lastuse
