// What `Program` does in Python: maps the weights, keeps the state, checks a call's arguments, and
// says why one failed. The file that includes this then defines `MODEL`.

#define _GNU_SOURCE
#include <stdarg.h>

#include "runtime.c"
// In this order, since each uses those before it.
#include "system.h"
#include "cpu_features.h"
#include "model.h"

#define MOST_THREADS 1024
#define KIND_BYTES 16    // of a file of weights, which say that it is one
#define HEADER_BYTES 64  // which also say which build it is of
#define SPARE_ROOM 2     // an arena that grows takes one part in so many more than it needs
#define ROOM(nbytes) (((nbytes) + SLACK + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT)

enum { SUCCESS, BAD_ARGUMENT, BAD_VALUES, OUT_OF_MEMORY };  // as the header has them

static const Model MODEL;

typedef struct {
  char *data;
  i64 nbytes;
} Block;

typedef struct {
  Block memory;  // of the call and its kernels
  Call *call;
  i64 arena_bytes;  // at the call's dims, or NONE if it has none yet
} Ready;

typedef struct {
  Block own, scratch, arena, pool_memory;
  Mapping weights;
  const InstructionSet *set;
  Pool *pool;
  void *turn;  // held while a call runs
  Ready *buckets;
  Block *states;
} Handle;

static void say(char **at, const char *end, const char *text) {
  while (*text && *at < end) *(*at)++ = *text++;
}

static void say_number(char **at, const char *end, i64 number) {
  char digits[24] = {0}, *first = digits + sizeof digits - 1;
  u64 rest = number < 0 ? -(u64)number : number;
  do *--first = '0' + rest % 10;
  while (rest /= 10);
  if (number < 0) *--first = '-';
  say(at, end, first);
}

// Sets this thread's message, in which `$` takes a text, and `#` an i64. Two of the three systems
// have no C library to do it.
static int fail(int code, const char *format, ...) {
  char *at = last_error();
  if (!at) return code;
  const char *end = at + MESSAGE_BYTES - 1;
  va_list values;
  va_start(values, format);
  for (; *format; format++) {
    if (*format == '$') say(&at, end, va_arg(values, const char *));
    else if (*format == '#') say_number(&at, end, va_arg(values, i64));
    else if (at < end) *at++ = *format;
  }
  va_end(values);
  *at = 0;
  return code;
}

static void copy_bytes(char *to, const char *from, i64 count) {
  i64 n = 0;
  for (; n + 64 <= count; n += 64) __builtin_memcpy_inline(to + n, from + n, 64);
  for (; n < count; n++) to[n] = from[n];
}

static int starts_with(const Mapping *file, const char *bytes, i64 count) {
  for (i64 n = 0; n < count; n++)
    if (n >= file->nbytes || file->data[n] != bytes[n]) return 0;
  return 1;
}

static int take(Block *block, i64 nbytes) {
  char *data = reserve(nbytes);
  if (!data) return fail(OUT_OF_MEMORY, "the system refused # bytes of memory", nbytes);
  *block = (Block){data, nbytes};
  return SUCCESS;
}

static void give_back(Block *block) {
  if (block->data) unreserve(block->data, block->nbytes);
  *block = (Block){0};
}

static int map_weights(Handle *handle, const char *path) {
  const Mapping *file = &handle->weights;
  const char *problem = map_file(path, &handle->weights);
#ifdef __wasm__
  path = "the file of weights";
#endif
  if (problem) return fail(BAD_ARGUMENT, "$ can't be opened: $", path, problem);
  if (!starts_with(file, MODEL.header, KIND_BYTES))
    return fail(BAD_ARGUMENT, "$ isn't a file of weights that `snell build` wrote", path);
  if (file->nbytes >= HEADER_BYTES && !starts_with(file, MODEL.header, HEADER_BYTES))
    return fail(BAD_ARGUMENT, "$ has the weights of another build", path);
  if (file->nbytes != MODEL.weight_bytes)
    return fail(BAD_ARGUMENT, "$ is damaged: it has # bytes, and not #", path, file->nbytes,
                MODEL.weight_bytes);
  return SUCCESS;
}

