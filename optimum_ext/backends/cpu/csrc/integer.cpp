// Quantizing activations, and the register tile that multiplies them by integer codes.
#include "blockwise.h"
#include "dots.h"

namespace oe {
namespace {

// Vector `Index` of a and b, after each 8 values have been put in the order of a word's 4-bit codes: even, then odd.
template <int Index, int... Lane>
OE_INLINE Vec in_nibble_order(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<((Index * kLanes + Lane) / 8 * 8 + Lane % 4 * 2 + (Index * kLanes + Lane) % 8 / 4)...>(a, b);
}

template <int CodeBits, int Block>
void quantize_row(const float* row, int64_t depth, float* to, BlockScale* scales, int64_t rows) {
  constexpr int kVectors = Block / kLanes;
  for (int64_t first = 0; first < depth; first += Block, to += rows * Block / 4, scales += rows) {
    Vec values[kVectors];
    if (first + Block <= depth) {
      OE_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(row + first + v * kLanes);
    } else {
      float padded[Block] = {};
      std::copy(row + first, row + depth, padded);
      OE_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(padded + v * kLanes);
    }
    OE_UNROLL for (int v = 0; CodeBits == 4 && v < kVectors; v += 2) {
      const Vec a = values[v], b = values[v + 1];
      values[v] = in_nibble_order<0>(a, b, kEachLane), values[v + 1] = in_nibble_order<1>(a, b, kEachLane);
    }
    Ints peak = (Ints)splat(1e-30f), total = {};  // as integers, NaN is the largest, and so it reaches the result
    OE_UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints size = (Ints)values[v] & 0x7fffffff;
      if constexpr (!kHasDot) size = (Ints)((Vec)size + (Vec)swap_lanes<1>(size, kEachLane)) & 0x7fffffff;
      peak = size > peak ? size : peak;
    }
    const float largest = ((Vec)across_lanes(peak, [](Ints a, Ints b) { return a > b ? a : b; }))[0];
    const Vec inverse = splat(127.f / largest);
    OE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints whole = (Ints)((Bits)(values[v] * inverse + 12582912.f) << 24) >> 24;  // 1.5 * 2^23, as in exp2
      store_bytes(reinterpret_cast<int8_t*>(to) + v * kLanes, whole);
      total += whole;
    }
    *scales = {largest * (1.f / 127), -float(across_lanes(total, [](Ints a, Ints b) { return a + b; })[0])};
  }
}

// The even 4-bit codes of each word, or the odd ones, with a byte each.
template <bool IsMxfp4>
OE_INLINE Bits nibbles(Bits word, int part) {
  const Bits codes = word >> 4 * part & 0x0f0f0f0f;
  return IsMxfp4 ? mxfp4_levels(codes) : codes;
}

template <int Block, bool IsMxfp4>
void unpack(const BlockTile& given, int strips, uint8_t* to) {
  const BlockTile tile = given;
  FetchNext<kStrips> fetch(tile, strips * tile.blocks);
  for (int s = 0; s < strips; ++s) {
    for (int64_t b = 0; b < tile.blocks; ++b, to += unpacked_bytes(Block)) {
      const uint8_t* from = tile.sources[s] + tile.offsets[b];
      fetch.step();
      OE_UNROLL for (int w = 0; w < Block / 8; ++w) {
        const Bits word = load<Bits>(from + w * sizeof(Bits));
        for (int part : {0, 1}) store(to + (2 * w + part) * sizeof(Bits), nibbles<IsMxfp4>(word, part));
      }
    }
  }
}

// The sums over one block, of `Words` words a row. A tile of more than a few rows finds its codes unpacked.
template <int CodeBits, int Words, bool IsMxfp4 = false, int Rows, int Strips>
OE_INLINE void multiply_block(Ints (&sums)[Rows][Strips], const float* left, const uint8_t* const (&from)[Strips]) {
  using D = Dot<CodeBits>;
  constexpr int kParts = Rows > kFewRows ? 1 : 8 / CodeBits;
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (Rows > kFewRows) {  // each instruction takes 8 values of two columns and two rows
    int32x4_t squares[(Rows + 1) / 2][Strips][2] = {};
    OE_UNROLL for (int w = 0; w < Words; w += 2) {
      uint8x16_t right[Strips][2];
      OE_UNROLL for (int s = 0; s < Strips; ++s) {
        const uint32x4_t a = load<uint32x4_t>(from[s] + w * 16), b = load<uint32x4_t>(from[s] + (w + 1) * 16);
        right[s][0] = (uint8x16_t)vzip1q_u32(a, b), right[s][1] = (uint8x16_t)vzip2q_u32(a, b);
      }
      OE_UNROLL for (int r = 0; r < Rows; r += 2) {
        const int8x16_t pair = vcombine_s8(load<int8x8_t>(left + r * Words + w),
                                           load<int8x8_t>(left + std::min(r + 1, Rows - 1) * Words + w));
        OE_UNROLL for (int s = 0; s < Strips; ++s) OE_UNROLL for (int half = 0; half < 2; ++half) {
          squares[r / 2][s][half] = vusmmlaq_s32(squares[r / 2][s][half], right[s][half], pair);
        }
      }
    }
    OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) {
      const int32x4_t(&halves)[2] = squares[r / 2][s];
      sums[r][s] = (Ints)(r % 2 ? vuzp2q_s32(halves[0], halves[1]) : vuzp1q_s32(halves[0], halves[1]));
    }
    return;
  }
