// Attention for a run of tokens, as in context encoding. Each lane is one query, so both products are register tiles
// and the softmax never crosses lanes. Keys come a block at a time under a running softmax: memory doesn't grow with
// the sequence. A block is laid out once for several panels of queries.
#pragma once

#include <optional>

#include "amx.h"
#include "pages.h"
#include "threads.h"
#include "tile.h"

namespace oe {

constexpr int kQueryStrips = 3, kQueries = kQueryStrips * kLanes;
constexpr int kMostPanels = 4;
template <class M>
constexpr int kAttentionRows = kOnAmx<M>          ? kAmxRows
                               : kRegisters == 32 ? 8
                                                  : 4;

inline int64_t floats_to_attend_many(int64_t head_size) {
  return 2 * (kMostPanels * kQueries + kKeysPerBlock) * round_up(head_size, 2 * kLanes) + kKeysPerBlock * kQueries;
}

// On a copy of a tile, so that the tile itself can stay in registers.
__attribute__((noinline)) inline void squeeze_all(Vec* scores, int count, float cap) {
  for (int i = 0; i < count; ++i) scores[i] = squeeze(scores[i], cap);
}

// A block of keys and values in M, the format to multiply in, and room for one panel's scores.
template <class M>
struct StagedBlock {
  static constexpr int kPer = M::kValuesPerWord, kTileRows = kAttentionRows<M>;

  StagedBlock(int64_t head_size, float* scratch)
      : width(round_up(head_size, std::max(kPer * kLanes, kTileRows))),
        keys(scratch),
        values(keys + kKeysPerBlock * width),
        scores(values + kKeysPerBlock * width) {}

  template <class F>
  void stage(const Attending<F>& task, int64_t key, int64_t count) const {
    if constexpr (kPer == 1) {
      task.widen(kKey, key, count, width, keys);
      task.widen(kValue, key, count, width, values);
    } else {
      const int64_t size = task.pool.head_size, padded = width;
      task.each(kKey, key, count, [&, to = keys](int64_t i, const auto* vector) {
        for (int64_t d = 0; d < padded; d += kLanes) M::put(to + (i * padded + d) / 2, task.read(vector, d, size));
      });
      const typename F::Stored* vectors[kKeysPerBlock];
      task.each(kValue, key, count, [&](int64_t i, const auto* vector) { vectors[i] = vector; });
      float* to = kOnAmx<M> ? paired() : values;
      for (int64_t i = 0; i < count; i += 2, to += padded) {
        const bool alone = i + 1 == count;  // its partner has no weight, so it may be any finite vector
        const auto *even = vectors[i], *odd = vectors[alone ? i : i + 1];
        for (int64_t d = 0; d < size; d += kLanes) {
          store(to + d, as_pairs(task.read(even, d, size), task.read(odd, d, size)));
        }
      }
      if constexpr (kOnAmx<M>) turn_values(ceil_div(count, 2), size);
    }
    std::fill(keys + count * width / kPer, keys + round_up(count, kTileRows) * width / kPer, 0.f);
  }

  // Keys in pairs fill half of their room.
  float* paired() const { return keys + kKeysPerBlock * width / 2; }

  // The matrix unit takes the values as [head, word of keys], in whole tiles.
  void turn_values(int64_t words, int64_t size) const {
    for (int64_t word = 0; word < words; word += kLanes) {
      for (int64_t d = 0; d < size; d += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = word + i < words ? load(paired() + (word + i) * width + d) : Vec{};
        transpose(square);
        OE_UNROLL for (int i = 0; i < kLanes; ++i) store(values + (d + i) * kKeysPerBlock / 2 + word, square[i]);
      }
    }
  }

  const int64_t width;
  float* const keys;    // [key, word of the head], padded with zeros to whole tiles
  float* const values;  // [word of keys, head], or for the matrix unit [head, word of keys]
  float* const scores;
};

template <class M>
class QueryPanel {
  static constexpr int kPer = M::kValuesPerWord, kTileRows = kAttentionRows<M>;
  using Tile = Vec[kTileRows][kQueryStrips];

