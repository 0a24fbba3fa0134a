// A stand-in for the few AVX-512 and AMX instructions that the kernels name, a lane at a time, for a CPU that lacks
// them. It proves the kernels' layouts for 16 lanes, paired bfloat16 and tiles. It says nothing about the real
// instructions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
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

inline int32_t dot_of_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes) {
  int32_t sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(unsigned_bytes >> shift) * int8_t(signed_bytes >> shift);
  return sum;
}

inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return each_lane<__m512i>([&](int i) { return sum[i] + dot_of_bytes(a[i], b[i]); });
}

inline void _mm512_stream_ps(float* to, __m512 a) {
  if (reinterpret_cast<uintptr_t>(to) % 64) std::abort();
  std::memcpy(to, &a, 64);
}

inline void _mm_sfence() {}

// Like the real unit, it stops the process at a register that has no shape, or at shapes that don't agree.
inline thread_local struct {
  uint8_t config[64];
  uint32_t tiles[8][16][16];

  int rows(int tile) const {
    if (config[0] != 1 || config[16 + 2 * tile] != 64) std::abort();
    return config[48 + tile];
  }

  template <class Add>
  void multiply(int c, int a, int b, Add add) {
    if (rows(c) != rows(a) || rows(b) != 16) std::abort();
    for (int r = 0; r < rows(c); ++r) {
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 16; ++n) tiles[c][r][n] = add(tiles[c][r][n], tiles[a][r][k], tiles[b][k][n]);
      }
    }
  }
} amx;

inline void _tile_release() { amx = {}; }
inline void _tile_loadconfig(const void* from) { amx = {}, std::memcpy(amx.config, from, 64); }
inline void _tile_storeconfig(void* to) { std::memcpy(to, amx.config, 64); }
inline void _tile_zero(int tile) { std::memset(amx.tiles[tile], 0, 64 * amx.rows(tile)); }

inline void _tile_loadd(int tile, const void* from, long stride) {
  for (int r = 0; r < amx.rows(tile); ++r) std::memcpy(amx.tiles[tile][r], (const char*)from + r * stride, 64);
}

inline void _tile_stored(int tile, void* to, long stride) {
  for (int r = 0; r < amx.rows(tile); ++r) std::memcpy((char*)to + r * stride, amx.tiles[tile][r], 64);
}

inline void _tile_dpbsud(int c, int a, int b) {
  amx.multiply(c, a, b, [](uint32_t sum, uint32_t x, uint32_t y) { return sum + dot_of_bytes(y, x); });
}

inline void _tile_dpbf16ps(int c, int a, int b) {
  amx.multiply(c, a, b, [](uint32_t sum, uint32_t x, uint32_t y) {
    const float products = from_bfloat16(x) * from_bfloat16(y) + from_bfloat16(x >> 16) * from_bfloat16(y >> 16);
    return __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, sum) + products);
  });
}
