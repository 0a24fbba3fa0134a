// Attention for one token, as in token generation: the lanes run along the head, and each key is read once.
#pragma once

#include "pages.h"
#include "tile.h"

namespace oe {

inline int64_t floats_to_attend_one(int64_t group, int64_t head_size, int64_t keys) {
  return (2 * group + kLanes) * round_up(head_size, kLanes) + group * (round_up(keys, kLanes) + 1);
}

template <class F>
void attend_one(const Attending<F>& task, const Attending<F>& next, float* scratch) {
  const int64_t size = task.pool.head_size, width = round_up(size, kLanes), group = task.group;
  const int64_t first = task.first_key(task.position), keys = task.end() - first, padded = round_up(keys, kLanes);
  float *queries = scratch, *sums = queries + group * width, *block = sums + group * width;
  float *scores = block + kLanes * width, *totals = scores + group * padded;

  // Fetch a phase ahead: the values while scoring the keys, and the next task's keys while summing the values.
  const int64_t next_first = next.first_key(next.position), next_keys = next.end() - next_first;

  for (int64_t g = 0; g < group; ++g) {
    for (int64_t d = 0; d < width; d += kLanes) {
      store(queries + g * width + d, load_first(task.queries + g * size + d, size - d) * task.scale);
      store(sums + g * width + d, Vec{});
    }
  }
  for (int64_t at = 0; at < keys; at += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, keys - at);
    task.prefetch(kValue, first + at, count);
    task.widen(kKey, first + at, count, width, block);
    std::fill(block + count * width, block + kLanes * width, 0.f);
    for (int64_t g = 0; g < group; ++g) {
      Vec dots[kLanes] = {};
      for (int64_t d = 0; d < width; d += kLanes) {
        const Vec query = load(queries + g * width + d);
        OE_UNROLL for (int i = 0; i < kLanes; ++i) dots[i] += query * load(block + i * width + d);
      }
      store(scores + g * padded + at, sum_each(dots));
    }
  }
  for (int64_t g = 0; g < group; ++g) {
    float* row = scores + g * padded;
    if (task.slopes) {
      const float slope = task.slopes[g] * kLog2E;
      for (int32_t at = 0, last = keys - 1; at <= last; ++at) row[at] -= slope * (last - at);
    }
    std::fill(row + keys, row + padded, kMasked);
    Vec peaks = splat(kMasked), total = {};
    for (int64_t at = 0; at < padded; at += kLanes) peaks = max(peaks, load(row + at));
    float peak = kMasked;
    for (int i = 0; i < kLanes; ++i) peak = std::max(peak, +peaks[i]);
    for (int64_t at = 0; at < padded; at += kLanes) {
      const Vec weight = exp2(load(row + at) - peak);
      store(row + at, weight);
      total += weight;
    }
    totals[g] = 0;
    for (int i = 0; i < kLanes; ++i) totals[g] += total[i];
    if (task.logs) task.logs[g] = peak + __builtin_log2f(totals[g]);
  }
  for (int64_t at = 0; at < keys; at += kLanes) {
    next.prefetch(kKey, next_first + at, std::min<int64_t>(kLanes, next_keys - at));
    const int64_t count = std::min<int64_t>(kLanes, keys - at);
    task.widen(kValue, first + at, count, width, block);
    std::fill(block + count * width, block + kLanes * width, 0.f);
    for (int64_t g = 0; g < group; ++g) {
      const float* weights = scores + g * padded + at;
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec sum[2] = {load(sums + g * width + d), {}};
        OE_UNROLL for (int i = 0; i < kLanes; ++i) sum[i % 2] += weights[i] * load(block + i * width + d);
        store(sums + g * width + d, sum[0] + sum[1]);
      }
    }
  }
  for (int64_t g = 0; g < group; ++g) {
    for (int64_t d = 0; d < width; d += kLanes) {
      store_first(task.out + g * size + d, load(sums + g * width + d) / totals[g], size - d);
    }
  }
}

}  // namespace oe
