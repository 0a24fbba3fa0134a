// The calling thread's state, as Python reads and sets it.
#include "tensor.h"
#include "threads.h"

using namespace oe;

OE_EXPORT const char* oe_take_error() {
  static thread_local std::string taken;
  taken = std::exchange(last_error, {});
  return taken.c_str();
}

OE_EXPORT int oe_lanes() { return kLanes; }

OE_EXPORT void oe_begin_small_step() {
  threads_set_aside = thread_count();
  omp_set_num_threads(1);
}

OE_EXPORT void oe_end_small_step() {
  if (threads_set_aside) omp_set_num_threads(std::exchange(threads_set_aside, 0));
}
