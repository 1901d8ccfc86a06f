// Attention of a few queries, which reads the cache where it lies, at the speed of memory.
//
// A task takes a stretch of the keys, a vector's worth at a time, and goes through its heads for each. So it
// reads in order whether heads or positions are outermost in memory. The stretches' results are then merged.

#pragma once

#include "heads.h"
#include "maths.h"
#include "tiles.h"

namespace lastuse {

class FewQueries {
 public:
  explicit FewQueries(const AttentionCall& call)
      : call_(call), width_(rounded_up(call.depth, kLanes)), state_floats_(width_ + 2 * kLanes) {}

  // How it is cut does not depend on the number of threads, and so neither does the result.
  void run(bool threaded) const {
    const int64_t rows = call_.heads * call_.queries,
                  keys = std::max<int64_t>(call_.seen_by({0, call_.queries}), 0);
    const int64_t room = kMostStateFloats / (call_.batches * rows * state_floats_);
    const int64_t wanted =
        std::max<int64_t>(std::min({parts(kTasks, call_.batches), keys / kShortest, room}), 1);
    const int64_t length = std::max(even_part(keys, wanted, kLanes), kLanes);
    const int64_t stretches = std::max<int64_t>(parts(keys, length), 1);
    const int64_t groups = std::max(parts(2 * thread_count(threaded), call_.batches * stretches),
                                    parts(rows * state_floats_, kTaskFloats));
    const int64_t height = parts(call_.heads, groups), down = parts(call_.heads, height);
    const int64_t apart = call_.batches * rows * state_floats_;
    float* const all = stretches > 1 ? workspace<Shared>(stretches * apart) : nullptr;
    for_each_task(call_.batches * down * stretches, threaded, [&](int64_t task) {
      const int64_t batch = task / stretches / down, stretch = task % stretches;
      const Span heads = Span{0, call_.heads}.part(task / stretches % down * height, height);
      const int64_t count = heads.count * call_.queries;
      float* const queries = workspace(count * (width_ + state_floats_));
      float* const states =
          all ? all + stretch * apart + (batch * rows + heads.first * call_.queries) * state_floats_
              : queries + count * width_;
      attend(batch, heads, Span{0, keys}.part(stretch * length, length), queries, states);
      if (!all) finish(batch, heads, states, 1, 0);
    });
    for (int64_t batch = 0; all && batch < call_.batches; ++batch)
      finish(batch, {0, call_.heads}, all + batch * rows * state_floats_, stretches, apart);
  }

 private:
  static constexpr int64_t kTasks = 8, kShortest = 64, kMostStateFloats = 128 << 10, kTaskFloats = 32 << 10;
  static constexpr int kChains = 4;

  // The state of a query's softmax is its total of values, then a vector of its peak, and one of sums.
  float* peak_of(float* state) const { return state + width_; }
  float* sums_of(float* state) const { return state + width_ + kLanes; }

  void attend(int64_t batch, Span heads, Span keys, float* queries, float* states) const {
    const int64_t count = heads.count * call_.queries;
    std::fill_n(queries, count * width_, 0.0f), std::fill_n(states, count * state_floats_, 0.0f);
    for (int64_t at = 0; at < count; ++at) {
      const Plane query = call_.query.of(batch, heads.first + at / call_.queries).at(at % call_.queries, 0);
      query.data.copy(queries + at * width_, query.along, call_.depth);
      store(peak_of(states + at * state_floats_), splat(-INFINITY));
    }
    for (int64_t start = 0; start < keys.count; start += kLanes) {
      const Span block = keys.part(start, kLanes), next = keys.part(start + kLanes, kLanes);
      Lookahead next_keys = lookahead(call_.key, batch, heads, next);
      Lookahead next_values = lookahead(call_.value, batch, heads, next);
      for (int64_t head = heads.first, at = 0; head < heads.first + heads.count; ++head) {
        const Plane key = call_.key.of(batch, head).at(block.first, 0);
        const Plane value = call_.value.of(batch, head).at(block.first, 0);
        const int64_t share = parts(kLanes * call_.depth * key.data.bytes(), call_.key.group() * call_.queries);
        for (int64_t row = 0; row < call_.queries; ++row, ++at) {
          const int64_t seen = std::min(block.count, call_.seen_by({row, 1}) - block.first);
          if (seen <= 0) continue;
          Vector scores;
          next_keys.ask(share);
          key.visit(
              [&](const auto& grid) { scores = call_.scale * score(queries + at * width_, grid, seen); });
          if (call_.mask) scores += mask_terms(call_.mask->of(batch, head).at(row, block.first), seen);
          scores = lane_numbers() < int32_t(seen) ? scores : splat(-INFINITY);
          next_values.ask(share);
          value.visit([&](const auto& grid) { add(states + at * state_floats_, scores, grid, seen); });
        }
      }
    }
  }

