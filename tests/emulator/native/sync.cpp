// Barriers, and what the lanes of a warp tell each other.
#include <algorithm>

#include "machine.h"

void MBarrier::arrive(int count) {
  if ((pending -= count) < 0) throw Fault("an mbarrier has too many arrivals");
  add_bytes(0);
}

void MBarrier::add_bytes(int count) {
  bytes += count;
  if (pending == 0 && bytes == 0) pending = expected, phase = !phase;
}

MBarrier& Block::mbarrier(u32 address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end()) throw Fault("the mbarrier was not initialised");
  return found->second;
}

void Block::release_if_complete(NamedBarrier& barrier) {
  u32 everyone = LANES * std::ranges::count_if(warps, &Warp::live);
  if (barrier.arrived && barrier.arrived == (barrier.expected ?: everyone))
    barrier.arrived = 0, barrier.generation++;
}

namespace {

Instruction named_barrier(const Statement& s) {
  int count = s.operands.size() > 1 ? s.reg(1) : -1;
  auto run = [=, id = s.reg(0), waits = s.has("sync")](Warp& warp, u32) {
    NamedBarrier& barrier = warp.block->barriers.at(u32(warp[id][0]));
    if (warp.awaited_generation < 0) {
      u32 expected = count < 0 ? 0 : warp[count][0];
      if (barrier.arrived && barrier.expected != expected)
        throw Fault("warps disagree on a barrier's count");
      warp.awaited_generation = barrier.generation;
      barrier.expected = expected;
      barrier.arrived += LANES;
      warp.block->release_if_complete(barrier);
    }
    if (waits && u64(warp.awaited_generation) == barrier.generation) return Outcome::BLOCKED;
    warp.awaited_generation = -1;
    return Outcome::DONE;
  };
  return {run, true};
}

Instruction mbarrier(const Statement& s) {
  if (s.has("init"))
    return per_lane([place = s.operands[0], count = s.reg(1)](Warp& warp, int lane) {
      u32 address = warp.address(place, lane);
      warp.block->shared_bytes(address, 8, 8);
      warp.block->mbarriers[address] = {int(warp[count][lane]), int(warp[count][lane])};
    });
  if (s.has("arrive"))
    return per_lane([operands = s.operands, expects = s.has("expect_tx")](Warp& warp, int lane) {
      MBarrier& barrier = warp.block->mbarrier(warp.address(operands[1], lane));
      int number = operands.size() > 2 ? warp[operands[2].registers[0]][lane] : 1;
      if (expects) barrier.add_bytes(number);
      barrier.arrive(expects ? 1 : number);
    });
  if (!s.has("try_wait") || !s.has("parity")) return {};
  return {[to = s.reg(0), place = s.operands[1], parity = s.reg(2)](Warp& warp, u32 lanes) {
    bool is_over = true;
    for_lanes(lanes, [&](int lane) {
      is_over = is_over && warp.block->mbarrier(warp.address(place, lane)).phase !=
                               as<bool>(warp[parity][lane]);
    });
    for_lanes(lanes, [&](int lane) { warp[to][lane] = is_over; });
    return is_over ? Outcome::DONE : Outcome::BLOCKED;
  }};
}

Instruction shuffle(const Statement& s) {
  return per_warp([to = s.operands[0].registers, from = s.reg(1), b = s.reg(2), c = s.reg(3),
                   mode = s.parts[2][0]](Warp& warp) {
    Register source = warp[from];
    for (int lane = 0; lane < LANES; lane++) {
      int n = warp[b][lane] & 31, segment = warp[c][lane] >> 8 & 31;
      int limit = (lane & segment) | (warp[c][lane] & 31 & ~segment);
      int other = mode == 'u'   ? lane - n
                  : mode == 'd' ? lane + n
                  : mode == 'b' ? lane ^ n
                                : (lane & segment) | (n & ~segment);
      bool exists = mode == 'u' ? other >= limit : other <= limit;
      warp[to[0]][lane] = source[exists ? other : lane];
      if (to.size() > 1) warp[to[1]][lane] = exists;
    }
  });
}

Instruction vote(const Statement& s) {
  return per_warp(
      [to = s.reg(0), from = s.operands[1], all = s.has("all"), any = s.has("any")](Warp& warp) {
        u32 ballot = 0;
        for (int lane = 0; lane < LANES; lane++)
          ballot |= u32(as<bool>(warp[from.registers[0]][lane]) != from.is_negated) << lane;
        ballot &= warp.live;
        warp[to].fill(all ? ballot == warp.live : any ? ballot != 0 : ballot);
      });
}

Instruction reduce(const Statement& s) {
  if (s.has("f32")) return {};
  return per_warp(
      [to = s.reg(0), from = s.reg(1), op = s.parts[2], is_signed = s.has("s32")](Warp& warp) {
        auto value = [&](int l) -> int64_t {
          return is_signed ? int64_t(int32_t(warp[from][l])) : u32(warp[from][l]);
        };
        int64_t total = value(std::countr_zero(warp.live));
        for_lanes(warp.live & (warp.live - 1), [&](int lane) {
          int64_t x = value(lane);
          total = op == "min"   ? std::min(total, x)
                  : op == "max" ? std::max(total, x)
                  : op == "add" ? total + x
                  : op == "and" ? total & x
                  : op == "or"  ? total | x
                                : total ^ x;
        });
        warp[to].fill(total);
      });
}

}  // namespace

Instruction decode_sync(const Statement& s) {
  auto& op = s.parts[0];
  if (op == "bar" && s.has("warp")) return per_warp([](Warp&) {});
  if ((op == "bar" || op == "barrier") && !s.has("red") && !s.has("cluster"))
    return named_barrier(s);
  if (op == "mbarrier") return mbarrier(s);
  if (op == "trap") return per_lane([](Warp&, int) { throw Fault("the kernel traps"); });
  if (op == "shfl") return shuffle(s);
  if (op == "vote") return vote(s);
  if (op == "redux") return reduce(s);
  if (op == "elect")
    return per_warp([is_chosen = s.operands[0].registers.back()](Warp& warp) {
      warp[is_chosen].fill(0);
      warp[is_chosen][std::countr_zero(warp.live)] = 1;
    });
  for (auto name : {"fence", "membar", "griddepcontrol", "setmaxnreg", "pmevent", "nanosleep"})
    if (op == name) return no_effect();
  return {};
}
