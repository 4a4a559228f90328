// The machine's own instructions, each behind a short wrapper. The emulator replaces this file.

#pragma once

#define INLINE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define COPY_BYTES memcpy

extern __shared__ __align__(1024) u8 dynamic_shared_memory[];

INLINE int thread_number() { return threadIdx.x; }
INLINE int block_number() { return blockIdx.x; }
INLINE u8 *shared_memory() { return dynamic_shared_memory; }
INLINE u32 shared_address(const void *p) { return (u32)__cvta_generic_to_shared(p); }
INLINE void *global_pointer(i64 address) { return __cvta_global_to_generic(address); }
INLINE void barrier() { __syncthreads(); }
INLINE bool claim(i64 *p, i64 value) { return atomicCAS((u64 *)p, 0, value) == 0; }
INLINE u32 exchange_word(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
// Shows the compiler that all lanes agree on it, so that what follows is worked out once a warp.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

#if __CUDA_ARCH__ >= 900
// The next kernel may start as soon as all of this one's blocks have. It waits before it reads.
INLINE void allow_next() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
INLINE void allow_next() {}
INLINE void await_earlier() {}
#endif

// Memory. Only weights are read as constants: such a load may be moved above await_earlier.

template <int bytes> struct Vector;
template <> struct Vector<1> { typedef u8 Type; };
template <> struct Vector<2> { typedef u16 Type; };
template <> struct Vector<4> { typedef u32 Type; };
template <> struct Vector<8> { typedef uint2 Type; };
template <> struct Vector<16> { typedef uint4 Type; };
#define VECTOR typename Vector<bytes>::Type

template <class T> INLINE T load(const T *p) { return *p; }
template <class T> INLINE T constant(const T *p) { return __ldg(p); }
template <class T, class U> INLINE void store(T *p, U x) { *p = x; }
template <int bytes> INLINE void load_vector(void *own, const void *p) { VECTOR x = *(const VECTOR *)p; memcpy(own, &x, bytes); }
template <int bytes> INLINE void load_constant(void *own, const void *p) { VECTOR x = __ldg((const VECTOR *)p); memcpy(own, &x, bytes); }
// For weights that won't be read again soon, and would push code and activations out of the cache.
INLINE u64 first_to_leave() { u64 policy; asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy)); return policy; }
INLINE void load_once(void *own, const void *p) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(__cvta_generic_to_global(p)), "l"(first_to_leave()));
  memcpy(own, &x, 16);
}
template <int bytes> INLINE void store_vector(void *p, const void *own) { VECTOR x; memcpy(&x, own, bytes); *(VECTOR *)p = x; }
INLINE u32 word(const void *own, int n = 0) { u32 x; memcpy(&x, (const u8 *)own + 4 * n, 4); return x; }

template <int bytes> INLINE void copy_async(void *to, const void *from, bool real) {
#define COPY(cache) asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" \
  ::"r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(bytes), "r"(real ? bytes : 0) : "memory")
  if constexpr (bytes == 16) COPY("cg"); else COPY("ca");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }

// Arithmetic

