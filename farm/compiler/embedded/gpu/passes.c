// Runs a library's plans on the GPU. Its open models share all that is there, and so take turns.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

#define STEPS_BETWEEN_FLUSHES 16  // Some drivers start nothing until they are flushed.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int holders;
static bool is_exiting;

// By their numbers in `code`. A buffer or a binding is made when a pass first needs it.
static const GpuCode* code;
static Program* programs;
static Handle* buffers;
static Binding* bindings;

// At exit the driver may be torn down before this library is, and must then be left alone. This is
// atexit() as a shared library has it, which can be taken back when the library is unloaded.
int __cxa_atexit(void (*)(void*), void*, void*);
void __cxa_finalize(void*);
static void note_exit(void* unused) { (void)unused, is_exiting = true; }
__attribute__((destructor(101))) static void unload(void) { __cxa_finalize(&is_exiting); }

static void forget_code(void) {
  for (int i = 0; bindings && i < code->binding_count; ++i) release_binding(&bindings[i]);
  for (int i = 0; programs && i < code->program_count; ++i) release_program(&programs[i]);
  for (int i = 0; buffers && i < code->buffer_count; ++i) {
    if (buffers[i]) cl.ReleaseMemObject(buffers[i]);
  }
  free(bindings), free(programs), free(buffers);
  code = NULL, programs = NULL, buffers = NULL, bindings = NULL;
}

static bool hold(void) {
  static bool knows_of_exit;
  pthread_mutex_lock(&lock);
  const bool is_open = open_gpu();
  holders += is_open;
  if (is_open && !knows_of_exit) knows_of_exit = !__cxa_atexit(note_exit, NULL, &is_exiting);
  pthread_mutex_unlock(&lock);
  return is_open;
}

static void release(void) {
  pthread_mutex_lock(&lock);
  if (--holders == 0 && !is_exiting) {
    forget_code();
    close_gpu();
  }
  pthread_mutex_unlock(&lock);
}

// Code for this GPU is best, then code for any. Code for another may be past this one's limits.
static int affinity(const GpuCode* offered) {
  if (!*offered->model) return 1;
  if (strcmp(gpu.name, offered->model) && !strstr(gpu.version, offered->model)) return 0;
  return strcmp(gpu.driver, offered->driver) ? 2 : 3;
}

static bool compile_all(const GpuCode* chosen, const char* cache) {
  pthread_mutex_lock(&lock);
  bool is_well = true;
  if (!code) {
    code = chosen;
    programs = calloc(code->program_count + 1, sizeof(Program));
    buffers = calloc(code->buffer_count + 1, sizeof(Handle));
    bindings = calloc(code->binding_count + 1, sizeof(Binding));
    is_well = programs && buffers && bindings;
    if (!is_well) fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
    for (int i = 0; i < code->program_count && is_well; ++i) {
      is_well = compile(code->programs[i], cache, &programs[i]);
    }
    if (!is_well) forget_code();
  }
  pthread_mutex_unlock(&lock);
  return is_well;
}

static Handle buffer_at(int number) {
  const GpuBuffer* wanted = &code->buffers[number];
  if (buffers[number]) return buffers[number];
  if (!wanted->is_constant) return buffers[number] = new_buffer(wanted->bytes, NULL);
  if (!wanted->packer.kernel) {
    buffers[number] = new_buffer(wanted->bytes, library.weights + wanted->offset);
  } else {
    char* packed = map_zeros(wanted->bytes);
    if (!packed) fail(FARM_NO_RESOURCES, "There is no memory left for the model's weights.");
    if (packed && !call_kernel(&wanted->packer, &packed, NULL)) {
      buffers[number] = new_buffer(wanted->bytes, packed);
    }
    unmap(packed, wanted->bytes);
  }
  drop_pages(0, library.weight_bytes);
  return buffers[number];
}

static const Binding* binding_of(const GpuStep* step) {
  Binding* binding = &bindings[step->binding];
  if (binding->program) return binding;
  const Program* program = &programs[step->program];
  Handle own[program->parameter_count];
  for (size_t i = 0; i < program->parameter_count; ++i) {
    if (!(own[i] = buffer_at(step->buffers[i]))) return NULL;
  }
  if (bind_program(program, own, binding)) return binding;
  release_binding(binding);
  return NULL;
}

static bool finish(void) { return succeeded(cl.Finish(gpu.queue), "run the model"); }

static bool enqueue_copy(int buffer, size_t bytes, void* memory, bool is_upload) {
  Handle own = buffer_at(buffer);
  if (!own) return false;
  const int error =
      is_upload ? cl.EnqueueWriteBuffer(gpu.queue, own, false, 0, bytes, memory, 0, NULL, NULL)
                : cl.EnqueueReadBuffer(gpu.queue, own, false, 0, bytes, memory, 0, NULL, NULL);
  return succeeded(error, "copy a tensor");
}

static bool enqueue_copies(const Copies* copies, char* const* ports, bool is_upload) {
  for (const Copy* each = copies->items; each != copies->items + copies->count; ++each) {
    if (!enqueue_copy(each->buffer, each->bytes, address_of(&each->place, ports), is_upload)) {
      return false;
    }
  }
  return true;
}

// Waits for them, since the CPU is about to use that memory.
static bool copy(const Copies* copies, char* const* ports, bool is_upload) {
  return !copies->count || (enqueue_copies(copies, ports, is_upload) && finish());
}

static bool take_steps(const Plan* plan, const GpuPlan* own, char* const* ports) {
  const int row = start_row(plan);
  for (int next = 0, launched = 0; next < plan->step_count;) {
    const int now = next;
    const GpuStep* step = &own->steps[now];
    double seconds = 0;
    if (step->buffers) {
      const Binding* binding = binding_of(step);
      if (!binding) return false;
      if (!(row < 0 ? enqueue(binding) : time_calls(binding, 1, &seconds))) return false;
      if (++launched % STEPS_BETWEEN_FLUSHES == 0) cl.Flush(gpu.queue);
      ++next;
    } else {
      const int64_t start = nanoseconds();
      if (!copy(&step->downloads, ports, false) || take_step(plan, &next, ports, -1) ||
          !copy(&step->uploads, ports, true)) {
        return false;
      }
      seconds = 1e-9 * (nanoseconds() - start);
    }
    if (row >= 0) note_step(row + now, seconds);
  }
  return true;
}

static int run(int signature, const Plan* plan, char* const* ports) {
  static int32_t zero;
  pthread_mutex_lock(&lock);
  const GpuPlan* own = &code->plans[signature];
  int32_t entries = 0;
  bool is_well = (own->flag < 0 || enqueue_copy(own->flag, sizeof(zero), &zero, true)) &&
                 enqueue_copies(&own->inputs, ports, true) && take_steps(plan, own, ports) &&
                 enqueue_copies(&own->outputs, ports, false) &&
                 (own->flag < 0 || enqueue_copy(own->flag, sizeof(entries), &entries, false));
  // Even after a failure, nothing may still be using the caller's memory.
  if (!is_well) cl.Finish(gpu.queue);
  is_well = is_well && finish();
  pthread_mutex_unlock(&lock);
  if (is_well && entries) fail(FARM_FAILED, "an index is outside its %d entries", (int)entries);
  if (is_well && !entries) return 0;
  const char* message = farm_error();
  note_failure(is_well ? FARM_FAILED : FARM_NO_GPU, "RuntimeError", &message, 1);
  return -1;
}

const GpuRuntime opencl_runtime = {hold, affinity, compile_all, run, release};
