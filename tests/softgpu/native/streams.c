/* Streams and events. All work is done at once, so they only record what a card would order. */
#include <stdlib.h>
#include <time.h>

#include "device.h"

struct CUevent_st { softgpu_clock clock; struct timespec time; };

/* CUDA keeps small handles for the default stream, which is number 0 here. */
enum { FIRST_HANDLE = 16 };
static softgpu_clock streams[MAX_STREAMS], host;
static uintptr_t streams_made;

static int number_of(cudaStream_t stream) {
  uintptr_t handle = (uintptr_t)stream;
  return handle < FIRST_HANDLE ? 0 : 1 + (handle - FIRST_HANDLE) % (MAX_STREAMS - 1);
}

static void order_after(softgpu_clock *later, const softgpu_clock *earlier) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (later->of[i] < earlier->of[i]) later->of[i] = earlier->of[i];
}

const softgpu_clock *softgpu_enqueue(void *stream, int *number) {
  softgpu_clock *clock = &streams[*number = number_of(stream)];
  order_after(clock, &host);
  clock->of[*number]++;
  return clock;
}

void finish_all_streams(void) {
  for (int i = 0; i < MAX_STREAMS; i++) host.of[i] = streams[i].of[i];
}

static cudaError_t wait_on_host(const softgpu_clock *clock) {
  REFUSE_AFTER_FORK();
  __atomic_add_fetch(&softgpu.synchronizations, 1, __ATOMIC_SEQ_CST);
  order_after(&host, clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  finish_all_streams();
  return wait_on_host(&host);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_on_host(&streams[number_of(stream)]);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_on_host(&event->clock); }

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  REFUSE_AFTER_FORK();
  *stream = (cudaStream_t)(FIRST_HANDLE + __atomic_fetch_add(&streams_made, 1, __ATOMIC_SEQ_CST));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  order_after(&streams[number_of(stream)], &event->clock);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  function(data);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  REFUSE_AFTER_FORK();
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  REFUSE_AFTER_FORK();
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REFUSE_AFTER_FORK();
  event->clock = streams[number_of(stream)];
  clock_gettime(CLOCK_MONOTONIC, &event->time);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

/* Every event has happened, and the host may rely on that once it has asked. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
  REFUSE_AFTER_FORK();
  order_after(&host, &event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1e3 * (end->time.tv_sec - start->time.tv_sec) +
                  1e-6 * (end->time.tv_nsec - start->time.tv_nsec);
  return cudaSuccess;
}
