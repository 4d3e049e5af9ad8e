// The stem's convolution and its 3×3 max pool in one pass. The convolution's output, the largest
// tensor of a ResNet, never leaves the registers.
//
// A BatchNorm lies between the two, but it is monotonic. So the pool can come first, taking the
// least value where the BatchNorm's weight is negative. In TRAINING the pass also sums the
// convolution's outputs and their squares, and notes each winner's place, 4 · row + column within
// its window. The place rides through the comparisons in a value's four lowest bits.
#include "stem.cuh"

// A tile's 16 columns and 29 rows include those that its first windows share with other tiles.
constexpr int kTileRows = 14, kTileColumns = 7;  // of the pooled output
constexpr int kTilesDown = ceil_div(kPooledH, kTileRows);
constexpr int kTilesAcross = ceil_div(kPooledW, kTileColumns);
constexpr float kLowest = -3e38f;

__device__ inline float from_row(float value, int row) {
  return TRAINING ? __uint_as_float((__float_as_uint(value) & ~15u) | 4 * row) : value;
}

__device__ inline float from_column(float value, int column) {
  return TRAINING ? __uint_as_float(__float_as_uint(value) | column) : value;
}

// `vector` is the BatchNorm's weight in TRAINING, and otherwise a bias to add.
extern "C" __global__ void STEM_BOUNDS stem_pool(int64 images, T* out, unsigned char* places,
                                                 float* partials, const In* x, const float* weight,
                                                 const float* vector) {
  __shared__ __align__(16) Line tile[lines_under(2 * kTileRows + 1)];
  const int filter = lane_filter(), lane = threadIdx.x % 32;
  const float own[] = {vector[filter], vector[filter + 1]};
  const float signs[] = {TRAINING && own[0] < 0 ? -1.f : 1.f, TRAINING && own[1] < 0 ? -1.f : 1.f};
  const Filters filters(weight, signs);
  float sums[2] = {}, squares[2] = {};

  for (int64 job = blockIdx.y; job < images * kTilesDown * kTilesAcross; job += gridDim.y) {
    const int64 image = job / (kTilesDown * kTilesAcross);
    const int top = job / kTilesAcross % kTilesDown * kTileRows;
    const int left = job % kTilesAcross * kTileColumns;
    __syncthreads();
    stage_image<2 * kTileRows + 1>(tile, x, image, 2 * top - 1, 2 * left - 1);
    __syncthreads();

    Outputs above[1] = {};
    if (top > 0) filters.convolve(above, tile);
    for (int row = top; row < min(top + kTileRows, kPooledH); ++row) {
      Outputs y[2] = {}, tallest;
      filters.convolve(y, tile + 2 + 4 * (row - top));
      const bool has_below = kOutH % 2 == 0 || 2 * row + 1 < kOutH;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int half = n / 4, i = n % 4, column = lane_column(half) + i % 2;
        const bool is_inside = unsigned(2 * left - 1 + column) < kOutW;
        const float middle = y[0][half][i], below = y[1][half][i];
        float best = from_row(middle, 1);
        if (row > 0) best = larger(best, from_row(above[0][half][i], 0));
        if (has_below) best = larger(best, from_row(below, 2));
        tallest[half][i] = is_inside ? best : from_row(kLowest, 0);
        above[0][half][i] = below;
        if (TRAINING && is_inside && column >= 1 && column <= 2 * kTileColumns) {
          sums[i / 2] += middle + (has_below ? below : 0);
          squares[i / 2] = fmaf(middle, middle, squares[i / 2]);
          if (has_below) squares[i / 2] = fmaf(below, below, squares[i / 2]);
        }
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float values[2];
        unsigned winners = 0;
#pragma unroll
        for (int f = 0; f < 2; ++f) {
          // A window's last column is the next lane's first, or the other half's.
          const float offered = lane % 4 == 0 ? tallest[1][2 * f] : tallest[half][2 * f];
          const float last = __shfl_sync(~0u, offered, lane / 4 * 4 + (lane + 1) % 4);
          const float best = larger(larger(tallest[half][2 * f], from_column(last, 2)),
                                    from_column(tallest[half][2 * f + 1], 1));
          values[f] = TRAINING ? signs[f] * from_row(best, 0) : best + own[f];
          winners |= (__float_as_uint(best) & 15) << 8 * f;
        }
        const int column = lane_column(half) / 2;
        if (column >= kTileColumns || left + column >= kPooledW) continue;
        const int64 at = ((image * kPooledH + row) * kPooledW + left + column) * FILTERS + filter;
        *reinterpret_cast<unsigned*>(out + at) = pair(values[0], values[1]);
        if (TRAINING) *reinterpret_cast<unsigned short*>(places + at) = winners;
      }
    }
  }

  if (!TRAINING) return;
#pragma unroll
  for (int f = 0; f < 2; ++f) {
    for (int distance = 1; distance < 4; distance *= 2) {
      sums[f] += __shfl_xor_sync(~0u, sums[f], distance);
      squares[f] += __shfl_xor_sync(~0u, squares[f], distance);
    }
    if (lane % 4 > 0) continue;
    partials[2 * blockIdx.y * FILTERS + filter + f] = signs[f] * sums[f];
    partials[(2 * blockIdx.y + 1) * FILTERS + filter + f] = squares[f];
  }
}
