// What an emulated kernel asks of the emulator. Each entry is one PTX instruction.

#pragma once

#include "types.cuh"

enum Element { F16, BF16, TF32, S8 };

struct Machine {
  int thread, block;
  u8 *shared;
  void (*access)(const void *address, int bytes, bool writes);
  void (*read_constant)(const void *address, int bytes);
  void (*await_earlier)();
  void (*barrier)(int threads);  // the first so many, or if that is 0, all
  u32 (*shuffle_xor)(u32 value, int mask);
  void (*copy)(void *to, const void *from, int bytes, bool real);
  void (*commit_copies)();
  void (*await_copies)(int pending);
  void (*load_matrices)(void *own, const void *row, int count, bool transposed);
  void (*mma)(Element, void *c, const void *a, const void *b);
  void (*fence_proxy)();
  void (*wgmma_fence)();
  void (*wgmma)(Element, int columns, f32 *c, const u16 *own_a, u64 a, u64 b, bool turn_a, bool turn_b);
  void (*wgmma_commit)();
  void (*wgmma_wait)(int pending);
  void (*acquire_box)(const Box *);
  void (*start_counter)(u64 *, int arrivals);
  void (*release)(u64 *);
  void (*expect_bytes)(u64 *, int bytes);
  void (*copy_range)(void *to, const void *from, int bytes, u64 *counter);
  void (*copy_box)(void *to, const Box *, u64 *counter, int rank, const int *at);
  void (*await_counter)(u64 *, int parity);
  void (*store_box)(const void *from, const Box *, int rank, const int *at);
  void (*commit_stores)();
  void (*await_stores)();
  void (*set_registers)(int count);
};

// There is no C library to link with. These are found in the process when a library is loaded.
extern "C" {
#define MATH(T, f) T rint##f(T), floor##f(T), trunc##f(T), sqrt##f(T), exp2##f(T), log2##f(T), fmod##f(T, T), fma##f(T, T, T);
MATH(f32, f)
MATH(f64, )
f64 sin(f64), cos(f64);
}
#define fabsf __builtin_fabsf
#define fabs __builtin_fabs

static inline f32 from_f16(u16 x) {
  const u32 size = (x & 0x7fff) << 13, finite = __builtin_bit_cast(u32, __builtin_bit_cast(f32, size) * 0x1p112f);
  return __builtin_bit_cast(f32, (size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (u32)(x & 0x8000) << 16);
}
static inline u16 to_f16(f32 x) {
  const u32 all = __builtin_bit_cast(u32, x), size = all & 0x7fffffff;
  const u32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const u32 small = __builtin_bit_cast(u32, fabsf(x) + 0.5f) - (126 << 23);  // rounds at 2^-24
  return x != x ? 0x7fff : (size < 113 << 23 ? small : normal < 0x7c00 ? normal : 0x7c00) | all >> 16 & 0x8000;
}
static inline u16 to_bf16(f32 x) {
  const u32 all = __builtin_bit_cast(u32, x);
  return x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
}
