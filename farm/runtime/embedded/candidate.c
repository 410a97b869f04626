// Linked to a kernel that is timed alone, so that its threads share work as they will in a model.
#include <dlfcn.h>

#include "internal.h"

static int launch_in_tvm(Task* task, void* closure, int task_count) {
  static Launcher* launcher;
  if (!launcher) launcher = dlsym(RTLD_DEFAULT, "TVMBackendParallelLaunch");
  Sharing sharing;
  start_sharing(&sharing, task, closure);
  return launcher(take_share, &sharing, task_count);
}

// Hidden, or TVM's loader would put its own here.
__attribute__((visibility("hidden"))) Launcher* __TVMBackendParallelLaunch = launch_in_tvm;