#endif
  OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = Ints{};
  // Unrolled further, a tall tile would overflow the CPU's cache of decoded instructions.
  _Pragma("GCC unroll 4") for (int word = 0; word < Words / kParts; ++word) {
    OE_UNROLL for (int part = 0; part < kParts; ++part) {
      Bits right[Strips];
      OE_UNROLL for (int s = 0; s < Strips; ++s) {
        right[s] = load<Bits>(from[s] + word * sizeof(Bits));
        if (kParts > 1) right[s] = nibbles<IsMxfp4>(right[s], part);
      }
      OE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Bits values = Bits{} + load<uint32_t>(left + r * Words + word * kParts + part);
        OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = D::add(sums[r][s], right[s], values);
      }
    }
  }
  OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = D::total(sums[r][s]);
}

// With 16 registers, a tall tile's sums stay in them only in a function that does nothing else.
template <int CodeBits, int Words, int Rows, int Strips>
__attribute__((noinline)) void multiply_block_alone(Ints (&sums)[Rows][Strips], const float* left,
                                                    const uint8_t* const (&from)[Strips]) {
  Ints held[Rows][Strips];
  multiply_block<CodeBits, Words>(held, left, from);
  OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = held[r][s];
}

template <int CodeBits, int Block, int Rows, int Strips, bool IsMxfp4 = false>
__attribute__((noinline)) void multiply_rows(const BlockTile& given, Vec* __restrict results) {
  const BlockTile tile = given;
  std::conditional_t<Rows <= kFewRows, FetchNear<Strips>, FetchNext<Strips>> fetch(tile, tile.blocks);
  const float* left = tile.staged;
  const BlockScale* rows = tile.scales(Block / 4);
  Vec totals[Rows * Strips] = {};
  for (int64_t b = 0; b < tile.blocks; ++b, left += Rows * Block / 4, rows += Rows) {
    fetch.step();
    const uint8_t* from[Strips];
    OE_UNROLL for (int s = 0; s < Strips; ++s) from[s] = tile.sources[s] + tile.offsets[b];
    Ints sums[Rows][Strips];
    if constexpr (kRegisters == 16 && Rows > kFewRows) {
      multiply_block_alone<CodeBits, Block / 4>(sums, left, from);
    } else {
      multiply_block<CodeBits, Block / 4, IsMxfp4>(sums, left, from);
    }
    OE_UNROLL for (int s = 0; s < Strips; ++s) {
      const uint8_t* head = tile.strips[s] + tile.heads[b];
      const Vec scales = tile.head.scales(head), zeros = tile.head.zeros(head) - float(kCodeBias);
      OE_UNROLL for (int r = 0; r < Rows; ++r) {
        totals[r * Strips + s] = add_block(totals[r * Strips + s], sums[r][s], scales, zeros, rows[r]);
      }
    }
  }
  OE_UNROLL for (int i = 0; i < Rows * Strips; ++i) results[i] = totals[i];
}

template <int CodeBits, int Block, bool IsMxfp4 = false>
struct Integers {
  static constexpr bool kUsesAmx = kHasAmx && Block == 64;
  static constexpr int kTallBits = kHasDot ? 8 : CodeBits;  // with a dot instruction, unpacked codes are like any bytes

  static void multiply(const BlockTile& tile, int strips, Vec* results) {
    if (tile.rows <= kFewRows) {
      with_constant<kFewRows>(tile.rows, [&](auto rows) {
        strips == kStrips ? multiply_rows<CodeBits, Block, rows, kStrips, IsMxfp4>(tile, results)
                          : multiply_rows<CodeBits, Block, rows, kStreams, IsMxfp4>(tile, results);
      });
    } else if constexpr (kUsesAmx) {
      multiply_on_amx(tile, results);
    } else {
      with_constant<kIntegerRows - kFewRows>(tile.rows - kFewRows, [&](auto more) {
        multiply_rows<kTallBits, Block, kFewRows + more, kStrips>(tile, results);
      });
    }
  }

  static constexpr BlockKernel kKernel = {Block,
                                          Block / 4,
                                          kUsesAmx ? kAmxRows : kIntegerRows,
                                          quantize_row<CodeBits, Block>,
                                          CodeBits == 4 ? unpack<Block, IsMxfp4> : nullptr,
                                          multiply};
};

constexpr BlockKernel kInt8 = Integers<8, 64>::kKernel;
constexpr BlockKernel kFp8AsInt8 = {kInt8.block, kInt8.block_words, kInt8.tile_rows,
                                    kInt8.stage, unpack_fp8,        kInt8.multiply};

// Scaling each block's sums costs the matrix unit more than its integers save. So from this many rows on, it pays to
// widen the codes once for its bfloat16 products. Blocks of 32 don't use the unit at all, so there it pays sooner.
constexpr int64_t rows_to_widen(int64_t block) { return block == 64 ? 96 : 24; }

}  // namespace

const BlockKernel* BlockKernel::of(const Codes& codes, int64_t rows) {
  if (codes.unit < 32) return nullptr;
  if (codes.kind == Codes::kFp8 && rows <= kFewRows) return &kFp8Kernel;
  if (kHasAmx && codes.suits_bfloat16() && rows >= rows_to_widen(codes.unit)) return nullptr;
  if (codes.kind == Codes::kFp8) return codes.unit == 64 && !codes.is_float32 ? &kFp8AsInt8 : nullptr;
  if (codes.kind == Codes::kMxfp4) return &Integers<4, 32, true>::kKernel;  // 16 bits hold no more of its products
  if (codes.unit == 64) return codes.kind == Codes::kInt4 ? &Integers<4, 64>::kKernel : &Integers<8, 64>::kKernel;
  return codes.kind == Codes::kInt4 ? &Integers<4, 32>::kKernel : &Integers<8, 32>::kKernel;
}

}  // namespace oe
