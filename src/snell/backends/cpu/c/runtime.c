// What a call needs between its sizes and its kernels: a bucket, an arena, and a route through its
// loops. Python loads this, and so does each library that `snell build` makes. Both give it the
// tables that `plans.py` writes, and all of its memory.

#include "pool.c"

#define ALIGNMENT 64  // as in compiler/kernel/layout.py
#define SLACK 512
#define LAUNCH_OPERATIONS 50     // that take as long as a launch
#define SHARED_OPERATIONS 30000  // in a trip, for other threads to make up for the waiting
#define TYPICAL_TRIPS 16         // of a loop that ends when its data says
#define ENDLESS 0x7fffffffffffffffLL
#define NONE (-1)

typedef struct {
  i64 (*tasks)(const i64 *dims);
  int (*run)(Frame *frame, const i32 *slots, i64 task, int first);
  f64 (*operations)(const i64 *dims);
} Kernel;

// A table is an array of words, in which each part gives the places of its own parts.
typedef struct { i64 start, count; } Rows;
#define ROWS(Row, table, rows) ((const Row *)((const i64 *)(table) + (rows).start))

typedef struct { i64 kernel, ends_wave; Rows slots; } PlannedLaunch;
typedef struct { i64 slot, size, first_wave, last_wave; } Transient;
typedef struct {
  i64 first, stop, again, done, enters, flag, wanted;  // as a `Stretch` has them
  i64 trips;                                           // a size, unless its loop has no count
  i64 outer;                                           // the stretch that enters the loop around it
  Rows swaps;
} PlannedStretch;

typedef struct {
  i64 dim_count, slot_count, kernel_count;
  i64 index_count;  // of slots, in all launches and swaps
  Rows sizes;       // the place of each formula
  Rows launches, stretches;
  Rows transients;  // in order of birth
} Plan;

enum { QUOTIENT, REMAINDER, SMALLER, LARGER };

// A formula is a count of terms, and for each its coefficient, a count of factors and the factors.
// A factor is a dim's number, or else the negated place of an operation on two formulas.
static i64 evaluate(const i64 *table, i64 place, const i64 *dims) {
  const i64 *word = table + place;
  i64 total = 0;
  for (i64 terms = *word++; terms; terms--) {
    i64 term = *word++;
    for (i64 factors = *word++; factors; factors--, word++) {
      if (*word >= 0) {
        term *= dims[*word];
        continue;
      }
      const i64 *compound = table - *word;
      i64 a = evaluate(table, compound[1], dims), b = evaluate(table, compound[2], dims);
      i64 quotient = b > 0 ? a / b - (a % b < 0) : 0;
      if (compound[0] == QUOTIENT) term *= quotient;
      else if (compound[0] == REMAINDER) term *= b > 0 ? a - quotient * b : 0;
      else term *= (a < b) == (compound[0] == SMALLER) ? a : b;
    }
    total += term;
  }
  return total;
}

// `ranges` has the least and the greatest size of each dim, for one bucket after another.
EXPORT i64 bucket_of(const i64 *ranges, i64 buckets, const i64 *dims, i64 dim_count) {
  for (i64 bucket = 0; bucket < buckets; bucket++, ranges += 2 * dim_count) {
    i64 n = 0;
    while (n < dim_count && ranges[2 * n] <= dims[n] && dims[n] <= ranges[2 * n + 1]) n++;
    if (n == dim_count) return bucket;
  }
  return NONE;
}

typedef struct { i64 start, stop, last_wave; } Taken;  // a part of the arena

// One bucket of an entry point, ready to run.
typedef struct {
  Job job;         // whose `memory` the caller fills in, but for the transients
  f64 operations;  // roughly how many scalar ones a call makes, at the last dims
  const Plan *plan;
  const Kernel *kernels;
  i64 *dims, *sizes, *offsets;
  f64 *each;     // operations of each kernel
  f64 *repeats;  // of the loop that each stretch enters
  Taken *live;
} Call;

// Takes the next part of some memory. With no memory, it only counts.
static void *carve(char *memory, i64 *used, i64 count, i64 each) {
  void *part = memory ? memory + *used : 0;
  *used += (count * each + 7) / 8 * 8;
  return part;
}

static i64 lay_out(const Plan *plan, char *memory, Call *call, i32 **indices) {
  i64 used = 0;
  carve(memory, &used, 1, sizeof(Call));
  call->job.launches = carve(memory, &used, plan->launches.count, sizeof(Launch));
  call->job.route = carve(memory, &used, plan->stretches.count, sizeof(Stretch));
  call->job.memory = carve(memory, &used, plan->slot_count, sizeof(void *));
  call->job.dims = call->dims = carve(memory, &used, plan->dim_count, sizeof(i64));
  call->sizes = carve(memory, &used, plan->sizes.count, sizeof(i64));
  call->offsets = carve(memory, &used, plan->transients.count, sizeof(i64));
  call->each = carve(memory, &used, plan->kernel_count, sizeof(f64));
  call->repeats = carve(memory, &used, plan->stretches.count, sizeof(f64));
  call->live = carve(memory, &used, plan->transients.count, sizeof(Taken));
  *indices = carve(memory, &used, plan->index_count, sizeof(i32));
  return used;
}

