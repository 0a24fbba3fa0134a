// The dtypes that a tensor may have, and the two 16-bit floats, which C++17 lacks.
#pragma once

#include <cstdint>

namespace oe {

// In the order of DTYPES in program.py. Only callbacks into torch compute with those after kBool.
enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kUInt8, kInt32, kInt64, kBool };

constexpr int64_t item_size(Dtype dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 1, 1, 4, 8, 1, 2, 8, 8, 16};
  return kSizes[int64_t(dtype)];
}

constexpr bool is_float(Dtype dtype) { return dtype <= Dtype::kFloat16; }

// Both round to the nearest value, and a tie to the even one.
struct bfloat16 {
  bfloat16() = default;
  bfloat16(float value) {
    const uint32_t wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

  uint16_t bits;
};

struct float16 {
  float16() = default;
  float16(float value) {
    const uint32_t wide = __builtin_bit_cast(uint32_t, value), size = wide & 0x7fffffff;
    // Adding a half leaves a subnormal's units of 2^-24, rounded, in the low bits.
    const uint32_t subnormal = __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, size) + 0.5f) & 0x7ff;
    const uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (wide >> 16 & 0x8000) | (size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : beyond);
  }
  operator float() const {
    const uint32_t size = uint32_t(bits & 0x7fff) << 13;
    const uint32_t wide = size < 0x00800000   ? __builtin_bit_cast(uint32_t, (bits & 0x3ff) * 0x1p-24f)
                          : size < 0x0f800000 ? size + (112 << 23)
                                              : size | 0x7f800000;
    return __builtin_bit_cast(float, wide | uint32_t(bits & 0x8000) << 16);
  }

  uint16_t bits;
};

template <class T>
constexpr Dtype kDtypeOf = Dtype::kFloat32;
template <>
inline constexpr Dtype kDtypeOf<bfloat16> = Dtype::kBFloat16;
template <>
inline constexpr Dtype kDtypeOf<float16> = Dtype::kFloat16;
template <>
inline constexpr Dtype kDtypeOf<int8_t> = Dtype::kInt8;
template <>
inline constexpr Dtype kDtypeOf<uint8_t> = Dtype::kUInt8;
template <>
inline constexpr Dtype kDtypeOf<int32_t> = Dtype::kInt32;
template <>
inline constexpr Dtype kDtypeOf<int64_t> = Dtype::kInt64;

}  // namespace oe
