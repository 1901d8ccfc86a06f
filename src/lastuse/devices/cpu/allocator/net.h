// The net: under a limit, a large tensor that does not fit in memory comes from a scratch file.
//
// One that fits gets an anonymous mapping of its own. So it leaves the process when it is freed, as `malloc`
// does not promise, and it can move to a scratch file later, when something else needs its room.

#pragma once

#include "mappings.h"

#include <c10/util/Exception.h>

#include <atomic>
#include <set>
#include <vector>

namespace {

constexpr int64_t kMeasuredEvery = 8 << 20;   // bytes allocated
constexpr int64_t kBesideCopies = 16 << 20;   // of the limit, which copied pins leave free
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMostSpares = 64;
constexpr size_t kMayThrowFrom = 1 << 18;  // smaller requests are also made where nothing may be thrown

// What the ledger has said. See `memory/net.py`.
struct Limits {
  std::atomic<int64_t> limit = 0;        // 0 for none
  std::atomic<int64_t> libraries = 0;    // the pages of files that lastuse cannot drop
  std::atomic<int64_t> kept_free = 0;    // what code outside plans must leave of the limit
  std::atomic<int64_t> sweep_above = 0;  // a resident set that plans and pins may have
  std::atomic<bool> warns = false;       // of a process that outgrows the limit
};

struct Resident {
  int64_t anonymous = 0, in_files = 0;
};

struct Net {
  Limits limits;
  int status = -1;            // /proc/self/statm
  int64_t held = 0;           // at the last measurement, with all that has been granted since
  int64_t unmeasured = 0;     // of that, what has been granted since
  std::set<char*> untouched;  // mappings of which some pages may not be resident yet
  int64_t untouched_bytes = 0;
  int64_t copied_bytes = 0;   // of the pins that are anonymous memory
  std::vector<char*> spares;  // freed mappings that wait to be used again, the oldest first
};

Net& net = *new Net;

// All that follows needs the lock of the mappings.

Resident measure() {
  if (net.status < 0) net.status = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  char text[128] = {};
  long long all = 0, in_files = 0;
  if (pread(net.status, text, sizeof text - 1, 0) > 0) sscanf(text, "%*s %lld %lld", &all, &in_files);
  return {int64_t((all - in_files) * page_bytes), int64_t(in_files * page_bytes)};
}

// What no sweep takes out of the resident set.
int64_t unsweepable(Resident now) {
  return now.anonymous - net.copied_bytes + std::min(now.in_files, net.limits.libraries.load());
}

// The most that the process may hold beside its copied pins.
int64_t room_beside_copies() { return net.limits.limit - (net.copied_bytes ? net.copied_bytes + kBesideCopies : 0); }

// Maps the checkpoint in place of copied pins until `held` bytes fit beside the others, and says whether it did.
// The bytes are the same, so a kernel may be reading them meanwhile.
bool drop_copies(int64_t held) {
  const int64_t before = net.copied_bytes;
  for (auto& [address, mapping] : mappings.all) {
    if (!net.copied_bytes || held <= room_beside_copies()) break;
    if (mapping.backing != Backing::kCopied) continue;
    const int flags = MAP_PRIVATE | MAP_FIXED;
    if (mmap(address, mapping.length, kReadWrite, flags, mapping.descriptor, mapping.offset) == MAP_FAILED) continue;
    mapping.backing = Backing::kWeights, *mapping.is_lost = true;
    net.copied_bytes -= mapping.length;
  }
  return net.copied_bytes < before;
}

size_t absent_bytes(char* address, size_t length) {
  static unsigned char present[4096];
  size_t absent = 0;
  for (size_t start = 0; start < length; start += sizeof present * page_bytes) {
    const size_t part = std::min(length - start, sizeof present * page_bytes);
    if (mincore(address + start, part, present) != 0) return length;
    absent += std::count_if(present, present + part / page_bytes, [](unsigned char bits) { return !(bits & 1); });
  }
  return absent * page_bytes;
}

void note_touched(char* address) {
  if (net.untouched.erase(address)) net.untouched_bytes -= mappings.all.at(address).length;
}

// What the resident set has yet to gain from tensors that exist, as from `torch.empty`.
int64_t promised_bytes() {
  int64_t total = 0;
  for (char* address : std::vector(net.untouched.begin(), net.untouched.end())) {
    const size_t absent = absent_bytes(address, mappings.all.at(address).length);
    if (!absent) note_touched(address);
    total += absent;
  }
  return total;
}

// Whether the process may gain so many bytes. If so, they count from now on.
bool grant(int64_t bytes, bool is_planned) {
  if (!net.limits.limit) return true;
  const int64_t most = net.limits.limit - (is_planned ? 0 : net.limits.kept_free.load()) - bytes;
  const int64_t undisturbed = std::min(most, room_beside_copies() - bytes);
  if (net.held > undisturbed || net.unmeasured + bytes > kMeasuredEvery) {
    net.held = unsweepable(measure()) + net.untouched_bytes, net.unmeasured = 0;
    if (net.held > undisturbed) net.held = promised_bytes(), net.held += unsweepable(measure());
    if (net.held > most) return false;
    if (drop_copies(net.held + bytes)) return net.unmeasured = kMeasuredEvery, grant(bytes, is_planned);
  }
  net.held += bytes, net.unmeasured += bytes;
  return true;
}

void unmap(char* address) {
  note_touched(address);
  const Mapping mapping = mappings.all.extract(address).mapped();
  munmap(address, mapping.length);
  if (mapping.descriptor >= 0) close(mapping.descriptor);
}

// Unmaps the oldest spares with a backing, until the others have at most `kept` bytes.
void trim_spares(Backing backing, int64_t kept) {
  for (size_t at = net.spares.size(), count = 0; at--;) {
    const Mapping& spare = mappings.all.at(net.spares[at]);
    if (spare.backing != backing || ((kept -= spare.length) >= 0 && ++count <= kMostSpares)) continue;
    unmap(net.spares[at]);
    net.spares.erase(net.spares.begin() + at);
  }
}

int64_t spare_bytes(Backing backing) {
  int64_t total = 0;
  for (char* address : net.spares)
    if (const Mapping& spare = mappings.all.at(address); spare.backing == backing) total += spare.length;
  return total;
}

// Takes the spare with a backing whose length is nearest to `length`, and between `least` and `most`.
char* take_spare(Backing backing, size_t length, size_t least, size_t most) {
  auto best = net.spares.end();
  size_t nearest = SIZE_MAX;
  for (auto at = net.spares.begin(); at != net.spares.end(); ++at) {
    const Mapping& spare = mappings.all.at(*at);
    const size_t distance = std::max(spare.length, length) - std::min(spare.length, length);
    if (spare.backing == backing && least <= spare.length && spare.length <= most && distance <= nearest)
      best = at, nearest = distance;
  }
  if (best == net.spares.end()) return nullptr;
  char* address = *best;
  net.spares.erase(best);
  return address;
}

char* enter(char* address, Mapping mapping) {
  mapping.serial = ++mappings.serials, mapping.made = Clock::now(), mapping.is_record = false;
  mappings.all[address] = mapping;
  return address;
}

// Anonymous memory, or null if it does not fit. Spares are resized and so keep their pages. They give way to
// whatever is new, so that spares and tensors together never take more than tensors alone have taken.
char* from_memory(size_t length, bool is_planned) {
  char* spare = take_spare(Backing::kMemory, length, length / 2, 2 * length);
  const size_t had = spare ? mappings.all.at(spare).length : 0;
  if (had == length) return enter(spare, {length, Backing::kMemory});
  if (had < length) {
    trim_spares(Backing::kMemory, spare_bytes(Backing::kMemory) - (length - had));
    if (!grant(length - had, is_planned)) {
      if (spare) unmap(spare);
      return nullptr;
    }
  }
  void* made = spare ? mremap(spare, had, length, MREMAP_MAYMOVE)
                     : mmap(nullptr, length, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (made == MAP_FAILED) {
    if (spare) unmap(spare);
    return nullptr;
  }
  if (spare) note_touched(spare), mappings.all.erase(spare);
  if (length >= kHugePage) madvise(made, length, MADV_HUGEPAGE);
  net.untouched.insert(static_cast<char*>(made)), net.untouched_bytes += length;
  return enter(static_cast<char*>(made), {length, Backing::kMemory});
}

// Null only for a request that is too small to be refused.
char* from_scratch(size_t length) {
  if (char* spare = take_spare(Backing::kScratch, length, length, length + length / 4))
    return enter(spare, mappings.all.at(spare));
  int file = open_scratch(length);
  if (file < 0) trim_spares(Backing::kScratch, 0), file = open_scratch(length);
  Mapping mapping{length, Backing::kScratch};
  if (char* address = file < 0 ? nullptr : map_scratch(nullptr, mapping, file)) return enter(address, mapping);
  std::string reason = mappings.refusal;
  if (reason.empty())
    reason = c10::str("cannot keep scratch files in ", mappings.folder, ": ", strerror(errno),
                      "; set LASTUSE_SPILL_DIR to a folder on disk");
  TORCH_CHECK_WITH(OutOfMemoryError, length < kMayThrowFrom, "a tensor of ", length,
                   " bytes does not fit under the limit on memory, and lastuse ", reason);
  return nullptr;
}

// Whether the pointer was the net's. Of freed anonymous memory, `kept` bytes may stay as spares.
bool return_to_net(char* address, int64_t kept) {
  const auto found = mappings.all.find(address);
  if (found == mappings.all.end() || found->second.is_python) return false;
  const Backing backing = found->second.backing;
  if (backing != Backing::kMemory && backing != Backing::kScratch) return unmap(address), true;
  found->second.serial = 0, found->second.is_record = false;
  net.spares.push_back(address);
  trim_spares(backing, backing == Backing::kMemory ? kept : net.limits.limit.load());
  return true;
}

// Moves anonymous tensors that `may_move` to scratch files, the oldest first, until `wanted` bytes have moved.
int64_t evict(int64_t wanted, const auto& may_move) {
  trim_spares(Backing::kMemory, 0);
  std::vector<std::pair<int64_t, char*>> by_age;
  for (auto& [address, mapping] : mappings.all)
    if (mapping.backing == Backing::kMemory && may_move(address, mapping)) by_age.emplace_back(mapping.serial, address);
  std::sort(by_age.begin(), by_age.end());
  int64_t moved = 0;
  for (auto [serial, address] : by_age) {
    Mapping& mapping = mappings.all.at(address);
    if (moved >= wanted || !move_to_scratch(address, mapping)) break;
    note_touched(address);
    moved += mapping.length;
  }
  return moved;
}

}  // namespace
