// Kernels that make or follow indices. Each index is checked as it is read.
#include <cstring>

#include "strided.h"

namespace oe {
namespace {

const Argument& indices(Handle handle) {
  const Argument& index = strided(handle, "the index");
  require(index.dtype == Dtype::kInt32 || index.dtype == Dtype::kInt64, "the index", "has the wrong dtype");
  return index;
}

int64_t index_at(const Argument& index, char* line, int64_t i, int64_t size) {
  const int64_t value = index.dtype == Dtype::kInt32 ? Line<int32_t>(index, line)[i] : Line<int64_t>(index, line)[i];
  require(value >= 0 && value < size, "an index", "is out of range");
  return value;
}

// result[i] = i
void iota(Handle handle) {
  const Argument& result = strided(handle, "the result");
  require(result.rank == 1 && result.dtype == Dtype::kInt64, "the result", "must be a vector of int64");
  for (int64_t i = 0; i < result.sizes[0]; ++i) Line<int64_t>(result, result.data)[i] = i;
}

// result[i, ...] = table[index[i], ...]
void take(Handle table, Handle index, Handle result) {
  Argument from = strided(table, "the table"), to = strided(result, "the result");
  require(indices(index).rank == 1 && index->sizes[0] == to.sizes[0], "the index", "has the wrong shape");
  from.sizes[0] = to.sizes[0] = 1;
  for (int64_t i = 0; i < result->sizes[0]; ++i) {
    from.data =
        table->data + index_at(*index, index->data, i, table->sizes[0]) * from.strides[0] * item_size(from.dtype);
    to.data = result->data + i * to.strides[0] * item_size(to.dtype);
    copy_elements(from, to);
  }
}

// result[..., i] = x[..., index[..., i]]
void gather(Handle x, Handle index, Handle result) {
  const int64_t last = strided(x, "x").rank - 1, bytes = item_size(x->dtype);
  require(strided(result, "the result").dtype == x->dtype, "the result", "has the wrong dtype");
  require(are_alike(*x, indices(index), 0, last) && are_alike(*index, *result, 0, last + 1), "the index",
          "has the wrong shape");
  for_each_part({x, index, result}, last, [&](char* const* at) {
    for (int64_t i = 0; i < index->sizes[last]; ++i) {
      const int64_t place = index_at(*index, at[1], i, x->sizes[last]);
      std::memcpy(at[2] + i * result->strides[last] * bytes, at[0] + place * x->strides[last] * bytes, bytes);
    }
  });
}

// result[..., index[..., i]] += values[..., i]
void scatter_add(Handle values, Handle index, Handle result) {
  const int64_t last = strided(values, "the values").rank - 1;
  require(values->dtype == Dtype::kFloat32 && strided(result, "the result").dtype == Dtype::kFloat32, "a tensor",
          "has the wrong dtype");
  require(are_alike(*values, indices(index), 0, last + 1) && are_alike(*index, *result, 0, last), "the index",
          "has the wrong shape");
  for_each_part({values, index, result}, last, [&](char* const* at) {
    const Line<float> from(*values, at[0]), to(*result, at[2]);
    for (int64_t i = 0; i < from.size; ++i) to[index_at(*index, at[1], i, to.size)] += from[i];
  });
}

OE_KERNEL(iota);
OE_KERNEL(take);
OE_KERNEL(gather);
OE_KERNEL(scatter_add);

}  // namespace
}  // namespace oe
