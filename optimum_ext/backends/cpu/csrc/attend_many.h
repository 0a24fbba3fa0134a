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
      stage_block(key, count);
      score(key, count, key + round_up(count, kAttentionRows) - 1 > earliest || key < task_.first_key(latest));
      accumulate(count);
    }
    for (int64_t d = 0; d < size_; ++d) {
      for (int s = 0; s < kQueryStrips; ++s) store(sum(d, s), load(sum(d, s)) / total_[s]);
    }
    for (int64_t q = 0; q < count_; ++q) {
      float* out = task_.out + place(q);
      for (int64_t d = 0; d < size_; ++d) out[d] = sums_[d * kQueries + q];
    }
  }

 private:
  int64_t position(int64_t q) const { return task_.position + (first_ + q) / task_.group; }
  int64_t place(int64_t q) const {
    return (first_ + q) / task_.group * task_.token_stride() + (first_ + q) % task_.group * size_;
  }
  float* sum(int64_t d, int strip) const { return sums_ + d * kQueries + strip * kLanes; }
  float* scores(int64_t key, int strip) const { return scores_ + (strip * kKeysPerBlock + key) * kLanes; }

  void stage_queries() {
    const int64_t words = width_ / kPer;
    for (int64_t q = 0; q < kQueries; ++q) {
      const int64_t source = std::min(q, count_ - 1);  // spare lanes repeat the last query
      const float* query = task_.queries + place(source);
      positions_[q / kLanes][q % kLanes] = position(source);
      float* column = queries_ + q / kLanes * words * kLanes + q % kLanes;
      for (int64_t word = 0; word < words; word += kLanes) {
        const Bits some = (Bits)M::words(query + word * kPer, size_ - word * kPer);
        OE_UNROLL for (int i = 0; i < kLanes; ++i) store<uint32_t>(column + (word + i) * kLanes, some[i]);
      }
    }
    std::fill_n(sums_, kQueries * width_, 0.f);
    for (int s = 0; s < kQueryStrips; ++s) peak_[s] = splat(kMasked / 2), total_[s] = Vec{};
  }

  // keys_ as [key, word of the head]; values_ as [word of keys, head].
  void stage_block(int64_t key, int64_t count) {
    if constexpr (kNative) {
      const int64_t size = size_, width = width_;
      auto* keys = reinterpret_cast<typename F::Stored*>(keys_);
      float* values = values_;
      task_.each(kKey, key, count, [&](int64_t i, const auto* vector) {
        for (int64_t d = 0; d < width; d += 2 * kLanes) {
          if (d + 2 * kLanes <= size) {
            store(keys + i * width + d, load(vector + d));
          } else {
            std::fill(std::copy(vector + d, vector + size, keys + i * width + d), keys + (i + 1) * width, 0.f);
          }
        }
      });
      task_.each(kValue, key, count, [&](int64_t i, const auto* vector) {
        for (int64_t d = 0; d < width; d += kLanes) {
          float* pair = values + i / 2 * width + d;
          const Bits high = (Bits)widen_first<F>(vector + d, size - d);
          store(pair, i % 2 ? load<Bits>(pair) | high : high >> 16);
        }
      });
    } else {
      task_.widen(kKey, key, count, width_, keys_);
      task_.widen(kValue, key, count, width_, values_);
    }
    std::fill(keys_ + count * width_ / kPer, keys_ + round_up(count, kAttentionRows) * width_ / kPer, 0.f);
  }

  // Leaves the block's softmax weights in scores_, as words, and in fade_ what earlier blocks' sums shrink by.
  void score(int64_t key, int64_t count, bool masked) {
    const int64_t words = width_ / kPer;
    const typename M::Stored* strips[kQueryStrips];
    Vec peak[kQueryStrips];
    OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
      strips[s] = reinterpret_cast<const typename M::Stored*>(queries_ + s * words * kLanes), peak[s] = peak_[s];
    }
    const int32_t window = task_.window ? task_.window : INT32_MAX;
    const float scale = task_.scale;
    for (int64_t k = 0; k < count; k += kAttentionRows) {
      Tile tile = {};
      const float* keys = keys_ + k * words;
      multiply_tile<M>(tile, [&](int r, int64_t word) { return keys + r * words + word; }, strips, 0, words);
      OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        float* to = scores(k, s);
        OE_UNROLL for (int r = 0; r < kAttentionRows; ++r) {
          Vec value = tile[r][s] * scale;
          if (masked) value = (Bits)(positions_[s] - int32_t(key + k + r)) < uint32_t(window) ? value : splat(kMasked);
          store(to + r * kLanes, value);
          peak[s] = max(peak[s], value);
        }
      }
    }
    for (int s = 0; s < kQueryStrips; ++s) {
      const Vec top = peak[s];
      fade_[s] = exp2(peak_[s] - top), peak_[s] = top;
      Vec total = total_[s] * fade_[s];
      float* strip = scores(0, s);
      for (int64_t k = 0; k < count; k += kPer) {
        const Vec weight = exp2(load(strip + k * kLanes) - top);
        if constexpr (kNative) {
          const Bits low = (Bits)weight + 0x8000, high = (Bits)exp2(load(strip + (k + 1) * kLanes) - top) + 0x8000;
          total += (Vec)(low & 0xffff0000) + (Vec)(high & 0xffff0000);
          store(strip + k / 2 * kLanes, low >> 16 | (high & 0xffff0000));
        } else {
          total += weight;
          store(strip + k * kLanes, weight);
        }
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
      multiply_tile<M>(tile, [&](int r, int64_t word) { return values + word * width + r; }, strips, 0,
                       ceil_div(count, kPer));
      OE_UNROLL for (int r = 0; r < kAttentionRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        store(sums + r * kQueries + s * kLanes, tile[r][s]);
      }
    }
  }

  const Attending<F>& task_;
  const int64_t first_, count_, size_, width_;
  float *const queries_, *const sums_, *const keys_, *const values_, *const scores_;
  Ints positions_[kQueryStrips];
  Vec peak_[kQueryStrips], total_[kQueryStrips], fade_[kQueryStrips];
};

}  // namespace oe
