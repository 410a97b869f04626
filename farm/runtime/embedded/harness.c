// How farm itself checks and times a library: through the C interface and on the library's own
// threads, as an app runs it. The functions take TVM's convention, so that any RPC server can call
// them. rpc/packets.py describes the tensors that go in and out.
#include "harness.h"

static FarmModel* model;

__attribute__((destructor)) static void close_model(void) {
  farm_close(model);
  model = NULL;
}

void use_tvm_threads(bool is_on) {
  model->tvm_launcher = is_on ? find_tvm_launcher() : NULL;
}

static void pin_workers(void) {
  Launcher* launcher = find_tvm_launcher();
  if (!launcher || !model->pool) return;
  const cpu_set_t* cores = cores_of_tvm_threads(launcher);
  for (int i = 1; i < model->threads; ++i) {
    sched_setaffinity(thread_of(model->pool, i), sizeof(cpu_set_t), &cores[i]);
  }
}

// Takes a code's number or ANY_CODE, and the thread count. Gives the bytes that an answer needs.
FOR_TVM(start) {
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

// Takes a packet of inputs, room for the answer, and whether this is a check. A check starts with
// NaN in all working memory, so that a value that the model reads before it writes it shows.
FOR_TVM(pass) {
  const int input_count = library.info.input_count, output_count = library.info.output_count;
  FarmTensor inputs[input_count + 1], outputs[output_count];
  read_packet(tensor_of(&arguments[0])->data, inputs, input_count);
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

FOR_TVM(time) {
  pin_workers();
  return time_passes(__tvm_ffi_farm_pass, arguments, !model->tvm_launcher, result);
}
