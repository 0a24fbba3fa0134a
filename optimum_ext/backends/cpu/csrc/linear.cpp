// Linear layers: x[rows, depth] times a weight, plain or as silu(gate) * up.
#include "scratch.h"
#include "tile.h"
#include "weight.h"

namespace oe {
namespace {

#ifndef ROWS
#define ROWS 12
#define STRIPS 2
#endif
#ifndef LOC
#define LOC 2
#endif
#ifndef AHEAD
#define AHEAD 0
#endif
#ifndef BURST
#define BURST 4
#endif
constexpr int kRows = ROWS, kStrips = kRegisters == 32 ? STRIPS : 2;
constexpr int64_t kBlockBytes = 512 << 10;  // a thread's rows of x stay in its L2 cache while the weights pass by
constexpr int64_t kLeastRowsToSplit = 48;   // fewer rows a thread would wait for memory if each read every weight

// Part `index` of `count` things cut into `parts` runs whose lengths differ by one at most.
struct Share {
  Share(int64_t count, int64_t parts, int64_t index)
      : begin(count * index / parts), end(count * (index + 1) / parts), size(end - begin) {}
  int64_t begin, end, size;
};

template <class F, bool Gated>
struct Product {
  using Stored = typename F::Stored;
  static constexpr int kOutputs = Gated ? kStrips / 2 : kStrips;  // strips of the result that one tile gives
  static constexpr int kStepBytes = kLanes * F::kPair * sizeof(Stored);
  static constexpr int kStepsPerVector = kLanes / F::kWordsPerStep;

  const float* x;
  int64_t rows, depth, columns;
  Weight<F> weight, up;
  const Stored* bias;
  float* out;

  int64_t words() const { return weight.steps() * F::kWordsPerStep; }

  // Rows of x as words, laid out [words / kLanes, rows, kLanes], so that a tile reads them through one pointer.
  void stage(int64_t first, int64_t count, float* to) const {
    for (int64_t k = 0; k < words() * F::kValuesPerWord; k += kLanes * F::kValuesPerWord) {
      for (int64_t r = 0; r < count; ++r, to += kLanes) store(to, F::words(x + (first + r) * depth + k, depth - k));
    }
  }

  // One tile of the result. Meanwhile it fetches its share of the next tile's strips, `stride` bytes a step.
  template <int Rows>
  void tile(const float* staged, const Stored* const (&from)[kStrips], const char* const (&next)[kStrips],
            int64_t fetched, int64_t stride, int64_t row, int64_t strip, int64_t outputs) const {
    Vec sums[Rows][kStrips] = {};
    const Stored* strips[kStrips];
    OE_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] = from[s];
    constexpr int kBurst = std::min(BURST, kStepsPerVector);
    for (int64_t step = 0, steps = weight.steps(); step < steps; step += kStepsPerVector, staged += Rows * kLanes) {
      for (int i = 0; i < kStepsPerVector; i += kBurst) {
        for (const int64_t until = fetched + stride * kBurst; fetched < until; fetched += 64) {
          OE_UNROLL for (int s = 0; s < kStrips; ++s) __builtin_prefetch(next[s] + fetched, 0, LOC);
        }
        multiply_tile<F>(sums, [&](int r, int64_t word) { return staged + r * kLanes + word; }, strips, i, i + kBurst);
      }
      OE_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] += kStepsPerVector * kLanes * F::kPair;
    }
    Vec results[Rows][kStrips];
    OE_UNROLL for (int r = 0; r < Rows; ++r) OE_UNROLL for (int s = 0; s < kStrips; ++s) results[r][s] = sums[r][s];
    finish(results, Rows, row, strip, outputs);
  }

  __attribute__((noinline)) void finish(const Vec (*sums)[kStrips], int count, int64_t row, int64_t strip,
                                        int64_t outputs) const {
    for (int64_t s = 0; s < outputs; ++s) {
      const int64_t column = (strip + s) * kLanes;
      const Vec shift = bias ? widen_first<F>(bias + column, columns - column) : Vec{};
      for (int r = 0; r < count; ++r) {
        const Vec value = Gated ? silu(sums[r][s]) * sums[r][s + kOutputs] : sums[r][s] + shift;
        store_first(out + (row + r) * columns + column, value, columns - column);
      }
    }
  }

