// The PTX that has no spelling in CUDA C++ without NVIDIA's headers. All of it needs sm_80.
//
// In a matrix instruction, lane 4·g + t receives rows g and g + 8 at columns 2t and 2t + 1.
#pragma once
#include "numbers.cuh"

// sums += popc(rows & columns), for 16 rows and 8 columns of 256 bits.
__device__ inline void and_popc(int (&sums)[4], uint4 rows, uint64 columns) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(unsigned(columns)),
        "r"(unsigned(columns >> 32)));
}

// sums += rows · columns, for 16 rows and 8 columns of 16 values.
#define MULTIPLY_ADD(Type, name)                                                          \
  __device__ inline void multiply_add(Type, float (&sums)[4], uint4 rows, unsigned first, \
                                      unsigned second) {                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                            \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(first), "r"(second));   \
  }
MULTIPLY_ADD(Half, "f16")
MULTIPLY_ADD(BFloat16, "bf16")

// Four 8×8 matrices of 16-bit values from shared memory. Lane 8·m + r points at row r of matrix m.
template <bool Transposed>
__device__ inline uint4 load_matrices(const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  uint4 m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  }
  return m;
}

// The value, or 0. It is predicated by hand: a branch would make each load wait for the one before.
#define LOAD_IF(Type, Bits, size, kind)                                                            \
  __device__ inline Type load_if(bool is_there, const Type* address) {                             \
    Bits bits;                                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; mov." size " %0, 0; @p ld.global.nc." size \
                 " %0, [%1]; }"                                                                    \
                 : "=&" kind(bits)                                                                 \
                 : "l"(address), "r"(int(is_there)));                                              \
    return {bits};                                                                                 \
  }
LOAD_IF(uint64, uint64, "b64", "l")
LOAD_IF(float, float, "b32", "f")
LOAD_IF(Half, unsigned short, "b16", "h")
LOAD_IF(BFloat16, unsigned short, "b16", "h")

// The same pointer, which the compiler now keeps whole. Otherwise it would move parts of the sums
// that follow out of the loop, and run out of registers for them.
template <typename T>
__device__ inline T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void start_copy(uint4* shared, const uint4* global) {
  const unsigned target = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(global));
}

// Waits for the copies of the whole block.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Unlike fmaxf, it keeps a NaN.
__device__ inline float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
