// The tables that describe one build, which `description.py` writes.

enum { OF_WEIGHTS, OF_STATE, OF_PORT };

typedef struct { i64 slot, kind, number; } Binding;  // for a weight, the number is its offset
typedef struct { i64 nbytes, first; } State;  // its first value's offset, or NONE for zeros
typedef struct { const char *name; i64 least, most; } Dim;
typedef struct { i64 slack; const char *message; } Guard;  // a formula that may not be negative
typedef struct { const char *name; i64 nbytes; } Port;     // that is a formula too
typedef struct {
  i64 fault, launch, size, check;  // as in blames.py
  const char *lines;
} Blame;

typedef struct {
  const i64 *plan;
  const i32 *kernels;  // the place in an instruction set's list of each that the plan numbers
  const Binding *bindings;
  const Blame *blames;
  const u8 *are_staged;  // for each port: whether kernels read past its end, so it needs slack
  i64 binding_count, blame_count;
} Bucket;

typedef struct {
  const i64 *formulas, *ranges;
  const Dim *dims;
  const Guard *guards;
  const Port *ports;  // inputs, then outputs
  const Bucket *buckets;
  i64 dim_count, guard_count, input_count, port_count, bucket_count;
  i64 first_bucket;  // counted through all entries
} Entry;

typedef struct {
  const char *name;
  u32 needs;
  const Kernel *kernels;
  i64 scratch_bytes;  // for each thread
} InstructionSet;

typedef struct {
  const char *header;  // with which its weights start
  const Entry *entries;
  const State *states;
  const InstructionSet *sets;  // best first
  i64 weight_bytes, entry_count, bucket_count, state_count, set_count;
} Model;
