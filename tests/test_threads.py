"""The thread pool: alone, in a library, and in the worker."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from support import ROOT, network_of, run_c

import tilestep
from tilestep.passes.measure.cores import pinned_cores, usable_count
from tilestep.passes.measure.worker import Worker
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library import runtime

LAYER = "mb1ic32ih28oc64kh3ph1"
POOL = """
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
void tilestep_fork(void (*)(int64_t, void *), void *, int64_t), tilestep_stop_workers(void);
typedef struct { int runs[9]; pthread_t thread[9]; } Seen;
static void note(int64_t index, void *frame) {
  Seen *seen = frame;
  seen->runs[index]++;
  seen->thread[index] = pthread_self();
}
static Seen run(int count) {
  Seen seen = {{0}};
  tilestep_fork(note, &seen, count);
  for (int i = 0; i < 9; i++) CHECK(seen.runs[i] == (i < count));
  return seen;
}
static void *rival(void *unused) {
  for (int i = 0; i < 1000; i++) run(i % 10);
  return 0;
}
int main(void) {
  struct rlimit space, none;
  getrlimit(RLIMIT_AS, &space);
  none = (struct rlimit){0, space.rlim_max};
  setrlimit(RLIMIT_AS, &none);  /* no thread can start */
  run(5);
  setrlimit(RLIMIT_AS, &space);

  Seen first = run(9);
  CHECK(first.thread[0] == pthread_self());
  for (int i = 0; i < 9; i++) for (int j = 0; j < i; j++) CHECK(first.thread[i] != first.thread[j]);
  for (int i = 0; i < 300; i++) {
    if (i % 10 == 0) usleep(i * 20);  /* before, as and after the workers fall asleep */
    CHECK(!memcmp(run(2 + i % 8).thread, first.thread, (2 + i % 8) * sizeof(pthread_t)));
  }
  pthread_t rivals[3];
  for (int i = 0; i < 3; i++) pthread_create(rivals + i, 0, rival, 0);
  for (int i = 0; i < 3; i++) pthread_join(rivals[i], 0);
  tilestep_stop_workers();
  CHECK(run(3).thread[2] == pthread_self());
  printf("done");
}
"""
SERVER = """
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
static int (*run)(float *, float *, float *), (*set_threads)(int), (*get_threads)(void), stop;
static float x[28 * 28 * 32], w[64 * 9 * 32];
static int threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = -2;
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}
static void call(void) {
  float y[28][28][64] = {{{0}}};
  CHECK(run(x, w, **y) == 0);
  for (int i = 1; i < 27; i++) for (int k = 0; k < 64; k++) CHECK((int)(y[i][i][k] + .5) == 288);
}
static void *serve(void *unused) {
  while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) call();
  return 0;
}
int main(void) {
  for (size_t i = 0; i < sizeof x / 4; i++) x[i] = w[i % (sizeof w / 4)] = 1;
  for (int round = 0; round < 3; round++) {
    void *library = dlopen("./net.so", RTLD_NOW);
    run = dlsym(library, "net_run");
    set_threads = dlsym(library, "net_set_threads");
    get_threads = dlsym(library, "net_get_threads");
    CHECK(get_threads() == 2 && set_threads(-1) && set_threads(1025) && get_threads() == 2);
    CHECK(!set_threads(7) && get_threads() == 7);
    call();
    CHECK(threads() > 1);
    pthread_t other;
    stop = 0;
    pthread_create(&other, 0, serve, 0);
    for (int i = 0; i < 6; i++) {
      set_threads(i);
      call();
      int status;
      if (!fork()) {
        set_threads(0);
        call();
        exit(threads() != 2);
      }
      CHECK(wait(&status) > 0 && status == 0);
    }
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    pthread_join(other, 0);
    CHECK(!dlclose(library) && !dlopen("./net.so", RTLD_NOW | RTLD_NOLOAD));
    while (threads() > 1) usleep(1000);  /* one that was joined is listed a little longer */
    if (!fork()) _exit(0);  /* no handler of the library is left behind */
    int status;
    CHECK(wait(&status) > 0 && status == 0);
  }
  printf("done");
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    tilestep.apply(LAYER, threads=2, weights="argument", db=folder / "none").save(folder / "net.so")
    return folder / "net.so"


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_each_index_runs_once_and_keeps_its_thread(architecture, tmp_path):
    tools = {}
    if architecture != platform.machine():
        runner = [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu"]
        tools = {"compiler": f"{architecture}-linux-gnu-gcc", "runner": runner}
        if not (shutil.which(runner[0]) and shutil.which(tools["compiler"])):
            pytest.skip(f"needs {runner[0]} and {tools['compiler']}")
    (tmp_path / "pool.o").write_bytes(runtime.part("pool", architecture))
    assert run_c(POOL, tmp_path, "pool.o", **tools) == "done"


def test_a_library_survives_forks_rival_calls_and_unloading(library):
    assert run_c(SERVER, library.parent) == "done"


def test_each_model_has_its_own_count(library):
    assert [tilestep.load(library, threads=n).threads for n in (5, None)] == [5, 2]
    for bad in (0, -1, 1025, 1.5, "2", True):
        with pytest.raises(tilestep.InputError, match="threads must be"):
            tilestep.load(library, threads=bad)


def test_compiled_code_has_threads_after_a_fork():
    code = f"""if True:
        import os, numpy, tilestep
        model = tilestep.apply("{LAYER}", threads=2, weights="argument").compile()
        inputs = numpy.ones((1, 28, 28, 32), "f"), numpy.ones((64, 3, 3, 32), "f")
        expected = model(*inputs)
        if not os.fork():
            print((model(*inputs) == expected).all(), len(os.listdir("/proc/self/task")))
        else:
            os.wait()"""
    output = subprocess.check_output([sys.executable, "-P", "-c", code], text=True, timeout=120)
    assert output.split() == ["True", "2"]


def cores_of_a_team():
    before = set(os.listdir("/proc/self/task"))
    for _ in range(2):
        runtime.symbols_for([b"tilestep_fork"])
    team = [0, *map(int, set(os.listdir("/proc/self/task")) - before)]
    return [os.sched_getaffinity(thread) for thread in team], pinned_cores()


@pytest.mark.skipif(usable_count() < 2, reason="needs two cores")
def test_the_worker_has_one_pool_with_a_core_for_each_thread(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests")
    with closing(Worker(2, __name__)) as worker:
        masks, cores = worker.call(60, cores_of_a_team)
    assert masks == [{cores[0]}, {cores[1]}]


def test_generated_code_sees_the_count_of_its_call():
    text = """func.func private @tilestep_threads() -> index
      func.func @main() -> index {
        %count = func.call @tilestep_threads() : () -> index
        return %count : index
      }"""
    model = network_of(text, threads=3).compile(lambda site: None).load()
    assert model() == 3
    model.threads = 5
    assert model() == 5


PIECES = """
#include <unistd.h>
void tilestep_in_pieces(void (*)(int64_t, int64_t, void *), void *, int64_t, int64_t);
static int runs[40], by[40];
void share(int64_t worker, int64_t piece, void *frame) {
  int64_t slow = *(int64_t *)frame;
  __atomic_fetch_add(runs + piece, 1, __ATOMIC_RELAXED);
  by[piece] = worker;
  if (worker == slow) for (int i = 0; i < 40; i++) while (!__atomic_load_n(runs + i, 2)) usleep(50);
}
void forked(int64_t workers, int64_t pieces, int64_t slow) {
  tilestep_in_pieces(share, &slow, workers, pieces);
}
int main(void) {
  for (int i = 0; i < 2000; i++) {
    int workers = 1 + i % 8, pieces = 1 + i % 5;
    memset(runs, 0, sizeof runs);
    forked(workers, pieces, -1);
    for (int j = 0; j < 40; j++) CHECK(runs[j] == (j < workers * pieces));
  }
  memset(runs, 0, sizeof runs);
  forked(2, 20, 1);  /* worker 1 stays in its first piece until all others have been begun */
  for (int j = 0; j < 40; j++) CHECK(runs[j] == 1 && (by[j] == 0 || j == 20));
  printf("done");
}
"""


def test_each_piece_runs_once_and_an_idle_worker_helps_a_slow_one(tmp_path):
    for name in ("shares", "pool"):
        (tmp_path / f"{name}.o").write_bytes(runtime.part(name, host_target().isa.architecture))
    assert run_c(PIECES, tmp_path, "shares.o", "pool.o") == "done"
