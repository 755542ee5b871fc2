typedef struct {
    const float *packed;
    float *transformed;
    int kernel, inputs, columns;
} WinogradPackArguments;

typedef struct {
    const float *x, *packed, *transformed, *bias;
    float *y, *scratch;
    Rows rows; // One row for each tile.
    Epilogue epilogue;
    int kernel, inputs, columns, in_width, out_width;
    int block; // Tiles transformed at once.
} WinogradArguments;

typedef struct {
    const float *x, *dy;
    float *dweights, *scratch;
    Rows rows;
    int kernel, inputs, columns, in_width, out_width, block;
} WinogradGradArguments;
