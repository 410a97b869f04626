// Compares the caller's buffers with the library's signatures.
#include <string.h>

#include "internal.h"

size_t dense_bytes(const FarmTensor* tensor) {
  size_t bytes = (tensor->type & 0xff) / 8;
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

static bool fits(const FarmTensor* given, const FarmTensor* wanted) {
  return given->type == wanted->type && given->rank == wanted->rank &&
         memcmp(given->shape, wanted->shape, wanted->rank * sizeof(int64_t)) == 0;
}

bool inputs_fit(int signature, const FarmTensor* inputs) {
  for (int i = 0; i < library.info.input_count; ++i) {
    if (!fits(&inputs[i], &library.info.signatures[signature].inputs[i])) return false;
  }
  return true;
}

bool overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes) {
  const uintptr_t one = (uintptr_t)first, other = (uintptr_t)second;
  return first_bytes && second_bytes && one < other + second_bytes && other < one + first_bytes;
}

static void add_type(int32_t type) {
  static const char* const kinds[] = {"int", "uint", "float"};
  if (type == FARM_BOOL) {
    extend_message("bool");
  } else if (type > 0 && type >> 8 < 3) {
    extend_message("%s%d", kinds[type >> 8], (int)(type & 0xff));
  } else {
    extend_message("type %#x", (unsigned)type);
  }
}

static FarmStatus refuse_inputs(const FarmTensor* inputs) {
  const FarmTensor* wanted = library.info.signatures[0].inputs;
  for (int i = 0; i < library.info.input_count; ++i) {
    if (inputs[i].type == wanted[i].type) continue;
    fail(FARM_BAD_ARGUMENT, "The input %s must be ", wanted[i].name);
    add_type(wanted[i].type);
    extend_message(", not ");
    add_type(inputs[i].type);
    extend_message(".");
    return FARM_BAD_ARGUMENT;
  }
  fail(FARM_BAD_ARGUMENT, "The model wasn't built for");
  for (int i = 0; i < library.info.input_count; ++i) {
    extend_message(" %s=%s", wanted[i].name, inputs[i].rank > 0 ? "" : "scalar");
    for (int axis = 0; axis < inputs[i].rank && axis < FARM_MAX_RANK; ++axis) {
      extend_message("%s%lld", axis ? "x" : "", (long long)inputs[i].shape[axis]);
    }
  }
  extend_message(". It takes %s.", library.shapes);
  return FARM_BAD_ARGUMENT;
}

static FarmStatus check_sizes(const char* role, const FarmTensor* given, const FarmTensor* wanted,
                              int count) {
  for (int i = 0; i < count; ++i) {
    const size_t bytes = given[i].data ? given[i].bytes : 0;
    if (bytes < wanted[i].bytes) {
      return fail(FARM_BAD_ARGUMENT, "The %s %s needs %zu bytes, but its buffer has %zu.", role,
                  wanted[i].name, wanted[i].bytes, bytes);
    }
  }
  return FARM_OK;
}

static FarmStatus check_apart(const FarmTensor* given, const FarmTensor* wanted, int count) {
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < i; ++j) {
      if (overlap(given[i].data, wanted[i].bytes, given[j].data, wanted[j].bytes)) {
        return fail(FARM_BAD_ARGUMENT, "The buffers of the outputs %s and %s overlap.",
                    wanted[j].name, wanted[i].name);
      }
    }
  }
  return FARM_OK;
}

FarmStatus check_buffers(const FarmTensor* inputs, int input_count, const FarmTensor* outputs,
                         int output_count, int* signature) {
  const FarmInfo* info = &library.info;
  if (!inputs) input_count = 0;
  if (!outputs) output_count = 0;
  if (input_count != info->input_count || output_count != info->output_count) {
    return fail(FARM_BAD_ARGUMENT, "The model has %d inputs and %d outputs, not %d and %d.",
                (int)info->input_count, (int)info->output_count, input_count, output_count);
  }
  for (*signature = 0; !inputs_fit(*signature, inputs);) {
    if (++*signature == info->signature_count) return refuse_inputs(inputs);
  }
  const FarmSignature* wanted = &info->signatures[*signature];
  FarmStatus status = check_sizes("input", inputs, wanted->inputs, input_count);
  if (!status) status = check_sizes("output", outputs, wanted->outputs, output_count);
  return status ? status : check_apart(outputs, wanted->outputs, output_count);
}
