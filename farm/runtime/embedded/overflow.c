// Fails a run in which float16 overflowed.
#include <fenv.h>
#include <string.h>

#include "internal.h"

static void note_overflow(void) {
  const char* message =
      "A value overflowed float16, whose largest is 65504. Calibrate the model on inputs as large "
      "as this one, or build it in float32.";
  note_failure(FARM_OVERFLOW, "OverflowError", &message, 1);
}

// The flag belongs to the thread, which may be the app's, and so it is put back afterwards.
int call_guarded(Task* task, int number, Group* group, void* closure) {
  fexcept_t before;
  const bool was_set = fetestexcept(FE_OVERFLOW);
  if (was_set) fegetexceptflag(&before, FE_OVERFLOW), feclearexcept(FE_OVERFLOW);
  int status = task(number, group, closure);
  if (fetestexcept(FE_OVERFLOW)) note_overflow(), feclearexcept(FE_OVERFLOW), status = -1;
  if (was_set) fesetexceptflag(&before, FE_OVERFLOW);
  return status;
}

static bool are_finite(const FarmTensor* tensors, int count) {
  bool is_finite = true;
  for (const FarmTensor* each = tensors; each < tensors + count; ++each) {
    const size_t bytes = each->type == FARM_FLOAT32 ? dense_bytes(each) : 0;
    for (size_t at = 0; at < bytes; at += sizeof(float)) {
      float value;
      memcpy(&value, (const char*)each->data + at, sizeof(value));
      is_finite &= __builtin_isfinite(value);
    }
  }
  return is_finite;
}

bool are_inputs_finite(const FarmTensor* inputs) {
  return are_finite(inputs, library.info.input_count);
}

void require_finite_outputs(const FarmTensor* outputs) {
  if (!are_finite(outputs, library.info.output_count)) note_overflow();
}
