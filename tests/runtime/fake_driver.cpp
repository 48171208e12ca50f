// A stand-in for libcuda.so.1 that keeps the documented rules for contexts, capture and shared memory.
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
       NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900, RELAXED = 2 };
struct Function { intptr_t context; unsigned shared_limit; };

static thread_local intptr_t contexts[8];
static thread_local int depth, capture_mode;
static Function functions[64];
static int modules;

extern "C" {
int fake_capturing, fake_loads_to_fail, fake_launch_status;
// The sizes and stream of this thread's last launch, and its parameters as (pointer, int, double, long long).
static thread_local double last_launch[8];
double* fake_last_launch() { return last_launch; }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13020; return 0; }
int cuGetErrorString(int, const char** text) { *text = "a fake fault"; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { *context = 100 + device; return 0; }
int cuCtxGetCurrent(intptr_t* context) { *context = contexts[depth]; return 0; }
int cuCtxSetCurrent(intptr_t context) { contexts[depth] = context; return 0; }
int cuCtxPushCurrent(intptr_t context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent(intptr_t* context) { *context = contexts[depth--]; return 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}
int fake_capture_mode() { return capture_mode; }

int cuModuleLoadData(Function** module, const char* image) {
  if (!contexts[depth]) return INVALID_CONTEXT;
  if (fake_capturing && capture_mode != RELAXED) return CAPTURE_UNSUPPORTED;
  if (memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
  if (fake_loads_to_fail && fake_loads_to_fail--) return OUT_OF_MEMORY;
  *(*module = &functions[modules++]) = {contexts[depth], 48 << 10};
  return 0;
}
int cuModuleGetFunction(Function** function, Function* module, const char* name) {
  *function = module;
  return strcmp(name, "k") ? NOT_FOUND : 0;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  function->shared_limit = value;
  return attribute == 8 ? 0 : INVALID_VALUE;
}
int cuLaunchKernel(Function* function, unsigned grid, unsigned gy, unsigned gz, unsigned block, unsigned by,
                   unsigned bz, unsigned shared, intptr_t stream, void** values, void** extra) {
  if (!contexts[depth]) return INVALID_CONTEXT;
  if (contexts[depth] != function->context) return INVALID_HANDLE;
  if (shared > function->shared_limit || gy * gz * by * bz != 1 || extra) return INVALID_VALUE;
  const double seen[] = {double(grid), double(block), double(shared), double(stream), double(*(intptr_t*)values[0]),
                         double(*(int*)values[1]), *(double*)values[2], double(*(long long*)values[3])};
  memcpy(last_launch, seen, sizeof seen);
  return fake_launch_status;
}

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  *function = strcmp(name, "cuGetProcAddress") ? nullptr : (void*)cuGetProcAddress_v2;
#define OFFER(symbol) if (!strcmp(name, #symbol)) *function = (void*)symbol;
  OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuGetErrorString) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain)
  OFFER(cuCtxGetCurrent) OFFER(cuCtxSetCurrent) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
  OFFER(cuThreadExchangeStreamCaptureMode) OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction)
  OFFER(cuFuncSetAttribute) OFFER(cuLaunchKernel)
  return 0;
}
}
