// Stands in for the parts of the CUDA driver and of cuBLASLt that snell calls, with their own names
// and signatures. Device memory is the host's, and a stream does its work at once, unless it is
// being captured. Calls must not overlap.

#include "launch.h"

extern "C" {
void *dlopen(const char *, int), *dlsym(void *, const char *), *mmap(void *, usize, int, int, int, i64);
int dlclose(void *);
int munmap(void *, usize), clock_gettime(int, i64 *);
}

#define API extern "C" __attribute__((visibility("default"))) int

enum { OK, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
       NOT_FOUND = 500, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };

struct Card { i64 capability, multiprocessors, shared_bytes, memory, version; };
struct Layout { int type, batch; i64 rows, columns, leading, stride; };
struct Gemm { int transposed[2]; const void *a, *b; void *c; Layout layouts[3]; };
struct Node { Launch launch; Gemm gemm; };
typedef List<Node> Graph;
struct Stream { Graph *captured; };

static Card card = {90, 132, MOST_SHARED, 1LL << 34, 13000};
static i64 used_bytes;
static __thread int contexts;  // that this thread has pushed

#define IN_CONTEXT if (!contexts) return INVALID_CONTEXT

template <class T> static T *fresh() { return (T *)calloc(1, sizeof(T)); }

API emulator_configure(const Card *wanted) { return card = *wanted, OK; }
API emulator_banks(u64 *requests, u64 *conflicts) { return *requests = shared_requests, *conflicts = bank_conflicts, OK; }

// Devices

API cuInit(unsigned) { return OK; }
API cuDriverGetVersion(int *version) { return *version = card.version, OK; }
API cuDeviceGetCount(int *count) { return *count = 1, OK; }
API cuDeviceGet(int *device, int ordinal) { return *device = 0, ordinal ? INVALID_DEVICE : OK; }
API cuDeviceGetName(char *name, int size, int) { return snprintf(name, size, "snell's emulator"), OK; }
API cuDevicePrimaryCtxRetain(void **context, int) { return *context = &card, OK; }
API cuCtxPushCurrent(void *context) { return context == &card ? contexts++, OK : INVALID_CONTEXT; }
API cuCtxPopCurrent(void **context) { IN_CONTEXT; return contexts--, *context = &card, OK; }
API cuGetErrorString(int error, const char **text) { return *text = error == LAUNCH_FAILED ? report : "refused by the emulator", OK; }

API cuDeviceGetAttribute(int *value, int attribute, int) {
  switch (attribute) {
    case 13: return *value = 1000, OK;  // the clock, in kHz
    case 16: return *value = card.multiprocessors, OK;
    case 36: return *value = 1000, OK;  // the memory's
    case 37: return *value = 64, OK;    // bits of its bus
    case 75: return *value = card.capability / 10, OK;
    case 76: return *value = card.capability % 10, OK;
    case 97: return *value = card.shared_bytes, OK;
  }
  return INVALID_VALUE;
}

// Memory. Each allocation has a gap after it, so that an overrun lands in no other.

enum { GAP = 1 << 16 };

API cuMemGetInfo(usize *left, usize *total) { IN_CONTEXT; return *left = card.memory - used_bytes, *total = card.memory, OK; }

API cuMemAlloc(u8 **address, usize size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > (usize)(card.memory - used_bytes)) return OUT_OF_MEMORY;
  *address = (u8 *)mmap(nullptr, size + GAP, 3, 0x22, -1, 0);  // readable, writable, private, anonymous
  if (*address == (u8 *)-1) return OUT_OF_MEMORY;
  memset(*address, 0xff, size < 1 << 24 ? size : 1 << 24);  // new memory holds anything
  return allocations.add({*address, size}), used_bytes += size, OK;
}

API cuMemFree(u8 *address) {
  IN_CONTEXT;
  for (Allocation &x : allocations) {
    if (x.start != address) continue;
    munmap(address, x.size + GAP), used_bytes -= x.size;
    return allocations.drop(&x - allocations.items, 1), OK;
  }
  return INVALID_VALUE;
}

static int move(void *to, const void *from, usize size, bool is_valid, Stream *stream) {
  IN_CONTEXT;
  return is_valid && !stream->captured ? memcpy(to, from, size), OK : INVALID_VALUE;
}
API cuMemcpyHtoDAsync(void *to, const void *from, usize n, Stream *s) { return move(to, from, n, is_allocated(to, n), s); }
API cuMemcpyDtoHAsync(void *to, const void *from, usize n, Stream *s) { return move(to, from, n, is_allocated(from, n), s); }
API cuMemcpyDtoDAsync(void *to, const void *from, usize n, Stream *s) { return move(to, from, n, is_allocated(to, n) && is_allocated(from, n), s); }
API cuMemsetD8Async(void *to, u8 byte, usize n, Stream *) { IN_CONTEXT; return is_allocated(to, n) ? memset(to, byte, n), OK : INVALID_VALUE; }

