// Attention for a run of tokens, as in context encoding. Each lane is one query, so both products are register tiles
// and the softmax never crosses lanes. Keys come a block at a time under a running softmax: memory doesn't grow with
// the sequence.
#pragma once

#include "pages.h"
#include "tile.h"

namespace oe {

constexpr int kQueryStrips = 3, kQueries = kQueryStrips * kLanes;
constexpr int kAttentionRows = kRegisters == 32 ? 8 : 4;

inline int64_t floats_to_attend_many(int64_t head_size) {
  return (2 * kQueries + 2 * kKeysPerBlock) * round_up(head_size, 2 * kLanes) + kKeysPerBlock * kQueries;
}

template <class F>
class QueryPanel {
  // The format to multiply in: the pool's own where the CPU has a dot product for it, else float32.
  static constexpr bool kNative = F::kValuesPerWord == 2;
  using M = std::conditional_t<kNative, F, Float32>;
  static constexpr int kPer = M::kValuesPerWord;
  using Tile = Vec[kAttentionRows][kQueryStrips];

 public:
  // Queries `first` onwards of the task, counted token by token and within a token head by head.
  QueryPanel(const Attending<F>& task, int64_t first, float* scratch)
      : task_(task),
        first_(first),
        count_(std::min<int64_t>(kQueries, task.tokens * task.group - first)),
        size_(task.pool.head_size),
        width_(round_up(size_, std::max(kPer * kLanes, kAttentionRows))),
        queries_(scratch),
        sums_(queries_ + kQueries * width_),
        keys_(sums_ + kQueries * width_),
        values_(keys_ + kKeysPerBlock * width_),
        scores_(values_ + kKeysPerBlock * width_) {}

  void run() {
    stage_queries();
    const int64_t earliest = position(0), latest = position(count_ - 1);
    for (int64_t key = task_.first_key(earliest); key <= latest; key += kKeysPerBlock) {
      const int64_t count = std::min(kKeysPerBlock, latest + 1 - key);
      stage_keys(key, count);
      task_.prefetch(kValue, key, count);
      const bool all_seen = key + round_up(count, kAttentionRows) - 1 <= earliest && key >= task_.first_key(latest);
      score(key, count, task_.slopes || !all_seen);
      stage_values(key, count);
      task_.prefetch(kKey, key + count, std::min(kKeysPerBlock, latest + 1 - key - count));
      accumulate(count);
    }
    for (int s = 0; s * kLanes < count_; ++s) {
      const Vec share = 1.f / total_[s];
      for (int64_t d = 0; d < size_; d += kLanes) {
        Vec square[kLanes];
        OE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(sum(d + i, s)) * share;
        transpose(square);
        for (int i = 0; i < std::min<int64_t>(kLanes, count_ - s * kLanes); ++i) {
          store_first(task_.out + places_[s * kLanes + i] + d, square[i], size_ - d);
        }
      }
    }
  }

 private:
  int64_t position(int64_t q) const { return positions_[q / kLanes][q % kLanes]; }
  float* sum(int64_t d, int strip) const { return sums_ + d * kQueries + strip * kLanes; }
  float* scores(int64_t key, int strip) const { return scores_ + (strip * kKeysPerBlock + key) * kLanes; }

  void stage_queries() {
    const int64_t words = width_ / kPer;
    for (int64_t q = 0, token = first_ / task_.group, head = first_ % task_.group; q < kQueries; ++q) {
      positions_[q / kLanes][q % kLanes] = task_.position + token;
      seen_[q / kLanes][q % kLanes] = position(q) + 1 - task_.first_key(position(q));
      slopes_[q / kLanes][q % kLanes] = task_.slopes ? task_.slopes[head] * kLog2E / task_.scale : 0.f;
      places_[q] = token * task_.token_stride() + head * size_;
      for (int64_t d = 0; d < size_; d += 16) {
        prefetch(task_.queries + places_[q] + d);
        prefetch(task_.out + places_[q] + d);
      }
      if (q + 1 < count_ && ++head == task_.group) ++token, head = 0;  // spare lanes repeat the last query
    }
    for (int s = 0; s < kQueryStrips; ++s) {
      for (int64_t word = 0; word < words; word += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          square[i] = M::words(task_.queries + places_[s * kLanes + i] + word * kPer, size_ - word * kPer);
        }
        transpose(square);
        OE_UNROLL for (int i = 0; i < kLanes; ++i) store(queries_ + (s * words + word + i) * kLanes, square[i]);
      }
    }
    std::fill_n(sums_, kQueries * width_, 0.f);
    for (int s = 0; s < kQueryStrips; ++s) peak_[s] = splat(kMasked / 2), total_[s] = Vec{};
  }

