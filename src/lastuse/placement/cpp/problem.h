// The plain data that Python passes in. problem.py describes it, and effort.py mirrors `Effort`.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace lastuse {

using Index = std::int64_t;  // of a buffer or a section
using Offset = std::int64_t;

constexpr Index kNone = -1;
constexpr Offset kUnreachable = std::numeric_limits<Offset>::max() / 2;

// The sections [first, last).
struct Stretch {
  Index first, last;

  bool overlaps(Stretch other) const { return first < other.last && other.first < last; }
  bool holds(Stretch other) const { return first <= other.first && other.last <= last; }
  Index length() const { return last - first; }
  bool operator==(const Stretch&) const = default;
  Stretch joined(Stretch other) const { return {std::min(first, other.first), std::max(last, other.last)}; }
};

struct Buffer {
  Stretch life;
  Offset size, alignment;
  Offset fixed;  // its offset, or kNone if the solver chooses

  // The lowest offset allowed from `floor` up. For a fixed buffer it may lie below the floor.
  Offset lowest_from(Offset floor) const {
    if (fixed != kNone) return fixed;
    return alignment == 1 ? floor : (floor + alignment - 1) / alignment * alignment;
  }

  bool operator==(const Buffer&) const = default;
};

// The buffers are sorted by their first section, and equal ones are next to each other.
struct Problem {
  std::span<const Buffer> buffers;
  Index sections;

  Index count() const { return static_cast<Index>(buffers.size()); }
};

// Work is counted in steps of about a nanosecond. Another thread may set `stopped` at any time.
struct Effort {
  std::int64_t left;
  std::atomic<std::int64_t> stopped;

  void spend(std::int64_t work) { left -= work; }
  bool exhausted() const { return left <= 0 || stopped.load(std::memory_order_relaxed); }
};

}  // namespace lastuse
