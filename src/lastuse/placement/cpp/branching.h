// The choices that the search has at a partial layout.
//
// A valley is a stretch with a level floor whose linked neighbours are higher. Take one section of it. Either
// some buffer that lives within the valley sits on the floor there, or none does and the floor rises:
//
//     ####                  ####       a and b are the candidates for the section marked ^.
//     ####    [ b ]       ######       If neither is chosen, its floor rises by the size of c,
//     #### [  a  ]  [ c ] ######       or to the lower wall: nothing else could hold a buffer up.
//     ##########################
//               ^
//
// If any layout exists, then so does one in which no buffer can drop into a lower gap, equal buffers lie in
// order of index, and buffers of one life that lie directly on each other are in order of preference. Moves
// that lead only to other layouts are left out.
#pragma once

#include "preferences.h"

namespace lastuse {

struct Valley {
  Stretch stretch;
  Offset level;
  Offset left_wall, right_wall;  // kUnreachable where no waiting buffer crosses
};

// Where to branch: one section of a valley, or a stretch of it that has no candidates at all.
struct Site {
  Valley valley;
  Stretch gap;
};

class Branching {
 public:
  Branching(const Problem& problem, const Partial& partial, const Preferences& preferences, Effort& effort)
      : buffers_(problem.buffers),
        partial_(partial),
        preferences_(preferences),
        changes_(problem.sections + 1),
        effort_(effort) {}

  // The site with the least freedom, among the valleys that overlap `part`.
  std::optional<Site> choose_site(Stretch part) {
    Choice choice;
    while (wall(part.first, part.first - 1) == partial_.floor(part.first)) --part.first;
    effort_.spend(2 * part.length());
    for (Index first = part.first, last; first < part.last && choice.freedom > 0; first = last) {
      const Offset level = partial_.floor(first);
      for (last = first + 1; partial_.is_linked(last) && partial_.floor(last) == level;) ++last;
      if (partial_.is_finished(first)) continue;
      const Valley valley{{first, last}, level, wall(first, first - 1), wall(last, last)};
      if (valley.left_wall > level && valley.right_wall > level) consider(valley, choice);
    }
    return choice.site;
  }

  // Append the moves at `site`, the most promising last.
  void list_moves(const Site& site, std::vector<Move>& moves) {
    const auto& [valley, gap] = site;
    Offset next_level = std::min(valley.left_wall, valley.right_wall);
    candidates_.clear();
    for_each_waiting(valley.stretch, [&](Index index) {
      const Buffer& buffer = buffers_[index];
      const Offset lowest = buffer.lowest_from(valley.level);
      if (lowest > valley.level) next_level = std::min(next_level, lowest);
      if (!is_candidate(index, valley.level)) return;
      if (buffer.life.overlaps(gap))
        candidates_.push_back(index);
      else
        next_level = std::min(next_level, valley.level + buffer.size);
    });
    if (next_level <= partial_.limit(gap.first) && !leaves_room(gap, next_level))
      moves.push_back({kNone, gap, valley.level, next_level});
    std::ranges::sort(candidates_, [&](Index one, Index other) {
      const int difference = corners(other, valley) - corners(one, valley);
      return difference ? difference > 0 : preferences_.precedes(other, one);
    });
    for (Index index : candidates_)
      moves.push_back({index, buffers_[index].life, valley.level, valley.level + buffers_[index].size});
    effort_.spend(30 * std::ssize(candidates_));
  }

 private:
  struct Choice {
    std::optional<Site> site;
    double freedom = std::numeric_limits<double>::infinity();
  };

  Offset wall(Index boundary, Index beyond) const {
    return partial_.is_linked(boundary) ? partial_.floor(beyond) : kUnreachable;
  }

