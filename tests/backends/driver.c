// Runs one kernel on the pool, as a program of its own, for a CPU that only an emulator has.
// Standard input has the dims and the buffers, each after its length. The buffers are written back.
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernel.c"
#include "pool.c"

enum { THREADS = 3, MOST = 64 };

static unsigned long start_thread(void (*function)(void *), void *argument) {
  pthread_t thread;
  return pthread_create(&thread, 0, (void *(*)(void *))function, argument);
}
static void *new_lock(void) {
  sem_t *lock = malloc(sizeof *lock);
  sem_init(lock, 0, 1);
  return lock;
}
static int acquire(void *lock, int wait) { return !sem_wait(lock); }
static void release(void *lock) { sem_post(lock); }

int main(int argc, char **argv) {
  void *parts[MOST];
  i64 lengths[MOST], count = 0, scratch = atol(argv[1]);
  i32 slots[MOST];
  for (; fread(&lengths[count], 8, 1, stdin); count++) {
    slots[count] = count;
    fread(parts[count] = malloc(lengths[count] + 512), 1, lengths[count], stdin);
  }
  System system = {start_thread, new_lock, acquire, release, sched_yield};
  Launch launch = {tasks, run, slots, 1};
  Stretch straight = {.first = 0, .stop = 1};
  Job job = {
      .launches = &launch,
      .route = &straight,
      .memory = parts + 1,
      .dims = parts[0],
      .scratch = malloc(scratch * THREADS + 1),
      .scratch_bytes = scratch,
  };
  Pool *pool = pool_start(calloc(1, pool_bytes(THREADS)), THREADS, &system, 0);
  if (pool_run(pool, &job)) return 1;
  for (i64 n = 1; n < count; n++) fwrite(parts[n], 1, lengths[n], stdout);
  return 0;
}
