// The ops that carry a state from token to token. ops/recurrent.py defines them.
#include <cmath>

#include "tensor.h"
#include "threads.h"
#include "tile.h"

namespace oe {
namespace {

// Where each row's tokens lie, and the slots that its state comes from and goes to.
struct StateRows {
  StateRows(Handle offset_handle, Handle length_handle, Handle source_handle, Handle after_handle, Handle to_handle,
            int64_t tokens, int64_t slots) {
    const Tensor after_tensor = Tensor(after_handle, "save_after").shaped({kAny, kAny});
    count = after_tensor.size(0), saves = after_tensor.size(1), after = after_tensor.data<int32_t>();
    require(saves > 0, "save_after", "must have a save for each row");
    to = Tensor(to_handle, "save_to").shaped({count, saves}).data<int32_t>();
    const auto per_row = [&](Handle handle, const char* name) {
      return Tensor(handle, name).shaped({count}).data<int32_t>();
    };
    offset = per_row(offset_handle, "offset"), length = per_row(length_handle, "length");
    source = per_row(source_handle, "source");
    for (int64_t row = 0, taken = 0; row < count; ++row) {
      require(offset[row] >= taken && length[row] >= 0, "rows", "must be in order and must not overlap");
      require((taken = int64_t(offset[row]) + length[row]) <= tokens, "a row", "runs past the last token");
      require(source[row] >= 0 && source[row] < slots, "a source", "is out of range");
      for (int64_t at = row * saves, last = 0; at < (row + 1) * saves; last = after[at++]) {
        require(after[at] >= last && to[at] >= 0 && to[at] < slots, "a save", "is out of order or out of range");
      }
      require(after[(row + 1) * saves - 1] == length[row], "a row's last save", "must be at its end");
    }
  }

  // Tokens of no row are padding.
  void clear_padding(float* out, int64_t tokens, int64_t width) const {
    for (int64_t row = 0, done = 0; row <= count; ++row) {
      std::fill(out + done * width, out + (row < count ? offset[row] : tokens) * width, 0.f);
      if (row < count) done = offset[row] + length[row];
    }
  }

  const int32_t *offset, *length, *source, *after, *to;
  int64_t count, saves;
};

constexpr int64_t kBand = 512;  // channels that one work item convolves

void causal_convolution(Handle x_handle, int64_t first, Handle weight_handle, Handle bias_handle, Handle tails_handle,
                        Handle offset, Handle length, Handle source, Handle save_after, Handle save_to, Handle result) {
  const Tensor x = Tensor(x_handle, "x").shaped({kAny, kAny});
  const Tensor weight = Tensor(weight_handle, "weight").shaped({kAny, kAny});
  const int64_t tokens = x.size(0), width = x.size(1), channels = weight.size(0), taps = weight.size(1);
  require(first >= 0 && first <= width - channels, "the channels", "lie outside x");
  const Tensor tail_tensor = Tensor(tails_handle, "tails").shaped({kAny, taps - 1, channels});
  const StateRows rows(offset, length, source, save_after, save_to, tokens, tail_tensor.size(0));
  const float *inputs = x.data<float>() + first, *weights = weight.data<float>();
  const float* bias = bias_handle ? Tensor(bias_handle, "bias").shaped({channels}).data<float>() : nullptr;
  float *tails = tail_tensor.data<float>(), *out = result_matrix(result, tokens, channels);
  rows.clear_padding(out, tokens, channels);

  const int64_t bands = ceil_div(channels, kBand);
  const Scratch scratch(2 * taps * kBand * sizeof(float));
  for_each_item(rows.count * bands, [&](int64_t item) {
    const int64_t row = item / bands, begin = item % bands * kBand, count = std::min(kBand, channels - begin);
    float *by_tap = scratch.mine(), *tail = by_tap + taps * kBand;
    const auto line_of = [&](int64_t slot, int64_t line) {
      return tails + (slot * (taps - 1) + line) * channels + begin;
    };
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t c = 0; c < count; ++c) by_tap[tap * kBand + c] = weights[(begin + c) * taps + tap];
    }
    for (int64_t line = 0; line < taps - 1; ++line) {
      rows.source[row] ? std::copy_n(line_of(rows.source[row], line), count, tail + line * kBand)
                       : std::fill_n(tail + line * kBand, count, 0.f);
    }
    // The tail's lines, and then the row's tokens.
    const auto input = [&](int64_t at) -> const float* {
      return at < taps - 1 ? tail + at * kBand : inputs + (rows.offset[row] + at - (taps - 1)) * width + begin;
    };
    for (int64_t token = 0; token < rows.length[row]; ++token) {
      float* to = out + (rows.offset[row] + token) * channels + begin;
      const float* ahead = input(std::min<int64_t>(token + 2, rows.length[row] - 1) + taps - 1);
      for (int64_t c = 0; c < count; c += kLanes) {
        prefetch(ahead + c);
        Vec sum = bias ? load_first(bias + begin + c, count - c) : Vec{};
        for (int64_t tap = 0; tap < taps; ++tap) {
          sum += load_first(input(token + tap) + c, count - c) * load_first(by_tap + tap * kBand + c, count - c);
        }
        store_first(to + c, sum, count - c);
      }
    }
    for (int64_t at = row * rows.saves; at < (row + 1) * rows.saves; ++at) {
      for (int64_t line = 0; rows.to[at] && line < taps - 1; ++line) {
        std::copy_n(input(rows.after[at] + line), count, line_of(rows.to[at], line));
      }
    }
  });
}

