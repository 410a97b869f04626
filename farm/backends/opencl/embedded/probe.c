// Prints what the driver says of the GPU, as farm/target.py names it, or why there is none.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

#define MOST_SECONDS 20

// All targets are little-endian, so this serves numbers of any size.
static unsigned long long number(uint32_t property) {
  unsigned long long value = 0;
  cl.GetDeviceInfo(gpu.device, property, sizeof(value), &value, NULL);
  return value;
}

static void describe(void) {
  static char extensions[1 << 16];
  cl.GetDeviceInfo(gpu.device, CL_DEVICE_EXTENSIONS, sizeof(extensions) - 1, extensions, NULL);
  size_t sides[16] = {0}, group = number(CL_DEVICE_MAX_WORK_GROUP_SIZE);
  cl.GetDeviceInfo(gpu.device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof(sides), sides, NULL);
  for (int axis = 0; axis < 2; ++axis) group = sides[axis] < group ? sides[axis] : group;
  printf("\n@@name %s\n@@version %s\n@@driver %s\n", gpu.name, gpu.version, gpu.driver);
  printf("@@units %llu\n@@group %zu\n", number(CL_DEVICE_MAX_COMPUTE_UNITS), group);
  printf("@@local_bytes %llu\n", number(CL_DEVICE_LOCAL_MEM_SIZE));
  printf("@@buffer_bytes %llu\n", number(CL_DEVICE_MAX_MEM_ALLOC_SIZE));
  printf("@@image_pixels %llu\n",
         number(CL_DEVICE_IMAGE_SUPPORT) ? number(CL_DEVICE_IMAGE_MAX_BUFFER_SIZE) : 0);
  printf("@@half %d\n", strstr(extensions, "cl_khr_fp16") != NULL);
  printf("@@is_cpu %d\n", number(CL_DEVICE_TYPE) == CL_DEVICE_TYPE_CPU);
}

int main(void) {
  alarm(MOST_SECONDS);
  if (open_gpu()) {
    describe();
  } else {
    printf("\n@@absent %s\n", farm_error());
  }
  fflush(stdout);
  _exit(0);  // A driver may hang or crash as it is torn down.
}
