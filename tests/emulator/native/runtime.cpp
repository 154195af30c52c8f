// What a compiled launcher calls in the DSL's runtime. The linker sends those calls here.
#include "kernel.h"

extern "C" void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

namespace {

using Module = std::map<std::string, Function>;

struct LaunchConfig {
  Extent grid, threads;
  size_t shared_bytes;
};

constexpr int FAILURE = 719;  // cudaErrorLaunchFailure

const char* next_ptx;
int resident_blocks, most_shared_bytes;

template <class F>
int status_of(F action) {
  try {
    return action(), 0;
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
    return FAILURE;
  }
}

}  // namespace

extern "C" {

void describe_gpu(int multiprocessors, int shared_bytes) {
  resident_blocks = multiprocessors;
  most_shared_bytes = shared_bytes;
}

// A launcher loads its cubin on its first call. It gets this PTX instead.
void offer_ptx(const char* ptx) { next_ptx = ptx; }

int __wrap_cuda_dialect_init_library_once(void** library, int (*load)(void***),
                                          int (*prepare)(void***, int)) {
  if (*library) return 0;
  int status = load(&library) ?: prepare(&library, 0);
  if (status) *library = nullptr;
  return status;
}

int __wrap__cudaLibraryLoadData(Module** library) {
  return status_of([&] { *library = new Module(parse(next_ptx)); });
}

int __wrap__cudaLibraryGetKernel(Kernel** kernel, Module* library, const char* name) {
  return status_of([&] { *kernel = new Kernel(std::move(library->at(name))); });
}

int __wrap__cudaLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** arguments) {
  return status_of([&] {
    if (config->shared_bytes > size_t(most_shared_bytes))
      throw Fault("the launch takes too much shared memory");
    kernel->launch(config->grid, config->threads, config->shared_bytes, arguments, resident_blocks);
  });
}

int __wrap__cudaGetDevice(int* device) { return *device = 0; }
int __wrap__cudaDeviceGetAttribute(int* value) { return *value = most_shared_bytes, 0; }
int __wrap__cuKernelGetAttribute(int* value) { return *value = 0; }
int __wrap__cudaSetDevice() { return 0; }
int __wrap__cudaFuncSetAttribute() { return 0; }
int __wrap__cudaKernelSetAttributeForDevice() { return 0; }
void __wrap_cuda_dialect_unload_library_once() {}
void __wrap_CuteDSLRT_TVMFFISetRaisedCudaError() {}
}
