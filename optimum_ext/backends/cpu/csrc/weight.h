// A weight matrix [columns, depth], as stored in a checkpoint or packed into the order in which the tile reads it:
// [strips, padded depth / kPair, kLanes, kPair]. Experts' matrices are stacked along one more axis in front.
// A quantized one is widened into that order, a strip at a time.
#pragma once

#include "amx.h"
#include "codes.h"

namespace oe {

constexpr int64_t kDepthMultiple = 32;

// The rows and strips of a tile.
constexpr int kRows = kRegisters == 32 ? 12 : 6, kStrips = 2;
template <class F>
constexpr int kRowsOf = kOnAmx<F> ? 2 * kAmxRows : kRows;
// A product of very few rows waits for memory alone, and reads kStreams strips at once: what did best on a Xeon with
// AMX, on Zen 5 and on Zen 3.
constexpr int kFewRows = 2, kStreams = kLanes == 16 && !kHasAmx ? 2 : 4;

template <class F>
class Weight {
 public:
  using Format = F;
  using Stored = typename F::Stored;

  Weight(const Tensor& tensor, int64_t columns, int64_t depth)
      : data_(tensor.data<Stored>()), columns_(columns), depth_(depth), packed_(tensor.rank() == 4) {
    check_size();
    packed_ ? tensor.shaped({strips(), steps(), kLanes, F::kPair}) : tensor.shaped({columns, depth});
  }

  // The first of a stack.
  Weight(const Tensor& tensor, int64_t count, int64_t columns, int64_t depth)
      : data_(tensor.data<Stored>()), columns_(columns), depth_(depth), packed_(tensor.rank() == 5) {
    check_size();
    packed_ ? tensor.shaped({count, strips(), steps(), kLanes, F::kPair}) : tensor.shaped({count, columns, depth});
  }

  explicit Weight(const Codes& codes)
      : data_(nullptr), columns_(codes.strips * kLanes), depth_(codes.depth), packed_(false), codes_(&codes) {}

  Weight of_expert(int64_t index) const {
    Weight other = *this;
    other.first_ = index * (codes_    ? strips() * codes_->strip_bytes
                            : packed_ ? strips() * strip_size()
                                      : columns_ * depth_);
    return other;
  }

  bool is_quantized() const { return codes_; }
  int64_t depth() const { return depth_; }
  int64_t strips() const { return ceil_div(columns_, kLanes); }
  int64_t steps() const { return round_up(depth_, kDepthMultiple) / F::kPair; }
  int64_t words() const { return steps() * F::kWordsPerStep; }
  int64_t strip_size() const { return steps() * kLanes * F::kPair; }
  int64_t tile_rows() const { return kRowsOf<F>; }
  // What a thread needs for making a panel's strips.
  int64_t spare_bytes() const { return packed_ ? 0 : std::max(kStrips, kStreams) * strip_size() * sizeof(Stored); }

  // Where a strip begins, or the rows that it is made from.
  const void* address(int64_t strip) const {
    if (codes_) return codes_->data + first_ + strip * codes_->strip_bytes;
    return data_ + first_ + strip * (packed_ ? strip_size() : kLanes * depth_);
  }

  // A strip in packed order: in place, or written to `spare` if the weight was left unpacked. Widening one
  // fetches the strip at `next`.
  const Stored* strip(int64_t index, Stored* spare, const void* next = nullptr) const {
    if (codes_) return widen(static_cast<const uint8_t*>(address(index)), static_cast<const uint8_t*>(next), spare);
    const Stored* rows = static_cast<const Stored*>(address(index));
    if (packed_) return rows;
    const int64_t lanes = std::min<int64_t>(kLanes, columns_ - index * kLanes), whole = depth_ / F::kPair;
    if (lanes * depth_ != strip_size()) std::fill_n(spare, strip_size(), Stored(0.f));
    for (int64_t step = 0; step < whole; ++step) {
      for (int64_t lane = 0; lane < lanes; ++lane) {
        std::memcpy(spare + offset(lane, step * F::kPair), rows + lane * depth_ + step * F::kPair,
                    sizeof(Stored) * F::kPair);
      }
    }
    if (depth_ % F::kPair) {
      for (int64_t lane = 0; lane < lanes; ++lane) spare[offset(lane, depth_ - 1)] = rows[(lane + 1) * depth_ - 1];
    }
    return spare;
  }

  Stored at(int64_t column, int64_t k) const {
    return packed_ ? data_[column / kLanes * strip_size() + offset(column % kLanes, k)] : data_[column * depth_ + k];
  }

 private:
  const Stored* widen(const uint8_t* strip, const uint8_t* next, Stored* spare) const {
    std::fill(spare + depth_ / F::kPair * F::kPair * kLanes, spare + strip_size(), Stored(0.f));
    if constexpr (std::is_same_v<F, Float32>) {
      codes_->each_pair(strip, next, [=](int64_t k, Vec first, Vec second, bool has_second) {
        store(spare + k * kLanes, first);
        if (has_second) store(spare + (k + 1) * kLanes, second);
      });
    } else if constexpr (F::kValuesPerWord == 2) {
      codes_->each_pair(strip, next, [=](int64_t k, Vec a, Vec b, bool) { store(spare + k * kLanes, as_pairs(a, b)); });
    }
    return spare;
  }

  void check_size() const {
    require(columns_ > 0 && depth_ > 0 && (columns_ | depth_) < INT32_MAX, "the weight's size", "is out of range");
  }

  static int64_t offset(uint64_t lane, uint64_t k) { return (k / F::kPair * kLanes + lane) * F::kPair + k % F::kPair; }

  const Stored* data_;
  int64_t columns_, depth_;
  bool packed_;
  const Codes* codes_ = nullptr;
  int64_t first_ = 0;  // where the expert begins
};

}  // namespace oe
