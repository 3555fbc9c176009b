/* The cards and their properties, errors, and kernel launches, which compute nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

/* An A100's. The architecture decides the size of cuBLAS's workspace, and allows bfloat16. */
enum { MAJOR = 8, MINOR = 0, PROCESSORS = 108, WARP = 32, BLOCK = 1024, SHARED_BYTES = 48 << 10 };

struct softgpu_state softgpu;
__thread int current_card, is_rehearsal;
int is_forked;
static __thread cudaError_t last_error;

static long setting(const char *name, long fallback) {
  const char *text = getenv(name);
  return text ? strtol(text, NULL, 10) : fallback;
}

__attribute__((constructor)) static void read_settings(void) {
  softgpu.card_bytes = setting("SOFTGPU_MIB", 12 << 10) << 20;
}

void softgpu_rehearse(int is_on) { is_rehearsal = is_on; }

cudaError_t report(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

int card_count(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  int are_hidden = visible && (visible[0] == '\0' || visible[0] == '-');
  return are_hidden ? 0 : setting("SOFTGPU_CARDS", 1);
}

static void note_fork(void) { is_forked = 1; }

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

cudaError_t cudaGetDeviceCount(int *count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  REFUSE_AFTER_FORK();
  pthread_once(&once, watch_for_forks);
  *count = card_count();
  return *count ? cudaSuccess : report(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *card) {
  REFUSE_AFTER_FORK();
  *card = current_card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  REFUSE_AFTER_FORK();
  if (card < 0 || card >= card_count()) return report(cudaErrorInvalidDevice);
  current_card = card;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int index) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, "Software device");
  card->uuid.bytes[0] = index + 1;
  card->totalGlobalMem = softgpu.card_bytes;
  card->major = MAJOR;
  card->minor = MINOR;
  card->unifiedAddressing = 1;
  card->multiProcessorCount = PROCESSORS;
  card->warpSize = WARP;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = BLOCK;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = INT32_MAX;
  card->maxGridSize[1] = card->maxGridSize[2] = UINT16_MAX;
  card->maxThreadsPerMultiProcessor = 2 * BLOCK;
  card->maxBlocksPerMultiProcessor = 32;
  card->regsPerBlock = card->regsPerMultiprocessor = 64 << 10;
  card->sharedMemPerBlock = SHARED_BYTES;
  card->sharedMemPerBlockOptin = 163 << 10;
  card->sharedMemPerMultiprocessor = 164 << 10;
  card->l2CacheSize = 40 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int card) {
  static const int known[cudaDevAttrMax] = {
      [cudaDevAttrComputeCapabilityMajor] = MAJOR,
      [cudaDevAttrMultiProcessorCount] = PROCESSORS,
      [cudaDevAttrWarpSize] = WARP,
      [cudaDevAttrMaxGridDimX] = INT32_MAX,
      [cudaDevAttrMaxSharedMemoryPerBlock] = SHARED_BYTES,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED_BYTES,
  };
  int otherwise = attribute == cudaDevAttrComputeCapabilityMinor ? MINOR : BLOCK;
  *value = known[attribute] ? known[attribute] : otherwise;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = card_count();
  return 0;
}

/* torch looks the driver's functions up by name, and this library is the driver too. */
static cudaError_t missing_function(void) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
  void *found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void *)missing_function;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPoint(name, function, flags, result);
}

/* nvcc compiles kernel<<<grid, block>>>() into a push, a pop and a launch. */
static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  REFUSE_AFTER_FORK();
  /* Outside a rehearsal nothing would compute the values, and the op would return garbage. */
  if (!is_rehearsal) return report(cudaErrorNotSupported);
  unsigned threads = block.x * block.y * block.z;
  int is_empty = !grid.x || !grid.y || !grid.z || !threads;
  int is_too_large =
      grid.x > INT32_MAX || grid.y > UINT16_MAX || grid.z > UINT16_MAX || threads > BLOCK;
  return is_empty || is_too_large ? report(cudaErrorInvalidConfiguration) : cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *kernel, const void *function) {
  memset(kernel, 0, sizeof *kernel);
  kernel->ptxVersion = kernel->binaryVersion = 10 * MAJOR + MINOR;
  kernel->maxThreadsPerBlock = BLOCK;
  kernel->numRegs = 32;
  kernel->maxDynamicSharedSizeBytes = SHARED_BYTES;
  return cudaSuccess;
}
