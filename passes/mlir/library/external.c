/* The part of interface.c that only a library with external weights has. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int tilestep_load_weights(uint64_t *model, const int64_t *recipe, const char *path,
                          int needs_built_in, char *why);
void tilestep_set_weights(uint64_t *model, void *weights), tilestep_set_failure(const char *text);

enum { PATH_BYTES = 4096 };
static char beside[2 * PATH_BYTES];
/* So that the first call never puts the default in the place of what another thread has loaded. */
static pthread_mutex_t first_load = PTHREAD_MUTEX_INITIALIZER;

/* Now, since the program may change its folder later. */
__attribute__((constructor(102))) static void find_default(void) {
  Dl_info own;
  char folder[PATH_BYTES] = "";
  if (!dladdr(beside, &own) || (*own.dli_fname != '/' && !getcwd(folder, sizeof folder))) return;
  snprintf(beside, sizeof beside - 16, "%s%s%s", folder, *folder ? "/" : "", own.dli_fname);
  char *end = beside + strlen(beside), *suffix = end;
  for (char *at = strrchr(beside, '/'); at < end; at++)
    if (!strncasecmp(at, ".so", 3) && (!at[3] || at[3] == '.')) suffix = at;
  strcpy(suffix, ".safetensors");
}

/* A thread that still calls while the process exits must not fall back on the default. */
__attribute__((destructor(102))) static void drop_weights(void) {
  *beside = 0;
  tilestep_set_weights(model, 0);
}

const int64_t *tilestep_chosen_recipe(void) { return chosen_recipe; }
const char *tilestep_default_weights(void) { return beside; }

static int are_loaded(void) { return __atomic_load_n(model + 3, __ATOMIC_ACQUIRE) != 0; }

static int load_from(const char *path) {
  static _Thread_local char failure[2 * $why_bytes];
  char why[$why_bytes];
  int status = tilestep_load_weights(model, chosen_recipe, path, 1, why);
  if (status) snprintf(failure, sizeof failure, "%.1000s: %s", path, why);
  tilestep_set_failure(status ? failure : "");
  return status;
}

int $load_weights(const char *path) {
  if (!chosen) return TILESTEP_UNSUPPORTED_CPU;
  if (are_loaded()) return load_from(path ? path : beside);
  pthread_mutex_lock(&first_load);
  int status = load_from(path ? path : beside);
  pthread_mutex_unlock(&first_load);
  return status;
}

static int have_weights(void) {
  if (are_loaded()) return TILESTEP_OK;
  pthread_mutex_lock(&first_load);
  int status = are_loaded() ? TILESTEP_OK : load_from(beside);
  pthread_mutex_unlock(&first_load);
  return status;
}
