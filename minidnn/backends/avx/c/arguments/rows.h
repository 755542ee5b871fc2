// Takes each sample from a data set. Without `rows`, the samples are floats, and in order.
typedef struct {
    const void *source;
    const int64_t *rows; // The bytes in an element of `source`, and then each sample's row.
    float *y;
    ptrdiff_t size;
} TakeRowsArguments;
