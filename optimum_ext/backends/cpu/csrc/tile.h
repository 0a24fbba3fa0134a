// The register tile under every matrix product.
#pragma once

#include "formats.h"

namespace oe {

// sums[Rows][Strips] += a[Rows][steps] * strips[Strips][steps], over the steps from `first` to `last`.
// `word(row, index)` gives a word of the left operand. The loops must unroll fully, or the sums leave the registers.
template <class F, int Rows, int Strips, class Word>
OE_INLINE void multiply_tile(Vec (&sums)[Rows][Strips], Word word, const typename F::Stored* const (&strips)[Strips],
                             int64_t first, int64_t last) {
  for (int64_t step = first; step < last; ++step) {
    OE_UNROLL for (int part = 0; part < F::kWordsPerStep; ++part) {
      Vec right[Strips];
      OE_UNROLL for (int s = 0; s < Strips; ++s) right[s] = F::operand(strips[s] + step * kLanes * F::kPair, part);
      OE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec left = (Vec)(load<uint32_t>(word(r, step * F::kWordsPerStep + part)) - Bits{});
        OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = F::multiply_add(sums[r][s], left, right[s]);
      }
    }
  }
}

// Calls `body` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
OE_INLINE void with_constant(int64_t count, Body body) {
  if (count == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace oe
