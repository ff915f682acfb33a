/* The functions of a library's header. A dollar sign marks what interface.py fills in. */
#include "library.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#define HAS(feature) HAS_##feature
#define HAS_dotprod (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#define HAS_bf16 (getauxval(AT_HWCAP2) & HWCAP2_BF16)
#else
#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(#feature))
#endif

typedef int Entry(int64_t *words, int64_t threads);
void tilestep_open(void), tilestep_close(void), tilestep_trim(void);

const char tilestep_manifest[] = {$manifest, 0};
$tables
static Entry *const *chosen;
static const char *chosen_name;
static int thread_count = $threads;

static void choose(Entry *const *entries, const char *name) {
  chosen = entries;
  chosen_name = name;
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

static int enter(int number, int64_t *words) {
  return chosen ? chosen[number](words, $get_threads()) : TILESTEP_UNSUPPORTED_CPU;
}

static inline int64_t bytes_of(int64_t count, int64_t size) {
  return count < 0 ? 0 : count > INT64_MAX / size ? INT64_MAX : count * size;
}
$functions
