// Writing KV to its pages, and attention over them.
#include "attend_many.h"
#include "attend_one.h"
#include "threads.h"

namespace oe {
namespace {

struct Rows {
  const int32_t *offset, *length, *start, *page_table;
  int64_t count, table_width;

  // Returns the most keys that a row reads.
  int64_t check(int64_t tokens, int64_t pages, int64_t page_size, Reach reach) const {
    int64_t longest = 0, taken = 0;
    for (int64_t row = 0; row < count; ++row) {
      require(offset[row] >= taken && length[row] >= 0, "rows", "must be in order and must not overlap");
      taken = int64_t(offset[row]) + length[row];
      require(taken <= tokens, "a row", "runs past the last token");
      const int64_t end = int64_t(start[row]) + length[row];
      require(start[row] >= 0 && end <= std::min<int64_t>(table_width * page_size, INT32_MAX / 2), "a row",
              "runs past its page table");
      const int64_t first = reach.first_key(start[row]);
      for (int64_t index = first / page_size; index < ceil_div(end, page_size); ++index) {
        const int32_t page = page_table[row * table_width + index];
        require(page >= 0 && page < pages, "a page", "is out of range");
      }
      longest = std::max(longest, end - first);
    }
    return longest;
  }
};

Rows read_rows(AtenTensorHandle offset, AtenTensorHandle length, AtenTensorHandle start, AtenTensorHandle page_table) {
  const Tensor table = Tensor(page_table, "page_table").shaped({kAny, kAny});
  const auto per_row = [&](AtenTensorHandle handle, const char* name) {
    return Tensor(handle, name).shaped({table.size(0)}).data<int32_t>();
  };
  return {per_row(offset, "offset"),
          per_row(length, "length"),
          per_row(start, "start"),
          table.data<int32_t>(),
          table.size(0),
          table.size(1)};
}

// Returns the slopes, if there are any.
template <class F>
const float* check_attention(const Tensor& q, const Pool<F>& pool, AtenTensorHandle* alibi, double scale, Reach reach) {
  require(q.size(1) % pool.heads == 0, "the query heads", "must be a multiple of the KV heads");
  require(reach.window >= 0 && reach.chunk >= 0, "the window or the chunk", "is negative");
  require(scale > 0, "the scale", "must be positive");
  return alibi ? Tensor(*alibi, "slopes").shaped({q.size(1)}).data<float>() : nullptr;
}

template <class F>
void attend(const Tensor& q, const Pool<F>& pool, const Rows& rows, AtenTensorHandle* alibi, double scale, Reach reach,
            AtenTensorHandle* result) {
  const int64_t tokens = q.size(0), group = q.size(1) / pool.heads, stride = q.size(1) * pool.head_size;
  const float* slopes = check_attention(q, pool, alibi, scale, reach);
  const int64_t longest = rows.check(tokens, pool.pages, pool.page_size, reach);
  const float* queries = q.data<float>();
  const Scratch scratch(
      4 * std::max(floats_to_attend_one(group, pool.head_size, longest), floats_to_attend_many(pool.head_size)));

  // A piece is one token, or one panel of queries, through one KV head. In the order of the tokens, so that a thread
  // mostly gets those that are already in its cache.
  struct Piece {
    int64_t row, head, first;
    bool panel;
  };
  std::vector<Piece> pieces;
  for (int64_t row = 0; row < rows.count; ++row) {
    const bool panel = rows.length[row] > 1 && rows.length[row] * group >= kLanes;
    for (int64_t first = 0; first < rows.length[row] * (panel ? group : 1); first += panel ? kQueries : 1) {
      for (int64_t head = 0; head < pool.heads; ++head) pieces.push_back({row, head, first, panel});
    }
  }

  float* out = Tensor::allocate(tokens, stride, result);
  for (int64_t row = 0, done = 0; row <= rows.count; ++row) {  // tokens of no row are padding
    std::fill(out + done * stride, out + (row < rows.count ? rows.offset[row] : tokens) * stride, 0.f);
    if (row < rows.count) done = rows.offset[row] + rows.length[row];
  }
  const auto task_of = [&](const Piece& piece) {
    const int64_t row = piece.row, token = piece.panel ? 0 : piece.first;
    const int64_t at = (rows.offset[row] + token) * stride + piece.head * group * pool.head_size;
    return Attending<F>{pool,
                        rows.page_table + row * rows.table_width,
                        piece.head,
                        group,
                        rows.start[row] + token,
                        piece.panel ? rows.length[row] : 1,
                        reach,
                        float(scale * kLog2E),
                        slopes ? slopes + piece.head * group : nullptr,
                        queries + at,
                        out + at};
  };
  for_each_item<int>(pieces.size(), [&](int64_t item, int64_t next, int) {
    const Attending<F> task = task_of(pieces[item]);
    if (pieces[item].panel) return QueryPanel<F>(task, pieces[item].first, scratch.mine()).run();
    attend_one(task, next == kNoItem ? task : task_of(pieces[next]), scratch.mine());
  });
}

// As `attend`, over the positions that leave `rank` when divided by `ranks`. To each token those are a sequence of
// their own, which ends at or before it, and whose steps are `ranks` long.
template <class F>
void attend_part(const Tensor& q, const Pool<F>& pool, const Rows& rows, AtenTensorHandle* alibi, double scale,
                 Reach reach, int64_t rank, int64_t ranks, AtenTensorHandle* result) {
  const int64_t tokens = q.size(0), heads = q.size(1), group = heads / pool.heads, size = pool.head_size;
  require(rank >= 0 && rank < ranks, "the rank", "is outside its group");
  const float* slopes = check_attention(q, pool, alibi, scale, reach);
  const int64_t longest = rows.check(tokens, pool.pages, pool.page_size * ranks, reach) / ranks + 1;
  const int64_t working = floats_to_attend_one(group, size, longest);
  const Scratch scratch(4 * (working + group * (size + 1)));
  std::vector<float> steeper(heads);
  for (int64_t head = 0; slopes && head < heads; ++head) steeper[head] = slopes[head] * ranks;
  std::vector<std::pair<int64_t, int64_t>> places;  // a row, and a token of it
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t token = 0; token < rows.length[row]; ++token) places.emplace_back(row, token);
  }
  const float* queries = q.data<float>();
  float* out = Tensor::allocate(tokens, heads * (size + 1), result);
  std::fill_n(out, tokens * heads * (size + 1), 0.f);
  const auto held_before = [&](int64_t position) { return (position + ranks - 1 - rank) / ranks; };
  for_each_item<int>(places.size() * pool.heads, [&](int64_t item, int64_t, int) {
    const auto [row, token] = places[item / pool.heads];
    const int64_t head = item % pool.heads, at = (rows.offset[row] + token) * heads + head * group;
    const int64_t position = rows.start[row] + token, last = held_before(position + 1) - 1;
    const int64_t keys = last + 1 - held_before(reach.first_key(position));
    float *values = scratch.mine() + working, *logs = values + group * size, *to = out + at * (size + 1);
    const Attending<F> task{pool,
                            rows.page_table + row * rows.table_width,
                            head,
                            group,
                            last,
                            1,
                            {keys, 0},
                            float(scale * kLog2E),
                            slopes ? &steeper[head * group] : nullptr,
                            queries + at * size,
                            values,
                            logs};
    if (keys) attend_one(task, task, scratch.mine());
    for (int64_t g = 0; g < group; ++g, to += size + 1) {
      const float fall = slopes ? slopes[head * group + g] * (position - last * ranks - rank) : 0.f;
      std::copy_n(values + g * size, keys ? size : 0, to);
      to[size] = keys ? logs[g] / kLog2E - fall : kMasked;
    }
  });
}

