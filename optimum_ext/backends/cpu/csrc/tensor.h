// A kernel's checked view of a contiguous tensor.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "formats.h"
#include "kernel.h"

namespace oe {

constexpr int64_t kAny = -1;

class Tensor {
 public:
  Tensor(Handle handle, const char* name) : name_(name), argument_(handle) {
    require(handle && handle->kind == Argument::kTensor, name, "must be a tensor");
    for (int64_t axis = rank() - 1, expected = 1; axis >= 0; expected *= size(axis--)) {
      require(size(axis) > 0, name, "is empty");
      require(size(axis) == 1 || handle->strides[axis] == expected, name, "must be contiguous");
    }
  }

  Tensor shaped(std::initializer_list<int64_t> shape) const {
    const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
    const int64_t* sizes = argument_->sizes;
    require(std::equal(shape.begin(), shape.end(), sizes, sizes + rank(), fits), name_, "has the wrong shape");
    return *this;
  }

  int64_t rank() const { return argument_->rank; }
  int64_t size(int axis) const { return argument_->sizes[axis]; }

  template <class T>
  bool holds() const {
    return argument_->dtype == kDtypeOf<T>;
  }

  template <class T>
  T* data() const {
    require(holds<T>(), name_, "has the wrong dtype");
    return reinterpret_cast<T*>(argument_->data);
  }

  // Calls `body` with the format of this tensor's dtype.
  template <class Body>
  void with_format(Body body) const {
    if (holds<bfloat16>()) return body(BFloat16{});
    if (holds<float16>()) return body(Float16{});
    require(holds<float>(), name_, "must be float32, bfloat16 or float16");
    body(Float32{});
  }

 private:
  const char* name_;
  Handle argument_;
};

// Where a kernel writes a float32 matrix of this size.
inline float* result_matrix(Handle result, int64_t rows, int64_t columns) {
  require(rows > 0 && columns > 0, "the result's size", "is out of range");
  return Tensor(result, "the result").shaped({rows, columns}).data<float>();
}

}  // namespace oe
