// Sums and batch normalisation. A sum over the rows of a matrix takes two kernels. In the first,
// thread (part, column) adds rows part, part + parts and so on, which is coalesced for any number
// of columns. In the second, a warp adds the parts of one column.

#include "common.cuh"

struct Split {
    int rows, columns, parts;

    __device__ int part() const { return thread_index() / columns; }
    __device__ int column() const { return thread_index() % columns; }
    __device__ int rows_in(int part) const { return (rows - 1 - part) / parts + 1; }

    // The sum of term(row) over this thread's rows.
    template <class Term> __device__ float own_sum(Term term) const {
        float sum = 0;
        for (int row = part(); row < rows; row += parts)
            sum += term(row);
        return sum;
    }

    // The sum of term(part, its place among the partial sums) over this warp's column.
    template <class Term> __device__ float joint_sum(Term term) const {
        float sum = 0;
        for (int part = lane(); part < parts; part += WARP)
            sum += term(part, part * columns + warp_index());
        return warp_sum(sum);
    }
};

__global__ void sum_parts(Split split, Walk summed, Walk kept, const float *x, float *partial) {
    if (split.part() >= split.parts)
        return;
    const float *column = x + kept(split.column());
    partial[thread_index()] = split.own_sum([&](int row) { return column[summed(row)]; });
}

__global__ void sum_join(Split split, const float *partial, float *y) {
    if (warp_index() >= split.columns)
        return;
    const float sum = split.joint_sum([&](int, int at) { return partial[at]; });
    if (lane() == 0)
        y[warp_index()] = sum;
}

__global__ void max_parts(Split split, Walk reduced, Walk kept, const float *x, float *partial) {
    if (split.part() >= split.parts)
        return;
    const float *column = x + kept(split.column());
    float largest = -infinity();
    for (int row = split.part(); row < split.rows; row += split.parts)
        largest = maximum(largest, column[reduced(row)]);
    partial[thread_index()] = largest;
}

// A thread for each element of y, which is (count, m, n). Neighbours read neighbours in b.
__global__ void matmul(int size, Divisor m, int k, Divisor n, const float *a, const float *b,
                       float *y) {
    int row = thread_index();
    if (row >= size)
        return;
    const int column = n.peel(row);
    int matrix = row;
    m.peel(matrix);
    float sum = 0;
    for (int at = 0; at < k; at++)
        sum += a[row * k + at] * b[(matrix * k + at) * n.value + column];
    y[thread_index()] = sum;
}

// Values are measured from the first row, and spreads from each part's own mean, so that
// nothing is lost far from zero.
__global__ void moments_parts(Split split, const float *x, float *means, float *spreads) {
    if (split.part() >= split.parts)
        return;
    const float *column = x + split.column();
    const auto value = [&](int row) { return column[row * split.columns] - column[0]; };
    const float mean = split.own_sum(value) / split.rows_in(split.part());
    means[thread_index()] = mean;
    spreads[thread_index()] =
        split.own_sum([&](int row) { return (value(row) - mean) * (value(row) - mean); });
}

__global__ void moments_join(Split split, const float *x, const float *means, const float *spreads,
                             float *mean, float *variance) {
    const int column = warp_index();
    if (column >= split.columns)
        return;
    const float sum =
        split.joint_sum([&](int part, int at) { return means[at] * split.rows_in(part); });
    const float centre = sum / split.rows;
    const float spread = split.joint_sum([&](int part, int at) {
        return spreads[at] + split.rows_in(part) * (means[at] - centre) * (means[at] - centre);
    });
    if (lane() == 0) {
        mean[column] = x[column] + centre;
        variance[column] = spread / split.rows;
    }
}

__global__ void normalise(int count, Divisor channels, float eps, const float *x, const float *mean,
                          const float *variance, const float *scale, const float *shift, float *y) {
    const int i = thread_index();
    if (i >= count)
        return;
    const int c = channels.remainder(i);
    y[i] = (x[i] - mean[c]) * rsqrtf(variance[c] + eps) * scale[c] + shift[c];
}

__global__ void norm_grad_parts(Split split, float eps, const float *x, const float *mean,
                                const float *variance, const float *dy, float *dscale_parts,
                                float *dshift_parts) {
    if (split.part() >= split.parts)
        return;
    const int c = split.column();
    float dscale = 0, dshift = 0;
    for (int row = split.part(); row < split.rows; row += split.parts) {
        const int i = row * split.columns + c;
        dscale += dy[i] * (x[i] - mean[c]);
        dshift += dy[i];
    }
    dscale_parts[thread_index()] = dscale * rsqrtf(variance[c] + eps);
    dshift_parts[thread_index()] = dshift;
}

__global__ void norm_grad_data(int count, Divisor channels, float rows, float eps, const float *x,
                               const float *mean, const float *variance, const float *scale,
                               const float *dy, const float *dscale, const float *dshift,
                               float *dx) {
    const int i = thread_index();
    if (i >= count)
        return;
    const int c = channels.remainder(i);
    const float inverse = rsqrtf(variance[c] + eps);
    float gradient = dy[i];
    if (dscale)
        gradient -= (dshift[c] + (x[i] - mean[c]) * inverse * dscale[c]) / rows;
    dx[i] = gradient * (scale[c] * inverse);
}
