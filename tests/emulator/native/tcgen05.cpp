// Blackwell's tensor memory and its products, as section 9.7.16 of the PTX manual describes them.
#include "matrices.h"

namespace {

u32* cells(Block& block, u32 address, u32 lanes, u32 columns) {
  u32 lane = address >> 16, column = address & 0xFFFF;
  if (lane + lanes > TMEM_LANES || column + columns > block.tmem_in_use)
    throw Fault("an address in tensor memory is out of bounds");
  return &block.tmem[lane * TMEM_COLUMNS + column];
}

Instruction allocate(const Statement& s) {
  return per_warp([slot = s.operands[0], columns = s.reg(1)](Warp& warp) {
    Block& block = *warp.block;
    block.tmem.resize(TMEM_LANES * TMEM_COLUMNS, ~0u);
    memcpy(block.shared_bytes(warp.address(slot, 0), 4, 4), &block.tmem_in_use, 4);
    if ((block.tmem_in_use += warp[columns][0]) > TMEM_COLUMNS)
      throw Fault("tensor memory is full");
  });
}

Instruction move_fragment(const Statement& s) {
  bool loads = s.has("ld"), by_row = s.has("32x32b");
  int run = s.has("16x256b") ? 2 : 1;  // of adjacent columns in a thread
  if (!by_row && run == 1 && !s.has("16x128b")) return {};
  return per_warp([=, words = s.operands[!loads].registers, place = s.operands[loads]](Warp& warp) {
    u32 address = warp.address(place, 0), lanes = by_row ? 32 : 16;
    if (address >> 21 != u32(warp.index % 4) || (address >> 16) % lanes)
      throw Fault("a warp reaches only its own quarter of tensor memory");
    u32* first = cells(*warp.block, address, lanes, words.size() * LANES / lanes);
    for (size_t i = 0; i < words.size(); i++)
      for (int lane = 0; lane < LANES; lane++) {
        int row = by_row ? lane : lane / 4 + 8 * (i / run % 2);
        int column = by_row ? i : run * (4 * (i / run / 2) + lane % 4) + i % run;
        u32& cell = first[row * TMEM_COLUMNS + column];
        if (loads)
          warp[words[i]][lane] = cell;
        else
          cell = warp[words[i]][lane];
      }
  });
}

// One block's product of 128 rows and 16 terms.
void multiply(Block& block, u32 result, u64 a, bool a_in_tmem, u64 b, u32 shape, bool accumulates) {
  constexpr int DEPTH = 16;
  int columns = 8 * (shape >> 17 & 63);
  Format format = shape >> 7 & 1 ? Format::BF16 : Format::F16;
  if (16 * (shape >> 24 & 31) != TMEM_LANES || (shape >> 4 & 3) != 1 || shape >> 13 & 3)
    throw Fault("not emulated: this instruction descriptor");
  if (columns % 16 || columns > 256) throw Fault("the product has a forbidden number of columns");
  auto read = [&](u64 descriptor, int transpose_bit, int count) {
    u32 swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    return SharedOperand{descriptor, swizzle, format, bool(shape >> transpose_bit & 1)}.read(
        block, 0, count);
  };
  std::vector<float> left(DEPTH * TMEM_LANES), right = read(b, 16, columns);
  if (a_in_tmem) {
    const u32* words = cells(block, a, TMEM_LANES, DEPTH / 2);
    for (int term = 0; term < DEPTH; term++)
      for (int row = 0; row < TMEM_LANES; row++)
        left[term * TMEM_LANES + row] =
            widen(format, words[row * TMEM_COLUMNS + term / 2] >> 16 * (term % 2));
  } else {
    left = read(a, 15, TMEM_LANES);
  }
  float* sums = reinterpret_cast<float*>(cells(block, result, TMEM_LANES, columns));
  for (int row = 0; row < TMEM_LANES && !accumulates; row++)
    std::fill_n(sums + row * TMEM_COLUMNS, columns, 0.f);
  multiply_add(sums, TMEM_COLUMNS, left.data(), right.data(), TMEM_LANES, columns, DEPTH);
}

}  // namespace

Instruction decode_tcgen05(const Statement& s) {
  if (s.parts[0] != "tcgen05" || s.has("cta_group::2")) return {};
  if (s.has("alloc")) return allocate(s);
  if (s.has("dealloc"))
    return per_warp(
        [columns = s.reg(1)](Warp& warp) { warp.block->tmem_in_use -= warp[columns][0]; });
  if (s.has("ld") || s.has("st")) return move_fragment(s);
  if (s.has("mma") && s.has("kind::f16"))
    return per_lane([operands = s.operands](Warp& warp, int lane) {
      auto value = [&](const Operand& x) { return warp.address(x, lane); };
      warp.block->start(std::bind(multiply, std::ref(*warp.block), value(operands[0]),
                                  value(operands[1]), operands[1].is_address, value(operands[2]),
                                  value(operands[3]), as<bool>(value(operands.back()))));
    });
  if (s.has("commit"))
    return per_lane([place = s.operands[0]](Warp& warp, int lane) {
      warp.block->start(
          [&barrier = warp.block->mbarrier(warp.address(place, lane))] { barrier.arrive(1); });
    });
  bool only_orders =
      s.has_prefix("fence") || s.has_prefix("wait") || s.has("relinquish_alloc_permit");
  return only_orders ? no_effect() : Instruction{};
}
