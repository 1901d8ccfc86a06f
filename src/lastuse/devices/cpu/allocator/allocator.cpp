// The arena under torch's CPU allocator.
//
// While a planned call runs on a thread, that thread's allocations get planned offsets. A slot is handed out
// only if it is large enough and nothing alive overlaps it, so a wrong plan costs memory and nothing else.
// Everything else comes from the heap: the allocator that was there before, or for a large tensor `heap.h`.

#include "heap.h"

#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

namespace {

constexpr int64_t kHeap = -1;   // a slot's block: planned to be on the heap
constexpr int64_t kArena = 0;   // higher blocks are results, which lend their memory until they are made
constexpr int64_t kWhole = -1;  // a slot's offset: the result itself
constexpr int64_t kNoInstruction = -1;
constexpr int64_t kAlwaysGranted = 1 << 18;  // small requests are also made where nothing may be thrown
// Under a limit, the freed memory that may wait for the next large tensor, inside a planned call and outside.
constexpr int64_t kSpareInCall = 4 << 20, kSpareOutside = 64 << 20;

// These two mirror the arrays that arena.py builds.
struct Slot {
  int64_t block, offset, size;
};
struct Instruction {
  int64_t first, count;  // its slots; a negative count sends all of its allocations to the heap
};

struct Layout {
  std::vector<Instruction> instructions;
  std::vector<Slot> slots;
  std::vector<int64_t> block_sizes;
  bool maps_heap;  // whether its large tensors avoid `malloc`, whose gaps could double its peak
};

struct Range {
  size_t begin, end;
};

struct Block {
  char* base;
  size_t size;
  bool mapped;  // by this file, as arenas are; otherwise it is from the heap
  bool retired = false;
  std::vector<Range> live;  // sorted

