// A thread that copies a file before anything overwrites it.
//
// While a process has a read lease on a file, Linux holds up whoever opens that for writing, and signals the
// holder. The writer may be native code that keeps the GIL, so no Python thread could answer.

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <thread>

namespace {

constexpr int kSignal = SIGURG;  // ignored by default, so a stray one does no harm

struct Window {
  size_t length;
  off_t offset;
};

struct Lease {
  int held;            // the file, opened once more, so that a forked child can let go of it
  std::string folder;  // where the copy goes
  std::atomic<int>* is_copy;
  std::map<void*, Window> windows;
};

struct Shared {
  std::mutex lock;
  std::map<int, Lease> leases;  // by the descriptor through which the file is read
  pid_t holder = 0;             // the thread
};

// Never destroyed: the thread runs while the process exits.
Shared& shared = *new Shared;

bool is_alike(const struct stat& first, const struct stat& second) {
  return first.st_size == second.st_size && first.st_mtim.tv_sec == second.st_mtim.tv_sec &&
         first.st_mtim.tv_nsec == second.st_mtim.tv_nsec;
}

// The copy gets the file's time, by which Python knows it for unchanged. A lease that runs out meanwhile lets
// the writer in, and the copy is then worthless.
bool fill(int copy, int file) {
  struct stat before, after;
  if (fstat(file, &before)) return false;
  off_t done = 0;
  while (done < before.st_size && copy_file_range(file, &done, copy, nullptr, before.st_size - done, 0) > 0) {}
  while (done < before.st_size && sendfile(copy, file, &done, before.st_size - done) > 0) {}  // another disk
  const timespec times[] = {before.st_atim, before.st_mtim};
  return done == before.st_size && !fstat(file, &after) && is_alike(before, after) && !futimens(copy, times);
}

void move_to_copy(int descriptor, const Lease& lease) {
  std::string name = lease.folder + "/.lastuse-XXXXXX";
  const int copy = mkostemp(name.data(), O_CLOEXEC);
  if (copy < 0) return;
  unlink(name.c_str());
  if (fill(copy, lease.held) && dup3(copy, descriptor, O_CLOEXEC) >= 0) {
    *lease.is_copy = 1;
    for (auto [address, window] : lease.windows)
      mmap(address, window.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, copy, window.offset);
  }
  close(copy);
}

void let_go(const Lease& lease) {
  fcntl(lease.held, F_SETLEASE, F_UNLCK);
  close(lease.held);
}

void hold_forever(std::promise<pid_t> started) {
  sigset_t all, wanted;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  sigemptyset(&wanted);
  sigaddset(&wanted, kSignal);
  started.set_value(syscall(SYS_gettid));
  for (;;) {
    sigwaitinfo(&wanted, nullptr);
    std::lock_guard guard(shared.lock);
    std::erase_if(shared.leases, [](const auto& entry) {
      const auto& [descriptor, lease] = entry;
      if (fcntl(lease.held, F_GETLEASE) == F_RDLCK) return false;
      move_to_copy(descriptor, lease);
      let_go(lease);
      return true;
    });
  }
}

void forget_in_child() {
  for (const auto& [descriptor, lease] : shared.leases) close(lease.held);
  shared.leases.clear();
  shared.holder = 0;
  shared.lock.unlock();
}

pid_t start_holder() {
  std::promise<pid_t> started;
  std::future<pid_t> holder = started.get_future();
  std::thread(hold_forever, std::move(started)).detach();
  return holder.get();
}

[[maybe_unused]] const int registered =
    pthread_atfork([] { shared.lock.lock(); }, [] { shared.lock.unlock(); }, forget_in_child);

}  // namespace

extern "C" {

// Gives 0, or the reason as `errno` has it. `is_copy` is set once `descriptor` reads the copy.
int lastuse_take_lease(int descriptor, const char* folder, std::atomic<int>* is_copy) {
  std::lock_guard guard(shared.lock);
  if (!shared.holder) shared.holder = start_holder();
  const int held = open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDONLY | O_CLOEXEC);
  if (held < 0) return errno;
  const f_owner_ex owner = {F_OWNER_TID, shared.holder};
  if (fcntl(held, F_SETSIG, kSignal) || fcntl(held, F_SETOWN_EX, &owner) || fcntl(held, F_SETLEASE, F_RDLCK)) {
    const int reason = errno;
    close(held);
    return reason;
  }
  shared.leases[descriptor] = {held, folder, is_copy, {}};
  return 0;
}

void lastuse_end_lease(int descriptor) {
  std::lock_guard guard(shared.lock);
  if (auto entry = shared.leases.extract(descriptor)) let_go(entry.mapped());
}

void lastuse_add_window(int descriptor, void* address, size_t length, int64_t offset) {
  std::lock_guard guard(shared.lock);
  if (shared.leases.contains(descriptor)) shared.leases[descriptor].windows[address] = {length, offset};
}

// Call it before the window goes: the address may then become other memory.
void lastuse_remove_window(int descriptor, void* address) {
  std::lock_guard guard(shared.lock);
  if (shared.leases.contains(descriptor)) shared.leases[descriptor].windows.erase(address);
}
}
