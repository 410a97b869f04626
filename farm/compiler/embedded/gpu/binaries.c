// The cache of compiled programs. A file is named for its driver and its text, and starts with a
// checksum, since a driver may crash on a damaged binary.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu.h"

#define FNV_START UINT64_C(0xcbf29ce484222325)

static uint64_t fnv(uint64_t hash, const char* data, size_t bytes) {
  while (bytes--) hash = (hash ^ (unsigned char)*data++) * UINT64_C(0x100000001b3);
  return hash;
}

static bool path_of(const char* folder, const char* text, const char* ending, char* path) {
  const char* parts[] = {gpu.name, gpu.version, gpu.driver, text};
  unsigned long long key = FNV_START;
  for (int i = 0; i < 4; ++i) key = fnv(key, parts[i], strlen(parts[i]) + 1);
  return snprintf(path, PATH_MAX, "%s/farm-%016llx.%s", folder, key, ending) < PATH_MAX;
}

Handle load_binary(const char* folder, const char* text) {
  char path[PATH_MAX];
  FILE* file = path_of(folder, text, "bin", path) ? fopen(path, "rbe") : NULL;
  if (!file) return NULL;
  uint64_t checksum = 0;
  const long size = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
  const size_t bytes = size > (long)sizeof(checksum) ? size - sizeof(checksum) : 0;
  char* binary = bytes ? malloc(bytes) : NULL;
  rewind(file);
  Handle compiled = NULL;
  if (binary && fread(&checksum, sizeof(checksum), 1, file) && fread(binary, bytes, 1, file) &&
      checksum == fnv(FNV_START, binary, bytes)) {
    compiled = cl.CreateProgramWithBinary(gpu.context, 1, &gpu.device, &bytes,
                                          (const char**)&binary, NULL, NULL);
  }
  free(binary);
  fclose(file);
  if (!compiled || cl.BuildProgram(compiled, 1, &gpu.device, "", NULL, NULL) == 0) return compiled;
  cl.ReleaseProgram(compiled);
  return NULL;
}

void save_binary(const char* folder, const char* text, Handle compiled) {
  char path[PATH_MAX], partial[PATH_MAX];
  if (!path_of(folder, text, "bin", path) || !path_of(folder, text, "XXXXXX", partial)) return;
  mkdir(folder, 0700);
  const int descriptor = mkstemp(partial);
  if (descriptor < 0) return;
  size_t bytes = 0;
  cl.GetProgramInfo(compiled, CL_PROGRAM_BINARY_SIZES, sizeof(bytes), &bytes, NULL);
  char* binary = bytes ? malloc(bytes) : NULL;
  bool is_saved =
      binary && !cl.GetProgramInfo(compiled, CL_PROGRAM_BINARIES, sizeof(binary), &binary, NULL);
  const uint64_t checksum = is_saved ? fnv(FNV_START, binary, bytes) : 0;
  is_saved = is_saved && write(descriptor, &checksum, sizeof(checksum)) == sizeof(checksum) &&
             write(descriptor, binary, bytes) == (ssize_t)bytes;
  if (close(descriptor) || !is_saved || rename(partial, path)) unlink(partial);
  free(binary);
}
