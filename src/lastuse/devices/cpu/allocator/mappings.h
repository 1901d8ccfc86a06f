// The mappings of memory that lastuse manages, and how one of them moves to a scratch file.
//
// A mapping moves without changing its address, so whatever points into it stays valid. It is read-only while
// it is copied. A thread that writes to it meanwhile faults, waits in `on_fault`, and then writes again.
//
// A fork uses the same fault. Both processes would see each other's writes to a scratch file, so the child
// maps it privately, and the parent *freezes* it: the parent's first write moves it to a new file.

#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

extern "C" {
bool lastuse_has_files = false;  // whether the net has ever made one; Python reads it
}

namespace {

constexpr size_t kCopiedAtOnce = 2 << 20, kCachedAtOnce = 16 << 20;
constexpr int kLowestDescriptor = 1024;  // lower ones are left to the program, since `select` takes no others
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

using Clock = std::chrono::steady_clock;
using Guard = std::lock_guard<std::recursive_mutex>;

enum class Backing {
  kMemory,   // anonymous memory, which can move to a scratch file
  kScratch,  // a shared mapping of a scratch file
  kFrozen,   // the same, while another process may be reading that file
  kPrivate,  // pages of this process alone, which can neither move nor be dropped
  kWeights,  // a pinned part of a checkpoint, which is never written
  kCopied,   // the same in anonymous memory, whose place a mapping of the checkpoint can take
};

struct Mapping {
  size_t length;
  Backing backing;
  int descriptor = -1;     // of its scratch file; -1 if the process has too few to keep it open
  bool is_python = false;  // Python has made the mapping, and will unmap it and close the file
  bool is_record = false;  // Python knows of it, and decides when its pages go
  int64_t serial = 0;      // tells apart the tensors that have had one address, and says which is older
  Clock::time_point made = Clock::now();
  off_t offset = 0;         // of a copied pin, in the checkpoint that its descriptor is of
  bool* is_lost = nullptr;  // tells Python that such a copy has given way

