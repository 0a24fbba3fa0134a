// Checked access to torch's tensors through its C interface, which compiles in a moment, unlike ATen's headers.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "formats.h"

#define OE_EXPORT extern "C" __attribute__((visibility("default")))

namespace oe {

inline thread_local std::string last_error;

inline void require(bool holds, const char* subject, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + rule);
}

// Runs an exported function's body. Every check comes before the parallel region, which must not throw.
template <class Body>
AOTITorchError guarded(const char* op, Body body) {
  try {
    body();
    return AOTI_TORCH_SUCCESS;
  } catch (const std::exception& error) {
    last_error = std::string(op) + ": " + error.what();
    return AOTI_TORCH_FAILURE;
  }
}

// A contiguous tensor on the CPU.
class Tensor {
 public:
  static constexpr int64_t kAny = -1;

  Tensor(AtenTensorHandle handle, const char* name) : name_(name) {
    int32_t device;
    int64_t *strides, elements;
    require(handle && !aoti_torch_get_device_type(handle, &device) && device == aoti_torch_device_type_cpu() &&
                !aoti_torch_get_dtype(handle, &dtype_) && !aoti_torch_get_dim(handle, &rank_) &&
                !aoti_torch_get_sizes(handle, &sizes_) && !aoti_torch_get_strides(handle, &strides) &&
                !aoti_torch_get_numel(handle, &elements) && !aoti_torch_get_data_ptr(handle, &data_),
            name, "must be a dense tensor on the CPU");
    require(elements > 0, name, "is empty");
    for (int64_t axis = rank_ - 1, expected = 1; axis >= 0; expected *= sizes_[axis--]) {
      require(sizes_[axis] == 1 || strides[axis] == expected, name, "must be contiguous");
    }
  }

  Tensor shaped(std::initializer_list<int64_t> shape) const {
    const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
    require(std::equal(shape.begin(), shape.end(), sizes_, sizes_ + rank_, fits), name_, "has the wrong shape");
    return *this;
  }

  int64_t rank() const { return rank_; }
  int64_t size(int axis) const { return sizes_[axis]; }

  template <class T>
  bool holds() const {
    return dtype_ == dtype_of<T>();
  }

  template <class T>
  T* data() const {
    require(holds<T>(), name_, "has the wrong dtype");
    return static_cast<T*>(data_);
  }

  // Calls `body` with the format of this tensor's dtype.
  template <class Body>
  void with_format(Body body) const {
    if (dtype_ == dtype_of<c10::BFloat16>()) return body(BFloat16{});
    if (dtype_ == dtype_of<c10::Half>()) return body(Float16{});
    require(dtype_ == dtype_of<float>(), name_, "must be float32, bfloat16 or float16");
    body(Float32{});
  }

  // A new float32 matrix, owned by whoever receives `handle`.
  static float* allocate(int64_t rows, int64_t columns, AtenTensorHandle* handle) {
    const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
    require(!aoti_torch_empty_strided(2, sizes, strides, dtype_of<float>(), aoti_torch_device_type_cpu(), 0, handle),
            "the result", "does not fit in memory");
    return Tensor(*handle, "the result").data<float>();
  }

 private:
  template <class T>
  static int32_t dtype_of() {
    if (std::is_same_v<T, float>) return aoti_torch_dtype_float32();
    if (std::is_same_v<T, c10::BFloat16>) return aoti_torch_dtype_bfloat16();
    if (std::is_same_v<T, c10::Half>) return aoti_torch_dtype_float16();
    if (std::is_same_v<T, int8_t>) return aoti_torch_dtype_int8();
    if (std::is_same_v<T, uint8_t>) return aoti_torch_dtype_uint8();
    return aoti_torch_dtype_int32();
  }

  const char* name_;
  void* data_;
  int64_t* sizes_;
  int64_t rank_;
  int32_t dtype_;
};

constexpr int64_t kAny = Tensor::kAny;

}  // namespace oe
