// Products of bfloat16 on Intel's matrix unit. 16 steps of a strip are one of its operands just as they lie.
#pragma once

#include <algorithm>

#include "formats.h"

namespace oe {

// Whether products in this format go to the unit. Then all of them do, so a row's result doesn't depend on its batch.
template <class F>
constexpr bool kOnAmx = false;

constexpr int kAmxRows = 16;

#if defined(__AMX_BF16__)
template <>
inline constexpr bool kOnAmx<BFloat16> = true;

// The unit, for as long as this lives. Other libraries use it too, so its shape is not trusted beyond that.
class Amx {
 public:
  Amx() = default;
  Amx(const Amx&) = delete;
  ~Amx() { _tile_release(); }

  // sums[rows][2] = left * strips, for up to 32 rows that lie as [words / 16, rows, 16]. Calls meanwhile() every 16
  // words.
  template <class Meanwhile>
  OE_INLINE void multiply(Vec (*sums)[2], const float* left, int rows, const bfloat16* const (&strips)[2],
                          int64_t words, Meanwhile meanwhile) {
    const bool tall = rows > kAmxRows;
    begin(rows);
    _tile_zero(0);
    _tile_zero(1);
    if (tall) {
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int64_t word = 0; word < words; word += kLanes, left += rows * kLanes) {
      _tile_loadd(4, left, sizeof(Vec));
      _tile_loadd(6, strips[0] + word * 2 * kLanes, sizeof(Vec));
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, strips[1] + word * 2 * kLanes, sizeof(Vec));
      _tile_dpbf16ps(1, 4, 7);
      if (tall) {
        _tile_loadd(5, left + kAmxRows * kLanes, sizeof(Vec));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      meanwhile();
    }
    _tile_stored(0, &sums[0][0], sizeof(*sums));
    _tile_stored(1, &sums[0][1], sizeof(*sums));
    if (tall) {
      _tile_stored(2, &sums[kAmxRows][0], sizeof(*sums));
      _tile_stored(3, &sums[kAmxRows][1], sizeof(*sums));
    }
  }

  // sums[16][3] = left * strips, for rows that are `stride` words apart.
  OE_INLINE void multiply(Vec (*sums)[3], const float* left, int64_t stride, const bfloat16* const (&strips)[3],
                          int64_t words) {
    begin(2 * kAmxRows);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    for (int64_t word = 0; word < words; word += kLanes) {
      _tile_loadd(4, left + word, stride * sizeof(float));
      _tile_loadd(5, strips[0] + word * 2 * kLanes, sizeof(Vec));
      _tile_dpbf16ps(0, 4, 5);
      _tile_loadd(6, strips[1] + word * 2 * kLanes, sizeof(Vec));
      _tile_dpbf16ps(1, 4, 6);
      _tile_loadd(7, strips[2] + word * 2 * kLanes, sizeof(Vec));
      _tile_dpbf16ps(2, 4, 7);
    }
    _tile_stored(0, &sums[0][0], sizeof(*sums));
    _tile_stored(1, &sums[0][1], sizeof(*sums));
    _tile_stored(2, &sums[0][2], sizeof(*sums));
  }

 private:
  // Registers 0, 1 and 4 take the first 16 rows, and 2, 3 and 5 any others.
  OE_INLINE void begin(int rows) {
    if (rows_ != rows) {
      const uint8_t upper = std::min(rows, kAmxRows), lower = std::max(rows - kAmxRows, 1);
      const struct alignas(64) {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
      } shape{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {upper, upper, lower, lower, upper, lower, kAmxRows, kAmxRows}};
      asm volatile("ldtilecfg %0" ::"m"(shape));
      rows_ = rows;
    }
    asm volatile("" ::: "memory");  // g++'s tile loads don't say that they read memory
  }

  int rows_ = 0;
};
#else
class Amx;
#endif

template <class F>
using AmxFor = std::conditional_t<kOnAmx<F>, Amx, std::nullptr_t>;

}  // namespace oe
