// Elementwise kernels. Each takes up to three tensors of the result's shape, or numbers, and then the result.
// They compute in float32 if anything is a float, and otherwise in int64.
#include <cmath>

#include "strided.h"
#include "vec.h"

namespace oe {
namespace {

constexpr int kMostInputs = 3;
constexpr int64_t kChunk = 256;  // elements that are converted at a time

// Matrices of float32. The values in a row are consecutive, or for an input that `repeats` they are all one.
struct Block {
  int64_t rows, columns;
  float* data[1 + kMostInputs];  // the result first
  int64_t pitch[1 + kMostInputs];
  bool repeats[1 + kMostInputs];
};

struct Operation {
  int inputs;
  void (*on_floats)(const Block&);
  int64_t (*on_integers)(int64_t, int64_t, int64_t);  // null if it has only the former
};

template <int Inputs, class Function>
OE_INLINE void apply(const Block block, Function function) {
  const int64_t whole = block.columns / kLanes * kLanes;
  for (int64_t row = 0; row < block.rows; ++row) {
    const auto repeats = [&](int i) { return block.repeats[1 + i]; };
    const float* from[Inputs];
    Vec x[kMostInputs] = {};
    OE_UNROLL for (int i = 0; i < Inputs; ++i) {
      from[i] = block.data[1 + i] + row * block.pitch[1 + i];
      if (repeats(i)) x[i] = splat(*from[i]);
    }
    float* to = block.data[0] + row * block.pitch[0];
    for (int64_t k = 0; k < whole; k += kLanes) {
      OE_UNROLL for (int i = 0; i < Inputs; ++i) x[i] = repeats(i) ? x[i] : load(from[i] + k);
      store(to + k, function(x[0], x[1], x[2]));
    }
    for (int64_t k = whole; k < block.columns; ++k) {
      OE_UNROLL for (int i = 0; i < Inputs; ++i) x[i] = repeats(i) ? x[i] : splat(from[i][k]);
      to[k] = function(x[0], x[1], x[2])[0];
    }
  }
}

template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(bfloat16{});
    case Dtype::kFloat16:
      return body(float16{});
    case Dtype::kInt8:
      return body(int8_t{});
    case Dtype::kInt32:
      return body(int32_t{});
    case Dtype::kInt64:
      return body(int64_t{});
    default:
      return body(uint8_t{});
  }
}

template <class Value>
void read(const Argument& tensor, char* line, int64_t first, int64_t count, Value* to) {
  with_type(tensor.dtype, [&](auto type) {
    const Line<decltype(type)> from(tensor, line);
    if (from.stride == 1) return void(std::copy_n(&from[first], count, to));
    for (int64_t i = 0; i < count; ++i) to[i] = from[first + i];
  });
}

template <class Value>
void write(const Value* from, int64_t count, const Argument& tensor, char* line, int64_t first) {
  with_type(tensor.dtype, [&, is_bool = tensor.dtype == Dtype::kBool](auto type) {
    const Line<decltype(type)> to(tensor, line);
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_integral_v<decltype(type)>) {
        const bool fits = std::is_integral_v<Value> || std::abs(from[i]) < 0x1p63f;
        to[first + i] = is_bool ? from[i] != 0 : fits ? int64_t(from[i]) : 0;
      } else {
        to[first + i] = from[i];
      }
    }
  });
}

using Operands = const Argument* const[1 + kMostInputs];

void map_in_place(const Operation& operation, const Operands& tensors) {
  const int64_t last = tensors[0]->rank - 1;
  Block block{last ? tensors[0]->sizes[last - 1] : 1, tensors[0]->sizes[last]};
  for (int t = 0; t <= kMostInputs; ++t) {
    block.pitch[t] = last ? tensors[t]->strides[last - 1] : 0;
    block.repeats[t] = tensors[t]->strides[last] == 0;
  }
  for_each_part(tensors, std::max<int64_t>(last - 1, 0), [&](char* const* at) {
    for (int t = 0; t <= kMostInputs; ++t) block.data[t] = reinterpret_cast<float*>(at[t]);
    operation.on_floats(block);
  });
}