// Linear attention goes a chunk of tokens at a time, as products in register tiles. A head's matrix is held in panels
// of kPanel columns, each of which goes through a chunk alone, while it is in the first cache.
constexpr int kChunk = kLanes, kPanelStrips = 2, kPanel = kPanelStrips * kLanes, kTileRows = kRegisters == 32 ? 8 : 4;

// For each of `count` rows: sums = start(row, strip) + left[row * pitch + step * step_pitch] * right[step], over the
// steps, and then finish(row, strip, sums).
template <int Strips, class Start, class Finish>
OE_INLINE void multiply(const float* left, int64_t count, int64_t pitch, int64_t step_pitch, const Vec (*right)[Strips],
                        int64_t steps, Start start, Finish finish) {
  const auto tile = [&](auto rows, int64_t first) __attribute__((always_inline)) {
    Vec sums[rows][Strips];
    OE_UNROLL for (int r = 0; r < rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] =
        start(first + r, s);
    const float* values = left + first * pitch;
    for (int64_t step = 0; step < steps; ++step, values += step_pitch) {
      OE_UNROLL for (int r = 0; r < rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s) {
        sums[r][s] += values[r * pitch] * right[step][s];
      }
    }
    OE_UNROLL for (int r = 0; r < rows; ++r) OE_UNROLL for (int s = 0; s < Strips; ++s)
        finish(first + r, s, sums[r][s]);
  };
  int64_t row = 0;
  for (; row + kTileRows <= count; row += kTileRows) tile(std::integral_constant<int, kTileRows>{}, row);
  for (; row + 2 <= count; row += 2) tile(std::integral_constant<int, 2>{}, row);
  if (row < count) tile(std::integral_constant<int, 1>{}, row);
}

// One head's tokens, each a pitch after the one before.
struct HeadTokens {
  const float *queries, *keys, *values, *log_decays, *rates;
  float* out;
  int64_t key_pitch, value_pitch, heads;
};

class HeadState {
  using Line = Vec[kPanelStrips];

 public:
  static int64_t floats(int64_t depth, int64_t size) { return depth * (round_up(size, kPanel) + 3 * kChunk); }

  HeadState(float* scratch, int64_t depth, int64_t size, bool delta_rule)
      : depth_(depth),
        size_(size),
        delta_rule_(delta_rule),
        lines_(reinterpret_cast<Line*>(scratch)),
        turned_keys_(reinterpret_cast<Vec (*)[1]>(lines_ + depth * ceil_div(size, kPanel))),
        readers_(reinterpret_cast<float*>(turned_keys_ + depth)) {}

