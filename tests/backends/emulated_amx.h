// AMX's instructions, as Intel's manual defines them, for a CPU that has none. Each one traps, is
// decoded from the real machine code, and is done here. What a real CPU would refuse ends the
// program.

#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static _Thread_local struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} amx_config;

static _Thread_local union {
  int8_t bytes[16][64];
  uint16_t halves[16][32];
  int32_t integers[16][16];
  float floats[16][16];
} amx_tiles[8];

static void amx_require(int condition) {
  if (!condition) abort();
}

static int amx_tile(int number) {
  amx_require(amx_config.palette == 1 && number < 8 && amx_config.rows[number]);
  amx_require(amx_config.row_bytes[number] % 4 == 0);
  return number;
}

static void amx_configure(const void *given) {
  memcpy(&amx_config, given, sizeof amx_config);
  memset(amx_tiles, 0, sizeof amx_tiles);
  amx_require(amx_config.palette == 1 && !amx_config.start_row);
  for (int n = 0; n < 14; n++) amx_require(!amx_config.reserved[n]);
  for (int n = 0; n < 16; n++) {
    amx_require(amx_config.rows[n] <= (n < 8 ? 16 : 0) && amx_config.row_bytes[n] <= 64);
    amx_require(!amx_config.rows[n] == !amx_config.row_bytes[n]);
  }
}

static float amx_widened(uint16_t half) {
  union { uint32_t bits; float value; } x = {(uint32_t)half << 16};
  return half & 0x7F80 ? x.value : 0;
}

static void amx_product(int sum, int a, int b, int is_float) {
  const int rows = amx_config.rows[sum], words = amx_config.row_bytes[a] / 4;
  amx_require(sum != a && sum != b && a != b);
  amx_require(amx_config.rows[a] == rows && amx_config.rows[b] == words);
  amx_require(amx_config.row_bytes[b] == amx_config.row_bytes[sum]);
  for (int m = 0; m < rows; m++)
    for (int n = 0; n < amx_config.row_bytes[sum] / 4; n++)
      for (int k = 0; k < words; k++) {
        for (int part = 0; part < 4 && !is_float; part++)
          amx_tiles[sum].integers[m][n] +=
              amx_tiles[a].bytes[m][4 * k + part] * amx_tiles[b].bytes[k][4 * n + part];
        for (int part = 0; part < 2 && is_float; part++)
          amx_tiles[sum].floats[m][n] += amx_widened(amx_tiles[a].halves[m][2 * k + part]) *
                                         amx_widened(amx_tiles[b].halves[k][2 * n + part]);
      }
}

static void amx_trap(int number, siginfo_t *about, void *context) {
  static const int ORDER[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  amx_require(code[0] == 0xC4 && (code[1] & 31) == 2);  // VEX, in the map 0F38
  const int high_index = !(code[1] & 64) * 8, high_base = !(code[1] & 32) * 8;
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
  const int mode = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;

  char *address = 0;
  int64_t stride = 0;
  if (mode != 3) {
    int base = second;
    if (second == 4) {
      const int scale = *next >> 6, index = (*next >> 3 & 7) + high_index;
      stride = index == 4 ? 0 : registers[ORDER[index]] << scale;
      base = *next++ & 7;
    }
    amx_require(mode || base != 5);  // no kernel has an absolute address
    int32_t displacement = mode == 1 ? (int8_t)*next++ : 0;
    if (mode == 2) memcpy(&displacement, next, 4), next += 4;
    address = (char *)registers[ORDER[base + high_base]] + displacement;
  }
  registers[REG_RIP] = (greg_t)next;

  if (opcode == 0x49 && prefix == NO_PREFIX) {  // tilerelease, or ldtilecfg
    if (mode == 3) memset(&amx_config, 0, sizeof amx_config);
    else amx_configure(address + stride);
  } else if (opcode == 0x49 && prefix == PREFIX_F2) {  // tilezero
    memset(&amx_tiles[amx_tile(first)], 0, sizeof *amx_tiles);
  } else if (opcode == 0x4B) {  // tilestored, or tileloadd
    const int tile = amx_tile(first), length = amx_config.row_bytes[tile];
    for (int row = 0; row < amx_config.rows[tile]; row++, address += stride)
      if (prefix == PREFIX_F3) memcpy(address, amx_tiles[tile].bytes[row], length);
      else memcpy(amx_tiles[tile].bytes[row], address, length);
  } else {  // tdpbssd, or tdpbf16ps
    const int is_float = opcode == 0x5C && prefix == PREFIX_F3;
    amx_require(is_float || (opcode == 0x5E && prefix == PREFIX_F2));
    amx_product(amx_tile(first), amx_tile(second), amx_tile(third), is_float);
  }
}

__attribute__((constructor)) static void amx_install(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = amx_trap, .sa_flags = SA_SIGINFO}, 0);
}
