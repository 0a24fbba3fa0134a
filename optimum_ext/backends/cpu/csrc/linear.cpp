// Linear layers: x[rows, depth] times a weight, plain or as silu(gate) * up.
#include "blockwise.h"

namespace oe {
namespace {

constexpr int64_t kLeastRowsToSplit = 48;  // fewer rows a thread would wait for memory if each read every weight
// A thread's results beyond this would leave its cache anyway. The matrix unit stalls behind a store that misses, so
// they are then written straight to memory.
constexpr int64_t kBytesToStream = 512 << 10;

OE_INLINE void store_past_cache([[maybe_unused]] float* to, [[maybe_unused]] Vec value) {
#if defined(__AMX_TILE__)
  _mm512_stream_ps(to, (__m512)value);
#endif
}

OE_INLINE void finish_stores() {
#if defined(__AMX_TILE__)
  _mm_sfence();
#endif
}

template <class F, bool Gated>
struct Linear {
  const float* x;
  int64_t rows, depth, columns;
  Weight<F> weight, up;
  const typename F::Stored* bias;
  float* out;

  template <int Strips>
  void finish(const Vec (*sums)[Strips], int64_t count, int64_t row, int output, int64_t column, bool streams) const {
    if (column >= columns) return;
    const Vec shift = bias ? widen_first<F>(bias + column, columns - column) : Vec{};
    for (int64_t r = 0; r < count; ++r) {
      const Vec value = Gated ? silu(sums[r][2 * output]) * sums[r][2 * output + 1] : sums[r][output] + shift;
      float* to = out + (row + r) * columns + column;
      streams ? store_past_cache(to, value) : store_first(to, value, columns - column);
    }
  }

  void run() const {
    with_strips(weight, rows, [&](auto strips) { run<strips>(); });
  }

  // Threads split the rows as far as those allow, and the columns beyond that. But each group of rows widens the whole
  // of a quantized weight, which on the matrix unit costs more than staging every row twice.
  int64_t row_groups() const {
    if constexpr (kOnAmx<F>) {
      if (weight.is_quantized() && columns > rows) return 1;
    }
    return std::clamp<int64_t>(rows / kLeastRowsToSplit, 1, thread_count());
  }

