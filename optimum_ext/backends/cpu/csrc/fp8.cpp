// fp8 codes in products: widened as they go for very few rows, and rounded to int8 for more.
#include <cmath>

#include "blockwise.h"

namespace oe {
namespace {

constexpr int kBlock = 32;

void copy_row(const float* row, int64_t depth, float* to, BlockScale*, int64_t rows) {
  for (int64_t first = 0; first < depth; first += kBlock, to += rows * kBlock) {
    for (int k = 0; k < kBlock; k += kLanes) store(to + k, load_first(row + first + k, depth - first - k));
  }
}

template <int Rows, int Strips>
__attribute__((noinline)) void multiply_rows(const BlockTile& given, Vec* __restrict results) {
  const BlockTile tile = given;
  FetchNear<Strips> fetch(tile, tile.blocks);
  const float* left = tile.staged;
  std::fill_n(results, Rows * Strips, Vec{});
  for (int64_t b = 0; b < tile.blocks; ++b, left += Rows * kBlock) {
    const int64_t at = tile.offsets[b];
    fetch.step();
    Vec sums[Rows][Strips] = {};
    _Pragma("GCC unroll 2") for (int k = 0; k < kBlock; k += 2) {
      OE_UNROLL for (int s = 0; s < Strips; ++s) {
        const auto [first, second] = E4m3::widen(tile.sources[s] + at + k * kLanes);
        OE_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][s] = sums[r][s] + first * left[r * kBlock + k] + second * left[r * kBlock + k + 1];
        }
      }
    }
    OE_UNROLL for (int s = 0; s < Strips; ++s) {
      const Vec scales = tile.head.scales(tile.strips[s] + tile.heads[b]) * E4m3::kFactor;
      OE_UNROLL for (int r = 0; r < Rows; ++r) results[r * Strips + s] += sums[r][s] * scales;
    }
  }
}

void multiply(const BlockTile& tile, int strips, Vec* results) {
  with_constant<kFewRows>(tile.rows, [&](auto rows) {
    strips == kStrips ? multiply_rows<rows, kStrips>(tile, results) : multiply_rows<rows, kStreams>(tile, results);
  });
}

// Rounding to int8 scales a block by the power of two that brings its largest value to 64 or more. So codes down to an
// eighth of that stay exact.
constexpr int kWideBlock = 64;
typedef uint8_t Bytes __attribute__((vector_size(sizeof(Vec))));

// The largest exponent among each lane's codes.
OE_INLINE Ints top_exponents(const uint8_t* from) {
  Bytes tops = {};
  OE_UNROLL for (int k = 0; k < kWideBlock; k += 4) {
    const Bytes exponents = load<Bytes>(from + k * kLanes) & 0x78;
    tops = exponents > tops ? exponents : tops;
  }
  Ints top = {};
  OE_UNROLL for (int k = 0; k < 4; ++k) {
    const Ints quarter = (Ints)zero_extend_bytes(reinterpret_cast<const uint8_t*>(&tops) + k * kLanes);
    top = quarter > top ? quarter : top;
  }
  return top >> 3;
}

OE_INLINE void round_as_floats(const uint8_t* from, Ints top, uint8_t* to) {
  constexpr float kRounder = 12582912.f + 128;               // 1.5 * 2^23, as in exp2, and the zero
  constexpr uint32_t kRounders = 0x4b400000u + 0x40000000u;  // what its other bits add to a word
  const Vec inverse = (Vec)((127 + 13 - top) << 23) * E4m3::kFactor;
  const auto rounded = [&](int k) {
    const auto [even, odd] = E4m3::widen(from + k * kLanes);
    return (Bits)(even * inverse + kRounder) + ((Bits)(odd * inverse + kRounder) << 8);
  };
  _Pragma("GCC unroll 4") for (int k = 0; k < kWideBlock; k += 4) {
    store(to + k * kLanes, rounded(k) + (rounded(k + 2) << 16) - kRounders);
  }
}

#if defined(__AVX512BW__)
// The same through a table of the top 8 exponents' codes, in fewer instructions. No subnormal may be among those.
__attribute__((target("avx512vbmi"))) bool round_by_table(const uint8_t* from, Ints top, uint8_t* to) {
  static const auto tables = [] {
    Bytes table, by_lane;
    for (int i = 0; i < 64; ++i) {
      table[i] = 128 + std::lrint(std::ldexp(8 + i % 8, i / 8 - 4)), by_lane[i] = i % 4 * kLanes + i / 4;
    }
    return std::pair{table, by_lane};
  }();
  const auto [table, by_lane] = tables;
  if (_mm512_cmplt_epi32_mask((__m512i)top, _mm512_set1_epi32(8))) return false;
  const __m512i least = (__m512i)((top - 7) * 0x08080808);
  OE_UNROLL for (int k = 0; k < kWideBlock; k += 4) {
    const __m512i codes = _mm512_permutexvar_epi8((__m512i)by_lane, load<__m512i>(from + k * kLanes));
    const __m512i sizes =
        _mm512_permutexvar_epi8(_mm512_subs_epu8((__m512i)((Bytes)codes & 0x7f), least), (__m512i)table);
    store(to + k * kLanes, _mm512_mask_sub_epi8(sizes, _mm512_movepi8_mask(codes), __m512i{}, sizes));
  }
  return true;
}
#endif

}  // namespace

const BlockKernel kFp8Kernel = {kBlock, kBlock, kFewRows, copy_row, nullptr, multiply};

void unpack_fp8(const BlockTile& given, int strips, uint8_t* to) {
  const BlockTile tile = given;
  FetchNext<kStrips> fetch(tile, strips * tile.blocks);
  for (int s = 0; s < strips; ++s) {
    for (int64_t b = 0; b < tile.blocks; ++b, to += unpacked_bytes(kWideBlock)) {
      const uint8_t* from = tile.sources[s] + tile.offsets[b];
      const Ints top = top_exponents(from);
      fetch.step();
      store(to + kWideBlock * kLanes, tile.head.scales(tile.strips[s] + tile.heads[b]) * (Vec)((127 - 13 + top) << 23));
#if defined(__AVX512BW__)
      if (__builtin_cpu_supports("avx512vbmi") && round_by_table(from, top, to)) continue;
#endif
      round_as_floats(from, top, to);
    }
  }
}

}  // namespace oe
