#include "arena.h"

#include <sys/mman.h>

#include <cstdlib>

#include "kernel.h"
#include "threads.h"

namespace oe {
namespace {

constexpr int64_t kPageBytes = 4096, kHugePageBytes = 2 << 20;

}  // namespace

Arena::~Arena() {
  for (const Block& block : blocks_) std::free(block.data);
}

char* Arena::push(int64_t bytes) {
  if (depth_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[depth_];
  if (block.bytes < bytes) {
    std::free(std::exchange(block, {}).data);
    const int64_t unit = bytes < kHugePageBytes ? kPageBytes : kHugePageBytes, rounded = round_up(bytes, unit);
    block.data = static_cast<char*>(std::aligned_alloc(unit, rounded));
    require(block.data, "the working memory", "can't be allocated");
    block.bytes = rounded;
#if defined(MADV_HUGEPAGE)
    if (unit == kHugePageBytes) madvise(block.data, rounded, MADV_HUGEPAGE);
#endif
  }
  ++depth_;
  return block.data;
}

Allocation::Allocation(int64_t bytes) : data(current_call->arena.push(bytes)) {}
Allocation::~Allocation() { current_call->arena.pop(); }

}  // namespace oe
