// The state of a running kernel, and what an instruction is to it.
#pragma once
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>

#include "ptx.h"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr u8 POISON = 0xFF;  // NaN in every float type
constexpr int TMEM_LANES = 128, TMEM_COLUMNS = 512;

using Register = std::array<u64, LANES>;
using Job = std::function<void()>;

// Asynchronous operations. Each happens as late as it may: when its group is waited for.
struct Groups {
  std::vector<Job> open;
  std::deque<std::vector<Job>> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }
  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (Job& job : committed.front()) job();
  }
};

struct MBarrier {
  int expected, pending, bytes = 0;
  bool phase = false;

  void arrive(int count);
  void add_bytes(int count);
};

struct NamedBarrier {
  u32 arrived = 0, expected = 0;  // threads; 0 expects all that have not exited
  u64 generation = 0;
};

struct Block;

struct Warp {
  struct Path {
    size_t pc;
    u32 lanes;
  };

  Block* block;
  int index;
  std::vector<Register> registers;
  std::vector<Path> paths;  // of the lanes that have not exited
  u32 live;
  int64_t awaited_generation = -1;
  std::array<Groups, LANES> copies, bulk_copies;
  Groups products;

  Register& operator[](int reg) { return registers[reg]; }
  u64 address(const Operand& x, int lane) { return registers[x.registers[0]][lane] + x.offset; }
};

[[noreturn]] void refuse_shared(u32 address, u32 alignment);

struct Block {
  std::vector<Warp> warps;
  std::vector<u8> shared;
  std::vector<u32> tmem;
  u32 tmem_in_use = 0;
  std::map<u32, MBarrier> mbarriers;
  std::array<NamedBarrier, 16> barriers;
  std::deque<Job> signalling;  // asynchronous operations that end at an mbarrier
  bool is_eager;               // whether those happen at once, or when no warp can go on

  u8* shared_bytes(u32 address, u32 size, u32 alignment) {
    if (address & (alignment - 1) || u64(address - SHARED_BASE) + size > shared.size())
      refuse_shared(address, alignment);
    return &shared[address - SHARED_BASE];
  }
  MBarrier& mbarrier(u32 address);
  void start(Job job) { is_eager ? job() : signalling.push_back(std::move(job)); }
  void release_if_complete(NamedBarrier& barrier);
};

// Checks that the bytes lie in one tensor's allocation.
u8* global_bytes(u64 address, u64 size, u32 alignment);

enum class Outcome { DONE, BLOCKED, POLLED };

struct Instruction {
  std::function<Outcome(Warp&, u32 lanes)> run;
  bool is_collective = false;  // it waits until the whole warp has come

  explicit operator bool() const { return bool(run); }
};

// Each gives an empty instruction for a statement that is not of its kind.
Instruction decode_integer(const Statement&);
Instruction decode_float(const Statement&);
Instruction decode_memory(const Statement&);
Instruction decode_bulk_copy(const Statement&);
Instruction decode_sync(const Statement&);
Instruction decode_product(const Statement&);
Instruction decode_tcgen05(const Statement&);

template <class T>
T as(u64 bits) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(u32(bits));
  else if constexpr (std::is_same_v<T, bool>)
    return bits & 1;
  else
    return T(bits);
}

template <class T>
u64 bits_of(T value) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<u32>(value);
  else
    return u64(value);
}

template <class F>
void for_lanes(u32 lanes, F action) {
  if (lanes == ALL_LANES) {
#pragma GCC ivdep
    for (int lane = 0; lane < LANES; lane++) action(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) action(std::countr_zero(lanes));
  }
}

template <class F>
Instruction per_lane(F action) {
  return {[=](Warp& warp, u32 lanes) {
    for (; lanes; lanes &= lanes - 1) action(warp, std::countr_zero(lanes));
    return Outcome::DONE;
  }};
}

template <class F>
Instruction per_warp(F action) {
  return {[=](Warp& warp, u32) { return action(warp), Outcome::DONE; }, true};
}

inline Instruction no_effect() {
  return {[](Warp&, u32) { return Outcome::DONE; }};
}

// Operand 0 becomes a function of the next ones, which have the types `In`.
template <class... In, class F>
Instruction lanewise(const Statement& s, F function) {
  return [&]<size_t... I>(std::index_sequence<I...>) -> Instruction {
    return {[function, to = s.reg(0), from = std::array{s.reg(I + 1)...}](Warp& warp, u32 lanes) {
      u64* result = warp[to].data();
      const u64* sources[] = {warp[from[I]].data()...};
      for_lanes(lanes, [&](int l) { result[l] = bits_of(function(as<In>(sources[I][l])...)); });
      return Outcome::DONE;
    }};
  }(std::index_sequence_for<In...>());
}
