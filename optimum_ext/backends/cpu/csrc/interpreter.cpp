#include "interpreter.h"

#include <stdexcept>

#include "threads.h"

namespace oe {
namespace {

constexpr int64_t kLargest = int64_t(1) << 48;  // of any size or offset, so that sums of them can't overflow
constexpr int64_t kMostInLoop = 8;              // arguments of a kernel that runs on tiles
constexpr int64_t kMostSymbols = 16;

int64_t product(int64_t a, int64_t b) {
  int64_t result;
  require(!__builtin_mul_overflow(a, b, &result) && result > -kLargest && result < kLargest, "a size", "is too large");
  return result;
}

template <class Record>
std::vector<Record> read_records(const int64_t*& words) {
  std::vector<Record> records(*words++);
  std::copy_n(reinterpret_cast<const Record*>(words), records.size(), records.data());
  words += records.size() * sizeof(Record) / sizeof *words;
  return records;
}

// An error that already names the program in which it arose.
struct ProgramError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

const Kernel call_kernel("call", [](const Argument* arguments, int64_t count) {
  reinterpret_cast<Program*>(arguments[0].integer)->call(arguments + 1, count - 1);
});

}  // namespace

Program::Program(const char* name, const int64_t* words) : name_(name) {
  symbols_.resize(1 + *words++, 1);
  require(symbols_.size() <= kMostSymbols, "the program", "has too many symbols");
  given_count_ = *words++;
  sizes_ = read_records<Size>(words);
  buffers_ = read_records<Buffer>(words);
  operands_ = read_records<Operand>(words);
  instructions_ = read_records<Instruction>(words);
  loops_ = read_records<Loop>(words);
  values_.resize(sizes_.size());
  starts_.resize(buffers_.size()), bases_.resize(buffers_.size());
  arguments_.resize(operands_.size()), offsets_.resize(operands_.size());
}

// Works out every size, places the buffers, and holds each operand to the bounds of its buffer.
void Program::resolve(const int64_t* symbols) {
  if (is_resolved_ && std::equal(symbols_.begin() + 1, symbols_.end(), symbols)) return;
  is_resolved_ = false;
  std::copy_n(symbols, symbols_.size() - 1, symbols_.begin() + 1);
  for (size_t i = 0; i < sizes_.size(); ++i) {
    const auto [shift, scale, first, second] = sizes_[i];
    values_[i] = scale ? product(shift, 1) + product(scale, product(symbols_[first], symbols_[second])) : shift;
  }

  for (const auto& [storage, total] : {std::pair{Buffer::kArena, &arena_bytes_}, {Buffer::kTile, &tile_bytes_}}) {
    std::vector<int64_t> cells(buffers_.size() + 1);  // each one's bytes, and then where it starts
    for (const Buffer& buffer : buffers_) {
      if (buffer.storage != storage) continue;
      const int64_t bytes = round_up(product(values_[buffer.room], item_size(buffer.dtype)), 64);
      cells[buffer.place + 1] = std::max(cells[buffer.place + 1], bytes);
    }
    for (size_t i = 1; i < cells.size(); ++i) cells[i] = product(cells[i] + cells[i - 1], 1);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      if (buffers_[i].storage == storage) starts_[i] = cells[buffers_[i].place];
    }
    *total = cells.back();
  }

  for (size_t i = 0; i < operands_.size(); ++i) {
    Argument& argument = arguments_[i] = operands_[i].pattern;
    if (argument.kind == Argument::kInteger) argument.integer = values_[argument.integer];
    if (argument.kind != Argument::kTensor) continue;
    const int64_t offset = product(values_[argument.integer], 1);
    int64_t last = offset, elements = 1;
    for (int64_t axis = 0; axis < argument.rank; ++axis) {
      const int64_t size = argument.sizes[axis] = values_[argument.sizes[axis]];
      const int64_t stride = argument.strides[axis] = product(values_[argument.strides[axis]], 1);
      require(size > 0 && stride >= 0, "an operand", "is empty or runs backwards");
      last += product(size - 1, stride), elements = product(elements, size);
    }
    require(offset >= 0 && last < values_[buffers_[operands_[i].buffer].count], "an operand", "leaves its buffer");
    offsets_[i] = offset * item_size(argument.dtype);
  }
  is_resolved_ = true;
}

void Program::run(const int64_t* symbols, char* const* given) try {
  resolve(symbols);
  const Allocation arena(arena_bytes_);
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    if (buffer.storage == Buffer::kGiven) bases_[i] = given[buffer.place];
    if (buffer.storage == Buffer::kConstant) bases_[i] = reinterpret_cast<char*>(buffer.place);
    if (buffer.storage == Buffer::kArena) bases_[i] = arena.data + starts_[i];
  }
  for (const Loop& loop : loops_) run_loop(loop);
} catch (const std::invalid_argument& error) {
  throw ProgramError("The " + name_ + " graph failed: " + error.what() + ".");
}

void Program::call(const Argument* arguments, int64_t count) {
  const int64_t symbol_count = symbols_.size() - 1;
  require(count == symbol_count + given_count_, "the number of arguments", "is wrong");
  int64_t symbols[kMostSymbols];
  for (int64_t i = 0; i < symbol_count; ++i) symbols[i] = arguments[i].integer;
  std::vector<char*> given(given_count_);
  for (int64_t i = 0; i < given_count_; ++i) given[i] = arguments[symbol_count + i].data;
  run(symbols, given.data());
}

void Program::run_loop(const Loop& loop) {
  const Instruction *begin = &instructions_[loop.first], *end = begin + loop.count;
  if (!loop.tile_rows) {
    for (const Instruction* instruction = begin; instruction < end; ++instruction) {
      for (int64_t i = instruction->first; i < instruction->first + instruction->count; ++i) {
        if (arguments_[i].kind == Argument::kTensor) arguments_[i].data = bases_[operands_[i].buffer] + offsets_[i];
      }
      instruction->kernel->run(&arguments_[instruction->first], instruction->count);
    }
    return;
  }
  const int64_t rows = values_[loop.rows];
  const Scratch scratch(tile_bytes_);
  for_each_item(ceil_div(rows, loop.tile_rows), [&](int64_t tile) {
    const int64_t first_row = tile * loop.tile_rows;
    char* const tile_memory = reinterpret_cast<char*>(scratch.mine());
    for (const Instruction* instruction = begin; instruction < end; ++instruction) {
      Argument sliced[kMostInLoop];
      require(instruction->count <= kMostInLoop, "the number of arguments", "is wrong");
      for (int64_t i = 0, at = instruction->first; i < instruction->count; ++i, ++at) {
        Argument& argument = sliced[i] = arguments_[at];
        if (argument.kind != Argument::kTensor) continue;
        const int64_t buffer = operands_[at].buffer;
        const bool is_in_tile = buffers_[buffer].storage == Buffer::kTile;
        argument.data = (is_in_tile ? tile_memory + starts_[buffer] : bases_[buffer]) + offsets_[at];
        if (!operands_[at].is_by_row) continue;
        argument.sizes[0] = std::min(loop.tile_rows, rows - first_row);
        if (!is_in_tile) argument.data += first_row * argument.strides[0] * item_size(argument.dtype);
      }
      instruction->kernel->run(sliced, instruction->count);
    }
  });
}

}  // namespace oe
