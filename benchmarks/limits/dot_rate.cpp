// Prints each dot-product instruction of this CPU with its peak operations a second on all cores.
// A multiply-add counts as two operations.

#include <cstdio>

#include "probe.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

constexpr long kSteps = 4'000'000;
constexpr int kRuns = 10;
// Enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

template <typename Work>
void report(const char* name, double operations_per_step, Work work) {
  std::printf("%s %.0f\n", name, operations_per_step * kSteps * omp_get_max_threads() / best_seconds(kRuns, work));
}

template <typename Dot>
void accumulate(Dot dot) {
  Floats sums[kSums] = {};
  Floats factor = Floats{} + 0.001f;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Floats& sum : sums) {
      opaque(factor);
      Floats next = dot(sum, factor);
      opaque(next);
      sum = next;
    }
  }
}

#if defined(__AMX_BF16__)
bool request_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

void accumulate_tiles() {
  alignas(64) static constexpr struct {
    unsigned char palette, start_row, reserved[14];
    unsigned short row_bytes[16];
    unsigned char rows[16];
  } config = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&config);
  for (long step = 0; step < kSteps; ++step) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_release();
}
#endif

}  // namespace

int main() {
  constexpr int kLanes = kVectorBytes / sizeof(float);
  report("fp32_fma", 2 * kLanes * kSums, [] { accumulate([](Floats sum, Floats x) { return sum + x * x; }); });
#if defined(__AVX512BF16__)
  report("avx512_bf16", 4 * kLanes * kSums, [] {
    accumulate([](Floats sum, Floats x) -> Floats { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); });
  });
#endif
#if defined(__AMX_BF16__)
  if (request_tiles()) report("amx_bf16", 4 * 2 * 16 * 16 * 32, accumulate_tiles);
#endif
}
