// Writing KV to its pages, and attention over them.
#include <memory>

#include "attend_many.h"
#include "attend_one.h"
#include "threads.h"

namespace oe {
namespace {

struct Rows {
  const int32_t *offset, *length, *start, *page_table;
  int64_t count, table_width;
  const int32_t* ahead = nullptr;  // for each token, how many later ones it sees too

  int64_t last_key(int64_t row, int64_t token) const {
    return start[row] + token + (ahead ? ahead[offset[row] + token] : 0);
  }

  void check(int64_t tokens, int64_t pages, int64_t page_size, Reach reach) const {
    for (int64_t row = 0, taken = 0; row < count; ++row) {
      require(offset[row] >= taken && length[row] >= 0, "rows", "must be in order and must not overlap");
      taken = int64_t(offset[row]) + length[row];
      require(taken <= tokens, "a row", "runs past the last token");
      const int64_t end = int64_t(start[row]) + length[row];
      require(start[row] >= 0 && end <= std::min<int64_t>(table_width * page_size, INT32_MAX / 2), "a row",
              "runs past its page table");
      for (int64_t token = 0; ahead && token < length[row]; ++token) {
        require(ahead[offset[row] + token] >= 0 && last_key(row, token) < end, "a token", "sees past its row");
      }
      const int64_t first = reach.first_key(start[row]);
      for (int64_t index = first / page_size; index < ceil_div(end, page_size); ++index) {
        const int32_t page = page_table[row * table_width + index];
        require(page >= 0 && page < pages, "a page", "is out of range");
      }
    }
  }
};

Rows read_rows(Handle offset, Handle length, Handle start, Handle page_table) {
  const Tensor table = Tensor(page_table, "page_table").shaped({kAny, kAny});
  const auto per_row = [&](Handle handle, const char* name) {
    return Tensor(handle, name).shaped({table.size(0)}).data<int32_t>();
  };
  return {per_row(offset, "offset"),
          per_row(length, "length"),
          per_row(start, "start"),
          table.data<int32_t>(),
          table.size(0),
          table.size(1)};
}

// Checks ALiBi's slopes and returns them, or null if there are none.
template <class F>
const float* check_attention(const Tensor& q, const Pool<F>& pool, Handle alibi, double scale, Reach reach) {
  q.shaped({kAny, kAny, pool.head_size});
  require(q.size(1) % pool.heads == 0, "the query heads", "must be a multiple of the KV heads");
  require(reach.window >= 0 && reach.chunk >= 0, "the window or the chunk", "is negative");
  require(scale > 0, "the scale", "must be positive");
  return alibi ? Tensor(alibi, "slopes").shaped({q.size(1)}).data<float>() : nullptr;
}

// A lone token's keys are cut at each multiple of this, so that a few KV heads keep all threads busy. The cuts don't
// depend on the threads or on the other rows, so neither does the result.
constexpr int64_t kKeysPerStretch = 8 * kKeysPerBlock;

// A token and its drafts each attend as a lone token does, which rounds otherwise than a panel. So drafts change no
// bit.
constexpr int64_t kMostLoneTokens = 16;

// Through one KV head, some panels of a row's queries or one stretch of a lone token's keys.
struct Piece {
  int64_t row, head;
  int64_t first;  // the query, or the token
  int64_t panels;
  int64_t stretch = 0, stretches = 1;
  int64_t place = 0;  // of a cut token's first stretch among the partial results
};

// In the order of the tokens, so that a thread mostly gets those that are already in its cache. Counts `partials`.
std::vector<Piece> cut_into_pieces(const Rows& rows, int64_t heads, int64_t group, Reach reach, int64_t& partials) {
  std::vector<Piece> pieces;
  for (int64_t row = 0; row < rows.count; ++row) {
    const int64_t length = rows.length[row], queries = length * group;
    if (length > (rows.start[row] ? kMostLoneTokens : 1) && queries >= kLanes) {
      const int64_t panels = std::clamp<int64_t>(queries * heads / (kQueries * 16 * thread_count()), 1, kMostPanels);
      for (int64_t first = 0; first < queries; first += panels * kQueries) {
        for (int64_t head = 0; head < heads; ++head) pieces.push_back({row, head, first, panels});
      }
      continue;
    }
    for (int64_t token = 0, position = rows.start[row]; token < length; ++token, ++position) {
      const int64_t stretches =
          rows.last_key(row, token) / kKeysPerStretch - reach.first_key(position) / kKeysPerStretch + 1;
      for (int64_t i = 0; i < stretches; ++i) {
        for (int64_t head = 0; head < heads; ++head) {
          pieces.push_back({row, head, token, 0, i, stretches, partials + head * stretches});
        }
      }
      if (stretches > 1) partials += heads * stretches;
    }
  }
  return pieces;
}

template <class F>
void attend(const Tensor& q, const Pool<F>& pool, const Rows& rows, Handle alibi, double scale, Reach reach,
            double softcap, Handle sink_handle, Handle result) {
  const float* slopes = check_attention(q, pool, alibi, scale, reach);
  const float* sinks = sink_handle ? Tensor(sink_handle, "sinks").shaped({q.size(1)}).data<float>() : nullptr;
  const int64_t tokens = q.size(0), group = q.size(1) / pool.heads, size = pool.head_size, stride = q.size(1) * size;
  rows.check(tokens, pool.pages, pool.page_size, reach);
  const float* queries = q.data<float>();
  const Scratch scratch(4 * std::max(floats_to_attend_one(group, size), floats_to_attend_many(size)));
  int64_t partial_count = 0;
  const std::vector<Piece> pieces = cut_into_pieces(rows, pool.heads, group, reach, partial_count);
  const std::unique_ptr<float[]> partials(new float[partial_count * group * (size + 1)]);
  std::vector<std::atomic<int64_t>> finished(partial_count);

  float* out = result_matrix(result, tokens, stride);
  for (int64_t row = 0, done = 0; row <= rows.count; ++row) {  // tokens of no row are padding
    std::fill(out + done * stride, out + (row < rows.count ? rows.offset[row] : tokens) * stride, 0.f);
    if (row < rows.count) done = rows.offset[row] + rows.length[row];
  }
  const auto task_of = [&](const Piece& piece) {
    const int64_t row = piece.row, token = piece.panels ? 0 : piece.first, position = rows.start[row] + token;
    const int64_t at = (rows.offset[row] + token) * stride + piece.head * group * size;
    const int64_t first = reach.first_key(position), cut = (first / kKeysPerStretch + piece.stretch) * kKeysPerStretch;
    return Attending<F>{
        {group, size, stride, position, piece.panels ? rows.length[row] : 1, reach, float(scale * kLog2E),
         slopes ? slopes + piece.head * group : nullptr, queries + at, out + at, nullptr, float(softcap * kLog2E),
         sinks && !piece.stretch ? sinks + piece.head * group : nullptr,
         rows.ahead ? rows.ahead + rows.offset[row] : nullptr},
        pool,
        rows.page_table + row * rows.table_width,
        piece.head,
        std::max(first, cut),
        std::min(rows.last_key(row, token) + 1, cut + kKeysPerStretch)};
  };
  for_each_item<int>(pieces.size(), [&](int64_t item, int64_t next, int) {
    const Piece& piece = pieces[item];
    Attending<F> task = task_of(piece);
    if (piece.panels) return attend_many<ProductFormat<F>>(task, piece.first, piece.panels, scratch.mine());
    const Attending<F> following = next == kNoItem ? task : task_of(pieces[next]);
    if (piece.stretches == 1) return attend_one(task, following, scratch.mine());
    float* stretches = &partials[piece.place * group * (size + 1)];
    float* joined = std::exchange(task.out, stretches + piece.stretch * group * (size + 1));
    task.logs = task.out + group * size;
    attend_one(task, following, scratch.mine());
    if (++finished[piece.place] == piece.stretches) join_stretches(stretches, piece.stretches, group, size, joined);
  });
}

// As `attend`, over the positions that leave `rank` when divided by `ranks`. To each token those form a separate
// sequence, which ends at or before it, and whose steps are `ranks` long.
template <class F>
void attend_part(const Tensor& q, const Pool<F>& pool, const Rows& rows, Handle alibi, double scale, Reach reach,
                 double softcap, int64_t rank, int64_t ranks, Handle result) {
  require(rank >= 0 && rank < ranks, "the rank", "is outside its group");
  const float* slopes = check_attention(q, pool, alibi, scale, reach);
  const int64_t tokens = q.size(0), heads = q.size(1), group = heads / pool.heads, size = pool.head_size;
  rows.check(tokens, pool.pages, pool.page_size * ranks, reach);
  const int64_t working = floats_to_attend_one(group, size);
  const Scratch scratch(4 * (working + group * (size + 1)));
  std::vector<float> steeper(heads);
  for (int64_t head = 0; slopes && head < heads; ++head) steeper[head] = slopes[head] * ranks;
  std::vector<std::pair<int64_t, int64_t>> places;  // a row, and a token of it
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t token = 0; token < rows.length[row]; ++token) places.emplace_back(row, token);
  }
  const float* queries = q.data<float>();
  float* out = result_matrix(result, tokens, heads * (size + 1));
  std::fill_n(out, tokens * heads * (size + 1), 0.f);
  const auto held_before = [&](int64_t position) { return (position + ranks - 1 - rank) / ranks; };
  for_each_item(places.size() * pool.heads, [&](int64_t item) {
    const auto [row, token] = places[item / pool.heads];
    const int64_t head = item % pool.heads, at = (rows.offset[row] + token) * heads + head * group;
    const int64_t position = rows.start[row] + token, last = held_before(position + 1) - 1;
    const int64_t keys = last + 1 - held_before(reach.first_key(position));
    float *values = scratch.mine() + working, *logs = values + group * size, *to = out + at * (size + 1);
    const Attending<F> task{{group,
                             size,
                             heads * size,
                             last,
                             1,
                             {},
                             float(scale * kLog2E),
                             slopes ? &steeper[head * group] : nullptr,
                             queries + at * size,
                             values,
                             logs,
                             float(softcap * kLog2E)},
                            pool,
                            rows.page_table + row * rows.table_width,
                            head,
                            last + 1 - keys,
                            last + 1};
    if (keys) attend_one(task, task, scratch.mine());
    for (int64_t g = 0; g < group; ++g, to += size + 1) {
      const float fall = slopes ? slopes[head * group + g] * (position - last * ranks - rank) : 0.f;
      std::copy_n(values + g * size, keys ? size : 0, to);
      to[size] = keys ? logs[g] / kLog2E - fall : kMasked;
    }
  });
}