static int choose_instructions(Handle *handle) {
  u32 features = cpu_features(MODEL.sets[0].needs);
  for (const InstructionSet *set = MODEL.sets; set < MODEL.sets + MODEL.set_count; set++)
    if ((set->needs & features) == set->needs) return handle->set = set, SUCCESS;
  return fail(BAD_ARGUMENT, "this CPU lacks $, which the library was built for",
              MODEL.sets[MODEL.set_count - 1].name);
}

// New memory is zeros that take no room until they are written.
static int reset_state(Handle *handle) {
  for (i64 n = 0; n < MODEL.state_count; n++) {
    const State *state = &MODEL.states[n];
    Block *own = &handle->states[n], fresh;
#ifdef __wasm__  // which can't give memory back
    if (own->data) __builtin_memset(own->data, 0, own->nbytes);
    else if (take(own, ROOM(state->nbytes))) return OUT_OF_MEMORY;
#else
    if (take(&fresh, ROOM(state->nbytes))) return OUT_OF_MEMORY;
    give_back(own);
    *own = fresh;
#endif
    if (state->first != NONE) copy_bytes(own->data, handle->weights.data + state->first, state->nbytes);
  }
  return SUCCESS;
}

static int start_threads(Handle *handle, i64 count) {
  if (take(&handle->scratch, count * handle->set->scratch_bytes + SLACK)) return OUT_OF_MEMORY;
  if (take(&handle->pool_memory, pool_bytes(count))) return OUT_OF_MEMORY;
  if (!(handle->turn = new_lock())) return fail(OUT_OF_MEMORY, "the system refused a lock");
  handle->pool = pool_start(handle->pool_memory.data, count, &SYSTEM, 0);
  return SUCCESS;
}

static void stop_threads(Pool *pool) {
  dismiss(pool);
  for (i64 n = 1; n < pool->count; n++) join_thread(pool->threads[n].handle);
  for (i64 n = 0; n < pool->count; n++) free_lock(pool->threads[n].alarm);
  free_lock(pool->turn);
}

SHARED void OWN(close)(Handle *handle) {
  if (!handle) return;
  if (handle->pool) stop_threads(handle->pool);
  if (handle->turn) free_lock(handle->turn);
  if (handle->weights.data) unmap_file(&handle->weights);
  for (i64 n = 0; n < MODEL.bucket_count; n++) give_back(&handle->buckets[n].memory);
  for (i64 n = 0; n < MODEL.state_count; n++) give_back(&handle->states[n]);
  give_back(&handle->arena), give_back(&handle->pool_memory), give_back(&handle->scratch);
  Block own = handle->own;
  give_back(&own);
}

SHARED Handle *OWN(open)(const char *weights, int threads) {
  if (!weights) return fail(BAD_ARGUMENT, "the path of the weights is a null pointer"), (Handle *)0;
  if (threads < 0 || threads > MOST_THREADS) {
    fail(BAD_ARGUMENT, "threads must be from 0 to #, not #", (i64)MOST_THREADS, (i64)threads);
    return 0;
  }
  i64 count = threads ? threads : usable_cores();
  count = count < 1 ? 1 : count > MOST_THREADS ? MOST_THREADS : count;
  Block own;
  i64 tables = MODEL.bucket_count * sizeof(Ready) + MODEL.state_count * sizeof(Block);
  if (take(&own, sizeof(Handle) + tables)) return 0;
  Handle *handle = (Handle *)own.data;
  handle->own = own, handle->buckets = (Ready *)(handle + 1);
  handle->states = (Block *)(handle->buckets + MODEL.bucket_count);
  if (choose_instructions(handle) || map_weights(handle, weights) || reset_state(handle) ||
      start_threads(handle, count))
    return OWN(close)(handle), (Handle *)0;
  return handle;
}

