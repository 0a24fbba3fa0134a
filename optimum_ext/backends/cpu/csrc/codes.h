// A quantized matrix [columns, depth], or a stack of them, as packing.py lays it out. Each strip is one stream of
// runs of kRun groups: first each one's head, which is every lane's scale and then any zeros, and then each one's
// codes: integers as vectors that hold a word a lane, and fp8 a byte a lane. So many heads fill whole vectors, which
// keeps the codes aligned.
#pragma once

#include "tensor.h"

namespace oe {

// An op's arguments for scales and zeros, which here lie among the codes.
using Unused = Handle;

// MXFP4's values are halves of small integers, and its scales are stored halved. This turns each byte's code into that
// integer plus 12, which the integer kernels then take like any other code.
OE_INLINE Bits mxfp4_levels(Bits codes) {
  alignas(16) static constexpr uint8_t kLevels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kLevels)), (__m512i)codes);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(kLevels)), (__m256i)codes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(load<uint8x16_t>(kLevels), (uint8x16_t)codes);
#else
  uint8_t bytes[sizeof codes];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = kLevels[byte];
  return load<Bits>(bytes);
#endif
}

// The form of a group's head.
struct Head {
  OE_INLINE Vec scales(const uint8_t* head) const {
    return wide_scales ? load(head) : (Vec)(zero_extend(load<Shorts>(head)) << 16);
  }
  OE_INLINE Vec zeros(const uint8_t* head) const {
    if (!has_zeros) return splat(middle);
    return __builtin_convertvector((Ints)zero_extend_bytes(head + head_bytes() - kLanes), Vec);
  }
  int64_t head_bytes() const { return kLanes * ((wide_scales ? 4 : 2) + has_zeros); }

  bool has_zeros, wide_scales;
  float middle;  // the zero, if it has none
};

class Codes : public Head {
 public:
  enum Kind { kInt8, kInt4, kFp8, kMxfp4 };
  static constexpr int kRun = 4;

  // `form` is as ops/quantized.py makes it. `count` is 0 for a lone matrix.
  Codes(const Tensor& tensor, int64_t form, int64_t count, int64_t columns, int64_t depth)
      : Head{bool(form & 4), bool(form & 8),
             (form & 3) == kInt4    ? 8.f
             : (form & 3) == kMxfp4 ? 12.f
                                    : 128.f},
        data(tensor.data<uint8_t>()),
        kind(Kind(form & 3)),
        is_bfloat16(form & 16),
        is_float32(!(form & 48)),
        group(form >> 8),
        depth(depth) {
    require(columns > 0 && depth > 0 && (columns | depth) < INT32_MAX, "the weight's size", "is out of range");
    require(group > 0 && group <= depth, "the weight's form", "is not valid");
    const int64_t groups = ceil_div(depth, group);
    unit = groups == 1 || group % 64 == 0 ? 64 : group % 32 == 0 ? 32 : 8;
    strip_bytes = round_up(groups, kRun) * head_bytes() + (groups - 1) * code_bytes(group) +
                  code_bytes(depth - (groups - 1) * group);
    strips = ceil_div(columns, kLanes);
    count ? tensor.shaped({count, strips, strip_bytes}) : tensor.shaped({strips, strip_bytes});
  }

  // A walk down a strip.
  struct Cursor {
    int64_t head = 0;  // where the head of the codes that were taken last lies

    // Moves past the next `count` codes, which are of one group, and returns where they lie.
    OE_INLINE int64_t take(const Codes& codes, int64_t count) {
      if (left <= 0) {
        left = codes.group, head += codes.head_bytes();
        if (index++ % kRun == 0) head = at, at += kRun * codes.head_bytes();
      }
      left -= count;
      return std::exchange(at, at + (count * kLanes >> codes.has_nibbles()));
    }

   private:
    int64_t at = 0, left = 0;
    unsigned index = 0;
  };

  bool has_nibbles() const { return kind == kInt4 || kind == kMxfp4; }

