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
    to_value = task.pool.key_to_value();
    task.each(kKey, first, count, [&](int64_t i, const auto* vector) { keys[i] = vector; });
    std::fill(keys + count, keys + round_up(count, kLanes), keys[count - 1]);
  }
};

// Fetches a block in steps, as four streams: the keys and the values of each half. Pages are scattered, so the hardware
// can't guess them.
struct Ahead {
  const char* const* keys;
  int64_t count, to_value, bytes;
  int64_t done = 0;

  bool finished() const { return 2 * done >= count; }

  OE_INLINE void step() {
    if (finished()) return;
    const char *early = keys[done], *late = keys[count / 2 + done];
    for (int64_t at = 0; at < bytes; at += 64) {
      prefetch(early + at), prefetch(early + to_value + at), prefetch(late + at), prefetch(late + to_value + at);
    }
    ++done;
  }
};

// The running softmax of one query, with its scale already in `query`.
struct Running {
  Running(float* scratch, int64_t width, int64_t index)
      : query(scratch + index * 2 * (width + kLanes)), sums(query + width), peak(sums + width), totals(peak + kLanes) {}
  float *query, *sums, *peak, *totals;
};

// Takes one block, whose heads are whole vectors, into the running softmax of `Count` queries. The loops over
// keys stay rolled up: unrolled, they take seconds longer to compile and gain nothing.
template <class F, int Count>
class BlockPass {
 public:
  BlockPass(const KeyPlaces<F>& block, Ahead& ahead, float* states, int64_t width)
      : block_(block), ahead_(ahead), states_(states), width_(width) {}

  void run(const float* slopes, float softcap, int64_t position) {
    score(), weigh(slopes, softcap, position - block_.first), sum();
  }

 private:
  Running state(int q) const { return {states_, width_, q}; }
  Vec scales(int half, int64_t at) const { return ScaledBytes::scales(load<Ints>(scales_[half] + at)); }

  OE_INLINE void score() {
    const int64_t padded = round_up(block_.count, kLanes);
    Vec parts[Count][kKeysPerBlock / kAcross];
    for (int64_t at = 0; at < padded; at += kAcross) {
      const auto* keys = block_.keys + at;
      ahead_.step();
      Vec dots[Count][kAcross] = {};
      int64_t d = 0;
      do {
        OE_UNROLL for (int k = 0; k < kAcross; ++k) {
          const Vec key = F::widen(keys[k] + d);
          OE_UNROLL for (int q = 0; q < Count; ++q) dots[q][k] += key * load(state(q).query + d);
        }
      } while ((d += kLanes) < width_);
      OE_UNROLL for (int q = 0; q < Count; ++q) parts[q][at / kAcross] = sum_each<kAcross>(dots[q]);
      OE_UNROLL for (int k = 0; kScaled<F> && k < kAcross; ++k) {
        for (int half : {kKey, kValue})
          scales_[half][at + k] = load<int16_t>(keys[k] + half * block_.to_value + width_);
      }
    }
#pragma GCC unroll 1
    for (int64_t at = 0; at < padded; at += kLanes) {
      OE_UNROLL for (int q = 0; q < Count; ++q)
          store(scores_[q] + at, sum_each<kLanes / kAcross>(parts[q] + at / kAcross));
    }
  }

