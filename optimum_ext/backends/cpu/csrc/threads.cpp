// The pool of threads. A job ends when its items are done, not when every thread has arrived, so a thread that the
// system has parked holds up only the items that it took.
#include "threads.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "kernel.h"

namespace oe {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A worker spins through the gaps within a step, but sleeps between steps, when torch's threads may want its core. The
// caller spins through a worker's usual last item.
constexpr microseconds kWorkerSpin(50), kCallerSpin(300);
// A worker that shares its core offers it this often, between jobs. Otherwise the system would take the core in the
// middle of an item, and every thread would wait for a whole time slice.
constexpr microseconds kYieldInterval(100);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A place to wait for a condition on atomic variables: by spinning at first, and then asleep.
class Signal {
 public:
  template <class Condition>
  void wait(microseconds spin, Condition holds) {
    if (holds()) return;
    for (const auto end = Clock::now() + spin; Clock::now() < end;) {
      for (int i = 0; i < 16; ++i, relax()) {
        if (holds()) return;
      }
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  // Call this after changing the condition.
  void notify() {
    if (sleepers_ == 0) return;
    std::unique_lock{mutex_}.unlock();  // a sleeper that has checked the condition is now really waiting
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// On a cache line of its own, apart from what the caller writes on its stack.
struct alignas(128) Job {
  void (*visit)(void*, int64_t, Claims&);
  void* context;
  std::atomic<bool> has_failed{false};
  std::exception_ptr error;
};

class Pool {
 public:
  explicit Pool(int64_t threads) : threads(threads), cursors_(threads) {
    workers_.reserve(threads);
    try {
      for (int64_t index = 1; index < threads; ++index) workers_.emplace_back(&Pool::serve, this, index);
    } catch (const std::system_error&) {  // the system allows no more, so the others take those shares
    }
  }

  ~Pool() {
    is_stopping_ = true;
    ++jobs_;
    started_.notify();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int64_t count, Job& job) {
    job_ = &job;
    undone_.store(count, std::memory_order_relaxed);
    const int64_t shares = std::min(threads, count);
    for (int64_t owner = 0; owner < shares; ++owner) {
      const Share share(count, shares, owner);
      cursors_[owner].range.store(uint64_t(share.begin + share.size) << 32 | share.begin, std::memory_order_release);
    }
    ++jobs_;
    started_.notify();
    take_part(0);
    finished_.wait(kCallerSpin, [&] { return undone_ == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

  const int64_t threads;

 private:
  // A share of the items: its end in the high half, and the next one in the low. So a claim needs nothing else, and a
  // thread that comes late gets either no item or one of the job that is running by then.
  struct alignas(128) Cursor {
    std::atomic<uint64_t> range{0};
  };

  // A thread goes through its own share in order and then helps with the others': cores seldom get equal parts of the
  // memory's bandwidth.
  struct Walk final : Claims {
    Walk(Pool& pool, int64_t index) : pool(pool), index(index) {}

    int64_t claim() {
      for (; visited < pool.threads; ++visited) {
        std::atomic<uint64_t>& cursor = pool.cursors_[(index + visited) % pool.threads].range;
        if (const uint64_t range = cursor.load(std::memory_order_relaxed); uint32_t(range) >= range >> 32) continue;
        if (const uint64_t range = cursor.fetch_add(1, std::memory_order_acquire); uint32_t(range) < range >> 32) {
          ++claimed;
          return uint32_t(range);
        }
      }
      return kNoItem;
    }

    int64_t next() override {
      if (current_call) current_call->poll(*current_call);
      return job->has_failed.load(std::memory_order_relaxed) ? kNoItem : claim();
    }

    Pool& pool;
    Job* job = nullptr;
    int64_t index, visited = 0, claimed = 0;
  };

  // The job lives on the caller's stack, so a thread touches it only while it holds items that it hasn't reported.
  void take_part(int64_t index) {
    Walk walk(*this, index);
    const int64_t first = walk.claim();
    if (first == kNoItem) return;
    Job& job = *(walk.job = job_);
    try {
      job.visit(job.context, first, walk);
    } catch (...) {
      if (!job.has_failed.exchange(true)) job.error = std::current_exception();
    }
    while (walk.claim() != kNoItem) {  // after a failure, the rest are dropped
    }
    if ((undone_ -= walk.claimed) == 0) finished_.notify();
  }

  void serve(int64_t index) {
    thread_index = index;
    auto yielded = Clock::now();
    for (uint64_t seen = 0;;) {
      started_.wait(kWorkerSpin, [&] { return jobs_ != seen; });
      seen = jobs_;
      if (is_stopping_) return;
      take_part(index);
      if (Clock::now() > yielded + kYieldInterval) sched_yield(), yielded = Clock::now();
    }
  }

  std::vector<Cursor> cursors_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> is_stopping_{false};
  Job* job_ = nullptr;
  alignas(128) std::atomic<int64_t> undone_{0};
  alignas(128) Signal started_, finished_;
};

// Each calling thread has a pool, whose threads inherit its affinity.
thread_local std::unique_ptr<Pool> pool;
thread_local bool is_in_job = false;

// A forked child has none of the pool's threads, so it can't even destroy it.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { (void)pool.release(); });

struct InOrder final : Claims {
  explicit InOrder(int64_t count) : count(count) {}

  int64_t next() override {
    if (current_call) current_call->poll(*current_call);
    return ++last < count ? last : kNoItem;
  }

  int64_t count, last = 0;
};

}  // namespace

void run_job(int64_t count, void (*visit)(void*, int64_t, Claims&), void* context) {
  if (count <= 0) return;
  if (count == 1 || thread_count() == 1 || is_in_job) {
    InOrder claims(count);
    return visit(context, 0, claims);
  }
  require(count < INT32_MAX, "the work", "has too many parts");
  if (!pool || pool->threads != thread_count()) pool = std::make_unique<Pool>(thread_count());
  struct InJob {
    InJob() { is_in_job = true; }
    ~InJob() { is_in_job = false; }
  } in_job;
  Job job{visit, context};
  pool->run(count, job);
}

}  // namespace oe
