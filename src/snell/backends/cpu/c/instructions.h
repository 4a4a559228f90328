// The machine instructions that rows of the instruction table name, one line each.
// Inline assembly, because parsing immintrin.h would cost more than compiling the kernel.

#pragma once

#define BINARY(name, text, Result, A, B, place) \
  INLINE Result name(A a, B b) { Result r; __asm__(text : "=" place(r) : place(a), place(b)); return r; }
#define ACCUMULATING(name, text, Sum, A, B, place) \
  INLINE Sum name(Sum s, A a, B b) { __asm__(text : "+" place(s) : place(a), place(b)); return s; }
// Left alone, the compiler reassociates a chain of integer sums, and runs out of registers.
#define PINNED(name, Sum, place) INLINE Sum name(Sum s) { __asm__("" : "+" place(s)); return s; }

#ifdef __AVX2__
BINARY(vpmaddubsw, "vpmaddubsw %2, %1, %0", i16x16, u8x32, i8x32, "x")
BINARY(vpmaddwd, "vpmaddwd %2, %1, %0", i32x8, i16x16, i16x16, "x")
BINARY(vpsignb, "vpsignb %2, %1, %0", i8x32, i8x32, i8x32, "x")
PINNED(pin_i16x16, i16x16, "x")
PINNED(pin_i32x8, i32x8, "x")
#endif

#ifdef __AVXVNNI__
// Without the prefix, it would be assembled as AVX-512's.
ACCUMULATING(vpdpbusd_256, "%{vex%} vpdpbusd %2, %1, %0", i32x8, u8x32, i8x32, "x")
#endif

#ifdef __AVX512BW__
BINARY(vpmaddubsw_512, "vpmaddubsw %2, %1, %0", i16x32, u8x64, i8x64, "v")
BINARY(vpmaddwd_512, "vpmaddwd %2, %1, %0", i32x16, i16x32, i16x32, "v")
PINNED(pin_i16x32, i16x32, "v")
PINNED(pin_i32x16, i32x16, "v")
#endif

#ifdef __AVX512DQ__
BINARY(vscalefps, "vscalefps %2, %1, %0", f32x16, f32x16, f32x16, "v")
INLINE f32x16 vreduceps(f32x16 x) { __asm__("vreduceps $8, %0, %0" : "+v"(x)); return x; }  // x - round(x)
// Where b is NaN, b; and elsewhere a.
INLINE f32x16 vfixupimmps(f32x16 a, f32x16 b) { __asm__("vfixupimmps $0, %2, %1, %0" : "+v"(a) : "v"(b), "v"((i32x16)0x11)); return a; }
#endif

#ifdef __AVX512VNNI__
ACCUMULATING(vpdpbusd, "vpdpbusd %2, %1, %0", i32x16, u8x64, i8x64, "v")
#endif

#ifdef __AVX512BF16__
ACCUMULATING(vdpbf16ps, "vdpbf16ps %2, %1, %0", f32x16, u16x32, u16x32, "v")
#endif

#ifdef __aarch64__
BINARY(smull, "smull %0.8h, %1.8b, %2.8b", i16x8, i8x16, i8x16, "w")
BINARY(smull2, "smull2 %0.8h, %1.16b, %2.16b", i16x8, i8x16, i8x16, "w")
BINARY(addp, "addp %0.8h, %1.8h, %2.8h", i16x8, i16x8, i16x8, "w")
INLINE i32x4 sadalp(i32x4 s, i16x8 a) { __asm__("sadalp %0.4s, %1.8h" : "+w"(s) : "w"(a)); return s; }
#endif

#ifdef __ARM_FEATURE_DOTPROD
ACCUMULATING(sdot, "sdot %0.4s, %1.16b, %2.16b", i32x4, i8x16, i8x16, "w")
#endif

#ifdef __ARM_FEATURE_BF16
ACCUMULATING(bfdot, "bfdot %0.4s, %1.8h, %2.8h", f32x4, u16x8, u16x8, "w")
#endif

// Some rows take the words of `a` and the rows of `b` from memory, so many bytes apart.
#define WORD(Vector, address, stride, n) UNALIGNED(Vector, (const char *)(address) + (n) * (stride))
#define EACH(Vector, address, n) (Vector)WORD(u32, address, 4, n)  // the same in all lanes