 public:
  // Queries `first` onwards of the task, counted token by token and within a token head by head.
  QueryPanel(const Queries& task, int64_t first, const StagedBlock<M>& block, float* scratch)
      : task_(task),
        first_(first),
        count_(std::min<int64_t>(kQueries, task.tokens * task.group - first)),
        size_(task.head_size),
        width_(block.width),
        queries_(scratch),
        sums_(queries_ + kQueries * width_),
        keys_(block.keys),
        values_(block.values),
        scores_(block.scores) {
    stage_queries();
  }

  int64_t earliest() const { return position(0); }
  int64_t last_key() const { return last_seen_by_any_; }

  // Takes in what it sees of the staged block.
  void take(int64_t key, int64_t count) {
    count = std::min(count, last_key() + 1 - key);
    if (count <= 0 || key + count <= task_.first_key(earliest())) return;
    const bool all_seen =
        key + round_up(count, kTileRows) - 1 <= last_seen_by_all_ && key >= task_.first_key(position(count_ - 1));
    score(key, count, task_.slopes || task_.bias || !all_seen);
    accumulate(count);
  }

  void finish() const {
    for (int s = 0; s * kLanes < count_; ++s) {
      const Vec share = 1.f / total_[s];
      for (int64_t d = 0; d < size_; d += kLanes) {
        Vec square[kLanes];
        OE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(sum(d + i, s)) * share;
        transpose(square);
        for (int i = 0; i < std::min<int64_t>(kLanes, count_ - s * kLanes); ++i) {
          store_first(out(s * kLanes + i) + d, square[i], size_ - d);
        }
      }
    }
  }

 private:
  int64_t position(int64_t q) const { return positions_[q / kLanes][q % kLanes]; }
  float* out(int64_t q) const { return task_.out + places_[q] - (position(q) - task_.position) * task_.out_gap; }
  float* sum(int64_t d, int strip) const { return sums_ + d * kQueries + strip * kLanes; }
  float* scores(int64_t key, int strip) const { return scores_ + (strip * kKeysPerBlock + key) * kLanes; }

