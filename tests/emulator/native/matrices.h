// What the three generations of tensor cores share.
#pragma once
#include "formats.h"

// An operand in shared memory. Sections 9.7.15.5.1.2 and 9.7.16.3.3 of the PTX manual.
struct SharedOperand {
  u64 descriptor;
  u32 swizzle_bytes;  // 16 for none
  Format format;
  bool is_transposed;

  // The values of 32 bytes of terms, as [term][kept index].
  std::vector<float> read(Block& block, int first, int count) const;
  // Changes with any of those values.
  u64 digest(Block& block, int first, int count) const;
};

// sums[rows][columns] += left[depth][rows] transposed, times right[depth][columns].
void multiply_add(float* sums, int row_stride, const float* left, const float* right, int rows,
                  int columns, int depth);
