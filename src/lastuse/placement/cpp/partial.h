// A layout in the making, built from the bottom up, with a trail to undo it by.
//
// Each section has a floor: every buffer still to be placed there goes at or above it. The floor is the
// top of the highest placed buffer, or higher where the search has given up the room between.
#pragma once

#include <numeric>
#include <optional>
#include <utility>

#include "problem.h"

namespace lastuse {

// Why a partial layout cannot be completed: `section` overflows, and nothing outside `reason` has a part.
struct Conflict {
  Index section;
  Stretch reason;
};

// Put a buffer on a stretch that is all at `level`, or, if `buffer` is kNone, only raise the floor.
struct Move {
  Index buffer;
  Stretch stretch;
  Offset level, new_level;
};

class Partial {
 public:
  // `highest` is the highest offset that each buffer may have.
  Partial(const Problem& problem, std::span<const Offset> highest, Effort& effort)
      : buffers_(problem.buffers),
        highest_(highest),
        sections_(problem.sections + 1),
        offsets_(problem.count(), kNone),
        starts_(problem.sections + 1, 0),
        effort_(effort) {
    for (Index index = 0; index < problem.count() && !effort.exhausted(); ++index) {
      const Buffer& buffer = buffers_[index];
      if (buffer.fixed != kNone) fixed_.push_back(index);
      ++starts_[buffer.life.first + 1];
      count_waiting(buffer, +1);
      for (Section& section : sections_of(buffer.life)) {
        section.ceiling = std::max(section.ceiling, highest[index] + buffer.size);
        section.witness = index;
      }
      effort_.spend(2 * buffer.life.length());
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  const std::vector<Offset>& offsets() const { return offsets_; }
  bool is_placed(Index index) const { return offsets_[index] != kNone; }
  Offset highest(Index index) const { return highest_[index]; }
  // The buffers that start in section `at` or later begin at this index.
  Index first_starting(Index at) const { return starts_[at]; }

  Offset floor(Index at) const { return sections_[at].floor; }
  bool is_finished(Index at) const { return sections_[at].waiting == 0; }
  // The highest floor that leaves room for what is still to be placed.
  Offset limit(Index at) const { return sections_[at].ceiling - sections_[at].waiting; }
  Index top_buffer(Index at) const { return sections_[at].top_buffer; }
  Offset top(Index at) const {
    const Index index = top_buffer(at);
    return index == kNone ? 0 : offsets_[index] + buffers_[index].size;
  }

  // Whether a buffer still to be placed is alive in both `at - 1` and `at`.
  bool is_linked(Index at) const { return sections_[at].crossing > 0; }
  // `stretch` with the section on each side that it is linked to.
  Stretch with_walls(Stretch stretch) const {
    return {stretch.first - is_linked(stretch.first), stretch.last + is_linked(stretch.last)};
  }
  // `stretch` widened over linked sections for as long as their floors are no higher than `level`.
  Stretch flooded(Stretch stretch, Offset level) const {
    while (is_linked(stretch.first) && floor(stretch.first - 1) <= level) --stretch.first;
    while (is_linked(stretch.last) && floor(stretch.last) <= level) ++stretch.last;
    effort_.spend(stretch.length());
    return stretch;
  }

  std::optional<Conflict> apply(const Move& move) {
    trail_.push_back({move, covered_.size(), old_witnesses_.size()});
    for (Section& section : sections_of(move.stretch)) section.floor = move.new_level;
    if (move.buffer != kNone) place(move.buffer, move.level);
    effort_.spend(4 * move.stretch.length());
    return find_conflict(move.stretch, move.new_level);
  }

  // Keep only the first `count` moves.
  void undo_to(std::size_t count) {
    for (; trail_.size() > count; trail_.pop_back()) {
      const auto& [move, covered, witnesses] = trail_.back();
      for (Section& section : sections_of(move.stretch)) section.floor = move.level;
      for (; covered_.size() > covered; covered_.pop_back())
        for (Section& section : sections_of(covered_.back().stretch))
          section.top_buffer = covered_.back().buffer;
      for (; old_witnesses_.size() > witnesses; old_witnesses_.pop_back())
        sections_[old_witnesses_.back().section].witness = old_witnesses_.back().buffer;
      if (move.buffer == kNone) continue;
      offsets_[move.buffer] = kNone;
      count_waiting(buffers_[move.buffer], +1);
    }
  }

 private:
  struct Section {
    Offset floor = 0, ceiling = 0;
    Offset waiting = 0;     // the total size of the buffers still to be placed
    Index crossing = 0;     // how many of them are alive in the section before as well
    Index witness = kNone;  // one of them that can start low enough for all to fit
    Index top_buffer = kNone;
  };
  struct Step {
    Move move;
    std::size_t covered, old_witnesses;  // the lengths of those lists before the move
  };
  struct Covered {
    Stretch stretch;
    Index buffer;
  };
  struct Witness {
    Index section, buffer;
  };

  std::span<Section> sections_of(Stretch stretch) {
    return std::span(sections_).subspan(stretch.first, stretch.length());
  }

  void count_waiting(const Buffer& buffer, int change) {
    for (Section& section : sections_of(buffer.life)) {
      section.waiting += change * buffer.size;
      section.crossing += change;
    }
    sections_[buffer.life.first].crossing -= change;
  }

  void place(Index index, Offset offset) {
    const Stretch life = buffers_[index].life;
    offsets_[index] = offset;
    count_waiting(buffers_[index], -1);
    for (Index at = life.first; at < life.last; ++at) {
      if (at == life.first || covered_.back().buffer != top_buffer(at))
        covered_.push_back({{at, at}, top_buffer(at)});
      ++covered_.back().stretch.last;
      sections_[at].top_buffer = index;
    }
  }

  // Look for a section that overflows now that the floor of `changed` has risen to `level`.
  std::optional<Conflict> find_conflict(Stretch changed, Offset level) {
    effort_.spend(std::ssize(fixed_));
    for (Index index : fixed_) {
      const Stretch life = buffers_[index].life;
      if (is_placed(index) || buffers_[index].fixed >= level || !life.overlaps(changed)) continue;
      const Index at = std::max(life.first, changed.first);
      return Conflict{at, {at, at + 1}};
    }
    for (Index at = changed.first; at < changed.last; ++at)
      if (!is_finished(at) && level > limit(at)) return Conflict{at, {at, at + 1}};
    const Stretch reach = flooded(changed, level - 1);
    effort_.spend(2 * reach.length());
    for (Index at = reach.first; at < reach.last; ++at) {
      if (is_finished(at)) continue;
      const Index witness = sections_[at].witness;
      const bool lost = is_placed(witness) || (level > limit(at) && buffers_[witness].life.overlaps(changed));
      if (lost && !replace_witness(at)) return Conflict{at, with_walls(flooded({at, at + 1}, limit(at)))};
    }
    return std::nullopt;
  }

  // Find a waiting buffer that is alive in `at` and lies over no floor above that section's limit.
  bool replace_witness(Index at) {
    const Offset level = limit(at);
    Stretch low{at, at + 1};  // grows only as far as a buffer needs it to
    for (;; --low.first) {
      effort_.spend(3 * (1 + starts_[low.first + 1] - starts_[low.first]));
      for (Index index = starts_[low.first]; index < starts_[low.first + 1]; ++index) {
        const Index last = buffers_[index].life.last;
        if (last <= at || is_placed(index)) continue;
        while (low.last < last && floor(low.last) <= level) ++low.last;
        if (low.last < last) continue;
        effort_.spend(low.length());
        old_witnesses_.push_back({at, std::exchange(sections_[at].witness, index)});
        return true;
      }
      if (!is_linked(low.first) || floor(low.first - 1) > level) return false;
    }
  }

  std::span<const Buffer> buffers_;
  std::span<const Offset> highest_;
  std::vector<Section> sections_;  // with an empty one at the end
  std::vector<Offset> offsets_;
  std::vector<Index> starts_, fixed_;
  std::vector<Step> trail_;
  std::vector<Covered> covered_;
  std::vector<Witness> old_witnesses_;
  Effort& effort_;
};

}  // namespace lastuse