  void stage_queries() {
    const int64_t words = width_ / kPer;
    for (int64_t q = 0, token = first_ / task_.group, head = first_ % task_.group; q < kQueries; ++q) {
      positions_[q / kLanes][q % kLanes] = task_.position + token;
      const int64_t last = lasts_[q / kLanes][q % kLanes] = position(q) + (task_.ahead ? task_.ahead[token] : 0);
      last_seen_by_all_ = std::min(last_seen_by_all_, last), last_seen_by_any_ = std::max(last_seen_by_any_, last);
      seen_[q / kLanes][q % kLanes] = last + 1 - task_.first_key(position(q));
      slopes_[q / kLanes][q % kLanes] = task_.slopes ? task_.slopes[head] * kLog2E / task_.scale : 0.f;
      // A sink is a first score, of weight 1.
      peak_[q / kLanes][q % kLanes] = task_.sinks ? task_.sinks[head] * kLog2E / task_.scale : kMasked / 2;
      total_[q / kLanes][q % kLanes] = task_.sinks != nullptr;
      places_[q] = token * task_.token_stride + head * size_;
      for (int64_t d = 0; d < size_; d += 16) {
        prefetch(task_.queries + places_[q] + d);
        prefetch(out(q) + d);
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
  }

  // Leaves the block's softmax weights in scores_, as words, and in fade_ what earlier blocks' sums shrink by.
  void score(int64_t key, int64_t count, bool by_position) {
    const int64_t words = width_ / kPer;
    const typename M::Stored* strips[kQueryStrips];
    Vec peak[kQueryStrips];
    OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
      strips[s] = reinterpret_cast<const typename M::Stored*>(queries_ + s * words * kLanes), peak[s] = peak_[s];
    }
    const float scale = task_.scale, *const bias = task_.bias ? task_.bias + earliest() : nullptr;
    for (int64_t k = 0; k < count; k += kTileRows) {
      Tile tile;
      const float* keys = keys_ + k * words;
      if constexpr (kOnAmx<M>) {
        Amx::multiply(tile, keys, words, strips, words);
      } else {
        OE_UNROLL for (int r = 0; r < kTileRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) tile[r][s] =
            Vec{};
        multiply_tile<M>(tile, [&](int r, int64_t word) { return keys + r * words + word; }, strips, 0, words);
      }
      if (task_.softcap) {
        Tile capped;
        OE_UNROLL for (int r = 0; r < kTileRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) capped[r][s] =
            tile[r][s];
        squeeze_all(capped[0], kTileRows * kQueryStrips, task_.softcap / scale);
        OE_UNROLL for (int r = 0; r < kTileRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) tile[r][s] =
            capped[r][s];
      }
      OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        float* to = scores(k, s);
        OE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          Vec value = tile[r][s];
          if (by_position) {
            const int32_t at = key + k + r;
            if (bias) value += load(bias + s * kLanes - at);
            value -= slopes_[s] * __builtin_convertvector(positions_[s] - at, Vec);
            value = (Bits)(lasts_[s] - at) < seen_[s] ? value : splat(kMasked);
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
      if constexpr (kOnAmx<M>)
        std::fill(strip + ceil_div(count, 2) * kLanes, strip + round_up(count, 32) / 2 * kLanes, 0.f);
    }
  }

  void accumulate(int64_t count) {
    const typename M::Stored* strips[kQueryStrips];
    OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) strips[s] = reinterpret_cast<typename M::Stored*>(scores(0, s));
    const int64_t width = width_;
    for (int64_t d = 0; d < size_; d += kTileRows) {
      Tile tile;
      float* sums = sum(d, 0);
      const auto faded = [&](int r, int s) { return load(sums + r * kQueries + s * kLanes) * fade_[s]; };
      if constexpr (kOnAmx<M>) {
        Amx::multiply(tile, values_ + d * kKeysPerBlock / 2, kKeysPerBlock / 2, strips, ceil_div(count, 2));
      } else {
        OE_UNROLL for (int r = 0; r < kTileRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) tile[r][s] =
            faded(r, s);
        const float* values = values_ + d;
        multiply_tile<M>(
            tile, [&](int r, int64_t word) { return values + word * width + r; }, strips, 0, ceil_div(count, kPer));
      }
      OE_UNROLL for (int r = 0; r < kTileRows; ++r) OE_UNROLL for (int s = 0; s < kQueryStrips; ++s) {
        store(sums + r * kQueries + s * kLanes, kOnAmx<M> ? tile[r][s] + faded(r, s) : tile[r][s]);
      }
    }
  }

  const Queries& task_;
  const int64_t first_, count_, size_, width_;
  float *const queries_, *const sums_, *const keys_, *const values_, *const scores_;
  int64_t places_[kQueries];  // of each query among the task's
  int64_t last_seen_by_all_ = INT32_MAX, last_seen_by_any_ = 0;
  Ints positions_[kQueryStrips], lasts_[kQueryStrips];  // of each query, and of the last key that it sees
  Bits seen_[kQueryStrips];                             // how many keys each query sees
  Vec slopes_[kQueryStrips], peak_[kQueryStrips], total_[kQueryStrips], fade_[kQueryStrips];
};

// The format to multiply keys and values of the format F in. A dot product for bfloat16 is precise enough for int8 too.
template <class F>
using ProductFormat =
    std::conditional_t<BFloat16::kValuesPerWord == 2 && (std::is_same_v<F, BFloat16> || kScaled<F>), BFloat16, Float32>;

// Up to `count` panels, from the task's query `first`.
template <class M, class F>
void attend_many(const Attending<F>& task, int64_t first, int64_t count, float* scratch) {
  const StagedBlock<M> block(task.head_size, scratch);
  std::optional<QueryPanel<M>> panels[kMostPanels];
  count = std::min(count, ceil_div(task.tokens * task.group - first, kQueries));
  int64_t end = 0;
  for (int64_t p = 0; p < count; ++p) {
    panels[p].emplace(task, first + p * kQueries, block,
                      block.scores + (kKeysPerBlock + 2 * p * block.width) * kQueries);
    end = std::max(end, panels[p]->last_key() + 1);
  }
  [[maybe_unused]] const Amx unit{};
  for (int64_t key = task.first_key(panels[0]->earliest()); key < end; key += kKeysPerBlock) {
    const int64_t keys = std::min(kKeysPerBlock, end - key), following = std::min(kKeysPerBlock, end - key - keys);
    block.stage(task, key, keys);
    for (int64_t p = 0; p < count; ++p) {
      const Share share(following, count, p);
      for (int half : {kKey, kValue}) task.prefetch(half, key + keys + share.begin, share.size);
      panels[p]->take(key, keys);
    }
  }
  for (int64_t p = 0; p < count; ++p) panels[p]->finish();
}

}  // namespace oe
