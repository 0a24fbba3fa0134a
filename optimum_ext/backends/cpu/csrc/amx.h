// Intel's matrix unit, and its products of bfloat16. 16 steps of a strip are one of its operands just as they lie.
#pragma once

#include <algorithm>

#include "formats.h"

namespace oe {

// Whether products in this format go to the unit. Then all of them do, so a row's result doesn't depend on its batch.
template <class F>
constexpr bool kOnAmx = false;

constexpr int kAmxRows = 16;

#if defined(__AMX_BF16__)
constexpr bool kHasAmx = true;
template <>
inline constexpr bool kOnAmx<BFloat16> = true;

// Holding one of these releases the thread's unit at the end. Other libraries use it too, so its shape is never
// trusted.
class Amx {
 public:
  Amx() = default;
  Amx(const Amx&) = delete;
  ~Amx() { _tile_release(); }

  // Gives each of the 8 registers so many rows of one vector.
  static OE_INLINE void shape(const uint8_t (&rows)[8]) {
    struct alignas(64) Shape {
      uint8_t palette, reserved[15];
      uint16_t bytes[16];
      uint64_t rows[2];
    } now;
    asm volatile("" : "=m"(now));  // g++'s intrinsics don't say which memory they read or write
    _tile_storeconfig(&now);
    asm volatile("" : "+m"(now)::"memory");
    constexpr uint64_t kWhole = 0x0040004000400040;
    const bool are_whole = load<uint64_t>(now.bytes) == kWhole && load<uint64_t>(now.bytes + 4) == kWhole;
    if (are_whole && now.rows[0] == load<uint64_t>(rows)) return;
    now = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {load<uint64_t>(rows)}};
    asm volatile("" ::"m"(now));
    _tile_loadconfig(&now);
  }

  // sums[rows][2] = left * strips, for up to 32 rows that lie as [words / 16, rows, 16]. Calls meanwhile() every 16
  // words.
  template <class Meanwhile>
  static OE_INLINE void multiply(Vec (*sums)[2], const float* left, int rows, const bfloat16* const (&strips)[2],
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
  static OE_INLINE void multiply(Vec (*sums)[3], const float* left, int64_t stride, const bfloat16* const (&strips)[3],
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
  static OE_INLINE void begin(int rows) {
    const uint8_t upper = std::min(rows, kAmxRows), lower = std::max(rows - kAmxRows, 1);
    shape({upper, upper, lower, lower, upper, lower, kAmxRows, kAmxRows});
  }
};
#else
constexpr bool kHasAmx = false;

struct Amx {  // never called, but named in branches for the unit
  template <class... Arguments>
  static void multiply(Arguments...);
};
#endif

}  // namespace oe
