// Each instruction set's way to multiply a word of unsigned codes by signed activations.
#pragma once

#include "vec.h"

namespace oe {

typedef int16_t Halves __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// In each 32 bits, the sum of the products of both halves. In plain C++, each product must fit in 16 bits.
OE_INLINE Ints dot_halves(Ints a, Ints b) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const Bits products = (Bits)((Halves)a * (Halves)b);
  return ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
#endif
}

// In each 16 bits, the sum of the products of both bytes, which must fit.
OE_INLINE Halves dot_bytes(Ints codes, Ints values) {
#if defined(__AVX512BW__)
  return (Halves)_mm512_maddubs_epi16((__m512i)codes, (__m512i)values);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Halves)_mm256_maddubs_epi16((__m256i)codes, (__m256i)values);
#else
  return ((Halves)codes & 0xff) * ((Halves)((Bits)values << 8) >> 8) + ((Halves)codes >> 8) * ((Halves)values >> 8);
#endif
}

// The product of numbers that each fit in 16 bits.
OE_INLINE Ints multiply_small(Ints natural, Ints b) {
#if defined(__AVX2__) && (defined(__AVX512BW__) || !defined(__AVX512F__))
  return dot_halves(natural, b);
#else
  return natural * b;
#endif
}

// A word of codes is multiplied in kParts: whole, or its even codes and then its odd ones.
template <int CodeBits>
struct Dot {
  static constexpr int kPerWord = 32 / CodeBits, kParts = kHasVnni && CodeBits == 8 ? 1 : 2;
  // Without VNNI, 8-bit codes are multiplied as halves, and 4-bit ones are summed in halves, which hold 32 products.
  using Value = std::conditional_t<!kHasVnni && CodeBits == 8, int16_t, int8_t>;
  static constexpr bool kSumsHalves = !kHasVnni && CodeBits == 4;

  static OE_INLINE Ints part(Bits word, int index) {
    return (Ints)(kParts == 1 ? word : word >> CodeBits * index & (CodeBits == 4 ? 0x0f0f0f0f : 0x00ff00ff));
  }

  static OE_INLINE Ints add(Ints sum, Ints codes, Ints values) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)values);
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)values);
#else
    return kSumsHalves ? (Ints)((Halves)sum + dot_bytes(codes, values)) : sum + dot_halves(codes, values);
#endif
  }
};

}  // namespace oe