  auto after(size_t offset) {
    return std::partition_point(live.begin(), live.end(), [&](Range range) { return range.end <= offset; });
  }
  bool take(size_t offset, size_t bytes) {
    auto next = after(offset);
    if (offset > size || bytes > size - offset || (next != live.end() && next->begin < offset + bytes))
      return false;
    live.insert(next, {offset, offset + bytes});
    return true;
  }
};

// Shared with Python, which writes `cursor` before each kernel and reads the counts afterwards.
struct Counters {
  int64_t cursor, arena, heap, misses;
};

struct Call {
  const Layout* layout;
  Counters* counters;
  Call* outer;
  std::vector<Block*> blocks;
  Instruction instruction{0, -1};
  int64_t nth = 0;
};

struct Recording {
  int64_t left;                 // the bytes that it may still take
  std::vector<int64_t> events;  // pairs of an event and its address
  std::unordered_map<void*, std::pair<int64_t, int64_t>> alive;  // the rank and the bytes of each
  int64_t count = 0;
};

// An allocation, and the total of its thread in which it counts until it is freed.
struct Counted {
  int64_t bytes;
  std::shared_ptr<int64_t> total;
};

struct Registry {
  std::mutex lock;
  std::map<char*, Block> blocks;
  std::vector<Block*> idle;
  std::multiset<size_t> wanted;  // the arena of each layout that exists
  std::unordered_map<void*, Counted> counted;
};

// Never destroyed: tensors are still being freed while the process exits.
Registry& registry = *new Registry;
c10::Allocator* previous = nullptr;
thread_local Call* current = nullptr;
thread_local Recording* recording = nullptr;
thread_local bool is_counting = false;  // from when this thread's total is first asked for

struct Total {
  std::shared_ptr<int64_t> bytes = std::make_shared<int64_t>(0);
  ~Total() { is_counting = false; }
};

const std::shared_ptr<int64_t>& allocated() {
  static thread_local Total total;
  return total.bytes;
}

void release_idle();

// A large tensor's own mapping, where the net or the running plan wants one. Otherwise null.
void* mapped(size_t bytes, void (*release)() = release_idle) {
  if (!is_limited() && !(current && current->layout->maps_heap)) return nullptr;
  void* pointer = map_tensor(bytes, current != nullptr, release);
  if (pointer) c10::profiledCPUMemoryReporter().New(pointer, bytes);
  return pointer;
}

void free_heap(void* pointer) {
  const int64_t unlimited = current && current->layout->maps_heap ? INT64_MAX : 0;
  if (unmap_tensor(pointer, !is_limited() ? unlimited : current ? kSpareInCall : kSpareOutside))
    c10::profiledCPUMemoryReporter().Delete(pointer);
  else
    previous->raw_deallocate(pointer);
}

// The functions from here to `give_back` need the registry's lock.

Block* enter(void* base, size_t size, bool mapped) {
  auto* start = static_cast<char*>(base);
  return &registry.blocks.emplace(start, Block{start, size, mapped}).first->second;
}

void destroy(Block* block) {
  if (block->mapped)
    munmap(block->base, block->size);
  else
    free_heap(block->base);
  registry.blocks.erase(block->base);
}

// A block that something still points into keeps only the pages that are pointed into.
void retire(Block* block) {
  if (block->live.empty()) return destroy(block);
  block->retired = true;
  if (!block->mapped) return;
  const size_t page = sysconf(_SC_PAGESIZE);
  auto discard = [&](size_t begin, size_t end) {
    begin = (begin + page - 1) / page * page, end = end / page * page;
    if (begin < end) madvise(block->base + begin, end - begin, MADV_DONTNEED);
  };
  size_t begin = 0;
  for (Range range : block->live) discard(begin, range.begin), begin = range.end;
  discard(begin, block->size);
}

// Gives back the idle arenas that are larger than `bytes`.
void destroy_idle_above(size_t bytes) {
  std::erase_if(registry.idle, [&](Block* block) { return block->size > bytes && (destroy(block), true); });
}

// An idle arena goes with the last plan that could fill it.
void destroy_unwanted() { destroy_idle_above(registry.wanted.empty() ? 0 : *registry.wanted.rbegin()); }

// The smallest idle arena that is large enough. If none is, a new one replaces the largest.
// Where memory that is not torch's has left no room for one, the call's tensors fall into the net.
Block* acquire(size_t size) {
  auto& idle = registry.idle;
  std::sort(idle.begin(), idle.end(), [](Block* a, Block* b) { return a->size < b->size; });
  auto found = std::find_if(idle.begin(), idle.end(), [&](Block* block) { return block->size >= size; });
  if (found != idle.end()) {
    Block* block = *found;
    idle.erase(found);
    return block;
  }
  if (!idle.empty()) destroy(idle.back()), idle.pop_back();
  if (!has_room(size)) return nullptr;
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(base, size, MADV_HUGEPAGE);
#endif
  return enter(base, size, true);
}

void* take(Call& call, const Slot& slot, size_t bytes) {
  if (bytes > static_cast<size_t>(slot.size)) return nullptr;
  Block*& block = call.blocks[slot.block];
  const size_t size = call.layout->block_sizes[slot.block];
  if (slot.offset == kWhole) {
    if (!block || !block->live.empty()) return nullptr;
    char* base = block->base;
    registry.blocks.erase(base);
    block = nullptr;
    ++call.counters->heap;
    return base;
  }
  if (!block && slot.block == kArena) block = acquire(size);
  if (!block && slot.block != kArena) {
    void* result = mapped(size, [] { destroy_idle_above(0); });
    block = enter(result ? result : previous->raw_allocate(size), size, false);
  }
  if (!block || !block->take(slot.offset, bytes)) return nullptr;
  ++call.counters->arena;
  if (block->mapped) c10::profiledCPUMemoryReporter().New(block->base + slot.offset, bytes);
  return block->base + slot.offset;
}

bool give_back(char* pointer) {
  auto found = registry.blocks.upper_bound(pointer);
  if (found == registry.blocks.begin()) return false;
  Block& block = std::prev(found)->second;
  if (pointer >= block.base + block.size) return false;
  block.live.erase(block.after(pointer - block.base));
  if (block.mapped) c10::profiledCPUMemoryReporter().Delete(pointer);
  if (block.retired && block.live.empty()) destroy(&block);
  return true;
}

void release_idle() {
  std::lock_guard guard(registry.lock);
  destroy_idle_above(0);
  release_spares();
}

// One deleter for arena and heap alike: oneDNN frees through whichever allocator is current.
void deallocate(void* pointer) {
  if (!pointer) return;
  if (recording) {
    if (auto entry = recording->alive.extract(pointer)) {
      const auto [nth, bytes] = entry.mapped();
      recording->events.insert(recording->events.end(), {~nth, 0});
      recording->left += bytes;
    }
  }
  {
    std::lock_guard guard(registry.lock);
    if (auto entry = registry.counted.extract(pointer)) *entry.mapped().total -= entry.mapped().bytes;
    if (give_back(static_cast<char*>(pointer))) return;
  }
  free_heap(pointer);
}

// On smaller inputs a kernel may do without some of its scratch, so slots that are too small are passed over.
int64_t next_slot(Call& call, size_t bytes) {
  for (int64_t nth = call.nth; nth < call.instruction.count; ++nth) {
    if (bytes <= static_cast<size_t>(call.layout->slots[call.instruction.first + nth].size)) {
      call.nth = nth;
      break;
    }
  }
  return call.nth++;
}

void* planned(Call& call, size_t bytes) {
  Counters& counters = *call.counters;
  if (counters.cursor != kNoInstruction) {
    const auto& instructions = call.layout->instructions;
    const bool known = static_cast<size_t>(counters.cursor) < instructions.size();
    call.instruction = known ? instructions[counters.cursor] : Instruction{0, -1};
    call.nth = 0;
    counters.cursor = kNoInstruction;
  }
  bool missed = call.instruction.count >= 0;
  if (const int64_t nth = next_slot(call, bytes); nth < call.instruction.count) {
    const Slot& slot = call.layout->slots[call.instruction.first + nth];
    missed = slot.block != kHeap;
    if (missed) {
      std::lock_guard guard(registry.lock);
      if (void* pointer = take(call, slot, bytes)) return pointer;
    }
  }
  ++counters.heap;
  counters.misses += missed;
  return nullptr;
}

void* recorded(size_t bytes) {
  const auto size = static_cast<int64_t>(bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, size < kAlwaysGranted || size <= recording->left, "over a probe's limit");
  void* pointer = previous->raw_allocate(bytes);
  recording->alive[pointer] = {recording->count++, size};
  recording->left -= size;
  recording->events.insert(recording->events.end(), {size, reinterpret_cast<int64_t>(pointer)});
  return pointer;
}

void* counted(void* pointer, size_t bytes) {
  if (!pointer) pointer = previous->raw_allocate(bytes);
  std::lock_guard guard(registry.lock);
  registry.counted[pointer] = {static_cast<int64_t>(bytes), allocated()};
  *allocated() += bytes;
  return pointer;
}

// Scratch files are kept apart at a fork even where the arena cannot be installed.
[[maybe_unused]] const int at_fork = pthread_atfork([] { registry.lock.lock(), before_fork(); },
                                                    [] { after_fork_in_parent(), registry.lock.unlock(); },
                                                    [] { after_fork_in_child(), registry.lock.unlock(); });

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = !bytes ? nullptr : recording ? recorded(bytes) : current ? planned(*current, bytes) : nullptr;
    if (!pointer) pointer = mapped(bytes);
    if (is_counting && bytes) pointer = counted(pointer, bytes);
    if (!pointer) return previous->allocate(bytes);
    return {pointer, pointer, &deallocate, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

extern "C" {

// Returns whether the arena is in place. It is never taken out again.
int lastuse_install() {
  if (previous) return true;
  c10::Allocator* found = c10::GetCPUAllocator();
  if (!found->raw_deleter()) return false;
  previous = found;
  auto* allocator = new ArenaAllocator;
  c10::SetCPUAllocator(allocator, 1);
  return c10::GetCPUAllocator() == allocator;
}

Layout* lastuse_layout_new(const Instruction* instructions, int64_t instruction_count, const Slot* slots,
                           int64_t slot_count, const int64_t* block_sizes, int64_t block_count, bool maps_heap) {
  std::lock_guard guard(registry.lock);
  registry.wanted.insert(block_sizes[kArena]);
  return new Layout{{instructions, instructions + instruction_count},
                    {slots, slots + slot_count},
                    {block_sizes, block_sizes + block_count},
                    maps_heap};
}

void lastuse_layout_delete(Layout* layout) {
  std::lock_guard guard(registry.lock);
  registry.wanted.erase(registry.wanted.find(layout->block_sizes[kArena]));
  destroy_unwanted();
  delete layout;
}

void lastuse_begin(const Layout* layout, Counters* counters) {
  *counters = {kNoInstruction, 0, 0, 0};
  current = new Call{layout, counters, current, std::vector<Block*>(layout->block_sizes.size())};
}

// Does nothing unless `counters` are those of this thread's innermost call, so it is safe after an interrupt.
void lastuse_end(Counters* counters) {
  Call* call = current;
  if (!call || call->counters != counters) return;
  current = call->outer;
  std::lock_guard guard(registry.lock);
  for (Block* block : call->blocks) {
    if (block && block->mapped && block->live.empty())
      registry.idle.push_back(block);
    else if (block)
      retire(block);
  }
  destroy_unwanted();
  if (call->layout->maps_heap) release_spares();
  delete call;
}

void lastuse_release() { release_idle(); }

int64_t lastuse_mapped_bytes() {
  std::lock_guard guard(registry.lock);
  int64_t total = 0;
  for (auto& [base, block] : registry.blocks) total += block.size;
  return total;
}

// The bytes that this thread has allocated since it first asked, and that are still alive.
int64_t lastuse_allocated_bytes() {
  is_counting = true;
  std::lock_guard guard(registry.lock);
  return *allocated();
}

void lastuse_record_begin(int64_t limit) {
  delete recording;
  recording = new Recording{limit};
}

// Stops the recording, and returns its numbers. They are good until this thread's next call of this.
const int64_t* lastuse_record_end(int64_t* count) {
  static thread_local std::vector<int64_t> events;
  events = recording ? std::move(recording->events) : std::vector<int64_t>();
  delete recording;
  recording = nullptr;
  *count = events.size();
  return events.data();
}
}