  // The result for some rows and some strips.
  void block(Share row, Share strip, float* staged, Stored* spare) const {
    const int64_t tiles = ceil_div(row.size, kRows);
    for (int64_t t = 0; t < tiles; ++t) {
      const Share part(row.size, tiles, t);
      stage(row.begin + part.begin, part.size, staged + part.begin * words());
    }
    for (int64_t first = strip.begin; first < strip.end; first += kOutputs) {
      const Stored* strips[kStrips];
      const char* next[kStrips];
      for (int s = 0; s < kStrips; ++s) {
        const Weight<F>& source = s < kOutputs ? weight : up;
        const int64_t index = first + s % kOutputs;  // past the end, the last strip again: its result is dropped
        strips[s] = source.strip(std::min(index, strip.end - 1), spare + s * weight.strip_size());
        next[s] = reinterpret_cast<const char*>(source.address(std::min(index + kOutputs, strip.end - 1)));
        if (AHEAD && tiles == 1) next[s] = (const char*)strips[s] + AHEAD;
      }
      const int64_t stride = ceil_div(kStepBytes, tiles), outputs = std::min<int64_t>(kOutputs, strip.end - first);
      for (int64_t t = 0; t < tiles; ++t) {
        const Share part(row.size, tiles, t);
        with_constant<kRows>(part.size, [&](auto count) {
          tile<count>(staged + part.begin * words(), strips, next, t * weight.steps() * kStepBytes / tiles, stride,
                      row.begin + part.begin, first, outputs);
        });
      }
    }
  }

  void run() const {
    const int64_t block_rows = std::min(rows, std::max<int64_t>(kLeastRowsToSplit, kBlockBytes / (words() * 4)));
    const int64_t spare = weight.packed() && up.packed() ? 0 : kStrips * weight.strip_size() * sizeof(Stored);
    const Scratch scratch(block_rows * words() * 4 + spare);
#pragma omp parallel
    {
      // Threads form a grid: they split the rows as far as those allow, and the columns beyond that.
      const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num();
      int64_t groups = std::clamp<int64_t>(rows / kLeastRowsToSplit, 1, threads);
      while (threads % groups) --groups;
      const Share mine(rows, groups, thread % groups), strips(weight.strips(), threads / groups, thread / groups);
      float* staged = scratch.mine();
      for (int64_t b = 0, blocks = ceil_div(mine.size, block_rows); b < blocks && strips.size; ++b) {
        Share part(mine.size, blocks, b);
        part.begin += mine.begin, part.end += mine.begin;
        block(part, strips, staged, reinterpret_cast<Stored*>(staged + block_rows * words()));
      }
    }
  }
};

template <bool Gated>
void multiply(const Tensor& x, const Tensor& weight, const Tensor& up, AtenTensorHandle* bias, int64_t columns,
              AtenTensorHandle* result) {
  x.shaped({kAny, kAny});
  weight.with_format([&](auto format) {
    using F = decltype(format);
    const int64_t rows = x.size(0), depth = x.size(1);
    Product<F, Gated>{x.data<float>(),
                      rows,
                      depth,
                      columns,
                      {weight, columns, depth},
                      {up, columns, depth},
                      bias ? Tensor(*bias, "bias").shaped({columns}).data<typename F::Stored>() : nullptr,
                      Tensor::allocate(rows, columns, result)}
        .run();
  });
}

}  // namespace

OE_EXPORT AOTITorchError aoti_torch_cpu_project(AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle* bias,
                                                int64_t columns, AtenTensorHandle* result) {
  return guarded("project",
                 [&] { multiply<false>({x, "x"}, {weight, "weight"}, {weight, "weight"}, bias, columns, result); });
}

OE_EXPORT AOTITorchError aoti_torch_cpu_swiglu(AtenTensorHandle x, AtenTensorHandle gate, AtenTensorHandle up,
                                               int64_t columns, AtenTensorHandle* result) {
  return guarded("swiglu", [&] { multiply<true>({x, "x"}, {gate, "gate"}, {up, "up"}, nullptr, columns, result); });
}

}  // namespace oe
