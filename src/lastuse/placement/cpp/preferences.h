// What the search tries first. This decides how soon a layout is found, never whether one exists.
#pragma once

#include "partial.h"

namespace lastuse {

class Preferences {
 public:
  Preferences(const Problem& problem, std::uint64_t seed)
      : buffers_(problem.buffers),
        random_(seed),
        runs_(seed),
        section_blame_(problem.sections),
        buffer_blame_(problem.count()),
        priority_(problem.count()) {}

  // Rank the buffers anew, by area, length and size in turn, with noise. Blame counts, but fades.
  void start_run() {
    const std::uint64_t measure = runs_ % 3;
    likes_corners_ = runs_++ / 3 % 2;
    const double most_blame = std::max(1.0, std::ranges::max(buffer_blame_));
    for (Index index = 0; index < std::ssize(buffers_); ++index) {
      const double length = buffers_[index].life.length(), size = buffers_[index].size;
      const double base = measure == 0 ? length * size : measure == 1 ? length : size;
      priority_[index] =
          base * (1 + kNoise * uniform()) * (1 + kBlameBoost * buffer_blame_[index] / most_blame);
      if (index > 0 && buffers_[index] == buffers_[index - 1]) priority_[index] = priority_[index - 1];
    }
    // Ties between sections fall at random: a wide valley is then split, and not nibbled at from one end.
    for (double& blame : section_blame_) blame = blame * kFading + kTieBreak * uniform();
    for (double& blame : buffer_blame_) blame *= kFading;
  }

  // Section `at` has overflowed: it, and the buffers that wait in it, should be dealt with sooner.
  void blame(Index at, const Partial& partial, Effort& effort) {
    section_blame_[at] += 1;
    const Index end = partial.first_starting(at + 1);
    for (Index index = 0; index < end; ++index)
      if (buffers_[index].life.last > at && !partial.is_placed(index)) buffer_blame_[index] += 1;
    effort.spend(end);
  }

  // The search branches on the section where this is least.
  double freedom(Index at, Index candidates, Offset slack) const {
    if (candidates == 1 && slack == 0) return 0;
    return (candidates + (slack > 0)) * (slack + 1.0) / (1 + section_blame_[at]);
  }

  // A total order, fixed for a run, in which equal buffers are next to each other.
  bool precedes(Index one, Index other) const {
    return priority_[one] != priority_[other] ? priority_[one] > priority_[other] : one < other;
  }

  // Whether, in this run, a buffer that fits flush against the walls of its valley goes before the rest.
  bool likes_corners() const { return likes_corners_; }

 private:
  static constexpr double kNoise = 0.3, kBlameBoost = 5, kFading = 0.9, kTieBreak = 0.001;

  // Knuth's linear congruential generator. The standard's distributions differ from one library to another.
  double uniform() {
    random_ = random_ * 6364136223846793005u + 1442695040888963407u;
    return (random_ >> 11) * 0x1p-53;
  }

  std::span<const Buffer> buffers_;
  std::uint64_t random_, runs_;
  bool likes_corners_ = false;
  std::vector<double> section_blame_, buffer_blame_, priority_;
};

}  // namespace lastuse
