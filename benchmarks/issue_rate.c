// How fast one contraction's own instructions can go: STEP, on registers, with no loads or stores.
// It is run as a kernel, with a task for each thread.

#include "vectors.h"
#include "instructions.h"
#define LANES WIDTH
#include "floats.h"

#define LANES WIDTH
#define UNKNOWN(x) __asm__ volatile("" : "+" REGISTER(x))  // so that nothing is hoisted
#ifdef __aarch64__
#define REGISTER "w"
#else
#define REGISTER "v"
#endif

EXPORT i64 tasks(const i64 *dims) { return dims[0]; }

EXPORT int run(Frame *frame, const i32 *slots, i64 task, int first) {
  WIDE(f32) sums[CHAINS] = {0}, a = 1, b = 2;
  for (i64 n = frame->dims[1]; n > 0; n--) {
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
      WIDE(f32) sum = sums[chain];
      UNKNOWN(a);
      sum = STEP;
      UNKNOWN(sum);
      sums[chain] = sum;
    }
  }
  return OK;
}
