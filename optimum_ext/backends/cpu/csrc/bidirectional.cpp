// An encoder's attention, over the keys and values that lie beside the queries.
#include <vector>

#include "attend_many.h"

namespace oe {
namespace {

constexpr int64_t kPrecisionBFloat16 = 1;  // as in ops/library.py

// A bias for each head and distance, in the units of an unscaled score, as far as any lane of a panel may reach.
class DistanceBias {
 public:
  DistanceBias(Handle handle, int64_t heads, int64_t longest, double scale)
      : reach_(longest + kQueries + kKeysPerBlock) {
    if (!handle) return;
    const Tensor table = Tensor(handle, "bias").shaped({heads, kAny});
    require(table.size(1) % 2 == 1, "bias", "must have an odd width");
    const int64_t stored = table.size(1) / 2;
    const float *from = table.data<float>() + stored, factor = 1 / scale;
    values_.resize(heads * 2 * reach_);
    for (int64_t head = 0; head < heads; ++head, from += table.size(1)) {
      float* to = &values_[(2 * head + 1) * reach_];
      for (int64_t d = -reach_; d < reach_; ++d) to[d] = from[std::clamp(d, -stored, stored)] * factor;
    }
  }

  const float* of(int64_t head) const { return values_.empty() ? nullptr : &values_[(2 * head + 1) * reach_]; }

 private:
  int64_t reach_;
  std::vector<float> values_;
};

// Some panels of a row's queries, through one KV head.
struct Piece {
  int64_t row, head, first;
};

void bidirectional_attention(Handle qkv_handle, Handle offset_handle, Handle length_handle, Handle bias_handle,
                             int64_t heads, int64_t size, double scale, int64_t window, int64_t precision,
                             Handle result) {
  const Tensor qkv = Tensor(qkv_handle, "qkv").shaped({kAny, kAny}),
               lengths = Tensor(length_handle, "length").shaped({kAny});
  const int64_t tokens = qkv.size(0), pitch = qkv.size(1), rows = lengths.size(0);
  require(heads > 0 && size > 0 && heads < pitch && size < pitch, "the heads", "are out of range");
  const int64_t kv_heads = (pitch / size - heads) / 2, width = heads * size;
  require(kv_heads > 0 && heads % kv_heads == 0 && pitch == width + 2 * kv_heads * size, "qkv", "has the wrong shape");
  require(scale > 0 && window >= 0 && window < INT32_MAX, "the scale or the window", "is out of range");
  require(!bias_handle || heads == kv_heads, "bias", "needs a KV head for each head");
  const int32_t *offset = Tensor(offset_handle, "offset").shaped({rows}).data<int32_t>(),
                *length = lengths.data<int32_t>();
  const int64_t group = heads / kv_heads;
  float *const data = qkv.data<float>(), *const out = result_matrix(result, tokens, width);

  std::vector<int32_t> ahead(tokens);
  std::vector<Piece> pieces;
  int64_t done = 0, longest = 0;
  for (int64_t row = 0; row < rows; ++row) {
    require(offset[row] >= done && length[row] >= 0, "rows", "must be in order and must not overlap");
    require(int64_t(offset[row]) + length[row] <= tokens, "a row", "runs past the last token");
    std::fill(out + done * width, out + offset[row] * width, 0.f);  // tokens of no row are padding
    done = offset[row] + length[row], longest = std::max<int64_t>(longest, length[row]);
    for (int64_t at = offset[row]; at < done; ++at) ahead[at] = std::min(done - at, window ? window : tokens) - 1;
    for (int64_t first = 0; first < length[row] * group; first += kMostPanels * kQueries) {
      for (int64_t head = 0; head < kv_heads; ++head) pieces.push_back({row, head, first});
    }
  }
  std::fill(out + done * width, out + tokens * width, 0.f);

  const DistanceBias bias(bias_handle, heads, longest, scale);
  const Scratch scratch(4 * floats_to_attend_many(size));
  for_each_item(pieces.size(), [&](int64_t item) {
    const auto [row, head, first] = pieces[item];
    float *const queries = data + offset[row] * pitch, *const keys = queries + width + head * size;
    const Pool<Float32> pool({keys, pitch, size}, keys + kv_heads * size);
    const int32_t only_page = 0;
    Attending<Float32> task{{group,
                             size,
                             pitch,
                             0,
                             length[row],
                             {window, 0},
                             float(scale * kLog2E),
                             nullptr,
                             queries + head * group * size,
                             out + offset[row] * width + head * group * size},
                            pool,
                            &only_page,
                            0};
    task.ahead = &ahead[offset[row]], task.bias = bias.of(head), task.out_gap = pitch - width;
    if (precision == kPrecisionBFloat16)
      return attend_many<ProductFormat<BFloat16>>(task, first, kMostPanels, scratch.mine());
    attend_many<Float32>(task, first, kMostPanels, scratch.mine());
  });
}

OE_KERNEL(bidirectional_attention);

}  // namespace
}  // namespace oe
