/* Adds up the time between the marks that compiled code passes. One thread is profiled at a time,
 * and only it touches the tally. For all others a mark is a load and a branch. */
#include "runtime.h"

#include <pthread.h>

static _Alignas(LINE) _Atomic pthread_t profiled;
static int64_t *tally, since;
static uint64_t slot, last_slot;

/* From now on, this thread's nanoseconds after mark i go to `sums[i]`. A null pointer ends that. */
void tilestep_tally(int64_t *sums, int64_t slots) {
  tally = sums;
  last_slot = slots - 1;
  slot = 0;
  atomic_store(&profiled, sums ? pthread_self() : 0);
}

void tilestep_mark(uint64_t mark) {
  pthread_t thread = PEEK(&profiled);
  if (!thread || thread != pthread_self()) return;
  int64_t now = nanoseconds(CLOCK_MONOTONIC);
  tally[slot] += now - since;
  slot = mark < last_slot ? mark : last_slot;
  since = now;
}
