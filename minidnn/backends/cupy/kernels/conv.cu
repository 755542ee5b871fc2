// Convolution and its two gradients, as matrix products whose left matrix is never stored.
//
// A site is a sample and a position in it. A tap is a place in the kernel and a channel.
//
//   pass          rows          depth         left               right    result
//   FORWARD       output sites  taps          x at (site, tap)   weights  y
//   GRAD_DATA     input sites   taps          dy at (site, tap)  weights  dx
//   GRAD_WEIGHTS  taps          output sites  x at (site, tap)   dy       dweights
//
// One more row in GRAD_WEIGHTS, of ones, gives dbias. Each group is a product of its own, and the
// result has their columns side by side. blockIdx.y picks a chunk of the depth: if there are
// several, each writes a whole result, and `conv_join` adds them up.

#include "common.cuh"
#include "activations.cuh"

enum Pass { FORWARD, GRAD_DATA, GRAD_WEIGHTS };

struct Geometry {
    int rows, columns, depth, groups, chunk;
    Divisor channels; // Of one group of the left array.
    struct {
        Divisor sites, taps, stride;
        int dilation, before, length; // `length` is the left array's.
    } axes[3];
};

// The sum of a site's and a tap's `at` is a position. `index` is the sample, or the channel.
struct alignas(16) Place {
    int index, at[3];
};
constexpr int NOWHERE = -1, ONES = -2;

template <Pass PASS> struct Product {
    const Geometry &geometry;
    const float *left_array, *right_array;
    int group;

    __device__ Place site(int number) const {
        Place place;
#pragma unroll
        for (int i = 2; i >= 0; i--) {
            const auto &axis = geometry.axes[i];
            const int at = axis.sites.peel(number);
            place.at[i] =
                PASS == GRAD_DATA ? at + axis.before : at * axis.stride.value - axis.before;
        }
        place.index = number;
        return place;
    }

    __device__ Place tap(int number) const {
        Place place;
        place.index = group * geometry.channels.value + geometry.channels.peel(number);
#pragma unroll
        for (int i = 2; i >= 0; i--) {
            const int reach = geometry.axes[i].taps.peel(number) * geometry.axes[i].dilation;
            place.at[i] = PASS == GRAD_DATA ? -reach : reach;
        }
        if (number > 0)
            place.index = ONES;
        return place;
    }

    __device__ Place row(int number) const {
        if (number >= geometry.rows)
            return {NOWHERE, {}};
        return PASS == GRAD_WEIGHTS ? tap(number) : site(number);
    }

    __device__ Place step(int number) const {
        if (number >= geometry.depth)
            return {NOWHERE, {}};
        return PASS == GRAD_WEIGHTS ? site(number) : tap(number);
    }

    __device__ float left(Place row, Place step) const {
        const Place site = PASS == GRAD_WEIGHTS ? step : row;
        const Place tap = PASS == GRAD_WEIGHTS ? row : step;
        bool inside = site.index >= 0 && tap.index >= 0;
        unsigned position = site.index;
#pragma unroll
        for (int i = 0; i < 3; i++) {
            int at = site.at[i] + tap.at[i];
            if (PASS == GRAD_DATA && at > 0)
                inside &= geometry.axes[i].stride.peel(at) == 0;
            inside &= unsigned(at) < unsigned(geometry.axes[i].length);
            position = position * geometry.axes[i].length + at;
        }
        if (inside)
            return left_array[position * (geometry.groups * geometry.channels.value) + tap.index];
        return PASS == GRAD_WEIGHTS && tap.index == ONES && site.index >= 0 ? 1 : 0;
    }

    __device__ float right(int step, int column) const {
        if (step >= geometry.depth || column >= geometry.columns)
            return 0;
        if (PASS != GRAD_DATA)
            return right_array[(step * geometry.groups + group) * geometry.columns + column];
        const int filter = geometry.channels.peel(step);
        const int weight_row = step * geometry.columns + column;
        return right_array[(weight_row * geometry.groups + group) * geometry.channels.value +
                           filter];
    }
};

// Where sums go, and the bias and activation that they get on the way.
struct Epilogue {
    float *result, *last_row;
    const float *bias;
    int function;
    float a, b;

    __device__ void store(int rows, int width, int row, int column, float sum) const {
        const float value = activate(function, bias ? sum + bias[column] : sum, a, b);
        if (last_row && row == rows - 1)
            last_row[column] = value;
        else
            result[(blockIdx.y * rows + row) * width + column] = value;
    }
};

constexpr int TILE_THREADS = 128, TILE_ROWS = 64, TILE_DEPTH = 16;
constexpr int THREAD_ROWS = 4, THREADS_ACROSS = TILE_THREADS * THREAD_ROWS / TILE_ROWS;
// Spreads a column over the banks of shared memory, and keeps rows aligned for vector loads.
constexpr int SKEW = 4;

