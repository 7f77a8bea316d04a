#include "runtime/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/floats.h"

namespace fewbits::runtime {
namespace {

struct Loop {
  int64_t tasks;
  const std::function<void(int64_t, int)>& body;
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_worker{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

void work(void* shared) {
  Loop& loop = *static_cast<Loop*>(shared);
  const DefaultFloats floats;
  const int worker = loop.next_worker++;
  try {
    for (int64_t task; !loop.failed && (task = loop.next_task++) < loop.tasks;) {
      loop.body(task, worker);
    }
  } catch (...) {
    if (!loop.failed.exchange(true)) loop.failure = std::current_exception();
  }
}

// GNU's OpenMP waits for ever on threads that a forked child no longer has.
std::atomic<bool> forked{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// It is looked up rather than linked, so that it is the copy that torch loaded, whatever its file
// name.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
OpenMpParallel openmp_parallel() {
  static const auto found = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return forked ? nullptr : found;
}

void work_on_new_threads(Loop& loop, int threads) {
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    while (static_cast<int>(others.size()) + 1 < threads) others.emplace_back(work, &loop);
  } catch (const std::system_error&) {
    // The threads that did start take all the tasks.
  }
  work(&loop);
  for (std::thread& other : others) other.join();
}

}  // namespace

void parallel_for(int threads, int64_t tasks, const std::function<void(int64_t, int)>& body) {
  Loop loop{tasks, body};
  if (threads <= 1 || tasks <= 1) {
    work(&loop);
  } else if (const OpenMpParallel parallel = openmp_parallel()) {
    // It always asks for all the threads, because OpenMP restarts them when the count changes.
    parallel(work, &loop, threads, 0);
  } else {
    work_on_new_threads(loop, static_cast<int>(std::min<int64_t>(threads, tasks)));
  }
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace fewbits::runtime
