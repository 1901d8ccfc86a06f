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

constexpr int64_t kManyQueries = 12;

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

class ManyQueries {
 public:
  ManyQueries(const AttentionCall& call, bool is_paired)
      : call_(call), depth_(call.depth), is_paired_(is_paired) {}

  void run(bool threaded) const {
    const int64_t planes = call_.batches * call_.heads, queries = call_.queries;
    const int64_t wanted =
        std::max(parts(queries * depth_, kQueryFloats), parts(2 * thread_count(threaded), planes));
    const int64_t height = even_part(queries, wanted, kPanel), down = parts(queries, height);
    for_each_task(planes * down, threaded, [&](int64_t task) {
      const int64_t first = (down - 1 - task % down) * height;  // the last queries see the most keys
      attend(task / down / call_.heads, task / down % call_.heads, Span{0, queries}.part(first, height));
    });
  }

 private:
  [[gnu::noinline]] void attend(int64_t batch, int64_t head, Span rows) const {
    const int64_t panels = parts(rows.count, kPanel), panel_floats = depth_ * kPanel,
                  levels = depth_ >> is_paired_;
    const int64_t state_floats = panels * sizeof(Softmax) / sizeof(float);
    float* const scores = workspace(2 * kKeys * (kPanel + depth_) + 2 * panels * panel_floats + state_floats);
    float *const keys = scores + 2 * kKeys * kPanel, *const values = keys + kKeys * depth_;
    float *const queries = values + kKeys * depth_, *const totals = queries + panels * panel_floats;
    Softmax* const softmax = new (totals + panels * panel_floats) Softmax[panels];
    std::fill_n(queries, 2 * panels * panel_floats, 0.0f);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Span some = rows.part(panel * kPanel, kPanel);
      const Plane query = call_.query.of(batch, head).at(some.first, 0).transposed();
      query.copy(queries + panel * panel_floats, kPanel, depth_, some.count, is_paired_);
      softmax[panel].start();
    }
    if (!is_paired_) scale(queries, panels * depth_);
    const Span all_keys{0, call_.seen_by(rows)};
    const int64_t step = all_keys.count > 0 ? even_part(all_keys.count, parts(all_keys.count, kKeys), 48) : 1;
    for (int64_t start = 0; start < all_keys.count; start += step) {
      const Span block = all_keys.part(start, step);
      gather(call_.key.of(batch, head).at(start, 0), call_.value.of(batch, head).at(start, 0), block.count,
             keys, values);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Span some = rows.part(panel * kPanel, kPanel);
        const Span seen{start, std::min(block.count, call_.seen_by(some) - start)};
        if (seen.count <= 0) continue;
        float* const total = totals + panel * panel_floats;
        const int64_t lanes = rounded_up(some.count, kLanes);
        times(keys, levels, seen.count, {queries + panel * panel_floats, 0, levels, lanes, is_paired_},
              scores, false);
        if (is_paired_) scale(scores, seen.count);
        hide(scores, batch, head, some, seen);
        softmax[panel].weigh(scores, seen.count, total, depth_);
        const int64_t weights = is_paired_ ? pair_rows(scores, seen.count) : seen.count;
        times(values, kKeys, depth_, {scores, 0, weights, lanes, is_paired_}, total, true);
      }
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Span some = rows.part(panel * kPanel, kPanel);
      const Softmax& state = softmax[panel];
      state.normalise(totals + panel * panel_floats, depth_);
      Grid<float>{totals + panel * panel_floats, 1, kPanel}.copy(keys, depth_, some.count, depth_);
      for (int64_t row = 0; row < some.count; ++row)
        call_.put(batch, head, some.first + row, keys + row * depth_, state.peaks[row / kLanes][row % kLanes],
                  state.sums[row / kLanes][row % kLanes]);
    }
  }

  // Copies a block's keys as rows, and its values as columns. Values are paired across keys.
  void gather(Plane key, Plane value, int64_t count, float* keys, float* values) const {
    if (is_paired_) {
      value.copy(keys, depth_, count, depth_, true);
      Grid<float>{keys, 1, depth_}.copy(values, kKeys, depth_, parts(count, 2));
    } else {
      value.transposed().copy(values, kKeys, depth_, count);
    }
    for (int64_t row = 0; row < count; ++row)
      key.at(row, 0).data.copy(keys + row * (depth_ >> is_paired_), key.along, depth_, is_paired_);
  }

  void scale(float* panel, int64_t rows) const {
    const float factor = call_.scale;
    for_each_vector(panel, rows, [&](Vector some, int64_t, int) { return some * factor; });
  }

  // Makes each two rows of weights into one of pairs, and returns how many there are then.
  static int64_t pair_rows(float* weights, int64_t rows) {
    if (rows % 2) std::fill_n(weights + rows * kPanel, kPanel, 0.0f);
    for_each_vector(weights, parts(rows, 2), [&](Vector, int64_t row, int at) {
      const float* const first = weights + 2 * row * kPanel + at * kLanes;
      return paired(load(first), load(first + kPanel));
    });
    return parts(rows, 2);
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
    if (call_.mask)
      add_mask(scores, call_.mask->of(batch, head).at(rows.first, keys.first), rows.count, keys.count);
    if (!call_.offset) return;
    const int64_t own = *call_.offset + rows.first - keys.first;  // the last key that the first query sees
    const int64_t open = std::clamp<int64_t>(own + 1, 0, keys.count);
    for_each_vector(scores + open * kPanel, keys.count - open, [&](Vector score, int64_t key, int at) {
      return lane_numbers() >= int32_t(open + key - own - at * kLanes) ? score : splat(-INFINITY);
    });
  }

  static void add_mask(float* scores, Plane mask, int64_t rows, int64_t keys) {
    float* const terms = scores + kKeys * kPanel;
    if (mask.down == 0) {
      mask.data.copy(terms, mask.along, keys);
      return for_each_vector(scores, keys,
                             [&](Vector score, int64_t key, int) { return score + terms[key]; });
    }
    mask.transposed().copy(terms, kPanel, keys, rows);
    for_each_vector(scores, keys, [&](Vector score, int64_t key, int at) {
      return score + load(terms + key * kPanel + at * kLanes);
    });
  }

  const AttentionCall& call_;
  int64_t depth_;
  bool is_paired_;
};

