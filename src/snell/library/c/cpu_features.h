// The extensions that this CPU has, and that its system lets programs use. They are named as in
// backends/cpu/features.py.

enum {
  HAS_AVX2 = 1 << 0, HAS_FMA3 = 1 << 1, HAS_F16C = 1 << 2, HAS_AVX_VNNI = 1 << 3,
  HAS_AVX512F = 1 << 4, HAS_AVX512CD = 1 << 5, HAS_AVX512BW = 1 << 6, HAS_AVX512DQ = 1 << 7,
  HAS_AVX512VL = 1 << 8, HAS_AVX512VNNI = 1 << 9, HAS_AVX512BF16 = 1 << 10,
  HAS_AMX_INT8 = 1 << 11, HAS_AMX_BF16 = 1 << 12,
  HAS_ASIMDDP = 1 << 13, HAS_BF16 = 1 << 14, HAS_I8MM = 1 << 15,
};

#define IF_BIT(word, bit, feature) ((word) >> (bit) & 1 ? (feature) : 0)

#if defined(__x86_64__)
typedef struct { u32 a, b, c, d; } Leaf;

static Leaf cpuid(u32 leaf, u32 part) {
  Leaf x;
  __asm__("cpuid" : "=a"(x.a), "=b"(x.b), "=c"(x.c), "=d"(x.d) : "a"(leaf), "c"(part));
  return x;
}

// Linux ends a process that touches AMX's tiles without having asked for room to save them.
static int may_use_tiles(void) {
#ifdef __linux__
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return !syscall(ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA);
#else
  return 0;
#endif
}

static u32 cpu_features(u32 wanted) {
  enum { VECTORS = 0x6, WIDE_VECTORS = 0xe6, TILES = 0x60000 };  // state that the system saves
  Leaf basic = cpuid(1, 0);
  if (cpuid(0, 0).a < 7 || !(basic.c >> 27 & 1)) return 0;  // the system doesn't say what it saves
  u32 saved, upper;
  __asm__("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  Leaf more = cpuid(7, 0), most = more.a >= 1 ? cpuid(7, 1) : (Leaf){0};
  u32 found = 0;
  if ((saved & VECTORS) == VECTORS)
    found |= IF_BIT(more.b, 5, HAS_AVX2) | IF_BIT(basic.c, 12, HAS_FMA3) |
             IF_BIT(basic.c, 29, HAS_F16C) | IF_BIT(most.a, 4, HAS_AVX_VNNI);
  if ((saved & WIDE_VECTORS) == WIDE_VECTORS)
    found |= IF_BIT(more.b, 16, HAS_AVX512F) | IF_BIT(more.b, 17, HAS_AVX512DQ) |
             IF_BIT(more.b, 28, HAS_AVX512CD) | IF_BIT(more.b, 30, HAS_AVX512BW) |
             IF_BIT(more.b, 31, HAS_AVX512VL) | IF_BIT(more.c, 11, HAS_AVX512VNNI) |
             IF_BIT(most.a, 5, HAS_AVX512BF16);
  if (wanted & HAS_AMX_INT8 && (saved & TILES) == TILES && may_use_tiles())
    found |= IF_BIT(more.d, 25, HAS_AMX_INT8) | IF_BIT(more.d, 22, HAS_AMX_BF16);
  return found;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static u32 cpu_features(u32 wanted) {
  u64 first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return IF_BIT(first, 20, HAS_ASIMDDP) | IF_BIT(second, 13, HAS_I8MM) | IF_BIT(second, 14, HAS_BF16);
}

#elif defined(__aarch64__) && defined(__APPLE__)
static u32 if_listed(const char *name, u32 feature) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, 0, 0) && value ? feature : 0;
}

static u32 cpu_features(u32 wanted) {
  return if_listed("hw.optional.arm.FEAT_DotProd", HAS_ASIMDDP) |
         if_listed("hw.optional.arm.FEAT_BF16", HAS_BF16) |
         if_listed("hw.optional.arm.FEAT_I8MM", HAS_I8MM);
}

#elif defined(__aarch64__) && defined(_WIN32)
static u32 cpu_features(u32 wanted) {
  enum { PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43 };
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) ? HAS_ASIMDDP : 0;
}

#else
static u32 cpu_features(u32 wanted) { return 0; }
#endif
