// What Python hands to C: a plan of stages, tasks and kernel calls. cffi parses this file, so it
// has no preprocessor lines; api.h includes it.

typedef struct {
    uintptr_t next, stop;
} Span;

// The memory of the samples that a thread expects to take next. Kernels that are bound by
// arithmetic fetch it as they go, so that the others find it in cache.
typedef struct {
    Span *next, *stop;
    Span spans[16];
} Forecast;

// The share of a call's work that one invocation does. Batched pointers start at its first sample.
typedef struct {
    int first_sample, samples;
    int part, parts;
    int fresh; // The task's first pass: sums over samples start here instead of growing.
    Forecast *forecast;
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
    double *seconds;      // If set, (threads, calls): grows by the time that each call takes.
    double *task_seconds; // If set, is given each task's time.
} Plan;

enum { STOPPED, OVERFLOWED, COMPLETED_STEPS }; // Cells of `health`, as in ops.py.

// The variants that this CPU could run, with spaces between them. Not all need have been built.
const char *minidnn_variants(void);
void minidnn_run(const Plan *plan, int first_stage, int stop_stage, int threads);
// Runs training steps, each with its own `base_count` of `bases`, until `health` says that one has
// diverged. Returns how many it ran.
int minidnn_run_many(const Plan *plan, int first_stage, int stop_stage, int threads, char **bases,
                     int base_count, int steps, const int *health);
