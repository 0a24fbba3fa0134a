// A quantized matrix [columns, depth], or a stack of them, as packing.py lays it out. Each strip is one stream of
// runs of kRun groups: first each one's head, which is every lane's scale and then any zeros, and then each one's
// codes, as vectors that hold a word a lane. So many heads fill whole vectors, which keeps the codes aligned.
#pragma once

#include "tensor.h"

namespace oe {

// An op's arguments for scales and zeros, which here lie among the codes.
using Unused = Handle;

class Codes {
 public:
  enum Kind { kInt8, kInt4, kFp8 };
  static constexpr int kRun = 4;

  // `form` is as ops/quantized.py makes it. `count` is 0 for a lone matrix.
  Codes(const Tensor& tensor, int64_t form, int64_t count, int64_t columns, int64_t depth)
      : data(tensor.data<uint8_t>()),
        kind(Kind(form & 3)),
        has_zeros(form & 4),
        wide_scales(form & 8),
        is_bfloat16(form & 16),
        group(form >> 8),
        depth(depth) {
    require(columns > 0 && depth > 0 && (columns | depth) < INT32_MAX, "the weight's size", "is out of range");
    require(kind <= kFp8 && group > 0 && group <= depth, "the weight's form", "is not valid");
    const int64_t groups = ceil_div(depth, group);
    unit = groups > 1 && group % 64 == 0 ? 64 : groups == 1 || group % 32 == 0 ? 32 : 8;
    head_bytes = kLanes * ((wide_scales ? 4 : 2) + has_zeros);
    group_bytes = code_bytes(group);
    strip_bytes =
        round_up(groups, kRun) * head_bytes + (groups - 1) * group_bytes + code_bytes(depth - (groups - 1) * group);
    strips = ceil_div(columns, kLanes);
    count ? tensor.shaped({count, strips, strip_bytes}) : tensor.shaped({strips, strip_bytes});
  }

  // Where a group's head and codes lie in a strip. Each call of `next` moves to a group.
  struct Cursor {
    int64_t head = 0, at = 0;
    unsigned index = 0;

    // `at` must have been moved past the codes of the group before.
    OE_INLINE void next(int64_t head_bytes) {
      head += head_bytes;
      if (index++ % kRun == 0) head = at, at += kRun * head_bytes;
    }
  };

  OE_INLINE Vec scales(const uint8_t* head) const {
    return wide_scales ? load(head) : (Vec)(zero_extend(load<Shorts>(head)) << 16);
  }
  OE_INLINE Ints zeros(const uint8_t* head) const {
    return has_zeros ? (Ints)zero_extend_bytes(head + head_bytes - kLanes) : Ints{} + (kind == kInt4 ? 8 : 128);
  }

  // Calls visit(k, first, second, has_second) with the weights at k and k + 1, two by two through each group.
  template <class Visit>
  OE_INLINE void each_pair(const uint8_t* strip, Visit visit) const {
    if (kind == kInt8) return each_pair_of<kInt8>(strip, visit);
    kind == kInt4 ? each_pair_of<kInt4>(strip, visit) : each_pair_of<kFp8>(strip, visit);
  }

  const uint8_t* data;
  Kind kind;
  bool has_zeros, wide_scales, is_bfloat16;
  int64_t group, depth;
  int64_t unit;  // that each group's codes are padded to a multiple of
  int64_t head_bytes, group_bytes, strip_bytes, strips;

 private:
  int64_t code_bytes(int64_t count) const { return round_up(count, unit) * kLanes / (kind == kInt4 ? 2 : 1); }

  // The top byte of each lane. Below the least normal value, the usual rebiasing gives the mean of that and this.
  static OE_INLINE Vec e4m3(Bits top) {
    const Vec size = (Vec)((top >> 4 & 0x07f00000) + (120 << 23));
    return (Vec)((Bits)-max(-size, 0x1p-6f - 2.f * size) | (top & 0x80000000));
  }

  template <Kind K, class Visit>
  OE_INLINE void each_pair_of(const uint8_t* strip, Visit visit) const {
    constexpr int kBits = K == kInt4 ? 4 : 8, kPerWord = 32 / kBits;
    Cursor cursor;
    for (int64_t first = 0; first < depth; first += group, cursor.at += group_bytes) {
      cursor.next(head_bytes);
      const Vec scale = scales(strip + cursor.head);
      const Ints zero = zeros(strip + cursor.head);
      const uint8_t* words = strip + cursor.at;
      for (int64_t k = first, end = std::min(depth, first + group); k < end; k += kPerWord, words += sizeof(Bits)) {
        prefetch(words + 4096);
        const Bits word = load<Bits>(words);
        const auto value = [&](int i) {
          if constexpr (K == kFp8) return e4m3(word << (24 - 8 * i)) * scale;
          return __builtin_convertvector((Ints)(word >> kBits * i & ((1 << kBits) - 1)) - zero, Vec) * scale;
        };
        OE_UNROLL for (int i = 0; i < kPerWord; i += 2) {
          if (k + i < end) visit(k + i, value(i), value(i + 1), k + i + 1 < end);
        }
      }
    }
  }
};

}  // namespace oe
