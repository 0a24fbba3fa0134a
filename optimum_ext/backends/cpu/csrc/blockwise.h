// Products that read a quantized matrix's codes as they lie, and scale each block's sum. For integer codes the
// activations are quantized to int8, with a scale for each block.
#pragma once

#include "product.h"

namespace oe {

struct Blockwise : Float32 {};

// With 32 registers, a tile's integer sums and its floats both stay in them.
constexpr int kIntegerRows = 6;

template <>
inline constexpr int kRowsOf<Blockwise> = kHasAmx ? kAmxRows : kIntegerRows;

// What a block of one row's quantized activations needs beside their bytes.
struct BlockScale {
  float scale, minus_sum;
};

// A block's sum in each lane, which is of unsigned codes, as a float that is added to `total`.
OE_INLINE Vec add_block(Vec total, Ints sum, Vec scales, Vec zeros, const BlockScale& row) {
  return total + (__builtin_convertvector(sum, Vec) + zeros * row.minus_sum) * (scales * row.scale);
}

// What one tile of the result is made from.
struct BlockTile {
  const BlockScale* scales(int64_t block_words) const {
    return reinterpret_cast<const BlockScale*>(staged + blocks * rows * block_words);
  }

  int64_t blocks, rows;
  const float* staged;  // [blocks, rows, words of a block], and for integers then a BlockScale for each
  // Block b of strip s has its head at strips[s] + heads[b], and its codes at sources[s] + offsets[b].
  Head head;
  const uint8_t *const *strips, *const *sources;
  const int64_t *heads, *offsets;
  // Meanwhile it fetches the next strips, of `size` bytes each. It is number `share` of the tiles that do so.
  const uint8_t* const* next;
  int64_t size, share, shares;
};

// Fetches a tile's share of the next strips, in `steps` steps.
template <int Strips>
class FetchNext {
 public:
  OE_INLINE FetchNext(const BlockTile& tile, int64_t steps)
      : next_(tile.next), part_(tile.size / kParts), stride_(ceil_div(part_, tile.shares * steps)) {
    at_ = due_ = tile.share * steps * stride_;
  }

  OE_INLINE void step() {
    for (due_ = std::min(due_ + stride_, part_); at_ < due_; at_ += 64) {
      OE_UNROLL for (int i = 0; i < Strips * kParts; ++i) {
        const uint8_t* line = next_[i % Strips] + i / Strips * part_ + at_;
        kHasAmx ? prefetch_far(line) : prefetch(line);
      }
    }
  }

 private:
  static constexpr int kParts = kHasAmx ? 2 : 1;  // a Xeon reads many streams faster than a few
  const uint8_t* const* next_;
  int64_t part_, stride_, at_, due_;
};

// A tile of very few rows is the only one. It fetches a short way ahead in its own strips, and on into the next.
template <int Strips>
class FetchNear {
 public:
  OE_INLINE FetchNear(const BlockTile& tile, int64_t steps)
      : tile_(tile), turns_(ceil_div(tile.size, steps * 64)), stride_(ceil_div(tile.size, steps * turns_)) {}

  OE_INLINE void step() {
    if (!kFewRowsFetch) return;
    const uint8_t* const* strips = at_ < tile_.size ? tile_.strips : tile_.next;
    const int64_t start = at_ < tile_.size ? 0 : tile_.size;
    for (int64_t i = 0; i < turns_; ++i, at_ += stride_) {
      OE_UNROLL for (int s = 0; s < Strips; ++s) prefetch(strips[s] + (at_ - start));
    }
  }

 private:
  const BlockTile& tile_;
  int64_t turns_, stride_, at_ = bytes_ahead(Strips);
};

// The bytes of an unpacked block: a byte for each code, and room for a vector of scales.
constexpr int64_t unpacked_bytes(int64_t block) { return block * kLanes + sizeof(Vec); }

// The functions for one kind of code and one size of block.
struct BlockKernel {
  int64_t block, block_words;  // the values in a block, and the words that they are staged in
  int64_t tile_rows;
  // Stages one row of a tile. Its blocks are `rows` apart.
  void (*stage)(const float* row, int64_t depth, float* to, BlockScale* scales, int64_t rows);
  // Turns 4-bit or fp8 codes into unsigned bytes, as [strips, blocks, unpacked_bytes], once for all the tiles.
  void (*unpack)(const BlockTile& tile, int strips, uint8_t* to);
  void (*multiply)(const BlockTile& tile, int strips, Vec* results);

  // The kernel for these codes and about so many rows, or null if they are better widened to floats.
  static const BlockKernel* of(const Codes& codes, int64_t rows);
};

// The tile for very few rows of floats.
extern const BlockKernel kFp8Kernel;
// Rounds each block of 64 fp8 codes to int8, with a scale that fits its largest.
void unpack_fp8(const BlockTile& tile, int strips, uint8_t* to);

// A tile of kStrips strips in blocks of 64, on Intel's matrix unit.
void multiply_on_amx(const BlockTile& tile, Vec* results);

template <>
class Weight<Blockwise> {
 public:
  using Format = Blockwise;

