#include "matrices.h"

namespace {

// Calls `use(bytes, kept, term)` for each 16 bytes, which run along the contiguous index.
template <class F>
void for_chunks(const SharedOperand& x, Block& block, int first, int count, F use) {
  auto field = [&](int at) { return u32(x.descriptor >> at & 0x3FFF) << 4; };
  u32 start = field(0), leading = field(16), stride = field(32), row = x.swizzle_bytes;
  auto chunk = [&](u32 at) {
    return block.shared_bytes((start + at) ^ ((start + at) >> 7 & (row / 16 - 1)) << 4, 16, 16);
  };
  if (x.is_transposed) {
    if (row == 16) std::swap(leading, stride);
    for (int term = 0; term < 16; term++)
      for (int kept = first; kept < first + count; kept += 8)
        use(chunk((2 * kept & (row - 1)) + (2 * kept >> std::countr_zero(row)) * leading +
                  term % 8 * row + term / 8 * stride),
            kept - first, term);
  } else {
    for (int kept = first; kept < first + count; kept++)
      for (int half = 0; half < 2; half++)
        use(chunk(kept % 8 * row + kept / 8 * stride + half * (row == 16 ? leading : 16)),
            kept - first, half * 128 / width_of(x.format));
  }
}

}  // namespace

std::vector<float> SharedOperand::read(Block& block, int first, int count) const {
  std::vector<float> values(256 / width_of(format) * count);
  with_format(format, [&](auto format) {
    using Bits = std::conditional_t<width_of(format) == 8, u8, u16>;
    for_chunks(*this, block, first, count,
               [to = values.data(), count, format, step = is_transposed ? 1 : count](
                   const u8* bytes, int kept, int term) {
                 for (size_t i = 0; i < 16 / sizeof(Bits); i++)
                   to[term * count + kept + i * step] =
                       widen(format, reinterpret_cast<const Bits*>(bytes)[i]);
               });
  });
  return values;
}

u64 SharedOperand::digest(Block& block, int first, int count) const {
  u64 sum = 0;
  for_chunks(*this, block, first, count, [&](const u8* bytes, int, int) {
    auto words = reinterpret_cast<const u64*>(bytes);
    sum = 31 * sum + 7 * words[0] + words[1];
  });
  return sum;
}

void multiply_add(float* sums, int row_stride, const float* left, const float* right, int rows,
                  int columns, int depth) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  for (int row = 0; row < rows; row += 8)
    for (int column = 0; column < columns; column += 8) {
      Eight added[8] = {};
      for (int term = 0; term < depth; term++)
        for (int i = 0; i < 8; i++)
          added[i] += left[term * rows + row + i] *
                      *reinterpret_cast<const Eight*>(right + term * columns + column);
      for (int i = 0; i < 8; i++)
        *reinterpret_cast<Eight*>(sums + (row + i) * row_stride + column) += added[i];
    }
}
