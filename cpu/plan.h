// What the Python planner hands to the engine: operations on one sample.
//
// The engine trusts a plan. Every shape and offset in it comes from a validated graph. Offsets and
// strides count bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace qnet {

// Raised with each change to what a plan means, so that the planner refuses a stale build.
constexpr int kPlanVersion = 2;

// Tensors are stored pixel by pixel, with the channels padded to whole lines of this many.
constexpr int kLine = 16;

enum class Space {
  kArena,   // floats, in places that tensors reuse as others die
  kFrames,  // products' inputs, inside borders that start as zeros and are never written
  kRing,    // the few rows between a pass and its feeder; each thread has its own
  kInput,
  kOutput
};
constexpr int kSpaces = 5;

struct Place {
  Space space;
  int64_t offset;
};

// One sample's memory.
struct Memory {
  std::byte* spaces[kSpaces];

  [[gnu::always_inline]] std::byte* at(Place place) const {
    return spaces[int(place.space)] + place.offset;
  }
};

// Channels × height × width floats with any strides.
struct View {
  Place place;
  int64_t channel_stride, row_stride, column_stride;
};

// Moves floats between layouts.
struct Copy {
  View source, target;
  int channels, height, width;
};

enum class SourceKind {
  kFloatProduct,  // The products are named for what a 32-bit word holds.
  kBitProduct,
  kBitPairProduct,  // reads two words at each k; see kernels/products.h
  kByteProduct,
  kShortProduct,
  kTensor,
  kTanh,
  kSigmoid,
  kMaxPool,
  kAvgPool
};
constexpr int kProductKinds = 5;
constexpr bool is_product(SourceKind kind) { return int(kind) < kProductKinds; }

// How a stage computes its pixels. Which fields count depends on the kind.
struct Source {
  SourceKind kind;
  Place input;

  // Products: pixel p is the sum over k of input[starts[p] + offsets[k]] × weights[k].
  // Pools: it reduces input[offsets[k]] for k from starts[p] up to starts[p + 1].
  // The others: it is a function of input[starts[p]].
  const uint32_t* starts;
  const uint32_t* offsets;
  int depth;  // the number of k in a product
  int run;    // how many of them a narrow sum can take

  const void* weights;  // [group][panel of filters][k][filter]
  int groups;
  int64_t group_stride;  // in the input

  // A product gives factor × sum + terms[borders[p]][group][filter], in int32 unless it is of
  // floats. An average divides by terms[p].
  int factor;
  const void* terms;
  const uint32_t* borders;

  const void* next_weights = nullptr;  // of the next product, to prefetch. The engine sets this.
};

// Each comment names the rows of the step's `values`.
enum class StepKind {
  // These replace the pixels.
  kAffine,   // scale, shift
  kPRelu,    // slope
  kClip,     // low, high
  kCompare,  // direction, threshold
  kRound,    // origin, size, origin's code, lowest code, highest code
  kAdd,
  kMultiply,
  // These write to the tensor, and leave the pixels as they are.
  kStore,
  kStoreBits,      // as kCompare
  kStoreBitPairs,  // as kCompare, for a multiple of 64 channels
  kStoreBytes,     // as kRound
  kStoreShorts     // as kRound
};

// What happens next to a stage's pixels, while they are in registers.
struct Step {
  StepKind kind;
  const float* values;  // rows of one value a channel
  Place tensor;
  const uint32_t* pixels;  // where each lies in the tensor
};

struct Stage {
  Source source;
  std::vector<Step> steps;
  int height, width, channels;
};

// A stage whose pixels are made just before each row of a pool needs them, so that they never leave
// the cache. Row y needs the feeder's rows from rows[2y] up to rows[2y + 1].
struct Feeder {
  Stage stage;
  const uint32_t* rows;
};

struct Pass {
  Stage stage;
  std::optional<Feeder> feeder;
};

// Part of an operation. That of a copy, or of a pass with a feeder, is whole rows.
struct Task {
  int pixel, pixels, channel, channels;
};

// Where threads share a sample, thread t owns the tasks from firsts[t] up to firsts[t + 1].
struct Operation {
  std::variant<Copy, Pass> work;
  const Task* tasks;
  const uint32_t* firsts;
};

}  // namespace qnet
