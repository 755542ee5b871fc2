// What every kernel file uses.
#pragma once

#include "api.h"
#include "simd.h"

// KERNEL(name, Type) { ... } defines a kernel whose body sees `const Type *a` and `job`. The
// arguments are copied, so that the compiler knows that no store can change them.
#define KERNEL(name, Type)                                                                         \
    INLINE void name##_body(const Type *a, const Job *job);                                        \
    static void name##_kernel(const void *arguments, const Job *job) {                             \
        Type copy;                                                                                 \
        memcpy(&copy, arguments, sizeof copy);                                                     \
        name##_body(&copy, job);                                                                   \
    }                                                                                              \
    INLINE void name##_body(const Type *a, __attribute__((unused)) const Job *job)
#define NAMED(name) {#name, name##_kernel}

typedef struct {
    ptrdiff_t start, stop;
} Range;

INLINE ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
INLINE void zero(real *to, ptrdiff_t count) { memset(to, 0, (size_t)count * sizeof(real)); }
INLINE void copy(real *to, const real *from, ptrdiff_t count) {
    memcpy(to, from, (size_t)count * sizeof(real));
}

// Share `part` of `parts` of [0, count), cut at multiples of `unit`.
INLINE Range share_of(int part, int parts, ptrdiff_t count, ptrdiff_t unit) {
    if (parts == 1)
        return (Range){0, count};
    ptrdiff_t units = divide_up(count, unit);
    return (Range){least(units * part / parts * unit, count),
                   least(units * (part + 1) / parts * unit, count)};
}

INLINE Range share(const Job *job, ptrdiff_t count, ptrdiff_t unit) {
    return share_of(job->part, job->parts, count, unit);
}

// The epilogue for one vector at offset `at` of y, with `count` real lanes.
INLINE vec finished(const Epilogue *epilogue, vec v, ptrdiff_t at, ptrdiff_t count) {
    if (epilogue->addend)
        v += load_part((const real *)epilogue->addend + at, count);
    if (epilogue->gate)
        v = where(~(load_part((const real *)epilogue->gate + at, count) <= 0), v);
    if (epilogue->clamps)
        v = at_most(at_least(v, splat(epilogue->low)), splat(epilogue->high));
    return v;
}