  // As [key, word of the head], padded with zeros to whole tiles.
  void stage_keys(int64_t key, int64_t count) {
    const int64_t size = size_, width = width_;
    if constexpr (kNative) {
      auto* keys = reinterpret_cast<typename F::Stored*>(keys_);
      task_.each(kKey, key, count, [&](int64_t i, const auto* vector) {
        int64_t d = 0;
        for (; d + 2 * kLanes <= size; d += 2 * kLanes) store(keys + i * width + d, load(vector + d));
        if (d < width)
          std::fill(std::copy(vector + d, vector + size, keys + i * width + d), keys + (i + 1) * width, 0.f);
      });
    } else {
      task_.widen(kKey, key, count, width, keys_);
    }
    std::fill(keys_ + count * width / kPer, keys_ + round_up(count, kAttentionRows) * width / kPer, 0.f);
  }

  // As [word of keys, head].
  void stage_values(int64_t key, int64_t count) {
    if constexpr (kNative) {
      const int64_t size = size_, width = width_;
      float* values = values_;
      const typename F::Stored* vectors[kKeysPerBlock];
      task_.each(kValue, key, count, [&](int64_t i, const auto* vector) { vectors[i] = vector; });
      for (int64_t i = 0; i < count; i += 2) {
        const bool alone = i + 1 == count;  // its partner has no weight, so it may be any finite vector
        const auto *even = vectors[i], *odd = vectors[alone ? i : i + 1];
        for (int64_t d = 0; d < size; d += kLanes) {
          const Bits low = (Bits)widen_first<F>(even + d, size - d) >> 16;
          store(values + i / 2 * width + d, low | (Bits)widen_first<F>(odd + d, size - d));
        }
      }
    } else {
      task_.widen(kValue, key, count, width_, values_);
    }
  }

  // Leaves the block's softmax weights in scores_, as words, and in fade_ what earlier blocks' sums shrink by.
  void score(int64_t key, int64_t count, bool by_position) {
    const int64_t words = width_ / kPer;
    const typename M::Stored* strips[kQueryStrips];
    Vec peak[kQueryStrips];
    OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
      strips[s] = reinterpret_cast<const typename M::Stored*>(queries_ + s * words * kLanes), peak[s] = peak_[s];
    }
    const float scale = task_.scale;
    for (int64_t k = 0; k < count; k += kAttentionRows) {
      Tile tile = {};
      const float* keys = keys_ + k * words;
      multiply_tile<M>(tile, [&](int r, int64_t word) { return keys + r * words + word; }, strips, 0, words);
      OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        float* to = scores(k, s);
        OE_UNROLL for (int r = 0; r < kAttentionRows; ++r) {
          Vec value = tile[r][s];
          if (by_position) {
            const Ints behind = positions_[s] - int32_t(key + k + r);
            value =
                (Bits)behind < seen_[s] ? value - slopes_[s] * __builtin_convertvector(behind, Vec) : splat(kMasked);
          }
          store(to + r * kLanes, value);
          peak[s] = max(peak[s], value);
        }
      }
    }
    for (int s = 0; s < kQueryStrips; ++s) {
      const Vec top = peak[s];
      fade_[s] = exp2((peak_[s] - top) * scale), peak_[s] = top;
      Vec total = total_[s] * fade_[s];
      float* strip = scores(0, s);
      for (int64_t k = 0; k < count; k += kPer) {
        Vec exponents[kPer];
        for (int i = 0; i < kPer; ++i) exponents[i] = (load(strip + (k + i) * kLanes) - top) * scale;
        const Vec weights = M::powers(exponents);
        total += M::multiply_add(Vec{}, weights, M::ones());
        store(strip + k / kPer * kLanes, weights);
      }
      total_[s] = total;
    }
  }

  void accumulate(int64_t count) {
    const typename M::Stored* strips[kQueryStrips];
    OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) strips[s] = reinterpret_cast<typename M::Stored*>(scores(0, s));
    const int64_t width = width_;
    for (int64_t d = 0; d < size_; d += kAttentionRows) {
      Tile tile;
      float* sums = sum(d, 0);
      OE_UNROLL for (int r = 0; r < kAttentionRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        tile[r][s] = load(sums + r * kQueries + s * kLanes) * fade_[s];
      }
      const float* values = values_ + d;
      multiply_tile<M>(
          tile, [&](int r, int64_t word) { return values + word * width + r; }, strips, 0, ceil_div(count, kPer));
      OE_UNROLL for (int r = 0; r < kAttentionRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        store(sums + r * kQueries + s * kLanes, tile[r][s]);
      }
    }
  }

  const Attending<F>& task_;
  const int64_t first_, count_, size_, width_;
  float *const queries_, *const sums_, *const keys_, *const values_, *const scores_;
  int64_t places_[kQueries];  // of each query among the task's
  Ints positions_[kQueryStrips];
  Bits seen_[kQueryStrips];  // how many keys each query sees
  Vec slopes_[kQueryStrips], peak_[kQueryStrips], total_[kQueryStrips], fade_[kQueryStrips];
};

}  // namespace oe
