// The pixels whose results a lane gets from a row of matrix instructions: two of every eight.
#pragma once
#include "numbers.cuh"

struct Pixels {
  int64 first;
  int room;  // from the first to the tensor's end, or further than the lane reaches

  __device__ static constexpr int offset(int n) { return n / 2 * 8 + n % 2; }
  __device__ bool has(int n) const { return offset(n) < room; }
  __device__ int64 operator[](int n) const { return first + offset(n); }
};
