// A layer's KV cache, as keys and values of [pages, heads, page size, head size], and one sequence's head in it.
#pragma once

#include "scaled_bytes.h"
#include "tensor.h"

namespace oe {

constexpr int kKey = 0, kValue = 1;
constexpr int64_t kKeysPerBlock = 64;
constexpr float kMasked = -1e30f;

// Soft-caps a score. Few models do, so this stays out of the kernels' loops.
__attribute__((noinline)) inline Vec squeeze(Vec score, float cap) { return tanh(score / cap) * cap; }

// One of a layer's two tensors.
template <class F>
struct Pages {
  explicit Pages(const Tensor& cache)
      : data(cache.shaped({kAny, kAny, kAny, kAny}).data<typename F::Stored>()),
        pages(cache.size(0)),
        heads(cache.size(1)),
        page_size(cache.size(2)),
        pitch(cache.size(3)),
        head_size(pitch - (kScaled<F> ? ScaledBytes::kScaleBytes : 0)) {
    require(head_size > 0, "the cache", "has no room for a head beside its scale");
  }

  // One head's vectors, `pitch` apart, as a single page of any length.
  Pages(typename F::Stored* first, int64_t pitch, int64_t head_size)
      : data(first), pages(1), heads(1), page_size(INT32_MAX), pitch(pitch), head_size(head_size) {}

  int64_t offset(int64_t page, int64_t head, int64_t slot) const {
    return ((page * heads + head) * page_size + slot) * pitch;
  }

  typename F::Stored* data;
  int64_t pages, heads, page_size;
  int64_t pitch, head_size;  // the elements that a key or value takes with its scale, and without
};

// The keys, and values of the same shape.
template <class F>
struct Pool : Pages<F> {
  Pool(const Tensor& key_cache, const Tensor& value_cache)
      : Pages<F>(key_cache),
        values(value_cache.shaped({this->pages, this->heads, this->page_size, this->pitch})
                   .template data<typename F::Stored>()) {}

  Pool(const Pages<F>& keys, const typename F::Stored* values) : Pages<F>(keys), values(values) {}

  const typename F::Stored* at(int64_t page, int half, int64_t head, int64_t slot) const {
    return (half == kKey ? this->data : values) + this->offset(page, head, slot);
  }

  // In elements. It is worked out on addresses, since the two tensors need not be one allocation.
  int64_t key_to_value() const {
    return (reinterpret_cast<intptr_t>(values) - reinterpret_cast<intptr_t>(this->data)) / int64_t(sizeof *values);
  }

  const typename F::Stored* values;
};

// Calls `body` with a value of the format that this cache tensor holds.
template <class Body>
void with_cache_format(const Tensor& cache, Body body) {
  if (cache.holds<int8_t>()) return body(ScaledBytes{});
  cache.with_format(body);
}

template <class Body>
void with_pool(Handle key_cache, Handle value_cache, Body body) {
  const Tensor keys(key_cache, "key_cache"), values(value_cache, "value_cache");
  with_cache_format(keys, [&](auto format) { body(Pool<decltype(format)>(keys, values)); });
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
  float* logs = nullptr;           // if given, for each query the base-2 log of its softmax's denominator
  float softcap = 0;               // includes log2(e), as the scale does
  const float* sinks = nullptr;    // for the group's queries
  const int32_t* ahead = nullptr;  // for each token, how many later ones it sees too
  const float* bias = nullptr;  // in a group of one, bias[d] is added to the unscaled score of a key that is d behind
  int64_t out_gap = 0;          // how much less than `token_stride` apart the tokens lie in `out`

  int64_t first_key(int64_t at) const { return reach.first_key(at); }
};

// A run of tokens, attending through one KV head.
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
    const int64_t size = kScaled<F> ? pool.pitch : pool.head_size;
    each(half, key, count, [&](int64_t, const auto* vector) {
      for (int64_t d = 0; d < size; d += 64 / sizeof *vector) oe::prefetch(vector + d);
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
