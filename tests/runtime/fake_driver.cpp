// A stand-in for libcuda.so.1 that keeps the documented rules for contexts, capture, shared memory and clusters.
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
       NOT_FOUND = 500, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, RELAXED = 2 };
struct Function { intptr_t context; unsigned shared_limit; };

struct LaunchConfig { unsigned grid[3], block[3], shared; intptr_t stream; void* attributes; unsigned attribute_count; };

static thread_local intptr_t contexts[8];
static thread_local int depth, capture_mode;
static Function functions[256];
static int modules;

extern "C" {
int fake_capturing, fake_launch_status;
int fake_largest_cluster = 8;  // Of blocks that each fill an SM. If it is negative, the query fails.
// So many calls of the named function run out of memory.
char fake_short_of_memory[64];
int fake_failures;
static bool runs_out(const char* name) { return !strcmp(name, fake_short_of_memory) && fake_failures && fake_failures--; }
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
  if (runs_out(__func__)) return OUT_OF_MEMORY;
  *(*module = &functions[modules++]) = {contexts[depth], 48 << 10};
  return 0;
}
int cuModuleGetFunction(Function** function, Function* module, const char* name) {
  if (runs_out(__func__)) return OUT_OF_MEMORY;
  *function = module;
  return strcmp(name, "absent") ? 0 : NOT_FOUND;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (runs_out(__func__)) return OUT_OF_MEMORY;
  function->shared_limit = value;
  return attribute == 8 ? 0 : INVALID_VALUE;
}
int cuOccupancyMaxPotentialClusterSize(int* size, Function* function, const LaunchConfig* config) {
  if (contexts[depth] != function->context) return INVALID_CONTEXT;
  if (runs_out(__func__)) return OUT_OF_MEMORY;
  const unsigned threads = config->block[0] * config->block[1] * config->block[2];
  if (!threads || threads > 1024 || !config->grid[0] || !config->grid[1] || !config->grid[2]) return INVALID_VALUE;
  if (config->shared > function->shared_limit || config->stream || config->attribute_count) return INVALID_VALUE;
  *size = config->shared > 200 << 10 ? fake_largest_cluster : 8;  // Smaller blocks can share an SM.
  return fake_largest_cluster < 0 ? NOT_SUPPORTED : 0;
}
int cuLaunchKernel(Function* function, unsigned grid, unsigned gy, unsigned gz, unsigned block, unsigned by,
                   unsigned bz, unsigned shared, intptr_t stream, void** values, void** extra) {
  if (!contexts[depth]) return INVALID_CONTEXT;
  if (contexts[depth] != function->context) return INVALID_HANDLE;
  if (shared > function->shared_limit || gy * gz * by * bz != 1 || extra) return INVALID_VALUE;
  if (runs_out(__func__)) return OUT_OF_MEMORY;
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
  OFFER(cuFuncSetAttribute) OFFER(cuOccupancyMaxPotentialClusterSize) OFFER(cuLaunchKernel)
  return 0;
}
}
