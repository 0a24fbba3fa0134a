// Linear layers: x[rows, depth] times a weight, plain or as silu(gate) * up.
#include "threads.h"
#include "tile.h"
#include "weight.h"

namespace oe {
namespace {

constexpr int kRows = kRegisters == 32 ? 12 : 6, kStrips = 2;
constexpr int64_t kBlockBytes = 512 << 10;  // a thread's rows of x stay in its L2 cache while the weights pass by
constexpr int64_t kLeastRowsToSplit = 48;   // fewer rows a thread would wait for memory if each read every weight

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

  // Rows of x as words. Each tile's are laid out [words / kLanes, rows, kLanes], to be read through one pointer.
  void stage(Share block, float* to) const {
    for (int64_t t = 0, tiles = ceil_div(block.size, kRows); t < tiles; ++t) {
      const Share part(block.size, tiles, t);
      for (int64_t r = 0; r < part.size; ++r) {
        const float* from = x + (block.begin + part.begin + r) * depth;
        for (int64_t word = 0, count = words(), size = depth; word < count; word += kLanes) {
          const int64_t k = word * F::kValuesPerWord;
          store(to + part.begin * count + word * part.size + r * kLanes, F::words(from + k, size - k));
        }
      }
    }
  }

  // One tile of the result. Meanwhile it fetches its share of the next tile's strips, `stride` bytes a step.
  template <int Rows>
  void tile(const float* staged, const Stored* const (&from)[kStrips], const char* const (&next)[kStrips],
            int64_t fetched, int64_t stride, int64_t row, int64_t strip, int64_t outputs) const {
    Vec sums[Rows][kStrips] = {};
    const Stored* strips[kStrips];
    OE_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] = from[s];
    for (int64_t step = 0, steps = weight.steps(); step < steps; step += kStepsPerVector, staged += Rows * kLanes) {
      const auto word = [&](int r, int64_t index) { return staged + r * kLanes + index; };
      _Pragma("GCC unroll 4") for (int i = 0; i < kStepsPerVector; ++i, fetched += stride) {
        OE_UNROLL for (int s = 0; s < kStrips; ++s) prefetch(next[s] + fetched);
        multiply_tile<F>(sums, word, strips, i, i + 1);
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

  // The result for a block of rows, already staged, and the strips from `first` that one tile covers.
  void column(Share block, int64_t first, int64_t next_first, const float* staged, Stored* spare) const {
    const Stored* strips[kStrips];
    const char* next[kStrips];
    for (int s = 0; s < kStrips; ++s) {
      const Weight<F>& source = s < kOutputs ? weight : up;
      const int64_t last = weight.strips() - 1;  // stands in for any past the end, whose result is dropped
      strips[s] = source.strip(std::min(first + s % kOutputs, last), spare + s * weight.strip_size());
      next[s] = reinterpret_cast<const char*>(source.address(std::min(next_first + s % kOutputs, last)));
    }
    const int64_t tiles = ceil_div(block.size, kRows), outputs = std::min<int64_t>(kOutputs, weight.strips() - first);
    for (int64_t t = 0; t < tiles; ++t) {
      const Share part(block.size, tiles, t);
      with_constant<kRows>(part.size, [&](auto count) {
        tile<count>(staged + part.begin * words(), strips, next, t * weight.steps() * kStepBytes / tiles,
                    ceil_div(kStepBytes, tiles), block.begin + part.begin, first, outputs);
      });
    }
  }

  // Threads split the rows as far as those allow, and the columns beyond that.
  void run() const {
    const int64_t most_rows = std::max(kLeastRowsToSplit, kBlockBytes / (words() * 4));
    const int64_t groups = std::clamp<int64_t>(rows / kLeastRowsToSplit, 1, thread_count());
    const int64_t blocks = round_up(ceil_div(rows, most_rows), groups), per_block = ceil_div(weight.strips(), kOutputs);
    const int64_t staged_words = ceil_div(rows, blocks) * words();
    const int64_t spare = weight.packed() && up.packed() ? 0 : kStrips * weight.strip_size() * sizeof(Stored);
    const Scratch scratch(staged_words * 4 + spare);
    struct Staged {
      int64_t block = kNoItem;
    };
    for_each_item<Staged>(blocks * per_block, [&](int64_t item, int64_t next, Staged& held) {
      const Share block(rows, blocks, item / per_block);
      float* staged = scratch.mine();
      if (std::exchange(held.block, item / per_block) != item / per_block) stage(block, staged);
      column(block, item % per_block * kOutputs, (next == kNoItem ? item : next) % per_block * kOutputs, staged,
             reinterpret_cast<Stored*>(staged + staged_words));
    });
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
