typedef struct {
    const float *x, *dy;
    float *dweights;
    const int *steps;
    Rows rows;
    int depth, columns, groups, group_inputs;
} ConvGradArguments;
