// An OpenCL driver that hands everything to the real one. It counts waits and live objects, and
// with FAULTY set, fails in a different way for each size of work group. The variables that start
// with GPU_ have it pass for another.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "opencl.h"

#define REAL(name) \
  ((__typeof__(((OpenCl*)0)->name))dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), "cl" #name))

int waits, live, compiled, launches;

#define MAKER(name, parameters, arguments) \
  Handle cl##name parameters { return ++live, REAL(name) arguments; }
#define RELEASER(name) \
  int clRelease##name(Handle object) { return --live, REAL(Release##name)(object); }

MAKER(CreateContext, (const intptr_t* a, uint32_t b, const Handle* c, void* d, void* e, int* f),
      (a, b, c, d, e, f))
MAKER(CreateCommandQueue, (Handle a, Handle b, uint64_t c, int* d), (a, b, c, d))
MAKER(CreateBuffer, (Handle a, uint64_t b, size_t c, const void* d, int* e), (a, b, c, d, e))
MAKER(CreateImage,
      (Handle a, uint64_t b, const ImageFormat* c, const ImageDescription* d, void* e, int* f),
      (a, b, c, d, e, f))
MAKER(CreateKernel, (Handle a, const char* b, int* c), (a, b, c))
MAKER(CreateProgramWithBinary,
      (Handle a, uint32_t b, const Handle* c, const size_t* d, const char** e, int* f, int* g),
      (a, b, c, d, e, f, g))
RELEASER(Context)
RELEASER(CommandQueue)
RELEASER(MemObject)
RELEASER(Kernel)
RELEASER(Program)
RELEASER(Event)

int clFinish(Handle queue) { return ++waits, REAL(Finish)(queue); }

int clEnqueueReadBuffer(Handle queue, Handle buffer, uint32_t blocks, size_t offset, size_t bytes,
                        void* to, uint32_t count, const Handle* events, Handle* event) {
  waits += blocks;
  return REAL(EnqueueReadBuffer)(queue, buffer, blocks, offset, bytes, to, count, events, event);
}

int clGetDeviceInfo(Handle device, uint32_t property, size_t bytes, void* to, size_t* size) {
  const char* own = property == CL_DEVICE_NAME       ? getenv("GPU_NAME")
                    : property == CL_DEVICE_VERSION ? getenv("GPU_VERSION")
                    : property == CL_DRIVER_VERSION ? getenv("GPU_DRIVER")
                                                    : NULL;
  if (own) return strncpy(to, own, bytes), 0;
  return REAL(GetDeviceInfo)(device, property, bytes, to, size);
}

int clGetKernelWorkGroupInfo(Handle kernel, Handle device, uint32_t property, size_t bytes, void* to,
                             size_t* size) {
  if (getenv("GPU_KERNEL_LIMIT")) return *(size_t*)to = atoi(getenv("GPU_KERNEL_LIMIT")), 0;
  return REAL(GetKernelWorkGroupInfo)(kernel, device, property, bytes, to, size);
}

// With GPU_TICK, the clock says that any work took that many nanoseconds, even a negative number.
int clGetEventProfilingInfo(Handle event, uint32_t property, size_t bytes, void* to, size_t* size) {
  if (!getenv("GPU_TICK")) return REAL(GetEventProfilingInfo)(event, property, bytes, to, size);
  const int elapsed = property == CL_PROFILING_COMMAND_END ? atoi(getenv("GPU_TICK")) : 0;
  return *(uint64_t*)to = 1000000 + elapsed, 0;
}

int clEnqueueFillBuffer(Handle queue, Handle buffer, const void* pattern, size_t width, size_t start,
                        size_t bytes, uint32_t count, const Handle* events, Handle* event) {
  if (getenv("GPU_IS_FULL")) return -4;
  return REAL(EnqueueFillBuffer)(queue, buffer, pattern, width, start, bytes, count, events, event);
}

Handle clCreateProgramWithSource(Handle context, uint32_t count, const char** texts,
                                 const size_t* lengths, int* error) {
  const char* broken = "__kernel void k0(void) { no_such_name; }";
  if (getenv("FAULTY") && strstr(*texts, "reqd_work_group_size(256,")) texts = &broken;
  ++live, ++compiled;
  return REAL(CreateProgramWithSource)(context, count, texts, lengths, error);
}

int clEnqueueNDRangeKernel(Handle queue, Handle kernel, uint32_t axes, const size_t* offset,
                           const size_t* global, const size_t* local, uint32_t count,
                           const Handle* events, Handle* event) {
  if (getenv("FAULTY") && *local == 128) return -54;
  if (getenv("FAULTY") && *local == 32) abort();
  while (getenv("FAULTY") && *local == 16) pause();
  if (getenv("GPU_REFUSES_LAUNCHES")) return -5;
  while (getenv("GPU_IS_STUCK")) usleep(1000);
  live += event != NULL, ++launches;
  return REAL(EnqueueNDRangeKernel)(queue, kernel, axes, offset, global, local, count, events,
                                    event);
}
