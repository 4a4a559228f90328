// WebAssembly, on one thread, with no imports. An instance holds one model, and its memory goes
// with it. So memory is only given back if it was the last to be taken.

#define PAGE_BYTES 65536
#define ROUNDED(nbytes) (((nbytes) + 127) / 128 * 128)

extern char __heap_base;
static i64 top;  // of what is taken

static void *reserve(i64 nbytes) {
  if (!top) top = ROUNDED((i64)(unsigned long)&__heap_base);
  i64 stop = top + ROUNDED(nbytes), there = (i64)__builtin_wasm_memory_size(0) * PAGE_BYTES;
  if (nbytes < 0 || stop >= 1LL << 32) return 0;
  i64 pages = (stop - there + PAGE_BYTES - 1) / PAGE_BYTES;
  if (stop > there && __builtin_wasm_memory_grow(0, pages) == -1UL) return 0;
  char *memory = (char *)(unsigned long)top;
  __builtin_memset(memory, 0, (stop < there ? stop : there) - top);  // new pages are zero already
  top = stop;
  return memory;
}

static void unreserve(void *memory, i64 nbytes) {
  if ((i64)(unsigned long)memory + ROUNDED(nbytes) == top) top = (unsigned long)memory;
}

static void ask_for_huge_pages(void *memory, i64 nbytes) {}

// The module's JavaScript copies the weights in, and gives their `Mapping` in place of a path.
static const char *map_file(const char *path, Mapping *mapping) {
  *mapping = *(const Mapping *)path;
  return 0;
}
static void unmap_file(Mapping *mapping) {}

static char *last_error(void) {
  static char message[MESSAGE_BYTES];
  return message;
}

static i64 usable_cores(void) { return 1; }
static void *new_lock(void) { return &top; }
static void free_lock(void *lock) {}
static int acquire(void *lock, int wait) { return 1; }
static void release(void *lock) {}
static int yield(void) { return 0; }
static unsigned long start_thread(void (*body)(void *), void *argument) { return 0; }
static void join_thread(unsigned long thread) {}

static const System SYSTEM = {start_thread, new_lock, acquire, release, yield};
