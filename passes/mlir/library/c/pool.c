/* The threads of a library. The caller is worker 0, and worker i is always the same thread.
 * One fork has the pool at a time. A caller that finds it busy does all of its own work. */
#include "runtime.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __aarch64__
#define PAUSE() __asm__ volatile("isb") /* `yield` does not wait at all */
#else
#define PAUSE() __builtin_ia32_pause()
#endif

enum { LOOKS_A_SPIN = 2048, SPIN_NANOSECONDS = 2000000, MOST_CORES = 8192 };

/* A number that changes, and whether the one thread that waits for the change is asleep. */
typedef struct {
  atomic_uint value, asleep;
} Signal;

typedef struct {
  void (*routine)(int64_t index, void *frame); /* a null one ends the worker */
  void *frame;
  int64_t count, team;
} Job;

typedef struct {
  _Alignas(LINE_PAIR) Signal start;
  Job job;
  pthread_t thread;
  _Alignas(LINE_PAIR) Signal end; /* all that the worker itself writes */
} Worker;

static Worker workers[MOST_THREADS];

static struct {
  _Alignas(LINE_PAIR) atomic_bool is_taken;
  int others;                    /* the threads besides the caller */
  _Alignas(LINE_PAIR) int cores; /* that the process had at first */
  atomic_uint looks;             /* of a waiter, before it yields its core */
} pool;

static bool has_changed(Signal *signal, unsigned old) {
  return atomic_load_explicit(&signal->value, memory_order_acquire) != old;
}

static bool changes_in_a_spin(Signal *signal, unsigned old) {
  unsigned looks = PEEK(&pool.looks), look = 0;
  do {
    if (has_changed(signal, old)) return true;
    PAUSE();
  } while (++look < looks);
  return false;
}

/* It spins for long enough to span the gaps between layers and between calls, and then sleeps. */
static void await(Signal *signal, unsigned old) {
  if (changes_in_a_spin(signal, old)) return;
  int64_t since = nanoseconds(CLOCK_MONOTONIC);
  do {
    sched_yield();
    if (changes_in_a_spin(signal, old)) return;
  } while (nanoseconds(CLOCK_MONOTONIC) - since < SPIN_NANOSECONDS);
  POKE(&signal->asleep, 1);
  atomic_thread_fence(memory_order_seq_cst);
  while (!has_changed(signal, old)) syscall(SYS_futex, signal, FUTEX_WAIT_PRIVATE, old, NULL);
  POKE(&signal->asleep, 0);
}

/* A fence and `wake` must follow. */
static void announce(Signal *signal, unsigned value) {
  atomic_store_explicit(&signal->value, value, memory_order_release);
}

static void wake(Signal *signal) {
  if (PEEK(&signal->asleep)) syscall(SYS_futex, signal, FUTEX_WAKE_PRIVATE, 1);
}

/* With fewer threads than indices, each takes every `team`-th one. */
static void work(Job job, int64_t first) {
  for (int64_t index = first; index < job.count; index += job.team) job.routine(index, job.frame);
}

static void *serve(void *number) {
  Worker *worker = workers + (intptr_t)number;
  for (unsigned served = 0;;) {
    await(&worker->start, served);
    if (!worker->job.routine) return NULL;
    work(worker->job, (intptr_t)number);
    announce(&worker->end, ++served);
    atomic_thread_fence(memory_order_seq_cst);
    wake(&worker->end);
  }
}

static bool take_pool(void) {
  return !atomic_exchange_explicit(&pool.is_taken, true, memory_order_acquire);
}

static int cores(void) {
  if (!pool.cores) {
    cpu_set_t masks[MOST_CORES / CPU_SETSIZE] = {0};
    sched_getaffinity(0, sizeof masks, masks);
    pool.cores = CPU_COUNT_S(sizeof masks, masks);
  }
  return pool.cores;
}

/* Starts threads until the pool has `wanted` with the caller, or the system refuses one.
 * They take the caller's affinity, and none of the program's signals. */
__attribute__((cold, noinline)) void tilestep_start_workers(int64_t wanted) {
  sigset_t all, former;
  cores();
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &former);
  for (intptr_t number = pool.others + 1; number < wanted; number++) {
    workers[number] = (Worker){0};
    if (pthread_create(&workers[number].thread, NULL, serve, (void *)number)) break;
    pool.others = number;
  }
  pthread_sigmask(SIG_SETMASK, &former, NULL);
}

/* One fence serves all the workers, so that their cache misses overlap. */
static void hand_out(Job job) {
  for (Worker *worker = workers + 1; worker < workers + job.team; worker++) {
    worker->job = job;
    announce(&worker->start, PEEK(&worker->start.value) + 1);
  }
  atomic_thread_fence(memory_order_seq_cst);
  for (int64_t i = 1; i < job.team; i++) wake(&workers[i].start);
}

/* Runs `routine(index, frame)` once for each index below `count`. */
void tilestep_fork(void (*routine)(int64_t, void *), void *frame, int64_t count) {
  Job job = {routine, frame, count, 1};
  if (!take_pool()) {
    work(job, 0);
    return;
  }
  int64_t wanted = count < MOST_THREADS ? count : MOST_THREADS;
  if (pool.others + 1 < wanted) tilestep_start_workers(wanted);
  job.team = pool.others + 1 < wanted ? pool.others + 1 : wanted;
  /* With more threads than cores, a waiter holds up the thread that it waits for. */
  unsigned looks = job.team > cores() ? 1 : LOOKS_A_SPIN;
  if (PEEK(&pool.looks) != looks) POKE(&pool.looks, looks);
  hand_out(job);
  work(job, 0);
  for (int64_t i = 1; i < job.team; i++) await(&workers[i].end, PEEK(&workers[i].start.value) - 1);
  atomic_store_explicit(&pool.is_taken, false, memory_order_release);
}

/* Ends the threads before their code is unloaded, and keeps the pool so that no more start.
 * The pool can be busy only if the process is exiting beside a call, and is then left alone. */
void tilestep_stop_workers(void) {
  if (!take_pool()) return;
  hand_out((Job){.team = pool.others + 1});
  for (int i = 1; i <= pool.others; i++) pthread_join(workers[i].thread, NULL);
}

/* For the child of a `fork`, which has none of its parent's threads. */
void tilestep_forget_workers(void) {
  POKE(&pool.is_taken, false);
  pool.others = pool.cores = 0;
}
