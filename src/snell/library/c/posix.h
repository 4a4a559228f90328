// Linux and macOS.

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#define NO_THREAD (~0UL)

static void ask_for_huge_pages(void *memory, i64 nbytes) {
#ifdef MADV_HUGEPAGE
  madvise(memory, nbytes, MADV_HUGEPAGE);
#endif
}

#if __has_feature(address_sanitizer)  // which sees only the ends of what the heap gives
static void *reserve(i64 nbytes) {
  void *memory = 0;
  return posix_memalign(&memory, 128, nbytes) ? 0 : memset(memory, 0, nbytes);
}
static void unreserve(void *memory, i64 nbytes) { free(memory); }
#else
static void *reserve(i64 nbytes) {
  void *memory = mmap(0, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return memory == MAP_FAILED ? 0 : memory;
}
static void unreserve(void *memory, i64 nbytes) { munmap(memory, nbytes); }
#endif

static const char *map_file(const char *path, Mapping *mapping) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // or a pipe would wait for a writer
  if (file < 0) return strerror(errno);
  struct stat status;
  const char *problem = 0;
  if (fstat(file, &status) || !S_ISREG(status.st_mode)) {
    problem = "it isn't a regular file";
  } else if (status.st_size) {
    void *data = mmap(0, status.st_size, PROT_READ, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) problem = strerror(errno);
    else *mapping = (Mapping){data, status.st_size}, ask_for_huge_pages(data, status.st_size);
  }
  close(file);
  return problem;
}

static void unmap_file(Mapping *mapping) { munmap((void *)mapping->data, mapping->nbytes); }

static pthread_key_t error_key;
static int has_error_key;
static void make_error_key(void) { has_error_key = !pthread_key_create(&error_key, free); }

static char *last_error(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_error_key);
  if (!has_error_key) return 0;
  char *message = pthread_getspecific(error_key);
  if (!message) pthread_setspecific(error_key, message = calloc(1, MESSAGE_BYTES));
  return message;
}

#ifdef __APPLE__
static i64 usable_cores(void) {
  int count = 1;
  size_t size = sizeof count;
  sysctlbyname("hw.physicalcpu", &count, &size, 0, 0);
  return count;
}
#else
// The first two numbers in a small file, if it starts with one.
static int read_numbers(const char *path, i64 *first, i64 *second) {
  char text[64] = "", *rest;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  i64 count = read(file, text, sizeof text - 1);
  close(file);
  *first = strtoll(text, &rest, 10), *second = strtoll(rest, 0, 10);
  return count > 0 && rest != text;
}

// A second thread on a core only shares its units, and a container may allow fewer than it sees.
static i64 usable_cores(void) {
  cpu_set_t allowed;
  i64 count = sysconf(_SC_NPROCESSORS_ONLN), first, second;
  if (read_numbers("/sys/devices/system/cpu/smt/active", &first, &second) && first) count /= 2;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < count)
    count = CPU_COUNT(&allowed);
  if (read_numbers("/sys/fs/cgroup/cpu.max", &first, &second) && second > 0 && first / second < count)
    count = (first + second - 1) / second;
  return count;
}
#endif

// One thread may release what another has acquired, which a mutex doesn't allow.
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  int is_held;
} Lock;

static void *new_lock(void) {
  Lock *lock = calloc(1, sizeof(Lock));
  if (lock) pthread_mutex_init(&lock->mutex, 0), pthread_cond_init(&lock->changed, 0);
  return lock;
}

static void free_lock(void *any) {
  Lock *lock = any;
  pthread_mutex_destroy(&lock->mutex), pthread_cond_destroy(&lock->changed), free(lock);
}

static int acquire(void *any, int wait) {
  Lock *lock = any;
  pthread_mutex_lock(&lock->mutex);
  while (lock->is_held) pthread_cond_wait(&lock->changed, &lock->mutex);
  lock->is_held = 1;
  pthread_mutex_unlock(&lock->mutex);
  return 1;
}

static void release(void *any) {
  Lock *lock = any;
  pthread_mutex_lock(&lock->mutex);
  lock->is_held = 0;
  pthread_cond_signal(&lock->changed);
  pthread_mutex_unlock(&lock->mutex);
}

static void *thread_main(void *thread) { return serve(thread), (void *)0; }

static unsigned long start_thread(void (*body)(void *), void *argument) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  int failed = pthread_create(&thread, &attributes, thread_main, argument);
  pthread_attr_destroy(&attributes);
  return failed ? NO_THREAD : (unsigned long)thread;
}

static void join_thread(unsigned long thread) {
  if (thread != NO_THREAD) pthread_join((pthread_t)thread, 0);
}

static const System SYSTEM = {start_thread, new_lock, acquire, release, sched_yield};
