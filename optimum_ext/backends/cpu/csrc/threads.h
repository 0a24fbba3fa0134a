// How a kernel shares its work among threads, and memory for each to do it in.
#pragma once

#include <algorithm>
#include <atomic>

#include "arena.h"
#include "vec.h"

namespace oe {

// A call into the library, on the thread that made it.
struct Call {
  Arena& arena;
  int64_t threads;
  void (*poll)(Call&);  // run between work items. It throws to end the call
};

// Null on the pool's threads.
inline thread_local Call* current_call = nullptr;
inline thread_local int64_t thread_index = 0;  // 0 is the calling thread

inline int64_t thread_count() { return current_call ? current_call->threads : 1; }

// Part `index` of `count` things cut into `parts` runs whose lengths differ by one at most.
struct Share {
  Share(int64_t count, int64_t parts, int64_t index)
      : begin(count * index / parts), size(count * (index + 1) / parts - begin) {}
  int64_t begin, size;
};

constexpr int64_t kNoItem = -1;

// One thread's way through a job's items.
class Claims {
 public:
  virtual int64_t next() = 0;  // kNoItem when none is left
};

// Runs visit(context, first, claims) on each thread that gets an item, and returns when all `count` items are done. An
// exception on any thread ends the job, and is thrown again here.
void run_job(int64_t count, void (*visit)(void* context, int64_t first, Claims& claims), void* context);

// Runs work(item, next, state) for each of `count` items, where `next` is the item that this thread will run after it,
// for it to prefetch, and `state` is private to the thread.
template <class State, class Work>
void for_each_item(int64_t count, Work work) {
  const auto visit = [](void* context, int64_t first, Claims& claims) {
    Work local_work = *static_cast<Work*>(context);
    State state{};
    for (int64_t item = first, next; item != kNoItem; item = next) {
      next = claims.next();
      local_work(item, next, state);
    }
  };
  run_job(count, visit, &work);
}

// Runs work(item) for each of `count` items.
template <class Work>
void for_each_item(int64_t count, Work work) {
  for_each_item<int>(count, [&](int64_t item, int64_t, int) { work(item); });
}

// Working memory of the same size for each thread of a job.
class Scratch {
 public:
  explicit Scratch(int64_t bytes_per_thread) : pitch_(round_up(bytes_per_thread, 64)), all_(pitch_ * thread_count()) {}

  float* mine() const { return reinterpret_cast<float*>(all_.data + pitch_ * thread_index); }

 private:
  int64_t pitch_;
  Allocation all_;
};

}  // namespace oe
