// The accounts of CUDA's caching allocator: which block a request gets, and what is reserved for it.
// Addresses here are only numbers. The bytes themselves come from `malloc`.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdint>
#include <list>

constexpr int64_t kMiB = 1 << 20;

struct Counter {
  int64_t current = 0, peak = 0;
  void add(int64_t amount) { peak = std::max(peak, current += amount); }
};

class BlockCache {
 public:
  struct Block {
    int64_t segment, size;
    int stream;
    bool is_large, is_free;
  };
  using Handle = std::list<Block>::iterator;

  Counter allocated, reserved, large_blocks;
  int64_t capacity = INT64_MAX;  // of all segments together

  // The best fit among the stream's free blocks. A large one is split only if over a MiB would be left.
  Handle take(int64_t request, int stream) {
    const int64_t size = round_up(request, 512);
    const bool is_large = size > kMiB;
    Handle best = blocks_.end();
    for (Handle block = blocks_.begin(); block != blocks_.end(); ++block) {
      const bool fits = block->is_free && block->stream == stream && block->is_large == is_large;
      if (fits && block->size >= size && (best == blocks_.end() || block->size < best->size)) best = block;
    }
    if (best == blocks_.end()) {
      const int64_t segment = !is_large ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
      if (reserved.current + segment > capacity) empty();
      TORCH_CHECK_WITH(OutOfMemoryError, reserved.current + segment <= capacity, "CUDA out of memory");
      best = blocks_.insert(blocks_.end(), {++segments_, segment, stream, is_large, true});
      reserved.add(segment);
    }
    if (const int64_t rest = best->size - size; rest > (is_large ? kMiB : 0)) {
      blocks_.insert(std::next(best), {best->segment, rest, stream, is_large, true});
      best->size = size;
    }
    best->is_free = false;
    allocated.add(best->size);
    large_blocks.add(is_large);
    return best;
  }

  void give_back(Handle block) {
    allocated.add(-block->size);
    large_blocks.add(-block->is_large);
    block->is_free = true;
    absorb(block, std::next(block));
    if (block != blocks_.begin()) absorb(block, std::prev(block));
  }

  // Only a segment that is free as a whole goes back to the device.
  void empty() {
    for (Handle block = blocks_.begin(); block != blocks_.end();) {
      const bool is_whole = !is_beside(block, std::next(block)) &&
                            (block == blocks_.begin() || !is_beside(block, std::prev(block)));
      if (block->is_free && is_whole) {
        reserved.add(-block->size);
        block = blocks_.erase(block);
      } else {
        ++block;
      }
    }
  }

 private:
  static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

  bool is_beside(Handle block, Handle other) { return other != blocks_.end() && other->segment == block->segment; }

  void absorb(Handle block, Handle other) {
    if (!is_beside(block, other) || !other->is_free) return;
    block->size += other->size;
    blocks_.erase(other);
  }

  std::list<Block> blocks_;
  int64_t segments_ = 0;
};
