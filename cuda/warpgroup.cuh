// Hopper's 1-bit matrix instruction, which four warps issue together and which runs beside them.
//
// It multiplies 64 rows in registers by columns in shared memory. Lane 4·g + t of each warp holds
// a quarter of rows g and g + 8 of the warp's 16, and receives sums[4·j + 2·r + c] for row g + 8·r
// and column 8·j + 2·t + c.
#pragma once
#include "numbers.cuh"

// Columns lie as [half][column][16 bytes], with the halves so many columns apart.
__device__ inline uint64 describe_columns(const uint4* columns, int apart) {
  return __cvta_generic_to_shared(columns) / 16 | uint64(apart) << 16 | uint64(8) << 32;
}

#define FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define OPERANDS \
  "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(columns), "n"(int(Adds))

// Starts sums = popc(rows & columns), or += if it `Adds`, for 64 columns or for 8.
template <bool Adds>
__device__ inline void start_and_popc(int (&sums)[32], const unsigned (&rows)[4], uint64 columns) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k256.s32.b1.b1.and.popc {%0, %1, %2, %3, %4, %5, %6, %7, "
      "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "
      "%26, "
      "%27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, %37;"
      : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)
      : OPERANDS);
}

template <bool Adds>
__device__ inline void start_and_popc(int (&sums)[4], const unsigned (&rows)[4], uint64 columns) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k256.s32.b1.b1.and.popc {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, %8, %9;"
      : FOUR(0)
      : OPERANDS);
}

// Keeps the compiler from moving a use of these registers across this point.
template <typename T, int N>
__device__ inline void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// After a thread has written columns, and before the barrier that others wait at.
__device__ inline void publish_columns() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void finish_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
