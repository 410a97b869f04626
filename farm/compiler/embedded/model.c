// The C interface.
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

// Picked once, since the packed weights are this code's.
static const Code* _Atomic picked;

const FarmInfo* farm_info(void) { return &library.info; }
int farm_threads(const FarmModel* model) { return model ? model->threads : 0; }
const char* farm_target(const FarmModel* model) { return model ? model->code->description : ""; }

static FarmStatus code_for_this_cpu(const Code** code) {
  const Code* none = NULL;
  const FarmStatus status = atomic_load(&picked) ? FARM_OK : pick_code(code);
  if (status == FARM_OK) atomic_compare_exchange_strong(&picked, &none, *code);
  *code = atomic_load(&picked);
  return status;
}

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static char cache[PATH_MAX];

FarmStatus farm_set_cache(const char* folder) {
  if (folder && strlen(folder) >= sizeof(cache)) {
    return fail(FARM_BAD_ARGUMENT, "The cache's path is over %d bytes.", PATH_MAX - 1);
  }
  pthread_mutex_lock(&cache_lock);
  strcpy(cache, folder ? folder : "");
  pthread_mutex_unlock(&cache_lock);
  return FARM_OK;
}

static bool compile_for_gpu(const Code* code) {
  pthread_mutex_lock(&cache_lock);
  const char* folder = *cache ? cache : getenv("FARM_GPU_CACHE");
  const bool is_compiled = library.gpu->compile(code->gpu, folder && *folder ? folder : NULL);
  pthread_mutex_unlock(&cache_lock);
  return is_compiled;
}

FarmStatus farm_open(int threads, FarmModel** opened) {
  if (!opened) return fail(FARM_BAD_ARGUMENT, "There is nowhere to put the model.");
  *opened = NULL;
  if (threads < 0 || threads > FARM_MAX_THREADS) {
    return fail(FARM_BAD_ARGUMENT, "The thread count must be from 0 to %d, not %d.",
                FARM_MAX_THREADS, threads);
  }
  if (library.gpu && !library.gpu->hold()) return FARM_NO_GPU;
  const Code* code = NULL;
  FarmStatus status = code_for_this_cpu(&code);
  if (!status && library.gpu && !compile_for_gpu(code)) status = FARM_NO_GPU;

  FarmModel* model = status ? NULL : (FarmModel*)map_zeros(sizeof(FarmModel));
  if (!model) {
    if (library.gpu) library.gpu->release();
    return status ? status : fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
  }
  pthread_mutex_init(&model->turn, NULL);
  for (int i = 0; i < FARM_MAX_THREADS; ++i) model->workspaces[i].model = model;
  model->code = code;
  model->threads = threads = threads ? threads : code->threads;
  model->arena = map_zeros(code->arena_bytes);
  model->packed = hold_packed(code);
  if (!model->arena || !model->packed) {
    farm_close(model);
    return fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
  }
  if (threads > 1 && !(model->pool = start_pool(threads))) {
    farm_close(model);
    return fail(FARM_NO_RESOURCES, "The system can't start %d threads.", threads);
  }
  *opened = model;
  return FARM_OK;
}

void farm_close(FarmModel* model) {
  if (!model) return;
  if (model->pool) stop_pool(model->pool);
  if (model->packed) release_packed(model->code);
  unmap(model->arena, model->code->arena_bytes);
  free_workspaces(model);
  pthread_mutex_destroy(&model->turn);
  unmap((char*)model, sizeof(FarmModel));
  if (library.gpu) library.gpu->release();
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
  size_t bytes = (wanted->type & 0xff) / 8;
  for (int axis = 0; axis < wanted->rank; ++axis) bytes *= output->shape[axis];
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

  pthread_mutex_lock(&model->turn);
  enter_model(model);
  place_ports(model, signature, inputs, outputs, ports);
  const bool failed = pack_weights(plan) || (library.gpu ? library.gpu->run(signature, plan, ports)
                                                         : run_steps(plan, ports));
  for (int i = 0; i < output_count && !failed; ++i) {
    deliver(&wanted[i], plan, i, ports, &outputs[i]);
  }
  status = leave_model();
  pthread_mutex_unlock(&model->turn);
  return status;
}
