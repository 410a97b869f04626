// How farm itself checks and times a library: through the C interface and on the library's own
// threads, as an app runs it. The functions take TVM's convention, so that any RPC server can call
// them. rpc/packets.py describes the tensors that go in and out.
#include <dlfcn.h>
#include <string.h>
#include <time.h>

#include "internal.h"

#define HEADER_BYTES 320
#define NAP_NANOSECONDS 1000000
#define MOST_NAPS 1000

static FarmModel* model;

__attribute__((destructor)) static void close_model(void) {
  farm_close(model);
  model = NULL;
}

void use_tvm_threads(bool is_on) {
  model->tvm_launcher = is_on ? find_tvm_launcher() : NULL;
}

static int note_cores(int thread, Group* group, void* closure) {
  (void)group;
  cpu_set_t* cores = closure;
  if (thread < model->threads) sched_getaffinity(0, sizeof(cpu_set_t), &cores[thread]);
  return 0;
}

// A server pins only TVM's threads, so each worker takes the cores of one of those.
static void pin_workers(void) {
  Launcher* launcher = find_tvm_launcher();
  if (!launcher || !model->pool) return;
  cpu_set_t cores[model->threads];
  memset(cores, 0, sizeof(cores));
  launcher(note_cores, cores, 0);
  for (int i = 1; i < model->threads; ++i) {
    sched_setaffinity(thread_of(model->pool, i), sizeof(cpu_set_t), &cores[i]);
  }
}

static int64_t work_of_other_threads(void) {
  return nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) - nanoseconds_on(CLOCK_THREAD_CPUTIME_ID);
}

// TVM's threads and other libraries' spin for a while after their work, on the same cores.
static void wait_for_other_threads(void) {
  for (int nap = 0; nap < MOST_NAPS; ++nap) {
    const int64_t before = work_of_other_threads();
    nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
    if (work_of_other_threads() - before < NAP_NANOSECONDS / 10) return;
  }
}

static size_t packet_bytes(const FarmTensor* tensor) {
  return HEADER_BYTES + (tensor->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

// Takes a code's number or ANY_CODE, and the thread count. Gives the bytes that an answer needs.
int __tvm_ffi_farm_start(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  (void)self, (void)count;
  close_model();
  int code = ANY_CODE;
  for (int i = 0; i < library.code_count; ++i) {
    if (library.codes[i].number == arguments[0].v_int64) code = i;
  }
  const FarmStatus status = open_code(code, arguments[1].v_int64, &model);
  if (status) return raise_in_tvm("RuntimeError");
  pin_workers();
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = 0};
  for (int signature = 0; signature < library.info.signature_count; ++signature) {
    int64_t bytes = HEADER_BYTES;
    for (int i = 0; i < library.info.output_count; ++i) {
      bytes += packet_bytes(&library.info.signatures[signature].outputs[i]);
    }
    if (bytes > result->v_int64) result->v_int64 = bytes;
  }
  return 0;
}

static void read_inputs(char* packet, FarmTensor* inputs) {
  for (FarmTensor* each = inputs; each < inputs + library.info.input_count; ++each) {
    const int64_t* header = (const int64_t*)packet;
    *each = (FarmTensor){NULL, packet + HEADER_BYTES, header[0], header[1], header[2], {0}};
    memcpy(each->shape, header + 3, sizeof(each->shape));
    packet += packet_bytes(each);
  }
}

static void place_outputs(char* packet, const FarmTensor* inputs, FarmTensor* outputs) {
  int signature = library.info.signature_count - 1;
  while (signature && !inputs_fit(signature, inputs)) --signature;
  for (int i = 0; i < library.info.output_count; ++i) {
    outputs[i] = library.info.signatures[signature].outputs[i];
    outputs[i].data = packet + HEADER_BYTES;
    packet += packet_bytes(&outputs[i]);
  }
  memset(packet, 0, HEADER_BYTES);
}

static void describe(const FarmTensor* output) {
  int64_t* header = (int64_t*)((char*)output->data - HEADER_BYTES);
  header[0] = output->bytes, header[1] = output->type, header[2] = output->rank;
  memcpy(header + 3, output->shape, sizeof(output->shape));
}

// Takes a packet of inputs, room for the answer, and whether this is a check. A check starts with
// NaN in all working memory, so that a value that the model reads before it writes it shows.
int __tvm_ffi_farm_pass(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  (void)self, (void)count, (void)result;
  const int input_count = library.info.input_count, output_count = library.info.output_count;
  FarmTensor inputs[input_count + 1], outputs[output_count];
  read_inputs(tensor_of(&arguments[0])->data, inputs);
  place_outputs(tensor_of(&arguments[1])->data, inputs, outputs);
  if (arguments[2].v_int64) {
    memset(model->arena, NAN_BYTE, model->code->arena_bytes);
    fill_workspaces(model, NAN_BYTE);
    for (int i = 0; i < output_count; ++i) memset(outputs[i].data, NAN_BYTE, outputs[i].bytes);
  }
  const FarmStatus status = farm_run(model, inputs, input_count, outputs, output_count);
  if (status) return raise_in_tvm("RuntimeError");
  for (int i = 0; i < output_count; ++i) describe(&outputs[i]);
  return 0;
}

// Takes those three, then a number of passes and a number of repeats. After one pass to warm up, it
// gives the seconds of a pass in each repeat, as TVM's own timer does.
int __tvm_ffi_farm_time(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  const int64_t number = arguments[3].v_int64, repeat = arguments[4].v_int64;
  pin_workers();
  const bool uses_pool = model->pool && !model->tvm_launcher;
  if (uses_pool) wait_for_other_threads();
  double* seconds = calloc(repeat + 1, sizeof(double));
  int status = seconds ? __tvm_ffi_farm_pass(self, arguments, count, NULL) : -1;
  for (int i = 0; i < repeat && !status; ++i) {
    const int64_t start = nanoseconds();
    for (int n = 0; n < number && !status; ++n) {
      status = __tvm_ffi_farm_pass(self, arguments, count, NULL);
    }
    seconds[i] = 1e-9 * (nanoseconds() - start) / number;
  }
  if (uses_pool) wait_for_other_threads();  // The next timing needs this pool's cores.
  __typeof__(&TVMFFIBytesFromByteArray) as_bytes = dlsym(RTLD_DEFAULT, "TVMFFIBytesFromByteArray");
  const TVMFFIByteArray content = {(const char*)seconds, repeat * sizeof(double)};
  if (!status) status = as_bytes(&content, result);
  free(seconds);
  return status;
}
