// Finds the OpenCL driver and its GPU. The driver is never unloaded, since its threads live on.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

#define MOST_PLATFORMS 16
#define ANY_DEVICE 0xFFFFFFFF

OpenCl cl;
Gpu gpu;

static const char* const driver_names[] = {
#ifdef __ANDROID__
    "libOpenCL.so", "libOpenCL-pixel.so", "libGLES_mali.so", "libmali.so", "libPVROCL.so",
#endif
    "libOpenCL.so.1", "libOpenCL.so", "libmali.so.1",
};

static void* load_library(const char* name) {
  void* loaded = dlopen(name, RTLD_NOW | RTLD_LOCAL);
#ifdef __ANDROID__
  // A maker's library that isn't listed as public can only be loaded in the maker's namespace.
  void* support = loaded ? NULL : dlopen("libvndksupport.so", RTLD_NOW | RTLD_LOCAL);
  void* (*load)(const char*, int) = support ? dlsym(support, "android_load_sphal_library") : NULL;
  if (load) loaded = load(name, RTLD_NOW | RTLD_LOCAL);
#endif
  return loaded;
}

static bool load_functions(void* loaded) {
  // A Pixel's library has to be switched on, and hands out its functions itself.
  void (*enable)(void) = dlsym(loaded, "enableOpenCL");
  void* (*find)(const char*) = enable ? dlsym(loaded, "loadOpenCLPointer") : NULL;
  if (enable) enable();
#define LOAD(result, name, ...) \
  if (!(cl.name = find ? find("cl" #name) : dlsym(loaded, "cl" #name))) return false;
  OPENCL_FUNCTIONS(LOAD)
  return true;
}

// A device of another kind serves where there is no GPU.
static bool pick_device(void) {
  Handle platforms[MOST_PLATFORMS];
  uint32_t count = 0;
  if (cl.GetPlatformIDs(MOST_PLATFORMS, platforms, &count)) return false;
  static const uint64_t types[] = {CL_DEVICE_TYPE_GPU, ANY_DEVICE};
  for (int kind = 0; kind < 2; ++kind) {
    for (uint32_t i = 0; i < count && i < MOST_PLATFORMS; ++i) {
      if (cl.GetDeviceIDs(platforms[i], types[kind], 1, &gpu.device, NULL) == 0) return true;
    }
  }
  gpu.device = NULL;
  return false;
}

// As one line of printable ASCII, which the probe and a library both see alike.
static void read_name(uint32_t property, char* name) {
  char whole[4096] = "";
  cl.GetDeviceInfo(gpu.device, property, sizeof(whole) - 1, whole, NULL);
  size_t length = 0;
  for (const char* each = whole; *each && length < NAME_BYTES - 1; ++each) {
    if (*each >= ' ' && *each <= '~') name[length++] = *each;
  }
  while (length && name[length - 1] == ' ') --length;
  name[length] = '\0';
}

static bool find_gpu(void) {
  const char* chosen = getenv("FARM_OPENCL_LIBRARY");
  const char* const* names = chosen && *chosen ? &chosen : driver_names;
  const size_t count = names == driver_names ? sizeof(driver_names) / sizeof(*driver_names) : 1;
  if (!gpu.device) fail(FARM_NO_GPU, "No OpenCL driver was found: %s doesn't load.", names[0]);
  for (size_t i = 0; i < count && !gpu.device; ++i) {
    void* loaded = load_library(names[i]);
    if (loaded && !load_functions(loaded)) {
      fail(FARM_NO_GPU, "No OpenCL driver was found: %s lacks OpenCL 1.2.", names[i]);
    } else if (loaded && !pick_device()) {
      fail(FARM_NO_GPU, "No OpenCL driver was found: %s lists no device.", names[i]);
    }
  }
  if (!gpu.device) return false;
  read_name(CL_DEVICE_NAME, gpu.name);
  read_name(CL_DEVICE_VERSION, gpu.version);
  read_name(CL_DRIVER_VERSION, gpu.driver);
  return true;
}

bool succeeded(int error, const char* action) {
  static const struct {
    int error;
    const char* meaning;
  } known[] = {{-4, ": no memory left"}, {-5, ": out of resources"},  {-6, ": no memory left"},
               {-54, ": the work group is too large"}, {-55, ": the work group is too large"},
               {-61, ": the buffer is too large"}};
  if (!error) return true;
  fail(FARM_NO_GPU, "%s can't %s (OpenCL error %d", gpu.name, action, error);
  for (size_t i = 0; i < sizeof(known) / sizeof(*known); ++i) {
    if (known[i].error == error) extend_message("%s", known[i].meaning);
  }
  extend_message(").");
  return false;
}

bool open_gpu(void) {
  if (gpu.timed_queue) return true;
  if (!find_gpu()) return false;
  int error = 0;
  gpu.context = cl.CreateContext(NULL, 1, &gpu.device, NULL, NULL, &error);
  if (!error) gpu.queue = cl.CreateCommandQueue(gpu.context, gpu.device, 0, &error);
  if (!error) {
    gpu.timed_queue =
        cl.CreateCommandQueue(gpu.context, gpu.device, CL_QUEUE_PROFILING_ENABLE, &error);
  }
  if (error) close_gpu();
  return succeeded(error, "be opened");
}

void close_gpu(void) {
  if (gpu.timed_queue) cl.ReleaseCommandQueue(gpu.timed_queue);
  if (gpu.queue) cl.ReleaseCommandQueue(gpu.queue);
  if (gpu.context) cl.ReleaseContext(gpu.context);
  gpu.timed_queue = gpu.queue = gpu.context = NULL;
}

Handle new_buffer(size_t bytes, const void* constant_content) {
  const uint64_t use =
      constant_content ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
  int error = 0;
  Handle buffer = cl.CreateBuffer(gpu.context, use, bytes, constant_content, &error);
  return succeeded(error, "make a buffer") ? buffer : NULL;
}
