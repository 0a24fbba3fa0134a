// Packing a weight, and reading rows back out of one, so that a tied embedding and head are one copy.
#include "weight.h"

#include "threads.h"

namespace oe {
namespace {

void pack(Handle plain_handle, Handle packed_handle) {
  const Tensor plain = Tensor(plain_handle, "weight").shaped({kAny, kAny}), packed(packed_handle, "packed");
  plain.with_format([&](auto format) {
    using F = decltype(format);
    const Weight<F> weight(plain, plain.size(0), plain.size(1));
    auto* out = packed.shaped({weight.strips(), weight.steps(), kLanes, F::kPair}).template data<typename F::Stored>();
    for_each_item(weight.strips(), [&](int64_t strip) { weight.strip(strip, out + strip * weight.strip_size()); });
  });
}

const int32_t* checked_ids(const Tensor& tokens, int64_t vocabulary) {
  const int32_t* ids = tokens.shaped({kAny}).data<int32_t>();
  for (int64_t i = 0; i < tokens.size(0); ++i)
    require(ids[i] >= 0 && ids[i] < vocabulary, "a token", "is out of range");
  return ids;
}

void embed(Handle tokens_handle, Handle table_handle, int64_t vocabulary, int64_t width, Handle result) {
  const Tensor tokens(tokens_handle, "tokens"), table(table_handle, "table");
  const int32_t* ids = checked_ids(tokens, vocabulary);
  const int64_t count = tokens.size(0);
  table.with_format([&](auto format) {
    const Weight<decltype(format)> weight(table, vocabulary, width);
    float* out = result_matrix(result, count, width);
    for_each_item(count, [&](int64_t i) {
      for (int64_t k = 0; k < width; ++k) out[i * width + k] = weight.at(ids[i], k);
    });
  });
}

void embed_codes(Handle tokens_handle, Handle table, Unused, Unused, int64_t form, int64_t vocabulary, int64_t width,
                 Handle result) {
  const Tensor tokens(tokens_handle, "tokens");
  const int32_t* ids = checked_ids(tokens, vocabulary);
  const int64_t count = tokens.size(0);
  const Codes codes({table, "table"}, form, 0, vocabulary, width);
  float* out = result_matrix(result, count, width);
  for_each_item(count, [&](int64_t i) {
    float* row = out + i * width;
    const int lane = ids[i] % kLanes;
    const uint8_t* strip = codes.data + ids[i] / kLanes * codes.strip_bytes;
    codes.each_pair(strip, strip + 4096, [=](int64_t k, Vec a, Vec b, bool has_second) {
      row[k] = a[lane];
      if (has_second) row[k + 1] = b[lane];
    });
  });
}

OE_KERNEL(pack);
OE_KERNEL(embed);
OE_KERNEL(embed_codes);

}  // namespace
}  // namespace oe
