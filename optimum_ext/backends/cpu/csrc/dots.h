// Each instruction set's way to multiply a word of four unsigned codes by four signed activations.
#pragma once

#include "vec.h"

namespace oe {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
// One instruction adds all four products to 32 bits.
constexpr bool kHasDot = true;
#else
// Two products are added in 16 bits. They fit, since activations are quantized so that no pair's sizes add up to over
// 128. With 4-bit codes, so do the 16 pairs of a whole block.
constexpr bool kHasDot = false;
#endif

#if defined(__ARM_FEATURE_DOTPROD) && !defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kCodeBias = 128;  // what is taken off each code, for an instruction that has no unsigned operand
#else
constexpr int kCodeBias = 0;
#endif

typedef int16_t Halves __attribute__((vector_size(kLanes * 4)));

// In each 16 bits, the sum of the products of both bytes.
OE_INLINE Halves dot_bytes(Bits codes, Bits values) {
#if defined(__AVX512BW__)
  return (Halves)_mm512_maddubs_epi16((__m512i)codes, (__m512i)values);
#else
  const Halves even = (Halves)(codes & 0x00ff00ff), odd = (Halves)(codes >> 8 & 0x00ff00ff);
  return even * ((Halves)(values << 8) >> 8) + odd * ((Halves)values >> 8);
#endif
}

// In each 32 bits, the sum of both halves.
OE_INLINE Ints add_halves(Halves a) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)a << 16) >> 16) + ((Ints)a >> 16);
#endif
}

inline const Halves kOnes = Halves{} + 1;

template <int CodeBits>
struct Dot {
  static constexpr bool kSumsHalves = !kHasDot && CodeBits == 4;

  // A block's running sum, with a word's products added.
  static OE_INLINE Ints add(Ints sum, Bits codes, Bits values) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)values);
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)values);
#elif defined(__ARM_FEATURE_MATMUL_INT8)
    return (Ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)codes, (int8x16_t)values);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)(codes ^ 0x80808080), (int8x16_t)values);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    // A tile takes all 16 registers, and left to itself the compiler would keep some of the sums in memory.
    Ints pairs;
    asm volatile("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"(codes), "x"(values));
    if (!kSumsHalves) asm volatile("vpmaddwd %1, %0, %0" : "+x"(pairs) : "m"(kOnes));
    if (kSumsHalves) asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
    if (!kSumsHalves) asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(pairs));
    return sum;
#else
    const Halves pairs = dot_bytes(codes, values);
    return in_register(kSumsHalves ? (Ints)((Halves)sum + pairs) : sum + add_halves(pairs));
#endif
  }

  static OE_INLINE Ints total(Ints sum) { return kSumsHalves ? add_halves((Halves)sum) : sum; }
};

}  // namespace oe
