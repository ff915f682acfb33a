/* Each function of a library as a custom operator. It runs on the session's own threads, so that
 * none of ours spins beside them. library.py fills in what a dollar sign marks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

$abi
#define ORT(name, parameters) ((Status(*) parameters)api[AT_##name])
#define TRY(call) \
  for (Status failure = (call); failure;) return failure

enum { DYNAMIC = -1, ALLOCATE = -1, RECORD_HEAD = 2 };
enum { OUT_OF_MEMORY = $OUT_OF_MEMORY, SHAPE_NEEDS_DATA = $SHAPE_NEEDS_DATA };
enum { MOST_THREADS = $MOST_THREADS, MOST_RANK = $most_rank };

typedef int Entry(int64_t *words, int64_t threads, uint64_t *state); /* see entry.py */
Entry *const *tilestep_entries(void);
const char *tilestep_failure(void), *tilestep_default_weights(void);
const int64_t *tilestep_chosen_recipe(void);
int tilestep_load_weights(uint64_t *state, const int64_t *recipe, const char *path,
                          int needs_built_in, char *why);
void tilestep_set_weights(uint64_t *state, void *weights);

typedef struct {
  const char *name;
  int type, element_bytes, is_static;
  size_t rank;
  int64_t shape[MOST_RANK];
} Value;

typedef struct {
  Operator base;
  const char *name;
  size_t inputs, outputs;
  const Value *values; /* the inputs, and then the outputs */
} Region;

/* A region in one session. */
typedef struct {
  const Region *region;
  atomic_int threads;
  _Atomic uint64_t calls;
  uint64_t state[4]; /* the ModelState of c/runtime.h */
} Kernel;

static const Slot *api;
static const Region regions[$count];

static Status parallel_for(void *context, void (*task)(void *, size_t), size_t count, void *data) {
  return ORT(KernelContext_ParallelFor, (void *, void (*)(void *, size_t), size_t, size_t,
                                         void *))(context, task, count, 0, data);
}

enum { NAP_NANOSECONDS = 50000, LOOKS_A_SPIN = 2048, SPINS = 16 };

static void nap(void) { nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL); }

/* Between two looks at something that another thread is to change. */
static void idle(unsigned looks) {
  if (looks >= SPINS * LOOKS_A_SPIN) nap();
  else if (looks % LOOKS_A_SPIN == 0) sched_yield();
#ifdef __aarch64__
  __asm__ volatile("isb");
#else
  __builtin_ia32_pause();
#endif
}

typedef struct {
  void (*routine)(int64_t, void *);
  void *frame;
  int64_t count, team;
} Job;

enum { DONE, OFFERED, TAKEN, DISMISSED };

typedef struct {
  _Alignas(128) atomic_int state;
  Job job;
} Seat;

/* The threads that a call borrows. To ask the session at each layer would take microseconds. */
typedef struct {
  Entry *entry;
  int64_t *words;
  uint64_t *state;
  int size, status;
  const char *failure;
  atomic_int arrivals;
  Seat *seats;
} Team;

static _Thread_local Team *own_team;

static void work(Job job, int64_t first) {
  for (int64_t index = first; index < job.count; index += job.team) job.routine(index, job.frame);
}

static void take_offer(Seat *seats, int number) {
  if (atomic_compare_exchange_strong(&seats[number].state, &(int){OFFERED}, TAKEN)) {
    work(seats[number].job, number);
    seats[number].state = DONE;
  }
}

/* The leader does the share of a thread that has not come, as it may be serving another call. */
void tilestep_fork(void (*routine)(int64_t, void *), void *frame, int64_t count) {
  Team *team = own_team;
  Job job = {routine, frame, count, !team ? 1 : count < team->size ? count : team->size};
  for (int i = 1; i < job.team; i++) team->seats[i].job = job, team->seats[i].state = OFFERED;
  work(job, 0);
  for (int i = 1; i < job.team; i++) take_offer(team->seats, i);
  for (int i = 1; i < job.team; i++)
    for (unsigned looks = 1; team->seats[i].state != DONE; looks++) idle(looks);
}

/* The first to arrive leads. */
static void join(void *data, size_t index) {
  Team *team = data;
  int number = team->arrivals++;
  if (!number) {
    own_team = team;
    team->status = team->entry(team->words, team->size, team->state);
    team->failure = tilestep_failure();
    own_team = NULL;
    for (int i = 1; i < team->size; i++) team->seats[i].state = DISMISSED;
    return;
  }
  Seat *seats = team->seats;
  for (unsigned looks = 1, state; (state = seats[number].state) != DISMISSED; looks++)
    if (state == OFFERED) take_offer(seats, number), looks = 0;
    else idle(looks);
}

