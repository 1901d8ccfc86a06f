// Where a large tensor comes from if no arena has a place for it, and what Python asks of the net.

#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__

#include "sweeper.h"

namespace {

constexpr size_t kLargeBytes = 128 << 10;  // a smaller tensor always comes from `malloc`

bool is_limited() { return net.limits.limit.load(std::memory_order_relaxed); }

bool has_room(size_t bytes) {
  if (!is_limited()) return true;
  Guard guard(mappings.lock);
  return grant(bytes, true);
}

// A mapping of its own for a tensor, or null. `release` is called before a scratch file is resorted to.
void* map_tensor(size_t bytes, bool is_planned, void (*release)()) {
  if (bytes < kLargeBytes || bytes > size_t(1) << 56) return nullptr;
  const size_t length = (bytes + page_bytes - 1) / page_bytes * page_bytes;
  for (bool has_released : {false, true}) {
    if (has_released) release();
    Guard guard(mappings.lock);
    if (is_limited()) start_sweeper();
    if (char* address = from_memory(length, is_planned)) return address;
    if (!is_limited()) break;
    if (has_released) return from_scratch(length);
  }
  return nullptr;
}

bool unmap_tensor(void* pointer, int64_t spare_bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % page_bytes) return false;
  Guard guard(mappings.lock);
  return return_to_net(static_cast<char*>(pointer), spare_bytes);
}

void release_spares() {
  Guard guard(mappings.lock);
  trim_spares(Backing::kMemory, 0);
}

void before_fork() {
  mappings.lock.lock();
  trim_spares(Backing::kScratch, 0);
  freeze_scratch();
}

void after_fork_in_parent() { mappings.lock.unlock(); }

void after_fork_in_child() {
  new (&mappings.lock) std::recursive_mutex;  // its owner is a thread of the parent
  make_scratch_private();
  if (net.status >= 0) close(std::exchange(net.status, -1));
  is_sweeping = false;
}

}  // namespace

extern "C" {

void lastuse_set_limit(int64_t limit, int64_t libraries, int64_t kept_free, int64_t sweep_above, bool warns,
                       bool uses_page_cache) {
  Guard guard(mappings.lock);
  mappings.uses_page_cache = uses_page_cache;
  if (limit != net.limits.limit) was_inside = measure().anonymous <= limit;
  net.limits.warns = warns;
  net.limits.limit = limit, net.limits.libraries = libraries;
  net.limits.kept_free = kept_free, net.limits.sweep_above = sweep_above;
  net.unmeasured = kMeasuredEvery;
  if (limit) start_sweeper();
  if (!limit) trim_spares(Backing::kMemory, 0), trim_spares(Backing::kScratch, 0);
  if (mappings.catches_faults) catch_faults();  // the program may have put in a handler of its own since
}

void lastuse_set_folder(const char* folder, const char* refusal) {
  Guard guard(mappings.lock);
  mappings.folder = folder, mappings.refusal = refusal;
}

// A mapping that Python has made: of a scratch file, or with a descriptor of -1 of pinned weights.
void lastuse_add_mapping(char* address, size_t length, int descriptor) {
  Guard guard(mappings.lock);
  enter(address, {length, descriptor < 0 ? Backing::kWeights : Backing::kScratch, descriptor, true});
}

// Anonymous memory with the bytes that a checkpoint has at an offset.
void lastuse_add_copy(char* address, size_t length, int descriptor, int64_t offset, bool* is_lost) {
  Guard guard(mappings.lock);
  Mapping copy{length, Backing::kCopied, descriptor, true};
  copy.offset = offset, copy.is_lost = is_lost;
  enter(address, copy);
  net.copied_bytes += length;
}

// Call it before the mapping goes: the address may then become memory in which a dropped page is lost.
void lastuse_remove_mapping(char* address) {
  Guard guard(mappings.lock);
  const auto entry = mappings.all.extract(address);
  if (entry && entry.mapped().backing == Backing::kCopied) net.copied_bytes -= entry.mapped().length;
}

// Does what a write to a mapping would after a fork, so that its file can be written by its descriptor.
// Returns whether it has no file any more.
int lastuse_thaw(char* address) {
  Guard guard(mappings.lock);
  const auto found = mappings.all.find(address);
  return found != mappings.all.end() && mend(address) && found->second.backing == Backing::kPrivate;
}

// The serial number of the tensor at an address if it is in an open scratch file, and else 0.
int64_t lastuse_find_scratch(char* address, int* descriptor) {
  Guard guard(mappings.lock);
  const auto found = mappings.all.find(address);
  if (found == mappings.all.end() || !found->second.is_in_scratch() || found->second.descriptor < 0) return 0;
  found->second.is_record = true;
  if (descriptor) *descriptor = found->second.descriptor;
  return found->second.serial;
}

// It looks and drops in one step: another thread may free the tensor, or a write may thaw it into memory.
void lastuse_drop_pages(char* address) {
  Guard guard(mappings.lock);
  const auto found = mappings.all.find(address);
  if (found != mappings.all.end() && found->second.is_in_scratch()) drop_pages(address, found->second.length);
}

// Unmaps spare memory, and drops the pages of the scratch files that Python does not know of.
void lastuse_put_away() {
  Guard guard(mappings.lock);
  trim_spares(Backing::kMemory, 0);
  for (auto& [address, mapping] : mappings.all)
    if (mapping.is_in_scratch() && !mapping.is_record) drop_pages(address, mapping.length), uncache(mapping.descriptor);
}

// The bytes of the tensors that can move, among the sorted `addresses` or apart from them.
int64_t lastuse_movable_bytes(char* const* addresses, int64_t count, bool among) {
  Guard guard(mappings.lock);
  int64_t total = 0;
  for (auto& [address, mapping] : mappings.all) {
    const bool is_chosen = std::binary_search(addresses, addresses + count, address) == among;
    if (mapping.backing == Backing::kMemory && mapping.serial && is_chosen) total += mapping.length;
  }
  return total;
}

// Moves such tensors until `wanted` bytes have moved, and returns how many have.
int64_t lastuse_evict(char* const* addresses, int64_t count, bool among, int64_t wanted) {
  Guard guard(mappings.lock);
  trim_spares(Backing::kScratch, 0);
  return evict(wanted, [&](char* address, const Mapping&) {
    return std::binary_search(addresses, addresses + count, address) == among;
  });
}

int64_t lastuse_promised_bytes() {
  Guard guard(mappings.lock);
  return promised_bytes();
}
}

#else  // a limit needs Linux, and elsewhere every tensor is `malloc`'s

namespace {
bool is_limited() { return false; }
bool has_room(size_t) { return true; }
void* map_tensor(size_t, bool, void (*)()) { return nullptr; }
bool unmap_tensor(void*, int64_t) { return false; }
void release_spares() {}
void before_fork() {}
void after_fork_in_parent() {}
void after_fork_in_child() {}
}  // namespace

#endif
