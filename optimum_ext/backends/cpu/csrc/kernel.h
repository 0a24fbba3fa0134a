// What a kernel is: a named function of tensors and numbers, which checks them and writes its results in place.
#pragma once

#include <utility>

#include "dtypes.h"

#define OE_EXPORT extern "C" __attribute__((visibility("default")))

namespace oe {

constexpr int kMostAxes = 6;

// kernels.py reads and writes this layout.
struct Argument {
  enum Kind : int64_t { kAbsent, kInteger, kReal, kTensor } kind;
  union {
    int64_t integer;
    double real;
    char* data;
  };
  Dtype dtype;
  int64_t rank, sizes[kMostAxes], strides[kMostAxes];  // strides count elements
};

// A tensor or a number, as a kernel takes it. Null stands for an optional one that is absent.
using Handle = const Argument*;

// Throws std::invalid_argument with the message "<subject> <rule>".
[[noreturn]] void fail(const char* subject, const char* rule);

inline void require(bool holds, const char* subject, const char* rule) {
  if (!holds) fail(subject, rule);
}

// Defining one adds it to the list that `find` searches.
struct Kernel {
  using Function = void (*)(const Argument* arguments, int64_t count);

  Kernel(const char* name, Function function) : name(name), function(function), next(std::exchange(first, this)) {}
  static const Kernel* find(const char* name);
  // The kernel's name is put before the message of any error.
  void run(const Argument* arguments, int64_t count) const;

  const char* name;
  Function function;
  const Kernel* next;
  static inline const Kernel* first = nullptr;
};

template <class Parameter>
Parameter as(const Argument& argument) {
  if constexpr (std::is_same_v<Parameter, Handle>) {
    return argument.kind == Argument::kAbsent ? nullptr : &argument;
  } else {
    if (argument.kind == Argument::kInteger) return argument.integer;
    require(std::is_same_v<Parameter, double> && argument.kind == Argument::kReal, "a number", "has the wrong type");
    return argument.real;
  }
}

template <class... Parameters>
void call_with(void (*function)(Parameters...), const Argument* arguments, int64_t count) {
  require(count == sizeof...(Parameters), "the number of arguments", "is wrong");
  struct InOrder {  // unlike those of a call, the arguments in braces are evaluated from the left
    InOrder(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  InOrder{function, as<Parameters>(*arguments++)...};
}

// Makes a kernel of a function whose parameters are Handle, int64_t and double.
#define OE_KERNEL(function)                 \
  const Kernel function##_kernel(#function, \
                                 [](const Argument* given, int64_t count) { call_with(function, given, count); })

}  // namespace oe