/* A session does not tell how many threads it has. So each that takes a task is held there, until
 * no further one has come for a while. */
typedef struct {
  atomic_int present, is_over;
  int cores;
} RollCall;

enum { QUIET_NAPS = 10 };

static void answer(void *data, size_t index) {
  RollCall *roll = data;
  if (roll->is_over) return;
  int seen = ++roll->present;
  for (int naps = 0; naps < QUIET_NAPS && seen < roll->cores && !roll->is_over; naps++) {
    nap();
    if (roll->present != seen) seen = roll->present, naps = 0;
  }
  roll->is_over = 1;
}

/* Threads that serve another call are missed, so the count is taken again, ever more seldom. */
static int threads_of(Kernel *kernel, void *context) {
  uint64_t call = ++kernel->calls;
  if (call == 2 || (!(call & (call - 1)) && __builtin_ctzll(call) % 3 == 0)) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    RollCall roll = {.cores = cores < 1 ? 1 : cores < MOST_THREADS ? cores : MOST_THREADS};
    if (kernel->threads < roll.cores) parallel_for(context, answer, roll.cores, &roll);
    if (roll.present > kernel->threads) kernel->threads = roll.present;
  }
  return kernel->threads;
}

static Status refusal(int code, const char *subject, const char *cause) {
  char text[1024];
  snprintf(text, sizeof text, "tilestep: %s%s", subject, cause);
  return ORT(CreateStatus, (int, const char *))(code, text);
}

static Status failure_of(int status, const char *cause) {
  return refusal(status == OUT_OF_MEMORY ? FAILED : INVALID_ARGUMENT, "", cause);
}

static Status data_of(void *tensor, int64_t *address) {
  void *data = NULL;
  TRY(ORT(GetTensorMutableData, (void *, void **))(tensor, &data));
  *address = (int64_t)data;
  return NULL;
}

/* The session checks the shapes of the model's inputs alone. */
static Status take_input(void *context, size_t index, const Value *value, int64_t *address,
                         int64_t *shape) {
  void *tensor, *info;
  size_t rank = 0;
  TRY(ORT(KernelContext_GetInput, (void *, size_t, void **))(context, index, &tensor));
  TRY(ORT(GetTensorTypeAndShape, (void *, void **))(tensor, &info));
  Status status = ORT(GetDimensionsCount, (void *, size_t *))(info, &rank);
  int fits = !status && rank == value->rank;
  if (fits) status = ORT(GetDimensions, (void *, int64_t *, size_t))(info, shape, rank);
  ((void (*)(void *))api[AT_ReleaseTensorTypeAndShapeInfo])(info);
  TRY(status);
  for (size_t axis = 0; fits && axis < rank; axis++)
    fits = value->shape[axis] == DYNAMIC || value->shape[axis] == shape[axis];
  if (!fits) return refusal(INVALID_ARGUMENT, value->name, " lacks the shape that was compiled");
  return data_of(tensor, address);
}

/* `place` gets its address, and then its bytes. */
static Status make_output(void *context, size_t index, const Value *value, const int64_t *shape,
                          int64_t place[RECORD_HEAD]) {
  void *tensor;
  TRY(ORT(KernelContext_GetOutput, (void *, size_t, const int64_t *, size_t, void **))(
      context, index, shape, value->rank, &tensor));
  place[1] = value->element_bytes;
  for (size_t axis = 0; axis < value->rank; axis++) place[1] *= shape[axis];
  return data_of(tensor, place);
}

typedef int64_t Record[RECORD_HEAD + MOST_RANK];

/* Where the sizes depend on the data, the call has allocated the results. */
static Status copy_results(void *context, const Region *region, Record *records) {
  const Value *results = region->values + region->inputs;
  Status status = NULL;
  for (size_t i = 0; i < region->outputs; i++) {
    if (results[i].is_static) continue;
    int64_t place[RECORD_HEAD];
    if (!status) status = make_output(context, i, results + i, records[i] + RECORD_HEAD, place);
    if (!status && place[1]) memcpy((void *)place[0], (void *)records[i][0], place[1]);
    free((void *)records[i][0]);
  }
  return status;
}

