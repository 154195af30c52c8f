// A function of a PTX module, ready to run.
#pragma once
#include "machine.h"

struct Extent {
  u32 x, y, z;
  u64 size() const { return u64(x) * y * z; }
};

class Kernel {
 public:
  explicit Kernel(Function function);
  // Runs the grid to its end, with `resident` blocks at a time.
  void launch(Extent grid, Extent threads, u32 shared_bytes, void** arguments, int resident);

 private:
  void begin(Block& block, u64 number, Extent grid, Extent threads, u32 shared_bytes);
  bool take_turn(Warp& warp);
  Outcome execute(Warp& warp, size_t path);
  std::string where(const Warp& warp) const;

  Function function;
  std::vector<Instruction> code;
  std::vector<size_t> targets;  // of the branches
  alignas(128) u8 parameters[4096];
};
