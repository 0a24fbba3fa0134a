// A layer's KV pool, [pages, 2, heads, page size, head size], and one head of one sequence in it.
#pragma once

#include "scaled_bytes.h"
#include "tensor.h"

namespace oe {

constexpr int kKey = 0, kValue = 1;
constexpr int64_t kKeysPerBlock = 64;
constexpr float kMasked = -1e30f;

template <class F>
struct Pool {
  explicit Pool(const Tensor& kv)
      : data(kv.shaped({kAny, 2, kAny, kAny, kAny}).data<typename F::Stored>()),
        pages(kv.size(0)),
        heads(kv.size(2)),
        page_size(kv.size(3)),
        pitch(kv.size(4)),
        head_size(pitch - (kScaled<F> ? ScaledBytes::kScaleBytes : 0)) {
    require(head_size > 0, "kv", "has no room for a head beside its scale");
  }

  typename F::Stored* at(int64_t page, int half, int64_t head, int64_t slot) const {
    return data + (((page * 2 + half) * heads + head) * page_size + slot) * pitch;
  }

  typename F::Stored* data;
  int64_t pages, heads, page_size;
  int64_t pitch, head_size;  // the elements that a key or value takes with its scale, and without
};

// Calls `body` with the Pool of this tensor's dtype.
template <class Body>
void with_pool(Handle handle, Body body) {
  const Tensor kv(handle, "kv");
  if (kv.holds<int8_t>()) return body(Pool<ScaledBytes>(kv));
  kv.with_format([&](auto format) { body(Pool<decltype(format)>(kv)); });
}

// Which keys a query sees: the last `window`, and those of its own `chunk` of positions. 0 is no limit.
struct Reach {
  int64_t window, chunk;

  int64_t first_key(int64_t at) const { return std::max(window ? at - window + 1 : 0, chunk ? at - at % chunk : 0); }
};

// Some consecutive tokens of one sequence. A KV head's `group` queries of a token lie side by side in `queries` and in
// `out`.
struct Queries {
  int64_t group, head_size, token_stride;
  int64_t position, tokens;
  Reach reach;
  float scale;          // includes log2(e): the softmax works in powers of two
  const float* slopes;  // ALiBi's, for the group's queries, or null
  const float* queries;
  float* out;
  float* logs = nullptr;  // if given, for each query the base-2 log of its softmax's denominator

  int64_t first_key(int64_t at) const { return reach.first_key(at); }
};

// Those, attending through one KV head.
template <class F>
struct Attending : Queries {
  const Pool<F>& pool;
  const int32_t* page_table;
  int64_t head;
  int64_t first, end;  // the stretch of keys that `attend_one` takes

  // Calls visit(i, vector) with the key or value at position key + i, for each i below `count`. Nothing else in a
  // page is ever read: the rest may be stale, and hold NaN.
  template <class Visit>
  OE_INLINE void each(int half, int64_t key, int64_t count, Visit visit) const {
    const int64_t pitch = pool.pitch;
    int64_t page = key / pool.page_size, slot = key % pool.page_size;
    for (int64_t i = 0; i < count; ++page, slot = 0) {
      const auto* vector = pool.at(page_table[page], half, head, slot);
      for (const int64_t stop = std::min(count, i + pool.page_size - slot); i < stop; vector += pitch) {
        visit(i++, vector);
      }
    }
  }

  // Pages are scattered, so the hardware can't guess what is read next.
  OE_INLINE void prefetch(int half, int64_t key, int64_t count) const {
    const int64_t pitch = pool.pitch;
    each(half, key, count, [&](int64_t, const auto* vector) {
      for (int64_t d = 0; d < pitch; d += 64 / sizeof *vector) oe::prefetch(vector + d);
    });
  }

  // A vector of a key or value, from element `d`, with zeros past the head's end.
  static OE_INLINE Vec read(const typename F::Stored* vector, int64_t d, int64_t size) {
    const Vec values = widen_first<F>(vector + d, size - d);
    if constexpr (kScaled<F>) return values * F::scale(vector + size);
    return values;
  }

  // A block of keys or values as float32, [count, width], padded with zeros to the width.
  void widen(int half, int64_t key, int64_t count, int64_t width, float* to) const {
    const int64_t size = pool.head_size;
    each(half, key, count, [&](int64_t i, const auto* vector) {
      int64_t d = 0;
      for (; d + kLanes <= size; d += kLanes) store(to + i * width + d, read(vector, d, size));
      for (; d < width; d += kLanes) store(to + i * width + d, read(vector, d, size));
    });
  }
};

}  // namespace oe
