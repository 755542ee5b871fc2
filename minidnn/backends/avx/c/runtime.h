// What Python hands to C: a plan of stages, tasks and kernel calls. cffi parses this file, so it
// has no preprocessor lines; api.h includes it.

// The share of a call's work that one invocation does. Batched pointers start at its first sample.
typedef struct {
    int first_sample, samples;
    int part, parts;
    int fresh; // The task's first pass: sums over samples start here instead of growing.
} Job;

typedef void (*Kernel)(const void *arguments, const Job *job);

// How one pointer in a kernel's arguments is found, in bytes from bases[base].
typedef struct {
    int field, base;
    ptrdiff_t offset, per_sample, per_group, per_thread;
} Pointer;

typedef struct {
    Kernel kernel;
    const void *arguments;
    const Pointer *pointers;
    int argument_bytes, pointer_count;
} Call;

// Takes one group of samples through a run of calls, `pass` samples at a time.
typedef struct {
    int first_call, calls;
    int group, first_sample, samples, pass;
    int part, parts;
} Task;

// Tasks that may run in any order, and on several threads if they are worth it.
typedef struct {
    int first_task, tasks, worth_sharing;
} Stage;

typedef struct {
    const Call *calls;
    const Task *tasks;
    const Stage *stages;
    char **bases;
    int call_count;
    int flush_denormals;
    double *seconds; // If set, (threads, calls): grows by the time that each call takes.
} Plan;

typedef struct {
    const char *name;
    Kernel kernel;
} NamedKernel;

// The kernels, compiled for one instruction set. The list ends with a null name.
typedef struct {
    const char *name;
    int lanes;
    const NamedKernel *kernels;
} Variant;

// The variants that this CPU can run, and then NULL.
const Variant *minidnn_variant(int index);
const Variant *minidnn_float64(void);
void minidnn_run(const Plan *plan, int first_stage, int stop_stage, int threads);