#ifdef __AMX_TILE__
// These are built-ins, so that clang allocates the tiles, and sets up their shapes.
VECTOR(i32, 256) VECTOR(f32, 256)
typedef int Tile __attribute__((vector_size(1024), aligned(64)));
#define TILE_PRODUCT(name, sum, a, a_stride, b, b_stride, words) \
  (typeof(sum))__builtin_ia32_##name##_internal(16, 64, 4 * words, (Tile)sum, \
    __builtin_ia32_tileloadd64_internal(16, 4 * words, b, b_stride), \
    __builtin_ia32_tileloadd64_internal(words, 64, a, a_stride))
#define tdpbssd(...) TILE_PRODUCT(tdpbssd, __VA_ARGS__)
#define tdpbf16ps(...) TILE_PRODUCT(tdpbf16ps, __VA_ARGS__)
#define ROW_OF_TILE(Row, sum, row) ((Row *)&sum)[row]
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
// Each instruction multiplies two rows by two columns, so a sum is two squares side by side.
#define SQUARES(name, text, Sum, Half) \
  ACCUMULATING(name##_square, text, Half, u32x4, u32x4, "w") \
  INLINE Sum name(Sum sum, const void *a, i64 a_stride, const void *b, i64 b_stride) { \
    const u32x4 first = WORD(u32x4, a, a_stride, 0), second = WORD(u32x4, a, a_stride, 1); \
    const u32x4 rows = __builtin_shufflevector(WORD(u32x2, b, b_stride, 0), WORD(u32x2, b, b_stride, 1), 0, 1, 2, 3); \
    sum.lo = name##_square(sum.lo, rows, __builtin_shufflevector(first, second, 0, 4, 1, 5)); \
    sum.hi = name##_square(sum.hi, rows, __builtin_shufflevector(first, second, 2, 6, 3, 7)); \
    return sum; \
  }
SQUARES(smmla, "smmla %0.4s, %1.16b, %2.16b", i32x8, i32x4)
SQUARES(bfmmla, "bfmmla %0.4s, %1.8h, %2.8h", f32x8, f32x4)
#define row_of_squares(sum, row) __builtin_shufflevector(sum, sum, 2 * row, 2 * row + 1, 2 * row + 4, 2 * row + 5)
#endif

// Each byte of `at`, which is under 16, picks a byte of the table.
#if defined(__AVX2__)
BINARY(look_up_x16, "vpshufb %2, %1, %0", u8x16, u8x16, u8x16, "x")
BINARY(vpshufb, "vpshufb %2, %1, %0", u8x32, u8x32, u8x32, "x")
INLINE u8x32 look_up_x32(u8x16 table, u8x32 at) { return vpshufb(BITS(u8x32, BITS(u64x2, table).xyxy), at); }
#elif defined(__aarch64__)
BINARY(look_up_x16, "tbl %0.16b, {%1.16b}, %2.16b", u8x16, u8x16, u8x16, "w")
#else
INLINE u8x16 look_up_x16(u8x16 table, u8x16 at) { return __builtin_shufflevector(table, at); }
#endif
#ifdef __AVX512BW__
BINARY(vpshufb_512, "vpshufb %2, %1, %0", u8x64, u8x64, u8x64, "v")
INLINE u8x64 look_up_x64(u8x16 table, u8x64 at) { return vpshufb_512(BITS(u8x64, BITS(u64x2, table).xyxyxyxy), at); }
#endif
INLINE u8x8 look_up_x8(u8x16 table, u8x8 at) { return look_up_x16(table, at.s0123456701234567).lo; }
INLINE u8x4 look_up_x4(u8x16 table, u8x4 at) { return look_up_x8(table, at.xyzwxyzw).lo; }

// For any CPU: the products of signed bytes, and the sum of each four. The order within a lane
// doesn't matter, so neither does the byte order.
INLINE i32x4 halves(i16x8 x) { i32x4 pair = BITS(i32x4, x); return (pair << 16 >> 16) + (pair >> 16); }
INLINE i16x8 low_bytes(i8x16 x) { return BITS(i16x8, x) << 8 >> 8; }
INLINE i16x8 high_bytes(i8x16 x) { return BITS(i16x8, x) >> 8; }
