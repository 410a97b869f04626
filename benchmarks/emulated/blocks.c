// A QEMU plugin that counts how often each block of instructions runs. The guest calls getppid() before
// and after each piece of work, and the counts go to the file that the first argument names.
//
// QEMU takes ten to a hundred times as long over a multiply-add as over a load, and no product
// branches on its sums. So the plugin counts the multiply-adds of products, but overwrites them
// with NOPs. A second argument, "exact", leaves them in place.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Version 1 of the interface, as in QEMU 7.2. Debian ships no header for it.
int qemu_plugin_version = 1;
size_t qemu_plugin_tb_n_insns(const void* block);
void* qemu_plugin_tb_get_insn(const void* block, size_t number);
const void* qemu_plugin_insn_data(const void* instruction);
size_t qemu_plugin_insn_size(const void* instruction);
uint64_t qemu_plugin_insn_vaddr(const void* instruction);
void* qemu_plugin_insn_haddr(const void* instruction);
void qemu_plugin_register_vcpu_tb_exec_inline(void* block, int add, void* counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_exec_cb(void* block, void (*)(unsigned, void*), int, void* data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void*));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t));
void qemu_plugin_reset(uint64_t id, void (*)(uint64_t));

#define PAGE 4096
#define FEWEST_IN_A_PRODUCT 4     // multiply-adds in one block
#define WORTH_TRANSLATING 20000  // multiply-adds, which take as long as translating again does

typedef struct {
  int64_t getppid;
  uint32_t nop;
  struct {
    uint32_t mask, bits;
  } multiply_adds[8];
} Architecture;

static const Architecture AARCH64 = {173, 0xd503201f, {
    {0xbf40f400, 0x0f001000},  // fmla by element, in float16 or float32
    {0x9fe0fc00, 0x0e809400},  // sdot, udot
    {0x9fc0f400, 0x0f80e000},  // the same by element
    {0xdfe0f400, 0x4e80a400},  // smmla, ummla, usmmla
    {0x9f00f400, 0x0f002000},  // smlal and umlal by element
}};
static const Architecture ARMV7 = {64, 0xe320f000, {
    {0xffb00e10, 0xf2000c10},  // vfma, vmla
    {0xfeb00c50, 0xf2a00040},  // vmla by element
    {0xfeb00f50, 0xf2900240},  // vmlal by element
}};

typedef struct Block {
  struct Block* next;
  uint64_t runs, address;
  size_t length;
  uint32_t words[];
} Block;

static const Architecture* guest;
static FILE* out;
static bool is_exact;
static uint64_t plugin, slow_work;
static Block* blocks;

static void listen(uint64_t id);

static bool is_multiply_add(uint32_t word) {
  for (int i = 0; guest->multiply_adds[i].mask; ++i) {
    if ((word & guest->multiply_adds[i].mask) == guest->multiply_adds[i].bits) return true;
  }
  return false;
}

// QEMU runs a block as it first read it, until a reset makes it read all of them again.
static void ran_slowly(unsigned cpu, void* multiply_adds) {
  (void)cpu;
  if ((slow_work += (uintptr_t)multiply_adds) > WORTH_TRANSLATING) qemu_plugin_reset(plugin, listen);
}

static void overwrite(const void* instruction, uint32_t word) {
  uint32_t* place = qemu_plugin_insn_haddr(instruction);
  if (mprotect((void*)((uintptr_t)place & -PAGE), PAGE, PROT_READ | PROT_WRITE)) abort();
  *place = guest->nop;
  fprintf(out, "was %lx %x\n", qemu_plugin_insn_vaddr(instruction), word);
}

static void translated(uint64_t id, void* code) {
  (void)id;
  const size_t length = qemu_plugin_tb_n_insns(code);
  Block* block = calloc(1, sizeof(Block) + length * sizeof(uint32_t));
  *block = (Block){blocks, 0, qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(code, 0)), length};
  blocks = block;
  uintptr_t multiply_adds = 0;
  for (size_t i = 0; i < length; ++i) {
    const void* instruction = qemu_plugin_tb_get_insn(code, i);
    memcpy(&block->words[i], qemu_plugin_insn_data(instruction), qemu_plugin_insn_size(instruction));
    multiply_adds += is_multiply_add(block->words[i]);
  }
  qemu_plugin_register_vcpu_tb_exec_inline(code, 0, &block->runs, 1);
  if (is_exact || multiply_adds < FEWEST_IN_A_PRODUCT) return;
  for (size_t i = 0; i < length; ++i) {
    const uint32_t word = block->words[i];
    if (is_multiply_add(word)) overwrite(qemu_plugin_tb_get_insn(code, i), word);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(code, ran_slowly, 0, (void*)multiply_adds);
}

static void called(uint64_t id, unsigned cpu, int64_t number) {
  (void)id, (void)cpu;
  static bool is_counting;
  if (number != guest->getppid) return;
  for (Block* block = blocks; block; block->runs = 0, block = block->next) {
    if (!is_counting || !block->runs) continue;
    fprintf(out, "ran %lx %lx", block->address, block->runs);
    for (size_t i = 0; i < block->length; ++i) fprintf(out, " %x", block->words[i]);
    fputc('\n', out);
  }
  if (is_counting) fputs("end\n", out), fflush(out);
  is_counting = !is_counting;
}

static void listen(uint64_t id) {
  plugin = id, slow_work = 0;
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
}

int qemu_plugin_install(uint64_t id, const char* const* target_name, int count, char** arguments) {
  guest = strcmp(*target_name, "aarch64") ? &ARMV7 : &AARCH64;
  out = fopen(strchr(arguments[0], '=') + 1, "w"), is_exact = count > 1;
  listen(id);
  return !out;
}
