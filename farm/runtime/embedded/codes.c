// The code that a library's open models share, with its packed weights and its driver. The first
// model to open picks it, and the last to close releases it.
#include <limits.h>
#include <string.h>

#include "internal.h"

static Lock lock;
static int holders;
static const Code* held;
static char* packed;
static char cache[PATH_MAX];

FarmStatus farm_set_cache(const char* folder) {
  if (folder && strlen(folder) >= sizeof(cache)) {
    return fail(FARM_BAD_ARGUMENT, "The cache's path is over %d bytes.", PATH_MAX - 1);
  }
  acquire(&lock);
  strcpy(cache, folder ? folder : "");
  let_go(&lock);
  return FARM_OK;
}

static bool starts_offload(FarmModel* model, const Code* code) {
  const char* folder = *cache ? cache : getenv("FARM_GPU_CACHE");
  enter_model(model);  // The kernels that pack its weights are the CPU's.
  const bool is_ready = library.offload->compile(code->offload, folder && *folder ? folder : NULL);
  return leave_model() == FARM_OK && is_ready;
}

// Tries the codes from the best down, so that one whose kernels a driver refuses gives way.
static FarmStatus pick(FarmModel* model, int number, const Code** picked) {
  const bool wants_driver =
      library.offload && (number == ANY_CODE || library.codes[number].offload);
  const bool has_driver = wants_driver && library.offload->hold();
  bool has_failed = wants_driver && !has_driver;
  int merits[library.code_count];
  for (int i = 0; i < library.code_count; ++i) {
    const Code* code = &library.codes[i];
    const bool is_wanted = (number == ANY_CODE || number == i) && (has_driver || !code->offload);
    merits[i] = is_wanted ? merit_of(code) : -1;
  }
  for (*picked = NULL; !*picked;) {
    int best = 0;
    for (int i = 1; i < library.code_count; ++i) best = merits[i] > merits[best] ? i : best;
    if (merits[best] < 0) break;
    merits[best] = -1;
    const Code* code = &library.codes[best];
    if (!code->offload || starts_offload(model, code)) *picked = code;
    has_failed |= !*picked;
  }
  if (has_driver && !(*picked && (*picked)->offload)) library.offload->release();
  return *picked ? FARM_OK : has_failed ? FARM_NO_GPU : refuse_cpu();
}

static FarmStatus hold_first(FarmModel* model, int number) {
  const FarmStatus status = pick(model, number, &held);
  if (status || (packed = map_zeros(held->packed_bytes))) return status;
  if (held->offload) library.offload->release();
  return fail(FARM_NO_RESOURCES, "There is no memory left for the model.");
}

FarmStatus hold_code(FarmModel* model, int number) {
  acquire(&lock);
  FarmStatus status = holders ? FARM_OK : hold_first(model, number);
  if (!status && number != ANY_CODE && held != &library.codes[number]) {
    status = fail(FARM_BAD_ARGUMENT, "Another of the library's codes is in use.");
  }
  if (!status) ++holders, model->code = held, model->packed = packed;
  let_go(&lock);
  return status;
}

void release_code(void) {
  acquire(&lock);
  if (--holders == 0) {
    unmap(packed, held->packed_bytes);
    if (held->offload) library.offload->release();
  }
  let_go(&lock);
}
