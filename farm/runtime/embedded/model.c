// The C interface.
#include <string.h>

#include "internal.h"

const FarmInfo* farm_info(void) { return &library.info; }
int farm_threads(const FarmModel* model) { return model ? model->threads : 0; }
const char* farm_target(const FarmModel* model) { return model ? model->code->description : ""; }

const char* farm_backend(const FarmModel* model) {
  return !model ? "" : model->code->offload ? "opencl" : "cpu";
}

static FarmStatus start(FarmModel* model, int threads) {
  model->threads = threads = threads ? threads : model->code->threads;
  if (!(model->arena = map_zeros(model->code->arena_bytes))) {
    return fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
  }
  if (threads > 1 && !(model->pool = start_pool(threads))) {
    return fail(FARM_NO_RESOURCES, "The system can't start %d threads.", threads);
  }
  // So that a child of fork can tell that the threads are its parent's.
  acquire(&model->turn);
  let_go(&model->turn);
  return FARM_OK;
}

static void clear_workspaces(FarmModel* model) {
  for (int i = 0; i < FARM_MAX_THREADS; ++i) model->workspaces[i] = (Workspace){.model = model};
}

// In a child of fork, the model has no workers, and may have been left in the middle of a run.
static void take_turn(FarmModel* model) {
  if (!acquire(&model->turn)) return;
  clear_workspaces(model);
  model->in_parallel = model->in_half = false;
  atomic_store(&model->status, FARM_OK);
  model->tvm_launcher = NULL;
  if (model->pool) model->pool = start_pool(model->threads);
}

FarmStatus open_code(int code, int threads, FarmModel** opened) {
  if (!opened) return fail(FARM_BAD_ARGUMENT, "There is nowhere to put the model.");
  *opened = NULL;
  if (threads < 0 || threads > FARM_MAX_THREADS) {
    return fail(FARM_BAD_ARGUMENT, "The thread count must be from 0 to %d, not %d.",
                FARM_MAX_THREADS, threads);
  }
  FarmModel* model = (FarmModel*)map_zeros(sizeof(FarmModel));
  if (!model) return fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
  clear_workspaces(model);
  FarmStatus status = hold_code(model, code);
  if (!status) status = start(model, threads);
  if (status) farm_close(model);
  if (!status) *opened = model;
  return status;
}

FarmStatus farm_open(int threads, FarmModel** model) { return open_code(ANY_CODE, threads, model); }

void farm_close(FarmModel* model) {
  if (!model) return;
  if (acquire(&model->turn)) clear_workspaces(model);
  let_go(&model->turn);
  if (model->pool) stop_pool(model->pool);
  if (model->code) {
    unmap(model->arena, model->code->arena_bytes);
    release_code();
  }
  free_workspaces(model);
  unmap((char*)model, sizeof(FarmModel));
}

static bool is_aligned(const void* data) { return data && (uintptr_t)data % ALIGNMENT == 0; }

// Where the kernels find each input and output: in the caller's buffer if they can use it.
static void place_ports(const FarmModel* model, int signature, const FarmTensor* inputs,
                        const FarmTensor* outputs, char** ports) {
  const FarmSignature* wanted = &library.info.signatures[signature];
  const size_t* staging = model->code->plans[signature].staging;
  const int input_count = library.info.input_count, output_count = library.info.output_count;
  for (int i = 0; i < input_count; ++i) {
    const size_t bytes = wanted->inputs[i].bytes;
    bool in_place = is_aligned(inputs[i].data);
    for (int j = 0; j < output_count; ++j) {
      in_place &= !overlap(inputs[i].data, bytes, outputs[j].data, wanted->outputs[j].bytes);
    }
    ports[i] = in_place ? inputs[i].data : model->arena + staging[i];
    if (!in_place && bytes) memcpy(ports[i], inputs[i].data, bytes);
  }
  for (int i = 0, port = input_count; i < output_count; ++i, ++port) {
    ports[port] = is_aligned(outputs[i].data) ? outputs[i].data : model->arena + staging[port];
  }
}

static void deliver(const FarmTensor* wanted, const Plan* plan, int number, char* const* ports,
                    FarmTensor* output) {
  const Argument* true_shape = &plan->true_shapes[number];
  const void* shape = true_shape->rank ? (void*)address_of(true_shape, ports) : wanted->shape;
  memcpy(output->shape, shape, wanted->rank * sizeof(int64_t));
  output->type = wanted->type;
  output->rank = wanted->rank;
  const size_t bytes = dense_bytes(output);
  const char* result = address_of(&plan->results[number], ports);
  if (bytes && result != output->data) memcpy(output->data, result, bytes);
}

FarmStatus farm_run(FarmModel* model, const FarmTensor* inputs, int input_count,
                    FarmTensor* outputs, int output_count) {
  if (!model) return fail(FARM_BAD_ARGUMENT, "The model isn't open.");
  int signature;
  FarmStatus status = check_buffers(inputs, input_count, outputs, output_count, &signature);
  if (status) return status;
  const Plan* plan = &model->code->plans[signature];
  const FarmTensor* wanted = library.info.signatures[signature].outputs;
  char* ports[input_count + output_count];
  const bool must_be_finite = plan->must_be_finite && are_inputs_finite(inputs);

  take_turn(model);
  enter_model(model);
  place_ports(model, signature, inputs, outputs, ports);
  const bool failed =
      pack_weights(plan, model->packed) ||
      (model->code->offload ? library.offload->run(signature, plan, ports)
                            : run_steps(plan, ports));
  for (int i = 0; i < output_count && !failed; ++i) {
    deliver(&wanted[i], plan, i, ports, &outputs[i]);
  }
  if (must_be_finite && !failed) require_finite_outputs(outputs);
  status = leave_model();
  let_go(&model->turn);
  return status;
}
