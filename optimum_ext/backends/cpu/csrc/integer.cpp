// Quantizing activations, and the register tile that multiplies them by codes.
#include "integer.h"

#include "dots.h"

namespace oe {
namespace {

template <int CodeBits, int Block>
struct Blocks {
  using D = Dot<CodeBits>;
  using Value = typename D::Value;
  static constexpr int kSteps = Block / D::kPerWord, kVectors = Block / kLanes;

  // One block of one row.
  struct QuantizedBlock {
    int32_t words[D::kParts][kSteps];
    float scale;
    int32_t offset;  // what the zeros take from the sum: for 8-bit codes all of it, and else for each unit of a zero
  };

  static void stage(const float* row, int64_t depth, float* to, int64_t stride) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    for (int64_t first = 0; first < depth; first += Block, to += stride) {
      QuantizedBlock& block = *reinterpret_cast<QuantizedBlock*>(to);
      Vec values[kVectors];
      Ints peak = (Ints)splat(1e-30f), total = {};  // as integers, NaN is the largest, and so it reaches the result
      OE_UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = load_first(row + first + v * kLanes, depth - first - v * kLanes);
        const Ints size = (Ints)values[v] & 0x7fffffff;
        peak = size > peak ? size : peak;
      }
      const Vec largest = (Vec)across_lanes(peak, [](Ints a, Ints b) { return a > b ? a : b; });
      const Vec inverse = splat(127.f / largest[0]);
      OE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int pair = v % (kVectors / 2) * 2;
        const Vec ordered = D::kParts == 1     ? values[v]
                            : v < kVectors / 2 ? every_other<0>(values[pair], values[pair + 1], lanes)
                                               : every_other<1>(values[pair], values[pair + 1], lanes);
        const Ints whole = (Ints)((Bits)(ordered * inverse + 12582912.f) << 24) >> 24;  // 1.5 * 2^23, as in exp2
        store_narrowed(reinterpret_cast<Value*>(block.words) + v * kLanes, whole);
        total += whole;
      }
      block.scale = largest[0] * (1.f / 127);
      block.offset = across_lanes(total, [](Ints a, Ints b) { return a + b; })[0] * (CodeBits == 8 ? -128 : -1);
    }
  }

  template <int Rows, int Strips>
  static __attribute__((noinline)) void multiply_rows(const IntegerTile& tile, Vec* __restrict results) {
    const Codes codes = tile.codes;
    const QuantizedBlock* blocks = reinterpret_cast<const QuantizedBlock*>(tile.staged);
    const int64_t stride = tile.stride, turn = codes.strip_bytes - bytes_ahead(Strips);
    const int64_t turns = Rows > kFewRows || kFewRowsFetch ? tile.turns : 0;
    const uint8_t* strips[Strips];
    OE_UNROLL for (int s = 0; s < Strips; ++s) strips[s] = tile.strips[s];
    Vec held[Rows * Strips];
    Vec* totals = kRegisters == 32 ? held : results;
    OE_UNROLL for (int i = 0; i < Rows * Strips; ++i) totals[i] = Vec{};
    Codes::Cursor cursor;
    int64_t fetched = tile.fetched;
    for (int64_t k = 0, left = 0; k < codes.depth; k += Block, left -= Block, blocks += Rows) {
      if (left <= 0) cursor.next(codes.head_bytes), left = codes.group;
      const uint8_t* ahead[Strips];
      Ints sums[Rows][Strips], zeros[Strips];
      const auto offset = [&](int r, int s) {
        const Ints base = Ints{} + blocks[r].offset;
        return CodeBits == 8 ? base : multiply_small(zeros[s], base);
      };
      OE_UNROLL for (int s = 0; s < Strips; ++s) {
        zeros[s] = CodeBits == 8 ? Ints{} : codes.zeros(strips[s] + cursor.head);
        ahead[s] = Rows > kFewRows  ? tile.next[s]
                   : fetched < turn ? strips[s] + bytes_ahead(Strips)
                                    : tile.next[s] - turn;
      }
      for (int64_t i = 0; i < turns; ++i, fetched += stride) {
        OE_UNROLL for (int s = 0; s < Strips; ++s) prefetch(ahead[s] + fetched);
      }
      OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) {
        sums[r][s] = D::kSumsHalves ? Ints{} : offset(r, s);
      }
      OE_UNROLL for (int step = 0; step < kSteps; ++step, cursor.at += sizeof(Bits)) {
        OE_UNROLL for (int part = 0; part < D::kParts; ++part) {
          Ints right[Strips];
          OE_UNROLL for (int s = 0; s < Strips; ++s) right[s] = D::part(load<Bits>(strips[s] + cursor.at), part);
          OE_UNROLL for (int r = 0; r < Rows; ++r) {
            const Ints left = Ints{} + blocks[r].words[part][step];
            OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = D::add(sums[r][s], right[s], left);
          }
        }
      }
      Vec scales[Strips];
      OE_UNROLL for (int s = 0; s < Strips; ++s) scales[s] = codes.scales(strips[s] + cursor.head);
      OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) {
        const Ints sum = D::kSumsHalves ? dot_halves(sums[r][s], Ints{} + 0x10001) + offset(r, s) : sums[r][s];
        totals[r * Strips + s] += __builtin_convertvector(sum, Vec) * (scales[s] * blocks[r].scale);
      }
    }
    OE_UNROLL for (int i = 0; i < Rows * Strips; ++i) results[i] = totals[i];
  }

  static void multiply(const IntegerTile& tile, int64_t rows, int strips, Vec* results) {
    if (strips == kStrips) {
      with_constant<kRowsOf<Integer>>(rows, [&](auto count) { multiply_rows<count, kStrips>(tile, results); });
    } else {
      with_constant<kFewRows>(rows, [&](auto count) { multiply_rows<count, kStreams>(tile, results); });
    }
  }

  static constexpr IntegerKernel kKernel = {Block, sizeof(QuantizedBlock) / 4, stage, multiply};
};

}  // namespace

const IntegerKernel* IntegerKernel::of(const Codes& codes) {
  if (codes.unit < 32 || codes.kind == Codes::kFp8 || (codes.kind == Codes::kInt8 && codes.has_zeros)) return nullptr;
  if (codes.kind == Codes::kInt4) return &Blocks<4, 32>::kKernel;
  return codes.unit == 64 ? &Blocks<8, 64>::kKernel : &Blocks<8, 32>::kKernel;
}

}  // namespace oe