EXPORT i64 call_bytes(const Plan *plan) {
  Call call;
  i32 *indices;
  return lay_out(plan, 0, &call, &indices);
}

static const i32 *copy_indices(i32 **to, const Plan *plan, Rows rows) {
  for (i64 n = 0; n < rows.count; n++) *(*to)++ = (i32)ROWS(i64, plan, rows)[n];
  return *to - rows.count;
}

// `memory` is zeroed. The plan and the kernels have to last as long as it does.
EXPORT Call *call_start(char *memory, const Plan *plan, const Kernel *kernels) {
  Call *call = (Call *)memory;
  i32 *indices;
  lay_out(plan, memory, call, &indices);
  call->plan = plan, call->kernels = kernels;
  for (i64 n = 0; n < plan->launches.count; n++) {
    const PlannedLaunch *from = ROWS(PlannedLaunch, plan, plan->launches) + n;
    Launch *to = &call->job.launches[n];
    to->tasks = kernels[from->kernel].tasks, to->run = kernels[from->kernel].run;
    to->slots = copy_indices(&indices, plan, from->slots), to->ends_wave = from->ends_wave;
  }
  for (i64 n = 0; n < plan->stretches.count; n++) {
    const PlannedStretch *from = ROWS(PlannedStretch, plan, plan->stretches) + n;
    Stretch *to = &call->job.route[n];
    to->first = from->first, to->stop = from->stop, to->again = from->again, to->done = from->done;
    to->flag = from->flag, to->wanted = from->wanted;
    to->swaps = copy_indices(&indices, plan, from->swaps), to->swap_count = from->swaps.count / 2;
  }
  return call;
}

// First fit, in order of birth. The live parts are kept in the order of their places.
static i64 allocate(Call *call) {
  const Transient *transients = ROWS(Transient, call->plan, call->plan->transients);
  Taken *live = call->live;
  i64 count = 0, total = 0;
  for (i64 n = 0; n < call->plan->transients.count; n++) {
    i64 room = (call->sizes[transients[n].size] + SLACK + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    i64 kept = 0, offset = 0, place = 0;
    for (i64 k = 0; k < count; k++)
      if (live[k].last_wave >= transients[n].first_wave) live[kept++] = live[k];
    while (place < kept && offset + room > live[place].start) offset = live[place++].stop;
    for (count = kept + 1; kept > place; kept--) live[kept] = live[kept - 1];
    live[place] = (Taken){offset, offset + room, transients[n].last_wave};
    call->offsets[n] = offset;
    if (offset + room > total) total = offset + room;
  }
  return total;
}

static void weigh_route(Call *call) {
  const Plan *plan = call->plan;
  const PlannedLaunch *launches = ROWS(PlannedLaunch, plan, plan->launches);
  for (i64 n = 0; n < plan->kernel_count; n++)
    call->each[n] = call->kernels[n].operations(call->dims) + LAUNCH_OPERATIONS;
  call->operations = 0;
  for (i64 n = 0; n < plan->stretches.count; n++) {
    const PlannedStretch *planned = ROWS(PlannedStretch, plan, plan->stretches) + n;
    Stretch *stretch = &call->job.route[n];
    f64 work = 0, repeats = planned->outer == NONE ? 1 : call->repeats[planned->outer];
    for (i64 k = stretch->first; k < stretch->stop; k++) work += call->each[launches[k].kernel];
    stretch->work = (i64)(work < 0x1p60 ? work : 0x1p60) + 1;
    stretch->is_alone = plan->stretches.count > 1 && work < SHARED_OPERATIONS;
    i64 trips = planned->trips == NONE ? ENDLESS : call->sizes[planned->trips];
    stretch->trips = planned->enters ? trips : -1;
    call->repeats[n] = repeats * (planned->trips == NONE ? TYPICAL_TRIPS : trips);
    call->operations += work * repeats;
  }
}

// Sets the call's dims, and gives the bytes that its arena needs for them.
EXPORT i64 call_size(Call *call, const i64 *dims) {
  const Plan *plan = call->plan;
  for (i64 n = 0; n < plan->dim_count; n++) call->dims[n] = dims[n];
  for (i64 n = 0; n < plan->sizes.count; n++)
    call->sizes[n] = evaluate((const i64 *)plan, ROWS(i64, plan, plan->sizes)[n], dims);
  weigh_route(call);
  return allocate(call);
}

// After `call_size`, and whenever the arena has moved.
EXPORT void call_place(Call *call, char *arena) {
  const Transient *transients = ROWS(Transient, call->plan, call->plan->transients);
  for (i64 n = 0; n < call->plan->transients.count; n++)
    call->job.memory[transients[n].slot] = arena + call->offsets[n];
}
