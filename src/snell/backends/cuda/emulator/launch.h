// Runs a kernel: one block after another, in a shuffled order.

#pragma once

#include "matrices.h"

struct Function { void (*run)(i64 *, int); Machine **machine; int most_threads, most_shared; };
struct Launch { Function *function; i64 *frame; int first, blocks, threads, shared_bytes; bool starts_early; };

static const Launch *current;

// setmaxnreg. A block starts with all the registers that its launch bounds allow, in equal shares.
static u32 spare_registers;

static void set_registers(int count) {
  const int even = 65536 / thread_count / 8 * 8, more = (count - even) * WARPGROUP;
  if (count % 8 || count < 24 || count > 256) fail("asks for %d registers", count);
  in_warpgroup("setmaxnreg", [=](Thread *) {
    while (more > (int)spare_registers) wait_for(spare_registers, "setmaxnreg");
    spare_registers -= more;
  });
  in_warpgroup("setmaxnreg", [](Thread *) {});
}

static void run_thread() {
  current->function->run(current->frame, current->first);
  if (copies[machine.thread].count) fail("misses a wait: it ends while its copies are in flight");
  if (starts_early && !me().has_awaited_earlier) fail("ends without waiting for the kernel ahead");
  me().has_ended = true;
  switch_stacks(&me().stack, scheduler);
}

static bool run_block() {
  counter_count = acquired.count = stores.count = 0, epoch = 1;
  spare_registers = 0;
  memset(history, 0, shared_bytes * sizeof(History));
  memset(shared, 0xff, shared_bytes);  // NaN, where nothing has been written
  for (int n = 0; n < thread_count; n++) copies[n].count = touches[n].count = 0;
  bool is_fine = run_threads(run_thread), is_busy = stores.count;
  end_epoch();
  for (int n = 0; n < counter_count; n++) is_busy |= counters[n].copies.count;
  for (Warpgroup &x : units) {
    for (Product *product : x.products) free(product), is_busy = true;
    x.products.count = x.groups = x.is_fenced = 0;
  }
  if (is_fine && is_busy) snprintf(report, sizeof report, "block %d misses a wait: it ends while a wgmma or a bulk copy is in flight", machine.block);
  return is_fine && !is_busy;
}

static bool run_grid(const Launch &launch) {
  machine = {0, 0, shared, access, read_constant, [] { me().has_awaited_earlier = true; }, barrier, shuffle_xor,
             copy, commit_copies, await_copies, load_matrices, mma,
             fence_proxy, wgmma_fence, wgmma, wgmma_commit, wgmma_wait,
             acquire_box, start_counter, release, expect_bytes, copy_range, copy_box, await_counter,
             store_box, commit_stores, await_stores, set_registers};
  *launch.function->machine = &machine;  // another copy of this library may have run it last
  current = &launch, thread_count = launch.threads, shared_bytes = launch.shared_bytes;
  starts_early = launch.starts_early, *report = 0;
  const u64 prime = 2147483647, first = random_number();
  for (int n = 0; n < launch.blocks; n++) {
    machine.block = (first + n * prime) % launch.blocks;
    if (!run_block()) return false;
  }
  return true;
}
