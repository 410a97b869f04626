// The cache of compiled programs. A file is named for its driver and its text, and starts with a
// checksum, since a driver may crash on a damaged binary. Its date is that of its last use.
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu.h"

#define MOST_CACHE_BYTES (64 << 20)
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
  if (compiled) futimens(fileno(file), NULL);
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

typedef struct {
  char name[sizeof("farm-0123456789abcdef.XXXXXX")];
  time_t used;
  off_t bytes;
} Entry;

// The folder is the app's, and may hold anything. A killed process leaves a partial file.
static bool is_own(const char* name) {
  int stem = 0;
  sscanf(name, "farm-%*16[0-9a-f].%n", &stem);
  return stem == sizeof("farm-0123456789abcdef") &&
         (strcmp(name + stem, "bin") == 0 || strlen(name + stem) == strlen("XXXXXX"));
}

static int newest_first(const void* first, const void* second) {
  const time_t a = ((const Entry*)first)->used, b = ((const Entry*)second)->used;
  return (a < b) - (a > b);
}

// Removes the files that have gone unused longest, until the rest are within the limit.
void trim_cache(const char* folder, time_t kept_since) {
  DIR* listing = opendir(folder);
  if (!listing) return;
  size_t room = 0, count = 0;
  while (readdir(listing)) ++room;
  rewinddir(listing);
  Entry* entries = calloc(room + 1, sizeof(Entry));
  for (struct dirent* each; entries && count < room && (each = readdir(listing));) {
    struct stat found;
    if (!is_own(each->d_name) || fstatat(dirfd(listing), each->d_name, &found, 0)) continue;
    entries[count] = (Entry){.used = found.st_mtime, .bytes = found.st_size};
    memcpy(entries[count++].name, each->d_name, strlen(each->d_name));
  }
  if (count) qsort(entries, count, sizeof(Entry), newest_first);
  int64_t total = 0;
  for (const Entry* each = entries; each != entries + count; ++each) {
    total += each->bytes;
    if (total > MOST_CACHE_BYTES && each->used < kept_since) unlinkat(dirfd(listing), each->name, 0);
  }
  free(entries);
  closedir(listing);
}