  // Whether the model is in bfloat16, and no pair of weights straddles two groups.
  bool suits_bfloat16() const { return is_bfloat16 && group % 2 == 0; }

  // Calls visit(k, first, second, has_second) with the weights at k and k + 1, two by two through each group.
  // Meanwhile it fetches the strip `next`.
  template <class Visit>
  OE_INLINE void each_pair(const uint8_t* strip, const uint8_t* next, Visit visit) const {
    if (kind == kInt8) return each_pair_of<kInt8>(strip, next, visit);
    if (kind == kMxfp4) return each_pair_of<kMxfp4>(strip, next, visit);
    kind == kInt4 ? each_pair_of<kInt4>(strip, next, visit) : each_pair_of<kFp8>(strip, next, visit);
  }

  const uint8_t* data;
  Kind kind;
  bool is_bfloat16, is_float32;  // the model's dtype
  int64_t group, depth;
  int64_t unit;  // that each group's codes are padded to a multiple of
  int64_t strip_bytes, strips;

 private:
  int64_t code_bytes(int64_t count) const { return round_up(count, unit) * kLanes / (has_nibbles() ? 2 : 1); }

  template <Kind K, class Visit>
  OE_INLINE void each_pair_of(const uint8_t* strip, const uint8_t* next, Visit visit) const {
    constexpr int kPerWord = K == kInt4 || K == kMxfp4 ? 8 : 4, kMask = K == kInt4 ? 15 : 255;
    const Codes codes = *this;  // which the stores of `visit` can't change
    Cursor cursor;
    for (int64_t first = 0; first < codes.depth; first += codes.group) {
      const uint8_t* words = strip + cursor.take(codes, round_up(codes.group, codes.unit));
      const Vec scale = codes.scales(strip + cursor.head) * (K == kFp8 ? E4m3::kFactor : 1.f);
      prefetch_far(next + cursor.head);
      // A code is put at bit 15 of the float 256, which adds it, or at bit 19 of 16. So one shift serves two nibbles.
      const Vec zero = codes.zeros(strip + cursor.head);
      const Vec low_zero = zero + 256.f, high_zero = zero + 16.f;
      const auto pair = [&](const uint8_t* words, int i) {
        if constexpr (K == kFp8) {
          const auto [a, b] = E4m3::widen(words + i * kLanes);
          return std::pair{a * scale, b * scale};
        }
        const Bits word = load<Bits>(words);
        if constexpr (K == kMxfp4) {
          const auto level = [&](int part) {
            const Bits levels = mxfp4_levels(word >> 4 * part & 0x0f0f0f0f);
            return ((Vec)(((i < 4 ? levels << (15 - 4 * i) : levels >> (4 * i - 15)) & kMask << 15) | 0x43800000) -
                    low_zero) *
                   scale;
          };
          return std::pair{level(0), level(1)};
        }
        const auto moved = [&](int bit) { return bit < 15 ? word << (15 - bit) : word >> (bit - 15); };
        const auto low = [&](int bit) { return ((Vec)((moved(bit) & kMask << 15) | 0x43800000) - low_zero) * scale; };
        if (K == kInt8) return std::pair{low(8 * i), low(8 * i + 8)};
        return std::pair{low(4 * i), ((Vec)((moved(4 * i) & kMask << 19) | 0x41800000) - high_zero) * scale};
      };
      const int64_t end = std::min(codes.depth, first + codes.group);
      int64_t k = first;
      for (; k + kPerWord <= end; k += kPerWord, words += sizeof(Bits)) {
        prefetch_far(next + (words - strip));
        OE_UNROLL for (int i = 0; i < kPerWord; i += 2) {
          const auto [a, b] = pair(words, i);
          visit(k + i, a, b, true);
        }
      }
      for (int i = 0; k + i < end; i += 2) {
        const auto [a, b] = pair(words, i);
        visit(k + i, a, b, k + i + 1 < end);
      }
    }
  }
};

}  // namespace oe
