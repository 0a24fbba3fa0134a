// Rows of activations times strips of a weight: what linear layers and experts are both made of.
#pragma once

#include "threads.h"
#include "tile.h"
#include "weight.h"

namespace oe {

constexpr int kRows = kRegisters == 32 ? 12 : 6, kStrips = 2;
constexpr int kFewRows = 2, kAheadBytes = kLanes == 16 ? 4096 : 1024;  // the best distances on Zen 5 and Zen 3
constexpr int64_t kBlockBytes = 512 << 10;  // a thread's rows stay in its L2 cache while the weights pass by

// A block of rows as words. Each tile's are laid out [words / kLanes, rows, kLanes], to be read through one pointer.
template <class F>
struct Staged {
  float* data;
  int64_t rows, words;

  int64_t tiles() const { return ceil_div(rows, kRows); }

  // Calls visit(row, first, stride): the row's words lie in vectors `stride` apart.
  template <class Visit>
  OE_INLINE void each_row(Visit visit) const {
    for (int64_t t = 0, count = tiles(); t < count; ++t) {
      const Share part(rows, count, t);
      for (int64_t r = 0; r < part.size; ++r) {
        visit(part.begin + r, data + part.begin * words + r * kLanes, part.size * kLanes);
      }
    }
  }

  // `source(row)` points to `depth` floats.
  template <class Source>
  void fill(int64_t depth, Source source) const {
    each_row([&, count = words](int64_t row, float* to, int64_t stride) {
      const float* from = source(row);
      for (int64_t word = 0; word < count; word += kLanes, to += stride) {
        store(to, F::words(from + word * F::kValuesPerWord, depth - word * F::kValuesPerWord));
      }
    });
  }
};

// The strips that one pass over the rows covers: two neighbours in one weight, or the same one of a gate and an up.
template <class F>
struct Pair {
  Weight<F> weights[kStrips];
  int64_t strips[kStrips];

  static Pair neighbours(const Weight<F>& weight, int64_t strip) {
    return {{weight, weight}, {strip, std::min(strip + 1, weight.strips() - 1)}};  // past the end, a result is dropped
  }
  static Pair gated(const Weight<F>& gate, const Weight<F>& up, int64_t strip) { return {{gate, up}, {strip, strip}}; }
};

// One tile of the result. Meanwhile it fetches its share of the next strips, `stride` bytes a step. A tile of very few
// rows is the only one and waits for memory alone, so it fetches a short way ahead, on into the next strips.
template <class F, int Rows>
__attribute__((noinline)) void multiply_rows(const float* staged, const typename F::Stored* const (&from)[kStrips],
                                             int64_t steps, const char* const (&next)[kStrips], int64_t fetched,
                                             int64_t stride, Vec (*results)[kStrips]) {
  constexpr int kStepsPerVector = kLanes / F::kWordsPerStep;
  Vec sums[Rows][kStrips] = {};
  const typename F::Stored* strips[kStrips];
  OE_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] = from[s];
  for (int64_t step = 0; step < steps; step += kStepsPerVector, staged += Rows * kLanes) {
    const auto word = [&](int r, int64_t index) { return staged + r * kLanes + index; };
    const char* ahead[kStrips];
    OE_UNROLL for (int s = 0; s < kStrips; ++s) {
      const int64_t beyond = fetched + kAheadBytes - steps * stride;
      ahead[s] = Rows > kFewRows ? next[s]
                 : beyond < 0    ? reinterpret_cast<const char*>(from[s]) + kAheadBytes
                                 : next[s] + kAheadBytes - steps * stride;
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < kStepsPerVector; ++i, fetched += stride) {
      OE_UNROLL for (int s = 0; s < kStrips; ++s) prefetch(ahead[s] + fetched);
      multiply_tile<F>(sums, word, strips, i, i + 1);
    }
    OE_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] += kStepsPerVector * kLanes * F::kPair;
  }
  OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < kStrips; ++s) results[r][s] = sums[r][s];
}

// Calls finish(rows, sums) for each tile of x times the pair. `spare` is where unpacked weights' strips are made.
template <class F, class Finish>
OE_INLINE void multiply_pair(const Staged<F>& x, const Pair<F>& pair, const Pair<F>& following, float* spare,
                             Finish finish) {
  using Stored = typename F::Stored;
  constexpr int kStepBytes = kLanes * F::kPair * sizeof(Stored);
  const int64_t steps = pair.weights[0].steps(), size = pair.weights[0].strip_size(), tiles = x.tiles();
  const Stored* strips[kStrips];
  const char* next[kStrips];
  for (int s = 0; s < kStrips; ++s) {
    strips[s] = pair.weights[s].strip(pair.strips[s], reinterpret_cast<Stored*>(spare) + s * size);
    next[s] = reinterpret_cast<const char*>(following.weights[s].address(following.strips[s]));
  }
  for (int64_t t = 0; t < tiles; ++t) {
    const Share part(x.rows, tiles, t);
    Vec sums[kRows][kStrips];
    with_constant<kRows>(part.size, [&](auto count) {
      multiply_rows<F, count>(x.data + part.begin * x.words, strips, steps, next, t * steps * kStepBytes / tiles,
                              ceil_div(kStepBytes, tiles), sums);
    });
    finish(part, sums);
  }
}

template <class F>
int64_t spare_bytes(const Weight<F>& weight) {
  return weight.packed() ? 0 : kStrips * weight.strip_size() * sizeof(typename F::Stored);
}

// Which block of rows a thread has staged.
struct Held {
  int64_t block = kNoItem;
  bool changes_to(int64_t other) { return std::exchange(block, other) != other; }
};

}  // namespace oe