template <class Value>
void map_converted(const Operation& operation, const Operands& tensors) {
  const int64_t last = tensors[0]->rank - 1, size = tensors[0]->sizes[last];
  Value chunks[1 + kMostInputs][kChunk];
  for_each_part(tensors, last, [&](char* const* at) {
    for (int64_t first = 0; first < size; first += kChunk) {
      const int64_t count = std::min(kChunk, size - first);
      for (int t = 1; t <= operation.inputs; ++t) read(*tensors[t], at[t], first, count, chunks[t]);
      if constexpr (std::is_same_v<Value, float>) {
        operation.on_floats({1, count, {chunks[0], chunks[1], chunks[2], chunks[3]}});
      } else {
        const Value *a = chunks[1], *b = chunks[std::min(2, operation.inputs)], *c = chunks[operation.inputs];
        for (int64_t i = 0; i < count; ++i) chunks[0][i] = operation.on_integers(a[i], b[i], c[i]);
      }
      write(chunks[0], count, *tensors[0], at[0], first);
    }
  });
}

void map(const Operation& operation, const Argument* inputs, const Argument& result) {
  strided(&result, "the result");
  bool in_floats = is_float(result.dtype) || !operation.on_integers;
  for (const Argument* input = inputs; input < inputs + operation.inputs; ++input) {
    if (input->kind == Argument::kInteger) continue;
    const bool is_number = input->kind == Argument::kReal;
    require(is_number || are_alike(strided(input, "an input"), result, 0, result.rank), "an input",
            "has the wrong shape");
    in_floats |= is_number || is_float(input->dtype);
  }
  // A number becomes a tensor with strides of 0.
  Argument numbers[kMostInputs];
  float reals[kMostInputs];
  const Argument* tensors[] = {&result, &result, &result, &result};
  const int64_t last = result.rank - 1;
  bool is_plain = result.dtype == Dtype::kFloat32 && (result.strides[last] == 1 || result.sizes[last] == 1);
  for (int i = 0; i < operation.inputs; ++i) {
    const Argument* input = &inputs[i];
    if (input->kind != Argument::kTensor) {
      reals[i] = input->kind == Argument::kReal ? input->real : input->integer;
      numbers[i] = {Argument::kTensor, {}, in_floats ? Dtype::kFloat32 : Dtype::kInt64, result.rank};
      numbers[i].data = in_floats ? (char*)&reals[i] : (char*)&input->integer;
      input = &numbers[i];
    }
    is_plain &= input->dtype == Dtype::kFloat32 && (input->strides[last] <= 1 || result.sizes[last] == 1);
    tensors[1 + i] = input;
  }
  if (is_plain) return map_in_place(operation, tensors);
  in_floats ? map_converted<float>(operation, tensors) : map_converted<int64_t>(operation, tensors);
}

OE_INLINE Vec truth(Ints mask) { return mask ? splat(1.f) : Vec{}; }

// Halved and doubled again, so that it overflows where it should.
OE_INLINE Vec exp(Vec x) { return x > 64.f ? exp2(x * kLog2E - 1.f) * 2.f : exp2(x * kLog2E); }
OE_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(x * -kLog2E)); }

// Abramowitz and Stegun's 7.1.26, within 1.5e-7.
OE_INLINE Vec erf(Vec x) {
  const Vec t = 1.f / (1.f + 0.3275911f * abs(x));
  const Vec sum =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return with_sign(abs(1.f - sum * exp2(x * x * -kLog2E)), x);
}

// For the rarer functions, which the C library computes. A line's tail has the same value in every lane.
__attribute__((noinline)) Vec by_lane(float (*function)(float), Vec x) {
  Vec result;
  for (int i = 0; i < kLanes; ++i) result[i] = i && x[i] == x[0] && x[0] != 0 ? result[0] : function(x[i]);
  return result;
}

