// Collectives: through shared memory among the ranks of one host, and else by calling back into torch.distributed.
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstring>

#include "tensor.h"

namespace oe {
namespace {

enum Request : int64_t { kPause, kSum, kGather, kReduceScatter };

constexpr int64_t kSlotBytes = 1 << 17;
// A peer is usually microseconds behind. Beyond that it may be waiting for this core, and beyond that be gone.
constexpr std::chrono::microseconds kSpinning(50), kYielding(5000);

// A rank's part of the shared memory. It fills the slots in turn, so one is read while the next is written.
struct Mailbox {
  alignas(128) std::atomic<uint64_t> turns;
  alignas(128) char slots[2][kSlotBytes];
};

// The words of a group's tensor.
struct Group {
  int32_t index, size;
  Mailbox* mailboxes;  // null if the ranks share no memory
  // Takes x[count, width] in float32, bfloat16 or float16, and returns whether to go on.
  bool (*call)(int64_t request, const void* x, int64_t dtype, int64_t count, int64_t width, int64_t rows, float* out);

  static Group of(Handle handle, int64_t ranks) {
    Group group;
    std::memcpy(&group, Tensor(handle, "group").shaped({8}).data<int32_t>(), sizeof group);
    require(group.call && group.size == ranks, "the group", "is not one of that many ranks");
    return group;
  }

  // Publishes `x` a piece at a time, and calls read(first, count, piece_of) once every rank has published that piece.
  template <class T, class Read>
  void exchange(const T* x, int64_t total, Read read) const {
    constexpr int64_t kMost = kSlotBytes / sizeof(T);
    for (int64_t first = 0; first < total; first += kMost) {
      const int64_t count = std::min(kMost, total - first);
      const uint64_t turn = mailboxes[index].turns.load(std::memory_order_relaxed);
      std::memcpy(mailboxes[index].slots[turn % 2], x + first, count * sizeof(T));
      mailboxes[index].turns.store(turn + 1, std::memory_order_release);
      for (int rank = 0; rank < size; ++rank) wait_for(mailboxes[rank], turn + 1);
      read(first, count, [&](int rank) { return reinterpret_cast<const T*>(mailboxes[rank].slots[turn % 2]); });
    }
  }

  void wait_for(const Mailbox& mailbox, uint64_t turns) const {
    const auto began = std::chrono::steady_clock::now();
    while (mailbox.turns.load(std::memory_order_acquire) < turns) {
      if (const auto waited = std::chrono::steady_clock::now() - began; waited > kYielding) {
        require(call(kPause, nullptr, 0, 0, 0, 0, nullptr), "another rank", "has stopped");
      } else if (waited > kSpinning) {
        sched_yield();
      }
    }
  }
};

// Elements `begin` to `end` of the sum. It goes in the ranks' order, so that all get the same bits.
template <class T>
void sum(const Group& group, const T* x, int64_t total, int64_t begin, int64_t end, float* out) {
  std::fill_n(out, end - begin, 0.f);
  group.exchange(x, total, [&](int64_t first, int64_t count, auto piece_of) {
    const int64_t from = std::max(first, begin), to = std::min(first + count, end);
    for (int rank = 0; rank < group.size; ++rank) {
      const T* piece = piece_of(rank);
      for (int64_t i = from; i < to; ++i) out[i - begin] += float(piece[i - first]);
    }
    for (int64_t i = from; i < to; ++i) out[i - begin] = float(T(out[i - begin]));
  });
}

template <class T>
void gather(const Group& group, const T* x, int64_t total, int64_t wanted, float* out) {
  group.exchange(x, total, [&](int64_t first, int64_t count, auto piece_of) {
    for (int64_t rank = 0, at = first; rank < group.size && at < wanted; ++rank, at += total) {
      std::copy_n(piece_of(rank), std::min(count, wanted - at), out + at);
    }
  });
}

void collect(Request request, Handle handle, const Group& group, int64_t rows, Handle result) {
  const Tensor x = Tensor(handle, "x").shaped({kAny, kAny});
  if (request == kSum) rows = x.size(0);
  const int64_t total = x.size(0) * x.size(1), wanted = rows * x.size(1);
  require(rows > 0 && (request == kGather ? rows <= group.size * x.size(0) : rows * group.size >= x.size(0)), "rows",
          "doesn't suit x and the ranks");
  x.with_format([&](auto format) {
    using T = typename decltype(format)::Stored;
    const T* values = x.data<T>();
    const int64_t dtype = int64_t(kDtypeOf<T>);
    float* out = result_matrix(result, rows, x.size(1));
    if (!group.mailboxes)
      return require(group.call(request, values, dtype, x.size(0), x.size(1), rows, out), "another rank",
                     "has stopped");
    if (request == kGather) return gather(group, values, total, wanted, out);
    const int64_t begin = request == kReduceScatter ? group.index * wanted : 0;
    sum(group, values, total, begin, begin + wanted, out);
  });
}

void all_reduce(Handle x, Handle group, int64_t ranks, Handle result) {
  collect(kSum, x, Group::of(group, ranks), 0, result);
}

void all_gather(Handle x, Handle group, int64_t ranks, int64_t rows, Handle result) {
  collect(kGather, x, Group::of(group, ranks), rows, result);
}

void reduce_scatter(Handle x, Handle group, int64_t ranks, int64_t rows, Handle result) {
  collect(kReduceScatter, x, Group::of(group, ranks), rows, result);
}

OE_KERNEL(all_reduce);
OE_KERNEL(all_gather);
OE_KERNEL(reduce_scatter);

}  // namespace

OE_EXPORT int64_t oe_mailbox_bytes() { return sizeof(Mailbox); }

}  // namespace oe
