// What every kernel uses, on a GPU and on the emulator alike. Only ptx.cuh differs between them.

#pragma once

#include "types.cuh"
#include "ptx.cuh"

template <class To, class From> INLINE To bits(From x) {
  To y;
  COPY_BYTES(&y, &x, sizeof y);
  return y;
}

#define INFINITE bits<f32>(0x7f800000)
#define NO_NUMBER bits<f32>(0x7fc00000)

// All that changes from call to call is in a frame of words in device memory: see job.py.

enum { FAULT, CULPRIT, FAULT_INDEX, FAULT_SIZE, SCRATCH, DIMS };
enum { BAD_INDEX = 1, ZERO_DIVISOR };

struct Call {
  i64 *frame;
  int first;  // the word that has the kernel's first argument
};

INLINE i64 size(Call call, int dim) { return call.frame[DIMS + dim]; }
INLINE u8 *scratch(Call call) { return (u8 *)global_pointer(call.frame[SCRATCH]); }
template <class T> INLINE T *argument(Call call, int n) { return (T *)global_pointer(call.frame[call.first + n]); }

// A thread can't leave while others wait for it. It records the first fault, and goes on safely.
INLINE void fail(Call call, int kind, i64 index, i64 size) {
  if (claim(call.frame + FAULT, kind)) {
    call.frame[CULPRIT] = call.first, call.frame[FAULT_INDEX] = index, call.frame[FAULT_SIZE] = size;
  }
}
INLINE bool no_fault(Call call) { return *(volatile i64 *)(call.frame + FAULT) == 0; }

INLINE i64 checked(Call call, i64 index, i64 size, bool real) {
  if ((u64)index < (u64)size) return index;
  if (real) fail(call, BAD_INDEX, index, size);
  return 0;
}

template <class T> INLINE T quotient(Call call, T a, T b, bool real) {
  if (b == 0 && real) fail(call, ZERO_DIVISOR, 0, 0);
  return b == 0 ? 0 : (T)-1 < 0 && b == (T)-1 ? (T)-(u64)a : a / b;
}
template <class T> INLINE T rest_of(Call call, T a, T b, bool real) {
  return (T)((u64)a - (u64)quotient(call, a, b, real) * (u64)b);
}

// Indices

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T floor_div(T a, T b) { return a / b - (a % b < 0); }
template <class T> INLINE T floor_mod(T a, T b) { return a % b + (a % b < 0 ? b : 0); }

// The offset `own + rest`, with its bits in `mask` xored by those three places higher. The two have
// no bit in common. Worked out this way, most of `rest` becomes an instruction's constant.
INLINE int swizzled(int own, int rest, int mask) {
  return (own ^ (own >> 3 & mask) ^ ((rest ^ rest >> 3) & mask)) + (rest & ~mask);
}

// A matrix in shared memory, `rest` vectors after `own`, for wgmma. Distances are in bytes. Worked
// out this way, each instruction of a step adds only a constant.
INLINE u64 describe(const void *own, int rest, int leading, int stride, int swizzle) {
  const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  const u32 low = (shared_address(own) >> 4 & 0x3fff | leading >> 4 << 16) + rest;
  return low | (u64)(stride >> 4) << 32 | mode << 62;
}

// Values

template <class T> INLINE T exchange(T x, int mask) {
  u32 words[2] = {};
  COPY_BYTES(words, &x, sizeof x);
  words[0] = exchange_word(words[0], mask);
  if (sizeof x > 4) words[1] = exchange_word(words[1], mask);
  COPY_BYTES(&x, words, sizeof x);
  return x;
}

// A conditional between a thread's own elements would choose an address, and so put them in memory.
template <class T> INLINE T either(bool test, T a, T b) { return test ? a : b; }
template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }  // NaN wins
INLINE f32 from_bf16(u16 x) { return bits<f32>((u32)x << 16); }
INLINE f32 magnitude(f32 x) { return fabsf(x); }
INLINE f64 magnitude(f64 x) { return fabs(x); }
INLINE f32 fused(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return fma(a, b, c); }

// What doesn't fit, NaN included, becomes the lowest value.
template <class T> INLINE i32 i32_of(T x) { return (i32)(magnitude(x) < (T)0x1p31 ? x : (T)-0x1p31); }
template <class T> INLINE i64 i64_of(T x) { return (i64)(magnitude(x) < (T)0x1p63 ? x : (T)-0x1p63); }
template <class T> INLINE i64 u64_of(T x) { return i64_of(x >= (T)0x1p63 ? x - (T)0x1p64 : x); }

#define FUNCTIONS(T, f)                                \
  INLINE T even_##T(T x) { return rint##f(x); }        \
  INLINE T floor_##T(T x) { return floor##f(x); }      \
  INLINE T trunc_##T(T x) { return trunc##f(x); }      \
  INLINE T sqrt_##T(T x) { return sqrt##f(x); }        \
  INLINE T exp2_##T(T x) { return exp2##f(x); }        \
  INLINE T log2_##T(T x) { return log2##f(x); }        \
  INLINE T mod_##T(T a, T b) { return fmod##f(a, b); }
FUNCTIONS(f32, f)
FUNCTIONS(f64, )

INLINE f64 sin_f64(f64 x, int phase) { return (phase & 1 ? cos(x) : sin(x)) * (1 - (phase & 2)); }

// The library's sinf keeps an array in local memory. This multiplies by the 96 binary digits of
// 2 / pi that matter to a float of this size: those before them only add whole turns.
INLINE f32 sin_f32(f32 x, int phase) {
  const int exponent = bits<u32>(x) >> 23 & 255, at = most(exponent - 120, 0), skip = at & 63;
  const u64 first = 0x00000000a2f9836e, second = 0x4e441529fc2757d1, third = 0xf534ddc0db629599;
  const u64 a = at < 64 ? first : at < 128 ? second : third;
  const u64 b = at < 64 ? second : at < 128 ? third : 0x3c439041fe5163ab;
  const u64 c = at < 64 ? third : 0x3c439041fe5163ab;
  const u64 high = a << skip | b >> 1 >> (63 - skip), low = b << skip | c >> 1 >> (63 - skip);
  const u64 mantissa = bits<u32>(x) & 0x7fffff | 0x800000;
  u64 turns = mantissa * high + (mantissa * (low >> 32) >> 32);  // a whole turn is 2^64
  if (x < 0) turns = -turns;
  const bool is_small = magnitude(x) < 0.785f;
  const int quadrant = phase + (is_small ? 0 : (int)((turns + (1ULL << 61)) >> 62));
  const f32 part = (f32)(i64)(turns << 2) * 0x1p-64f;
  const f32 r = is_small ? x : fused(part, 1.57079637f, part * -4.37113883e-8f), s = -r * r;
  const f32 odd = fused(fused(fused(s, 1 / 362880.f, 1 / 5040.f), s, 1 / 120.f), s, 1 / 6.f);
  const f32 even = fused(fused(fused(fused(s, 1 / 3628800.f, 1 / 40320.f), s, 1 / 720.f), s, 1 / 24.f), s, 0.5f);
  const f32 y = quadrant & 1 ? fused(even, s, 1) : r == 0 ? r : fused(odd * s, r, r);
  return exponent == 255 ? NO_NUMBER : quadrant & 2 ? -y : y;
}