static Status compute(void *own, void *context) {
  Kernel *kernel = own;
  const Region *region = kernel->region;
  const Value *results = region->values + region->inputs;
  Entry *const *entries = tilestep_entries() + 2 * (region - regions);
  size_t most_words = region->inputs * (1 + MOST_RANK) + region->outputs;
  int64_t run_words[most_words], *word = run_words, shape_words[most_words], *size = shape_words;
  Record records[region->outputs];

  for (size_t i = 0; i < region->inputs; i++) {
    const Value *input = region->values + i;
    int64_t shape[MOST_RANK];
    TRY(take_input(context, i, input, word++, shape));
    for (size_t axis = 0; axis < input->rank; axis++)
      if (input->shape[axis] == DYNAMIC) *word++ = *size++ = shape[axis];
  }
  int64_t *first_shape = size;
  for (size_t i = 0; i < region->outputs; i++)
    if (!results[i].is_static) *size++ = (int64_t)(records[i] + RECORD_HEAD);
  int status = size == first_shape ? 0 : entries[1](shape_words, 1, kernel->state);
  int needs_data = status == SHAPE_NEEDS_DATA;
  if (status && !needs_data) return failure_of(status, tilestep_failure());

  for (size_t i = 0; i < region->outputs; i++) {
    const int64_t *shape = results[i].is_static ? results[i].shape : records[i] + RECORD_HEAD;
    records[i][0] = 0, records[i][1] = ALLOCATE;
    if (results[i].is_static || !needs_data)
      TRY(make_output(context, i, results + i, shape, records[i]));
    *word++ = results[i].is_static ? records[i][0] : (int64_t)records[i];
  }
  int threads = threads_of(kernel, context);
  Seat seats[threads];
  memset(seats, 0, sizeof seats);
  Team team = {entries[0], run_words, kernel->state, threads, .seats = seats};
  TRY(parallel_for(context, join, threads, &team));
  if (team.status) return failure_of(team.status, team.failure);
  return needs_data ? copy_results(context, region, records) : NULL;
}

/* Each session reads external weights anew, and keeps them for as long as it lives. */
static Status create(const Operator *op, const Slot *given, const void *info, void **made) {
  Kernel kernel = {(const Region *)op, 1};
#if $is_external
  char why[2 + $WHY_BYTES] = ": ";
  const char *path = tilestep_default_weights();
  if (tilestep_load_weights(kernel.state, tilestep_chosen_recipe(), path, 1, why + 2))
    return refusal(FAILED, path, why);
#endif
  if ((*made = malloc(sizeof kernel))) return memcpy(*made, &kernel, sizeof kernel), NULL;
  tilestep_set_weights(kernel.state, NULL);
  return refusal(FAILED, "", "out of memory");
}

static void destroy(void *kernel) {
  tilestep_set_weights(((Kernel *)kernel)->state, NULL);
  free(kernel);
}

#define OWN ((const Region *)op)
static const char *name_of(const Operator *op) { return OWN->name; }
static const char *on_the_cpu(const Operator *op) { return NULL; }
static size_t inputs_of(const Operator *op) { return OWN->inputs; }
static size_t outputs_of(const Operator *op) { return OWN->outputs; }
static int input_type(const Operator *op, size_t i) { return OWN->values[i].type; }
static int output_type(const Operator *op, size_t i) { return OWN->values[OWN->inputs + i].type; }
static int as_usual(const Operator *op, size_t i) { return 0; }
static int not_variadic(const Operator *op) { return 1; }

#define OPERATOR                                                                            \
  {API_VERSION, NULL, name_of, on_the_cpu, input_type, inputs_of, output_type, outputs_of,  \
   NULL, destroy, as_usual, as_usual, as_usual, not_variadic, not_variadic, not_variadic,   \
   not_variadic, create, compute}

$values
static const Region regions[$count] = {$regions};

static Status make_domain(void **made) {
  void *domain;
  TRY(ORT(CreateCustomOpDomain, (const char *, void **))("$domain", &domain));
  for (const Region *region = regions; region < regions + $count; region++)
    TRY(ORT(CustomOpDomain_Add, (void *, const void *))(domain, region));
  *made = domain;
  return NULL;
}

/* The domain is never released: ONNX Runtime may be unloaded before we are. */
Status RegisterCustomOps(void *options, const ApiBase *base) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *domain;
  const Slot *found = base->GetApi(API_VERSION);
  api = found ? found : base->GetApi(1);
  if (!found) return refusal(FAILED, "", "this library needs a newer ONNX Runtime");
  if (!tilestep_entries()) return refusal(FAILED, "this CPU lacks one of ", "$features");
  pthread_mutex_lock(&lock);
  Status status = domain ? NULL : make_domain(&domain);
  pthread_mutex_unlock(&lock);
  return status ? status : ORT(AddCustomOpDomain, (void *, void *))(options, domain);
}
