// What harness.c shares with the adapter for ONNX Runtime, so that both are timed alike.
#ifndef FARM_HARNESS_H_
#define FARM_HARNESS_H_

#include <dirent.h>
#include <dlfcn.h>
#include <string.h>

#include "internal.h"

#define HEADER_BYTES 320
#define NAP_NANOSECONDS 1000000
#define MOST_NAPS 1000
#define CLOCK_OF_THREAD(id) ((clockid_t)(~(id) << 3 | 6))  // as pthread_getcpuclockid makes it

static inline size_t packet_bytes(const FarmTensor* tensor) {
  return HEADER_BYTES + (tensor->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static inline void read_packet(char* packet, FarmTensor* tensors, int count) {
  for (FarmTensor* each = tensors; each < tensors + count; ++each) {
    const int64_t* header = (const int64_t*)packet;
    *each = (FarmTensor){NULL, packet + HEADER_BYTES, header[0], header[1], header[2], {0}};
    memcpy(each->shape, header + 3, sizeof(each->shape));
    packet += packet_bytes(each);
  }
}

// Writes the header of a tensor whose data is in a packet.
static inline void describe(const FarmTensor* tensor) {
  int64_t* header = (int64_t*)((char*)tensor->data - HEADER_BYTES);
  header[0] = tensor->bytes, header[1] = tensor->type, header[2] = tensor->rank;
  memcpy(header + 3, tensor->shape, sizeof(tensor->shape));
}

static inline int answer_with_bytes(const void* data, size_t size, TVMFFIAny* result) {
  __typeof__(&TVMFFIBytesFromByteArray) as_bytes = dlsym(RTLD_DEFAULT, "TVMFFIBytesFromByteArray");
  return as_bytes(&(TVMFFIByteArray){data, size}, result);
}

static inline int note_cores(int thread, Group* group, void* cores) {
  (void)group;
  if (thread >= FARM_MAX_THREADS) return 0;
  sched_getaffinity(0, sizeof(cpu_set_t), (cpu_set_t*)cores + thread);
  return 0;
}

// A server pins only TVM's threads, so each thread of a model takes the cores of one of those.
static inline const cpu_set_t* cores_of_tvm_threads(Launcher* launcher) {
  static cpu_set_t cores[FARM_MAX_THREADS];
  launcher(note_cores, cores, 0);
  return cores;
}

// The process's clock has a running thread's time only up to the last tick, as much as 10 ms ago.
// Reading that thread's own clock brings it up to date.
static inline double work_of_other_threads(void) {
  DIR* threads = opendir("/proc/self/task");
  for (const struct dirent* each; threads && (each = readdir(threads));) {
    const unsigned id = strtoul(each->d_name, NULL, 10);
    if (id) clock_gettime(CLOCK_OF_THREAD(id), &(struct timespec){0, 0});
  }
  if (threads) closedir(threads);
  const double all = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  return all - seconds_on(CLOCK_THREAD_CPUTIME_ID);
}

// TVM's threads and other libraries' spin for a while after their work, on the same cores.
static inline void wait_for_other_threads(void) {
  for (int nap = 0; nap < MOST_NAPS; ++nap) {
    const double before = work_of_other_threads();
    nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
    if (work_of_other_threads() - before < 1e-9 * NAP_NANOSECONDS / 10) return;
  }
}

// The arguments are three for `pass`, a number of passes and a number of repeats. After one pass to
// warm up, it gives the seconds of a pass in each repeat, and then the CPU time of a pass. With
// `has_own_threads`, no other thread is running before or after.
static inline int time_passes(TVMFFISafeCallType pass, const TVMFFIAny* arguments,
                              bool has_own_threads, TVMFFIAny* result) {
  const int64_t number = arguments[3].v_int64, repeat = arguments[4].v_int64;
  double* seconds = calloc(repeat + 1, sizeof(double));
  if (!seconds) return -1;
  if (has_own_threads) wait_for_other_threads();
  int status = pass(NULL, arguments, 3, NULL);
  const double others_before = work_of_other_threads();
  const double own_before = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  for (int i = 0; i < repeat && !status; ++i) {
    const double start = seconds_on(CLOCK_MONOTONIC);
    for (int n = 0; n < number && !status; ++n) status = pass(NULL, arguments, 3, NULL);
    seconds[i] = (seconds_on(CLOCK_MONOTONIC) - start) / number;
  }
  const double own = seconds_on(CLOCK_THREAD_CPUTIME_ID) - own_before;
  seconds[repeat] = (own + work_of_other_threads() - others_before) / (number * repeat);
  if (has_own_threads) wait_for_other_threads();
  if (!status) status = answer_with_bytes(seconds, (repeat + 1) * sizeof(double), result);
  free(seconds);
  return status;
}

#endif  // FARM_HARNESS_H_
