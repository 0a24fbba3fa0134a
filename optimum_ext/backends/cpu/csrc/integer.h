// Products in integers: activations are quantized to int8 a block at a time, and each block's sum is scaled as a float.
#pragma once

#include "product.h"

namespace oe {

struct Integer : Float32 {};

// With 32 registers, a tile's integer sums and its floats then both stay in them.
template <>
inline constexpr int kRowsOf<Integer> = 6;

// What one tile of the result is made from. Meanwhile it fetches its share of `next`: `turns` lines a block, `stride`
// apart.
struct IntegerTile {
  const Codes& codes;
  const float* staged;
  const uint8_t *const *strips, *const *next;
  int64_t fetched, turns, stride;
};

// For one size of code and of block. A tile's rows are staged as [blocks, rows, words of a block].
struct IntegerKernel {
  int64_t block, words;  // the values in a block, and the words that they are staged in
  void (*stage)(const float* row, int64_t depth, float* to, int64_t stride);
  void (*multiply)(const IntegerTile& tile, int64_t rows, int strips, Vec* results);

  // The kernel for these codes, or null if they have to be widened to floats.
  static const IntegerKernel* of(const Codes& codes);
};

template <>
class Weight<Integer> {
 public:
  explicit Weight(const Codes& codes)
      : codes(codes), kernel(*IntegerKernel::of(codes)), blocks(ceil_div(codes.depth, kernel.block)) {}

  int64_t strips() const { return codes.strips; }
  int64_t words() const { return blocks * kernel.words; }
  const uint8_t* address(int64_t expert, int64_t strip) const {
    return codes.data + (expert * codes.strips + strip) * codes.strip_bytes;
  }

  const Codes& codes;
  const IntegerKernel& kernel;
  const int64_t blocks;
};

inline int64_t spare_bytes(const Weight<Integer>&) { return 0; }

template <class Source>
void stage(const Weight<Integer>& weight, const Staged<Integer>& x, Source source) {
  const IntegerKernel& kernel = weight.kernel;
  x.each_row(kernel.words, [&](int64_t row, float* to, int64_t stride) {
    kernel.stage(source(row), weight.codes.depth, to, stride);
  });
}

template <int Strips, class Finish>
OE_INLINE void multiply_panel(const Staged<Integer>& x, const WeightPanel<Integer, Strips>& panel,
                              const WeightPanel<Integer, Strips>& following, float*, Finish finish) {
  const Weight<Integer>& weight = *panel.weights[0];
  const uint8_t *strips[Strips], *next[Strips];
  for (int s = 0; s < Strips; ++s) {
    strips[s] = panel.weights[s]->address(panel.expert, panel.strips[s]);
    next[s] = following.weights[s]->address(following.expert, following.strips[s]);
  }
  const int64_t tiles = x.tiles(), size = weight.codes.strip_bytes;
  const int64_t turns = ceil_div(size, tiles * weight.blocks * 64),
                stride = ceil_div(size, tiles * weight.blocks * turns);
  for (int64_t t = 0; t < tiles; ++t) {
    const Share part(x.rows, tiles, t);
    Vec sums[kRowsOf<Integer>][Strips];
    weight.kernel.multiply({weight.codes, x.data + part.begin * x.words, strips, next, t * size / tiles, turns, stride},
                           part.size, Strips, sums[0]);
    finish(part, sums);
  }
}

// Calls `body` with the format that these codes are multiplied in.
template <class Body>
void with_format(const Codes& codes, Body body) {
  if (IntegerKernel::of(codes)) return body(Integer{});
  if constexpr (BFloat16::kValuesPerWord == 2) {
    if (codes.is_bfloat16 && codes.group % 2 == 0) return body(BFloat16{});
  }
  body(Float32{});
}

}  // namespace oe
