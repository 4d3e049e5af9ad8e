// Finishing the per-channel sums that other kernels leave in parts, one for each block.
//
// Atomic additions would save these launches, but their order, and so the result, would vary.
#include "numbers.cuh"

constexpr int kColumns = 8, kLanes = 64;  // a block's x and y

// The total of a column of partials[parts][columns], in the threads whose y is 0.
__device__ inline double total(const float* partials, int parts, int columns, int column) {
  __shared__ double staged[kLanes / 4][kColumns];
  double sum = 0;
#pragma unroll 4
  for (int part = threadIdx.y; part < parts; part += kLanes)
    sum += partials[part * columns + column];
  for (int distance = kColumns; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  __syncthreads();
  if (threadIdx.y % 4 == 0) staged[threadIdx.y / 4][threadIdx.x] = sum;
  __syncthreads();
  for (int warp = 1; threadIdx.y == 0 && warp < kLanes / 4; ++warp)
    sum += staged[warp][threadIdx.x];
  return sum;
}

extern "C" __global__ void add_partials(int parts, int columns, float* out, const float* partials) {
  const double sum = total(partials, parts, columns, thread_index());
  if (threadIdx.y == 0) out[thread_index()] = sum;
}

// Means and variances, from `count` values' sums and sums of squares around `pivot`, or around 0.
extern "C" __global__ void finish_moments(int parts, int channels, float* out,
                                          const float* partials, int64 count,
                                          const ELEMENT* pivot) {
  const int channel = thread_index();
  const double mean = total(partials, parts, 2 * channels, channel) / count;
  const double square = total(partials, parts, 2 * channels, channels + channel) / count;
  if (threadIdx.y > 0) return;
  const double variance = square - mean * mean;
  out[channel] = mean + (pivot ? widen(pivot[channel]) : 0);
  out[channels + channel] = variance < 0 ? 0 : variance;
}

// Moves a BatchNorm's running statistics towards a batch's.
extern "C" __global__ void track_moments(int channels, float* mean, float* variance, int64* batches,
                                         const float* moments, float momentum, float unbias) {
  const int channel = thread_index();
  if (channel == 0) ++*batches;
  if (channel >= channels) return;
  mean[channel] += momentum * (moments[channel] - mean[channel]);
  variance[channel] += momentum * (unbias * moments[channels + channel] - variance[channel]);
}
