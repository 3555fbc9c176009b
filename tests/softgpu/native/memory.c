/* Device memory and pinned memory. Both are pages of the host, which cost nothing until touched. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "device.h"

enum { MAX_PROCESSES = 64, CONTEXT_BYTES = 400 << 20, HOST = -1 };

/* One row for each process that uses the cards, in a file that they all map. */
static struct holder { pid_t pid; int64_t bytes[MAX_CARDS]; } *holders, *self;
static int has_context[MAX_CARDS];

struct region { char *start; size_t size; int card; LIST_ENTRY(region) link; };
static LIST_HEAD(, region) regions;
static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;

static int is_alive(pid_t pid) { return pid && kill(pid, 0) == 0; }

static void join_holders(void) {
  size_t size = MAX_PROCESSES * sizeof *holders;
  int file = open(getenv("SOFTGPU_HOLDERS"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, size) || lockf(file, F_LOCK, 0)) abort();
  holders = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  for (self = holders; is_alive(self->pid);)
    if (++self == holders + MAX_PROCESSES) abort();
  *self = (struct holder){getpid()};
  close(file);
}

void open_context(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, join_holders);
  if (!__atomic_exchange_n(&has_context[current_card], 1, __ATOMIC_SEQ_CST))
    self->bytes[current_card] += CONTEXT_BYTES;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = has_context[card];
  return CUDA_SUCCESS;
}

static size_t free_bytes(void) {
  open_context();
  int64_t used = 0;
  for (int i = 0; i < MAX_PROCESSES; i++)
    if (is_alive(holders[i].pid)) used += holders[i].bytes[current_card];
  return used < softgpu.card_bytes ? softgpu.card_bytes - used : 0;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  REFUSE_AFTER_FORK();
  *free = free_bytes();
  *total = softgpu.card_bytes;
  return cudaSuccess;
}

static void charge(int card, int64_t bytes) {
  int64_t *account = card == HOST ? &softgpu.pinned_bytes : &self->bytes[card];
  __atomic_add_fetch(account, bytes, __ATOMIC_SEQ_CST);
}

/* A forked child sees none of these pages, as with a real driver. */
static void *reserve(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start == MAP_FAILED || madvise(start, size, MADV_DONTFORK) ? NULL : start;
}

static cudaError_t add_region(void **start, size_t size, int card) {
  REFUSE_AFTER_FORK();
  open_context();
  if (card != HOST && size > free_bytes()) return report(cudaErrorMemoryAllocation);
  if (!(*start = reserve(size + 1))) return report(cudaErrorMemoryAllocation);
  struct region *region = malloc(sizeof *region);
  *region = (struct region){*start, size, card};
  charge(card, size);
  pthread_mutex_lock(&regions_lock);
  LIST_INSERT_HEAD(&regions, region, link);
  pthread_mutex_unlock(&regions_lock);
  return cudaSuccess;
}

/* Call it with the lock. */
static struct region *region_of(const char *pointer) {
  struct region *each;
  LIST_FOREACH(each, &regions, link)
    if (each->start <= pointer && pointer < each->start + each->size) return each;
  return NULL;
}

cudaError_t cudaMalloc(void **start, size_t size) { return add_region(start, size, current_card); }

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
  return add_region(start, size, HOST);
}

cudaError_t cudaFree(void *start) {
  REFUSE_AFTER_FORK();
  open_context();
  pthread_mutex_lock(&regions_lock);
  struct region *region = region_of(start);
  if (region) LIST_REMOVE(region, link);
  pthread_mutex_unlock(&regions_lock);
  if (region) {
    finish_all_streams();
    charge(region->card, -(int64_t)region->size);
    munmap(region->start, region->size + 1);
    free(region);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  REFUSE_AFTER_FORK();
  *found = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered};
  found->devicePointer = found->hostPointer = (void *)pointer;
  pthread_mutex_lock(&regions_lock);
  struct region *region = region_of(pointer);
  if (region && region->card == HOST) found->type = cudaMemoryTypeHost;
  if (region && region->card != HOST) {
    found->type = cudaMemoryTypeDevice;
    found->device = region->card;
  }
  pthread_mutex_unlock(&regions_lock);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  REFUSE_AFTER_FORK();
  if (!is_rehearsal) memmove(target, source, size);
  /* A rehearsal may read back a count or a flag that no kernel has written. */
  else if (kind == cudaMemcpyDeviceToHost && size <= 64) memset(target, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  cudaStreamSynchronize(NULL);
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  REFUSE_AFTER_FORK();
  if (!is_rehearsal) memset(target, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, NULL);
}

/* For expandable_segments. The range is usable from the start, so a handle only holds capacity. */
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  *start = (CUdeviceptr)reserve(size);
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  munmap((void *)start, size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (size > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  charge(current_card, *handle = size);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  charge(current_card, -(int64_t)handle);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  madvise((void *)start, size, MADV_DONTNEED);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "an error of the software device";
  return CUDA_SUCCESS;
}
