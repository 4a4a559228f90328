// The warp collectives and tensor cores. Who holds which element follows the PTX manual's formulas,
// in its words: `group` is a lane's number / 4, `member` is its number % 4, and `i` counts a
// thread's elements. Nothing here comes from the code generator's table.

#pragma once

#include "copies.h"

static u32 shuffle_xor(u32 value, int mask) {
  me().values[0] = value, me().values[1] = mask;
  in_warp("a shuffle", [](Thread *lanes) {
    for (int n = 0; n < WARP; n++) lanes[n].values[2] = lanes[(n ^ lanes[n].values[1]) % WARP].values[0];
  });
  return me().values[2];
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Its register in a lane has two 16-bit elements of
// row `group`, or if it is transposed, of that column.
static void load_matrices(void *own, const void *row, int count, bool transposed) {
  me().operands[0] = own, me().operands[1] = (void *)row;
  in_warp("ldmatrix", [=](Thread *lanes) {
    const int last = machine.thread;
    Touch rows[WARP];
    for (int n = 0; n < 8 * count; n++) rows[n] = {shared_offset(lanes[n].operands[1], 16, 16), 16};
    count_conflicts(rows, 8 * count);
    for (int lane = 0; lane < WARP; lane++) {
      machine.thread = lanes + lane - threads;
      for (int i = 0; i < 2 * count; i++) {
        const int group = lane / 4, along = lane % 4 * 2 + i % 2;
        const int offset = rows[i / 2 * 8 + (transposed ? along : group)].offset + 2 * (transposed ? group : along);
        read_shared(offset, 2, machine.thread);
        ((u16 *)lanes[lane].operands[0])[i] = *(u16 *)(shared + offset);
      }
    }
    machine.thread = last;
  });
}

static f64 element(Element type, const void *array, int i) {
  if (type == S8) return ((const i8 *)array)[i];
  if (type == F16) return from_f16(((const u16 *)array)[i]);
  return __builtin_bit_cast(f32, type == BF16 ? (u32)((const u16 *)array)[i] << 16 : ((const u32 *)array)[i] & ~0x1fff);
}

// Tensor cores round their sums toward zero.
static void accumulate(f32 &sum, f64 more) {
  const f64 exact = sum + more;
  sum = exact;
  if (fabs(sum) > fabs(exact) && sum - sum == 0) sum = __builtin_bit_cast(f32, __builtin_bit_cast(u32, sum) - 1);
}

struct Place { int row, column; };

static Place place_of_a(Element type, int lane, int i) {
  const int group = lane / 4, member = lane % 4;
  if (type == TF32) return {i == 0 || i == 2 ? group : group + 8, i < 2 ? member : member + 4};
  if (type == S8) return {i < 4 || (8 <= i && i < 12) ? group : group + 8, member * 4 + (i & 3) + (i < 8 ? 0 : 16)};
  return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i < 4 ? 0 : 8)};
}

static Place place_of_b(Element type, int lane, int i) {
  const int group = lane / 4, member = lane % 4;
  if (type == TF32) return {i == 0 ? member : member + 4, group};
  if (type == S8) return {member * 4 + (i & 3) + (i < 4 ? 0 : 16), group};
  return {member * 2 + (i & 1) + (i < 2 ? 0 : 8), group};
}

// Each further eight columns of a wgmma have four more elements.
static Place place_of_c(int lane, int i) { return {i % 4 < 2 ? lane / 4 : lane / 4 + 8, i / 4 * 8 + lane % 4 * 2 + (i & 1)}; }

static void mma(Element type, void *c, const void *a, const void *b) {
  me().operands[0] = c, me().operands[1] = (void *)a, me().operands[2] = (void *)b;
  in_warp("mma.sync", [=](Thread *lanes) {
    const int depth = type == TF32 ? 8 : type == S8 ? 32 : 16;
    f64 left[16][32], right[8][32];
    for (int lane = 0; lane < WARP; lane++) {
      for (int i = 0; i < depth / 2; i++) {
        const Place x = place_of_a(type, lane, i), y = place_of_b(type, lane, i);
        left[x.row][x.column] = element(type, lanes[lane].operands[1], i);
        if (i < depth / 4) right[y.column][y.row] = element(type, lanes[lane].operands[2], i);
      }
    }
    for (int n = 0; n < 4 * WARP; n++) {
      const Place at = place_of_c(n / 4, n % 4);
      f64 sum = 0;
      for (int k = 0; k < depth; k++) sum += left[at.row][k] * right[at.column][k];
      if (type == S8) ((i32 *)lanes[n / 4].operands[0])[n % 4] += (i32)sum;
      else accumulate(((f32 *)lanes[n / 4].operands[0])[n % 4], sum);
    }
  });
}

