// Windows, through kernel32 alone, so that a library suits any C runtime.

#define API __declspec(dllimport)
typedef u16 Wide;
API void *VirtualAlloc(void *at, u64 nbytes, u32 kind, u32 protection);
API int VirtualFree(void *at, u64 nbytes, u32 kind);
API int MultiByteToWideChar(u32 page, u32 flags, const char *text, int count, Wide *to, int room);
API void *CreateFileW(const Wide *path, u32 access, u32 share, void *security, u32 how, u32 flags,
                      void *like);
API int GetFileSizeEx(void *file, i64 *nbytes);
API void *CreateFileMappingW(void *file, void *security, u32 protection, u32 high, u32 low,
                             const Wide *name);
API void *MapViewOfFile(void *mapping, u32 access, u32 high, u32 low, u64 nbytes);
API int UnmapViewOfFile(const void *at);
API int CloseHandle(void *handle);
API u32 GetLastError(void);
API u32 TlsAlloc(void);
API int TlsFree(u32 index);
API void *TlsGetValue(u32 index);
API int TlsSetValue(u32 index, void *value);
API int GetLogicalProcessorInformation(void *records, u32 *nbytes);
API void *CreateSemaphoreW(void *security, int first, int most, const Wide *name);
API int ReleaseSemaphore(void *semaphore, int count, int *before);
API u32 WaitForSingleObject(void *handle, u32 milliseconds);
API void *CreateThread(void *security, u64 stack, u32 (*body)(void *), void *argument, u32 flags,
                       u32 *id);
API int SwitchToThread(void);
API int IsProcessorFeaturePresent(u32 feature);

enum { MEM_COMMIT = 0x1000, MEM_RESERVE = 0x2000, MEM_RELEASE = 0x8000 };
enum { PAGE_READONLY = 2, PAGE_READWRITE = 4, FILE_MAP_READ = 4 };
enum { FILE_SHARE_READ = 1, FILE_SHARE_DELETE = 4, OPEN_EXISTING = 3 };
enum { ERROR_FILE_NOT_FOUND = 2, ERROR_PATH_NOT_FOUND = 3 };
enum { CP_UTF8 = 65001, STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000, RELATION_CORE = 0 };
#define GENERIC_READ 0x80000000u
#define INFINITE 0xffffffffu
#define NO_INDEX 0xffffffffu
#define LONGEST_PATH 32768

static void *reserve(i64 nbytes) {
  return VirtualAlloc(0, nbytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
}
static void unreserve(void *memory, i64 nbytes) { VirtualFree(memory, 0, MEM_RELEASE); }
static void ask_for_huge_pages(void *memory, i64 nbytes) {}

static const char *map_file(const char *path, Mapping *mapping) {
  Wide *wide = reserve(LONGEST_PATH * sizeof(Wide));
  if (!wide) return "there is too little memory";
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, LONGEST_PATH - 1);
  u32 share = FILE_SHARE_READ | FILE_SHARE_DELETE;
  void *file = CreateFileW(wide, GENERIC_READ, share, 0, OPEN_EXISTING, 0, 0);
  u32 error = GetLastError();
  unreserve(wide, 0);
  if (file == (void *)-1) {
    int is_missing = error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND;
    return is_missing ? "No such file or directory" : "Windows refuses to open it";
  }
  i64 nbytes = 0;
  GetFileSizeEx(file, &nbytes);
  void *object = nbytes ? CreateFileMappingW(file, 0, PAGE_READONLY, 0, 0, 0) : 0;
  void *data = object ? MapViewOfFile(object, FILE_MAP_READ, 0, 0, 0) : 0;
  if (object) CloseHandle(object);
  CloseHandle(file);
  if (data) *mapping = (Mapping){data, nbytes};
  return data || !nbytes ? 0 : "Windows refuses to map it";
}

static void unmap_file(Mapping *mapping) { UnmapViewOfFile(mapping->data); }

// A thread's page outlives it: code to free the page might be unloaded by then.
static char *last_error(void) {
  static u32 index = NO_INDEX;
  if (READ(index) == NO_INDEX) {
    u32 none = NO_INDEX, own = TlsAlloc();
    if (!REPLACE(index, none, own)) TlsFree(own);
  }
  char *message = TlsGetValue(READ(index));
  if (!message) TlsSetValue(READ(index), message = reserve(MESSAGE_BYTES));
  return message;
}

static i64 usable_cores(void) {
  struct { u64 mask; u32 relation; u64 details[2]; } records[512];
  u32 nbytes = sizeof records;
  i64 count = 0;
  if (GetLogicalProcessorInformation(records, &nbytes))
    for (u32 n = 0; n < nbytes / sizeof *records; n++) count += records[n].relation == RELATION_CORE;
  return count;
}

static void *new_lock(void) { return CreateSemaphoreW(0, 1, 1, 0); }
static void free_lock(void *lock) { CloseHandle(lock); }
static int acquire(void *lock, int wait) { return !WaitForSingleObject(lock, INFINITE); }
static void release(void *lock) { ReleaseSemaphore(lock, 1, 0); }
static int yield(void) { return SwitchToThread(); }
static u32 thread_main(void *thread) { return serve(thread), 0; }

// Only the lower 32 bits of a handle count.
static unsigned long start_thread(void (*body)(void *), void *argument) {
  u32 flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
  return (u64)CreateThread(0, STACK_BYTES, thread_main, argument, flags, 0);
}

static void join_thread(unsigned long thread) {
  void *handle = (void *)(u64)thread;
  if (handle) WaitForSingleObject(handle, INFINITE), CloseHandle(handle);
}

static const System SYSTEM = {start_thread, new_lock, acquire, release, yield};
