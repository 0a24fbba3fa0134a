#include "kernel.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace oe {

void fail(const char* subject, const char* rule) { throw std::invalid_argument(std::string(subject) + " " + rule); }

const Kernel* Kernel::find(const char* name) {
  const Kernel* kernel = first;
  while (kernel && std::strcmp(kernel->name, name)) kernel = kernel->next;
  return kernel;
}

void Kernel::run(const Argument* arguments, int64_t count) const try {
  function(arguments, count);
} catch (const std::invalid_argument& error) {
  throw std::invalid_argument(std::string(name) + ": " + error.what());
}

}  // namespace oe
