/* Ties the threads of pool.ll to the life of the library and of the process. */
#include <pthread.h>

void tilestep_forget_workers(void), tilestep_stop_workers(void);

/* The C library drops the handler when this library is unloaded. */
__attribute__((constructor)) static void load(void) {
  pthread_atfork(0, 0, tilestep_forget_workers);
}

__attribute__((destructor)) static void unload(void) { tilestep_stop_workers(); }
