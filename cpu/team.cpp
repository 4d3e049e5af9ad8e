#include "team.h"

#include <pthread.h>
#include <sched.h>

namespace qnet {

Team::Team(int size) {
  try {
    for (int member = 1; member < size; ++member) threads_.emplace_back(&Team::serve, this, member);
  } catch (...) {
    dismiss();
    throw;
  }
}

Team::~Team() { dismiss(); }

void Team::run(const std::function<void(int)>& job) {
  if (threads_.empty()) return job(0);
  keep_helpers_off_this_core();
  post(&job);
  job(0);
  job_ = nullptr;
  await([&] { return helping_ == 0; });
}

// A helper is counted before it looks for the job, so `run` either waits for it or has withdrawn.
void Team::serve(int member) {
  for (uint64_t seen = 0;;) {
    const auto is_posted = [&] { return posts_ != seen; };
    if (!spin(std::chrono::microseconds(300), is_posted)) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, is_posted);
    }
    seen = posts_;
    if (is_dismissed_) return;
    ++helping_;
    if (const auto* job = job_.load()) (*job)(member);
    --helping_;
  }
}

void Team::post(const std::function<void(int)>* job) {
  {
    const std::lock_guard lock(mutex_);
    job_ = job;
    ++posts_;
  }
  posted_.notify_all();
}

// In a virtual machine, Linux takes a halted core for a busy one, and wakes a helper on the
// caller's core instead. It stays there for milliseconds, which is longer than a job.
void Team::keep_helpers_off_this_core() {
#if defined(__linux__)
  const int core = sched_getcpu();
  cpu_set_t allowed;
  if (core == callers_core_ || core < 0 || sched_getaffinity(0, sizeof(allowed), &allowed)) return;
  callers_core_ = core;
  if (CPU_COUNT(&allowed) <= int(threads_.size())) return;
  CPU_CLR(core, &allowed);
  for (std::thread& thread : threads_) {
    pthread_setaffinity_np(thread.native_handle(), sizeof(allowed), &allowed);
  }
#endif
}

void Team::dismiss() {
  is_dismissed_ = true;
  post(nullptr);
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace qnet
