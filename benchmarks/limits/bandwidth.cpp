// Prints the bytes a second at which all cores together read a buffer. Usage: bandwidth BYTES

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "probe.h"

namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLine = 64;
constexpr size_t kPage = 4096;
constexpr int kRuns = 8;

template <int Streams>
double read_rate(const char* buffer, size_t share, size_t prefetch_distance) {
  // A little short of an even split, so that the streams don't all fall on the same cache sets.
  const size_t length = (share / Streams / kPage - 1) * kPage - 5 * kLine;
  const double seconds = best_seconds(kRuns, [&] {
    const char* start = buffer + share * omp_get_thread_num();
    for (size_t offset = 0; offset < length; offset += kLine) {
#pragma GCC unroll 16
      for (int stream = 0; stream < Streams; ++stream) {
        const char* line = start + stream * length + offset;
        if (prefetch_distance) __builtin_prefetch(line + prefetch_distance);
        for (size_t byte = 0; byte < kLine; byte += kVectorBytes) {
          Floats value = *reinterpret_cast<const Floats*>(line + byte);
          opaque(value);
        }
      }
    }
  });
  return length * Streams * omp_get_max_threads() / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return EXIT_FAILURE;
  const size_t threads = omp_get_max_threads();
  const size_t share = (std::strtoull(argv[1], nullptr, 10) / threads / kHugePage + 1) * kHugePage;
  char* buffer = static_cast<char*>(std::aligned_alloc(kHugePage, share * threads));
  if (!buffer) return EXIT_FAILURE;
  madvise(buffer, share * threads, MADV_HUGEPAGE);
  // Each thread touches its own share first, which puts the pages on its NUMA node.
#pragma omp parallel
  std::memset(buffer + share * omp_get_thread_num(), 1, share);

  // The pattern that fills the memory pipeline differs from one CPU to the next.
  double best = 0;
  for (size_t distance : {0, 512, 2048}) {
    for (auto rate : {read_rate<1>, read_rate<2>, read_rate<4>, read_rate<8>, read_rate<16>}) {
      best = std::max(best, rate(buffer, share, distance));
    }
  }
  std::printf("%.0f\n", best);
}
