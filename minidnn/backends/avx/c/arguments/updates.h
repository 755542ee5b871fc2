// Writes to findings[slot] the sum of squares (or 0 unless `measures`), or NaN if any is not
// finite.
typedef struct {
    const float *values;
    double *findings;
    ptrdiff_t size, stride;
    int slots, measures;
} InspectArguments;

typedef struct {
    const double *findings;
    int *health;
    float *factor;
    int slots;
    float clip_norm;
} GuardArguments;

typedef enum {
    RULE_SGD,
    RULE_NESTEROV,
    RULE_ADAM,
    RULE_ADAMW,
    RULE_ADAMAX,
    RULE_ADAGRAD,
    RULE_RMSPROP
} Rule;

typedef struct {
    const float *gradients, *factor, *rates;
    float *weights, *first, *second;
    int *health;
    Rule rule;
    ptrdiff_t size;
    double first_decay, second_decay;
    float eps, weight_decay, clip_value;
} UpdateArguments;

typedef struct {
    const float *value;
    float *running;
    const int *health;
    int size;
    float keep, take;
} BlendArguments;

typedef struct {
    const float *scores;
    double *totals;
    const int *health;
    int rows;
} TallyArguments;
