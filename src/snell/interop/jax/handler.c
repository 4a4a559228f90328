// The custom call that XLA makes: finds a function by its name, and runs it on snell's thread pool.

#include "pool.c"
#include "xla/ffi/api/c_api.h"

#define NAME_LENGTH 32
#define CHAINS 256

// One of XLA's buffers.
typedef struct {
  i64 slot, nbytes;  // no kernel uses a negative slot
  char *copy;        // if set, kernels use this instead, and it is copied out at the end
} Port;

typedef struct {
  i64 fault, launch, size;
  i64 check;  // if not zero, the index with which a check of values fails
  const char *lines;  // a check's start with its message
} Blame;

typedef struct Callee {
  const char *name;
  Pool *pool;
  Job *job;
  int (*print)(char *text, size_t room, const char *format, ...);
  const Port *ports;  // inputs, then outputs
  const Blame *blames;
  i64 port_count, blame_count;
  void *turn;  // held while a call uses the job and its arena
  struct Callee *next;
} Callee;

// A hash table that only grows, so that it is read without a lock.
static Callee *chains[CHAINS];

static Callee **chain(const char *name) {
  u64 hash = 0;
  for (int n = 0; n < NAME_LENGTH; n++) hash = 31 * hash + name[n];
  return &chains[hash % CHAINS];
}

// One thread at a time calls this.
EXPORT void enrol(Callee *callee) {
  callee->turn = callee->pool->system.new_lock();
  callee->next = *chain(callee->name);
  WRITE(*chain(callee->name), callee);
}

static Callee *find(const XLA_FFI_Attrs *attrs) {
  if (attrs->size != 1 || attrs->types[0] != XLA_FFI_AttrType_STRING) return 0;
  const XLA_FFI_ByteSpan *name = attrs->attrs[0];
  if (name->len != NAME_LENGTH) return 0;
  for (Callee *callee = READ(*chain(name->ptr)); callee; callee = callee->next) {
    int same = 0;
    while (same < NAME_LENGTH && callee->name[same] == name->ptr[same]) same++;
    if (same == NAME_LENGTH) return callee;
  }
  return 0;
}

static XLA_FFI_Buffer *buffer(const XLA_FFI_CallFrame *frame, i64 port) {
  i64 inputs = frame->args.size;
  return port < inputs ? frame->args.args[port] : frame->rets.rets[port - inputs];
}

static void copy_bytes(char *to, const char *from, i64 count) {
  i64 n = 0;
  for (; n + 64 <= count; n += 64) __builtin_memcpy_inline(to + n, from + n, 64);
  memcpy(to + n, from + n, count - n);
}

// XLA has its threads flush subnormals to zero. The pool's don't, and a result must not depend on
// which thread computed it. This sets the mode, and returns what it was.
static u64 swap_flushing(u64 flushing) {
#if defined(__x86_64__)
  u64 mask = 0x8040, mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr((mode & ~mask) | flushing);
#elif defined(__aarch64__)
  u64 mask = 1 << 24, mode = __builtin_arm_rsr64("fpcr");
  __builtin_arm_wsr64("fpcr", (mode & ~mask) | flushing);
#else
  u64 mask = 0, mode = 0;
#endif
  return mode & mask;
}

static XLA_FFI_Error *error(const XLA_FFI_Api *api, XLA_FFI_Error_Code code, const char *message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, 0, message, code};
  return api->XLA_FFI_Error_Create(&args);
}

static XLA_FFI_Error *explained(const XLA_FFI_Api *api, const Callee *callee) {
  const Job *job = callee->job;
  const char *lines = "";
  char message[2048];
  for (const Blame *blame = callee->blames; blame < callee->blames + callee->blame_count; blame++)
    if (blame->fault == job->fault && blame->launch == job->culprit &&
        (job->fault != BAD_INDEX || blame->size == job->size)) {
      if (!blame->check)
        lines = blame->lines;
      else if (blame->check == job->index)
        return error(api, XLA_FFI_Error_Code_INVALID_ARGUMENT, blame->lines);
    }
  if (job->fault == ZERO_DIVISOR) {
    callee->print(message, sizeof message, "integer division by zero%s", lines);
    return error(api, XLA_FFI_Error_Code_INVALID_ARGUMENT, message);
  }
  callee->print(message, sizeof message, "index %lld is out of range for size %lld%s",
               (long long)job->index, (long long)job->size, lines);
  return error(api, XLA_FFI_Error_Code_OUT_OF_RANGE, message);
}

static XLA_FFI_Error *run(const XLA_FFI_CallFrame *frame, const Callee *callee) {
  const Port *ports = callee->ports;
  void **memory = callee->job->memory;
  for (i64 n = 0; n < callee->port_count; n++)
    if (ports[n].slot >= 0) memory[ports[n].slot] = ports[n].copy ?: buffer(frame, n)->data;
  u64 flushing = swap_flushing(0);
  i64 fault = pool_run(callee->pool, callee->job);
  swap_flushing(flushing);
  if (fault) return explained(frame->api, callee);
  for (i64 n = 0; n < callee->port_count; n++)
    if (ports[n].copy) copy_bytes(buffer(frame, n)->data, ports[n].copy, ports[n].nbytes);
  return 0;
}

EXPORT XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame) {
  __auto_type extension = frame->extension_start;  // versions of XLA differ on its type's name
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {  // asked when it is registered
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)extension)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, 0,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0, metadata->state_type_id.type_id = 0;
    return 0;
  }
  Callee *callee = find(&frame->attrs);
  if (!callee)
    return error(frame->api, XLA_FFI_Error_Code_NOT_FOUND,
                 "this module calls a snell function that this process hasn't compiled: first run "
                 "it under jax.jit, with the same shapes and settings");
  callee->pool->system.acquire(callee->turn, 1);
  XLA_FFI_Error *failure = run(frame, callee);
  callee->pool->system.release(callee->turn);
  return failure;
}
