/* The three OpenMP calls that kernels make, on TVM's own pool: two pools that both spin while
 * idle would take each other's cores. */
#include <stdint.h>

typedef struct {
  void *sync_handle;
  int32_t num_task;
} Group;

int TVMBackendParallelLaunch(int (*task)(int, Group *, void *), void *data, int num_task);

typedef struct {
  void (*member)(void *);
  void *frame;
  int wanted;
} Team;

static __thread int number, size;

int omp_get_thread_num(void) { return number; }
int omp_get_num_threads(void) { return size; }

static int join(int task, Group *group, void *data) {
  Team *team = data;
  number = task;
  size = group->num_task < team->wanted ? group->num_task : team->wanted;
  if (number < size) team->member(team->frame);
  return 0;
}

void GOMP_parallel(void (*member)(void *), void *frame, unsigned wanted, unsigned flags) {
  (void)flags;
  Team team = {member, frame, (int)wanted};
  TVMBackendParallelLaunch(join, &team, 0);
}
