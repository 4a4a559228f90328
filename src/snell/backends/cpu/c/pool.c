// Runs a whole program in one call, wave by wave, on persistent threads.
//
// Tasks are numbered by tickets that only ever grow. Each thread starts on its own share of a wave,
// so that it finds in its caches what it wrote in the last wave, or read in the last call. Then it
// helps with the others' shares. A wave ends when its tasks are done, not when every thread has
// turned up: so a thread that is asleep or has lost its core delays nobody.
//
// Threads, locks and yielding are passed in, so this is portable. A pool may also do without
// threads of its own, and borrow an OpenMP team for each call.

#include "base.h"

#define SPINS 200   // before each yield: threads that only spin collapse when they share a core
#define YIELDS 400  // before a worker goes to sleep, after a millisecond or two
#define RUNS 4      // a thread claims one part in so many of what is left of a share
#define PATIENCE 20000  // microseconds that `pool_try` waits for its turn
#define ALLOWANCE (1LL << 30)  // operations, after which `pool_run` lets other jobs have a turn
#define OWN_LINE __attribute__((aligned(128)))
#define READ(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define WRITE(x, value) __atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_SEQ_CST)
#define SWAP(x, value) __atomic_exchange_n(&(x), value, __ATOMIC_SEQ_CST)
#define REPLACE(x, old, new) \
  __atomic_compare_exchange_n(&(x), &(old), new, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

typedef struct {
  i64 (*tasks)(const i64 *dims);
  int (*run)(Frame *frame, const i32 *slots, i64 task, int first);
  const i32 *slots;
  i64 ends_wave;
  i64 start, stop;  // its tickets, during a call
} Launch;

// Launches that run one after another. Each stretch but the last then comes to a loop's test.
typedef struct {
  i64 first, stop;   // its launches
  i64 work;          // operations
  i64 is_alone;      // too little of it for the other threads to be worth telling
  i64 again, done;   // the stretch that begins a trip, or zero if there is no loop; and the one after
  i64 trips;         // at most, if this enters the loop. Negative if it ends a trip
  i64 flag, wanted;  // a slot, unless it is negative, whose truth must be this for another trip
  i64 left;          // during a call: trips of the loop that this stretch begins
  i64 swap_count;    // pairs of slots that trade their memory afterwards,
  const i32 *swaps;  // so that a carry's next value needn't be copied to it
} Stretch;

typedef struct {
  Launch *launches;
  Stretch *route;
  i64 at;         // the stretch to run next: zero, unless the call is paused
  i64 allowance;  // of operations, after which the call pauses at the end of a trip
  void **memory;
  const i64 *dims;
  char *scratch;
  i64 scratch_bytes;               // for each thread
  i64 fault, culprit, index, size;  // the first thing that went wrong, and in which launch
  volatile i64 cancelled;           // any thread may set it, and the call then ends soon
} Job;

typedef struct {
  unsigned long (*start_thread)(void (*)(void *), void *);
  void *(*new_lock)(void);
  int (*acquire)(void *lock, int wait);
  void (*release)(void *lock);
  int (*yield)(void);
  int (*acquire_within)(void *lock, long long microseconds, int interruptible);
} System;

typedef struct {
  void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
  int (*thread_number)(void);
} Team;

typedef struct OWN_LINE {
  struct Pool *pool;
  void *alarm;  // held, except to wake this thread
  unsigned long handle;  // that `start_thread` gave
  i64 number, asleep;
  i64 prepared;  // the last ticket of the launch whose once-a-thread work is in its scratch
  i64 seen;      // the limit of the last wave in which it found nothing left
  OWN_LINE i64 next;  // its share's first free ticket, unless that is from an earlier wave
} Thread;

typedef struct Pool {
  struct OWN_LINE {
    i64 start, limit;  // the wave's tickets
    Job *job;
    Launch *wave;
    i64 is_dismissed;  // a team's call is over, or the pool is closing
  };
  OWN_LINE i64 done;
  OWN_LINE i64 sleepers;
  i64 count;
  System system;
  Team team;
  void *turn;  // held by the caller whose job is running, be it Python or another library
  Thread threads[];
} Pool;

static void relax(Pool *pool, i64 spins) {
  if (spins % SPINS == SPINS - 1) pool->system.yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void run_tickets(Thread *thread, Job *job, Launch *launch, i64 ticket, i64 stop) {
  char *scratch = job->scratch + thread->number * job->scratch_bytes;
  Frame frame = {job->memory, job->dims, scratch, &job->cancelled};
  for (; ticket < stop; ticket++) {
    while (ticket >= launch->stop) launch++;
    int first = thread->prepared != launch->stop;
    i64 task = ticket - launch->start, none = OK;
    i64 fault = job->cancelled ? CANCELLED : launch->run(&frame, launch->slots, task, first);
    if (fault) {
      if (REPLACE(job->fault, none, fault))
        job->culprit = launch - job->launches, job->index = frame.index, job->size = frame.size;
      return;
    }
    thread->prepared = launch->stop;
  }
}

// Runs what is left of the tickets from `start` to `limit`, which are `owner`'s share of a wave.
static void run_share(Pool *pool, Thread *thread, Thread *owner, i64 start, i64 limit) {
  i64 finished = 0;
  for (;;) {
    i64 next = READ(owner->next), first = next > start ? next : start;
    if (first >= limit) break;
    i64 stop = first + (limit - first + RUNS - 1) / RUNS;
    if (!REPLACE(owner->next, next, stop)) continue;
    run_tickets(thread, pool->job, pool->wave, first, stop);
    finished += stop - first;
  }
  if (finished) ADD(pool->done, finished);
}

// Runs tasks while any are left, and says whether the wave was new to this thread.
static int work(Pool *pool, Thread *thread) {
  i64 limit = READ(pool->limit);
  if (limit == thread->seen) return 0;
  i64 start = READ(pool->start);  // if that is a later wave's already, no tickets lie between
  i64 tasks = limit - start, count = pool->count;
  for (i64 n = 0; n < count && tasks > 0; n++) {
    i64 owner = (thread->number + n) % count;
    i64 from = (tasks * owner + count - 1) / count, to = (tasks * (owner + 1) + count - 1) / count;
    run_share(pool, thread, &pool->threads[owner], start + from, start + to);
  }
  thread->seen = limit;
  return 1;
}

static void serve(void *argument) {
  Thread *thread = argument;
  Pool *pool = thread->pool;
  for (;;) {
    for (i64 spins = 0; spins < SPINS * YIELDS; spins = work(pool, thread) ? 0 : spins + 1) {
      if (READ(pool->is_dismissed)) return;
      relax(pool, spins);
    }
    ADD(pool->sleepers, 1);
    WRITE(thread->asleep, 1);
    // Work may have come meanwhile. Whoever clears the flag first decides if the alarm rings.
    int is_idle = READ(pool->limit) == thread->seen && !READ(pool->is_dismissed);
    if (is_idle || !SWAP(thread->asleep, 0)) pool->system.acquire(thread->alarm, 1);
    ADD(pool->sleepers, -1);
  }
}

static void wake(Pool *pool) {
  for (i64 n = 1; n < pool->count && READ(pool->sleepers); n++)
    if (SWAP(pool->threads[n].asleep, 0)) pool->system.release(pool->threads[n].alarm);
}

EXPORT i64 pool_bytes(i64 count) { return sizeof(Pool) + count * sizeof(Thread) + _Alignof(Pool); }

// `memory` is zeroed, and outlasts the threads. The caller of `pool_run` is thread 0. With no `team`,
// the others are started here.
EXPORT Pool *pool_start(char *memory, i64 count, const System *system, const Team *team) {
  Pool *pool = (Pool *)(memory + -(u64)memory % _Alignof(Pool));
  pool->count = count, pool->system = *system, pool->turn = system->new_lock();
  if (team) pool->team = *team;
  for (i64 n = 0; n < count; n++) {
    Thread *thread = &pool->threads[n];
    thread->pool = pool, thread->number = n, thread->alarm = system->new_lock();
    system->acquire(thread->alarm, 1);
    if (n && !team) thread->handle = system->start_thread(serve, thread);
  }
  return pool;
}

// Each of its threads returns, once it has no task.
static void dismiss(Pool *pool) {
  WRITE(pool->is_dismissed, 1);
  wake(pool);
}

static void run_waves(Pool *pool, Job *job, const Stretch *stretch) {
  Launch *wave = job->launches + stretch->first;
  i64 ticket = pool->limit;
  for (Launch *launch = wave; launch < job->launches + stretch->stop && !job->fault; launch++) {
    launch->start = ticket;
    launch->stop = ticket += launch->tasks(job->dims);
    if (!launch->ends_wave) continue;
    if (ticket - wave->start <= 1 || stretch->is_alone) {  // its tickets are given back
      run_tickets(pool->threads, job, wave, wave->start, ticket);
      ticket = wave->start, pool->threads->prepared = 0;
    } else {
      pool->job = job, pool->wave = wave;
      WRITE(pool->start, wave->start);
      WRITE(pool->limit, ticket);
      wake(pool);
      work(pool, pool->threads);
      for (i64 spins = 0; READ(pool->done) < ticket; spins++) relax(pool, spins);
    }
    wave = launch + 1;
  }
}

static i64 run_stretches(Pool *pool, Job *job) {
  for (job->fault = OK;;) {
    const Stretch *stretch = &job->route[job->at];
    run_waves(pool, job, stretch);
    if (job->fault || !stretch->again) return job->fault;
    for (i64 n = 0; n < stretch->swap_count; n++) {
      const i32 *pair = stretch->swaps + 2 * n;
      void *carry = job->memory[pair[0]];
      job->memory[pair[0]] = job->memory[pair[1]], job->memory[pair[1]] = carry;
    }
    i64 *left = &job->route[stretch->again].left;
    if (stretch->trips >= 0) *left = stretch->trips;
    const u8 *flag = stretch->flag < 0 ? 0 : job->memory[stretch->flag];
    int is_wanted = !flag || !!*flag == stretch->wanted;
    job->at = is_wanted && (*left)-- > 0 ? stretch->again : stretch->done;
    job->allowance -= stretch->work;
    if (job->allowance < 0 && stretch->trips < 0) return PAUSED;
  }
}

typedef struct {
  Pool *pool;
  Job *job;
  i64 outcome;
} TeamCall;

// Each member of the team runs this. The first is the caller.
static void take_part(void *argument) {
  TeamCall *call = argument;
  Pool *pool = call->pool;
  int number = pool->team.thread_number();
  if (number) {
    serve(&pool->threads[number]);
    return;
  }
  call->outcome = run_stretches(pool, call->job);
  dismiss(pool);
}

static i64 run_with_team(Pool *pool, Job *job) {
  TeamCall call = {pool, job};
  WRITE(pool->is_dismissed, 0);
  pool->team.parallel(take_part, &call, pool->count, 0);
  return call.outcome;
}

// The caller has the pool's turn, and this gives it up.
static i64 take_turn(Pool *pool, Job *job) {
  i64 outcome = pool->team.parallel ? run_with_team(pool, job) : run_stretches(pool, job);
  pool->system.release(pool->turn);
  return outcome;
}

EXPORT i64 pool_run(Pool *pool, Job *job) {
  i64 outcome = PAUSED;
  for (job->at = 0; outcome == PAUSED; outcome = take_turn(pool, job)) {
    job->allowance = ALLOWANCE;
    pool->system.acquire(pool->turn, 1);
  }
  return outcome;
}

// As `pool_run`, but so that its caller can leave, it soon gives BUSY if another job has the pool,
// and PAUSED once a loop has used up the job's allowance. The next try goes on from there.
EXPORT i64 pool_try(Pool *pool, Job *job) {
  const System *system = &pool->system;
  int is_ours = system->acquire(pool->turn, 0) || system->acquire_within(pool->turn, PATIENCE, 0);
  return is_ours ? take_turn(pool, job) : BUSY;
}
