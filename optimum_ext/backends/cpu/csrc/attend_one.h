// Attention for one token, as in token generation. The lanes run along the head, and each key and value goes from its
// page to a register, where it serves several queries. They come a block at a time under a running softmax, and the
// next block is fetched meanwhile.
#pragma once

#include <numeric>

#include "pages.h"
#include "threads.h"
#include "tile.h"

namespace oe {

// A tile's sums are this many queries by kAcross keys, or by kAcross vectors of the head.
constexpr int kQueriesAtOnce = kRegisters == 32 ? 4 : 3, kAcross = 4;

inline int64_t floats_to_attend_one(int64_t group, int64_t head_size) {
  return 2 * (group + kKeysPerBlock) * round_up(head_size, kLanes) + 2 * group * kLanes;
}

// Where a block's keys lie. Each value lies `to_value` elements past its key.
template <class F>
struct KeyPlaces {
  const typename F::Stored* keys[kKeysPerBlock];  // the last is repeated up to a whole vector of them
  int64_t first, count, to_value;

  void find(const Attending<F>& task, int64_t key) {
    first = key, count = std::min(task.end, round_up(key + 1, kKeysPerBlock)) - key;
    to_value = task.pool.at(0, kValue, 0, 0) - task.pool.data;
    task.each(kKey, first, count, [&](int64_t i, const auto* vector) { keys[i] = vector; });
    std::fill(keys + count, keys + round_up(count, kLanes), keys[count - 1]);
  }
};

// A block to fetch. Pages are scattered, so the hardware can't guess it.
struct Ahead {
  const char* const* keys;
  int64_t count, to_value, tile_bytes;

  OE_INLINE void fetch(int half, int64_t i) const {
    if (i >= count) return;
    const char* tile = keys[i] + half * to_value;
    for (int64_t byte = 0; byte < tile_bytes; byte += 64) prefetch(tile + byte);
  }
};

// The running softmax of one query, with its scale already in `query`.
struct Running {
  Running(float* scratch, int64_t width, int64_t index)
      : query(scratch + index * 2 * (width + kLanes)), sums(query + width), peak(sums + width), totals(peak + kLanes) {}
  float *query, *sums, *peak, *totals;
};

template <class F, int Queries>
OE_INLINE void score_block(const KeyPlaces<F>& block, Ahead ahead, float* states, int64_t width,
                           float (&scores)[Queries][kKeysPerBlock]) {
  for (int64_t at = 0; at < block.count; at += kLanes) {
    Vec parts[Queries][kLanes / kAcross];
    for (int part = 0; part < kLanes / kAcross; ++part) {
      const auto* keys = block.keys + at + part * kAcross;
      ahead.fetch(kKey, at + part * kAcross);
      Vec dots[Queries][kAcross] = {};
      int64_t d = 0;
      do {
        OE_UNROLL for (int k = 0; k < kAcross; ++k) {
          const Vec key = F::widen(keys[k] + d);
          OE_UNROLL for (int q = 0; q < Queries; ++q) dots[q][k] += key * load(Running(states, width, q).query + d);
        }
      } while ((d += kLanes) < width);
      OE_UNROLL for (int q = 0; q < Queries; ++q) parts[q][part] = sum_each<kAcross>(dots[q]);
    }
    OE_UNROLL for (int q = 0; q < Queries; ++q) store(scores[q] + at, sum_each<kLanes / kAcross>(parts[q]));
  }
}

// Turns one query's scores into weights, and returns what its earlier sums shrink by. `behind` is the first key's.
template <bool Scaled>
OE_INLINE Vec weigh_block(Running state, float* scores, int64_t count, float slope, int32_t behind,
                          const int32_t (&scales)[2][kKeysPerBlock]) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  Vec peak = load(state.peak);
  for (int32_t at = 0; at < count; at += kLanes) {
    Vec score = load(scores + at);
    if (Scaled) score *= ScaledBytes::scales(load<Ints>(scales[kKey] + at));
    if (slope) score -= slope * __builtin_convertvector(behind - at - lane, Vec);
    store(scores + at, score = lane < int32_t(count - at) ? score : splat(kMasked));
    peak = max(peak, score);
  }
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  for (int n = 1; n < kLanes; n *= 2) peak = max(every_other<0>(peak, peak, lanes), every_other<1>(peak, peak, lanes));
  const Vec fade = exp2(load(state.peak) - peak);
  Vec totals = load(state.totals) * fade;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weights = exp2(load(scores + at) - peak);
    totals += weights;
    store(scores + at, Scaled ? weights * ScaledBytes::scales(load<Ints>(scales[kValue] + at)) : weights);
  }
  store(state.peak, peak), store(state.totals, totals);
  return fade;
}

template <class F, int Queries>
OE_INLINE void sum_block(const KeyPlaces<F>& block, Ahead ahead, float* states, int64_t width,
                         const float (&weights)[Queries][kKeysPerBlock], const Vec (&fades)[Queries]) {
  for (int64_t d = 0; d < width; d += kAcross * kLanes, ahead.count = 0) {
    int64_t places[kAcross];  // past the head's end, its last vector is summed again
    Vec sums[Queries][kAcross];
    OE_UNROLL for (int v = 0; v < kAcross; ++v) {
      places[v] = std::min(d + v * kLanes, width - kLanes);
      OE_UNROLL for (int q = 0; q < Queries; ++q) sums[q][v] =
          load(Running(states, width, q).sums + places[v]) * fades[q];
    }
    for (int64_t i = 0; i < block.count; ++i) {
      if (i % kAcross == 0) ahead.fetch(kValue, i);
      OE_UNROLL for (int v = 0; v < kAcross; ++v) {
        const Vec value = F::widen(block.keys[i] + block.to_value + places[v]);
        OE_UNROLL for (int q = 0; q < Queries; ++q) sums[q][v] += value * weights[q][i];
      }
    }
    OE_UNROLL for (int v = 0; v < kAcross; ++v) OE_UNROLL for (int q = 0; q < Queries; ++q) {
      store(Running(states, width, q).sums + places[v], sums[q][v]);
    }
  }
}

