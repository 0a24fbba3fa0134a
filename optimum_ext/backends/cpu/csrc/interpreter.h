// A linked program, and running it. linking.py writes these records, all of whose fields are 64-bit words.
#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace oe {

class Program {
 public:
  // shift + scale * symbols[first] * symbols[second], where symbol 0 is 1. Other records name a size by its index.
  struct Size {
    int64_t shift, scale, first, second;
  };

  struct Buffer {
    enum Storage : int64_t { kGiven, kConstant, kArena, kTile } storage;
    int64_t place;  // by its storage: an index among the given ones, an address, or a cell that it shares with others
    Dtype dtype;
    int64_t count, room;  // sizes: its elements, and those that it takes up. In a tile it holds only some rows
  };

  struct Operand {
    int64_t buffer, is_by_row;
    Argument pattern;  // with sizes in place of an integer, a tensor's offset, its sizes and its strides
  };

  struct Instruction {
    const Kernel* kernel;
    int64_t first, count;  // of its operands
  };

  // Instructions that run together on each tile of rows in turn, or with `tile_rows` of 0 just once.
  struct Loop {
    int64_t first, count, rows, tile_rows;
  };

  Program(const char* name, const int64_t* words);

  // `given` has the address of each input and result.
  void run(const int64_t* symbols, char* const* given);
  // Runs it from another program, with the symbols' values and then a tensor for each given buffer.
  void call(const Argument* arguments, int64_t count);

 private:
  void resolve(const int64_t* symbols);
  void run_loop(const Loop& loop);

  std::string name_;
  int64_t given_count_;
  std::vector<Size> sizes_;
  std::vector<Buffer> buffers_;
  std::vector<Operand> operands_;
  std::vector<Instruction> instructions_;
  std::vector<Loop> loops_;

  // What follows from the symbols. It is cached, since every layer of a step has the same.
  bool is_resolved_ = false;
  std::vector<int64_t> symbols_, values_;
  std::vector<int64_t> starts_;  // of each buffer in the arena or in a tile, in bytes
  int64_t arena_bytes_ = 0, tile_bytes_ = 0;
  std::vector<Argument> arguments_;
  std::vector<int64_t> offsets_;  // of each operand from its buffer's base, in bytes
  std::vector<char*> bases_;
};

}  // namespace oe
