// A block's threads, as fibers on one CPU thread. Each runs until it has to wait for another.

#pragma once

#include "machine.h"

typedef __SIZE_TYPE__ usize;
extern "C" {
void *calloc(usize, usize), *realloc(void *, usize), free(void *);
void *memcpy(void *, const void *, usize), *memset(void *, int, usize), *memmove(void *, const void *, usize);
int snprintf(char *, usize, const char *, ...), vsnprintf(char *, usize, const char *, __builtin_va_list);
void switch_stacks(void **from, void *to);
}

#ifdef __x86_64__
enum { SAVED_WORDS = 8, RETURN_WORD = 6 };
__asm__(".text\n .hidden switch_stacks\n .globl switch_stacks\n switch_stacks:\n"
        "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
        "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
        "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret");
#else
enum { SAVED_WORDS = 20, RETURN_WORD = 11 };
#define EACH_PAIR(op)                                                                         \
  op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n"                \
  op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n"            \
  op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
__asm__(".text\n .hidden switch_stacks\n .globl switch_stacks\n switch_stacks:\n sub sp, sp, 160\n" EACH_PAIR("stp")
        "mov x2, sp\n str x2, [x0]\n mov sp, x1\n" EACH_PAIR("ldp") "add sp, sp, 160\n ret");
#endif

enum { WARP = 32, WARPGROUP = 128, MOST_THREADS = 1024, STACK = 256 << 10, MOST_COUNTERS = 255 };

template <class T> struct List {
  T *items;
  int count, room;
  T &add(const T &item) {
    if (count == room) items = (T *)realloc(items, (room = 2 * room + 8) * sizeof(T));
    return items[count++] = item;
  }
  void drop(int first, int n) { memmove(items + first, items + first + n, ((count -= n) - first) * sizeof(T)); }
  T *begin() { return items; }
  T *end() { return items + count; }
};

struct Copy { u8 *to, bytes[16]; int size, group; };

struct Thread {
  void *stack;
  bool has_ended, has_awaited_earlier, is_producer;
  const u32 *awaited;  // it runs again once this is no longer `seen`
  u32 seen;
  const char *waits_for;
  void *operands[3];  // that it brings to a collective
  u64 values[3];
  int groups;                 // of copies that it has committed
  u32 fences;                 // between the generic and the asynchronous proxy
  u32 rounds[MOST_COUNTERS];  // that it has seen each counter finish
};

struct Meeting { int arrived; u32 round; const char *purpose; };

static Machine machine;
static Thread threads[MOST_THREADS];
static int thread_count;
static void *scheduler;
static char report[512];  // of the first fault
static Meeting whole_block, first_threads, warps[MOST_THREADS / WARP], warpgroups[MOST_THREADS / WARPGROUP];

static Thread &me() { return threads[machine.thread]; }

[[noreturn]] static void fail(const char *format, ...) {
  __builtin_va_list rest;
  __builtin_va_start(rest, format);
  const int at = snprintf(report, sizeof report, "thread %d of block %d ", machine.thread, machine.block);
  vsnprintf(report + at, sizeof report - at, format, rest);
  __builtin_va_end(rest);
  switch_stacks(&me().stack, scheduler);
  __builtin_unreachable();
}

static void wait_for(const u32 &change, const char *purpose) {
  me().awaited = &change, me().seen = change, me().waits_for = purpose;
  switch_stacks(&me().stack, scheduler);
}

// Lets every other thread have a turn.
static void give_way() {
  me().awaited = nullptr;
  switch_stacks(&me().stack, scheduler);
}

// The last of `size` threads to arrive does the work for them all, from the first of them.
template <class Work> static void meet(Meeting &meeting, int size, const char *purpose, Work work) {
  if (meeting.arrived && meeting.purpose != purpose) fail("is at %s, and others are at %s", purpose, meeting.purpose);
  meeting.purpose = purpose;
  if (++meeting.arrived < size) return wait_for(meeting.round, purpose);
  meeting.arrived = 0, meeting.round++;
  work(threads + machine.thread / size * size);
}
template <class Work> static void in_warp(const char *purpose, Work work) {
  meet(warps[machine.thread / WARP], WARP, purpose, work);
}
template <class Work> static void in_warpgroup(const char *purpose, Work work) {
  meet(warpgroups[machine.thread / WARPGROUP], WARPGROUP, purpose, work);
}

static u32 random_number() {
  static u64 state = 1;
  return (state = state * 6364136223846793005 + 1442695040888963407) >> 33;
}

// Runs `body` in each thread, in a shuffled order. False after a fault.
static bool run_threads(void (*body)()) {
  static u8 *stacks = (u8 *)calloc(MOST_THREADS, STACK);
  static int order[MOST_THREADS];
  memset(threads, 0, thread_count * sizeof(Thread));
  whole_block = first_threads = {}, memset(warps, 0, sizeof warps), memset(warpgroups, 0, sizeof warpgroups);
  for (int n = 0; n < thread_count; n++) {
    void **top = (void **)(stacks + (usize)(n + 1) * STACK - n % 64 * 64) - SAVED_WORDS;
    top[RETURN_WORD] = (void *)body, threads[n].stack = top;
    const int other = random_number() % (n + 1);
    order[n] = order[other], order[other] = n;
  }
  for (int left = thread_count; left;) {
    bool moved = false;
    for (int n = 0; n < thread_count; n++) {
      Thread &thread = threads[order[n]];
      if (thread.has_ended || (thread.awaited && *thread.awaited == thread.seen)) continue;
      machine.thread = order[n], moved = true;
      switch_stacks(&scheduler, thread.stack);
      if (*report) return false;
      left -= thread.has_ended;
    }
    for (int n = 0; !moved; n++) {
      if (threads[n].has_ended) continue;
      snprintf(report, sizeof report, "thread %d of block %d waits for ever at %s", n, machine.block, threads[n].waits_for);
      return false;
    }
  }
  return true;
}
