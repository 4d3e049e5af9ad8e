// NEON on any 64-bit ARM processor, such as the Cortex-A53 and A72.
#include "neon.h"

namespace qnet {

extern const Kernels kNeon = make_kernels<Neon>("neon");

}  // namespace qnet
