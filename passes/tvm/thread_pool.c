/* The fork that kernels call, on TVM's own pool: two pools that both spin while idle would take
 * each other's cores. */
#include <stdint.h>

typedef struct {
  void *sync_handle;
  int32_t num_task;
} Group;

int TVMBackendParallelLaunch(int (*task)(int, Group *, void *), void *data, int num_task);

typedef struct {
  void (*routine)(int64_t, void *);
  void *frame;
  int64_t count;
} Job;

static int work(int task, Group *group, void *data) {
  Job *job = data;
  for (int64_t index = task; index < job->count; index += group->num_task)
    job->routine(index, job->frame);
  return 0;
}

void tilestep_fork(void (*routine)(int64_t, void *), void *frame, int64_t count) {
  Job job = {routine, frame, count};
  TVMBackendParallelLaunch(work, &job, 0);
}
