// The AVX-512 instructions of the table in plain C, as Intel's manual defines them.
#include "vectors.h"

static i16x32 vpmaddubsw_512(u8x64 a, i8x64 b) {
  i16x32 r;
  for (int n = 0; n < 32; n++) r[n] = max(-32768, min(32767, a[2 * n] * b[2 * n] + a[2 * n + 1] * b[2 * n + 1]));
  return r;
}
static i32x16 vpmaddwd_512(i16x32 a, i16x32 b) {
  i32x16 r;
  for (int n = 0; n < 16; n++) r[n] = a[2 * n] * b[2 * n] + a[2 * n + 1] * b[2 * n + 1];
  return r;
}
static i32x16 vpdpbusd(i32x16 sum, u8x64 a, i8x64 b) {
  for (int n = 0; n < 64; n++) sum[n / 4] += a[n] * b[n];
  return sum;
}
static f32 flushed(u16 x) { return x & 0x7f80 ? BITS(f32, (u32)x << 16) : 0; }
static f32x16 vdpbf16ps(f32x16 sum, u16x32 a, u16x32 b) {
  for (int n = 31; n >= 0; n--) sum[n / 2] += flushed(a[n]) * flushed(b[n]);
  return sum;
}
static u8x64 look_up_x64(u8x16 table, u8x64 at) {
  for (int n = 0; n < 64; n++) at[n] = table[at[n]];
  return at;
}
#define pin_i16x32(x) (x)
#define pin_i32x16(x) (x)
