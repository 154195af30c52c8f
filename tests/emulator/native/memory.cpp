// Loads, stores, atomics and cp.async.
#include <algorithm>

#include "machine.h"

void refuse_shared(u32 address, u32 alignment) {
  auto why =
      address % alignment ? "not a multiple of " + std::to_string(alignment) : "out of bounds";
  throw Fault("the shared address " + std::to_string(address) + " is " + why);
}

namespace {

// A function that gives the bytes which an operand names in a lane.
auto locator(const Statement& s, int operand, u32 size) {
  bool is_shared = s.has_prefix("shared"), is_parameter = s.has_prefix("param");
  return [=, place = s.operands[operand]](Warp& warp, int lane) {
    u64 address = warp.address(place, lane);
    if (is_parameter) return reinterpret_cast<u8*>(address);
    return is_shared ? warp.block->shared_bytes(address, size, size)
                     : global_bytes(address, size, size);
  };
}

u32 element_bytes(const Statement& s) { return std::stoi(s.type().substr(1)) / 8; }

Instruction load(const Statement& s) {
  auto to = s.operands[0].registers;
  u32 size = element_bytes(s), sign_shift = s.type()[0] == 's' ? 64 - 8 * size : 0;
  auto instruction = per_lane([=, locate = locator(s, 1, size * to.size())](Warp& warp, int lane) {
    const u8* bytes = locate(warp, lane);
    for (int reg : to) {
      u64 value = 0;
      size == 4 ? memcpy(&value, bytes, 4) : memcpy(&value, bytes, size);
      warp[reg][lane] = int64_t(value << sign_shift) >> sign_shift;
      bytes += size;
    }
  });
  if (!s.has("acquire") && !s.has("volatile") && !s.has("relaxed")) return instruction;
  return {[=](Warp& warp, u32 lanes) { return instruction.run(warp, lanes), Outcome::POLLED; }};
}

Instruction store(const Statement& s) {
  auto from = s.operands[1].registers;
  u32 size = element_bytes(s);
  return per_lane([=, locate = locator(s, 0, size * from.size())](Warp& warp, int lane) {
    u8* bytes = locate(warp, lane);
    for (size_t i = 0; i < from.size(); i++) memcpy(bytes + size * i, &warp[from[i]][lane], size);
  });
}

Instruction atomic_add(const Statement& s) {
  int returns = s.parts[0] == "atom";
  auto terms = s.operands[returns + 1].registers;
  if (!s.has("add") || element_bytes(s) != 4) return {};
  return per_lane([=, locate = locator(s, returns, 4 * terms.size()), is_float = s.has("f32"),
                   to = s.operands[0].registers](Warp& warp, int lane) {
    u32* sums = reinterpret_cast<u32*>(locate(warp, lane));
    for (size_t i = 0; i < terms.size(); i++) {
      u32 old = sums[i], term = warp[terms[i]][lane];
      sums[i] = is_float ? bits_of(as<float>(old) + as<float>(term)) : old + term;
      if (returns) warp[to[i]][lane] = old;
    }
  });
}

// An 8 x 8 matrix of 16-bit values is a word in each lane. These are the places of its halves.
std::array<int, 2> place_in_matrix(int lane, int half, bool transposed) {
  int row = lane / 4, column = 2 * (lane % 4) + half;
  return transposed ? std::array{column, row} : std::array{row, column};
}

Instruction move_matrices(const Statement& s) {
  bool loads = s.parts[0] == "ldmatrix", transposed = s.has("trans");
  return per_warp([=, words = s.operands[!loads].registers, place = s.operands[loads]](Warp& warp) {
    u16* rows[LANES];
    for (size_t i = 0; i < 8 * words.size(); i++)
      rows[i] = reinterpret_cast<u16*>(warp.block->shared_bytes(warp.address(place, i), 16, 16));
    for (size_t matrix = 0; matrix < words.size(); matrix++) {
      u64* lanes = warp[words[matrix]].data();
#pragma GCC unroll 32
      for (int lane = 0; lane < LANES; lane++) {
        auto value = [&](int half) -> u16& {
          auto [row, column] = place_in_matrix(lane, half, transposed);
          return rows[8 * matrix + row][column];
        };
        if (loads)
          lanes[lane] = value(0) | u32(value(1)) << 16;
        else
          value(0) = lanes[lane], value(1) = lanes[lane] >> 16;
      }
    }
  });
}

Instruction transpose_matrix(const Statement& s) {
  return per_warp([to = s.reg(0), from = s.reg(1)](Warp& warp) {
    Register source = warp[from];
    for (int lane = 0; lane < LANES; lane++) {
      auto value = [&](int half) -> u32 {
        auto [row, column] = place_in_matrix(lane, half, true);
        return u16(source[4 * row + column / 2] >> 16 * (column % 2));
      };
      warp[to][lane] = value(0) | value(1) << 16;
    }
  });
}

// The target is poisoned at once, which shows if another warp is still reading it.
Instruction copy_async(const Statement& s) {
  bool has_source_size = s.operands.size() - s.has("L2::cache_hint") > 3;
  return per_lane([to = s.operands[0], from = s.operands[1], size_in = s.reg(2),
                   read_in = s.reg(2 + has_source_size)](Warp& warp, int lane) {
    u32 size = warp[size_in][lane], read = warp[read_in][lane];
    if (read > size) throw Fault("the source size exceeds the size");
    u8* target = warp.block->shared_bytes(warp.address(to, lane), size, size);
    const u8* source = read ? global_bytes(warp.address(from, lane), read, size) : nullptr;
    memset(target, POISON, size);
    warp.copies[lane].open.push_back(
        [=] { std::fill(std::copy_n(source, read, target), target + size, 0); });
  });
}

Instruction arrive_after_copies(const Statement& s) {
  return per_lane([place = s.operands[0], counts_itself = !s.has("noinc")](Warp& warp, int lane) {
    MBarrier& barrier = warp.block->mbarrier(warp.address(place, lane));
    barrier.pending += counts_itself;
    warp.copies[lane].commit();
    warp.block->start([&barrier, copies = std::exchange(warp.copies[lane], {})]() mutable {
      copies.wait(0);
      barrier.arrive(1);
    });
  });
}

}  // namespace

Instruction decode_memory(const Statement& s) {
  auto& op = s.parts[0];
  if (op == "ld") return load(s);
  if (op == "st") return store(s);
  if (op == "atom" || op == "red") return atomic_add(s);
  if (op == "ldmatrix" || op == "stmatrix") return move_matrices(s);
  if (op == "movmatrix") return transpose_matrix(s);
  if (s.has("prefetch") || op == "createpolicy") return no_effect();
  if (op != "cp" || s.has("bulk")) return {};
  if (s.has("mbarrier")) return arrive_after_copies(s);
  if (s.has("commit_group"))
    return per_lane([](Warp& warp, int lane) { warp.copies[lane].commit(); });
  if (s.has("wait_group"))
    return per_lane([pending = s.reg(0)](Warp& warp, int lane) {
      warp.copies[lane].wait(warp[pending][lane]);
    });
  return s.has("global") ? copy_async(s) : Instruction{};
}
