// A filter is `rows` rows of `row_length` weights, each row padded to whole runs.
typedef struct {
    const float *source;
    float *target;
    int rows, row_length, filters, copies;
} SparseLayoutArguments;

typedef struct {
    const float *dy, *source; // x for the weight gradient; the filters for the data gradient.
    float *target;
    const int *indices;
    const int *origins; // Where each convolution output's window starts in the padded input.
    const int *runs;    // Where each run of a filter lies within a window.
    void *scratch;
    int run_count, filters, windows, pixels;
    ptrdiff_t in_stride;
} SparseArguments;
