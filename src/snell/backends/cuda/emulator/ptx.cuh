// Stands in for cu/ptx.cuh: the same wrappers, each of which asks the emulator.

#pragma once

#include "machine.h"

#define INLINE static inline
#define EXPORTED extern "C" __attribute__((visibility("default")))
#define KERNEL(threads) EXPORTED const int most_threads = threads; EXPORTED void
#define UNROLLED
#define ROLLED
#define COPY_BYTES __builtin_memcpy

extern "C" {
__attribute__((visibility("default"))) Machine *machine;
}

INLINE int thread_number() { return machine->thread; }
INLINE int block_number() { return machine->block; }
INLINE u8 *shared_memory() { return machine->shared; }
INLINE u32 shared_address(const void *p) { return (const u8 *)p - machine->shared; }
INLINE void *global_pointer(i64 address) { return (void *)address; }
INLINE void barrier() { machine->barrier(0); }
INLINE bool claim(i64 *p, i64 value) { return *p == 0 && (*p = value); }
INLINE u32 exchange_word(u32 x, int mask) { return machine->shuffle_xor(x, mask); }
INLINE int uniform(int x) { return x; }
INLINE void allow_next() {}
INLINE void await_earlier() { machine->await_earlier(); }

template <class T> INLINE T load(const T *p) { return machine->access(p, sizeof(T), false), *p; }
template <class T> INLINE T constant(const T *p) { return machine->read_constant(p, sizeof(T)), *p; }
template <class T, class U> INLINE void store(T *p, U x) { machine->access(p, sizeof(T), true), *p = x; }
template <int n> INLINE void load_vector(void *own, const void *p) { machine->access(p, n, false), COPY_BYTES(own, p, n); }
template <int n> INLINE void load_constant(void *own, const void *p) { machine->read_constant(p, n), COPY_BYTES(own, p, n); }
INLINE void load_once(void *own, const void *p) { load_constant<16>(own, p); }
template <int n> INLINE void store_vector(void *p, const void *own) { machine->access(p, n, true), COPY_BYTES(p, own, n); }
INLINE u32 word(const void *own) { u32 x; return COPY_BYTES(&x, own, 4), x; }

template <int n> INLINE void copy_async(void *to, const void *from, bool real) { machine->copy(to, from, n, real); }
INLINE void commit_copies() { machine->commit_copies(); }
template <int pending> INLINE void await_copies() { machine->await_copies(pending); }

INLINE f32 as_bf16(f32 x) { return __builtin_bit_cast(f32, (u32)to_bf16(x) << 16); }
INLINE u16 to_packed_bf16(f32 x) { return to_bf16(x); }
INLINE f32 exp2_flushed(f32 x) { return x < -126 ? 0 : exp2f(x); }
INLINE i32 dp4a(u32 a, u32 b, i32 c) {
  for (int n = 0; n < 32; n += 8) c += (i8)(a >> n) * (i8)(b >> n);
  return c;
}

template <int count, int transposed> INLINE void load_matrices(void *own, const void *row) { machine->load_matrices(own, row, count, transposed); }
INLINE void mma_f16(f32 *c, const void *a, const void *b) { machine->mma(F16, c, a, b); }
INLINE void mma_bf16(f32 *c, const void *a, const void *b) { machine->mma(BF16, c, a, b); }
INLINE void mma_tf32(f32 *c, const void *a, const void *b) { machine->mma(TF32, c, a, b); }
INLINE void mma_i8(i32 *c, const void *a, const void *b) { machine->mma(S8, c, a, b); }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define WGMMA(type, element, columns)                                                            \
  template <int turn_a, int turn_b> INLINE void wgmma_##type##_##columns(f32 *c, u64 a, u64 b) { \
    machine->wgmma(element, columns, c, nullptr, a, b, turn_a, turn_b);                          \
  }                                                                                              \
  template <int turn_b> INLINE void wgmma_##type##_##columns(f32 *c, const u16 *a, u64 b) {      \
    machine->wgmma(element, columns, c, a, 0, b, false, turn_b);                                 \
  }
#define WGMMAS(columns) WGMMA(f16, F16, columns) WGMMA(bf16, BF16, columns)
WGMMAS(16) WGMMAS(32) WGMMAS(64) WGMMAS(128) WGMMAS(256)

INLINE void publish() { machine->fence_proxy(); }
INLINE void begin_products() { machine->wgmma_fence(); }
INLINE void commit_products() { machine->wgmma_commit(); }
template <int pending> INLINE void await_products() { machine->wgmma_wait(pending); }
INLINE void pin(const void *) {}
INLINE void acquire_box(const Box *box) { machine->acquire_box(box); }
INLINE void start_counter(u64 *counter, int arrivals) { machine->start_counter(counter, arrivals); }
INLINE void release(u64 *counter) { machine->release(counter); }
INLINE void expect_bytes(u64 *counter, int bytes) { machine->expect_bytes(counter, bytes); }
INLINE void await_counter(u64 *counter, int parity) { machine->await_counter(counter, parity); }
INLINE void copy_range(void *to, const void *from, int bytes, u64 *counter) { machine->copy_range(to, from, bytes, counter); }
template <class... At> INLINE void copy_box(void *to, const Box *box, u64 *counter, At... at) {
  const int x[] = {(int)at...};
  machine->copy_box(to, box, counter, sizeof...(at), x);
}
template <class... At> INLINE void store_box(const void *from, const Box *box, At... at) {
  const int x[] = {(int)at...};
  machine->store_box(from, box, sizeof...(at), x);
}
INLINE void commit_stores() { machine->commit_stores(); }
INLINE void await_stores() { machine->await_stores(); }

template <int threads> INLINE void barrier_of() { machine->barrier(threads); }
template <int count> INLINE void keep_registers() { machine->set_registers(count); }
template <int count> INLINE void take_registers() { machine->set_registers(count); }

#endif
