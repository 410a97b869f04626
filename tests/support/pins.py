"""Libraries that do to a server's threads what phones' kernels do."""

import contextlib
import os
import subprocess

from tests.support.tools import require

# A kernel that lets its thread roam in its first `losses` calls, and one that counts those calls.
# A third only takes time.
LOSING = """
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <string.h>
typedef struct { int32_t kind, padding; int64_t number; } Value;
static int64_t calls;
int __tvm_ffi_lose(void* self, Value* losses, int count, Value* result) {
  cpu_set_t anywhere;
  memset(&anywhere, 0xff, sizeof(anywhere));
  return calls++ < losses->number ? sched_setaffinity(0, sizeof(anywhere), &anywhere) : 0;
}
int __tvm_ffi_calls(void* self, Value* arguments, int count, Value* result) {
  *result = (Value){1, 0, calls};
  return 0;
}
int __tvm_ffi_spin(void* self, Value* arguments, int count, Value* result) {
  for (volatile int left = 10000000; left; --left) {}
  return 0;
}
"""

# To preload. As under Qualcomm's core_ctl, no single core can be had until there is load.
HALTED = """
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t* cores) {
  struct stat tasks;
  stat("/proc/self/task", &tasks);
  int is_loaded = tasks.st_nlink - 2 > 2;
  if (is_loaded || CPU_COUNT_S(size, cores) > 1) {
    return syscall(SYS_sched_setaffinity, thread, size, cores);
  }
  errno = EINVAL;
  return -1;
}
int pthread_setaffinity_np() { return EINVAL; }
"""

# To preload. Every thread is always found on another core than its own.
UNPINNED = "int sched_getcpu(void) { return 1000; }"


def compile_library(source, path):
    command = [require("cc"), "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@contextlib.contextmanager
def busy_loops(cpus):
    """Other work, on each of these cores."""
    with contextlib.ExitStack() as stack:
        for cpu in cpus:
            loop = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(loop.kill)
            os.sched_setaffinity(loop.pid, [cpu])
        yield


def unpinned_library(folder):
    return compile_library(UNPINNED, folder / "unpinned.so")
