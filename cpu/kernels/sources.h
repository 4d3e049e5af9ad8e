// The sources that are no products: tensors, functions of them, and pools.
#pragma once

#include "vectors.h"

namespace qnet {
namespace {

// Reads nothing past a pixel's last channel, since the caller's array may end there.
template <typename Isa>
void fetch(const Source& source, const std::byte* input, const Span span) {
  using Floats = typename Isa::Floats;
  constexpr int kAhead = 8192;  // bytes: a span or so, to arrive while the steps run
  const int whole = span.channels / Isa::kLanes * Isa::kLanes;
  for (int p = 0; p < span.pixels; ++p) {
    const float* from = reinterpret_cast<const float*>(input + source.starts[span.pixel + p]);
    from += span.channel;
    float* to = span.tile + int64_t(p) * span.stride;
    for (int c = 0; c < whole; c += Isa::kLanes) {
      prefetch(from + c, kAhead);
      store(to + c, load<Floats>(from + c));
    }
    for (int c = whole; c < span.channels; ++c) to[c] = from[c];
  }
}

// For functions that go through float64, a value at a time.
template <typename Function>
void map_values(const Source& source, const std::byte* input, const Span span, Function function) {
  for (int p = 0; p < span.pixels; ++p) {
    const float* from = reinterpret_cast<const float*>(input + source.starts[span.pixel + p]);
    float* to = span.tile + int64_t(p) * span.stride;
    for (int c = 0; c < span.channels; ++c) to[c] = float(function(from[span.channel + c]));
  }
}

// Each pixel lists the taps that lie inside the image. An average sums them in that order.
template <typename Isa, bool IsAverage, int Vectors>
[[gnu::flatten]] void pool_vectors(const Source& source, const std::byte* input, const Span span,
                                   int channel) {
  using Floats = typename Isa::Floats;
  input += (span.channel + channel) * sizeof(float);
  for (int p = 0; p < span.pixels; ++p) {
    const int pixel = span.pixel + p;
    const uint32_t* tap = source.offsets + source.starts[pixel];
    const uint32_t* end = source.offsets + source.starts[pixel + 1];
    const auto read = [&](int v) { return load<Floats>(input + *tap + v * sizeof(Floats)); };
    Floats x[Vectors];
    unrolled<Vectors>([&](auto v) { x[v] = read(v); });
    while (++tap != end) {
      unrolled<Vectors>(
          [&](auto v) { x[v] = IsAverage ? x[v] + read(v) : Isa::maximum(x[v], read(v)); });
    }
    float* to = span.tile + int64_t(p) * span.stride + channel;
    unrolled<Vectors>([&](auto v) {
      if constexpr (IsAverage) x[v] /= static_cast<const float*>(source.terms)[pixel];
      store(to + v * Isa::kLanes, x[v]);
    });
  }
}

template <typename Isa, bool IsAverage>
void pool(const Source& source, const std::byte* input, const Span& span) {
  int c = 0;
  for (; c + 4 * Isa::kLanes <= span.channels; c += 4 * Isa::kLanes) {
    pool_vectors<Isa, IsAverage, 4>(source, input, span, c);
  }
  for (; c < span.channels; c += Isa::kLanes) {
    pool_vectors<Isa, IsAverage, 1>(source, input, span, c);
  }
}

}  // namespace
}  // namespace qnet
