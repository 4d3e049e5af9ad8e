// A packed model's elementwise nodes, applied while values are still in registers.
//
// CHAIN lists the steps in order. Each takes its per-channel parameters from the next rows of
// `vectors`, and rounds after every operation, as the NumPy evaluator does.
#pragma once
#include "bits.cuh"
#include "pixels.cuh"

// Eight channels at each of N pixels.
template <typename T, int N>
struct Values {
  float at[N][8];
  Vector<T, 8> addends[N];  // for `Add`
  Pixels pixels;
  int channel, channels;
  const float* vectors;
  T* out;         // for `Store`
  uint64* words;  // for `Sign`

  __device__ Vector<float, 8> next_vector() {
    const auto source = reinterpret_cast<const float4*>(vectors + channel);
    const float4 low = __ldg(source), high = __ldg(source + 1);
    vectors += channels;
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  // value = function(value, pixel's index, channel's index)
  template <typename Function>
  __device__ void map(Function function) {
#pragma unroll
    for (int i = 0; i < 8 * N; ++i) at[i / 8][i % 8] = function(at[i / 8][i % 8], i / 8, i % 8);
  }
};

namespace step {

#define STEP(Name)             \
  struct Name {};              \
  template <typename T, int N> \
  __device__ inline void apply(Name, Values<T, N>& values)

STEP(Affine) {
  const auto scale = values.next_vector(), shift = values.next_vector();
  values.map([&](float x, int, int c) { return x * scale.at[c] + shift.at[c]; });
}

STEP(PRelu) {
  const auto slope = values.next_vector();
  values.map([&](float x, int, int c) { return x >= 0 ? x : x * slope.at[c]; });
}

STEP(Clip) {
  const auto low = values.next_vector(), high = values.next_vector();
  values.map([&](float x, int, int c) {
    return x < low.at[c] ? low.at[c] : x > high.at[c] ? high.at[c] : x;
  });
}

STEP(Add) {
  values.map([&](float x, int n, int c) { return x + widen(values.addends[n].at[c]); });
}

STEP(Store) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    T* target = values.out + values.pixels[n] * values.channels + values.channel;
    if (values.pixels.has(n)) store_rounded(target, values.at[n]);
  }
}

STEP(Sign) {
  const auto direction = values.next_vector(), threshold = values.next_vector();
#pragma unroll
  for (int n = 0; n < N; ++n) {
    unsigned bits = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      bits |= unsigned(values.at[n][c] * direction.at[c] >= threshold.at[c]) << c;
    }
    if (!values.pixels.has(n)) continue;
    store_byte(values.words, values.pixels[n], values.channel, values.channels, bits);
  }
}

template <typename... Steps>
struct List {
  template <typename T, int N>
  __device__ static void run(Values<T, N>& values) {
    (apply(Steps{}, values), ...);
  }
};

using Chain = List<CHAIN>;

}  // namespace step
