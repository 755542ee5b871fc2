typedef struct {
    const float *x, *dy;
    float *dweights;
    const int *indices, *steps;
    const int *corners, *origins; // Each window's first cell, and where that reads x. Ascending.
    void *scratch;
    int cells[4], shifts[4]; // The same for its four cells, relative to the first.
    int depth, filters, windows, block;
    ptrdiff_t in_stride;
} QuadArguments;