// As `attend`. It also fills `totals`, of shape (batch, heads, queries), as `AttentionCall` describes.
inline Tensor attend_totalling(const MaybeTensor& totals, const Tensor& query, const Tensor& key,
                               const Tensor& value, const MaybeTensor& mask, std::optional<int64_t> offset,
                               std::optional<double> scale, Sizes order) {
  const bool fit = query.dim() == 4 && key.dim() == 4 && key.sizes().equals(value.sizes()) &&
                   key.size(0) == query.size(0) && key.size(3) == query.size(3);
  require(fit && order.size() == 4 && order[3] == 3, "queries, keys and values do not fit");
  const int64_t queries = query.size(2), depth = query.size(3);
  const int64_t scores[] = {query.size(0), query.size(1), queries, key.size(2)};
  for (int dim = 0; mask && dim < 4; ++dim)
    require(mask->dim() == 4 && (mask->size(dim) == 1 || mask->size(dim) == scores[dim]),
            "the mask does not fit");
  require(!totals || (Reals(*totals).is_single() && totals->is_contiguous() &&
                      totals->sizes().equals(Sizes(scores, 3))),
          "the totals do not fit");
  const Precision precision = precision_of(query);
  require(precision_of(key) == precision && precision_of(value) == precision,
          "an operand of attention has another dtype");
  const Tensor made = result(query.sizes(), order, nullptr, dtype_of(precision));
  if (!made.numel()) return made;
  const AttentionCall call(query, key, value, mask, offset, scale.value_or(1 / std::sqrt(depth)), made,
                           totals ? Reals(*totals).as<float>() : nullptr);
  const bool threaded = made.numel() * call.keys >= kThreadedProduct / 2;
  if (queries < kManyQueries)
    FewQueries(call).run(threaded);
  else
    ManyQueries(call, kHasPairs && precision == Precision::kBFloat16 && depth % 2 == 0).run(threaded);
  return made;
}

// With an `offset` it is causal, and the first query is at that position among the keys.
inline Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                     std::optional<int64_t> offset, std::optional<double> scale, Sizes order) {
  return attend_totalling({}, query, key, value, mask, offset, scale, order);
}

}  // namespace lastuse