// Takes a block, whose heads are whole vectors, into the running softmax of each query of the group.
template <class F>
void take_block(const KeyPlaces<F>& block, Ahead ahead, float* states, int64_t width, int64_t group,
                const float* slopes, int64_t position) {
  alignas(64) int32_t scales[2][kKeysPerBlock];
  for (int64_t i = 0; kScaled<F> && i < round_up(block.count, kLanes); ++i) {
    for (int half : {kKey, kValue}) scales[half][i] = load<int16_t>(block.keys[i] + half * block.to_value + width);
  }
  for (int64_t part = 0, parts = ceil_div(group, kQueriesAtOnce); part < parts; ++part, ahead.count = 0) {
    const Share share(group, parts, part);
    float* own = Running(states, width, share.begin).query;
    with_constant<kQueriesAtOnce>(share.size, [&](auto queries) {
      alignas(64) float scores[queries][kKeysPerBlock];
      Vec fades[queries];
      score_block(block, ahead, own, width, scores);
      for (int q = 0; q < queries; ++q) {
        const float slope = slopes ? slopes[share.begin + q] * kLog2E : 0.f;
        fades[q] =
            weigh_block<kScaled<F>>({own, width, q}, scores[q], block.count, slope, position - block.first, scales);
      }
      sum_block(block, ahead, own, width, scores, fades);
    });
  }
}

// `next` is the task that this thread runs after this one.
template <class F>
void attend_one(const Attending<F>& task, const Attending<F>& next, float* scratch) {
  const int64_t size = task.pool.head_size, width = round_up(size, kLanes), group = task.group;
  for (int64_t g = 0; g < group; ++g) {
    const Running state(scratch, width, g);
    for (int64_t d = 0; d < width; d += kLanes) {
      store(state.query + d, load_first(task.queries + g * size + d, size - d) * task.scale);
      store(state.sums + d, Vec{});
    }
    store(state.peak, splat(kMasked)), store(state.totals, Vec{});
  }
  KeyPlaces<F> places[2], *block = places, *after = places + 1;
  block->find(task, task.first);
  for (int64_t key = task.first; key < task.end; std::swap(block, after)) {
    key += block->count;
    key < task.end ? after->find(task, key) : after->find(next, next.first);
    constexpr int64_t kBytes = sizeof(typename F::Stored);
    const Ahead ahead{reinterpret_cast<const char* const*>(after->keys), after->count, after->to_value * kBytes,
                      kAcross * task.pool.pitch * kBytes};
    for (int64_t i = round_up(block->count, kAcross); i < ahead.count;
         i += kAcross) {  // that a short block won't reach
      ahead.fetch(kKey, i), ahead.fetch(kValue, i);
    }
    if (size == width && group <= 2 * kQueriesAtOnce) {
      take_block(*block, ahead, scratch, width, group, task.slopes, task.position);
      continue;
    }
    // A ragged head needs padding, and a large group would widen everything many times.
    float* widened = Running(scratch, width, group).query;
    KeyPlaces<Float32> copy{{}, block->first, block->count, kKeysPerBlock * width};
    for (int half : {kKey, kValue}) task.widen(half, copy.first, copy.count, width, widened + half * copy.to_value);
    for (int64_t i = 0; i < kKeysPerBlock; ++i) copy.keys[i] = widened + std::min(i, copy.count - 1) * width;
    take_block(copy, ahead, scratch, width, group, task.slopes, task.position);
  }
  for (int64_t g = 0; g < group; ++g) {
    const Running state(scratch, width, g);
    const float total = std::accumulate(state.totals, state.totals + kLanes, 0.f);
    if (task.logs) task.logs[g] = *state.peak + std::log2(total);
    for (int64_t d = 0; d < width; d += kLanes) {
      store_first(task.out + g * size + d, load(state.sums + d) / total, size - d);
    }
  }
}

// Joins what `attend_one` gave for `count` stretches of a token's keys: each is the group's results, then their logs.
inline void join_stretches(const float* stretches, int64_t count, int64_t group, int64_t size, float* out) {
  const int64_t stride = group * (size + 1);
  for (int64_t g = 0; g < group; ++g, out += size) {
    const float* logs = stretches + group * size + g;
    float peak = kMasked, total = 0;
    for (int64_t i = 0; i < count; ++i) peak = std::max(peak, logs[i * stride]);
    std::fill_n(out, size, 0.f);
    for (int64_t i = 0; i < count; ++i) {
      const float weight = exp2(splat(logs[i * stride] - peak))[0];
      total += weight;
      for (int64_t d = 0; d < size; ++d) out[d] += weight * stretches[i * stride + g * size + d];
    }
    for (int64_t d = 0; d < size; ++d) out[d] /= total;
  }
}

}  // namespace oe