  bool is_in_scratch() const { return backing == Backing::kScratch || backing == Backing::kFrozen; }
};

struct Mappings {
  std::recursive_mutex lock;  // recursive, so that a crash while it is held is reported and does not hang
  std::map<char*, Mapping> all;
  int64_t serials = 0;
  std::string folder;   // of scratch files
  std::string refusal;  // the error to give, if that folder cannot be used
  bool uses_page_cache = true;
  bool catches_faults = false;
  struct sigaction displaced {};  // the handler that `on_fault` stands in front of
};

// Never destroyed: tensors are still being freed while the process exits.
Mappings& mappings = *new Mappings;
const size_t page_bytes = sysconf(_SC_PAGESIZE);

// All that follows needs the lock, except `on_fault`, which takes it.

// A new file without a name, with its blocks taken so that no write to it can fail. On failure, -1 and errno.
int open_scratch(size_t length) {
  struct statvfs disk;
  if (!mappings.refusal.empty()) return errno = EPERM, -1;
  if (statvfs(mappings.folder.c_str(), &disk) != 0) return -1;
  if (disk.f_blocks && length / disk.f_frsize >= disk.f_bavail) return errno = ENOSPC, -1;
  int file = open(mappings.folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file < 0) {  // not every file system can make a file that never has a name
    static char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/scratch-XXXXXX", mappings.folder.c_str());
    if ((file = mkostemp(name, O_CLOEXEC)) < 0) return -1;
    unlink(name);
  }
  int error;
  while ((error = posix_fallocate(file, 0, length)) == EINTR) {}
  if (!error) return file;
  close(file);
  return errno = error, -1;
}

// Maps a file from `open_scratch`, and closes it. A mapping keeps its descriptor's number from file to file.
char* map_scratch(char* address, Mapping& mapping, int file) {
  void* made = mmap(address, mapping.length, kReadWrite, MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
  const int error = errno;
  if (made != MAP_FAILED) {
    mapping.backing = Backing::kScratch, lastuse_has_files = true;
    if (mapping.descriptor >= 0)
      dup3(file, mapping.descriptor, O_CLOEXEC);
    else
      mapping.descriptor = fcntl(file, F_DUPFD_CLOEXEC, kLowestDescriptor);
  }
  close(file);
  errno = error;
  return made == MAP_FAILED ? nullptr : static_cast<char*>(made);
}

void drop_pages(char* address, size_t length) { madvise(address, length, MADV_DONTNEED); }

// Takes a file's unmapped pages out of the page cache, if that is not to be used.
void uncache(int file) {
  if (mappings.uses_page_cache) return;
  sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
}

// Moves a read-only mapping to a new scratch file, where it can be written again. A failure changes nothing.
bool copy_to_scratch(char* address, Mapping& mapping) {
  const int file = open_scratch(mapping.length);
  if (file < 0) return false;
  for (size_t done = 0; done < mapping.length;) {
    const ssize_t count = pwrite(file, address + done, std::min(kCopiedAtOnce, mapping.length - done), done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return close(file), false;
    if (mapping.is_in_scratch()) drop_pages(address + done, count);
    done += count;
    if (done % kCachedAtOnce && done < mapping.length) continue;
    uncache(file), uncache(mapping.descriptor);
  }
  return map_scratch(address, mapping, file);
}

// Gives a frozen mapping pages that may be written. With no disk left they are memory, which loses nothing.
bool thaw(char* address, Mapping& mapping) {
  if (copy_to_scratch(address, mapping)) return true;
  void* copy = mmap(nullptr, mapping.length, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, address, mapping.length);
  mapping.backing = Backing::kPrivate;
  return mremap(copy, mapping.length, mapping.length, MREMAP_MAYMOVE | MREMAP_FIXED, address) != MAP_FAILED;
}

// Whether the fault was a write to one of the mappings, which can now be made again.
bool mend(char* place) {
  Guard guard(mappings.lock);
  auto found = mappings.all.upper_bound(place);
  if (found == mappings.all.begin()) return false;
  auto& [address, mapping] = *--found;
  if (place >= address + mapping.length) return false;
  return mapping.backing != Backing::kFrozen || thaw(address, mapping);
}

void on_fault(int number, siginfo_t* info, void* context) {
  const int error = errno;
  const bool is_mended = info->si_code == SEGV_ACCERR && mend(static_cast<char*>(info->si_addr));
  errno = error;
  if (is_mended) return;
  const struct sigaction& other = mappings.displaced;
  const bool is_sent = info->si_code <= 0;  // as by a handler that has reported a crash and passes it on
  if (is_sent || other.sa_handler == SIG_DFL || other.sa_handler == SIG_IGN) {
    signal(number, SIG_DFL);
    if (is_sent) raise(number);
  } else if (other.sa_flags & SA_SIGINFO) {
    other.sa_sigaction(number, info, context);
  } else {
    other.sa_handler(number);
  }
}

// Puts `on_fault` first. It is never taken out, since a fault may be on its way to it.
void catch_faults() {
  struct sigaction action {};
  sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_sigaction == on_fault) return;
  mappings.displaced = action, mappings.catches_faults = true;
  action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  sigaction(SIGSEGV, &action, nullptr);
}

bool move_to_scratch(char* address, Mapping& mapping) {
  catch_faults();
  if (mprotect(address, mapping.length, PROT_READ) != 0) return false;
  if (copy_to_scratch(address, mapping)) return true;
  mprotect(address, mapping.length, kReadWrite);
  return false;
}

// In the parent, before a fork.
void freeze_scratch() {
  for (auto& [address, mapping] : mappings.all) {
    if (!mapping.is_in_scratch()) continue;
    catch_faults();
    mprotect(address, mapping.length, PROT_READ);
    mapping.backing = Backing::kFrozen;
  }
}

// In the child, which may replace `on_fault`, as a data loader's worker does.
void make_scratch_private() {
  for (auto& [address, mapping] : mappings.all) {
    if (!mapping.is_in_scratch() || mapping.descriptor < 0) continue;
    mmap(address, mapping.length, kReadWrite, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, mapping.descriptor, 0);
    mapping.backing = Backing::kPrivate;
  }
}

}  // namespace
