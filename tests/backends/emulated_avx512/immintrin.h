// A stand-in for the few AVX-512 instructions that the kernels name, a lane at a time, for a CPU that lacks them.
// It proves the kernels' layouts for 16 lanes and paired bfloat16. It says nothing about the real instructions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));

constexpr int _MM_FROUND_TO_NEG_INF = 1;

template <class Result, int Lanes = 16, class Lane>
Result each_lane(Lane lane) {
  Result result;
  for (int i = 0; i < Lanes; ++i) result[i] = lane(i);
  return result;
}

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_bfloat16(uint32_t bits) { return __builtin_bit_cast(float, bits << 16); }

inline float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? std::ldexp(1024.f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

inline __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }

inline uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  uint16_t bits = 0;
  for (int i = 0; i < 16; ++i) bits |= ((a[i] & b[i]) != 0) << i;
  return bits;
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return each_lane<__m512>([&](int i) { return from_float16(a[i]); });
}

inline __m256i _mm512_cvtneps_pbh(__m512 a) {
  return each_lane<__m256i>([&](int i) { return to_bfloat16(a[i]); });
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  return each_lane<__m512bh, 32>([&](int i) { return to_bfloat16(i < 16 ? low[i] : high[i - 16]); });
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto product = [&](int i) { return from_bfloat16(a[i]) * from_bfloat16(b[i]); };
  return each_lane<__m512>([&](int i) { return sum[i] + product(2 * i + 1) + product(2 * i); });
}

inline __m512 _mm512_reduce_ps(__m512 a, int) {
  return each_lane<__m512>([&](int i) { return std::isinf(a[i]) ? 0 : a[i] - std::floor(a[i]); });
}

inline __m512 _mm512_scalef_ps(__m512 a, __m512 b) {
  return each_lane<__m512>([&](int i) { return a[i] * std::exp2(std::floor(b[i])); });
}
