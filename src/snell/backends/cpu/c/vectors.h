// Vector types, and the scalar helpers of generated kernels.
// Every value is a vector, of one lane if need be: that spares C's promotions of narrow integers.

#pragma once

#include "base.h"

#define VECTOR(type, n) typedef type type##x##n __attribute__((ext_vector_type(n)));
#define VECTORS(type) \
  VECTOR(type, 1) VECTOR(type, 2) VECTOR(type, 4) VECTOR(type, 8) \
  VECTOR(type, 16) VECTOR(type, 32) VECTOR(type, 64)
#ifndef __wasm__
typedef _Float16 f16;
VECTORS(f16)
#endif
VECTORS(i8) VECTORS(i16) VECTORS(i32) VECTORS(i64)
VECTORS(u8) VECTORS(u16) VECTORS(u32) VECTORS(u64)
VECTORS(f32) VECTORS(f64)

#define CONVERT(type, x) __builtin_convertvector(x, type)
#define BITS(type, x) __builtin_bit_cast(type, x)
#define UNALIGNED(type, address) ((struct __attribute__((packed, may_alias)) { type x; } *)(address))->x
#define TRUTH(type, comparison) (CONVERT(type, comparison) & 1)
#define LARGER(a, b) ((a) != (a) ? (a) : (a) > (b) ? (a) : (b))  // NaN wins
#define UNROLLED _Pragma("unroll")
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

// The first `count` of n lanes, which touch no memory after them. Before AVX-512, a mask is no
// faster than a lane at a time.
#ifdef __AVX512BW__
#define FIRST_LANES(n, count) \
  BITS(_Bool __attribute__((ext_vector_type(n))), (unsigned _BitInt(n))((1ULL << (count)) - 1))
#define LOAD_FIRST(type, n, address, count) __builtin_masked_load(FIRST_LANES(n, count), address, (type)0)
#define STORE_FIRST(n, address, count, value) __builtin_masked_store(FIRST_LANES(n, count), value, address)
#else
#define EACH_FIRST(n, count) UNROLLED for (i64 at = 0; at < n; at++) if (at < (count))
#define LOAD_FIRST(type, n, address, count) \
  ({ type first = 0; EACH_FIRST(n, count) first[at] = (address)[at]; first; })
#define STORE_FIRST(n, address, count, value) EACH_FIRST(n, count) (address)[at] = (value)[at]
#endif

// A store past the caches, which has to be aligned. The atomic addition with which a thread reports
// its tasks done makes it visible to the others. Without `volatile`, clang would merge the two
// stores into a plain one.
#define STREAM_ALIGNMENT(type) (sizeof(type) < 64 ? sizeof(type) : 64)
#define STREAM(type, address, value) \
  do { \
    void *to = (address); \
    typedef struct __attribute__((packed, may_alias)) { type x; } loose; \
    typedef type aligned __attribute__((aligned(STREAM_ALIGNMENT(type)))); \
    if ((u64)to % STREAM_ALIGNMENT(type)) ((volatile loose *)to)->x = (value); \
    else __builtin_nontemporal_store(value, (aligned *)to); \
  } while (0)

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a < b ? b : a; }
INLINE i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0); }
INLINE i64 floor_mod(i64 a, i64 b) { return a - floor_div(a, b) * b; }

INLINE int bad_index(Frame *frame, i64 index, i64 size) {
  frame->index = index, frame->size = size;
  return BAD_INDEX;
}

// C's fmod. Subtracting doublings of the divisor is exact.
static __attribute__((unused)) f64 float_mod(f64 a, f64 b) {
  f64 rest = __builtin_fabs(a), unit = __builtin_fabs(b), part = unit;
  if (!(rest < INFINITY && unit > 0)) return NAN;
  if (rest < unit) return a;
  while (part * 2 <= rest) part *= 2;
  for (; part >= unit; part /= 2)
    if (rest >= part) rest -= part;
  return __builtin_copysign(rest, a);
}

static const f64 INVERSE_FACTORIALS[] = {
    1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
    1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800, 1. / 87178291200,
    1. / 1307674368000, 1. / 20922789888000, 1. / 355687428096000};

// Polynomials for 2^x: a minimax fit with a relative error of 9.2e-8, and Taylor's series.
static const f32 EXP2_f32[] = {1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727};
static const f64 EXP2_f64[] = {
    1., 0.6931471805599453, 0.2402265069591007, 0.05550410866482158, 0.009618129107628477,
    1.3333558146428443e-3, 1.5403530393381608e-4, 1.525273380405984e-5, 1.3215486790144305e-6,
    1.0178086009239696e-7, 7.054911620801121e-9, 4.44553827187081e-10, 2.5678435993488196e-11,
    1.3691488853904124e-12};

// pi / 2 in three parts. The first two have 33 bits, so their products with 20 bits are exact.
#define QUARTER_TURN_1 0x1.921fb54400000p+0
#define QUARTER_TURN_2 0x1.0b4611a600000p-34
#define QUARTER_TURN_3 0x1.3198a2e037073p-69
#define LARGE_ANGLE 1e6

static const u64 TWO_OVER_PI[] = {  // its binary digits, after 64 zeros
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
    0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
    0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
    0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
    0xf0cfbc209af4361d,
};

// A large finite angle as quarter turns and a rest, by Payne and Hanek's method: only 192 digits
// of 2 / pi matter, since those before them add whole turns.
static __attribute__((noinline, unused)) f64 reduce_large_angle(f64 angle, i64 *quarters) {
  typedef unsigned __int128 u128;
  u64 bits = BITS(u64, angle), mantissa = (bits & ((1ULL << 52) - 1)) | 1ULL << 52, digits[3];
  int first = (int)(bits >> 52 & 2047) - 1075 + 62, shift = first % 64;
  for (int n = 0; n < 3; n++) {
    const u64 *word = TWO_OVER_PI + first / 64 + n;
    digits[n] = word[0] << shift | word[1] >> 1 >> (63 - shift);
  }
  u128 turns = ((u128)(mantissa * digits[0]) << 64) + (u128)mantissa * digits[1] +
               ((u128)mantissa * digits[2] >> 64);
  if (angle < 0) turns = -turns;
  *quarters = (turns + ((u128)1 << 125)) >> 126;
  turns <<= 2;
  return ((i64)(turns >> 64) + (u64)turns * 0x1p-64) * 0x1p-64 * 1.5707963267948966;
}
