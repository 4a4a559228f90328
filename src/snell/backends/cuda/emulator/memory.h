// Checks every access: its bounds and alignment, and in shared memory, that it races with no other.

#pragma once

#include "threads.h"

enum { MOST_SHARED = 227 << 10, BANKS = 32, SEVERAL = -1, ENGINE = -2 };

struct Allocation { u8 *start; usize size; u64 written; };  // by the graph launch of that number

// What has happened to a byte of shared memory. An epoch is the time between two barriers.
struct History {
  u32 written, read;  // the last epochs in which it was
  i16 writer, reader;
  u32 stamp;   // the writer's fences so far; or for the copy engine, the counter's round
  u32 reading_stamp;  // the fences so far of `last_reader`, if that thread read it by itself
  i16 last_reader;    // its number plus one
  u8 counter;  // at which the copy engine reported it
  u8 in_flight, lent;
};

struct Touch { int offset, size; };

static List<Allocation> allocations;
alignas(1024) static u8 surroundings[3 * MOST_SHARED];  // what misses shared memory lands here
static u8 *const shared = surroundings + MOST_SHARED;
static History history[MOST_SHARED];
static int shared_bytes;
static u32 epoch;
static bool starts_early;  // before the kernel ahead has ended
static List<Touch> touches[MOST_THREADS];
static u64 shared_requests, bank_conflicts;

static u64 graph_launches = 1;
static int last;  // the allocation that was found

static bool is_allocated(const void *p, usize size) {
  auto holds = [&](const Allocation &x) { return p >= x.start && (const u8 *)p + size <= x.start + x.size; };
  if (last < allocations.count && holds(allocations.items[last])) return true;
  for (last = allocations.count - 1; last > 0 && !holds(allocations.items[last]);) last--;
  return last >= 0 ? holds(allocations.items[last]) : (last = 0);
}

static void check_bounds(const void *p, int size, const char *verb) {
  if (!is_allocated(p, size)) fail("overruns: it %s %d bytes at %p, outside every allocation", verb, size, p);
  if ((u64)p % size) fail("%s %d bytes at %p, which isn't aligned", verb, size, p);
}

// A compiler may move such a read above the wait for the kernel ahead.
static void read_constant(const void *p, int size) {
  check_bounds(p, size, "reads");
  if (starts_early && allocations.items[last].written == graph_launches) fail("reads a constant that a kernel ahead wrote");
}

static void check_global(const void *p, int size, bool writes = false) {
  const char *verb = writes ? "writes" : "reads";
  check_bounds(p, size, verb);
  if (writes) allocations.items[last].written = graph_launches;
  if (starts_early && !me().has_awaited_earlier) fail("%s memory before it waits for the kernel ahead", verb);
}

static int shared_offset(const void *p, int size, int alignment) {
  const i64 offset = (const u8 *)p - shared;
  if (offset < 0 || offset + size > shared_bytes) fail("overruns: it touches byte %lld of %d in shared memory", offset, shared_bytes);
  if (offset % alignment) fail("touches shared memory at %lld, which isn't a multiple of %d", offset, alignment);
  return offset;
}

// `reader` is SEVERAL for an instruction that a whole warpgroup issues.
static void read_shared(int offset, int size, int reader) {
  for (int n = offset; n < offset + size; n++) {
    History &byte = history[n];
    if (byte.in_flight) fail("misses a wait: it reads byte %d of shared memory while a copy to it is in flight", n);
    if (byte.written == epoch && byte.writer == ENGINE && me().rounds[byte.counter] < byte.stamp)
      fail("misses a wait: it reads byte %d of shared memory, which a bulk copy wrote", n);
    if (byte.written == epoch && byte.writer != ENGINE && byte.writer != reader)
      fail("misses a barrier: it reads byte %d of shared memory, which thread %d wrote", n, byte.writer);
    byte.reader = byte.read == epoch && byte.reader != reader ? SEVERAL : reader, byte.read = epoch;
    if (reader != SEVERAL) byte.last_reader = reader + 1, byte.reading_stamp = me().fences;
  }
}

// No barrier orders a producer's copies. It runs as far ahead as it can, so that a read which it
// should have waited for finds them in flight.
static void write_shared(int offset, int size, bool by_producer = false) {
  for (int n = offset; n < offset + size; n++) {
    History &byte = history[n];
    if (byte.in_flight) fail("misses a wait: it writes byte %d of shared memory while a copy to it is in flight", n);
    if (byte.lent) fail("misses a wait: it writes byte %d of shared memory while a wgmma or a bulk store reads it", n);
    if (by_producer) byte.read = byte.written = 0;
    if (byte.read == epoch && byte.reader != machine.thread) fail("misses a barrier: it writes byte %d of shared memory, which another thread read", n);
    if (byte.written == epoch && byte.writer != machine.thread) fail("misses a barrier: it writes byte %d of shared memory, which another thread wrote", n);
    byte.written = epoch, byte.writer = machine.thread, byte.stamp = me().fences;
  }
}

// An asynchronous unit starts to read these bytes, and holds on to them until it is waited for.
static void lend(int offset, int size, const char *unit) {
  read_shared(offset, size, SEVERAL);
  for (int n = offset; n < offset + size; n++) {
    History &byte = history[n];
    if (byte.written && byte.writer != ENGINE && threads[byte.writer].fences == byte.stamp)
      fail("misses a fence: %s reads byte %d of shared memory, which thread %d wrote", unit, n, byte.writer);
    byte.lent++;
  }
}

static void take_back(int offset, int size) {
  for (History *byte = history + offset; byte < history + offset + size; byte++) byte->lent--, byte->read = epoch, byte->reader = SEVERAL;
}

// A warp's request is served 128 bytes at a time. Each further word in one bank costs a turn.
static void count_conflicts(const Touch *lanes, int count) {
  const int together = lanes[0].size > 4 ? 4 * BANKS / lanes[0].size : WARP;
  for (int first = 0; first < count; first += together) {
    int words[BANKS][WARP], used[BANKS] = {}, turns = 0;
    for (int n = first; n < first + together && n < count; n++) {
      const int word = lanes[n].offset / 4, bank = word % BANKS;
      int at = 0;
      while (at < used[bank] && words[bank][at] != word) at++;
      words[bank][at] = word, used[bank] += at == used[bank];
      turns = used[bank] > turns ? used[bank] : turns;
    }
    shared_requests++, bank_conflicts += turns - 1;
  }
}

// The lanes of a warp that made equally many accesses since the last barrier made them together.
static void end_epoch() {
  for (List<Touch> *warp = touches; warp < touches + thread_count; warp += WARP) {
    for (int n = 0; n < warp[0].count; n++) {
      Touch lanes[WARP];
      int count = 0;
      for (int lane = 0; lane < WARP; lane++) if (warp[lane].count == warp[0].count) lanes[count++] = warp[lane].items[n];
      count_conflicts(lanes, count);
    }
    for (int lane = 0; lane < WARP; lane++) warp[lane].count = 0;
  }
  epoch++;
}

static void access(const void *p, int size, bool writes) {
  if ((u64)((const u8 *)p - surroundings) >= sizeof surroundings) return check_global(p, size, writes);
  const int offset = shared_offset(p, size, size);
  writes ? write_shared(offset, size) : read_shared(offset, size, machine.thread);
  touches[machine.thread].add({offset, size});
}

static void barrier(int count) {
  if (count && machine.thread >= count) fail("is at the barrier of the first %d threads", count);
  meet(count ? first_threads : whole_block, count ? count : thread_count, "a barrier", [](Thread *) { end_epoch(); });
}
