/* Makes a model's weights from a file by the jobs of its recipe. Nothing changes unless all succeed.
 *
 * The file is read and not mapped, since one that is cut meanwhile would end the process. */
#include "loading.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, MOST_LOADERS = 4, FLOATS_A_LOADER = 1 << 20 };

typedef struct {
  const Recipe *recipe;
  int file;
  uint64_t *offsets;
  float *weights;
  _Atomic int64_t taken; /* of the jobs */
  _Atomic int status;
  char *why;
} Load;

/* Zeros, or null. */
static Weights *mapped(int64_t floats) {
  uint64_t bytes = sizeof(Weights) + 4 * floats;
  if (bytes > HUGE_PAGE) bytes = round_up(bytes, HUGE_PAGE);
  Weights *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  madvise(memory, bytes, MADV_HUGEPAGE);
  memory->bytes = bytes;
  return memory;
}

static bool is_first_to_fail(Load *load, int status) {
  int none = 0;
  return atomic_compare_exchange_strong(&load->status, &none, status);
}

static void blame(Load *load, int64_t tensor, const char *cause) {
  const char *name = text_at(load->recipe, load->recipe->tensors[tensor].name);
  if (is_first_to_fail(load, BAD_WEIGHTS))
    snprintf(load->why, WHY_BYTES, "the tensor '%.400s' %s", name, cause);
}

static void lack_memory(Load *load) {
  if (is_first_to_fail(load, OUT_OF_MEMORY)) strcpy(load->why, "its weights do not fit the memory");
}

static float from_f16(uint32_t half) {
  uint32_t size = half & 0x7fff, bits = size >= 0x7c00 ? 0x7f800000 : (size << 13) + (112 << 23);
  float value = size < 0x400 ? size * 0x1p-24f : from_bits(bits);
  return half >> 15 ? -value : value;
}

/* A tensor of 16 bits is read into the upper half of its room, and widened from there. */
static void read_tensor(Load *load, int64_t number, float *to) {
  const Tensor *tensor = load->recipe->tensors + number;
  const char *type = text_at(load->recipe, tensor->type);
  bool is_narrow = strcmp(type, "F32"), is_f16 = !strcmp(type, "F16");
  int64_t count = tensor->bytes / (is_narrow ? 2 : 4);
  char *bytes = (char *)(to + count) - tensor->bytes;
  if (!tilestep_read(load->file, bytes, tensor->bytes, load->offsets[number]))
    return blame(load, number, "cannot be read");
  for (int64_t i = 0; is_narrow && i < count; i++) {
    uint16_t half;
    memcpy(&half, bytes + 2 * i, 2);
    to[i] = is_f16 ? from_f16(half) : from_bits((uint32_t)half << 16);
  }
  if (!tilestep_are_finite(to, count)) blame(load, number, "holds a NaN or an infinity");
}

static void do_job(Load *load, const Job *job, float *scratch) {
  float *spaces[] = {scratch, load->weights + job->start, (float *)load->recipe}, *places[3];
  const int64_t *step = (const int64_t *)text_at(load->recipe, job->steps);
  for (; step[0] != END && !load->status; step += step[1]) {
    for (int i = 0; i < 3; i++) places[i] = spaces[step[2 + i] % 4] + step[2 + i] / 4;
    if (step[0] == READ) read_tensor(load, step[5], places[0]);
    else if (!tilestep_pack(step[0], places, step + 5))
      blame(load, job->tensor, "is not finite once its layer's scales are folded into it");
  }
}

static void *do_jobs(void *shared) {
  Load *load = shared;
  const Job *jobs = (const Job *)text_at(load->recipe, load->recipe->jobs);
  Weights *scratch = mapped(load->recipe->scratch_floats);
  if (!scratch) return lack_memory(load), NULL;
  for (int64_t i; (i = load->taken++) < load->recipe->job_count;)
    do_job(load, jobs + i, scratch->floats);
  munmap(scratch, scratch->bytes);
  return NULL;
}

/* Threads of its own leave the pool to the calls that are running. */
static void share_jobs(Load *load) {
  cpu_set_t cores;
  int64_t most = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores), count = 0;
  pthread_t others[MOST_LOADERS - 1];
  while (count + 1 < most && count + 1 < MOST_LOADERS &&
         (count + 1) * FLOATS_A_LOADER < load->recipe->floats &&
         !pthread_create(others + count, NULL, do_jobs, load))
    count++;
  do_jobs(load);
  while (count--) pthread_join(others[count], NULL);
}

static int make_weights(Load *load, Weights *weights, bool needs_built_in) {
  struct stat before, after;
  if (fstat(load->file, &before) || !S_ISREG(before.st_mode))
    return strcpy(load->why, "it is no regular file"), BAD_WEIGHTS;
  if (!weights || !load->offsets) return lack_memory(load), load->status;
  if (!tilestep_find_tensors(load->recipe, load->file, before.st_size, needs_built_in,
                             load->offsets, load->why))
    return BAD_WEIGHTS;
  load->weights = weights->floats;
  share_jobs(load);
  if (fstat(load->file, &after) || memcmp(&before.st_mtim, &after.st_mtim, sizeof after.st_mtim))
    return strcpy(load->why, "it changed while it was read"), BAD_WEIGHTS;
  return load->status;
}

/* `why` has WHY_BYTES. Without `needs_built_in`, the file may lack the tensors that are built in. */
int tilestep_load_weights(ModelState *model, const Recipe *recipe, const char *path,
                          int needs_built_in, char *why) {
  Load load = {recipe, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), .why = why};
  if (load.file < 0) return snprintf(why, WHY_BYTES, "it cannot be opened (%m)"), BAD_WEIGHTS;
  Weights *weights = mapped(recipe->floats);
  load.offsets = calloc(recipe->tensor_count + 1, sizeof *load.offsets);
  int status = make_weights(&load, weights, needs_built_in);
  if (!status) tilestep_set_weights(model, weights);
  else if (weights) munmap(weights, weights->bytes);
  free(load.offsets);
  close(load.file);
  return status;
}
