/* Divides a kernel among the threads of `tilestep_fork`, which a host may supply.
 * A share finds all its further arguments in `frame`. */
#include "runtime.h"

void tilestep_fork(void (*)(int64_t, void *), void *, int64_t);

enum { MOST_HELPERS = 3 };

/* The pieces that are taken: in the low half from the front, by their owner, and in the high half
 * from the back, by others who are idle. */
typedef struct {
  _Alignas(LINE) _Atomic uint64_t taken;
} Queue;

typedef struct {
  void (*share)(int64_t worker, int64_t piece, void *frame);
  void *frame;
  int64_t workers, pieces;
  Queue *queues;
} Pieces;

void tilestep_in_parallel(void (*share)(int64_t, void *), void *frame, int64_t workers) {
  if (workers == 1)
    share(0, frame);
  else
    tilestep_fork(share, frame, workers);
}

static void take_pieces(int64_t worker, void *given) {
  Pieces job = *(Pieces *)given;
  for (int64_t distance = 0; distance <= MOST_HELPERS && distance < job.workers; distance++) {
    int64_t owner = (worker + distance) % job.workers;
    for (uint64_t one = distance ? 1ull << 32 : 1;;) {
      uint64_t taken = atomic_fetch_add_explicit(&job.queues[owner].taken, one, memory_order_relaxed);
      int64_t front = (uint32_t)taken, end = job.pieces - (int64_t)(taken >> 32);
      if (front >= end) break;
      job.share(worker, owner * job.pieces + (distance ? end - 1 : front), job.frame);
    }
  }
}

/* Each worker has a queue of so many pieces. */
void tilestep_in_pieces(void (*share)(int64_t, int64_t, void *), void *frame, int64_t workers,
                        int64_t pieces) {
  if (workers < 1) return;
  Queue queues[workers];
  for (int64_t i = 0; i < workers; i++) POKE(&queues[i].taken, 0);
  tilestep_in_parallel(take_pieces, &(Pieces){share, frame, workers, pieces, queues}, workers);
}
