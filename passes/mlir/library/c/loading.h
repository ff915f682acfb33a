/* What the parts that load external weights share. `recipe.py` writes the recipe. */
#include "runtime.h"

/* Texts and lists are offsets in bytes from the recipe's start. */
typedef struct {
  int64_t name, type, shape; /* as the file spells them, such as F32 and [64,3] */
  int64_t bytes, is_built_in;
  uint64_t digest; /* of one that is built in */
} Tensor;

/* Steps that fill one stretch of the weights, and depend on no other job. */
typedef struct {
  int64_t steps;
  int64_t start;  /* in floats, among the weights */
  int64_t tensor; /* that is blamed if it fails */
} Job;

typedef struct {
  int64_t floats, scratch_floats, structure, jobs, job_count, tensor_count;
  Tensor tensors[]; /* in the order of their names */
} Recipe;

static inline const char *text_at(const Recipe *recipe, int64_t offset) {
  return (const char *)recipe + offset;
}

static inline float from_bits(uint32_t bits) {
  return (union { uint32_t bits; float value; }){bits}.value;
}

/* Finds each tensor's offset in the file, or else writes why not. */
bool tilestep_find_tensors(const Recipe *recipe, int file, uint64_t size, bool needs_built_in,
                           uint64_t *offsets, char *why);
bool tilestep_read(int file, void *to, uint64_t bytes, uint64_t offset);

/* A step is its kind, its number of words, three places, and numbers. A place is four times an
 * offset in floats, plus 0 for the scratch, 1 for the job's stretch or 2 for the recipe. */
enum { END, READ, CLEAN, MAP, BLOCKS, TRANSFORM, CHANNEL_WEIGHTS, BALANCE, PANELS, STEPS };
bool tilestep_are_finite(const float *values, int64_t count);
/* False if it met a weight that is not finite. */
bool tilestep_pack(int64_t kind, float *const *places, const int64_t *numbers);
