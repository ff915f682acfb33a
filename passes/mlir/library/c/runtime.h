/* What the parts of the run-time share. `runtime.py` defines the constants of signature.py. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define LINE 64
#define LINE_PAIR 128 /* cores fetch lines in pairs */
#define PEEK(place) atomic_load_explicit(place, memory_order_relaxed)
#define POKE(place, value) atomic_store_explicit(place, value, memory_order_relaxed)

/* In the cache line before a buffer. */
typedef struct Block {
  struct Block *next;
  uint64_t start, end; /* as offsets */
  void *apart;         /* what to free, if it lies outside the region */
} Block;

typedef struct {
  char *region;
  uint64_t size;
  Block *first;  /* of the live ones, by offset */
  uint64_t peak; /* the highest end so far */
} Workspace;

/* A model's external weights, as its kernels read them. It starts a mapping of its own. */
typedef struct {
  uint64_t bytes;
  _Atomic int64_t users; /* counted here only once newer weights have taken its place */
  _Alignas(LINE_PAIR) float floats[];
} Weights;

/* What a model keeps between calls, all zeros at first. interface.c and entries.py each keep one.
 * A model whose weights are built in never touches the last word. */
typedef struct {
  _Atomic uint64_t seed, is_seeded, draws;
  _Atomic uint64_t weights; /* their address and their users, as calls.c packs the two */
} ModelState;

void tilestep_set_weights(ModelState *model, Weights *weights);
void tilestep_open_workspace(Workspace *space);
void tilestep_close_workspace(Workspace *space, bool may_grow);
void *tilestep_take(Workspace *space, uint64_t alignment, uint64_t bytes);
void tilestep_give_back(Workspace *space, void *buffer);
void tilestep_trim(void);
void tilestep_mark(uint64_t mark);

static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static inline uint64_t round_up(uint64_t size, uint64_t power) {
  return (size + power - 1) & -power;
}

/* One-to-one, and 0 for 0. It is SplitMix's finaliser. */
static inline uint64_t scrambled(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static inline int64_t nanoseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}
