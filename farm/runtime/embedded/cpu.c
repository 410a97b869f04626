// Ranks a library's codes for this CPU. Like all of the runtime, it is compiled for the ABI's baseline.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

// features.py says which bit of which word stands for a feature.
#define WORDS 7

typedef struct {
  unsigned implementer, variant, part;
} Core;

// From /proc/cpuinfo, which has an Arm core's part after its implementer and variant.
static bool read_core(FILE* file, Core* core) {
  for (char line[256]; file && fgets(line, sizeof(line), file);) {
    sscanf(line, "CPU implementer : %x", &core->implementer);
    sscanf(line, "CPU variant : %x", &core->variant);
    if (sscanf(line, "CPU part : %x", &core->part) == 1) return true;
  }
  return false;
}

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

#ifdef __aarch64__
enum { FLOAT16 = 1 << 10, ROUNDING_PRODUCTS = 1 << 12, DOT_PRODUCTS = 1 << 20, NEVER = 16 };

// What a core has though its kernel may not say so. devices/arm_cores.py explains the table.
static unsigned known_features(const Core* core) {
  static const Core first_with_dot_products[] = {
      {0x41, 1, 0xd05}, {0x41, 2, 0xd0a},     {0x41, 0, 0xd0b},     {0x41, 0, 0xd0d},
      {0x48, 0, 0xd40}, {0x51, NEVER, 0x802}, {0x51, NEVER, 0x803}, {0x51, 0, 0x804},
      {0x51, 0, 0x805}, {0x53, 0, 0x003},     {0x53, 0, 0x004},     {0, 0, 0},
  };
  for (const Core* first = first_with_dot_products; first->implementer; ++first) {
    if (first->implementer != core->implementer || first->part != core->part) continue;
    return FLOAT16 | ROUNDING_PRODUCTS | (core->variant >= first->variant ? DOT_PRODUCTS : 0);
  }
  return 0;
}

static unsigned known_of_all_cores(void) {
  FILE* file = fopen("/proc/cpuinfo", "re");
  Core core = {0};
  unsigned known = read_core(file, &core) ? known_features(&core) : 0;
  while (known && read_core(file, &core)) known &= known_features(&core);
  if (file) fclose(file);
  return known;
}
#endif

static void read_features(unsigned* words) {
  words[0] = getauxval(AT_HWCAP);
#ifdef __aarch64__
  words[0] |= known_of_all_cores();
#endif
  const uint64_t more = getauxval(26);  // AT_HWCAP2, which old headers lack
  words[1] = (unsigned)more;
  words[2] = more >> 32;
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
  bool found = false;
  for (Core core; !found && read_core(file, &core);) found = core.part == part;
  if (file) fclose(file);
  return found;
}

static int matching_cores(const Code* code) {
  for (int i = 0; i < code->core_count; ++i) {
    if (!has_core(code->cores[i])) return 0;
  }
  return code->core_count;
}

// The accelerator counts first, and then the cores that the code was tuned on. The CPU's code
// ranks between that for another model of accelerator and that for any.
int merit_of(const Code* code) {
  unsigned words[WORDS] = {0};
  read_features(words);
  if (!can_run(words, code)) return -1;
  const int of_offload = code->offload ? 2 * library.offload->affinity(code->offload) : 1;
  return FARM_MAX_THREADS * of_offload + matching_cores(code);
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
