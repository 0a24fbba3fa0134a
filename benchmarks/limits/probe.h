// The widest vector of this CPU, and a stopwatch for work done by all cores at once.
#pragma once

#include <omp.h>

#include <algorithm>
#include <limits>

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));

// Emits nothing, but the compiler may no longer predict or drop `value`.
template <typename Vector>
inline void opaque(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

template <typename Work>
double best_seconds(int runs, Work work) {
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < runs; ++run) {
    const double start = omp_get_wtime();
#pragma omp parallel
    work();
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}
