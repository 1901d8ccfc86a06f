// A thread that keeps the resident set under the limit while code runs that lastuse has not planned.
//
// It drops the pages of scratch files and pinned weights, which loses nothing. If memory that is not torch's
// has filled the process, it also moves tensors to scratch files. It needs no GIL, which such code may hold.

#pragma once

#include "net.h"

#include <pthread.h>

#include <thread>

namespace {

constexpr int64_t kBytesAMicrosecond = 16000;                 // the fastest that pages are touched
constexpr int64_t kShortestWait = 500, kLongestWait = 50000;  // microseconds
constexpr int64_t kLeastGain = 1 << 20;
constexpr int64_t kLateBytes = 24 << 20;  // what may be touched before the sweeper's turn comes
constexpr int64_t kLastBytes = 4 << 20;   // of the limit, at which tensors begin to move
// A system call fails if it writes to a tensor that is moving. Those that one is filling are new.
constexpr auto kSettled = std::chrono::seconds(1);

bool is_sweeping = false, has_warned = false;
bool was_inside = false;  // when the limit was set

// Says so once if the process would be over its limit even with every tensor moved.
void warn_if_outgrown(int64_t limit) {
  if (has_warned || !was_inside || !net.limits.warns) return;
  int64_t held = measure().anonymous;
  for (auto& [address, mapping] : mappings.all)
    if (mapping.backing == Backing::kMemory) held -= mapping.length;
  if ((has_warned = held > limit))
    dprintf(STDERR_FILENO, "lastuse: warning: memory that lastuse cannot move, such as lists and NumPy arrays, "
                           "has taken the process over its limit of %.1f MiB\n", limit / 1048576.0);
}

// Returns the room that is left. `floor` is what the last sweep left of files: only more than that is ours.
int64_t sweep(int64_t& floor) {
  Guard guard(mappings.lock);
  const int64_t limit = net.limits.limit;
  if (!limit) return INT64_MAX;
  Resident now = measure();
  if (drop_copies(unsweepable(now))) now = measure();
  const int64_t fixed = unsweepable(now), all = now.anonymous + now.in_files;
  const int64_t in_files = now.in_files ? now.in_files : all;  // gVisor does not tell the two apart
  const int64_t room = std::min(limit - kLateBytes, std::max(net.limits.sweep_above.load(), (fixed + limit) / 2)) - all;
  floor = std::min(floor, in_files);
  if (room < 0 && in_files >= floor + kLeastGain) {
    for (auto& [address, mapping] : mappings.all)
      if (mapping.is_in_scratch() || mapping.backing == Backing::kWeights) drop_pages(address, mapping.length);
    const Resident after = measure();
    floor = after.in_files ? after.in_files : after.anonymous;
  } else if (fixed > limit - kLastBytes) {
    const auto settled = Clock::now() - kSettled;
    evict(fixed - limit + kLateBytes, [&](char* address, const Mapping& mapping) {
      return mapping.made < settled && !(net.untouched.contains(address) && absent_bytes(address, mapping.length));
    });
    warn_if_outgrown(limit);
  }
  return room;
}

void sweep_forever() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  for (int64_t floor = 0;;) usleep(std::clamp(sweep(floor) / kBytesAMicrosecond, kShortestWait, kLongestWait));
}

// It needs the lock of the mappings. A forked child starts its own.
void start_sweeper() {
  if (!std::exchange(is_sweeping, true)) std::thread(sweep_forever).detach();
}

}  // namespace
