// What lies between a residual unit's input and its binary convolution: the shift, the sign and the
// branch to the shortcut, forward and backward. The signs exist only as bits until a weight's
// gradient needs them.
#include "bits.cuh"
#include "rows.cuh"

enum Shortcut { kNone, kIdentity, kHalved };

// 2×2 averages that round the size up, as a convolution with stride 2 does.
struct Halving {
  int height, width;  // of the input

  __device__ int out_height() const { return (height + 1) / 2; }
  __device__ int out_width() const { return (width + 1) / 2; }
  __device__ bool has_row_below(int y) const { return (y | 1) < height; }
  __device__ bool has_column_beside(int x) const { return (x | 1) < width; }
};

// SHIFT is 1 to add the vector, -1 to subtract it as a threshold, and 0 without one.
__device__ inline Vector<float, 8> shifts(const Rows& rows, const float* shift) {
  auto by = SHIFT ? rows.vector(shift) : Vector<float, 8>{};
  if (SHIFT < 0) EACH_CHANNEL(c) by.at[c] = -by.at[c];
  return by;
}

extern "C" __global__ void ROW_BOUNDS pack_shifted(int64 count, int channels, uint64* words,
                                                   const T* x, const float* shift) {
  const Rows rows = {count, channels};
  const auto by = shifts(rows, shift);
  const auto pack = [&](int64 row, const Packet& values) {
    unsigned bits = 0;
    EACH_CHANNEL(c) bits |= unsigned(widen(values.at[c]) >= -by.at[c]) << c;
    store_byte(words, row, rows.channel(), channels, bits);
  };
  rows.walk<Order::kBackward, 8>([&](int64 row) { return rows.load(x, row); }, pack);
}

extern "C" __global__ void ROW_BOUNDS unpack_signs(int64 count, int channels, T* out,
                                                   const uint64* bits) {
  const Rows rows = {count, channels};
  const auto fetch = [&](int64 row) -> unsigned {
    return reinterpret_cast<const unsigned char*>(bits)[byte_index(row, rows.channel(), channels)];
  };
  const auto unpack = [&](int64 row, unsigned byte) {
    float signs[8];
    EACH_CHANNEL(c) signs[c] = byte >> c & 1 ? 1 : -1;
    rows.store(out, row, signs);
  };
  rows.walk<Order::kBackward, 8>(fetch, unpack);
}

// `count` is the output's rows. At an odd edge, a pixel stands in for its missing neighbour.
extern "C" __global__ void ROW_BOUNDS halve(int64 count, int channels, T* out, const T* x,
                                            int height, int width) {
  const Rows rows = {count, channels};
  const Halving halving = {height, width};
  const auto fetch = [&](int64 row) {
    const int64 line = row / halving.out_width(), image = line / halving.out_height();
    const int top = 2 * (line % halving.out_height()), left = 2 * (row % halving.out_width());
    const int64 first = (image * height + top) * width + left;
    const int below = halving.has_row_below(top) * width, beside = halving.has_column_beside(left);
    return Vector<Packet, 4>{rows.load(x, first), rows.load(x, first + beside),
                             rows.load(x, first + below), rows.load(x, first + below + beside)};
  };
  rows.walk<Order::kForward, 2>(fetch, [&](int64 row, const Vector<Packet, 4>& four) {
    float means[8];
    EACH_CHANNEL(c) {
      const auto at = [&](int corner) { return widen(four.at[corner].at[c]); };
      means[c] = (at(0) + at(1) + (at(2) + at(3))) / 4;
    }
    rows.store(out, row, means);
  });
}

// The input's gradient: `grad` through the sign's surrogate, plus `carried` through the SHORTCUT.
extern "C" __global__ void ROW_BOUNDS sign_gradients(int64 count, int channels, T* out,
                                                     float* partials, const T* x,
                                                     const float* shift, const T* grad,
                                                     const T* carried, float window, int height,
                                                     int width) {
  struct Fetched {
    Packet x, grad, carried;
    float share;  // of `carried`
  };
  const Rows rows = {count, channels};
  const Halving halving = {height, width};
  const auto by = shifts(rows, shift);
  const auto fetch = [&](int64 row) {
    Fetched fetched = {rows.load(x, row), rows.load(grad, row), {}, 1};
    if (SHORTCUT == kIdentity) fetched.carried = rows.load(carried, row);
    if (SHORTCUT == kHalved) {
      const int64 line = row / width, image = line / height;
      const int y = line % height, x = row % width;
      fetched.carried =
          rows.load(carried, (image * halving.out_height() + y / 2) * halving.out_width() + x / 2);
      fetched.share =
          (halving.has_row_below(y) ? .5f : 1) * (halving.has_column_beside(x) ? .5f : 1);
    }
    return fetched;
  };
  float sums[1][8] = {};
  rows.walk<Order::kBackward, 4>(fetch, [&](int64 row, const Fetched& fetched) {
    float results[8];
    EACH_CHANNEL(c) {
      const float distance = fabsf(widen(fetched.x.at[c]) + by.at[c]);
      const float g = widen(fetched.grad.at[c]);
      if (POLYNOMIAL) results[c] = distance < 1 ? g * (2 - 2 * distance) : 0;
      if (!POLYNOMIAL) results[c] = distance <= window ? g : 0;
      sums[0][c] += SHIFT * results[c];
      if (SHORTCUT != kNone) results[c] += fetched.share * widen(fetched.carried.at[c]);
    }
    rows.store(out, row, results);
  });
  if (SHIFT) rows.store_sums<1>(partials, sums);
}
