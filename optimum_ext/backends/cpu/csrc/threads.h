// What the threads of one kernel call share: its work, and memory to do it in.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "vec.h"

namespace oe {

// While a small step runs, OpenMP's own thread count is 1, so that a graph's loops over a few vectors don't wake the
// other threads. The kernels, which are worth threading at any size, then take their count from here.
inline thread_local int threads_set_aside = 0;

inline int thread_count() { return threads_set_aside ? threads_set_aside : omp_get_max_threads(); }

// Part `index` of `count` things cut into `parts` runs whose lengths differ by one at most.
struct Share {
  Share(int64_t count, int64_t parts, int64_t index)
      : begin(count * index / parts), size(count * (index + 1) / parts - begin) {}
  int64_t begin, size;
};

constexpr int64_t kNoItem = -1;

// Runs work(item, next, state) for each of `count` items, where `next` is the item that this thread will run after it,
// for it to prefetch, and `state` is the thread's own. A thread goes through its share in order and then helps with the
// others': cores seldom get equal parts of the memory's bandwidth.
template <class State, class Work>
void for_each_item(int64_t count, Work work) {
  struct alignas(128) Cursor {
    std::atomic<int64_t> taken{0};
  };
  const int64_t shares = std::min<int64_t>(thread_count(), count);
  std::vector<Cursor> cursors(shares);
#pragma omp parallel num_threads(thread_count()) if (shares > 1)
  {
    int64_t visited = omp_get_thread_num() < shares ? 0 : shares;
    const auto claim = [&] {
      for (; visited < shares; ++visited) {
        const int64_t owner = (omp_get_thread_num() + visited) % shares;
        const Share share(count, shares, owner);
        std::atomic<int64_t>& taken = cursors[owner].taken;
        if (taken.load(std::memory_order_relaxed) >= share.size) continue;
        if (const int64_t i = taken.fetch_add(1, std::memory_order_relaxed); i < share.size) return share.begin + i;
      }
      return kNoItem;
    };
    State state{};
    for (int64_t item = claim(), next; item != kNoItem; item = next) {
      next = claim();
      work(item, next, state);
    }
  }
}

// Made before the parallel region, so that a failed allocation is an error and not an abort. The memory stays with the
// calling thread from call to call, so that it stays in the cores' caches.
class Scratch {
 public:
  explicit Scratch(int64_t bytes_per_thread) : lines_(ceil_div(bytes_per_thread, sizeof(Line))) {
    static thread_local std::vector<Line> memory;
    const size_t needed = lines_ * thread_count();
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
