// AVX-512 F and BW alone: Skylake servers.
#include "avx512.h"

namespace qnet {

extern const Kernels kAvx512Bw = make_kernels<Avx512Bw>("avx512bw");

}  // namespace qnet
