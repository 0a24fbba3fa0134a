// The library's entry points, and its ways back into Python. It links to neither Python nor torch.
#include <time.h>
#include <unistd.h>

#include <exception>

#include "interpreter.h"
#include "threads.h"

namespace oe {
namespace {

// Functions of Python's C API, in the order in which kernels.py gives them.
struct Python {
  void* (*save_thread)();
  void (*restore_thread)(void*);
  int (*check_signals)();
  void* (*call_function)(void* callable, const char* format, ...);
  void (*release)(void* object);
} python;

// At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack. The pool may still be working on
// that stack, so the thread waits for the process to end instead.
void take_gil(void* state) try { python.restore_thread(state); } catch (...) {
  while (true) pause();
}

// A Python exception is set, which ctypes raises once the call returns.
struct Raised {};

constexpr int64_t kPollMilliseconds = 200;

int64_t milliseconds() {
  timespec now;
#if defined(CLOCK_MONOTONIC_COARSE)
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// A call from Python. While it lives, the GIL is released.
class PythonCall : public Call {
 public:
  PythonCall(Arena& arena, int64_t threads)
      : Call{arena, threads, check_signals}, outer_(std::exchange(current_call, this)), state_(python.save_thread()) {}
  ~PythonCall() {
    take_gil(state_);
    current_call = outer_;
  }

  // Runs `body` with the GIL held. It returns whether Python has raised an exception.
  template <class Body>
  static void with_gil(Body body) {
    PythonCall& call = static_cast<PythonCall&>(*current_call);
    take_gil(call.state_);
    const bool has_raised = body();
    call.state_ = python.save_thread();
    if (has_raised) throw Raised{};
  }

 private:
  // Runs Python's signal handlers now and then, so that Ctrl-C ends a long step.
  static void check_signals(Call& call) {
    int64_t& due = static_cast<PythonCall&>(call).due_;
    if (const int64_t now = milliseconds(); now >= due) {
      due = now + kPollMilliseconds;
      with_gil([] { return python.check_signals() != 0; });
    }
  }

  Call* outer_;
  void* state_;
  int64_t due_ = milliseconds() + kPollMilliseconds;
};

// Returns null, or the message of the error that ended `body`.
template <class Body>
const char* guarded(Arena& arena, int64_t threads, Body body) {
  static thread_local std::string message;
  const PythonCall call(arena, threads);
  try {
    body();
  } catch (const Raised&) {
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
  return nullptr;
}

// The first argument is a Python function, which is given the address and the number of the others.
const Kernel callback_kernel("callback", [](const Argument* arguments, int64_t count) {
  PythonCall::with_gil([&] {
    void* result = python.call_function(arguments[0].data, "LL", (long long)(arguments + 1), (long long)(count - 1));
    if (result) python.release(result);
    return !result;
  });
});

}  // namespace

OE_EXPORT void oe_use_python(const Python* functions) { python = *functions; }
OE_EXPORT int64_t oe_lanes() { return kLanes; }
OE_EXPORT const Kernel* oe_find_kernel(const char* name) { return Kernel::find(name); }

OE_EXPORT Arena* oe_new_arena() { return new Arena; }
OE_EXPORT void oe_delete_arena(Arena* arena) { delete arena; }
OE_EXPORT Program* oe_new_program(const char* name, const int64_t* words) { return new Program(name, words); }
OE_EXPORT void oe_delete_program(Program* program) { delete program; }

OE_EXPORT const char* oe_run_kernel(const Kernel* kernel, int64_t threads, const Argument* arguments, int64_t count) {
  Arena arena;
  return guarded(arena, threads, [&] { kernel->run(arguments, count); });
}

// `words` holds the symbols' values, and then the address of each input and result.
OE_EXPORT const char* oe_run_program(Program* program, Arena* arena, int64_t threads, const int64_t* words,
                                     int64_t symbols) {
  if (arena->is_in_use()) return "A step can't start in the middle of another, as from a signal handler.";
  return guarded(*arena, threads, [&] { program->run(words, reinterpret_cast<char* const*>(words + symbols)); });
}

}  // namespace oe
