// Roundings, exp2, log2 and sin for one float type, REAL. Each is right to within 4 units in the
// last place over its whole range, with subnormals, infinities and NaN as IEEE 754 has them.

#define F WIDE(REAL)
#define I WIDE(WHOLE)
#define NAMED(name) JOIN(name##_, F)
#define POWER(n) BITS(F, ((n) + BIAS) << MANTISSA)
#define INTEGRAL ((REAL)(1LL << MANTISSA))  // from here on, floats have no fraction

INLINE F NAMED(even)(F x) {
#if defined(__SSE4_1__) || defined(__aarch64__) || defined(__wasm__)
  return __builtin_elementwise_roundeven(x);
#else
  F size = __builtin_elementwise_abs(x);
  return size < INTEGRAL ? __builtin_elementwise_copysign(size + INTEGRAL - INTEGRAL, x) : x;
#endif
}

INLINE F NAMED(floor)(F x) {
#if defined(__SSE4_1__) || defined(__aarch64__)
  return __builtin_elementwise_floor(x);
#else
  F nearest = NAMED(even)(x);
  return nearest > x ? nearest - 1 : nearest;
#endif
}

INLINE F NAMED(trunc)(F x) {
#if defined(__SSE4_1__) || defined(__aarch64__)
  return __builtin_elementwise_trunc(x);
#else
  return __builtin_elementwise_copysign(NAMED(floor)(__builtin_elementwise_abs(x)), x);
#endif
}

// NaN wins. Written as one choice, this takes twice the instructions.
INLINE F NAMED(larger)(F a, F b) {
#if defined(__AVX512DQ__) && LANES == 16 && MANTISSA == 23
  return vfixupimmps(a > b ? a : b, a);
#elif defined(__aarch64__)
  return __builtin_elementwise_maximum(a, b);
#else
  return BITS(F, BITS(I, a > b ? a : b) | (a != a));
#endif
}

// What doesn't fit, NaN included, becomes the lowest value.
INLINE WIDE(i32) NAMED(i32_of)(F x) {
  return CONVERT(WIDE(i32), __builtin_elementwise_abs(x) < (REAL)0x1p31 ? x : (F)(REAL)-0x1p31);
}
INLINE WIDE(i64) NAMED(i64_of)(F x) {
  return CONVERT(WIDE(i64), __builtin_elementwise_abs(x) < (REAL)0x1p63 ? x : (F)(REAL)-0x1p63);
}
INLINE WIDE(i64) NAMED(u64_of)(F x) {
  return NAMED(i64_of)(x >= (REAL)0x1p63 ? x - (REAL)0x1p64 : x);
}

// 2^x, within a half of zero.
INLINE F NAMED(near_one)(F x) {
#pragma clang fp contract(on)
  const int degree = sizeof(JOIN(EXP2_, REAL)) / sizeof(REAL) - 1;
  F sum = JOIN(EXP2_, REAL)[degree];
#pragma unroll
  for (int k = degree - 1; k >= 0; k--) sum = sum * x + JOIN(EXP2_, REAL)[k];
  return sum;
}

INLINE F NAMED(exp2)(F x) {
#if defined(__AVX512DQ__) && LANES == 16 && MANTISSA == 23
  // These two do the clamping too: an infinity has no fraction, and scales to zero or infinity.
  F fraction = vreduceps(x);
  return vscalefps(NAMED(near_one)(fraction), x - fraction);
#else
  // The shifter leaves two biased exponents in the last bits: it takes two to reach subnormals.
  const REAL far = BIAS + MANTISSA + 2, shifter = INTEGRAL * 1.5 + 2 * BIAS;
  x = x < -far ? (F)-far : x;
  x = x > far ? (F)far : x;
  F shifted = x + shifter;
  I both = BITS(I, shifted), half = both >> 1;
  return NAMED(near_one)(x - (shifted - shifter)) * BITS(F, half << MANTISSA) *
         BITS(F, (both - half) << MANTISSA);
#endif
}

// A step of a polynomial, with one rounding where the CPU can.
INLINE F NAMED(horner)(F sum, F x, F coefficient) {
#pragma clang fp contract(on)
  return sum * x + coefficient;
}

INLINE F NAMED(log2)(F x) {
#pragma clang fp contract(on)
  I tiny = x < POWER((I)(1 - BIAS)), bits = BITS(I, tiny ? x * INTEGRAL : x);
  I n = (bits - BITS(WHOLE, (REAL)0.7071067811865476)) >> MANTISSA;
  F m = BITS(F, bits - (n << MANTISSA)), s = (m - 1) / (m + 1), sum = (REAL)1 / LOG_DEGREE;
#pragma unroll
  for (int k = LOG_DEGREE - 2; k > 0; k -= 2) sum = sum * (s * s) + (REAL)1 / k;  // atanh's series
  F result = s * sum * (REAL)2.8853900817779268 + CONVERT(F, n - (tiny & MANTISSA));
  return x > 0 ? (x < (REAL)INFINITY ? result : x) : x == 0 ? (F)(REAL)-INFINITY : (F)(REAL)NAN;
}

INLINE F NAMED(sin)(F x, int phase) {
#pragma clang fp contract(on)
  WIDE(f64) angle = CONVERT(WIDE(f64), x), shifted = angle * 0.6366197723675814 + 0x1.8p52;
  WIDE(f64) n = shifted - 0x1.8p52, size = __builtin_elementwise_abs(angle);
  WIDE(f64) rest = angle - n * QUARTER_TURN_1 - n * QUARTER_TURN_2 - n * QUARTER_TURN_3;
  WIDE(i64) quarters = BITS(WIDE(i64), shifted), large = (size > LARGE_ANGLE) & (size < (f64)INFINITY);
  if (__builtin_reduce_or(large)) {
    for (int lane = 0; lane < LANES; lane++) {
      i64 whole;
      if (large[lane]) rest[lane] = reduce_large_angle(angle[lane], &whole), quarters[lane] = whole;
    }
  }
  F r = CONVERT(F, rest), square = -r * r, odd = 0, even = 0;
#pragma unroll
  for (int k = SIN_DEGREE; k > 0; k -= 2) {
    odd = odd * square + (REAL)INVERSE_FACTORIALS[k];
    even = even * square + (REAL)INVERSE_FACTORIALS[k + 1];
  }
  I quadrant = CONVERT(I, quarters) + phase;
  F result = (quadrant & 1) != 0 ? even * square + 1 : odd * (x == 0 ? x : r);
  return (quadrant & 2) != 0 ? -result : result;
}

#undef F
#undef I
#undef REAL
#undef WHOLE
#undef MANTISSA
#undef BIAS
#undef LOG_DEGREE
#undef SIN_DEGREE
