// Runs a plan over a batch, one sample at a time, so that working memory does not grow with it.
#pragma once

#include <sys/types.h>

#include <array>
#include <deque>
#include <memory>

#include "progress.h"
#include "team.h"
#include "worker.h"

namespace qnet {

class Engine {
 public:
  using Sizes = std::array<int64_t, kSpaces>;  // in bytes, for one sample

  Engine(const Kernels& kernels, std::vector<Operation> operations, Sizes sizes, int threads);
  ~Engine();

  // Neither is re-entrant: the caller lets one call happen at a time.
  void run(const float* input, float* output, int64_t samples);
  std::vector<double> profile(const float* input, float* output);  // seconds for each operation

  int64_t floats(Space space) const { return sizes_[int(space)] / sizeof(float); }

 private:
  // What one sample needs while it is computed.
  struct Workspace {
    Buffer arena, frames;
  };

  void reserve_workspaces(int count);
  Memory memory(int workspace, const float* input, float* output, int64_t sample);
  void run_together(const Memory& memory, double* seconds);
  Team& team();

  const std::vector<Operation> operations_;
  const Sizes sizes_;
  const int threads_;
  std::vector<Worker> workers_;
  std::deque<Progress> progress_;      // of each operation
  std::vector<Workspace> workspaces_;  // one, until a batch gives each thread samples of its own
  std::unique_ptr<Team> team_;
  pid_t team_process_ = 0;
};

}  // namespace qnet