  static Vector mask_terms(Plane mask, int64_t count) {
    float terms[kLanes] = {};
    mask.data.copy(terms, mask.along, count);
    return load(terms);
  }

  template <typename Element>
  bool is_regular(Grid<Element> rows, int64_t count) const {
    return rows.along == 1 && count == kLanes && width_ == call_.depth;
  }

  // The bytes of some heads at some positions, in their order in memory, which is the quickest to read.
  Lookahead lookahead(const Heads& all, int64_t batch, Span heads, Span keys) const {
    const Plane first = all.of(batch, heads.first).at(keys.first, 0);
    const int64_t size = first.data.bytes(), row = call_.depth * size, down = first.down * size;
    const int64_t count = (heads.first + heads.count - 1) / all.group() - heads.first / all.group() + 1;
    if (keys.count <= 0 || first.along != 1) return {};
    if (down == row) return {first.data.data, count, keys.count * row, all.apart() * size};
    if (count == 1 || all.apart() == call_.depth) return {first.data.data, keys.count, count * row, down};
    return {};
  }

  template <typename Element>
  [[gnu::noinline]] Vector score(const float* query, Grid<Element> keys, int64_t count) const {
    Vector sums[kLanes] = {};
    if (is_regular(keys, count)) {
      for (int64_t at = 0; at < width_; at += kLanes) {
        const Vector some = load(query + at);
        UNROLLED (key, kLanes) sums[key] = fmadd(some, load(keys.data + key * keys.down + at), sums[key]);
      }
      return sum_each(sums);
    }
    float each[kLanes] = {};
    for (int64_t key = 0; key < count; ++key) {
      Vector sum{};
      for (int64_t at = 0; at < width_; at += kLanes)
        sum = fmadd(load(query + at), load_along(keys.at(key, 0).data, keys.along, at, call_.depth), sum);
      each[key] = sum_lanes(sum);
    }
    return load(each);
  }

  template <typename Element>
  [[gnu::noinline]] void add(float* state, Vector scores, Grid<Element> values, int64_t count) const {
    const Vector before = load(peak_of(state)), peak = greater(greatest_lane(scores), before);
    const Vector shift = peak == -INFINITY ? Vector{} : peak, factor = decay(before - shift);
    float weights[kLanes];
    store(weights, decay(scores - shift));
    store(peak_of(state), peak), store(sums_of(state), fmadd(load(sums_of(state)), factor, load(weights)));
    int64_t at = 0;
    for (; is_regular(values, count) && at + kChains * kLanes <= width_; at += kChains * kLanes) {
      Vector totals[kChains];
      UNROLLED (chain, kChains) totals[chain] = factor * load(state + at + chain * kLanes);
      const Element* from = values.data + at;
      for (int key = 0; key < kLanes; ++key, from += values.down)
        UNROLLED (chain, kChains)
          totals[chain] = fmadd(splat(weights[key]), load(from + chain * kLanes), totals[chain]);
      UNROLLED (chain, kChains) store(state + at + chain * kLanes, totals[chain]);
    }
    for (; at < width_; at += kLanes) {
      Vector total = factor * load(state + at);
      for (int64_t key = 0; key < count; ++key)
        total = fmadd(splat(weights[key]), load_along(values.at(key, 0).data, values.along, at, call_.depth),
                      total);
      store(state + at, total);
    }
  }

  // Merges the states of `stretches` that lie `apart`. A query that sees no key gives zeros, as in ATen.
  void finish(int64_t batch, Span heads, float* state, int64_t stretches, int64_t apart) const {
    for (int64_t at = 0; at < heads.count * call_.queries; ++at, state += state_floats_) {
      float peak = -INFINITY, sum = 0, factors[kTasks];
      for (int64_t other = 0; other < stretches; ++other)
        peak = std::max(peak, *peak_of(state + other * apart));
      for (int64_t other = 0; other < stretches; ++other) {
        factors[other] = peak == -INFINITY ? 1 : decay(splat(*peak_of(state + other * apart) - peak))[0];
        sum += factors[other] * sum_lanes(load(sums_of(state + other * apart)));
      }
      for (int64_t column = 0; column < width_; column += kLanes) {
        Vector total{};
        for (int64_t other = 0; other < stretches; ++other)
          total += factors[other] * load(state + other * apart + column);
        store(state + column, total * (sum == 0 ? 0 : 1 / sum));
      }
      call_.put(batch, heads.first + at / call_.queries, at % call_.queries, state, peak, sum);
    }
  }

  const AttentionCall& call_;
  int64_t width_, state_floats_;
};

}  // namespace lastuse
