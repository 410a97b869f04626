// Calls each kernel of a library once, on zeros, between the marks that blocks.c looks for. Like
// farm's own runner, it is preloaded into a program that never gets to start.
//
// The standard input has the library's path, then for each kernel its name and the number of its
// arguments, and for each of those its type, its rank and its shape.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#define MOST_AXES 32
#define MEMORY_BYTES (1 << 30)
#define ALIGNMENT 64

static char* unused;

static void* take(int device, int id, uint64_t bytes, int code, int bits) {
  (void)device, (void)id, (void)code, (void)bits;
  char* taken = unused;
  unused += (bytes + ALIGNMENT) & -ALIGNMENT;
  return taken;
}

static int give_back(int device, int id, void* memory) {
  (void)device, (void)id;
  unused = memory;
  return 0;
}

static int launch(int (*task)(int, void*, void*), void* closure, int count) {
  (void)count;
  struct {
    void* barrier;
    int32_t tasks;
  } group = {NULL, 1};
  return task(0, &group, closure);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (fputs(kind, stderr); count--;) fputs(*parts++, stderr);
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

static void provide(void* library, const char* name, void* function) {
  void** slot = dlsym(library, name);
  if (slot) *slot = function;
}

static int number(void) {
  int value;
  if (scanf("%d", &value) != 1) _exit(1);
  return value;
}

static void call(TVMFFISafeCallType kernel, int count) {
  char* memory = unused =
      mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  DLTensor tensors[count];
  TVMFFIAny arguments[count], result = {.type_index = kTVMFFINone};
  int64_t shapes[count][MOST_AXES];
  for (int i = 0; i < count; ++i) {
    const int type = number(), rank = number();
    uint64_t bytes = (type & 0xff) / 8;
    for (int axis = 0; axis < rank; ++axis) bytes *= shapes[i][axis] = number();
    const DLDataType dtype = {type >> 8, type & 0xff, 1};
    tensors[i] = (DLTensor){take(0, 0, bytes, 0, 0), {kDLCPU, 0}, rank, dtype, shapes[i], NULL, 0};
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_int64 = 0};
    arguments[i].v_ptr = &tensors[i];
  }
  getppid();
  if (kernel(NULL, arguments, count, &result)) _exit(1);
  getppid();
  munmap(memory, MEMORY_BYTES);
}

__attribute__((constructor)) void call_all(void) {
  char name[4096];
  dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
  void* library = scanf("%4095[^\n]", name) == 1 ? dlopen(name, RTLD_NOW) : NULL;
  if (!library) fputs(dlerror(), stderr), _exit(1);
  provide(library, "__TVMBackendAllocWorkspace", take);
  provide(library, "__TVMBackendFreeWorkspace", give_back);
  provide(library, "__TVMBackendParallelLaunch", launch);
  while (scanf("%4095s", name) == 1) call(dlsym(library, name), number());
  _exit(0);
}
