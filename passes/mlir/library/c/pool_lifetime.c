/* Ties the pool's threads to the life of a saved library and of the process. */
void tilestep_forget_workers(void), tilestep_stop_workers(void);

/* glibc's functions behind `pthread_atfork`. That alone would leave its handler behind after
 * `dlclose`, since Zig links no start file that finalises the library. */
int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *owner);
void __cxa_finalize(void *owner);

static char owner;

__attribute__((constructor)) static void load(void) {
  __register_atfork(0, 0, tilestep_forget_workers, &owner);
}

__attribute__((destructor)) static void unload(void) {
  tilestep_stop_workers();
  __cxa_finalize(&owner);
}
