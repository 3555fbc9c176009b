/* What the parts of the software device share with each other and with Python (card.py). */
#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_CARDS = 8, MAX_STREAMS = 160 };

struct softgpu_state {
  /* Settings. */
  int64_t card_bytes;      /* the capacity of each card */
  int64_t largest_bytes;   /* above 0, an op on a larger storage computes no values */
  int64_t finds_races;
  /* Readings. */
  int64_t pinned_bytes;
  int64_t synchronizations; /* each time that the host would have waited for the device */
  int64_t races;
};
extern struct softgpu_state softgpu;

/* Set while torch's CUDA code runs for an op whose values the CPU is about to compute. */
void softgpu_rehearse(int is_on);

/* A vector clock: for each stream, how many of its ops are known to have finished. */
typedef struct { int64_t of[MAX_STREAMS]; } softgpu_clock;
/* Count one more op on a stream. Returns what that op is ordered after, and the stream's number. */
const softgpu_clock *softgpu_enqueue(void *stream, int *number);

#ifndef __cplusplus
#include <cuda_runtime_api.h>

#define INTERNAL __attribute__((visibility("hidden")))
INTERNAL extern __thread int current_card, is_rehearsal;
INTERNAL extern int is_forked;
INTERNAL cudaError_t report(cudaError_t error);
INTERNAL int card_count(void);
INTERNAL void open_context(void);
INTERNAL void finish_all_streams(void);

/* CUDA does not survive a fork, and a loader's worker that touches it must fail here too. */
#define REFUSE_AFTER_FORK() \
  if (is_forked) return report(cudaErrorInitializationError)
#else
}
#endif
