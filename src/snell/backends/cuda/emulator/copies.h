// Asynchronous copies. Their bytes land only when they are waited for, as late as PTX allows.

#pragma once

#include "memory.h"

// cp.async

static List<Copy> copies[MOST_THREADS];

static void mark_in_flight(int offset, int size, bool is) {
  for (int n = offset; n < offset + size; n++) history[n].in_flight = is;
}

static void copy(void *to, const void *from, int size, bool real) {
  const int offset = shared_offset(to, size, size);
  Copy &started = copies[machine.thread].add({(u8 *)to, {}, size, me().groups});
  if (real) check_global(from, size), memcpy(started.bytes, from, size);
  write_shared(offset, size), mark_in_flight(offset, size, true);
  touches[machine.thread].add({offset, size});
}

static void commit_copies() { me().groups++; }

static void await_copies(int pending) {
  List<Copy> &own = copies[machine.thread];
  int landed = 0;
  for (; landed < own.count && own.items[landed].group < me().groups - pending; landed++) {
    const Copy &x = own.items[landed];
    mark_in_flight(x.to - shared, x.size, false), write_shared(x.to - shared, x.size);
    memcpy(x.to, x.bytes, x.size);
  }
  own.drop(0, landed);
}

// cp.async.bulk.tensor. Loads report at an mbarrier, and stores are waited for in groups.

struct Box {
  u8 *start;
  u64 strides[5];  // in bytes
  u32 extents[5], sizes[5], rank, item, swizzle;
};
static_assert(sizeof(Box) <= 128);

struct BoxCopy { Box box; int tile, bytes, at[5], thread; bool is_committed; };
struct Counter { u64 *address; u32 round, changes; int arrivals, arrived, expected; List<BoxCopy> copies; };

static Counter counters[MOST_COUNTERS];
static int counter_count;
static List<const Box *> acquired;
static List<BoxCopy> stores;

// Rows of `width` bytes: the address bits that pick a vector in its row are xored with bits 7 to 9.
static int swizzle(int address, int width) { return width ? address ^ (address >> 7) % (width / 16) << 4 : address; }

static Counter &counter_at(u64 *address) {
  for (int n = 0; n < counter_count; n++) if (counters[n].address == address) return counters[n];
  fail("uses an mbarrier that was never initialised");
}

static void start_counter(u64 *address, int arrivals) {
  write_shared(shared_offset(address, 8, 8), 8);
  if (counter_count == MOST_COUNTERS) fail("has more mbarriers than the emulator");
  Counter &fresh = counters[counter_count++];
  fresh.address = address, fresh.arrivals = arrivals;
  fresh.round = fresh.arrived = fresh.expected = fresh.copies.count = 0;
}

static void acquire_box(const Box *box) { acquired.add(box); }

static void expect_bytes(u64 *address, int bytes) {
  Counter &counter = counter_at(address);
  if (counter.arrived == counter.arrivals) fail("misses a wait: it arrives at an mbarrier whose round has all its arrivals");
  counter.arrived++, counter.expected += bytes, counter.changes++;
}

static void finish_round(Counter &counter) { counter.round++, counter.changes++, counter.arrived = counter.expected = 0; }

static void release(u64 *address) {
  in_warp("a release", [=](Thread *) {
    Counter &counter = counter_at(address);
    if (++counter.arrived == counter.arrivals) finish_round(counter);
  });
  give_way();
}

static BoxCopy box_copy(const void *tile, const Box *box, int rank, const int *at) {
  bool is_acquired = false;
  for (const Box *x : acquired) is_acquired |= x == box;
  if (!is_acquired) fail("uses a tensor map in global memory without acquiring it");
  check_global(box, 64);
  if (box->rank != (u32)rank) fail("gives %d coordinates to a tensor map of rank %d", rank, box->rank);
  BoxCopy made = {*box, 0, (int)box->item, {}, machine.thread};
  for (int n = 0; n < rank; n++) made.bytes *= box->sizes[n], made.at[n] = at[n];
  made.tile = shared_offset(tile, made.bytes, box->swizzle ? 8 * box->swizzle : 128);
  return made;
}

