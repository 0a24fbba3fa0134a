// A key or value of an int8 cache: its bytes, and then the m and e of its scale, m * 2^e. ops/attention.py defines it.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats.h"

namespace oe {

struct ScaledBytes {
  using Stored = int8_t;
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  static constexpr int kScaleBytes = 2, kLargest = 127, kLeastExponent = -64;

  // Widens a vector of bytes, without applying the scale.
  static OE_INLINE Vec widen(const Stored* from) {
#if defined(__AVX512BW__)
    return __builtin_convertvector((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)), Vec);
#elif defined(__AVX512F__)
    return __builtin_convertvector(load<Bytes>(from), Vec);
#elif defined(__AVX2__)
    return __builtin_convertvector((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))), Vec);
#else
    // GCC would convert four bytes one at a time. So each lane keeps one byte in place, the low three biased.
    const Bits bytes = (load<uint32_t>(from) ^ 0x808080) & Bits{0xff, 0xff00, 0xff0000, 0xff000000};
    return __builtin_convertvector((Ints)bytes, Vec) * Vec{1, 0x1p-8f, 0x1p-16f, 0x1p-24f} - Vec{128, 128, 128, 0};
#endif
  }

  static OE_INLINE float scale(const Stored* pair) {
    return pair[0] * __builtin_bit_cast(float, (pair[1] + 127) << 23);
  }

  // `scale` in each lane, of a pair that was read as an int16_t.
  static OE_INLINE Vec scales(Ints pairs) {
    return __builtin_convertvector((Ints)((Bits)pairs << 24) >> 24, Vec) * (Vec)(((pairs >> 8) + 127) << 23);
  }

  // Quantizes a vector, with the least scale that clips nothing if `fitted`, and otherwise with a scale of 1.
  static void encode(const float* from, int64_t size, bool fitted, Stored* to) {
    int32_t bits = 0;  // as integers, magnitudes keep their order and NaN is the largest
    for (int64_t d = 0; d < size; ++d) bits = std::max(bits, load<int32_t>(from + d) & INT32_MAX);
    const float peak = __builtin_bit_cast(float, bits), step = peak / kLargest;
    Stored* pair = to + size;
    if (!(peak <= FLT_MAX)) {
      std::fill_n(to, size, 0);
      pair[0] = pair[1] = kLargest;
      return;
    }
    pair[0] = 1, pair[1] = 0;
    if (fitted) {
      pair[1] = std::max((__builtin_bit_cast(int32_t, step / kLargest) >> 23) - 126, kLeastExponent);
      pair[0] = std::clamp<float>(std::ceil(step / scale(pair)), 1, kLargest);
    }
    const float divisor = scale(pair);
    for (int64_t d = 0; d < size; d += kLanes) {
      const Vec steps = max(load_first(from + d, size - d) / divisor, splat(-kLargest));
      // Adding 1.5 * 2^23 rounds to even, and leaves the whole number in the low bits.
      const Ints rounded = (Ints)((steps < kLargest ? steps : splat(kLargest)) + 12582912.f);
      const Bytes bytes = __builtin_convertvector(rounded, Bytes);
      size - d >= kLanes ? store(to + d, bytes) : void(std::memcpy(to + d, &bytes, size - d));
    }
  }
};

template <class F>
constexpr bool kScaled = std::is_same_v<F, ScaledBytes>;

}  // namespace oe
