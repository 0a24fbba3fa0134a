// Rows of activations times strips of a weight: what linear layers and experts are both made of.
#pragma once

#include "threads.h"
#include "tile.h"
#include "weight.h"

namespace oe {

// A product of very few rows fetches a short way ahead in each strip.
constexpr int bytes_ahead(int strips) { return kHasAmx ? 1024 : kLanes == 16 ? 4096 : strips == kStreams ? 256 : 1024; }
// But on Zen 4, AMD's family 25 with AVX-512, the hardware's prefetching of two streams is a third faster if left
// alone.
inline const bool kFewRowsFetch = kLanes != 16 || cpu_family() != 25;
// A thread's rows stay in its L2 cache while the weights pass by.
constexpr int64_t kBlockBytes = kHasAmx ? 1280 << 10 : 512 << 10;

// A block of rows, staged as a weight's tiles read them.
struct Staged {
  template <class F>
  Staged(const Weight<F>& weight, float* data, int64_t rows)
      : data(data), rows(rows), words(weight.words()), tiles(ceil_div(rows, weight.tile_rows())) {}

  // Calls visit(row, where its tile lies, its place in the tile, the tile's rows).
  template <class Visit>
  OE_INLINE void each_row(Visit visit) const {
    for (int64_t t = 0; t < tiles; ++t) {
      const Share part(rows, tiles, t);
      for (int64_t r = 0; r < part.size; ++r) visit(part.begin + r, data + part.begin * words, r, part.size);
    }
  }

  float* data;
  int64_t rows, words, tiles;
};

// `source(row)` points to as many floats as the weight is deep. A tile's words lie as [words / kLanes, rows, kLanes],
// to be read through one pointer.
template <class F, class Source>
void stage(const Weight<F>& weight, const Staged& x, Source source) {
  x.each_row([&, count = x.words, depth = weight.depth()](int64_t row, float* tile, int64_t r, int64_t rows) {
    const float* from = source(row);
    for (int64_t word = 0; word < count; word += kLanes) {
      store(tile + word * rows + r * kLanes,
            F::words(from + word * F::kValuesPerWord, depth - word * F::kValuesPerWord));
    }
  });
}

// The strips that one pass over the rows covers.
template <class F, int Strips>
struct WeightPanel {
  const Weight<F>* weights[Strips];
  int64_t expert, strips[Strips];
};

// How a product's strips are grouped into panels. If it is gated, a panel has each strip of the gate and then of the
// up.
template <class F, int Strips>
struct PanelLayout {
  // Where memory is the limit, a panel's strips lie far apart, so that each runs on into that of the next panel.
  PanelLayout(const Weight<F>& weight, const Weight<F>& up, bool is_gated, int64_t rows)
      : weight(weight),
        up(up),
        is_gated(is_gated),
        outputs(is_gated ? Strips / 2 : Strips),
        count(ceil_div(weight.strips(), outputs)),
        is_spread(rows <= std::max(kRows, kRowsOf<F>)) {}

  // The strip of one of a panel's outputs. It may lie past the end, and then the result is dropped.
  int64_t strip(int64_t index, int output) const {
    return is_spread ? index + output * count : index * outputs + output;
  }

  WeightPanel<F, Strips> panel(int64_t index, int64_t expert = 0) const {
    WeightPanel<F, Strips> panel{{}, expert, {}};
    for (int s = 0; s < Strips; ++s) {
      panel.weights[s] = is_gated && s % 2 ? &up : &weight;
      panel.strips[s] = std::min(strip(index, is_gated ? s / 2 : s), weight.strips() - 1);
    }
    return panel;
  }