  // From [depth, size], or zeros for null.
  void read(const float* from) {
    each_vector([&](Vec& held, int64_t at, int64_t left) {
      if (from) prefetch(from + at + kReadAhead);
      held = from && left > 0 ? load_first(from + at, left) : Vec{};
    });
  }

  void write(float* to) {
    each_vector([&](Vec& held, int64_t at, int64_t left) {
      prefetch(to + at + kReadAhead);
      if (left > 0) store_first(to + at, held, left);
    });
  }

  void take_chunk(const HeadTokens& head, int64_t first, int64_t count) {
    const int64_t readers = delta_rule_ ? 2 * count : count;
    const auto zeros = [](int64_t, int) { return Vec{}; };
    stage(head, first, count);

    // Lane j of fades[i] is how much of what token j wrote is left at token i.
    Vec fades[kChunk], logs = {};
    float since_start[kChunk], total = 0;
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (int32_t i = 0; i < count; ++i) {
      const float log = head.log_decays[(first + i) * head.heads] * kLog2E;
      logs = lane < i ? logs + log : Vec{};
      fades[i] = exp2(logs), since_start[i] = exp2(splat(total += log))[0];
    }
    Vec overlaps[2 * kChunk];  // of each query and then each key with the keys, faded
    multiply<1>(readers_, readers, depth_, 1, turned_keys_, depth_, zeros,
                [&](int64_t r, int, Vec sums) { overlaps[r] = sums * fades[r < count ? r : r - count]; });

    for (int64_t column = 0; column < size_; column += kPanel) {
      Line *const panel = lines_ + column / kPanel * depth_, reads[2 * kChunk], written[kChunk];
      multiply<kPanelStrips>(readers_, readers, depth_, 1, panel, depth_, zeros,
                             [&](int64_t r, int s, Vec sums) { reads[r][s] = sums; });
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = (first + i) * head.value_pitch + column;
        const float *of_query = reinterpret_cast<float*>(overlaps + i), *of_key = of_query + count * kLanes;
        OE_UNROLL for (int s = 0; s < kPanelStrips; ++s) {
          const int64_t left = size_ - column - s * kLanes;
          Vec value = left > 0 ? load_first(head.values + at + s * kLanes, left) : Vec{};
          if (delta_rule_) {
            value -= since_start[i] * reads[count + i][s];
            for (int64_t j = 0; j < i; ++j) value -= of_key[j] * written[j][s];
          }
          written[i][s] = value * head.rates[(first + i) * head.heads];
          Vec result = since_start[i] * reads[i][s];
          for (int64_t j = 0; j <= i; ++j) result += of_query[j] * written[j][s];
          if (left > 0) store_first(head.out + at + s * kLanes, result, left);
        }
      }
      for (int64_t i = 0; i < count; ++i)
        OE_UNROLL for (int s = 0; s < kPanelStrips; ++s) written[i][s] *= fades[count - 1][i];
      const float decay = since_start[count - 1];
      multiply<kPanelStrips>(
          reinterpret_cast<float*>(turned_keys_), depth_, kLanes, 1, written, count,
          [=](int64_t d, int s) { return panel[d][s] * decay; },
          [=](int64_t d, int s, Vec sums) { panel[d][s] = sums; });
    }
  }

 private:
  static constexpr int64_t kReadAhead = 1024;  // floats

  template <class Visit>
  OE_INLINE void each_vector(Visit visit) {
    const int64_t depth = depth_, size = size_;
    for (int64_t d = 0; d < depth; ++d) {
      Line* line = lines_ + d;
      for (int64_t column = 0; column < size; column += kPanel, line += depth) {
        OE_UNROLL for (int s = 0; s < kPanelStrips; ++s) {
          visit((*line)[s], d * size + column + s * kLanes, size - column - s * kLanes);
        }
      }
    }
  }

  // Copies the chunk's queries and keys side by side, and the keys again with a lane for each. Fetches the next chunk.
  void stage(const HeadTokens& head, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const float *query = head.queries + (first + i) * head.key_pitch, *key = head.keys + (first + i) * head.key_pitch;
      std::copy_n(query, depth_, readers_ + i * depth_);
      std::copy_n(key, depth_, readers_ + (count + i) * depth_);
      if (count < kChunk) continue;
      for (int64_t d = 0; d < depth_; d += 16) {
        prefetch_far(query + kChunk * head.key_pitch + d), prefetch_far(key + kChunk * head.key_pitch + d);
      }
      for (int64_t d = 0, at = (first + i + kChunk) * head.value_pitch; d < size_; d += 16) {
        prefetch_far(head.values + at + d), prefetch_far(head.out + at + d);
      }
    }
    for (int64_t d = 0; d < depth_; d += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < count ? load_first(readers_ + (count + i) * depth_ + d, depth_ - d) : Vec{};
      }
      transpose(square);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, depth_ - d); ++i) turned_keys_[d + i][0] = square[i];
    }
  }

  const int64_t depth_, size_;
  const bool delta_rule_;
  Line* const lines_;            // [panel, depth]
  Vec (*const turned_keys_)[1];  // [depth]
  float* const readers_;         // [queries and then keys, depth]
};