template <class F>
void write(const Pool<F>& pool, const Tensor& keys, const Tensor& values, const Tensor& slot_tensor) {
  const int64_t tokens = slot_tensor.shaped({kAny}).size(0), size = pool.head_size;
  const float* halves[] = {keys.shaped({tokens, pool.heads, size}).template data<float>(),
                           values.shaped({tokens, pool.heads, size}).template data<float>()};
  const int32_t* slots = slot_tensor.data<int32_t>();
  for (int64_t i = 0; i < tokens; ++i) {
    require(slots[i] >= 0 && slots[i] < pool.pages * pool.page_size, "a slot", "is out of range");
  }
#pragma omp parallel for
  for (int64_t i = 0; i < tokens; ++i) {
    const int64_t page = slots[i] / pool.page_size, slot = slots[i] % pool.page_size;
    for (int half : {kKey, kValue}) {
      for (int64_t head = 0; head < pool.heads; ++head) {
        std::copy_n(halves[half] + (i * pool.heads + head) * size, size, pool.at(page, half, head, slot));
      }
    }
  }
}

}  // namespace

OE_EXPORT AOTITorchError aoti_torch_cpu_write_kv(AtenTensorHandle kv_handle, AtenTensorHandle keys,
                                                 AtenTensorHandle values, AtenTensorHandle slots, AtenTensorHandle*) {
  return guarded("write_kv", [&] {
    const Tensor kv(kv_handle, "kv");
    kv.with_format(
        [&](auto format) { write(Pool<decltype(format)>(kv), {keys, "keys"}, {values, "values"}, {slots, "slots"}); });
  });
}

OE_EXPORT AOTITorchError aoti_torch_cpu_paged_attention(AtenTensorHandle queries, AtenTensorHandle kv_handle,
                                                        AtenTensorHandle offset, AtenTensorHandle length,
                                                        AtenTensorHandle start, AtenTensorHandle page_table,
                                                        AtenTensorHandle* slopes, double scale, int64_t window,
                                                        int64_t chunk, AtenTensorHandle* result) {
  return guarded("paged_attention", [&] {
    const Tensor kv(kv_handle, "kv");
    const Rows rows = read_rows(offset, length, start, page_table);
    kv.with_format([&](auto format) {
      const Pool<decltype(format)> pool(kv);
      attend(Tensor(queries, "queries").shaped({kAny, kAny, pool.head_size}), pool, rows, slopes, scale,
             {window, chunk}, result);
    });
  });
}

OE_EXPORT AOTITorchError aoti_torch_cpu_partial_attention(AtenTensorHandle queries, AtenTensorHandle kv_handle,
                                                          AtenTensorHandle offset, AtenTensorHandle length,
                                                          AtenTensorHandle start, AtenTensorHandle page_table,
                                                          AtenTensorHandle* slopes, double scale, int64_t window,
                                                          int64_t chunk, AtenTensorHandle group, int64_t ranks,
                                                          AtenTensorHandle* result) {
  return guarded("partial_attention", [&] {
    const Tensor kv(kv_handle, "kv");
    const Rows rows = read_rows(offset, length, start, page_table);
    kv.with_format([&](auto format) {
      const Pool<decltype(format)> pool(kv);
      attend_part(Tensor(queries, "queries").shaped({kAny, kAny, pool.head_size}), pool, rows, slopes, scale,
                  {window, chunk}, *Tensor(group, "group").data<int32_t>(), ranks, result);
    });
  });
}

}  // namespace oe
