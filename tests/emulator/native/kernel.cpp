// Schedules blocks, warps and the diverged lanes of a warp.
#include "kernel.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace {

constexpr int MOST_IDLE_ROUNDS = 1000;

std::mt19937 chance;

Instruction decode(const Statement& s) {
  for (auto decoder : {decode_integer, decode_memory, decode_bulk_copy, decode_sync, decode_product,
                       decode_tcgen05, decode_float})
    if (auto instruction = decoder(s)) return instruction;
  throw Fault("not emulated: " + s.text);
}

void retire(Warp& warp, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    if (!warp.bulk_copies[lane].open.empty() ||
        std::ranges::any_of(warp.bulk_copies[lane].committed, std::ranges::size))
      throw Fault("a thread exits while a bulk copy may still read shared memory");
  });
  warp.live &= ~lanes;
  for (NamedBarrier& barrier : warp.block->barriers) warp.block->release_if_complete(barrier);
}

// Lanes that are behind go first, so that they meet the others again.
void reconverge(std::vector<Warp::Path>& paths) {
  std::ranges::sort(paths, {}, &Warp::Path::pc);
  for (size_t i = 1; i < paths.size(); i++)
    if (paths[i].pc == paths[i - 1].pc) paths[i].lanes |= std::exchange(paths[i - 1].lanes, 0);
  std::erase_if(paths, [](auto& path) { return path.lanes == 0; });
}

}  // namespace

Kernel::Kernel(Function parsed) : function(std::move(parsed)) {
  for (auto& parameter : function.parameters)
    if (function.registers.contains(parameter.name))
      function.constants[function.registers[parameter.name]] = u64(parameters + parameter.offset);
  for (auto& s : function.statements) {
    bool leaves = s.parts[0] == "ret" || s.parts[0] == "exit";
    code.push_back(leaves || !s.label.empty() ? Instruction{} : decode(s));
    targets.push_back(s.label.empty() ? SIZE_MAX : function.labels.at(s.label));
  }
}

void Kernel::begin(Block& block, u64 number, Extent grid, Extent threads, u32 shared_bytes) {
  block = {.warps = std::move(block.warps), .is_eager = bool(chance() & 1)};
  block.shared.assign(shared_bytes, POISON);
  block.warps.resize((threads.size() + LANES - 1) / LANES);
  Register poison;
  poison.fill(~0ull);
  for (int index = 0; Warp& warp : block.warps) {
    warp = {.block = &block, .index = index++, .registers = std::move(warp.registers)};
    warp.registers.resize(function.registers.size(), poison);
    warp.live = ALL_LANES >> std::max<int64_t>(0, LANES * index - threads.size());
    warp.paths = {{0, warp.live}};
    for (auto [reg, value] : function.constants) warp[reg].fill(value);
    auto set = [&](const std::string& name, auto value) {
      if (auto found = function.registers.find(name); found != function.registers.end())
        for (int lane = 0; lane < LANES; lane++)
          warp[found->second][lane] = value(LANES * warp.index + lane);
    };
    auto set_axes = [&](const std::string& name, Extent extent, auto place) {
      u64 below = 1;
      for (auto [axis, size] : {std::pair{".x", extent.x}, {".y", extent.y}, {".z", extent.z}}) {
        set("%n" + name + axis, [&](int) { return size; });
        set("%" + name + axis, [&](int thread) { return place(thread) / below % size; });
        below *= size;
      }
    };
    set_axes("tid", threads, std::identity());
    set_axes("ctaid", grid, [&](int) { return number; });
    set("%laneid", [](int thread) { return thread % LANES; });
  }
}

Outcome Kernel::execute(Warp& warp, size_t index) {
  auto [pc, lanes] = warp.paths[index];
  const Operand& guard = function.statements[pc].guard;
  u32 chosen = lanes;
  if (!guard.registers.empty()) {
    u32 holds = 0;
    for (int lane = 0; lane < LANES; lane++)
      holds |= u32(warp[guard.registers[0]][lane] & 1) << lane;
    chosen &= guard.is_negated ? ~holds : holds;
  }
  Outcome outcome = Outcome::DONE;
  if (chosen && code[pc]) {
    if (code[pc].is_collective && chosen != warp.live) return Outcome::BLOCKED;
    if ((outcome = code[pc].run(warp, chosen)) == Outcome::BLOCKED) return outcome;
  }
  warp.paths[index].pc++;
  if (chosen && !code[pc]) {
    warp.paths[index].lanes &= ~chosen;
    if (targets[pc] == SIZE_MAX)
      retire(warp, chosen);
    else
      warp.paths.push_back({targets[pc], chosen});
  }
  if (warp.paths.size() > 1 || !warp.live) reconverge(warp.paths);
  return outcome;
}

// A warp runs until it must wait, which gives a missing barrier the best chance to show.
bool Kernel::take_turn(Warp& warp) {
  bool has_moved = false;
  try {
    for (size_t path = 0; path < warp.paths.size();) {
      Outcome outcome = execute(warp, path);
      if (outcome == Outcome::POLLED) return false;
      has_moved |= outcome == Outcome::DONE;
      path = outcome == Outcome::DONE ? 0 : path + 1;
    }
  } catch (const Fault& fault) {
    throw Fault(fault.what() + where(warp));
  }
  return has_moved;
}

std::string Kernel::where(const Warp& warp) const {
  std::string text;
  for (auto& path : warp.paths)
    text += "\n  warp " + std::to_string(warp.index) + ", statement " + std::to_string(path.pc) +
            ": " + function.statements[path.pc].text.substr(0, 120);
  return text;
}

void Kernel::launch(Extent grid, Extent threads, u32 shared_bytes, void** arguments, int resident) {
  if (grid.size() == 0 || grid.x >> 31 || std::max(grid.y, grid.z) > 65535 || threads.size() > 1024)
    throw Fault("the grid or the block has a forbidden size");
  for (auto& parameter : function.parameters)
    memcpy(parameters + parameter.offset, *arguments++, parameter.size);
  std::vector<Block> blocks(std::min<u64>(resident, grid.size()));
  std::vector<int> order((threads.size() + LANES - 1) / LANES);
  std::iota(order.begin(), order.end(), 0);
  auto is_running = [](Block& block) { return std::ranges::any_of(block.warps, &Warp::live); };
  u64 started = 0;
  for (int idle = 0; started < grid.size() || std::ranges::any_of(blocks, is_running); idle++) {
    for (Block& block : blocks) {
      if (!is_running(block)) {
        if (started == grid.size()) continue;
        begin(block, started++, grid, threads, shared_bytes);
      }
      bool has_moved = false;
      std::ranges::shuffle(order, chance);
      // Some sit a round out, so that the others get as far ahead as their barriers allow.
      for (int index : order) has_moved |= chance() % 4 && take_turn(block.warps[index]);
      if (!has_moved && !block.signalling.empty()) {
        block.signalling.front()();
        block.signalling.pop_front();
        has_moved = true;
      }
      if (has_moved) idle = 0;
      if (!is_running(block) && block.tmem_in_use)
        throw Fault("a block exits with tensor memory allocated");
    }
    if (idle > MOST_IDLE_ROUNDS) {
      std::string text = "deadlock";
      for (Warp& warp : std::ranges::find_if(blocks, is_running)->warps) text += where(warp);
      throw Fault(text);
    }
  }
}
