// AVX-512 with VNNI but without VPOPCNTDQ: Cascade Lake.
#include "avx512.h"

namespace qnet {

extern const Kernels kAvx512Vnni = make_kernels<Avx512Vnni>("avx512vnni");

}  // namespace qnet
