// Eight channels' share of the bits that packing.cu describes.
#pragma once
#include "numbers.cuh"

__device__ inline int64 byte_index(int64 pixel, int channel, int channels) {
  return pixel * 8 * ceil_div(channels, 64) + channel / 8;
}

// Whoever holds a pixel's last channels also clears its spare bytes.
__device__ inline void store_byte(uint64* words, int64 pixel, int channel, int channels,
                                  unsigned bits) {
  auto target = reinterpret_cast<unsigned char*>(words) + byte_index(pixel, channel, channels);
  *target = bits;
  if (channel + 8 < channels) return;
  for (int spare = channels; spare % 64 != 0; spare += 8) *++target = 0;
}
