// Ranks a library's codes for this CPU. Like all of the runtime, it is compiled for the ABI's baseline.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "internal.h"

// features.py says which bit of which word stands for a feature.
#define WORDS 7

#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>

static void read_features(unsigned* words) {
  unsigned a, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d)) words[0] = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    words[1] = b;
    words[2] = c;
    words[3] = d;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d)) words[4] = a;
  }
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) words[5] = c;
  // Which registers the system saves. Without that, an instruction that the CPU has still traps.
  if (words[0] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(words[6]), "=d"(d) : "c"(0));
}

#else
#include <sys/auxv.h>
#ifdef __ANDROID__
#include <sys/system_properties.h>
#endif

static void read_features(unsigned* words) {
  words[0] = getauxval(AT_HWCAP);
  words[1] = getauxval(26);  // AT_HWCAP2, which old headers lack
#if defined(__ANDROID__) && defined(__aarch64__)
  // A Galaxy S9 reports the features of its small cores, though its big ones have only Armv8.0's.
  char chip[PROP_VALUE_MAX] = "";
  __system_property_get("ro.arch", chip);
  if (strcmp(chip, "exynos9810") == 0) words[0] &= 0xff;
#endif
}
#endif

static bool has(const unsigned* words, const Feature* feature) {
  return words[feature->word] >> feature->bit & 1;
}

static bool can_run(const unsigned* words, const Code* code) {
  for (int i = 0; i < code->feature_count; ++i) {
    if (!has(words, &code->features[i])) return false;
  }
  return true;
}

static bool has_core(unsigned part) {
  FILE* file = fopen("/proc/cpuinfo", "re");
  if (!file) return false;
  bool found = false;
  for (char line[256]; !found && fgets(line, sizeof(line), file);) {
    unsigned listed;
    found = sscanf(line, "CPU part : %x", &listed) == 1 && listed == part;
  }
  fclose(file);
  return found;
}

static int matching_cores(const Code* code) {
  for (int i = 0; i < code->core_count; ++i) {
    if (!has_core(code->cores[i])) return 0;
  }
  return code->core_count;
}

// The GPU counts first, and then the cores that the code was tuned on.
int merit_of(const Code* code) {
  unsigned words[WORDS] = {0};
  read_features(words);
  if (!can_run(words, code)) return -1;
  const int of_gpu = code->gpu ? 1 + library.gpu->affinity(code->gpu) : 0;
  return FARM_MAX_THREADS * of_gpu + matching_cores(code);
}

FarmStatus refuse_cpu(void) {
  unsigned words[WORDS] = {0};
  read_features(words);
  const Code* plainest = &library.codes[library.code_count - 1];
  fail(FARM_UNSUPPORTED_CPU, "This CPU lacks");
  for (int i = 0; i < plainest->feature_count; ++i) {
    if (!has(words, &plainest->features[i])) extend_message(" %s,", plainest->features[i].name);
  }
  extend_message(" which the model was compiled to use. Build it for this CPU.");
  return FARM_UNSUPPORTED_CPU;
}

FarmStatus pick_code(const Code** picked) {
  *picked = NULL;
  for (int i = 0, most = -1; i < library.code_count; ++i) {
    const int merit = merit_of(&library.codes[i]);
    if (merit > most) most = merit, *picked = &library.codes[i];
  }
  return *picked ? FARM_OK : refuse_cpu();
}
