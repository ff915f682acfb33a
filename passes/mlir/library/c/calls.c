/* The calls in progress. Each knows the memory that it holds and the way back to its entry, so a
 * failed assertion or allocation frees the first and returns a status by the second. */
#include "runtime.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Of dynamic shape. Its sizes follow. */
typedef struct {
  void *memory;
  int64_t room; /* in bytes, or negative if the call is to allocate */
} Result;

typedef struct {
  Workspace space;
  int64_t threads;
  ModelState *model;
  Weights *weights;
  Result **results;
  const char *failure;
  jmp_buf entry;
} Call;

#define CLOSED (INT64_MIN / 2)
#define SHORT_OF_MEMORY "its working memory could not be allocated"

/* It gives a thread its call, and between calls why the last one failed. Code that is loaded
 * without a linker has no thread-local variables. */
static pthread_key_t key;
/* How many are in progress. It is far below zero while there is no key. */
static _Alignas(LINE_PAIR) _Atomic int64_t calls = CLOSED;

void tilestep_open(void) {
  if (!pthread_key_create(&key, NULL)) calls = 0;
}

/* A process may exit while other threads are in calls, which then still need the key. */
void tilestep_close(void) {
  int64_t none = 0;
  if (atomic_compare_exchange_strong(&calls, &none, CLOSED)) pthread_key_delete(key);
  tilestep_trim();
}

static Call *own_call(void) { return pthread_getspecific(key); }

const char *tilestep_failure(void) {
  const char *failure = calls < 0 ? SHORT_OF_MEMORY : pthread_getspecific(key);
  return failure ? failure : "";
}

/* For what fails outside a call. The text must last. */
void tilestep_set_failure(const char *failure) {
  if (calls >= 0) pthread_setspecific(key, failure);
}

/* One word holds the page of the current weights and, in its low bits, how many calls use them.
 * A call thus takes them in one step, and without a lock, which would not survive `fork`. */
enum { PAGE_BITS = 12, USER_BITS = 24 };

static Weights *weights_in(uint64_t word) { return (Weights *)(word >> USER_BITS << PAGE_BITS); }

static void count_old_users(Weights *old, int64_t change) {
  if (old && !(old->users += change)) munmap(old, old->bytes);
}

static void let_go(ModelState *model, Weights *weights) {
  for (uint64_t word = model->weights; weights_in(word) == weights;)
    if (atomic_compare_exchange_weak(&model->weights, &word, word - 1)) return;
  count_old_users(weights, -1);
}

/* The last call that uses the old ones frees them. */
void tilestep_set_weights(ModelState *model, Weights *weights) {
  uint64_t old = atomic_exchange(&model->weights, (uint64_t)weights >> PAGE_BITS << USER_BITS);
  count_old_users(weights_in(old), old & ((1 << USER_BITS) - 1));
}

__attribute__((noinline)) static int attempt(Call *call, void (*body)(int64_t *), int64_t *words) {
  int status = _setjmp(call->entry);
  if (!status) body(words);
  return status;
}

/* Runs `body(words)` as a call, and returns its status. */
int tilestep_as_call(void (*body)(int64_t *), int64_t *words, int64_t threads, ModelState *model,
                     Result **results, int64_t count) {
  Call call;
  int status = OUT_OF_MEMORY;
  if (calls++ >= 0 && !pthread_setspecific(key, &call)) {
    call.threads = threads, call.model = model, call.results = results;
    call.weights = NULL, call.failure = NULL;
    tilestep_mark(CALL_MARK);
    tilestep_open_workspace(&call.space);
    status = attempt(&call, body, words);
    tilestep_close_workspace(&call.space, !status);
    if (call.weights) let_go(model, call.weights);
    tilestep_mark(0);
    for (int64_t i = 0; status && i < count; i++)
      if (results[i]->room < 0) {
        free(results[i]->memory);
        results[i]->memory = NULL;
      }
    pthread_setspecific(key, call.failure);
  }
  calls--;
  return status;
}

/* A kernel's forked routines must neither assert nor allocate, as their threads have no call. */
__attribute__((noreturn, cold)) void tilestep_fail(int status, const char *failure) {
  Call *call = own_call();
  call->failure = failure;
  _longjmp(call->entry, status);
}

/* It stays the same throughout a call. */
int64_t tilestep_threads(void) { return own_call()->threads; }

/* Runs one worker's part of a nest of loops. For no workers it tells whether threads would pay. */
typedef bool Loops(void *frame, int64_t worker, int64_t workers);

