// Working memory for the threads of one kernel call.
#pragma once

#include <omp.h>

#include <vector>

#include "vec.h"

namespace oe {

// Made before the parallel region, so that a failed allocation is an error and not an abort. The memory stays with the
// calling thread from call to call, so that it stays in the cores' caches.
class Scratch {
 public:
  explicit Scratch(int64_t bytes_per_thread) : lines_(ceil_div(bytes_per_thread, sizeof(Line))) {
    static thread_local std::vector<Line> memory;
    const size_t needed = lines_ * omp_get_max_threads();
    if (memory.size() < needed) memory.resize(needed);
    base_ = memory.data();
  }

  float* mine() const { return base_[lines_ * omp_get_thread_num()].values; }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  int64_t lines_;
  Line* base_;
};

}  // namespace oe