// `fitted` says whether an int8 cache's scales follow the vectors, or are 1.
template <class F>
void write(const Pages<F>& cache, const Tensor& vector_tensor, const Tensor& slot_tensor, bool fitted) {
  const int64_t tokens = slot_tensor.shaped({kAny}).size(0), size = cache.head_size;
  const float* from = vector_tensor.shaped({tokens, cache.heads, size}).template data<float>();
  const int32_t* slots = slot_tensor.data<int32_t>();
  for (int64_t i = 0; i < tokens; ++i) {
    require(slots[i] >= 0 && slots[i] < cache.pages * cache.page_size, "a slot", "is out of range");
  }
  for (int64_t i = 0; i < tokens; ++i) {
    for (int64_t head = 0; head < cache.heads; ++head, from += size) {
      auto* to = cache.data + cache.offset(slots[i] / cache.page_size, head, slots[i] % cache.page_size);
      if constexpr (kScaled<F>) {
        F::encode(from, size, fitted, to);
      } else {
        std::copy_n(from, size, to);
      }
    }
  }
}

void write_kv(Handle handle, Handle vectors, Handle slots) {
  const Tensor cache(handle, "cache");
  with_cache_format(
      cache, [&](auto format) { write(Pages<decltype(format)>(cache), {vectors, "vectors"}, {slots, "slots"}, true); });
}

