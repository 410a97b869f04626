// The two functions that Relax's `main` calls. They use TVM's thread pool, which TVM_NUM_THREADS
// sizes. TVM is looked up, not linked, so the library also loads without it.
#include <dlfcn.h>
#include <string.h>

#include "internal.h"

// There is a model for each call that has run at the same time as others.
static Lock idle_lock;
static FarmModel* idle;

static FarmModel* take_idle(void) {
  acquire(&idle_lock);
  FarmModel* model = idle;
  if (model) idle = model->next_idle;
  let_go(&idle_lock);
  return model;
}

static void put_back(FarmModel* model) {
  acquire(&idle_lock);
  model->next_idle = idle;
  idle = model;
  let_go(&idle_lock);
}

__attribute__((destructor)) static void close_idle(void) {
  for (FarmModel* model; (model = take_idle());) farm_close(model);
}

Launcher* find_tvm_launcher(void) { return dlsym(RTLD_DEFAULT, "TVMBackendParallelLaunch"); }

int raise_in_tvm(const char* kind) {
  void (*set)(const char*, const char*) = dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
  if (set) set(kind, farm_error());
  return -1;
}

static FarmStatus read_tensor(const TVMFFIAny* argument, int number, FarmTensor* tensor) {
  const DLTensor* given = tensor_of(argument);
  if (!given) return fail(FARM_BAD_ARGUMENT, "Input %d must be a tensor.", number);
  bool is_plain = given->device.device_type == kDLCPU && given->dtype.lanes == 1 &&
                  given->ndim <= FARM_MAX_RANK;
  int64_t count = 1;
  for (int axis = given->ndim - 1; axis >= 0 && is_plain; --axis) {
    tensor->shape[axis] = given->shape[axis];
    count *= given->shape[axis];
  }
  for (int64_t axis = given->ndim - 1, stride = 1; axis >= 0 && count && given->strides; --axis) {
    is_plain &= given->shape[axis] == 1 || given->strides[axis] == stride;
    stride *= given->shape[axis];
  }
  if (!is_plain) return fail(FARM_BAD_ARGUMENT, "Input %d must be dense, and on the CPU.", number);
  tensor->data = (char*)given->data + given->byte_offset;
  tensor->bytes = count * (given->dtype.bits / 8);
  tensor->type = given->dtype.code << 8 | given->dtype.bits;
  tensor->rank = given->ndim;
  return FARM_OK;
}

static FarmStatus read_tensors(const TVMFFIAny* arguments, int count, FarmTensor* tensors) {
  FarmStatus status = FARM_OK;
  for (int i = 0; i < count && !status; ++i) status = read_tensor(&arguments[i], i, &tensors[i]);
  return status;
}

// Takes a signature's number, then the inputs. Gives whether they fit it.
FOR_TVM(fits) {
  FarmTensor inputs[count];
  if (read_tensors(arguments + 1, count - 1, inputs)) return raise_in_tvm("TypeError");
  result->type_index = kTVMFFIInt;
  result->v_int64 = inputs_fit(arguments[0].v_int64, inputs);
  return 0;
}

// Takes the inputs, then the outputs, then perhaps a vector for each output to receive its shape.
FOR_TVM(run) {
  FarmTensor tensors[count];
  if (read_tensors(arguments, count, tensors)) return raise_in_tvm("TypeError");
  FarmModel* model = take_idle();
  if (!model) {
    if (farm_open(1, &model)) return raise_in_tvm("RuntimeError");
    model->tvm_launcher = find_tvm_launcher();
  }
  const int inputs = library.info.input_count, outputs = library.info.output_count;
  const FarmStatus status = farm_run(model, tensors, inputs, tensors + inputs, outputs);
  for (int i = inputs + outputs; i < count && !status; ++i) {
    if (tensors[i].bytes) memcpy(tensors[i].data, tensors[i - outputs].shape, tensors[i].bytes);
  }
  if (status) raise_in_tvm(status == FARM_BAD_ARGUMENT ? "ValueError" : model->error_kind);
  put_back(model);
  return status ? -1 : 0;
}
