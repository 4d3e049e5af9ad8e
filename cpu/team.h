// A fixed team of threads that help the calling thread with one job at a time.
//
// A layer takes tens of microseconds, less than waking a thread does, so the members spin between
// layers and sleep only between jobs. OpenMP would do that too, but its runtime hangs after a fork
// and clashes with the copy inside torch.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace qnet {

// Polls for about that long. Returns whether the condition came true.
template <typename Condition>
bool spin(std::chrono::microseconds patience, Condition condition) {
  if (condition()) return true;
  const auto end = std::chrono::steady_clock::now() + patience;
  do {
    for (int i = 0; i < 32; ++i) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
      if (condition()) return true;
    }
  } while (std::chrono::steady_clock::now() < end);
  return false;
}

// Waits for a thread that is at work, and after a while offers it this core.
template <typename Condition>
void await(Condition condition) {
  if (spin(std::chrono::microseconds(50), condition)) return;
  while (!condition()) std::this_thread::yield();
}

class Team {
 public:
  explicit Team(int size);
  ~Team();

  // Calls job(0), and job(member) on each other member that wakes before job(0) ends. Returns when
  // all have returned. A busy machine thus costs a job its helpers, but seldom makes it wait.
  void run(const std::function<void(int)>& job);

 private:
  void serve(int member);
  void post(const std::function<void(int)>* job);
  void keep_helpers_off_this_core();
  void dismiss();

  std::vector<std::thread> threads_;
  int callers_core_ = -1;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::atomic<const std::function<void(int)>*> job_{nullptr};  // null between jobs
  std::atomic<uint64_t> posts_{0};
  std::atomic<int> helping_{0};
  std::atomic<bool> is_dismissed_{false};
};

}  // namespace qnet
