// Linked into a program, it leaves data in SME's ZA as a caller may: to be saved by whoever needs
// ZA next. At the end it prints whether that happened.
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

#define SME ".arch_extension sme\n"

static _Alignas(16) unsigned char given[256 * 256], saved[256 * 256];
static _Alignas(16) uint64_t block[2];  // the buffer, and the number of slices

__attribute__((constructor)) static void leave_data(void) {
  if (!(getauxval(AT_HWCAP2) >> 23 & 1)) return;
  __asm__ volatile(SME "rdsvl %0, #1\n smstart za" : "=r"(block[1]));
  for (size_t at = 0; at < sizeof(given); ++at) given[at] = 1 + at % 251;
  for (uint64_t slice = 0; slice < block[1]; ++slice) {
    __asm__ volatile(SME "mov x12, %0\n ldr za[w12, 0], [%1]" ::"r"(slice),
                     "r"(given + slice * block[1])
                     : "x12", "memory");
  }
  block[0] = (uintptr_t)saved;
  __asm__ volatile(SME "msr tpidr2_el0, %0" ::"r"(block) : "memory");
}

__attribute__((destructor)) static void report(void) {
  if (!block[0]) return;
  uint64_t pending, modes;
  __asm__ volatile(SME "mrs %0, tpidr2_el0\n mrs %1, svcr" : "=r"(pending), "=r"(modes));
  if (!pending && !modes && !memcmp(given, saved, block[1] * block[1])) puts("ZA was saved");
}
