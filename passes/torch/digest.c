/* Hashes memory as fast as it can be read, by NH (Black and others, 1999): the sum of the products
 * of pairs of words, each word added to a random key. Whatever two blocks differ in, their sums
 * agree for one key in 2^32, and each block gets two sums. digest.py defines BLOCK, in words. */
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#define VECTOR 32
#else
#define VECTOR 16
#endif

typedef uint32_t Words __attribute__((vector_size(VECTOR), aligned(1)));
typedef uint64_t Pairs __attribute__((vector_size(VECTOR)));
enum { LANES = VECTOR / 4, LINE = 16 };

typedef void Routine(int64_t index, void *frame);
typedef void Fork(Routine *, void *frame, int64_t count);

typedef struct {
  const uint32_t *keys, *const *starts;
  const int64_t *words; /* of each stretch */
  uint64_t *sums;
  int64_t blocks, threads;
} Job;

static Pairs products(const uint32_t *words, const uint32_t *key) {
  Pairs keyed = (Pairs)(*(const Words *)words + *(const Words *)key);
  return (keyed & UINT32_MAX) * (keyed >> 32);
}

static void hash_block(const uint32_t *words, int64_t count, const uint32_t *keys, uint64_t *sums) {
  Pairs first = {0}, second = {0};
  uint32_t padded[LINE] = {0};
  for (int64_t at = 0; at < count && at < BLOCK; at += LINE) {
    const uint32_t *line = words + at;
    if (at + LINE > count) line = memcpy(padded, line, 4 * (count - at));
    for (int i = 0; i < LINE; i += LANES) {
      first += products(line + i, keys + at + i);
      second += products(line + i, keys + BLOCK + at + i);
    }
  }
  sums[0] = sums[1] = 0;
  for (int i = 0; i < LANES / 2; i++) sums[0] += first[i], sums[1] += second[i];
}

static void hash_share(int64_t share, void *frame) {
  const Job *job = frame;
  int64_t first = job->blocks * share / job->threads;
  int64_t end = job->blocks * (share + 1) / job->threads;
  for (int64_t i = 0, block = 0; block < end; i++)
    for (int64_t at = 0; at < job->words[i] && block < end; at += BLOCK, block++)
      if (block >= first)
        hash_block(job->starts[i] + at, job->words[i] - at, job->keys, job->sums + 2 * block);
}

void digest(const uint32_t *keys, const uint32_t *const *starts, const int64_t *words,
            uint64_t *sums, int64_t blocks, int64_t threads, Fork *fork) {
  Job job = {keys, starts, words, sums, blocks, fork ? threads : 1};
  if (job.threads > 1) fork(hash_share, &job, threads);
  else hash_share(0, &job);
}
