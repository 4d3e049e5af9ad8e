// AVX2 with AVX-VNNI: Alder Lake and later, which have no AVX-512.
#include "avx2.h"

namespace qnet {
namespace {

// In assembly, as in avx512.h. `{vex}` asks for the encoding that needs no AVX-512.
struct AvxVnni : Avx2 {
  struct Bytes : WholeSums<Words> {
    static constexpr Tiling kTiling = {6, 16};
    static Sum add(Sum sum, Words x, Words w) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
      return sum;
    }
  };

  struct Shorts : WholeSums<Words> {
    static constexpr Tiling kTiling = {6, 16};
    static Sum add(Sum sum, Words x, Words w) {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
      return sum;
    }
  };
};

}  // namespace

extern const Kernels kAvxVnni = make_kernels<AvxVnni>("avxvnni");

}  // namespace qnet
