// NEON with the dot product of ARMv8.2: Cortex-A55, A76 and later, Graviton 2, Apple's.
#include "neon.h"

namespace qnet {
namespace {

struct NeonDot : Neon {
  struct Bytes {
    using Sum = Ints;
    static constexpr Tiling kTiling = {5, 16};
    static constexpr int kCapacity = kUnlimited;
    static Sum add(Sum sum, Words x, Words w) { return vdotq_s32(sum, int8x16_t(x), int8x16_t(w)); }
    static Words total(Sum sum) { return Words(sum); }
  };
};

}  // namespace

extern const Kernels kNeonDot = make_kernels<NeonDot>("neondot");

}  // namespace qnet
