#include "engine.h"

#include <unistd.h>

#include <chrono>

namespace qnet {
namespace {

// Tells each product whose weights come next. After the last come the first's, for the next sample.
std::vector<Operation> link_products(std::vector<Operation> operations) {
  std::vector<Source*> products;
  for (Operation& operation : operations) {
    if (Pass* pass = std::get_if<Pass>(&operation.work)) {
      Source& source = (pass->feeder ? pass->feeder->stage : pass->stage).source;
      if (is_product(source.kind)) products.push_back(&source);
    }
  }
  for (size_t i = 0; i < products.size(); ++i) {
    products[i]->next_weights = products[(i + 1) % products.size()]->weights;
  }
  return operations;
}

}  // namespace

Engine::Engine(const Kernels& kernels, std::vector<Operation> operations, Sizes sizes, int threads)
    : operations_(link_products(std::move(operations))), sizes_(sizes), threads_(threads) {
  for (int i = 0; i < threads; ++i) {
    workers_.emplace_back(kernels, operations_, sizes[int(Space::kRing)]);
  }
  for (size_t i = 0; i < operations_.size(); ++i) progress_.emplace_back(threads);
  reserve_workspaces(1);
}

Engine::~Engine() {
  if (team_process_ != getpid()) (void)team_.release();
}

// A forked child has none of its parent's threads. It abandons their team and starts its own.
Team& Engine::team() {
  if (team_process_ != getpid()) {
    (void)team_.release();
    team_ = std::make_unique<Team>(threads_);
    team_process_ = getpid();
  }
  return *team_;
}

void Engine::reserve_workspaces(int count) {
  while (int(workspaces_.size()) < count) {
    workspaces_.push_back(
        {Buffer(sizes_[int(Space::kArena)]), Buffer(sizes_[int(Space::kFrames)])});
  }
}

Memory Engine::memory(int workspace, const float* input, float* output, int64_t sample) {
  float* sample_in = const_cast<float*>(input) + sample * floats(Space::kInput);
  float* sample_out = output + sample * floats(Space::kOutput);
  return {{workspaces_[workspace].arena.data(), workspaces_[workspace].frames.data(), nullptr,
           reinterpret_cast<std::byte*>(sample_in), reinterpret_cast<std::byte*>(sample_out)}};
}

// Threads take whole samples while there are enough for all, then share each of the rest.
void Engine::run(const float* input, float* output, int64_t samples) {
  const int64_t whole = samples - samples % threads_;
  std::atomic<int64_t> next{0};
  const auto run_apart = [&](int member) {
    for (int64_t sample; (sample = next++) < whole;) {
      for (const Operation& operation : operations_) {
        workers_[member].begin(operation, memory(member, input, output, sample));
        workers_[member].run_all();
      }
    }
  };
  if (whole > 0) {
    reserve_workspaces(threads_);
    team().run(std::cref(run_apart));
  }
  for (int64_t sample = whole; sample < samples; ++sample) {
    run_together(memory(0, input, output, sample), nullptr);
  }
}

std::vector<double> Engine::profile(const float* input, float* output) {
  std::vector<double> seconds(operations_.size());
  run_together(memory(0, input, output, 0), seconds.data());
  return seconds;
}

void Engine::run_together(const Memory& memory, double* seconds) {
  using Clock = std::chrono::steady_clock;
  for (Progress& progress : progress_) progress.reset();
  const auto job = [&](int member) {
    Worker& worker = workers_[member];
    const bool is_timed = seconds != nullptr && member == 0;
    for (size_t i = 0; i < operations_.size(); ++i) {
      const Clock::time_point start = is_timed ? Clock::now() : Clock::time_point();
      worker.begin(operations_[i], memory);
      if (threads_ == 1) {
        worker.run_all();
      } else {
        progress_[i].complete(operations_[i], member, [&](const Task& task) { worker.run(task); });
      }
      if (is_timed) seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
    }
  };
  team().run(std::cref(job));
}

}  // namespace qnet
