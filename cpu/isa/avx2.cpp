// AVX2 with FMA: Haswell, Zen and later.
#include "avx2.h"

namespace qnet {

extern const Kernels kAvx2 = make_kernels<Avx2>("avx2");

}  // namespace qnet
