// mma.sync and wgmma.
#include "matrices.h"

namespace {

constexpr int ROWS = 16;  // of a warp

// Unpacks words of a left or right operand to [term][kept index].
template <int COUNT>
void unpack(Warp& warp, const std::vector<int>& words, Format any_format, float* values) {
  with_format(any_format, [&](auto format) {
    constexpr int WIDTH = width_of(format), IN_WORD = 32 / WIDTH, DOWN = COUNT / 8;
    for (size_t word = 0; word < words.size(); word++) {
      float* __restrict quarter = values + 4 * IN_WORD * (word / DOWN) * COUNT + 8 * (word % DOWN);
      const u64* bits = warp[words[word]].data();
#pragma GCC unroll 32
      for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < IN_WORD; i++)
          quarter[(IN_WORD * (lane % 4) + i) * COUNT + lane / 4] =
              widen(format, bits[lane] >> WIDTH * i);
    }
  });
}

// Calls `use(bits, sum)` for each value of a result, which `sums` holds as [row][column].
template <class F>
void for_results(Warp& warp, const std::vector<int>& values, float* sums, F use) {
  int columns = 2 * values.size();
  for (size_t i = 0; i < values.size(); i++) {
    float* first = sums + 8 * (i / 2 % 2) * columns + 8 * (i / 4) + i % 2;
    u64* bits = warp[values[i]].data();
#pragma GCC unroll 32
    for (int lane = 0; lane < LANES; lane++)
      use(bits[lane], first[lane / 4 * columns + 2 * (lane % 4)]);
  }
}

constexpr auto READ = [](u64& bits, float& sum) { sum = as<float>(bits); };
constexpr auto WRITE = [](u64& bits, float& sum) { bits = bits_of(sum); };

Instruction mma(const Statement& s) {
  if (!s.has_prefix("m16n8k") || s.type() != "f32") return {};
  Format format = format_of(s.parts[s.parts.size() - 2]);
  int depth = std::stoi(s.parts[3].substr(6));
  return per_warp([=, operands = s.operands](Warp& warp) {
    float left[32 * ROWS], right[32 * 8], sums[ROWS * 8];
    unpack<ROWS>(warp, operands[1].registers, format, left);
    unpack<8>(warp, operands[2].registers, format, right);
    for_results(warp, operands[3].registers, &sums[0], READ);
    multiply_add(sums, 8, left, right, ROWS, 8, depth);
    for_results(warp, operands[0].registers, &sums[0], WRITE);
  });
}

// PTX moves results that are still in flight, and leaves it to ptxas to drop those moves. So a
// product happens at once, and its wait only checks that the operands have stayed in shared memory.
Instruction wgmma(const Statement& s) {
  Format format = format_of(s.type());
  return per_warp([=, operands = s.operands](Warp& warp) {
    auto number = [&](size_t i) { return warp[operands[i].registers[0]][0]; };
    auto from_shared = [&](int operand, bool is_transposed, int first, int count) {
      u64 descriptor = number(operand);
      SharedOperand x{descriptor, descriptor >> 62 ? 256u >> (descriptor >> 62) : 16, format,
                      is_transposed};
      warp.products.open.push_back(
          [=, &block = *warp.block, digest = x.digest(*warp.block, first, count)] {
            if (x.digest(block, first, count) != digest)
              throw Fault("an operand of a running wgmma was overwritten");
          });
      return x.read(*warp.block, first, count);
    };
    auto& result = operands[0].registers;
    int columns = 2 * result.size(), depth = 256 / width_of(format);
    std::vector<float> left(depth * ROWS), sums(ROWS * columns);
    if (operands[1].registers.size() > 1)
      unpack<ROWS>(warp, operands[1].registers, format, left.data());
    else
      left = from_shared(1, operands.size() > 7 && number(6), ROWS * (warp.index % 4), ROWS);
    auto right = from_shared(2, operands.size() > 6 && number(operands.size() - 1), 0, columns);
    if (number(4) != 1 || number(5) != 1) throw Fault("not emulated: a negated operand");
    if (as<bool>(number(3))) for_results(warp, result, &sums[0], READ);
    multiply_add(sums.data(), columns, left.data(), right.data(), ROWS, columns, depth);
    for_results(warp, result, &sums[0], WRITE);
  });
}

}  // namespace

Instruction decode_product(const Statement& s) {
  if (s.parts[0] == "mma") return mma(s);
  if (s.parts[0] != "wgmma") return {};
  if (s.has("fence")) return per_warp([](Warp&) {});
  if (s.has("commit_group")) return per_warp([](Warp& warp) { warp.products.commit(); });
  if (s.has("wait_group"))
    return per_warp([pending = s.reg(0)](Warp& warp) { warp.products.wait(warp[pending][0]); });
  return wgmma(s);
}
