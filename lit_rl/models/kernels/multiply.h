// A matrix product for operands that need no rearranging.

#pragma once

#include "vectors.h"

// Memory to fetch into the cache while a product runs, `pace` bytes for every 12 products of vectors.
struct Prefetch {
    const char *next = nullptr;
    int64_t pace = 0;
};

// A panel of the product, in tiles whose sums and operands just fit AVX2's 16 registers.
template <int ROWS, int VECTORS, bool PREFETCH>
void multiply_panel(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, bool add, Prefetch &ahead) {
    for (int64_t first = 0; first < rows; first += ROWS) {
        Vector sums[ROWS][VECTORS] = {};
        const float *lefts[ROWS];
        for (int i = 0; i < ROWS; i++) lefts[i] = left[least(first + i, rows - 1)];
        const int64_t pace = ahead.pace * ROWS * VECTORS / 12;
#pragma GCC unroll 4
        for (int64_t k = 0; k < depth; k++) {
            if (PREFETCH) __builtin_prefetch(ahead.next + k * pace, 0, 2);
            for (int i = 0; i < ROWS; i++)
                for (int j = 0; j < VECTORS; j++)
                    sums[i][j] += lefts[i][k * left.column_stride] * ((Vector *)right[k])[j];
        }
        ahead.next += depth * pace;
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < VECTORS && first + i < rows; j++) {
                Vector &total = ((Vector *)out[first + i])[j];
                total = add ? total + sums[i][j] : sums[i][j];
            }
    }
}

// Two vectors, or all that remain if they are one or three, since a single vector is slow.
inline int64_t panel_width(int64_t remaining) { return remaining <= 3 * LANES ? remaining : 2 * LANES; }

// `[rows, depth]` times `[depth, columns]`. Only `left` may be transposed, and `columns` is a multiple of `LANES`.
template <bool PREFETCH = false>
void multiply(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns, bool add = false,
              Prefetch *ahead = nullptr) {
    Prefetch none;
    for (int64_t j = 0, width; j < columns; j += width) {
        width = panel_width(columns - j);
        auto panel = width == 3 * LANES   ? multiply_panel<4, 3, PREFETCH>
                     : width == 2 * LANES ? multiply_panel<6, 2, PREFETCH>
                                          : multiply_panel<6, 1, PREFETCH>;
        panel(out.from(0, j), left, right.from(0, j), rows, depth, add, ahead ? *ahead : none);
    }
}
