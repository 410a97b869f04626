// run_library LIBRARY INPUT OUTPUT: runs a model that has one input and one output on raw files,
// and prints which code the library picked.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "farm_api.h"

#define CALL(function) ((__typeof__(&function))dlsym(library, #function))

static int fail(const char* why) {
  fprintf(stderr, "%s\n", why);
  return 1;
}

int main(int count, char** words) {
  if (count != 4) return fail("usage: run_library LIBRARY INPUT OUTPUT");
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) return fail(dlerror());

  const FarmSignature* signature = CALL(farm_info)()->signatures;
  FarmTensor input = signature->inputs[0], output = signature->outputs[0];
  input.data = malloc(input.bytes);
  output.data = malloc(output.bytes);
  FILE* file = fopen(words[2], "rb");
  if (!file || fread(input.data, input.bytes, 1, file) != 1) return fail("can't read the input");

  FarmModel* model;
  if (CALL(farm_open)(0, &model) || CALL(farm_run)(model, &input, 1, &output, 1)) {
    return fail(CALL(farm_error)());
  }
  printf("%s; %d threads\n", CALL(farm_target)(model), CALL(farm_threads)(model));
  CALL(farm_close)(model);
  file = fopen(words[3], "wb");
  if (!file || fwrite(output.data, output.bytes, 1, file) != 1) return fail("can't write");
  return fclose(file);
}
