// Winograd's transforms on 6x6 tiles, at the points 0, +-NEAR, +-FAR and infinity.
//
// A kernel of 3 gives 4x4 outputs per tile, and a kernel of 5 gives 2x2. With E_n the matrix that
// evaluates a polynomial of n coefficients at the points, and S their scales:
//     y = E_m' [(S E_k w E_k' S) * (B x B')] E_m
//     dw = E_k' S [(B x B') * (E_m dy E_m')] S E_k
#pragma once

#include "tile.h"

enum { SPAN = 6, PLANES = SPAN * SPAN };

typedef vec Square[SPAN][SPAN];
#define EACH_SQUARE(n, i, j) UNROLL for (int i = 0; i < n; i++) UNROLL for (int j = 0; j < n; j++)

// Exact in binary, and several times more accurate than the usual 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define NEAR_SCALE (1 / (2.0 * NEAR2 * (NEAR2 - FAR2)))
#define FAR_SCALE (1 / (2.0 * FAR2 * (FAR2 - NEAR2)))

static const float NEAR_POWERS[] = {1, NEAR, NEAR2, NEAR2 * NEAR, NEAR2 * NEAR2};
static const float FAR_POWERS[] = {1, FAR, FAR2, FAR2 * FAR, FAR2 * FAR2};
static const double POINT_SCALES[SPAN] = {
    1.0 / (NEAR2 * FAR2), NEAR_SCALE, NEAR_SCALE, FAR_SCALE, FAR_SCALE, 1};

INLINE float scale_at(int i, int j) { return (float)(POINT_SCALES[i] * POINT_SCALES[j]); }

// B. A point's row is the polynomial that vanishes at all the other points.
INLINE void transform_line(const vec d[SPAN], vec out[SPAN]) {
    vec near_even = d[4] - FAR2 * d[2], near_odd = d[3] - FAR2 * d[1];
    vec far_even = d[4] - NEAR2 * d[2], far_odd = d[3] - NEAR2 * d[1];
    out[0] = NEAR2 * FAR2 * d[0] + (d[4] - (NEAR2 + FAR2) * d[2]);
    out[1] = near_even + NEAR * near_odd;
    out[2] = near_even - NEAR * near_odd;
    out[3] = far_even + FAR * far_odd;
    out[4] = far_even - FAR * far_odd;
    out[5] = NEAR2 * FAR2 * d[1] + (d[5] - (NEAR2 + FAR2) * d[3]);
}

// E_n. The odd powers are summed with one factor of the point left out.
INLINE void evaluate(int n, const vec *c, vec out[SPAN]) {
    vec near[2] = {c[0], c[1]}, far[2] = {c[0], c[1]};
    UNROLL for (int power = 2; power < n; power++) {
        near[power % 2] += NEAR_POWERS[power & ~1] * c[power];
        far[power % 2] += FAR_POWERS[power & ~1] * c[power];
    }
    out[0] = c[0];
    out[1] = near[0] + NEAR * near[1];
    out[2] = near[0] - NEAR * near[1];
    out[3] = far[0] + FAR * far[1];
    out[4] = far[0] - FAR * far[1];
    out[5] = c[n - 1];
}

// The transpose of E_n.
INLINE void combine(int n, const vec m[SPAN], vec *out) {
    vec near[2] = {m[1] + m[2], m[1] - m[2]}, far[2] = {m[3] + m[4], m[3] - m[4]};
    UNROLL for (int power = 0; power < n; power++) {
        vec sum = NEAR_POWERS[power] * near[power % 2];
        if (power == 0 || power == n - 1)
            sum += m[power ? 5 : 0];
        out[power] = sum + FAR_POWERS[power] * far[power % 2];
    }
}

// B x B' of one vector of channels, into 36 planes that lie `plane` apart.
INLINE void transform_input(const float *x, ptrdiff_t pixel, ptrdiff_t row, float *to,
                            ptrdiff_t plane) {
    Square half;
    for (int i = 0; i < SPAN; i++, x += row) {
        vec line[SPAN];
        UNROLL for (int j = 0; j < SPAN; j++) line[j] = load(x + j * pixel);
        transform_line(line, half[i]);
    }
    for (int j = 0; j < SPAN; j++, to += plane) {
        vec line[SPAN], out[SPAN];
        UNROLL for (int i = 0; i < SPAN; i++) line[i] = half[i][j];
        transform_line(line, out);
        UNROLL for (int i = 0; i < SPAN; i++) store(to + i * SPAN * plane, out[i]);
    }
}

// E_n c E_n', with the points' scales if `scaled`.
INLINE void evaluate_square(int n, bool scaled, Square c, float *to, ptrdiff_t plane) {
    Square half;
    UNROLL for (int i = 0; i < n; i++) evaluate(n, c[i], half[i]);
    for (int j = 0; j < SPAN; j++, to += plane) {
        vec line[SPAN], out[SPAN];
        UNROLL for (int i = 0; i < n; i++) line[i] = half[i][j];
        evaluate(n, line, out);
        UNROLL for (int i = 0; i < SPAN; i++) {
            store(to + i * SPAN * plane, scaled ? out[i] * scale_at(i, j) : out[i]);
        }
    }
}

// E_n' m E_n, likewise, from planes that lie a panel apart.
INLINE void combine_square(int n, bool scaled, const float *m, Square out) {
    Square half;
    UNROLL for (int j = 0; j < SPAN; j++) {
        vec line[SPAN];
        UNROLL for (int i = 0; i < SPAN; i++) {
            line[i] = load(m + (i * SPAN + j) * PANEL);
            if (scaled)
                line[i] *= scale_at(i, j);
        }
        combine(n, line, half[j]);
    }
    UNROLL for (int i = 0; i < n; i++) {
        vec line[SPAN];
        UNROLL for (int j = 0; j < SPAN; j++) line[j] = half[j][i];
        combine(n, line, out[i]);
    }
}
