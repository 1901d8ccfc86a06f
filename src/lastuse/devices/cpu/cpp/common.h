// What the kernels take from torch: tensors, threads, and the place of a result.
//
// They use its stable interface, whose headers take a tenth of the time of ATen's to compile.

#pragma once

#include <c10/util/SmallVector.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "vectors.h"

namespace lastuse {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Numbers = c10::SmallVector<int64_t, 6>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

[[noreturn, gnu::noinline]] inline void refuse(const char* reason) {
  throw std::runtime_error(std::string("lastuse: ") + reason);
}

INLINE void require(bool condition, const char* reason) {
  if (!condition) refuse(reason);
}

inline bool holds(const Tensor& tensor, int32_t dtype) {
  int32_t found;
  return !aoti_torch_get_dtype(tensor.get(), &found) && found == dtype && tensor.is_cpu();
}

inline int64_t thread_count(bool threaded) {
  uint32_t count = 1;
  if (threaded) torch_get_num_threads(&count);
  return count;
}

// Calls `task(index)` for each index below `count`. A thread goes through a range of its own, so that it
// knows what to prefetch and finds the last kernel's result in its cache, and then helps the others.
template <typename Task>
void for_each_task(int64_t count, bool threaded, const Task& task) {
  struct alignas(kLine) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct Team {
    const Task& task;
    std::vector<Range> ranges;
  };
  const int64_t threads = std::min(thread_count(threaded), count);
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  Team team{task, std::vector<Range>(threads)};
  for (int64_t at = 0; at < threads; ++at)
    team.ranges[at].next = at * count / threads, team.ranges[at].end = (at + 1) * count / threads;
  auto work = [](int64_t own, int64_t, void* context) {
    auto& [task, ranges] = *static_cast<Team*>(context);
    for (size_t at = 0; at < ranges.size(); ++at) {
      Range& range = ranges[(own + at) % ranges.size()];
      for (int64_t index; (index = range.next++) < range.end;) task(index);
    }
  };
  require(torch_parallel_for(0, threads, 1, work, &team) == 0, "a worker thread failed");
}

struct Shared;

// This thread's working space. It is kept between calls, as a maths library keeps its own. A second one is
// `Shared` with the tasks that the thread starts.
template <typename Purpose = void>
float* workspace(size_t count) {
  struct alignas(kLine) Line {
    float numbers[kLine / sizeof(float)];
  };
  static thread_local std::vector<Line> space;
  const size_t lines = parts(count * sizeof(float), kLine);
  if (space.size() < lines) space = std::vector<Line>(lines);
  return reinterpret_cast<float*>(space.data());
}

// A dense result whose dimensions lie in memory in `order`: `into` if that is laid out so, or a new tensor.
inline Tensor result(Sizes shape, Sizes order, const Tensor* into, int32_t dtype) {
  require(order.size() == shape.size(), "the order does not fit the shape");
  Numbers strides(shape.size(), 0);
  int64_t step = 1;
  for (size_t place = order.size(); place--;) {
    const size_t dim = order[place];
    require(dim < shape.size() && !strides[dim], "the order is not a permutation");
    strides[dim] = step;
    step *= std::max<int64_t>(shape[dim], 1);
  }
  bool fits = into && into->sizes().equals(shape) && holds(*into, dtype);
  for (size_t dim = 0; fits && dim < shape.size(); ++dim)
    fits = shape[dim] == 1 || into->stride(dim) == strides[dim];
  if (fits) return *into;
  AtenTensorHandle made;
  const auto failure = aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                                                aoti_torch_device_type_cpu(), 0, &made);
  require(!failure, "can't allocate memory for a kernel's result");
  return Tensor(made);
}

}  // namespace lastuse
