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

using Integers = long long __attribute__((vector_size(kVectorBytes)));

template <typename Vector = Floats, typename Dot>
void accumulate(Dot dot) {
  Vector sums[kSums] = {};
  Vector factor = (Vector)(Floats{} + 0.001f);
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      opaque(factor);
      Vector next = dot(sum, factor);
      opaque(next);
      sum = next;
    }
  }
}

#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
bool request_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

template <bool IsInteger>
void accumulate_tiles() {
  alignas(64) static constexpr struct {
    unsigned char palette, start_row, reserved[14];
    unsigned short row_bytes[16];
    unsigned char rows[16];
  } config = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&config);
  for (long step = 0; step < kSteps; ++step) {
    if constexpr (IsInteger) {
      _tile_dpbusd(0, 4, 6);
      _tile_dpbusd(1, 4, 7);
      _tile_dpbusd(2, 5, 6);
      _tile_dpbusd(3, 5, 7);
    } else {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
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
#if defined(__AVX512VNNI__)
  report("avx512_vnni", 8 * kLanes * kSums, [] {
    accumulate<Integers>([](Integers sum, Integers x) -> Integers { return _mm512_dpbusd_epi32(sum, x, x); });
  });
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  report("avx_vnni", 8 * kLanes * kSums, [] {
    accumulate<Integers>([](Integers sum, Integers x) -> Integers { return _mm256_dpbusd_avx_epi32(sum, x, x); });
  });
#elif defined(__AVX512BW__)
  report("maddubs", 8 * kLanes * kSums, [] {
    accumulate<Integers>([](Integers sum, Integers x) -> Integers {
      return _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(x, x), _mm512_set1_epi16(1)));
    });
  });
#elif defined(__AVX2__) && !defined(__AVX512F__)
  report("maddubs", 8 * kLanes * kSums, [] {
    accumulate<Integers>([](Integers sum, Integers x) -> Integers {
      return _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(x, x), _mm256_set1_epi16(1)));
    });
  });
#endif
#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
  if (request_tiles()) {
    report("amx_bf16", 4 * 2 * 16 * 16 * 32, accumulate_tiles<false>);
    report("amx_int8", 4 * 2 * 16 * 16 * 64, accumulate_tiles<true>);
  }
#endif
}
