// Calls a library's functions for a test process of another architecture, and runs under qemu.
//
//     server LIBRARY MEMORY
//
// Arguments point into the caller's memory, which is open as the descriptor MEMORY. A page of it is
// copied to the same address here when it is first touched, and what changed goes back afterwards.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace {

constexpr size_t kPage = 4096, kWords = kPage / sizeof(uint64_t);

struct Request {
  char function[64];
  int64_t arguments[4];
};

int memory;
std::mutex lock;
std::map<uint64_t*, std::vector<uint64_t>> originals;

void fetch_page(int, siginfo_t* fault, void*) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(fault->si_addr) / kPage * kPage;
  auto* const page = reinterpret_cast<uint64_t*>(address);
  const std::lock_guard guard(lock);
  if (originals.count(page)) return;
  // Other threads must not see the page before it is filled.
  auto* copy = static_cast<uint64_t*>(
      mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (pread(memory, copy, kPage, address) != kPage) {
    std::fprintf(stderr, "the caller has no memory at %p\n", fault->si_addr);
    std::abort();
  }
  originals[page].assign(copy, copy + kWords);
  if (mremap(copy, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page) != page) std::abort();
}

// The caller may have changed other words meanwhile, so only those that differ are written.
void return_pages() {
  for (const auto& [page, original] : originals) {
    for (size_t first = 0, end = 0; first < kWords; first = ++end) {
      while (end < kWords && page[end] != original[end]) ++end;
      const ssize_t bytes = (end - first) * sizeof *page;
      if (bytes && pwrite(memory, page + first, bytes, off_t(page + first)) != bytes) std::abort();
    }
    munmap(page, kPage);
  }
  originals.clear();
}

int32_t parallel_for(int64_t begin, int64_t end, int64_t grain,
                     void (*work)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (; begin < end; begin += grain) threads.emplace_back(work, begin, begin + grain, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

// In the place of glibc's, which zeroes with DC ZVA. qemu 7.2 does not resume that instruction
// exactly after a fault, so bytes on a page that had to be fetched would keep their old values.
extern "C" void* memset(void* start, int value, size_t bytes) {
  for (size_t at = 0; at < bytes; ++at) static_cast<volatile char*>(start)[at] = value;
  return start;
}

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  memory = std::atoi(arguments[2]);
  struct sigaction action = {};
  action.sa_sigaction = fetch_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);

  const auto call = [&](const Request& request) {
    using Function = int64_t (*)(int64_t, int64_t, int64_t, int64_t);
    const auto [first, second, third, fourth] = request.arguments;
    const auto function = reinterpret_cast<Function>(dlsym(library, request.function));
    return function(first, second, third, fourth);
  };
  // Emulated work takes long, so threads that wait for it sleep.
  call({"lorapass_connect_threads", {reinterpret_cast<int64_t>(parallel_for), 1}});
  for (Request request; read(STDIN_FILENO, &request, sizeof request) == sizeof request;) {
    const int64_t result = call(request);
    return_pages();
    if (write(STDOUT_FILENO, &result, sizeof result) != sizeof result) return 1;
  }
}