  const Weight<F>&weight, &up;
  bool is_gated;
  int outputs;  // strips of the result that a panel gives
  int64_t count;
  bool is_spread;
};

// Calls `body` with the number of strips in a panel for this many rows, as a compile-time constant.
template <class F, class Body>
void with_strips(const Weight<F>&, int64_t rows, Body body) {
  constexpr int kForFew = kOnAmx<F> ? kStrips : kStreams;
  rows <= kFewRows ? body(std::integral_constant<int, kForFew>{}) : body(std::integral_constant<int, kStrips>{});
}

// One tile of the result. Meanwhile it fetches its share of the next strips, `stride` bytes a step. A tile of very few
// rows is the only one, and fetches a short way ahead, on into the next strips.
template <class F, int Rows, int Strips>
__attribute__((noinline)) void multiply_rows(const float* staged, const typename F::Stored* const (&from)[Strips],
                                             int64_t steps, const char* const (&next)[Strips], int64_t fetched,
                                             int64_t stride, Vec (*results)[Strips]) {
  constexpr int kStepsPerVector = kLanes / F::kWordsPerStep, kStepValues = kLanes * F::kPair;
  constexpr int kStepsPerLine = std::max<int>(1, 64 / (kStepValues * sizeof(typename F::Stored)));
  const bool fetches = Rows > kFewRows || kFewRowsFetch;
  Vec sums[Rows][Strips] = {};
  const typename F::Stored* strips[Strips];
  OE_UNROLL for (int s = 0; s < Strips; ++s) strips[s] = from[s];
  for (int64_t step = 0; step < steps; step += kStepsPerVector, staged += Rows * kLanes) {
    const auto word = [&](int r, int64_t index) { return staged + r * kLanes + index; };
    const char* ahead[Strips];
    OE_UNROLL for (int s = 0; s < Strips; ++s) {
      const int64_t turn = steps * stride - bytes_ahead(Strips);
      const char* start = reinterpret_cast<const char*>(from[s]);
      ahead[s] = Rows > kFewRows ? next[s] : fetched < turn ? start + bytes_ahead(Strips) : next[s] - turn;
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < kStepsPerVector; ++i, fetched += stride) {
      OE_UNROLL for (int s = 0; s < Strips; ++s) {
        if (i % kStepsPerLine == 0 && fetches) prefetch(ahead[s] + fetched);
      }
      multiply_tile<F>(sums, word, strips, i, i + 1);
    }
    OE_UNROLL for (int s = 0; s < Strips; ++s) strips[s] += kStepsPerVector * kStepValues;
  }
  OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) results[r][s] = sums[r][s];
}

// One tile on the matrix unit. It fetches each of the next strips in parts, which a Xeon reads a fifth faster.
template <class Stored>
OE_INLINE void multiply_on_amx(const float* staged, int rows, const Stored* const (&from)[kStrips], int64_t steps,
                               const char* const (&next)[kStrips], int64_t tile, int64_t tiles,
                               Vec (*results)[kStrips]) {
  constexpr int kParts = 4;
  const int64_t part = steps / kParts, turns = ceil_div(kLanes / kParts, tiles);  // in lines
  int64_t line = tile * turns * steps / kLanes;
  Amx::multiply(results, staged, rows, from, steps, [&] {
    for (const int64_t end = std::min(part, line + turns); line < end; ++line) {
      for (const char* strip : next) {
        for (int p = 0; p < kParts; ++p) prefetch_far(strip + (p * part + line) * 64);
      }
    }
  });
}

// Calls finish(rows, sums) for each tile of x times the panel. `spare` is where unpacked weights' strips are made.
template <class F, int Strips, class Finish>
OE_INLINE void multiply_panel(const Staged& x, const WeightPanel<F, Strips>& panel,
                              const WeightPanel<F, Strips>& following, float* spare, Finish finish) {
  using Stored = typename F::Stored;
  constexpr int kStepBytes = kLanes * F::kPair * sizeof(Stored), kMostRows = Strips == kStrips ? kRowsOf<F> : kFewRows;
  const int64_t steps = panel.weights[0]->steps(), size = panel.weights[0]->strip_size(), tiles = x.tiles;
  const Stored* strips[Strips];
  const char* next[Strips];
  for (int s = 0; s < Strips; ++s) {
    Stored* buffer = reinterpret_cast<Stored*>(spare) + s * size;
    const void* ahead = following.weights[s]->of_expert(following.expert).address(following.strips[s]);
    strips[s] = panel.weights[s]->of_expert(panel.expert).strip(panel.strips[s], buffer, ahead);
    next[s] = static_cast<const char*>(panel.weights[s]->is_quantized() ? strips[s] : ahead);
  }
  for (int64_t t = 0; t < tiles; ++t) {
    const Share part(x.rows, tiles, t);
    const float* staged = x.data + part.begin * x.words;
    Vec sums[kMostRows][Strips];
    if constexpr (kOnAmx<F>) {
      multiply_on_amx(staged, part.size, strips, steps, next, t, tiles, sums);
    } else {
      with_constant<kMostRows>(part.size, [&](auto count) {
        multiply_rows<F, count>(staged, strips, steps, next, t * steps * kStepBytes / tiles,
                                ceil_div(kStepBytes, tiles), sums);
      });
    }
    finish(part, sums);
  }
}

// What a thread holds through a product: the matrix unit, and a block of rows that it has staged.
struct ProductState {
  Amx unit;
  int64_t block = kNoItem;
  bool changes_to(int64_t other) { return std::exchange(block, other) != other; }
};

}  // namespace oe