OE_INLINE Vec sqrt(Vec x) {
  OE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

OE_INLINE Vec softplus(Vec x) { return x > 20.f ? x : by_lane(log1pf, exp(x)); }

// Sums and products wrap around, as torch's do.
int64_t plus(uint64_t a, uint64_t b) { return a + b; }
int64_t minus(uint64_t a, uint64_t b) { return a - b; }
int64_t times(uint64_t a, uint64_t b) { return a * b; }

int64_t truncated(int64_t a, int64_t b) {
  require(b != 0, "the divisor", "is zero");
  return b == -1 ? minus(0, a) : a / b;
}

int64_t floored(int64_t a, int64_t b) {
  const int64_t quotient = truncated(a, b);
  return quotient - (times(quotient, b) != a && (a < 0) != (b < 0));
}

void run(const Operation& operation, const Argument* arguments, int64_t count) {
  require(count == operation.inputs + 1, "the number of arguments", "is wrong");
  map(operation, arguments, arguments[operation.inputs]);
}

// The expressions are of the inputs a, b and c.
#define OE_OPERATION(name, inputs, on_floats, on_integers)                                                            \
  const Operation name##_operation{                                                                                   \
      inputs, [](const Block& block) { apply<inputs>(block, [](Vec a, Vec b, Vec c) -> Vec { return on_floats; }); }, \
      on_integers};                                                                                                   \
  const Kernel name##_kernel(#name, [](const Argument* given, int64_t count) { run(name##_operation, given, count); })
#define OE_FLOATS(name, inputs, on_floats) OE_OPERATION(name, inputs, on_floats, nullptr)
#define OE_BOTH(name, inputs, on_floats, on_integers) \
  OE_OPERATION(name, inputs, on_floats, [](int64_t a, int64_t b, int64_t c) -> int64_t { return on_integers; })

OE_BOTH(copy, 1, a, a);
OE_BOTH(add, 2, a + b, plus(a, b));
OE_BOTH(sub, 2, a - b, minus(a, b));
OE_BOTH(mul, 2, a* b, times(a, b));
OE_BOTH(abs, 1, abs(a), a < 0 ? minus(0, a) : a);
OE_BOTH(maximum, 2, (a > b) | (a != a) ? a : b, std::max(a, b));
OE_BOTH(minimum, 2, (a < b) | (a != a) ? a : b, std::min(a, b));
OE_BOTH(eq, 2, truth(a == b), a == b);
OE_BOTH(ne, 2, truth(a != b), a != b);
OE_BOTH(lt, 2, truth(a < b), a < b);
OE_BOTH(le, 2, truth(a <= b), a <= b);
OE_BOTH(where, 3, a != 0.f ? b : c, a ? b : c);
// The lowering uses these three for integers only.
OE_BOTH(div_trunc, 2, splat(NAN), truncated(a, b));
OE_BOTH(div_floor, 2, splat(NAN), floored(a, b));
OE_BOTH(remainder, 2, splat(NAN), minus(a, times(floored(a, b), b)));
OE_FLOATS(div, 2, a / b);
OE_FLOATS(sqrt, 1, sqrt(a));
OE_FLOATS(rsqrt, 1, 1.f / sqrt(a));
OE_FLOATS(exp, 1, exp(a));
OE_FLOATS(log, 1, by_lane(logf, a));
OE_FLOATS(log1p, 1, by_lane(log1pf, a));
OE_FLOATS(cos, 1, by_lane(cosf, a));
OE_FLOATS(sin, 1, by_lane(sinf, a));
OE_FLOATS(erf, 1, erf(a));
OE_FLOATS(tanh, 1, tanh(a));
OE_FLOATS(sigmoid, 1, sigmoid(a));
OE_FLOATS(silu, 1, silu(a));
OE_FLOATS(gelu, 1, 0.5f * a * (1.f + erf(a * 0.70710678f)));
OE_FLOATS(gelu_tanh, 1, a* sigmoid(1.59576912f * (a + 0.044715f * a * a * a)));
OE_FLOATS(softplus, 1, softplus(a));
OE_FLOATS(mish, 1, a* tanh(softplus(a)));
OE_FLOATS(leaky_relu, 2, a > 0.f ? a : a * b);
OE_FLOATS(hardswish, 1, a < -3.f ? Vec{} : a > 3.f ? a : a * (a + 3.f) / 6.f);

}  // namespace

void copy_elements(const Argument& from, const Argument& to) { map(copy_operation, &from, to); }

}  // namespace oe