INLINE f32 from_f16(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 to_f16(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
// The form for pairs runs at full speed, and with a zero beside it, it gives the rounded f32 too.
INLINE u32 bf16_pair(f32 high, f32 low) { u32 y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }
INLINE u16 to_bf16(f32 x) { return bf16_pair(x, 0) >> 16; }
INLINE f32 as_bf16(f32 x) { return __uint_as_float(bf16_pair(x, 0)); }
// This form is slow alone. ptxas makes one pair of two whose only use is to be packed into a word.
INLINE u16 to_packed_bf16(f32 x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE f32 exp2_flushed(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE f32 larger(f32 a, f32 b) { f32 y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE i32 dp4a(u32 a, u32 b, i32 c) { asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }

// Tensor cores

template <int count, int transposed> INLINE void load_matrices(void *own, const void *row) {
  u32 x[4];
#define MATRICES(text, ...) asm volatile("ldmatrix.sync.aligned.m8n8." text ";" : __VA_ARGS__ : "r"(shared_address(row)) : "memory")
#define COUNTS(turn)                                                                         \
  if constexpr (count == 2) MATRICES("x2" turn ".shared.b16 {%0, %1}, [%2]", "=r"(x[0]), "=r"(x[1])); \
  else MATRICES("x4" turn ".shared.b16 {%0, %1, %2, %3}, [%4]", "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]))
  if constexpr (transposed) { COUNTS(".trans"); } else { COUNTS(""); }
  memcpy(own, x, 4 * count);
}

#define FOUR_WORDS(a) "r"(word(a)), "r"(word(a, 1)), "r"(word(a, 2)), "r"(word(a, 3))
#define MMA(name, Sum, place, types)                                                           \
  INLINE void name(Sum *c, const void *a, const void *b) {                                     \
    asm volatile("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : place(c[0]), place(c[1]), place(c[2]), place(c[3]) : FOUR_WORDS(a), "r"(word(b)), "r"(word(b, 1)));  \
  }
MMA(mma_f16, f32, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_bf16, f32, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_tf32, f32, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MMA(mma_i8, i32, "+r", "m16n8k32.row.col.s32.s8.s8.s32")

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "wgmma.cuh"

// Lets the asynchronous units see what this thread has written to shared memory.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory"); }

// Keeps the compiler from moving any use of these registers across this point.
template <int n> INLINE void pin(f32 (&own)[n]) { UNROLLED for (int i = 0; i < n; i++) asm volatile("" : "+f"(own[i]) :: "memory"); }
template <int n> INLINE void pin(u16 (&own)[n]) {
  UNROLLED for (int i = 0; i < n / 2; i++) { u32 x = word(own, i); asm volatile("" : "+r"(x) :: "memory"); memcpy(own + 2 * i, &x, 4); }
}

// The host writes tensor maps to global memory, so a block must acquire each before it copies.
INLINE void acquire_box(const Box *box) { asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(box) : "memory"); }
INLINE void start_counter(u64 *counter, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(counter)), "r"(arrivals) : "memory");
  publish();
}
INLINE void release(u64 *counter) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(counter)) : "memory");
}
INLINE void expect_bytes(u64 *counter, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(counter)), "r"(bytes) : "memory");
}
INLINE void await_counter(u64 *counter, int parity) {
  u32 done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared_address(counter)), "r"(parity) : "memory");
  } while (!done);
}

INLINE void copy_range(void *to, const void *from, int bytes, u64 *counter) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(counter)), "l"(first_to_leave()) : "memory");
}

#define COPY_BOX(rank, names, ...)                                                                 \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               " [%0], [%1, {" names "}], [%2];"                                                   \
               ::"r"(shared_address(to)), "l"(box), "r"(shared_address(counter)), __VA_ARGS__ : "memory")
template <class... At> INLINE void copy_box(void *to, const Box *box, u64 *counter, At... at) {
  const int x[5] = {(int)at...};
  if constexpr (sizeof...(at) == 2) COPY_BOX("2d", "%3, %4", "r"(x[0]), "r"(x[1]));
  if constexpr (sizeof...(at) == 3) COPY_BOX("3d", "%3, %4, %5", "r"(x[0]), "r"(x[1]), "r"(x[2]));
  if constexpr (sizeof...(at) == 4) COPY_BOX("4d", "%3, %4, %5, %6", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
  if constexpr (sizeof...(at) == 5) COPY_BOX("5d", "%3, %4, %5, %6, %7", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(x[4]));
}

#define STORE_BOX(rank, names, ...)                                                                    \
  asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%1, {" names "}], [%0];" \
               ::"r"(shared_address(from)), "l"(box), __VA_ARGS__ : "memory")
template <class... At> INLINE void store_box(const void *from, const Box *box, At... at) {
  const int x[5] = {(int)at...};
  if constexpr (sizeof...(at) == 2) STORE_BOX("2d", "%2, %3", "r"(x[0]), "r"(x[1]));
  if constexpr (sizeof...(at) == 3) STORE_BOX("3d", "%2, %3, %4", "r"(x[0]), "r"(x[1]), "r"(x[2]));
  if constexpr (sizeof...(at) == 4) STORE_BOX("4d", "%2, %3, %4, %5", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
  if constexpr (sizeof...(at) == 5) STORE_BOX("5d", "%2, %3, %4, %5, %6", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(x[4]));
}
INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Where a block has producers: the barrier of the threads before them, and the registers of each side.
template <int threads> INLINE void barrier_of() { asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory"); }
template <int count> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count)); }
template <int count> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count)); }

#endif