  template <int Strips>
  void run() const {
    const PanelLayout<F, Strips> layout(weight, up, Gated, rows);
    const int64_t words = weight.words(), most_rows = std::max(kLeastRowsToSplit, kBlockBytes / (words * 4));
    const int64_t blocks = round_up(ceil_div(rows, most_rows), row_groups()), panels = layout.count;
    const int64_t staged_words = ceil_div(rows, blocks) * words;
    const bool is_aligned = (columns * 4 | reinterpret_cast<intptr_t>(out)) % sizeof(Vec) == 0;
    const bool streams = kHasAmx && is_aligned && rows * columns * 4 / thread_count() > kBytesToStream;
    const Scratch scratch(staged_words * 4 + std::max(weight.spare_bytes(), up.spare_bytes()));
    for_each_item<ProductState>(blocks * panels, [&](int64_t item, int64_t next, ProductState& current) {
      const Share block(rows, blocks, item / panels);
      const Staged staged(weight, scratch.mine(), block.size);
      if (current.changes_to(item / panels))
        stage(weight, staged, [&](int64_t r) { return x + (block.begin + r) * depth; });
      multiply_panel(staged, layout.panel(item % panels), layout.panel((next == kNoItem ? item : next) % panels),
                     staged.data + staged_words, [&](Share tile, const Vec(*sums)[Strips]) {
                       for (int o = 0; o < (Gated ? Strips / 2 : Strips); ++o) {
                         finish(sums, tile.size, block.begin + tile.begin, o, layout.strip(item % panels, o) * kLanes,
                                streams);
                       }
                     });
      if (streams) finish_stores();
    });
  }
};

template <bool Gated>
void multiply(const Tensor& x, const Tensor& weight, const Tensor& up, Handle bias, int64_t columns, Handle result) {
  x.shaped({kAny, kAny});
  weight.with_format([&](auto format) {
    using F = decltype(format);
    const int64_t rows = x.size(0), depth = x.size(1);
    const Linear<F, Gated> linear{x.data<float>(),
                                  rows,
                                  depth,
                                  columns,
                                  {weight, columns, depth},
                                  {up, columns, depth},
                                  bias ? Tensor(bias, "bias").shaped({columns}).data<typename F::Stored>() : nullptr,
                                  result_matrix(result, rows, columns)};
    linear.run();
  });
}

template <bool Gated>
void multiply_codes(const Tensor& x, const Tensor& weight, const Tensor& up, int64_t form, int64_t columns,
                    Handle result) {
  const int64_t rows = x.shaped({kAny, kAny}).size(0), depth = x.size(1);
  const Codes codes(weight, form, 0, columns, depth), up_codes(up, form, 0, columns, depth);
  with_format(codes, rows, [&](auto as_weight) {
    using F = typename decltype(as_weight(codes))::Format;
    float* out = result_matrix(result, rows, columns);
    Linear<F, Gated>{x.data<float>(), rows, depth, columns, as_weight(codes), as_weight(up_codes), nullptr, out}.run();
  });
}

void linear_codes(Handle x, Handle weight, Unused, Unused, int64_t form, int64_t columns, Handle result) {
  multiply_codes<false>({x, "x"}, {weight, "weight"}, {weight, "weight"}, form, columns, result);
}

void swiglu_codes(Handle x, Handle gate, Unused, Unused, int64_t form, Handle up, Unused, Unused, int64_t up_form,
                  int64_t columns, Handle result) {
  require(up_form == form, "up", "has another form than gate");
  multiply_codes<true>({x, "x"}, {gate, "gate"}, {up, "up"}, form, columns, result);
}

void linear(Handle x, Handle weight, Handle bias, int64_t columns, Handle result) {
  multiply<false>({x, "x"}, {weight, "weight"}, {weight, "weight"}, bias, columns, result);
}

void swiglu(Handle x, Handle gate, Handle up, int64_t columns, Handle result) {
  multiply<true>({x, "x"}, {gate, "gate"}, {up, "up"}, nullptr, columns, result);
}

// An item is a block of rows through one head. A strip that two heads share is multiplied for each.
void linear_by_head(Handle x_handle, Handle weight_handle, int64_t heads, int64_t columns, Handle result) {
  const Tensor x = Tensor(x_handle, "x").shaped({kAny, kAny}), matrix(weight_handle, "weight");
  require(heads > 0 && x.size(1) % heads == 0 && columns % heads == 0, "the heads", "must divide both widths");
  const int64_t rows = x.size(0), depth = x.size(1) / heads, width = columns / heads, blocks = ceil_div(rows, 256);
  const float* inputs = x.data<float>();
  float* out = result_matrix(result, rows, columns);
  matrix.with_format([&](auto format) {
    using F = decltype(format);
    const Weight<F> weight(matrix, columns, depth);
    const int64_t staged_words = ceil_div(rows, blocks) * weight.words(), last = weight.strips() - 1;
    const Scratch scratch(staged_words * 4 + weight.spare_bytes());
    const auto panel = [&](int64_t strip) {
      return WeightPanel<F, kStrips>{{&weight, &weight}, 0, {std::min(strip, last), std::min(strip + 1, last)}};
    };
    for_each_item<Amx>(heads * blocks, [&](int64_t item, int64_t, Amx&) {
      const int64_t head = item / blocks, begin = head * width, end = begin + width;
      const Share block(rows, blocks, item % blocks);
      const Staged staged(weight, scratch.mine(), block.size);
      stage(weight, staged, [&](int64_t r) { return inputs + ((block.begin + r) * heads + head) * depth; });
      for (int64_t strip = begin / kLanes; strip * kLanes < end; strip += kStrips) {
        const int64_t first = std::max(begin, strip * kLanes),
                      count = std::min(end, (strip + kStrips) * kLanes) - first;
        const auto finish = [&](Share tile, const Vec(*sums)[kStrips]) {
          for (int64_t r = 0; r < tile.size; ++r) {
            const float* values = reinterpret_cast<const float*>(sums[r]) + first - strip * kLanes;
            std::copy_n(values, count, out + (block.begin + tile.begin + r) * columns + first);
          }
        };
        multiply_panel(staged, panel(strip), panel(strip + kStrips), staged.data + staged_words, finish);
      }
    });
  });
}

OE_KERNEL(linear_by_head);
OE_KERNEL(linear_codes);
OE_KERNEL(swiglu_codes);
OE_KERNEL(linear);
OE_KERNEL(swiglu);

}  // namespace
}  // namespace oe