  // Visit the buffers still to be placed that live within `stretch`.
  void for_each_waiting(Stretch stretch, auto&& visit) const {
    const Index begin = partial_.first_starting(stretch.first), end = partial_.first_starting(stretch.last);
    for (Index index = begin; index < end; ++index)
      if (buffers_[index].life.last <= stretch.last && !partial_.is_placed(index)) visit(index);
    effort_.spend(20 + 5 * (end - begin + stretch.length()));
  }

  void consider(const Valley& valley, Choice& choice) {
    const auto [first, last] = valley.stretch;
    std::fill(changes_.begin() + first, changes_.begin() + last + 1, 0);
    for_each_waiting(valley.stretch, [&](Index index) {
      if (!is_candidate(index, valley.level)) return;
      ++changes_[buffers_[index].life.first];
      --changes_[buffers_[index].life.last];
    });
    for (Index at = first, candidates = 0; at < last; ++at) {
      candidates += changes_[at];
      if (candidates == 0) {
        Index end = at + 1;
        while (end < last && changes_[end] == 0) ++end;
        choice = {Site{valley, {at, end}}, 0};
        return;
      }
      const double freedom = preferences_.freedom(at, candidates, partial_.limit(at) - valley.level);
      if (freedom < choice.freedom) choice = {Site{valley, {at, at + 1}}, freedom};
    }
  }

  bool is_candidate(Index index, Offset level) const {
    const Buffer& buffer = buffers_[index];
    if (buffer.lowest_from(level) != level || level > partial_.highest(index)) return false;
    if (index > 0 && !partial_.is_placed(index - 1) && are_twins(index - 1, index)) return false;
    return is_held_up(buffer, level) && !is_stacked_out_of_order(index, level);
  }

  bool are_twins(Index one, Index other) const {
    return buffers_[one] == buffers_[other] && partial_.highest(one) == partial_.highest(other);
  }

  bool is_held_up(const Buffer& buffer, Offset level) const {
    Index at = buffer.life.first;
    while (at < buffer.life.last && buffer.lowest_from(partial_.top(at)) != level) ++at;
    effort_.spend(at - buffer.life.first);
    return at < buffer.life.last;
  }

  bool is_stacked_out_of_order(Index index, Offset level) const {
    const Buffer& upper = buffers_[index];
    const Index below = partial_.top_buffer(upper.life.first);
    if (below == kNone || buffers_[below].life != upper.life) return false;
    const Buffer& lower = buffers_[below];
    const auto is_loose = [](const Buffer& buffer) { return buffer.alignment == 1 && buffer.fixed == kNone; };
    const bool can_swap = partial_.top(upper.life.first) == level && is_loose(upper) && is_loose(lower) &&
                          partial_.highest(index) + upper.size == partial_.highest(below) + lower.size;
    return can_swap && preferences_.precedes(index, below);
  }

  // Whether a waiting buffer would fit wholly in the room given up by raising `gap` to `level`.
  bool leaves_room(Stretch gap, Offset level) const {
    bool fits = false;
    for_each_waiting(gap, [&](Index index) {
      const Buffer& buffer = buffers_[index];
      Index at = buffer.life.first;
      while (at < buffer.life.last && buffer.lowest_from(partial_.top(at)) + buffer.size <= level) ++at;
      effort_.spend(at - buffer.life.first);
      fits |= at == buffer.life.last;
    });
    return fits;
  }

  // A point for each wall that the buffer touches, and another for ending level with it.
  int corners(Index index, const Valley& valley) const {
    if (!preferences_.likes_corners()) return 0;
    const Buffer& buffer = buffers_[index];
    const Offset top = valley.level + buffer.size;
    return (buffer.life.first == valley.stretch.first ? 1 + (top == valley.left_wall) : 0) +
           (buffer.life.last == valley.stretch.last ? 1 + (top == valley.right_wall) : 0);
  }

  std::span<const Buffer> buffers_;
  const Partial& partial_;
  const Preferences& preferences_;
  std::vector<Index> changes_;  // by section: how the number of candidates differs from the section before
  std::vector<Index> candidates_;
  Effort& effort_;
};

}  // namespace lastuse
