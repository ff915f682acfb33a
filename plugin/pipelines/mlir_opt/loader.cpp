// The file that mlir-opt is given. It uses nothing of MLIR, so it loads in any build and can say
// when that is not the build that the passes were compiled for. They would crash there.
#include <dlfcn.h>
#include <sys/stat.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "settings.h"

// The layout of mlir::PassPluginLibraryInfo.
struct PluginInfo {
  uint32_t apiVersion;
  const char *name, *version;
  void (*registerPasses)();
};

[[noreturn]] static void refuse(const char *cause, const char *detail) {
  std::fprintf(stderr, "error: tilestep: %s%s; get a plugin from `tilestep plugin-path --mlir-opt PATH`\n",
               cause, detail);
  std::exit(1);
}

extern "C" PluginInfo mlirGetPassPluginInfo() {
  struct stat self;
  if (stat("/proc/self/exe", &self) || self.st_size != kToolSize || self.st_mtime != kToolTime)
    refuse("this plugin was built for another mlir-opt: ", kTool);
  void *passes = dlopen(kPasses, RTLD_NOW);
  void *describe = passes ? dlsym(passes, "tilestepPluginInfo") : nullptr;
  if (!describe) refuse("the plugin's passes do not load: ", dlerror());
  return reinterpret_cast<PluginInfo (*)()>(describe)();
}
