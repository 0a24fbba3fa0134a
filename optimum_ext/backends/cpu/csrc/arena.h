// Working memory that is kept from step to step, so that it is neither faulted in again nor leaves the caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace oe {

// A stack of blocks, each as large as the most that has been asked of it.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena();

  char* push(int64_t bytes);
  void pop() { --depth_; }
  bool is_in_use() const { return depth_ > 0; }

 private:
  struct Block {
    char* data = nullptr;
    int64_t bytes = 0;
  };
  std::vector<Block> blocks_;
  size_t depth_ = 0;
};

// Memory from the running call's arena, for as long as this lives. Only the calling thread may make one.
class Allocation {
 public:
  explicit Allocation(int64_t bytes);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  float* floats() const { return reinterpret_cast<float*>(data); }

  char* const data;
};

}  // namespace oe
