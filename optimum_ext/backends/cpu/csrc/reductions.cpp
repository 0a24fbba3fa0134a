// Kernels along a tensor's last axis: sums, extremes, softmax and top-k. A reduction's result has 1 for that axis.
#include <cmath>
#include <numeric>
#include <vector>

#include "strided.h"
#include "vec.h"

namespace oe {
namespace {

// Checks that `other` has the dtype T and is shaped as x, but for having `size` along the last axis.
template <class T>
const Argument& beside(const Argument& x, Handle other, int64_t size) {
  const Argument& tensor = strided(other, "a tensor");
  require(tensor.dtype == kDtypeOf<T>, "a tensor", "has the wrong dtype");
  require(are_alike(x, tensor, 0, x.rank - 1) && tensor.sizes[x.rank - 1] == size, "a tensor", "has the wrong shape");
  return tensor;
}

int64_t width(Handle x) { return strided(x, "x").sizes[x->rank - 1]; }

// Calls visit(line of x, line of the result).
template <class T, class Visit>
void for_each_line(Handle x, Handle result, int64_t result_size, Visit visit) {
  const int64_t size = width(x);
  for_each_part({&beside<T>(*x, x, size), &beside<T>(*x, result, result_size)}, x->rank - 1,
                [&](char* const* at) { visit(Line<T>(*x, at[0]), Line<T>(*result, at[1])); });
}

float total(Line<float> x) {
  constexpr int kChains = 4;  // of additions that don't wait for each other
  Vec sums[kChains] = {};
  int64_t i = 0;
  for (; x.stride == 1 && i + kChains * kLanes <= x.size; i += kChains * kLanes) {
    OE_UNROLL for (int chain = 0; chain < kChains; ++chain) sums[chain] += load(&x[i + chain * kLanes]);
  }
  const Vec lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = 0;
  OE_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  for (; i < x.size; ++i) sum += x[i];
  return sum;
}

// As in torch, NaN wins.
template <bool Largest, class T>
T extreme(Line<T> x) {
  T best = x[0];
  for (int64_t i = 1; i < x.size; ++i) best = (Largest ? x[i] > best : x[i] < best) || x[i] != x[i] ? x[i] : best;
  return best;
}

template <bool Largest>
void reduce_to_extreme(Handle x, Handle result) {
  const auto visit = [](auto from, auto to) { to[0] = extreme<Largest>(from); };
  const bool is_whole = strided(x, "x").dtype == Dtype::kInt32;
  is_whole ? for_each_line<int32_t>(x, result, 1, visit) : for_each_line<float>(x, result, 1, visit);
}

void amax(Handle x, Handle result) { reduce_to_extreme<true>(x, result); }
void amin(Handle x, Handle result) { reduce_to_extreme<false>(x, result); }

void sum(Handle x, Handle result) {
  for_each_line<float>(x, result, 1, [](Line<float> from, Line<float> to) { to[0] = total(from); });
}

void mean(Handle x, Handle result) {
  for_each_line<float>(x, result, 1, [](Line<float> from, Line<float> to) { to[0] = total(from) / from.size; });
}

void softmax(Handle x, Handle result) {
  for_each_line<float>(x, result, width(x), [](Line<float> from, Line<float> to) {
    const float top = extreme<true>(from);
    for (int64_t i = 0; i < to.size; ++i) to[i] = std::exp(from[i] - top);
    const float all = total(to);
    for (int64_t i = 0; i < to.size; ++i) to[i] /= all;
  });
}

// In falling order, with NaN as the largest. Of equal values the earlier comes first.
void topk(Handle x, Handle values, Handle indices) {
  const int64_t size = width(x), k = width(values);
  require(k <= size, "k", "is more than the size of the axis");
  std::vector<int64_t> order(size);
  const Argument* const tensors[] = {&beside<float>(*x, x, size), &beside<float>(*x, values, k),
                                     &beside<int64_t>(*x, indices, k)};
  for_each_part(tensors, x->rank - 1, [&](char* const* at) {
    const Line<float> from(*x, at[0]);
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int64_t a, int64_t b) {
      const bool a_is_nan = std::isnan(from[a]), b_is_nan = std::isnan(from[b]);
      return a_is_nan != b_is_nan ? a_is_nan : from[a] > from[b] || (!(from[a] < from[b]) && a < b);
    });
    for (int64_t i = 0; i < k; ++i) {
      Line<float>(*values, at[1])[i] = from[order[i]];
      Line<int64_t>(*indices, at[2])[i] = order[i];
    }
  });
}

OE_KERNEL(amax);
OE_KERNEL(amin);
OE_KERNEL(sum);
OE_KERNEL(mean);
OE_KERNEL(softmax);
OE_KERNEL(topk);

}  // namespace
}  // namespace oe
