// Fill from the bottom up: the lowest ledge of the skyline takes the first buffer in order whose life it
// holds, and a ledge that holds none is raised to its lower neighbour.
#pragma once

#include <queue>

#include "problem.h"

namespace lastuse {

// The buffers yet to be placed, as a k-d tree over (first, last). The middle of a range is its root.
class Waiting {
 public:
  Waiting(const Problem& problem, std::span<const Index> order, Effort& effort) : effort_(effort) {
    for (Index rank = 0; rank < std::ssize(order); ++rank)
      if (const Buffer& buffer = problem.buffers[order[rank]]; buffer.fixed == kNone)
        nodes_.push_back({.life = buffer.life, .rank = rank});
    build(0, std::ssize(nodes_), true);
  }

  bool empty() const { return nodes_.empty() || nodes_[nodes_.size() / 2].best_rank == kTaken; }

  // Remove the first buffer in order that lives within `stretch`. Returns its rank, or kNone.
  Index take(Stretch stretch) {
    Choice choice;
    find(0, std::ssize(nodes_), stretch, choice);
    if (choice.node == kNone) return kNone;
    remove(0, std::ssize(nodes_), choice.node);
    return choice.rank;
  }

 private:
  static constexpr Index kTaken = std::numeric_limits<Index>::max();
  static constexpr std::int64_t kNodeWork = 18;

  struct Node {
    Stretch life;
    Index rank;
    Index best_rank = 0, latest_first = 0, earliest_last = 0;  // of what waits in its subtree
  };
  struct Choice {
    Index node = kNone, rank = kTaken;
  };

  void build(Index begin, Index end, bool by_first) {
    if (begin == end) return;
    const Index middle = (begin + end) / 2;
    const auto key = [&](const Node& node) {
      return std::pair(by_first ? node.life.first : node.life.last, node.rank);
    };
    std::ranges::nth_element(nodes_.begin() + begin, nodes_.begin() + middle, nodes_.begin() + end, {}, key);
    build(begin, middle, !by_first);
    build(middle + 1, end, !by_first);
    summarize(begin, end);
  }

  void summarize(Index begin, Index end) {
    const Index middle = (begin + end) / 2;
    Node& node = nodes_[middle];
    node.best_rank = node.rank;
    node.latest_first = node.rank == kTaken ? kNone : node.life.first;
    node.earliest_last = node.rank == kTaken ? kTaken : node.life.last;
    for (Stretch half : {Stretch{begin, middle}, Stretch{middle + 1, end}}) {
      if (half.length() == 0) continue;
      const Node& child = nodes_[(half.first + half.last) / 2];
      node.best_rank = std::min(node.best_rank, child.best_rank);
      node.latest_first = std::max(node.latest_first, child.latest_first);
      node.earliest_last = std::min(node.earliest_last, child.earliest_last);
    }
    effort_.spend(kNodeWork);
  }

  Index best_rank(Index begin, Index end) const {
    return begin == end ? kTaken : nodes_[(begin + end) / 2].best_rank;
  }

  void find(Index begin, Index end, Stretch stretch, Choice& choice) {
    if (best_rank(begin, end) >= choice.rank) return;
    const Index middle = (begin + end) / 2;
    const Node& node = nodes_[middle];
    effort_.spend(kNodeWork);
    if (node.latest_first < stretch.first || node.earliest_last > stretch.last) return;
    if (node.rank < choice.rank && stretch.holds(node.life)) choice = {middle, node.rank};
    const bool left_first = best_rank(begin, middle) < best_rank(middle + 1, end);
    if (left_first) find(begin, middle, stretch, choice);
    find(middle + 1, end, stretch, choice);
    if (!left_first) find(begin, middle, stretch, choice);
  }

  void remove(Index begin, Index end, Index node) {
    const Index middle = (begin + end) / 2;
    if (node < middle) remove(begin, middle, node);
    if (node > middle) remove(middle + 1, end, node);
    if (node == middle) nodes_[node].rank = kTaken;
    summarize(begin, end);
  }

  std::vector<Node> nodes_;
  Effort& effort_;
};

// The top of what is placed, as ledges: the longest stretches of one level.
class Skyline {
 public:
  struct Ledge {
    Stretch stretch;
    Offset level;
  };

  Skyline(Index sections, Offset level) : starting_(sections + 1, kNoLedge), ending_(sections + 1, kNoLedge) {
    add({{0, sections}, level});
  }

  Ledge remove_lowest() {
    for (;;) {
      const auto [level, first] = lowest_.top();
      lowest_.pop();
      if (starting_[first].level == level) return remove(starting_[first]);
    }
  }

  Offset lower_neighbour(Stretch stretch) const {
    return std::min(ending_[stretch.first].level, starting_[stretch.last].level);
  }

  void add(Ledge ledge) {
    auto& [stretch, level] = ledge;
    if (stretch.length() == 0) return;
    if (ending_[stretch.first].level == level) stretch.first = remove(ending_[stretch.first]).stretch.first;
    if (starting_[stretch.last].level == level) stretch.last = remove(starting_[stretch.last]).stretch.last;
    starting_[stretch.first] = ending_[stretch.last] = ledge;
    lowest_.emplace(level, stretch.first);
  }

 private:
  static constexpr Ledge kNoLedge{{0, 0}, kUnreachable};
  using Entry = std::pair<Offset, Index>;

  Ledge remove(Ledge ledge) {
    starting_[ledge.stretch.first] = ending_[ledge.stretch.last] = kNoLedge;
    return ledge;
  }

  std::vector<Ledge> starting_, ending_;                                   // by boundary between sections
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lowest_;  // may name ledges that are gone
};

// The skyline starts above all fixed buffers. Returns false if the effort ran out.
inline bool fill_skyline(const Problem& problem, std::span<const Index> order, Offset* offsets,
                         Effort& effort) {
  Offset ground = 0;
  for (Index index : order)
    if (const Buffer& buffer = problem.buffers[index]; buffer.fixed != kNone) {
      offsets[index] = buffer.fixed;
      ground = std::max(ground, buffer.fixed + buffer.size);
    }
  Waiting waiting(problem, order, effort);
  Skyline skyline(problem.sections, ground);
  while (!waiting.empty()) {
    if (effort.exhausted()) return false;
    const auto [stretch, level] = skyline.remove_lowest();
    const Index rank = waiting.take(stretch);
    if (rank == kNone) {
      skyline.add({stretch, skyline.lower_neighbour(stretch)});
      continue;
    }
    const Buffer& buffer = problem.buffers[order[rank]];
    const Offset offset = offsets[order[rank]] = buffer.lowest_from(level);
    skyline.add({buffer.life, offset + buffer.size});
    skyline.add({{stretch.first, buffer.life.first}, level});
    skyline.add({{buffer.life.last, stretch.last}, level});
  }
  return true;
}

}  // namespace lastuse
