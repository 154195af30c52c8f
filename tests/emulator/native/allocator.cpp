// PyTorch's CPU memory as a GPU's: aligned like it, poisoned when new, and known to the byte.
#include <c10/core/CPUAllocator.h>

#include <mutex>

#include "machine.h"

namespace {

constexpr size_t ALIGNMENT = 512;
constexpr size_t MOST_POISONED = 1
                                 << 28;  // larger tensors may rely on pages that are never touched

// Never destroyed, since tensors outlive this library's statics.
auto& sizes = *new std::map<u64, u64>;
std::mutex lock;
std::pair<u64, u64> last_found;

void release(void* data) {
  std::lock_guard held(lock);
  sizes.erase(u64(data));
  last_found = {};
  free(data);
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data =
        size ? aligned_alloc(ALIGNMENT, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT) : nullptr;
    TORCH_CHECK(data || !size, "out of memory");
    if (size && size <= MOST_POISONED) memset(data, POISON, size);
    std::lock_guard held(lock);
    sizes[u64(data)] = size;
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

}  // namespace

u8* global_bytes(u64 address, u64 size, u32 alignment) {
  if (address & (alignment - 1))
    throw Fault("a global address is not a multiple of " + std::to_string(alignment));
  auto is_within = [&] {
    return address - last_found.first < last_found.second &&
           address - last_found.first + size <= last_found.second;
  };
  if (!is_within()) {
    std::lock_guard held(lock);
    if (auto above = sizes.upper_bound(address); above != sizes.begin()) last_found = *--above;
  }
  if (!is_within())
    throw Fault("a global access lies " + std::to_string(address - last_found.first) +
                " bytes from the start of an allocation of " + std::to_string(last_found.second));
  return reinterpret_cast<u8*>(address);
}

extern "C" void install_allocator() { c10::SetCPUAllocator(new Allocator, /*priority=*/1); }
