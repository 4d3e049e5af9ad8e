// The kernels of one instruction set, and the choice among sets at run time.
#pragma once

#include "plan.h"

namespace qnet {

// Some pixels and channels of a stage, held in `tile`, whose pixels lie `stride` floats apart.
struct Span {
  int pixel, pixels, channel, channels;
  float* tile;
  int stride;

  // The floats that the steps will need first, if any, for a product to prefetch as it goes.
  std::byte* tensor;
  const uint32_t* tensor_pixels;
};

// The sums that a kernel keeps in registers.
struct Tiling {
  int pixels, filters;
};

constexpr int kUnlimited = INT32_MAX;

// What the planner must know of a product's kernel.
struct Multiplier {
  Tiling tiling;
  int capacity;  // how many words a sum can take if no product exceeds 1; 0 for no kernel
};

struct Kernels {
  const char* name;
  int lanes;          // 32-bit lanes in a vector
  int bits_per_word;  // 32, or 16 if each byte holds four
  bool signed_bytes;  // whether a byte product's inputs are int8, not uint8
  Multiplier multipliers[kProductKinds];
  void (*compute)(const Source&, int channels, const Memory&, const Span&);
  void (*apply)(const Step* first, const Step* end, int channels, const Memory&, const Span&);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace qnet