API cuTensorMapEncodeTiled(Box *box, int type, u32 rank, u8 *start, const u64 *extents, const u64 *strides,
                           const u32 *sizes, const u32 *steps, int interleave, int swizzle, int, int fill) {
  const u32 item = type == 0 ? 1 : type == 1 ? 2 : type == 2 ? 4 : type == 4 ? 8 : 0;  // the unsigned types
  if (!item || interleave || fill || swizzle > 3) return NOT_SUPPORTED;
  Box made = {start, {item}, {}, {}, rank, item, swizzle ? 16u << swizzle : 0};
  bool is_valid = rank >= 1 && rank <= 5 && (u64)start % 16 == 0 && sizes[0] * item % 16 == 0;
  for (u32 n = 0; is_valid && n < rank; n++) {
    made.extents[n] = extents[n], made.sizes[n] = sizes[n];
    is_valid = extents[n] && extents[n] < 1ULL << 32 && sizes[n] && sizes[n] <= 256 && steps[n] == 1;
    if (n) made.strides[n] = strides[n - 1], is_valid &= strides[n - 1] % 16 == 0 && strides[n - 1] < 1ULL << 40;
  }
  if (!is_valid || (swizzle && sizes[0] * item > made.swizzle)) return INVALID_VALUE;
  return swizzle && sizes[0] * item < made.swizzle ? NOT_SUPPORTED : (memcpy(box, &made, sizeof made), OK);
}

// Streams and events

API cuStreamCreate(Stream **stream, unsigned) { IN_CONTEXT; return *stream = fresh<Stream>(), OK; }
API cuStreamDestroy(Stream *stream) { return free(stream), OK; }
API cuCtxSynchronize() { IN_CONTEXT; return OK; }
API cuStreamSynchronize(Stream *) { IN_CONTEXT; return OK; }
API cuStreamWaitEvent(Stream *, f64 *, unsigned) { IN_CONTEXT; return OK; }
API cuEventCreate(f64 **event, unsigned) { IN_CONTEXT; return *event = fresh<f64>(), OK; }
API cuEventDestroy(f64 *event) { return free(event), OK; }
API cuEventQuery(f64 *) { return OK; }
API cuEventSynchronize(f64 *) { return OK; }
API cuEventElapsedTime(f32 *milliseconds, f64 *start, f64 *stop) { return *milliseconds = *stop - *start, OK; }
API cuEventRecord(f64 *event, Stream *) {
  IN_CONTEXT;
  i64 now[2];
  return clock_gettime(1, now), *event = now[0] * 1e3 + now[1] * 1e-6, OK;
}

// Kernels and graphs. A module is a library that was compiled with this folder's ptx.cuh.

API cuModuleLoad(void **module, const char *path) { IN_CONTEXT; return (*module = dlopen(path, 2)) ? OK : INVALID_IMAGE; }

API cuModuleUnload(void *module) { IN_CONTEXT; return dlclose(module) ? INVALID_VALUE : OK; }

API cuModuleGetFunction(Function **function, void *module, const char *name) {
  if (!dlsym(module, name)) return NOT_FOUND;
  *(*function = fresh<Function>()) = {(void (*)(i64 *, int))dlsym(module, name), (Machine **)dlsym(module, "machine"),
                                      *(int *)dlsym(module, "most_threads"), 48 << 10};
  return OK;
}

API cuFuncSetAttribute(Function *function, int attribute, int value) {
  return attribute == 8 && value <= card.shared_bytes ? function->most_shared = value, OK : INVALID_VALUE;
}

static bool multiply(const Gemm &);

static int issue(const Node &node, Stream *stream) {
  IN_CONTEXT;
  if (stream->captured) return stream->captured->add(node), OK;
  return (node.launch.function ? run_grid(node.launch) : multiply(node.gemm)) ? OK : LAUNCH_FAILED;
}

struct Attribute { int id; alignas(8) int value[16]; };
struct Configuration { u32 grid[3], block[3], shared_bytes; Stream *stream; Attribute *attributes; u32 count; };

API cuLaunchKernelEx(const Configuration *given, Function *function, void **parameters, void **) {
  const Configuration &x = *given;
  const bool is_early = x.count && x.attributes->id == 6 && x.attributes->value[0];
  const bool is_flat = x.grid[1] * x.grid[2] * x.block[1] * x.block[2] == 1 && x.grid[0] && x.block[0] % WARP == 0;
  if (!is_flat || (int)x.block[0] > function->most_threads || (int)x.shared_bytes > function->most_shared) return INVALID_VALUE;
  if (x.count != is_early || (is_early && card.capability < 90)) return NOT_SUPPORTED;
  return issue({{function, *(i64 **)parameters[0], *(int *)parameters[1], (int)x.grid[0], (int)x.block[0], (int)x.shared_bytes, is_early}}, x.stream);
}

API cuStreamBeginCapture(Stream *stream, int) { return stream->captured = fresh<Graph>(), OK; }
API cuStreamEndCapture(Stream *stream, Graph **graph) { return *graph = stream->captured, stream->captured = nullptr, OK; }
API cuGraphDestroy(Graph *graph) { return free(graph->items), free(graph), OK; }
API cuGraphExecDestroy(Graph *graph) { return cuGraphDestroy(graph); }

API cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, u64) {
  *executable = fresh<Graph>();
  for (const Node &node : *graph) (*executable)->add(node);
  return OK;
}

API cuGraphInstantiate(Graph **executable, Graph *graph, u64) { return cuGraphInstantiateWithFlags(executable, graph, 0); }

API cuGraphLaunch(Graph *graph, Stream *stream) {
  graph_launches++;
  for (const Node &node : *graph) if (const int status = issue(node, stream)) return status;
  return OK;
}

#include "blas.h"