void write_scaled_kv(Handle cache, Handle vectors, Handle slots) {
  write(Pages<ScaledBytes>({cache, "cache"}), {vectors, "vectors"}, {slots, "slots"}, false);
}

void paged_attention(Handle queries, Handle key_cache, Handle value_cache, Handle offset, Handle length, Handle start,
                     Handle page_table, Handle slopes, double scale, int64_t window, int64_t chunk, double softcap,
                     Handle sinks, Handle result) {
  const Rows rows = read_rows(offset, length, start, page_table);
  with_pool(key_cache, value_cache, [&](const auto& pool) {
    attend({queries, "queries"}, pool, rows, slopes, scale, {window, chunk}, softcap, sinks, result);
  });
}

void lookahead_attention(Handle queries, Handle key_cache, Handle value_cache, Handle offset, Handle length,
                         Handle start, Handle page_table, Handle slopes, double scale, int64_t window, int64_t chunk,
                         double softcap, Handle sinks, Handle ahead, Handle result) {
  const Tensor q = Tensor(queries, "queries").shaped({kAny, kAny, kAny});
  Rows rows = read_rows(offset, length, start, page_table);
  rows.ahead = Tensor(ahead, "ahead").shaped({q.size(0)}).data<int32_t>();
  with_pool(key_cache, value_cache,
            [&](const auto& pool) { attend(q, pool, rows, slopes, scale, {window, chunk}, softcap, sinks, result); });
}

void partial_attention(Handle queries, Handle key_cache, Handle value_cache, Handle offset, Handle length, Handle start,
                       Handle page_table, Handle slopes, double scale, int64_t window, int64_t chunk, double softcap,
                       Handle group, int64_t ranks, Handle result) {
  const Rows rows = read_rows(offset, length, start, page_table);
  with_pool(key_cache, value_cache, [&](const auto& pool) {
    attend_part({queries, "queries"}, pool, rows, slopes, scale, {window, chunk}, softcap,
                *Tensor(group, "group").data<int32_t>(), ranks, result);
  });
}

OE_KERNEL(write_kv);
OE_KERNEL(write_scaled_kv);
OE_KERNEL(paged_attention);
OE_KERNEL(lookahead_attention);
OE_KERNEL(partial_attention);

}  // namespace
}  // namespace oe