typedef struct {
  Loops *loops;
  void *frame;
  int64_t workers;
  _Atomic int status;
  const char *_Atomic failure;
} Shared;

/* As a call of its own, so that a failed assertion ends this part alone. */
static void run_part(int64_t worker, void *job) {
  Shared *shared = job;
  Call part, *around = own_call();
  if (pthread_setspecific(key, &part))
    shared->status = OUT_OF_MEMORY, shared->failure = SHORT_OF_MEMORY;
  else if (_setjmp(part.entry))
    shared->status = BAD_SHAPE, shared->failure = own_call()->failure;
  else
    shared->loops(shared->frame, worker, shared->workers);
  pthread_setspecific(key, around);
}

/* `fork` is `tilestep_fork`, which a host may supply. */
void tilestep_share(Loops *loops, void *frame,
                    void (*fork)(void (*)(int64_t, void *), void *, int64_t)) {
  Shared shared = {loops, frame, tilestep_threads()};
  if (shared.workers > 1 && loops(frame, 0, 0))
    fork(run_part, &shared, shared.workers);
  else
    loops(frame, 0, 1);
  if (shared.status) tilestep_fail(shared.status, shared.failure);
}

/* The product, if the size is not negative and sums of a few such products cannot overflow. */
uint64_t tilestep_times(uint64_t bytes, uint64_t size, const char *failure) {
  uint64_t product;
  if (__builtin_mul_overflow(bytes, size, &product) || larger(product, size) >> 60)
    tilestep_fail(BAD_SHAPE, failure);
  return product;
}

/* Likewise for an input, which must fit the address space even if its empty axes were not empty.
 * That leaves the products of its sizes and a layer's channels room in 64 bits. */
uint64_t tilestep_span(uint64_t bytes, uint64_t size, const char *failure) {
  uint64_t span = tilestep_times(bytes, larger(size, 1), failure);
  if (span >> 47) tilestep_fail(BAD_SHAPE, failure);
  return span;
}

static void *granted(void *memory) {
  if (!memory) tilestep_fail(OUT_OF_MEMORY, SHORT_OF_MEMORY);
  return memory;
}

void *_mlir_memref_to_llvm_aligned_alloc(uint64_t alignment, uint64_t bytes) {
  tilestep_times(1, bytes, "a size is negative or too large");
  return granted(tilestep_take(&own_call()->space, alignment, bytes));
}

void _mlir_memref_to_llvm_free(void *buffer) { tilestep_give_back(&own_call()->space, buffer); }

/* Where to compute a result. If the caller's memory is too small the call still goes on, in working
 * memory, so that it can tell the sizes of all results. */
void *tilestep_result(int64_t number, int64_t bytes) {
  Result *result = own_call()->results[number];
  if (result->room < 0)
    return result->memory = granted(aligned_alloc(LINE, round_up(larger(bytes, 1), LINE)));
  return bytes <= result->room ? result->memory : _mlir_memref_to_llvm_aligned_alloc(LINE, bytes);
}

/* Copies a result into its place, unless it was computed there. */
void tilestep_deliver(int64_t number, void *data, int64_t bytes) {
  Result *result = own_call()->results[number];
  if (data && data == result->memory) return;
  if (0 <= result->room && result->room < bytes)
    tilestep_fail(RESULT_TOO_LARGE, "a result does not fit the memory that was given for it");
  if (bytes || result->room < 0) memcpy(tilestep_result(number, bytes), data, bytes);
}

/* The call keeps those that it first got, whatever is loaded meanwhile. */
float *tilestep_weights(void) {
  Call *call = own_call();
  if (!call->weights && PEEK(&call->model->weights))
    call->weights = weights_in(call->model->weights++);
  if (!call->weights) tilestep_fail(BAD_WEIGHTS, "no weights are loaded");
  return call->weights->floats;
}

/* Where a call's random numbers start. `onnx/noise.py` says how they follow from it. */
uint64_t tilestep_next_key(void) {
  ModelState *model = own_call()->model;
  return scrambled(scrambled(model->seed) + model->draws++);
}

/* What sets an unseeded model apart from every other, also from its copy after a `fork`. */
uint64_t tilestep_entropy(void) {
  ModelState *model = own_call()->model;
  if (model->is_seeded) return 0;
  return scrambled(scrambled(nanoseconds(CLOCK_REALTIME)) + getpid()) + (uintptr_t)model;
}
