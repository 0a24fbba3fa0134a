// Runs the library's kernels for a process of another architecture, which can't load it. A request on stdin is a
// kernel's name, the threads, its arguments and each tensor's bytes. The reply is any error, and those bytes again.
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "kernel.h"
#include "threads.h"

namespace {

bool receive(void* to, size_t bytes) { return std::fread(to, 1, bytes, stdin) == bytes; }

bool receive(std::string& to) {
  int64_t size;
  return receive(&size, sizeof size) && (to.resize(size), receive(to.data(), size));
}

void send(const std::string& bytes) {
  const int64_t size = bytes.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(bytes.data(), 1, size, stdout);
}

}  // namespace

int main() {
  for (std::string name, threads, packed; receive(name) && receive(threads) && receive(packed);) {
    oe::Argument* arguments = reinterpret_cast<oe::Argument*>(packed.data());
    std::vector<std::string> tensors(packed.size() / sizeof *arguments);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (arguments[i].kind == oe::Argument::kTensor && receive(tensors[i])) arguments[i].data = tensors[i].data();
    }
    oe::Arena arena;
    oe::Call call{arena, std::stoi(threads), [](oe::Call&) {}};
    oe::current_call = &call;
    try {
      oe::Kernel::find(name.c_str())->run(arguments, tensors.size());
      send("");
    } catch (const std::exception& error) {
      send(error.what());
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (arguments[i].kind == oe::Argument::kTensor) send(tensors[i]);
    }
    std::fflush(stdout);
  }
}
