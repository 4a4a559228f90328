// What a library asks of its system. Each of the three files below defines:
//
//   void *reserve(i64 nbytes)            zeroed memory, aligned for any kernel; or null
//   void unreserve(void *, i64 nbytes)
//   const char *map_file(const char *path, Mapping *)   null, or else why it can't
//   void unmap_file(Mapping *)
//   char *last_error(void)               MESSAGE_BYTES of this thread's own; or null
//   i64 usable_cores(void)
//   const System SYSTEM                  for the pool, whose `new_lock` may not fail
//   void join_thread(unsigned long), free_lock(void *)

#define MESSAGE_BYTES 2048
#define STACK_BYTES (8 << 20)  // of a worker, whose kernels keep their tiles there

typedef struct {
  const char *data;
  i64 nbytes;
} Mapping;

#if defined(__wasm__)
#include "wasm.h"
#elif defined(_WIN32)
#include "win32.h"
#else
#include "posix.h"
#endif
