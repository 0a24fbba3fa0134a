// How each dtype is stored, widened to float32 and multiplied.
//
// A matrix is read as strips of kLanes columns. One step down a strip holds kPair consecutive values of each column.
// The other operand is read as 32-bit words, each broadcast to all lanes; a step consumes kWordsPerStep of them.
#pragma once

#include "dtypes.h"
#include "vec.h"

namespace oe {

// In each lane, both values rounded to bfloat16.
OE_INLINE Vec as_pairs(Vec low, Vec high) {
  const Bits a = (Bits)low + 0x8000, b = (Bits)high + 0x8000;
#if defined(__AVX512BW__)
  const __m512i upper_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return (Vec)_mm512_mask_shuffle_epi8((__m512i)b, 0x3333333333333333, (__m512i)a, upper_halves);
#else
  return (Vec)(a >> 16 | (b & 0xffff0000));
#endif
}

// Arithmetic in float32: a word is one float.
struct FloatWords {
  static constexpr int kValuesPerWord = 1;
  static OE_INLINE Vec words(const float* values, int64_t count) { return load_first(values, count); }
  // Stores kLanes values as words, in kLanes / kValuesPerWord floats.
  static OE_INLINE void put(float* to, Vec values) { store(to, values); }
  static OE_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
  // In each lane, the word that holds 2 to the power of that lane of the next kValuesPerWord vectors.
  static OE_INLINE Vec powers(const Vec* exponents) { return exp2(exponents[0]); }
  static OE_INLINE Vec ones() { return splat(1.f); }
};

struct Float32 : FloatWords {
  using Stored = float;
  static constexpr int kPair = 1, kWordsPerStep = 1;
  static OE_INLINE Vec widen(const Stored* from) { return load(from); }
  static OE_INLINE Vec operand(const Stored* step, int) { return widen(step); }
};

struct Float16 : FloatWords {
  using Stored = float16;
  static constexpr int kPair = 1, kWordsPerStep = 1;
  static OE_INLINE Vec widen(const Stored* from) { return widen(load<Shorts>(from)); }
  static OE_INLINE Vec widen(Shorts bits) {
#if defined(__AVX512F__)
    return (Vec)_mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
    return (Vec)_mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
    return (Vec)vcvt_f32_f16((float16x4_t)bits);
#else
    const Bits half = zero_extend(bits), magnitude = (half & 0x7fff) << 13;
    const Vec subnormal = __builtin_convertvector((Ints)(half & 0x3ff), Vec) * 0x1p-24f;
    const Bits rebiased = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : magnitude + (112 << 23);
    return (Vec)((magnitude < 0x00800000 ? (Bits)subnormal : rebiased) | (half & 0x8000) << 16);
#endif
  }
  static OE_INLINE Vec operand(const Stored* step, int) { return widen(step); }
};

// An fp8 code with its bits moved apart is a float16 of a 256th of its value, subnormals included.
struct E4m3 {
  static constexpr float kFactor = 256;

  // Two vectors of codes, over kFactor.
  static OE_INLINE std::pair<Vec, Vec> widen(const uint8_t* from) {
    typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
    typedef int16_t Both __attribute__((vector_size(4 * kLanes)));
#if defined(__AVX512BW__)
    const Both bits = (Both)_mm512_cvtepi8_epi16(load<__m256i>(from)) * 128 & ~0x4000;
    const Shorts halves[] = {(Shorts)_mm512_castsi512_si256((__m512i)bits),
                             (Shorts)_mm512_extracti64x4_epi64((__m512i)bits, 1)};
#elif defined(__AVX2__) && !defined(__AVX512F__)
    const Both bits = (Both)_mm256_cvtepi8_epi16(load<__m128i>(from)) * 128 & ~0x4000;
    const Shorts halves[] = {(Shorts)_mm256_castsi256_si128((__m256i)bits),
                             (Shorts)_mm256_extracti128_si256((__m256i)bits, 1)};
#else
    Shorts halves[2];
    store(halves, __builtin_convertvector(load<Bytes>(from), Both) * 128 & ~0x4000);
#endif
    return {Float16::widen(halves[0]), Float16::widen(halves[1])};
  }
};

// Stored in pairs, so that a shift and a mask widen a step.
struct WidenedBFloat16 : FloatWords {
  using Stored = bfloat16;
  static constexpr int kPair = 2, kWordsPerStep = 2;
  static OE_INLINE Vec widen(const Stored* from) { return (Vec)(zero_extend(load<Shorts>(from)) << 16); }
  static OE_INLINE Vec operand(const Stored* step, int word) {
    return (Vec)(word == 0 ? load<Bits>(step) << 16 : load<Bits>(step) & 0xffff0000);
  }
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
// The CPU multiplies pairs itself: a word is two bfloat16 values.
struct BFloat16 : WidenedBFloat16 {
  static constexpr int kValuesPerWord = 2, kWordsPerStep = 1;
  static OE_INLINE Vec operand(const Stored* step, int) { return load(step); }
  // Hidden from GCC 12 for Arm, which would write the constant as a float16.
  static OE_INLINE Vec ones() { return (Vec)in_register(Ints{} + 0x3f803f80); }
#if defined(__aarch64__)
  static OE_INLINE Vec words(const float* values, int64_t count) {
    const bfloat16x8_t low = vcvtq_low_bf16_f32((float32x4_t)load_first(values, count));
    return __builtin_bit_cast(Vec, vcvtq_high_bf16_f32(low, (float32x4_t)load_first(values + kLanes, count - kLanes)));
  }
  static OE_INLINE void put(float* to, Vec values) { store(to, vcvt_bf16_f32((float32x4_t)values)); }
  static OE_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
    return (Vec)vbfdotq_f32((float32x4_t)sum, __builtin_bit_cast(bfloat16x8_t, a), __builtin_bit_cast(bfloat16x8_t, b));
  }
  static OE_INLINE Vec powers(const Vec* exponents) { return as_pairs(exp2(exponents[0]), exp2(exponents[1])); }
#else
  static OE_INLINE Vec words(const float* values, int64_t count) {
    return (Vec)_mm512_cvtne2ps_pbh(load_first(values + kLanes, count - kLanes), load_first(values, count));
  }
  static OE_INLINE void put(float* to, Vec values) { store(to, _mm512_cvtneps_pbh(values)); }
  static OE_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
  static OE_INLINE Vec powers(const Vec* exponents) {
    const auto power = [](Vec x) {  // a cubic is within 1e-4 of 2^f on [0, 1), far finer than bfloat16
      const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
      return (Vec)_mm512_scalef_ps(((0.0770670f * f + 0.2276450f) * f + 0.6951168f) * f + 1.f, x);
    };
    return as_pairs(power(exponents[0]), power(exponents[1]));
  }
#endif
};
#else
using BFloat16 = WidenedBFloat16;
#endif

// Widens at most `count` values, and gives zeros for the rest.
template <class F>
OE_INLINE Vec widen_first(const typename F::Stored* from, int64_t count) {
  if (count >= kLanes) return F::widen(from);
  typename F::Stored lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
  return F::widen(lanes);
}

}  // namespace oe
