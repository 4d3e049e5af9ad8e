// One thread's working memory, and its way through a task: span by span, in the order that keeps
// the most in cache.
#pragma once

#include "buffer.h"
#include "kernels.h"

namespace qnet {

constexpr int kSpanPixels = 30;    // a multiple of the tuned register tiles
constexpr int kSpanChannels = 64;  // a multiple of every panel

class alignas(64) Worker {
 public:
  Worker(const Kernels& kernels, const std::vector<Operation>& operations, int64_t ring_bytes);

  // Starts on an operation. `memory` needs no ring: the worker brings its own.
  void begin(const Operation& operation, const Memory& memory);
  void run(const Task& task);
  void run_all();

 private:
  // How a stage is cut into spans.
  struct Cut {
    int pixels, channels, stride;
  };

  Cut cut(const Stage& stage) const;
  int64_t tile_bytes(const std::vector<Operation>& operations) const;

  void run_copy(const Copy& copy, int first_row, int end_row) const;
  void run_fed(const Stage& stage, const Feeder& feeder, int first_row, int end_row);
  void run_stage(const Stage& stage, const Task& task);

  const Kernels& kernels_;
  Buffer tile_, ring_;
  const Operation* operation_ = nullptr;
  Memory memory_ = {};
  int last_fed_row_ = -1;  // of the pool, whose window the ring still holds
};

}  // namespace qnet
