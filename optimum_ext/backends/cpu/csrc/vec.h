// The one vector type that every kernel is written in. The compiler maps it to AVX-512, AVX2, SSE or NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// clang 14 spells these without the underscore.
#if defined(__AMXTILE__) && !defined(__AMX_TILE__)
#define __AMX_TILE__ 1
#define __AMX_BF16__ 1
#define __AMX_INT8__ 1
#endif

#define OE_INLINE inline __attribute__((always_inline))
#define OE_UNROLL _Pragma("GCC unroll 16")

namespace oe {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V = Vec>
OE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
OE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// As x86 numbers them, and elsewhere 0.
inline int cpu_family() {
  unsigned version = 0;
#if defined(__x86_64__)
  unsigned unused[3];
  __get_cpuid(1, &version, unused, unused + 1, unused + 2);
#endif
  return (version >> 8 & 0xf) + (version >> 20 & 0xff);
}

// Without the empty asm, GCC drops a loop that does nothing else.
OE_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

// As `prefetch`, but only as far as the L2 cache.
OE_INLINE void prefetch_far(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// Hides a value from the compiler. It would otherwise reorder a chain of integer sums, and run out of registers.
OE_INLINE Ints in_register(Ints value) {
#if defined(__aarch64__)
  asm("" : "+w"(value));
#elif defined(__x86_64__) && (defined(__AVX512BW__) || !defined(__AVX512F__))
  asm("" : "+v"(value));
#endif
  return value;
}

// Reads at most `count` floats, and gives zeros for the rest.
OE_INLINE Vec load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  if (count > 0) std::memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}

OE_INLINE void store_first(float* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  if (count > 0) std::memcpy(to, lanes, count * sizeof(float));
}

OE_INLINE Vec splat(float value) { return value - Vec{}; }
OE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

OE_INLINE Bits zero_extend(Shorts value) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)value);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)value);
#else
  return __builtin_convertvector(value, Bits);
#endif
}

OE_INLINE Bits zero_extend_bytes(const uint8_t* from) {
#if defined(__AVX512BW__)
  return (Bits)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Bits);
#endif
}

// Stores each lane as a byte, which must hold it. With AVX2 alone, GCC would move one lane at a time.
OE_INLINE void store_bytes(int8_t* to, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(values, Bytes));
#endif
}

// These lanes of a followed by b.
template <int... Lane, class V>
OE_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

// Lane i of the result is lane i ^ Distance.
template <int Distance, int... Lane>
OE_INLINE Ints swap_lanes(Ints a, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Distance)...>(a, a);
}

// All lanes combined, in every lane.
template <int Distance = kLanes / 2, class Combine>
OE_INLINE Ints across_lanes(Ints a, Combine combine) {
  a = combine(a, swap_lanes<Distance>(a, kEachLane));
  if constexpr (Distance > 1) a = across_lanes<Distance / 2>(a, combine);
  return a;
}

// Lanes First, First + 2, ... of a followed by b.
template <int First, int... Lane>
OE_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(2 * Lane + First)...>(a, b);
}

// Lane i of the result is the sum of all lanes of values[i], for the first Count values.
template <int Count = kLanes>
OE_INLINE Vec sum_each(const Vec* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    const Vec a = sum_each<Count / 2>(values), b = sum_each<Count / 2>(values + Count / 2);
    return every_other<0>(a, b, kEachLane) + every_other<1>(a, b, kEachLane);
  }
}

OE_INLINE void transpose(Vec (&rows)[kLanes]) {
  OE_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec moved[kLanes];
    OE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      moved[i] = every_other<0>(rows[2 * i], rows[2 * i + 1], kEachLane);
      moved[kLanes / 2 + i] = every_other<1>(rows[2 * i], rows[2 * i + 1], kEachLane);
    }
    OE_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = moved[i];
  }
}

constexpr float kLog2E = 1.44269504f;

// 2^x, to a few units in the last place. Exactly 0 below 2^-100, so that a masked score weighs nothing and no
// product turns denormal; NaN stays NaN.
OE_INLINE Vec exp2(Vec x) {
  x = x > 127.f ? splat(127.f) : x;
  const Vec shifted = x + 12582912.f;  // 1.5 * 2^23: the low bits now hold round(x)
  const Vec f = x - (shifted - 12582912.f);
  Vec sum = splat(1.5403530e-4f);  // the Taylor series of 2^f: ln(2)^n / n!
  sum = sum * f + 1.3333558e-3f;
  sum = sum * f + 9.6181291e-3f;
  sum = sum * f + 5.5504109e-2f;
  sum = sum * f + 2.4022651e-1f;
  sum = sum * f + 6.9314718e-1f;
  sum = sum * f + 1.f;
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -100.f ? Vec{} : sum * power;
}

OE_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
OE_INLINE Vec with_sign(Vec size, Vec of) { return (Vec)((Bits)size | ((Bits)of & 0x80000000)); }

// Near 0 by its Taylor series, since there the quotient would lose digits.
OE_INLINE Vec tanh(Vec x) {
  const Vec s = x * x;
  const Vec near = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return s < 0.09f ? near : with_sign(1.f - 2.f / (exp2(abs(x) * (2 * kLog2E)) + 1.f), x);
}

OE_INLINE Vec silu(Vec x) { return x / (1.f + exp2(x * -kLog2E)); }

}  // namespace oe