// A box is dense in shared memory, with its first dim fastest. `move` is given each element's place
// there, and its place in the tensor, or null if it lies outside.
template <class Move> static void each_element(const BoxCopy &x, Move move) {
  const Box &box = x.box;
  for (int n = 0; n < x.bytes / (int)box.item; n++) {
    u8 *global = box.start;
    bool inside = true;
    for (u32 dim = 0, rest = n; dim < box.rank; rest /= box.sizes[dim++]) {
      const i64 at = x.at[dim] + (i64)(rest % box.sizes[dim]);
      inside &= at >= 0 && at < box.extents[dim], global += at * box.strides[dim];
    }
    if (inside) check_global(global, box.item);
    move(shared + swizzle(x.tile + n * box.item, box.swizzle), inside ? global : nullptr);
  }
}

static void start_load(const BoxCopy &started, u64 *address) {
  for (int n = started.tile; n < started.tile + started.bytes; n++) {
    History &byte = history[n];
    if (byte.last_reader && threads[byte.last_reader - 1].fences == byte.reading_stamp)
      fail("misses a fence: a bulk copy writes byte %d of shared memory, which thread %d read", n, byte.last_reader - 1);
    byte.last_reader = 0;
  }
  write_shared(started.tile, started.bytes, me().is_producer), mark_in_flight(started.tile, started.bytes, true);
  counter_at(address).copies.add(started), counter_at(address).changes++;
}

static void copy_box(void *to, const Box *box, u64 *counter, int rank, const int *at) { start_load(box_copy(to, box, rank, at), counter); }

// cp.async.bulk, as a box of one row of vectors
static void copy_range(void *to, const void *from, int bytes, u64 *counter) {
  if (bytes % 16) fail("copies %d bytes in bulk, which aren't whole vectors", bytes);
  read_constant(from, 16);
  const Box row = {(u8 *)from, {16}, {(u32)bytes / 16}, {(u32)bytes / 16}, 1, 16};
  start_load({row, shared_offset(to, bytes, 16), bytes}, counter);
}

static void land(const BoxCopy &x, const Counter &counter) {
  each_element(x, [&](u8 *to, const u8 *from) { from ? memcpy(to, from, x.box.item) : memset(to, 0, x.box.item); });
  for (History *byte = history + x.tile; byte < history + x.tile + x.bytes; byte++) {
    byte->in_flight = false, byte->written = epoch, byte->writer = ENGINE;
    byte->counter = &counter - counters, byte->stamp = counter.round;
  }
}

static void await_counter(u64 *address, int parity) {
  read_shared(shared_offset(address, 8, 8), 8, machine.thread);
  Counter &counter = counter_at(address);
  me().is_producer |= counter.arrivals > 1;  // it waits for warps
  while (counter.round % 2 == (u32)parity) {
    int bytes = 0;
    for (const BoxCopy &x : counter.copies) bytes += x.bytes;
    if (counter.arrived < counter.arrivals || bytes != counter.expected) {
      wait_for(counter.changes, "an mbarrier");
      continue;
    }
    finish_round(counter);
    for (const BoxCopy &x : counter.copies) land(x, counter);
    counter.copies.count = 0;
  }
  me().rounds[&counter - counters] = counter.round;
}

static void store_box(const void *from, const Box *box, int rank, const int *at) {
  const BoxCopy &started = stores.add(box_copy(from, box, rank, at));
  if (box->extents[0] * box->item % 16) fail("overruns: a bulk store writes all of a row's last vector");
  lend(started.tile, started.bytes, "a bulk store");
}

static void commit_stores() {
  for (BoxCopy &x : stores) x.is_committed |= x.thread == machine.thread;
}

static void await_stores() {
  for (int n = stores.count - 1; n >= 0; n--) {
    const BoxCopy &x = stores.items[n];
    if (x.thread != machine.thread || !x.is_committed) continue;
    each_element(x, [&](const u8 *from, u8 *to) { to && memcpy(to, from, x.box.item); });
    take_back(x.tile, x.bytes), stores.drop(n, 1);
  }
}
