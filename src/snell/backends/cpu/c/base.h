// What kernels and the thread pool share. There is no C library: nothing here needs one.

#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
#ifdef __LP64__  // the type that comparing vectors of doubles gives
typedef long i64;
#else
typedef long long i64;
#endif
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline, unused))

enum { OK, BAD_INDEX, ZERO_DIVISOR };
// A call's other outcomes, which are no fault of a kernel.
enum { CANCELLED = -1, BUSY = -2, PAUSED = -3 };

// One thread's view of a call.
typedef struct {
  void *const *memory;  // the address of each slot
  const i64 *dims;
  char *scratch;
  const volatile i64 *cancelled;
  i64 index, size;  // after BAD_INDEX
} Frame;

// A library that `snell build` makes has the system's C library, and says what `EXPORT` is there.
#ifdef HOSTED
#define EXPORT HOSTED
#else
// The compiler may emit calls to these two. Volatile stops it from doing so inside them.
__attribute__((visibility("hidden"))) void *memset(void *to, int byte, __SIZE_TYPE__ n) {
  while (n--) ((volatile char *)to)[n] = byte;
  return to;
}
__attribute__((visibility("hidden"))) void *memcpy(void *to, const void *from, __SIZE_TYPE__ n) {
  while (n--) ((volatile char *)to)[n] = ((const char *)from)[n];
  return to;
}

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
// Windows grows a stack a page at a time, so a large frame must touch its pages in order.
#ifdef __x86_64__
__asm__(".text\n .globl ___chkstk_ms\n ___chkstk_ms:\n"
        "push %rax\n push %rcx\n mov %rsp, %rcx\n"
        "1: sub $4096, %rcx\n test %al, (%rcx)\n sub $4096, %rax\n ja 1b\n"
        "pop %rcx\n pop %rax\n ret");
#else
__asm__(".text\n .globl __chkstk\n __chkstk:\n"
        "mov x17, sp\n lsl x16, x15, 4\n"
        "1: sub x17, x17, 4096\n ldr xzr, [x17]\n subs x16, x16, 4096\n b.gt 1b\n"
        "ret");
#endif
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#endif
