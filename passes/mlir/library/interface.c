/* The functions of a library's header. A dollar sign marks what interface.py fills in. */
#define _GNU_SOURCE
#include "library.h"

typedef int Entry(int64_t *words, int64_t threads, uint64_t *model);
void tilestep_open(void), tilestep_close(void), tilestep_trim(void);
const char *tilestep_failure(void);
_Bool tilestep_cpu_has(const char *feature);

const char tilestep_manifest[] = {$manifest, 0};
$tables
static Entry *const *chosen;
static const char *chosen_name;
static int thread_count = $threads;
static const int64_t *chosen_recipe;
static uint64_t model[4]; /* the ModelState of c/runtime.h */

static void choose(Entry *const *entries, const char *name, const int64_t *recipe) {
  chosen = entries;
  chosen_name = name;
  chosen_recipe = recipe;
}

/* The priority puts these around the constructors of a program that links the object itself. */
__attribute__((constructor(101))) static void load(void) {
  tilestep_open();
$choice}

__attribute__((destructor(101))) static void unload(void) { tilestep_close(); }

/* For Python, which has a thread count for each model. */
Entry *const *tilestep_entries(void) { return chosen; }

int $is_supported(void) { return chosen != 0; }
const char *$instruction_set(void) { return chosen_name; }
void $trim(void) { tilestep_trim(); }
int $get_threads(void) { return __atomic_load_n(&thread_count, __ATOMIC_RELAXED); }

int $set_threads(int count) {
  if (count < 0 || count > $most_threads) return TILESTEP_BAD_THREAD_COUNT;
  __atomic_store_n(&thread_count, count ? count : $threads, __ATOMIC_RELAXED);
  return TILESTEP_OK;
}

void $set_seed(uint64_t seed) {
  uint64_t state[] = {seed, 1, 0};
  for (int i = 0; i < 3; i++) __atomic_store_n(model + i, state[i], __ATOMIC_SEQ_CST);
}

const char *$last_error(void) {
  return chosen ? tilestep_failure() : "this CPU lacks the instructions that the library uses";
}

$weights
static int enter(int number, int64_t *words) {
  if (!chosen) return TILESTEP_UNSUPPORTED_CPU;
  int status = number % 2 ? TILESTEP_OK : have_weights(); /* which sizes do not need */
  return status ? status : chosen[number](words, $get_threads(), model);
}

static inline int64_t bytes_of(int64_t count, int64_t size) {
  return count < 0 ? 0 : count > INT64_MAX / size ? INT64_MAX : count * size;
}
$functions