void linear_attention(Handle query_handle, Handle key_handle, Handle value_handle, Handle decay_handle,
                      Handle rate_handle, int64_t delta_rule, Handle state_handle, Handle offset, Handle length,
                      Handle source, Handle save_after, Handle save_to, Handle result) {
  const Tensor v = Tensor(value_handle, "values").shaped({kAny, kAny, kAny});
  const Tensor q = Tensor(query_handle, "queries").shaped({v.size(0), kAny, kAny});
  const int64_t tokens = v.size(0), heads = v.size(1), size = v.size(2), key_heads = q.size(1), depth = q.size(2);
  require(key_heads > 0 && heads % key_heads == 0, "the heads", "must be a multiple of the key heads");
  const float *queries = q.data<float>(), *values = v.data<float>();
  const float* keys = Tensor(key_handle, "keys").shaped({tokens, key_heads, depth}).data<float>();
  const float* log_decays = Tensor(decay_handle, "log_decays").shaped({tokens, heads}).data<float>();
  const float* rates = Tensor(rate_handle, "rates").shaped({tokens, heads}).data<float>();
  const Tensor state_tensor = Tensor(state_handle, "states").shaped({kAny, 1, heads * depth * size});
  const StateRows rows(offset, length, source, save_after, save_to, tokens, state_tensor.size(0));
  float *states = state_tensor.data<float>(), *out = result_matrix(result, tokens, heads * size);
  rows.clear_padding(out, tokens, heads * size);

  const Scratch scratch(HeadState::floats(depth, size) * sizeof(float));
  for_each_item(rows.count * heads, [&](int64_t item) {
    const int64_t row = item / heads, index = item % heads, token = rows.offset[row], at = token * heads + index;
    const int64_t key_at = (token * key_heads + index / (heads / key_heads)) * depth;
    const HeadTokens head{queries + key_at,  keys + key_at, values + at * size,
                          log_decays + at,   rates + at,    out + at * size,
                          key_heads * depth, heads * size,  heads};
    const auto matrix = [&](int64_t slot) { return states + (slot * heads + index) * depth * size; };
    HeadState state(scratch.mine(), depth, size, delta_rule);
    state.read(rows.source[row] ? matrix(rows.source[row]) : nullptr);
    for (int64_t save = row * rows.saves, done = 0; save < (row + 1) * rows.saves; ++save) {
      for (int64_t count; (count = std::min<int64_t>(kChunk, rows.after[save] - done)); done += count) {
        state.take_chunk(head, done, count);
      }
      if (rows.to[save]) state.write(matrix(rows.to[save]));
    }
  });
}

OE_KERNEL(causal_convolution);
OE_KERNEL(linear_attention);

}  // namespace
}  // namespace oe
