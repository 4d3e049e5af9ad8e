// BatchNorm's arithmetic for one channel.
//
// With x̂ = (y - mean) / √(variance + eps) and z = weight · x̂ + bias, over n values,
//
//   ∂y = weight / √(variance + eps) · (∂z - Σ∂z / n - x̂ · Σ(∂z · x̂) / n).
//
// `moments` holds a row of means and a row of variances. `sums` starts with the rows Σ(∂z · x̂) and
// Σ∂z, which are also the gradients of the weight and the bias.
#pragma once
#include "numbers.cuh"

struct Standardizer {
  float mean, inverse_deviation;

  __device__ static Standardizer of(int channel, int channels, const float* moments, float eps) {
    return {moments[channel], rsqrtf(moments[channels + channel] + eps)};
  }

  __device__ float operator()(float y) const { return (y - mean) * inverse_deviation; }
};

struct NormGradient {
  float mean, by_grad, by_deviation, constant;

  __device__ static NormGradient of(int channel, int channels, const float* moments,
                                    const float* weight, const float* sums, float count,
                                    float eps) {
    const auto standard = Standardizer::of(channel, channels, moments, eps);
    const float scale = weight[channel] * standard.inverse_deviation;
    return {standard.mean, scale, -scale * standard.inverse_deviation * sums[channel] / count,
            -scale * sums[channels + channel] / count};
  }

  __device__ float operator()(float grad, float y) const {
    return fmaf(by_grad, grad, fmaf(by_deviation, y - mean, constant));
  }
};