  // Turns the scores into weights. `behind` is the first key's distance.
  OE_INLINE void weigh(const float* slopes, float softcap, int32_t behind) {
    const int32_t count = block_.count;
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    Vec peaks[Count], totals[Count];
    OE_UNROLL for (int q = 0; q < Count; ++q) peaks[q] = load(state(q).peak);
#pragma GCC unroll 1
    for (int32_t at = 0; at < count; at += kLanes) {
      const Vec scale = kScaled<F> ? scales(kKey, at) : splat(1.f);
      OE_UNROLL for (int q = 0; q < Count; ++q) {
        Vec score = load(scores_[q] + at) * scale;
        if (softcap) score = squeeze(score, softcap);
        if (slopes) score -= slopes[q] * kLog2E * __builtin_convertvector(behind - at - lane, Vec);
        store(scores_[q] + at, score = lane < count - at ? score : splat(kMasked));
        peaks[q] = max(peaks[q], score);
      }
    }
    OE_UNROLL for (int q = 0; q < Count; ++q) {
      Vec& peak = peaks[q];
      for (int n = 1; n < kLanes; n *= 2)
        peak = max(every_other<0>(peak, peak, kEachLane), every_other<1>(peak, peak, kEachLane));
      fades_[q] = exp2(load(state(q).peak) - peak);
      totals[q] = load(state(q).totals) * fades_[q];
    }
#pragma GCC unroll 1
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vec scale = kScaled<F> ? scales(kValue, at) : splat(1.f);
      OE_UNROLL for (int q = 0; q < Count; ++q) {
        const Vec weights = exp2(load(scores_[q] + at) - peaks[q]);
        totals[q] += weights;
        store(scores_[q] + at, weights * scale);
      }
    }
    OE_UNROLL for (int q = 0; q < Count; ++q) store(state(q).peak, peaks[q]), store(state(q).totals, totals[q]);
  }

  OE_INLINE void sum() {
    for (int64_t d = 0; d < width_; d += kAcross * kLanes) {
      int64_t places[kAcross];  // past the head's end, its last vector is summed again
      Vec sums[Count][kAcross];
      OE_UNROLL for (int v = 0; v < kAcross; ++v) {
        places[v] = std::min(d + v * kLanes, width_ - kLanes);
        OE_UNROLL for (int q = 0; q < Count; ++q) sums[q][v] = load(state(q).sums + places[v]) * fades_[q];
      }
      for (int64_t at = 0; at < block_.count; at += kAcross) {
        ahead_.step();
#pragma GCC unroll 1
        for (int64_t i = at; i < at + kAcross; ++i) {
          OE_UNROLL for (int v = 0; v < kAcross; ++v) {
            const Vec value = F::widen(block_.keys[i] + block_.to_value + places[v]);
            OE_UNROLL for (int q = 0; q < Count; ++q) sums[q][v] += value * scores_[q][i];
          }
        }
      }
      OE_UNROLL for (int v = 0; v < kAcross; ++v) {
        OE_UNROLL for (int q = 0; q < Count; ++q) store(state(q).sums + places[v], sums[q][v]);
      }
    }
  }

  const KeyPlaces<F>& block_;
  Ahead& ahead_;
  float* const states_;
  const int64_t width_;
  alignas(64) float scores_[Count][kKeysPerBlock];
  int32_t scales_[2][kKeysPerBlock];
  Vec fades_[Count];  // what the earlier blocks' sums shrink by
};

template <class F>
void take_block(const KeyPlaces<F>& block, Ahead& ahead, const Queries& task, float* states, int64_t width) {
  for (int64_t done = 0; done < task.group; done += kQueriesAtOnce) {
    with_constant<kQueriesAtOnce>(std::min<int64_t>(kQueriesAtOnce, task.group - done), [&](auto queries) {
      BlockPass<F, queries>(block, ahead, Running(states, width, done).query, width)
          .run(task.slopes ? task.slopes + done : nullptr, task.softcap, task.position);
    });
  }
  while (!ahead.finished()) ahead.step();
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
    store(state.peak, splat(task.sinks ? task.sinks[g] * kLog2E : kMasked)), store(state.totals, Vec{});
    state.totals[0] = task.sinks != nullptr;
  }
  KeyPlaces<F> places[2], *block = places, *after = places + 1;
  block->find(task, task.first);
  for (int64_t key = task.first; key < task.end; std::swap(block, after)) {
    key += block->count;
    key < task.end ? after->find(task, key) : after->find(next, next.first);
    constexpr int64_t kBytes = sizeof(typename F::Stored);
    Ahead ahead{reinterpret_cast<const char* const*>(after->keys), after->count, after->to_value * kBytes,
                task.pool.pitch * kBytes};
    if (size == width && group <= 2 * kQueriesAtOnce) {
      take_block(*block, ahead, task, scratch, width);
      continue;
    }
    // A ragged head needs padding, and a large group would widen everything many times.
    float* widened = Running(scratch, width, group).query;
    KeyPlaces<Float32> copy{{}, block->first, block->count, block->to_value ? kKeysPerBlock * width : 0};
    task.widen(kKey, copy.first, copy.count, width, widened);
    if (copy.to_value) task.widen(kValue, copy.first, copy.count, width, widened + copy.to_value);
    for (int64_t i = 0; i < kKeysPerBlock; ++i) copy.keys[i] = widened + std::min(i, copy.count - 1) * width;
    take_block(copy, ahead, task, scratch, width);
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
