// Tensors with any strides, as the kernels for torch's own ops take them.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace oe {

inline const Argument& strided(Handle handle, const char* name) {
  require(handle && handle->kind == Argument::kTensor && handle->rank > 0, name, "must be a tensor");
  require(handle->dtype <= Dtype::kBool, name, "has the wrong dtype");
  return *handle;
}

// Whether two tensors have the same rank, and the same sizes along the axes from `first` to before `end`.
inline bool are_alike(const Argument& a, const Argument& b, int64_t first, int64_t end) {
  return a.rank == b.rank && std::equal(a.sizes + first, a.sizes + end, b.sizes + first);
}

// Calls visit(at) for each index along the first `axes` axes of the tensors, with where each one's part begins.
template <int Count, class Visit>
void for_each_part(const Argument* const (&tensors)[Count], int64_t axes, Visit visit) {
  int64_t index[kMostAxes] = {};
  char* at[Count];
  for (int t = 0; t < Count; ++t) at[t] = tensors[t]->data;
  for (int64_t axis = 0; axis >= 0;) {
    visit(at);
    for (axis = axes - 1; axis >= 0; --axis) {
      const int64_t steps = ++index[axis] < tensors[0]->sizes[axis] ? 1 : 1 - std::exchange(index[axis], 0);
      for (int t = 0; t < Count; ++t) at[t] += steps * tensors[t]->strides[axis] * item_size(tensors[t]->dtype);
      if (index[axis]) break;
    }
  }
}

// The elements along a tensor's last axis.
template <class T>
struct Line {
  Line(const Argument& tensor, char* at)
      : data(reinterpret_cast<T*>(at)), size(tensor.sizes[tensor.rank - 1]), stride(tensor.strides[tensor.rank - 1]) {}

  T& operator[](int64_t index) const { return data[index * stride]; }

  T* data;
  int64_t size, stride;
};

// Copies a tensor or a number into a tensor of the same shape and any dtype.
void copy_elements(const Argument& from, const Argument& to);

}  // namespace oe
