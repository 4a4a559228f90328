// Measures the machine's roofs: how fast it reads memory, and how fast it issues multiply-adds.
//
// The pool runs it like a kernel. Whoever includes it defines LANES, CHAINS (enough independent
// sums to hide a multiply-add's latency) and FUSED (whether that is one instruction).

#include "vectors.h"

#define STREAMS 4  // read side by side: one alone leaves the memory idle at each new page
#define LINE 64

typedef JOIN(f32x, LANES) Floats;
typedef JOIN(u32x, LANES) Words;

// The dims. With no BYTES, a task takes REPEATS steps on each chain, and AHEAD says of which kinds.
enum { TASKS, REPEATS, BYTES, AHEAD, OWN };

INLINE u32 read(const char *data, i64 bytes, i64 repeats, i64 ahead) {
  Words seen[STREAMS] = {0};
  const i64 length = bytes / STREAMS;
  while (repeats--) {
    for (const char *at = data; at < data + length; at += LINE) {
      UNROLLED for (int n = 0; n < STREAMS; n++) {
        const char *line = at + n * length;
        if (ahead) __builtin_prefetch(line + ahead);
        UNROLLED for (int part = 0; part < LINE; part += sizeof(Words))
          seen[n] ^= *(const volatile Words *)(line + part);
      }
    }
  }
  UNROLLED for (int n = 1; n < STREAMS; n++) seen[0] ^= seen[n];
  return seen[0][0];
}

static Floats multiply_add(Floats factor, i64 repeats) {
  Floats sums[CHAINS];
  UNROLLED for (int n = 0; n < CHAINS; n++) sums[n] = factor * (f32)n;
  while (repeats--) {
    UNROLLED for (int n = 0; n < CHAINS; n++)
      sums[n] = FUSED ? __builtin_elementwise_fma(sums[n], factor, factor) : sums[n] * factor + factor;
  }
  UNROLLED for (int n = 1; n < CHAINS; n++) sums[0] += sums[n];
  return sums[0];
}

// A core may have other units for sums and for logic, which work beside its multipliers.
INLINE Floats mixed(Floats factor, i64 repeats, int has_logic) {
  Floats sums[CHAINS];
  UNROLLED for (int n = 0; n < CHAINS; n++) sums[n] = factor * (f32)n;
  while (repeats--) {
    UNROLLED for (int n = 0; n < CHAINS; n++) {
      if (n % 2) sums[n] = sums[n] * factor;
      else sums[n] = has_logic ? BITS(Floats, BITS(Words, sums[n]) + BITS(Words, sums[n + 1])) : sums[n] + factor;
    }
  }
  UNROLLED for (int n = 1; n < CHAINS; n++) sums[0] += sums[n];
  return sums[0];
}

EXPORT i64 tasks(const i64 *dims) { return dims[TASKS]; }

// A task reads its own part of the one buffer, or with OWN, its thread's scratch.
EXPORT int run(Frame *frame, const i32 *slots, i64 task, int first) {
  const i64 *dims = frame->dims, bytes = dims[BYTES];
  const char *shared = frame->memory[slots[0]];
  const char *data = dims[OWN] ? frame->scratch : shared + task * bytes;
  if (!bytes && dims[AHEAD]) {
    const Floats one = *(const Floats *)shared * 2;
    *(volatile Floats *)frame->scratch = dims[AHEAD] == 1 ? mixed(one, dims[REPEATS], 0) : mixed(one, dims[REPEATS], 1);
  } else if (!bytes) {
    *(volatile Floats *)frame->scratch = multiply_add(*(const Floats *)shared, dims[REPEATS]);
  } else {
    *(volatile u32 *)frame->scratch = dims[AHEAD] ? read(data, bytes, dims[REPEATS], dims[AHEAD])
                                                  : read(data, bytes, dims[REPEATS], 0);
  }
  return OK;
}
