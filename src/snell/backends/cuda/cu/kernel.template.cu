#include "kernel.cuh"

$parts

KERNEL($threads) run(i64 *frame, int first) {
  const int block = block_number();
  allow_next();
  $calls
}
