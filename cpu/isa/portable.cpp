// Any processor: 128-bit vectors that the compiler maps to whatever the baseline has.
#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "../kernels/all.h"

namespace qnet {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  static constexpr Tiling kStepTiling = {2, 16};
  static constexpr int kBitsPerWord = 32;
  static constexpr bool kSignedBytes = false;

  static Floats larger(Floats a, Floats b) { return a > b ? a : b; }
  static Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
  static Floats maximum(Floats a, Floats b) { return Floats(Ints(larger(a, b)) | (a != a)); }

  // Adding 2^23 leaves no bits for a fraction.
  static Floats round(Floats a) {
    constexpr float kWhole = 0x1p23f;
    const Floats up = a < kWhole ? (a + kWhole) - kWhole : a;
    const Floats down = a > -kWhole ? (a - kWhole) + kWhole : a;
    return a >= 0 ? up : down;
  }

  static uint16_t at_least(Floats a, Floats b) {
    const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
  }

  static void store_bytes(int8_t* to, Ints a) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = int8_t(a[lane]);
  }
  static void store_shorts(int16_t* to, Ints a) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = int16_t(a[lane]);
  }

  using BitPairs = void;
  using Bytes = void;

  struct Reals : WholeSums<Floats> {
    static constexpr Tiling kTiling = {4, 8};
    static Sum add(Sum sum, Floats x, Floats w) { return x * w + sum; }
  };

  // Adds neighbouring bits, then pairs, then nibbles, leaving a count in each byte.
  struct Bits {
    using Sum = Words;
    static constexpr Tiling kTiling = {4, 8};
    static constexpr int kCapacity = UINT8_MAX / 8;
    static Sum add(Sum sum, Words x, Words w) {
      x ^= w;
      x -= x >> 1 & 0x55555555;
      x = (x & 0x33333333) + (x >> 2 & 0x33333333);
      return sum + ((x + (x >> 4)) & 0x0f0f0f0f);
    }
    static Words total(Sum sum) {
      const Words pairs = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
      return (pairs & 0xffff) + (pairs >> 16);
    }
  };

  struct Shorts : WholeSums<Words> {
    static constexpr Tiling kTiling = {4, 8};
    static Sum add(Sum sum, Words x, Words w) {
#if defined(__SSE2__)  // which has no 32-bit multiplication, but has just this
      return sum + Sum(_mm_madd_epi16(__m128i(x), __m128i(w)));
#else
      const auto high = [](Words pairs) { return Words(Ints(pairs) >> 16); };
      const auto low = [&](Words pairs) { return high(pairs << 16); };
      return sum + low(x) * low(w) + high(x) * high(w);
#endif
    }
  };
};

}  // namespace

extern const Kernels kPortable = make_kernels<Portable>("portable");

}  // namespace qnet
