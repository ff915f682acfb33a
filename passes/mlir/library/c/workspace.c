/* The working memory of a call: one region, which is kept for later calls.
 *
 * A buffer goes to the lowest offset that is free, so a layer reuses the bytes that were just given
 * back. Offsets do not depend on the region's size: a buffer that falls beyond its end is allocated
 * apart, and after the call the region grows to the highest end. The same call then allocates
 * nothing. */
#include "runtime.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, WORTH_HUGE_PAGES = 256 << 10 };

/* Regions that no call has, each with its size in its first word. A lock would not survive `fork`. */
static _Alignas(LINE_PAIR) uint64_t *_Atomic idle[MOST_THREADS];

/* Linux grants more memory than it has, and kills the process that then uses it. */
static bool fits_machine(uint64_t bytes) {
  return bytes <= (uint64_t)get_phys_pages() * getpagesize();
}

static uint64_t *take_idle(void) {
  for (int i = 0; i < MOST_THREADS; i++) {
    uint64_t *region = PEEK(idle + i) ? atomic_exchange(idle + i, NULL) : NULL;
    if (region) return region;
  }
  return NULL;
}

static void make_idle(uint64_t *region, uint64_t size) {
  *region = size;
  for (int i = 0; i < MOST_THREADS; i++) {
    uint64_t *none = NULL;
    if (atomic_compare_exchange_strong(idle + i, &none, region)) return;
  }
  free(region);
}

void tilestep_trim(void) {
  for (uint64_t *region; (region = take_idle());) free(region);
}

void tilestep_open_workspace(Workspace *space) {
  uint64_t *region = take_idle();
  *space = (Workspace){.region = (char *)region, .size = region ? *region : 0};
}

/* For a workspace with no live block. If memory is short, it is left with no region. */
static void grow(Workspace *space, uint64_t least) {
  if (least <= space->size || !fits_machine(least)) return;
  uint64_t page = least > WORTH_HUGE_PAGES ? HUGE_PAGE : PAGE, size = round_up(least, page);
  free(space->region);
  space->region = aligned_alloc(page, size);
  space->size = space->region ? size : 0;
  if (space->region && page == HUGE_PAGE) madvise(space->region, size, MADV_HUGEPAGE);
}

static void unlink_block(Block **link) {
  Block *block = *link;
  *link = block->next;
  free(block->apart);
}

void tilestep_close_workspace(Workspace *space, bool may_grow) {
  while (space->first) unlink_block(&space->first);
  if (may_grow) grow(space, space->peak);
  if (space->region) make_idle((uint64_t *)space->region, space->size);
}

/* Null if memory is short. */
void *tilestep_take(Workspace *space, uint64_t alignment, uint64_t bytes) {
  alignment = larger(alignment, LINE);
  /* Buffers a whole number of pages apart would fight over the same cache sets. */
  uint64_t room = round_up(bytes, LINE) + (bytes < PAGE ? 0 : 4 * LINE), start = 0, offset, end;
  Block **link = &space->first;
  for (;; start = (*link)->end, link = &(*link)->next) {
    offset = round_up(start + LINE, alignment);
    end = offset + room;
    if (!*link || end <= (*link)->start) break;
  }
  if (!space->first) grow(space, end);
  char *buffer, *apart = NULL;
  if (end <= space->size && alignment <= PAGE) {
    buffer = space->region + offset;
  } else {
    if (fits_machine(end)) apart = aligned_alloc(alignment, round_up(room + alignment, alignment));
    if (!apart) return NULL;
    buffer = apart + alignment;
  }
  Block *block = (Block *)(buffer - LINE);
  *block = (Block){*link, start, end, apart};
  *link = block;
  space->peak = larger(space->peak, end);
  return buffer;
}

/* The buffer may be one that the caller made, and that the source frees. */
void tilestep_give_back(Workspace *space, void *buffer) {
  Block **link = &space->first;
  while (*link && (char *)*link + LINE != buffer) link = &(*link)->next;
  if (*link) unlink_block(link);
  else free(buffer);
}
