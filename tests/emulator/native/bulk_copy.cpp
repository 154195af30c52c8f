// TMA: copies of boxes and of contiguous blocks.
#include <algorithm>

#include "machine.h"

namespace {

// The fields of a tensor map, as the DSL's host code writes them.
struct TensorMap {
  u64 start, strides[5], sizes[5];
  u32 rank, element_bytes, swizzle_bytes, box[5];

  explicit TensorMap(const u32* words) {
    constexpr u32 BYTES_OF_TYPE[16] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2};
    start = words[0] | u64(words[1]) << 32;
    rank = (words[2] >> 4 & 7) + 1;
    strides[0] = element_bytes = BYTES_OF_TYPE[words[2] >> 7 & 15];
    swizzle_bytes = 16 << (words[2] >> 13 & 3);
    for (int i = 0; i < 5; i++) {
      if (i) strides[i] = (words[2 + i] | u64(words[7] >> 4 * (i - 1) & 15) << 32) << 4;
      sizes[i] = u64(words[8 + i]) + 1;
      box[i] = reinterpret_cast<const u8*>(words)[55 + i] + 1;
    }
    if (start % 16 || !element_bytes) throw Fault("the tensor map is not valid");
  }

  u32 box_bytes() const {
    u32 bytes = element_bytes;
    for (u32 i = 0; i < rank; i++) bytes *= box[i];
    return bytes;
  }

  // Calls `move(shared, global, size)` for each 16 bytes of a box, of which `size` are in bounds.
  template <class F>
  void for_chunks(Block& block, u32 address, const std::vector<int32_t>& origin, F move) const {
    if (origin[0] < 0 || origin[0] * element_bytes % 16)
      throw Fault("the box's first column is misaligned");
    for (u32 at = 0; at < box_bytes(); at += 16) {
      u64 source = start, size = 16;
      for (u32 axis = 0, rest = at / element_bytes; axis < rank; rest /= box[axis++]) {
        u64 index = origin[axis] + int64_t(rest % box[axis]);
        if (index >= sizes[axis])
          size = 0;
        else if (axis == 0)
          size = std::min(size, (sizes[0] - index) * element_bytes);
        source += index * strides[axis];
      }
      u32 plain = address + at, swizzled = plain ^ (plain >> 7 & (swizzle_bytes / 16 - 1)) << 4;
      move(block.shared_bytes(swizzled, 16, 16), size ? global_bytes(source, size, 16) : nullptr,
           size);
    }
  }
};

// As after cp.async, the target is poison until the copy ends.
void start_load(Block& block, u8* target, u32 size, u32 barrier, Job copy) {
  memset(target, POISON, size);
  block.start([=, &barrier = block.mbarrier(barrier)] {
    copy();
    barrier.add_bytes(-size);
  });
}

Instruction copy_box(const Statement& s) {
  bool loads = !s.has("bulk_group");
  return per_lane([=, operands = s.operands](Warp& warp, int lane) {
    auto& in_map = operands[loads].registers;
    TensorMap map(reinterpret_cast<const u32*>(warp[in_map[0]][lane]));
    std::vector<int32_t> origin;
    for (size_t i = 1; i < in_map.size(); i++) origin.push_back(warp[in_map[i]][lane]);
    if (origin.size() != map.rank) throw Fault("the tensor map has another rank");
    Block& block = *warp.block;
    u32 address = warp.address(operands[!loads], lane);
    u8* box = block.shared_bytes(address, map.box_bytes(), 128);
    Job copy = [=, &block] {
      map.for_chunks(block, address, origin, [&](u8* shared, u8* global, u32 size) {
        if (loads)
          std::fill(std::copy_n(global, size, shared), shared + 16, 0);
        else
          std::copy_n(shared, size, global);
      });
    };
    if (loads)
      start_load(block, box, map.box_bytes(), warp.address(operands[2], lane), copy);
    else
      warp.bulk_copies[lane].open.push_back(copy);
  });
}

Instruction copy_block(const Statement& s) {
  bool loads = !s.has("bulk_group"), adds = s.has("reduce");
  if (adds && !(s.has("add") && s.has("f32"))) return {};
  return per_lane([=, operands = s.operands, size_in = s.reg(2)](Warp& warp, int lane) {
    u32 size = warp[size_in][lane];
    if (size % 16) throw Fault("the size is not a multiple of 16");
    if (size == 0) return;
    u8* shared = warp.block->shared_bytes(warp.address(operands[!loads], lane), size, 16);
    u8* global = global_bytes(warp.address(operands[loads], lane), size, 16);
    if (loads)
      return start_load(*warp.block, shared, size, warp.address(operands[3], lane),
                        [=] { memcpy(shared, global, size); });
    warp.bulk_copies[lane].open.push_back([=] {
      auto sums = reinterpret_cast<float*>(global), terms = reinterpret_cast<float*>(shared);
      if (adds)
        std::transform(sums, sums + size / 4, terms, sums, std::plus());
      else
        memcpy(global, shared, size);
    });
  });
}

}  // namespace

Instruction decode_bulk_copy(const Statement& s) {
  if (!s.has("bulk") || s.has_prefix("multicast")) return {};
  if (s.has("commit_group"))
    return per_lane([](Warp& warp, int lane) { warp.bulk_copies[lane].commit(); });
  if (s.has("wait_group"))
    return per_lane([pending = s.reg(0)](Warp& warp, int lane) {
      warp.bulk_copies[lane].wait(warp[pending][lane]);
    });
  if (!s.has("tensor")) return copy_block(s);
  return s.has("reduce") ? Instruction{} : copy_box(s);
}
