// The functions that native.py calls.
#include <new>

#include "first_fit.h"
#include "search.h"
#include "skyline.h"

namespace {

using namespace lastuse;

constexpr int kOutOfMemory = -1;

// No exception may reach the caller, which is C.
int guarded(auto&& function) {
  try {
    return static_cast<int>(function());
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace

extern "C" {

int lastuse_first_fit(const Buffer* buffers, std::size_t count, Index sections, Offset* offsets,
                      Effort* effort, const Index* order) {
  return guarded([&] { return first_fit({{buffers, count}, sections}, {order, count}, offsets, *effort); });
}

int lastuse_fill_skyline(const Buffer* buffers, std::size_t count, Index sections, Offset* offsets,
                         Effort* effort, const Index* order) {
  return guarded(
      [&] { return fill_skyline({{buffers, count}, sections}, {order, count}, offsets, *effort); });
}

int lastuse_search(const Buffer* buffers, std::size_t count, Index sections, Offset* offsets, Effort* effort,
                   const Offset* highest, std::uint64_t seed) {
  return guarded(
      [&] { return Search({{buffers, count}, sections}, {highest, count}, seed, *effort).run(offsets); });
}
}