// wgmma. It holds on to its operands, and its results arrive, only when it is waited for.

struct Product {
  int columns, group, vectors, offsets[2 * (64 + 256)];
  f32 *sums[WARPGROUP];
  f64 values[64][256];
};
struct Warpgroup { List<Product *> products; int groups; bool is_fenced; };
static Warpgroup units[MOST_THREADS / WARPGROUP];

static Warpgroup &unit() { return units[machine.thread / WARPGROUP]; }
static void fence_proxy() { me().fences++; }
static void wgmma_fence() { in_warpgroup("wgmma.fence", [](Thread *) { unit().is_fenced = true; }); }
static void wgmma_commit() { in_warpgroup("wgmma.commit_group", [](Thread *) { unit().groups++; }); }

// Reads the matrix that a descriptor gives, by the manual's canonical layouts for its swizzling mode.
static void described(Element type, u64 descriptor, bool transposed, int count, f64 (*matrix)[16], Product &product) {
  const int start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  const int mode = descriptor >> 62, width = mode ? 256 >> mode : 16, row = width / 2;
  for (int n = 0; n < count; n++) {
    for (int k = 0; k < 16; k++) {
      int at = n / 8 * stride + n % 8 * width + (mode ? 2 * k : k / 8 * leading + k % 8 * 2);
      if (transposed) at = n % row * 2 + k % 8 * width + n / row * (mode ? leading : stride) + k / 8 * (mode ? stride : leading);
      at = shared_offset(shared + swizzle(start + at, mode ? width : 0), 2, 2);
      matrix[n][k] = element(type, shared + at, 0);
      if (at % 16) continue;
      lend(at, 16, "a wgmma"), product.offsets[product.vectors++] = at;
    }
  }
}

static void wgmma(Element type, int columns, f32 *c, const u16 *own, u64 a, u64 b, bool turn_a, bool turn_b) {
  me().operands[0] = c, me().operands[1] = (void *)own, me().values[0] = a, me().values[1] = b;
  in_warpgroup("wgmma", [=](Thread *members) {
    static f64 left[64][16], right[256][16];
    if (!unit().is_fenced) fail("issues a wgmma with no wgmma.fence since it last had its registers");
    Product &product = *unit().products.add((Product *)realloc(nullptr, sizeof(Product)));
    product.columns = columns, product.group = unit().groups, product.vectors = 0;
    for (int n = 0; n < WARPGROUP; n++) {
      if (members[n].values[0] != a || members[n].values[1] != b) fail("gives a wgmma other descriptors than its warpgroup");
      product.sums[n] = (f32 *)members[n].operands[0];
      for (int i = 0; own && i < 8; i++) {
        const Place at = place_of_a(type, n % WARP, i);
        left[n / WARP * 16 + at.row][at.column] = element(type, members[n].operands[1], i);
      }
    }
    if (!own) described(type, a, turn_a, 64, left, product);
    described(type, b, turn_b, columns, right, product);
    for (int n = 0; n < 64 * columns; n++) {
      f64 sum = 0;
      for (int k = 0; k < 16; k++) sum += left[n / columns][k] * right[n % columns][k];
      product.values[n / columns][n % columns] = sum;
    }
  });
}

static void wgmma_wait(int pending) {
  in_warpgroup("wgmma.wait_group", [=](Thread *) {
    List<Product *> &products = unit().products;
    while (products.count && products.items[0]->group < unit().groups - pending) {
      Product &product = *products.items[0];
      for (int n = 0; n < WARPGROUP; n++) {
        for (int i = 0; i < product.columns / 2; i++) {
          const Place at = place_of_c(n % WARP, i);
          accumulate(product.sums[n][i], product.values[n / WARP * 16 + at.row][at.column]);
        }
      }
      for (int n = 0; n < product.vectors; n++) take_back(product.offsets[n], 16);
      free(&product), products.drop(0, 1);
    }
    unit().is_fenced = products.count;
  });
}
