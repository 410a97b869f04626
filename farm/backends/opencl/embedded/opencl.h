// The part of OpenCL 1.2 that farm uses. The NDK has no such header, and no library to link to.
#ifndef FARM_OPENCL_H_
#define FARM_OPENCL_H_

#include <stddef.h>
#include <stdint.h>

typedef void* Handle;  // a platform, device, context, queue, buffer, program, kernel or event

enum {
  CL_DEVICE_TYPE_CPU = 1 << 1,
  CL_DEVICE_TYPE_GPU = 1 << 2,
  CL_DEVICE_TYPE = 0x1000,
  CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
  CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
  CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
  CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
  CL_DEVICE_IMAGE_SUPPORT = 0x1016,
  CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
  CL_DEVICE_NAME = 0x102B,
  CL_DRIVER_VERSION = 0x102D,
  CL_DEVICE_VERSION = 0x102F,
  CL_DEVICE_EXTENSIONS = 0x1030,
  CL_DEVICE_IMAGE_MAX_BUFFER_SIZE = 0x1040,
  CL_QUEUE_PROFILING_ENABLE = 1 << 1,
  CL_MEM_READ_WRITE = 1 << 0,
  CL_MEM_READ_ONLY = 1 << 2,
  CL_MEM_COPY_HOST_PTR = 1 << 5,
  CL_RGBA = 0x10B5,
  CL_HALF_FLOAT = 0x10DD,
  CL_FLOAT = 0x10DE,
  CL_MEM_OBJECT_IMAGE1D_BUFFER = 0x10F6,
  CL_PROGRAM_BINARY_SIZES = 0x1165,
  CL_PROGRAM_BINARIES = 0x1166,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
  CL_PROFILING_COMMAND_START = 0x1282,
  CL_PROFILING_COMMAND_END = 0x1283,
};

typedef struct {
  uint32_t order, type;
} ImageFormat;

typedef struct {
  uint32_t type;
  size_t width, height, depth, array_size, row_pitch, slice_pitch;
  uint32_t mip_levels, samples;
  Handle buffer;
} ImageDescription;

// Each function's result, its name without "cl", and its arguments.
#define OPENCL_FUNCTIONS(F)                                                                       \
  F(int, GetPlatformIDs, uint32_t, Handle*, uint32_t*)                                            \
  F(int, GetDeviceIDs, Handle, uint64_t, uint32_t, Handle*, uint32_t*)                            \
  F(int, GetDeviceInfo, Handle, uint32_t, size_t, void*, size_t*)                                 \
  F(Handle, CreateContext, const intptr_t*, uint32_t, const Handle*, void*, void*, int*)          \
  F(Handle, CreateCommandQueue, Handle, Handle, uint64_t, int*)                                   \
  F(Handle, CreateBuffer, Handle, uint64_t, size_t, const void*, int*)                            \
  F(Handle, CreateImage, Handle, uint64_t, const ImageFormat*, const ImageDescription*, void*,    \
    int*)                                                                                         \
  F(Handle, CreateProgramWithSource, Handle, uint32_t, const char**, const size_t*, int*)         \
  F(Handle, CreateProgramWithBinary, Handle, uint32_t, const Handle*, const size_t*,              \
    const char**, int*, int*)                                                                     \
  F(int, BuildProgram, Handle, uint32_t, const Handle*, const char*, void*, void*)                \
  F(int, GetProgramInfo, Handle, uint32_t, size_t, void*, size_t*)                                \
  F(int, GetProgramBuildInfo, Handle, Handle, uint32_t, size_t, void*, size_t*)                   \
  F(Handle, CreateKernel, Handle, const char*, int*)                                              \
  F(int, GetKernelWorkGroupInfo, Handle, Handle, uint32_t, size_t, void*, size_t*)                \
  F(int, SetKernelArg, Handle, uint32_t, size_t, const void*)                                     \
  F(int, EnqueueNDRangeKernel, Handle, Handle, uint32_t, const size_t*, const size_t*,            \
    const size_t*, uint32_t, const Handle*, Handle*)                                              \
  F(int, EnqueueReadBuffer, Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t,            \
    const Handle*, Handle*)                                                                       \
  F(int, EnqueueWriteBuffer, Handle, Handle, uint32_t, size_t, size_t, const void*, uint32_t,     \
    const Handle*, Handle*)                                                                       \
  F(int, EnqueueFillBuffer, Handle, Handle, const void*, size_t, size_t, size_t, uint32_t,        \
    const Handle*, Handle*)                                                                       \
  F(int, GetEventProfilingInfo, Handle, uint32_t, size_t, void*, size_t*)                         \
  F(int, Flush, Handle)                                                                           \
  F(int, Finish, Handle)                                                                          \
  F(int, ReleaseEvent, Handle)                                                                    \
  F(int, ReleaseKernel, Handle)                                                                   \
  F(int, ReleaseProgram, Handle)                                                                  \
  F(int, ReleaseMemObject, Handle)                                                                \
  F(int, ReleaseCommandQueue, Handle)                                                             \
  F(int, ReleaseContext, Handle)

#define AS_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
  OPENCL_FUNCTIONS(AS_FIELD)
} OpenCl;

#endif  // FARM_OPENCL_H_
