// First fit: each buffer in turn takes the lowest gap that is free throughout its life.
#pragma once

#include <bit>

#include "problem.h"

namespace lastuse {

struct Extent {
  Offset start, end;
};

// Disjoint extents in rising order. Those that touch are merged, so a tight pile is a single extent.
using Extents = std::vector<Extent>;

// Returns whether `added` covers anything new.
inline bool add_extent(Extents& extents, Extent added) {
  auto first = std::ranges::lower_bound(extents, added.start, {}, &Extent::end);
  if (first == extents.end() || first->start > added.end) {
    extents.insert(first, added);
    return true;
  }
  if (first->start <= added.start && added.end <= first->end) return false;
  auto last = first + 1;
  while (last != extents.end() && last->start <= added.end) ++last;
  *first = {std::min(first->start, added.start), std::max((last - 1)->end, added.end)};
  extents.erase(first + 1, last);
  return true;
}

// The bytes in use, as a segment tree over sections. A life is tiled by a few nodes.
class Occupancy {
 public:
  Occupancy(Index sections, Effort& effort)
      : leaves_(std::bit_ceil(static_cast<std::uint64_t>(sections))),
        throughout_(2 * leaves_),
        sometime_(2 * leaves_),
        effort_(effort) {}

  // Put `buffer` in the lowest gap, or where it is fixed.
  Offset place(const Buffer& buffer) {
    split(buffer.life);
    const Offset offset = buffer.fixed != kNone ? buffer.fixed : lowest_gap(buffer);
    const Extent extent{offset, offset + buffer.size};
    for (Index node : tiles_) {
      add_extent(throughout_[node], extent);
      while (node > 0 && add_extent(sometime_[node], extent)) node /= 2;
    }
    effort_.spend(kNodeWork * (tiles_.size() + above_.size()));
    return offset;
  }

 private:
  static constexpr std::int64_t kNodeWork = 30, kExtentWork = 4;

  // Find the nodes that tile `life`, and their ancestors.
  void split(Stretch life) {
    tiles_.clear();
    above_.clear();
    const Index first = life.first + leaves_, last = life.last + leaves_;
    for (Index left = first, right = last; left < right; left /= 2, right /= 2) {
      if (left % 2) tiles_.push_back(left++);
      if (right % 2) tiles_.push_back(--right);
    }
    for (int depth = 1; leaves_ >> depth; ++depth) {
      const bool cuts_first = first >> depth << depth != first, cuts_last = last >> depth << depth != last;
      if (cuts_first) above_.push_back(first >> depth);
      if (cuts_last && !(cuts_first && first >> depth == last >> depth)) above_.push_back(last >> depth);
    }
  }

  // Step through every list of extents in the way, until none of them pushes the buffer higher.
  Offset lowest_gap(const Buffer& buffer) {
    cursors_.clear();
    for (Index node : tiles_)
      if (!sometime_[node].empty()) cursors_.emplace_back(sometime_[node]);
    for (Index node : above_)
      if (!throughout_[node].empty()) cursors_.emplace_back(throughout_[node]);
    Offset offset = 0;
    std::int64_t steps = 0;
    for (Offset before = kNone; before != offset; steps += cursors_.size()) {
      before = offset;
      for (auto& rest : cursors_)
        for (; !rest.empty() && rest.front().start < offset + buffer.size; rest = rest.subspan(1), ++steps)
          if (rest.front().end > offset) offset = buffer.lowest_from(rest.front().end);
    }
    effort_.spend(kExtentWork * steps);
    return offset;
  }

  Index leaves_;
  std::vector<Extents> throughout_;  // by node: the buffers that it helps to tile
  std::vector<Extents> sometime_;    // by node: the same, with those of all nodes below it
  std::vector<Index> tiles_, above_;
  std::vector<std::span<const Extent>> cursors_;
  Effort& effort_;
};

// `order` lists the fixed buffers first. Returns false if the effort ran out.
inline bool first_fit(const Problem& problem, std::span<const Index> order, Offset* offsets, Effort& effort) {
  Occupancy occupancy(problem.sections, effort);
  for (Index index : order) {
    if (effort.exhausted()) return false;
    offsets[index] = occupancy.place(problem.buffers[index]);
  }
  return true;
}

}  // namespace lastuse