  Weight(const Codes& codes, const BlockKernel& kernel)
      : codes(codes), kernel(kernel), blocks(ceil_div(codes.depth, kernel.block)), places_(3 * blocks) {
    Codes::Cursor cursor;
    for (int64_t b = 0; b < blocks; ++b) {
      places_[blocks + b] = cursor.take(codes, kernel.block);
      places_[b] = cursor.head, places_[2 * blocks + b] = b * unpacked_bytes(kernel.block);
    }
  }

  int64_t strips() const { return codes.strips; }
  int64_t tile_rows() const { return kernel.tile_rows; }
  // One BlockScale is spare, since the matrix unit's tiles are rounded up to 4 rows.
  int64_t words() const { return blocks * kernel.block_words + round_up(2 * (blocks + 1), kLanes); }
  int64_t spare_bytes() const {
    return kernel.unpack ? std::max(kStrips, kStreams) * blocks * unpacked_bytes(kernel.block) : 0;
  }
  const uint8_t* address(int64_t expert, int64_t strip) const {
    return codes.data + (expert * codes.strips + strip) * codes.strip_bytes;
  }

  // For each block: where its head lies in a strip, where its codes do, and where they do once unpacked.
  const int64_t* heads() const { return places_.data(); }
  const int64_t* offsets(bool unpacked) const { return places_.data() + (1 + unpacked) * blocks; }

  const Codes& codes;
  const BlockKernel& kernel;
  const int64_t blocks;

 private:
  std::vector<int64_t> places_;
};

template <class Source>
void stage(const Weight<Blockwise>& weight, const Staged& x, Source source) {
  const int64_t words = weight.kernel.block_words;
  x.each_row([&](int64_t row, float* tile, int64_t r, int64_t rows) {
    BlockScale* scales = reinterpret_cast<BlockScale*>(tile + weight.blocks * rows * words);
    weight.kernel.stage(source(row), weight.codes.depth, tile + r * words, scales + r, rows);
  });
}

template <int Strips, class Finish>
OE_INLINE void multiply_panel(const Staged& x, const WeightPanel<Blockwise, Strips>& panel,
                              const WeightPanel<Blockwise, Strips>& following, float* spare, Finish finish) {
  const Weight<Blockwise>& weight = *panel.weights[0];
  const uint8_t *strips[Strips], *next[Strips], *unpacked[Strips];
  for (int s = 0; s < Strips; ++s) {
    strips[s] = panel.weights[s]->address(panel.expert, panel.strips[s]);
    next[s] = following.weights[s]->address(following.expert, following.strips[s]);
  }
  const Codes& codes = weight.codes;
  const bool is_fp8 = codes.kind == Codes::kFp8, unpacks = weight.kernel.unpack && (x.rows > kFewRows || is_fp8);
  // Unpacking takes a share of the fetching, as a tile does.
  BlockTile tile{weight.blocks,         0,    nullptr,           codes, strips,           strips, weight.heads(),
                 weight.offsets(false), next, codes.strip_bytes, 0,     unpacks + x.tiles};
  if (unpacks) {
    uint8_t* to = reinterpret_cast<uint8_t*>(spare);
    weight.kernel.unpack(tile, Strips, to);
    for (int s = 0; s < Strips; ++s) unpacked[s] = to + s * weight.blocks * unpacked_bytes(weight.kernel.block);
    tile.sources = unpacked, tile.offsets = weight.offsets(true);
    if (is_fp8) {
      for (int s = 0; s < Strips; ++s) strips[s] = unpacked[s] + weight.kernel.block * kLanes;
      tile.head = {false, true, 128}, tile.heads = tile.offsets;
    }
  }
  for (int64_t t = 0; t < x.tiles; ++t) {
    const Share part(x.rows, x.tiles, t);
    Vec sums[Strips == kStrips ? kRowsOf<Blockwise> : kFewRows][Strips];
    tile.rows = part.size, tile.staged = x.data + part.begin * x.words, tile.share = unpacks + t;
    weight.kernel.multiply(tile, Strips, sums[0]);
    finish(part, sums);
  }
}

// Calls `body` with a function that makes a Weight of codes like these, in the format that suits about so many rows.
template <class Body>
void with_format(const Codes& codes, int64_t rows, Body body) {
  if (const BlockKernel* kernel = BlockKernel::of(codes, rows)) {
    return body([=](const Codes& each) { return Weight<Blockwise>(each, *kernel); });
  }
  if constexpr (BFloat16::kValuesPerWord == 2) {
    if (codes.suits_bfloat16()) return body([](const Codes& each) { return Weight<BFloat16>(each); });
  }
  body([](const Codes& each) { return Weight<Float32>(each); });
}

}  // namespace oe