// A thread's share of a TILE_DEPTH x WIDTH slab. Neighbouring threads read neighbouring memory.
template <int WIDTH, bool DEPTH_IS_CONTIGUOUS> struct Share {
    static constexpr int COUNT = WIDTH * TILE_DEPTH / TILE_THREADS;
    float values[COUNT];

    __device__ static int step(int i) {
        return DEPTH_IS_CONTIGUOUS ? threadIdx.x % TILE_DEPTH
                                   : threadIdx.x / WIDTH + i * (TILE_THREADS / WIDTH);
    }
    __device__ static int across(int i) {
        return DEPTH_IS_CONTIGUOUS ? threadIdx.x / TILE_DEPTH + i * (TILE_THREADS / TILE_DEPTH)
                                   : threadIdx.x % WIDTH;
    }
    template <class Read> __device__ void fetch(Read read) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = read(step(i), across(i));
    }
    __device__ void put(float (&slab)[TILE_DEPTH][WIDTH + SKEW]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            slab[step(i)][across(i)] = values[i];
    }
};

// A block computes TILE_ROWS x COLUMNS results, and each thread a part of them in registers.
template <Pass PASS, int COLUMNS>
__global__ void __launch_bounds__(TILE_THREADS)
    conv_tiled(Geometry geometry, const float *left, const float *right, float *result,
               float *last_row, const float *bias, int function, float a, float b) {
    constexpr int THREAD_COLUMNS = COLUMNS / THREADS_ACROSS;
    __shared__ Place rows[TILE_ROWS];
    alignas(16) __shared__ float left_slab[TILE_DEPTH][TILE_ROWS + SKEW];
    alignas(16) __shared__ float right_slab[TILE_DEPTH][COLUMNS + SKEW];
    alignas(16) __shared__ float tile[TILE_ROWS][COLUMNS + SKEW];

    const int row_tiles = (geometry.rows - 1) / TILE_ROWS + 1;
    const int column_tiles = (geometry.columns - 1) / COLUMNS + 1;
    const int first_row = blockIdx.x % row_tiles * TILE_ROWS;
    const int first_column = blockIdx.x / row_tiles % column_tiles * COLUMNS;
    const int group = blockIdx.x / row_tiles / column_tiles;
    const Product<PASS> product{geometry, left, right, group};
    if (threadIdx.x < TILE_ROWS)
        rows[threadIdx.x] = product.row(first_row + threadIdx.x);
    __syncthreads();

    Share<TILE_ROWS, PASS != GRAD_WEIGHTS> left_share;
    Share<COLUMNS, PASS == GRAD_DATA> right_share;
    const int own_row = threadIdx.x / THREADS_ACROSS * THREAD_ROWS;
    const int own_column = threadIdx.x % THREADS_ACROSS * THREAD_COLUMNS;
    float sums[THREAD_ROWS][THREAD_COLUMNS] = {};

    // Each turn fetches one slab from global memory while it multiplies the slab before.
    const int begin = blockIdx.y * geometry.chunk;
    const int end = begin + min(geometry.chunk, geometry.depth - begin);
    for (int next = begin;; next += TILE_DEPTH) {
        if (next < end) {
            left_share.fetch(
                [&](int k, int i) { return product.left(rows[i], product.step(next + k)); });
            right_share.fetch(
                [&](int k, int j) { return product.right(next + k, first_column + j); });
        }
        if (next > begin) {
#pragma unroll
            for (int k = 0; k < TILE_DEPTH; k++)
#pragma unroll
                for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
                    for (int j = 0; j < THREAD_COLUMNS; j++)
                        sums[i][j] += left_slab[k][own_row + i] * right_slab[k][own_column + j];
        }
        if (next >= end)
            break;
        __syncthreads(); // All have read the old slabs.
        left_share.put(left_slab);
        right_share.put(right_slab);
        __syncthreads(); // All have written the new slabs.
    }

    // Going through shared memory coalesces the stores, and needs one copy of the activations.
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; j++)
            tile[own_row + i][own_column + j] = sums[i][j];
    __syncthreads();
    const Epilogue epilogue{result, last_row, bias, function, a, b};
    const int j = threadIdx.x % COLUMNS, height = min(TILE_ROWS, geometry.rows - first_row);
    if (first_column + j >= geometry.columns)
        return;
#pragma unroll 1
    for (int i = threadIdx.x / COLUMNS; i < height; i += TILE_THREADS / COLUMNS)
        epilogue.store(geometry.rows, geometry.groups * geometry.columns, first_row + i,
                       group * geometry.columns + first_column + j, tile[i][j]);
}

// A thread per result, for groups too narrow to fill a tile, as in depthwise convolution.
template <Pass PASS>
__global__ void conv_direct(Geometry geometry, const float *left, const float *right, float *result,
                            float *last_row, const float *bias, int function, float a, float b) {
    const int width = geometry.groups * geometry.columns;
    const int row = thread_index() / width, column = thread_index() % width;
    if (row >= geometry.rows)
        return;
    const Product<PASS> product{geometry, left, right, column / geometry.columns};
    const Place place = product.row(row);
    const int begin = blockIdx.y * geometry.chunk;
    const int end = begin + min(geometry.chunk, geometry.depth - begin);
    float sum = 0;
    for (int k = begin; k < end; k++)
        sum += product.left(place, product.step(k)) * product.right(k, column % geometry.columns);
    Epilogue{result, last_row, bias, function, a, b}.store(geometry.rows, width, row, column, sum);
}

__global__ void conv_join(int rows, int width, int chunks, const float *partial, float *result,
                          float *last_row, const float *bias, int function, float a, float b) {
    const int i = thread_index();
    if (i >= rows * width)
        return;
    float sum = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < chunks; chunk++)
        sum += partial[chunk * rows * width + i];
    Epilogue{result, last_row, bias, function, a, b}.store(rows, width, i / width, i % width, sum);
}
