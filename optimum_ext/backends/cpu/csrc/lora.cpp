// LoRA for each token. Tokens are sorted by slot, so that an adapter's factors are read once for several of them.
#include <numeric>
#include <vector>

#include "tensor.h"
#include "threads.h"
#include "tile.h"

namespace oe {
namespace {

constexpr int kTokens = 4, kRanks = kLanes == 8 ? 2 : 4;  // a register tile
constexpr int kMostParts = 4;

// Some tokens of one adapter, through one part of a layer.
template <class F, int Tokens>
struct LowRank {
  using Stored = typename F::Stored;
  int64_t rank;
  float* low;  // [rank, rounded up to kRanks][Tokens]

  // Where a tile's rows lie. Those past the rank repeat the last, and count for nothing.
  void find(const Stored* (&rows)[kRanks], const Stored* matrix, int64_t first, int64_t pitch) const {
    for (int r = 0; r < kRanks; ++r) rows[r] = matrix + std::min(first + r, rank - 1) * pitch;
  }

  void shrink(const float* const* x, const Stored* down, int64_t depth, const Stored* next, int64_t next_pitch) const {
    for (int64_t first = 0; first < rank; first += kRanks) {
      const Stored *rows[kRanks], *ahead[kRanks];
      find(rows, down, first, depth);
      first + kRanks < rank ? find(ahead, down, first + kRanks, depth) : find(ahead, next, 0, next_pitch);
      Vec sums[kRanks][Tokens] = {};
      const auto add = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
        OE_UNROLL for (int r = 0; r < kRanks; ++r) {
          const Vec factor = widen_first<F>(rows[r] + at, count);
          prefetch(ahead[r] + at);
          OE_UNROLL for (int t = 0; t < Tokens; ++t) sums[r][t] += factor * load_first(x[t] + at, count);
        }
      };
      for (int64_t at = 0; at + kLanes <= depth; at += kLanes) add(at, kLanes);
      if (depth % kLanes) add(depth - depth % kLanes, depth % kLanes);
      for (int r = 0; r < kRanks; ++r) {
        for (int t = 0; t < Tokens; ++t) low[(first + r) * Tokens + t] = first + r < rank ? total(sums[r][t]) : 0;
      }
    }
  }

  void expand(const float* const* from, float* const* to, const Stored* up, int64_t pitch, int64_t width) const {
    for (int64_t first = 0; first < rank; first += kRanks, from = to) {
      const Stored *rows[kRanks], *ahead[kRanks];
      find(rows, up, first, pitch), find(ahead, up, first + kRanks, pitch);
      float weights[kRanks][Tokens];
      std::copy_n(low + first * Tokens, kRanks * Tokens, &weights[0][0]);
      const auto add = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
        Vec factors[kRanks];
        OE_UNROLL for (int r = 0; r < kRanks; ++r) {
          factors[r] = widen_first<F>(rows[r] + at, count);
          prefetch(ahead[r] + at);
        }
        OE_UNROLL for (int t = 0; t < Tokens; ++t) {
          Vec sum = load_first(from[t] + at, count);
          OE_UNROLL for (int r = 0; r < kRanks; ++r) sum += factors[r] * weights[r][t];
          store_first(to[t] + at, sum, count);
        }
      };
      for (int64_t at = 0; at + kLanes <= width; at += kLanes) add(at, kLanes);
      if (width % kLanes) add(width - width % kLanes, width % kLanes);
    }
  }

  static OE_INLINE float total(Vec values) {
    return ((Vec)across_lanes((Ints)values, [](Ints a, Ints b) { return (Ints)((Vec)a + (Vec)b); }))[0];
  }
};

void add_lora(Handle product_handle, Handle x_handle, Handle adapters_handle, Handle down_handle, Handle up_handle,
              Handle ranks_handle, int64_t second, int64_t third, int64_t fourth, Handle result) {
  const Tensor product = Tensor(product_handle, "product").shaped({kAny, kAny}),
               table = Tensor(ranks_handle, "ranks").shaped({kAny, kAny});
  const int64_t tokens = product.size(0), columns = product.size(1), slots = table.size(0), parts = table.size(1);
  const Tensor x = Tensor(x_handle, "x").shaped({tokens, kAny}),
               up = Tensor(up_handle, "up").shaped({slots, kAny, columns});
  const int64_t depth = x.size(1), most = up.size(1);
  const Tensor down = Tensor(down_handle, "down").shaped({slots, parts * most, depth});
  require(parts <= kMostParts, "ranks", "has too many parts");
  int64_t edges[kMostParts + 1] = {0, second, third, fourth};
  edges[parts] = columns;
  require(std::is_sorted(edges, edges + parts + 1), "the parts", "must be in order");
  const int32_t *slot_of = Tensor(adapters_handle, "adapters").shaped({tokens}).data<int32_t>(),
                *ranks = table.data<int32_t>();
  for (int64_t at = 0; at < slots * parts; ++at) require(0 <= ranks[at] && ranks[at] <= most, "a rank", "is too large");
  const float *inputs = x.data<float>(), *products = product.data<float>();
  float* out = result_matrix(result, tokens, columns);

  std::vector<int32_t> order(tokens), starts;  // the tokens by slot, and where each tile of them begins
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return std::pair(slot_of[a], a) < std::pair(slot_of[b], b); });
  require(slot_of[order[0]] >= 0 && slot_of[order.back()] <= slots, "an adapter's slot", "is out of range");
  for (int64_t at = 0; at < tokens; ++at) {
    if (!at || at - starts.back() == kTokens || slot_of[order[at]] != slot_of[order[at - 1]]) starts.push_back(at);
  }
  starts.push_back(tokens);

  const Scratch scratch(round_up(most, kRanks) * kTokens * sizeof(float));
  down.with_format([&](auto format) {
    using F = decltype(format);
    const auto *downs = down.data<typename F::Stored>(), *ups = up.data<typename F::Stored>();
    for_each_item((starts.size() - 1) * parts, [&](int64_t item) {
      const int64_t part = item % parts, first = starts[item / parts], count = starts[item / parts + 1] - first;
      const int64_t slot = slot_of[order[first]] - 1, rank = slot < 0 ? 0 : ranks[slot * parts + part];
      const int64_t width = edges[part + 1] - edges[part];
      const float *rows[kTokens], *from[kTokens];
      float* to[kTokens];
      for (int64_t t = 0; t < count; ++t) {
        const int64_t token = order[first + t], at = token * columns + edges[part];
        rows[t] = inputs + token * depth, from[t] = products + at, to[t] = out + at;
        if (!rank) std::copy_n(from[t], width, to[t]);
      }
      if (!rank) return;
      with_constant<kTokens>(count, [&](auto constant) {
        const LowRank<F, constant> term{rank, scratch.mine()};
        const auto* raising = ups + slot * most * columns + edges[part];
        term.shrink(rows, downs + (slot * parts + part) * most * depth, depth, raising, columns);
        term.expand(from, to, raising, columns, width);
      });
    });
  });
}

OE_KERNEL(add_lora);

}  // namespace
}  // namespace oe