static i64 bytes_of(const Entry *entry, i64 port, const i64 *dims) {
  return evaluate(entry->formulas, entry->ports[port].nbytes, dims);
}

static int check_dims(const Entry *entry, const i64 *dims) {
  for (i64 n = 0; n < entry->dim_count; n++) {
    const Dim *dim = &entry->dims[n];
    if (dims[n] > dim->most)
      return fail(BAD_ARGUMENT, "dim $ is #, past its maximum of #", dim->name, dims[n], dim->most);
    if (dims[n] < dim->least)
      return fail(BAD_ARGUMENT, "dim $ is #, below its minimum of #", dim->name, dims[n], dim->least);
  }
  for (const Guard *guard = entry->guards; guard < entry->guards + entry->guard_count; guard++)
    if (evaluate(entry->formulas, guard->slack, dims) < 0)
      return fail(BAD_ARGUMENT, "with these dims, $", guard->message);
  return SUCCESS;
}

static int check_ports(const Entry *entry, const i64 *dims, char *const *ports) {
  for (i64 n = 0; n < entry->port_count; n++) {
    i64 nbytes = bytes_of(entry, n, dims);
    if (nbytes && !ports[n]) return fail(BAD_ARGUMENT, "$ is a null pointer", entry->ports[n].name);
    for (i64 other = 0; other < n && n >= entry->input_count && nbytes; other++) {
      u64 own = (u64)ports[n], theirs = (u64)ports[other];
      int is_before = own <= theirs;
      if (is_before && theirs - own >= nbytes) continue;
      i64 length = bytes_of(entry, other, dims);
      if (length && (is_before || own - theirs < length))
        return fail(BAD_ARGUMENT, "$ overlaps $", entry->ports[n].name, entry->ports[other].name);
    }
  }
  return SUCCESS;
}

static int start_call(Handle *handle, const Bucket *bucket, Ready *ready) {
  const Plan *plan = (const Plan *)bucket->plan;
  i64 own = call_bytes(plan);
  if (take(&ready->memory, own + plan->kernel_count * sizeof(Kernel))) return OUT_OF_MEMORY;
  Kernel *kernels = (Kernel *)(ready->memory.data + own);
  for (i64 n = 0; n < plan->kernel_count; n++) kernels[n] = handle->set->kernels[bucket->kernels[n]];
  ready->call = call_start(ready->memory.data, plan, kernels), ready->arena_bytes = NONE;
  ready->call->job.scratch = handle->scratch.data;
  ready->call->job.scratch_bytes = handle->set->scratch_bytes;
  return SUCCESS;
}

static int grow_arena(Handle *handle, i64 nbytes) {
  if (nbytes <= handle->arena.nbytes) return SUCCESS;
  give_back(&handle->arena);
  if (take(&handle->arena, nbytes + nbytes / SPARE_ROOM) && take(&handle->arena, nbytes))
    return OUT_OF_MEMORY;
  ask_for_huge_pages(handle->arena.data, handle->arena.nbytes);
  return SUCCESS;
}

// Where a port is staged, after the call's own part of the arena. For the port after the last, this
// is the end of them all.
static i64 stage_of(const Entry *entry, const Bucket *bucket, const Ready *ready, i64 port) {
  i64 offset = ready->arena_bytes;
  for (i64 n = entry->input_count; n < port; n++)
    if (bucket->are_staged[n]) offset += ROOM(bytes_of(entry, n, ready->call->dims));
  return offset;
}

