// Visiting a strided block in row-major order.
#pragma once

#include "base.h"

// The axes are listed innermost first.
typedef struct {
    Index rank, lengths[8], steps[8];
} Walk;

INLINE Index walk_size(const Walk *walk) {
    Index size = 1;
    UNROLL EACH_OF(axis, walk->rank) size *= walk->lengths[axis];
    return size;
}

INLINE Index walk_offset(const Walk *walk, Index index) {
    Index offset = 0;
    UNROLL EACH_OF(axis, walk->rank) {
        offset += (axis + 1 < walk->rank ? index % walk->lengths[axis] : index) * walk->steps[axis];
        index /= walk->lengths[axis];
    }
    return offset;
}