static void bind(Handle *handle, const Entry *entry, const Bucket *bucket, const Ready *ready,
                 char *const *ports) {
  static char nothing[ROOM(8)];  // for an array with no elements, of which one may still be read
  void **memory = ready->call->job.memory;
  for (const Binding *x = bucket->bindings; x < bucket->bindings + bucket->binding_count; x++) {
    if (x->kind == OF_WEIGHTS) memory[x->slot] = (char *)handle->weights.data + x->number;
    else if (x->kind == OF_STATE) memory[x->slot] = handle->states[x->number].data;
    else if (bucket->are_staged[x->number])
      memory[x->slot] = handle->arena.data + stage_of(entry, bucket, ready, x->number);
    else memory[x->slot] = bytes_of(entry, x->number, ready->call->dims) ? ports[x->number] : nothing;
  }
  call_place(ready->call, handle->arena.data);
}

static int explain(const Entry *entry, const Bucket *bucket, const Job *job) {
  const char *lines = "";
  for (const Blame *blame = bucket->blames; blame < bucket->blames + bucket->blame_count; blame++) {
    if (blame->fault != job->fault || blame->launch != job->culprit) continue;
    if (blame->check && blame->check == job->index) return fail(BAD_VALUES, "$", blame->lines);
    int fits = job->fault != BAD_INDEX || evaluate(entry->formulas, blame->size, job->dims) == job->size;
    if (fits && !blame->check) lines = blame->lines;
  }
  if (job->fault == ZERO_DIVISOR) return fail(BAD_VALUES, "integer division by zero$", lines);
  return fail(BAD_VALUES, "index # is out of range for size #$", job->index, job->size, lines);
}

static int run_entry(Handle *handle, const Entry *entry, const i64 *dims, char *const *ports) {
  i64 number = bucket_of(entry->ranges, entry->bucket_count, dims, entry->dim_count);
  const Bucket *bucket = &entry->buckets[number];
  Ready *ready = &handle->buckets[entry->first_bucket + number];
  if (!ready->call && start_call(handle, bucket, ready)) return OUT_OF_MEMORY;
  int is_sized = ready->arena_bytes != NONE;
  for (i64 n = 0; n < entry->dim_count; n++) is_sized &= ready->call->dims[n] == dims[n];
  if (!is_sized) ready->arena_bytes = call_size(ready->call, dims);
  if (grow_arena(handle, stage_of(entry, bucket, ready, entry->port_count))) return OUT_OF_MEMORY;
  bind(handle, entry, bucket, ready, ports);
  if (pool_run(handle->pool, &ready->call->job)) return explain(entry, bucket, &ready->call->job);
  for (i64 n = entry->input_count; n < entry->port_count; n++)
    if (bucket->are_staged[n])
      copy_bytes(ports[n], handle->arena.data + stage_of(entry, bucket, ready, n), bytes_of(entry, n, dims));
  return SUCCESS;
}

SHARED int OWN(check)(int number, const i64 *dims) { return check_dims(&MODEL.entries[number], dims); }

SHARED int OWN(call)(Handle *handle, int number, const i64 *dims, char *const *ports) {
  const Entry *entry = &MODEL.entries[number];
  if (!handle) return fail(BAD_ARGUMENT, "the handle is a null pointer");
  if (check_dims(entry, dims) || check_ports(entry, dims, ports)) return BAD_ARGUMENT;
  acquire(handle->turn, 1);
  int outcome = run_entry(handle, entry, dims, ports);
  release(handle->turn);
  return outcome;
}

SHARED int OWN(reset)(Handle *handle) {
  if (!handle) return fail(BAD_ARGUMENT, "the handle is a null pointer");
  acquire(handle->turn, 1);
  int outcome = reset_state(handle);
  release(handle->turn);
  return outcome;
}

SHARED const char *OWN(instructions)(const Handle *handle) { return handle ? handle->set->name : ""; }

SHARED const char *OWN(error)(void) {
  const char *message = last_error();
  return message ? message : "there is too little memory for a message";
}

#ifdef __wasm__  // for the module's JavaScript, which has to put a call's arrays somewhere
SHARED void *OWN(reserve)(i64 nbytes) { return reserve(nbytes); }
#endif
