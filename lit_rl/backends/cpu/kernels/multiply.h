// A matrix product for operands that need no rearranging, which fetches the next one's memory as it goes.

#pragma once

#include "pairs.h"

// Memory to fetch into the cache while a product runs, `pace` bytes for every 12 products of vectors.
struct Prefetch {
    const char *next = nullptr;
    int64_t pace = 0;
};

// A panel of the product, in tiles whose sums and operands fit the registers.
template <class T, int ROWS, int VECTORS>
void multiply_panel(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, Prefetch &ahead) {
    for (int64_t first = 0; first < rows; first += ROWS) {
        Vector sums[ROWS][VECTORS] = {};
        const float *lefts[ROWS];
        for (int i = 0; i < ROWS; i++) lefts[i] = left[least(first + i, rows - 1)];
        const int64_t pace = ahead.pace * ROWS * VECTORS / 12;
#pragma GCC unroll 4
        for (int64_t k = 0, term = 0; k < depth; k++, term += left.column_stride) {
            asm("" : "+r"(term)); // or g++ makes a second loop for a stride of 1, and keeps the sums of both in memory
            __builtin_prefetch(ahead.next + k * pace, 0, 2);
            UNROLLED for (int i = 0; i < ROWS; i++) {
                UNROLLED for (int j = 0; j < VECTORS; j++) {
                    sums[i][j] = add_products<T>(sums[i][j], lefts[i][term], ((Vector *)right[k])[j]);
                }
            }
        }
        ahead.next += depth * pace;
        UNROLLED for (int i = 0; i < ROWS; i++) {
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                if (first + i < rows) ((Vector *)out[first + i])[j] = sums[i][j];
            }
        }
    }
}

// Two vectors, or all that remain if they are one or three, since a single vector is slow.
inline int64_t panel_width(int64_t remaining) { return remaining <= 3 * LANES ? remaining : 2 * LANES; }

// `[rows, depth]` times `[depth, columns]`. Only `left` may be transposed, and `columns` is a multiple of `LANES`.
// If `T` is bf16, the operands hold pairs and `depth` counts those. `ROWS` is for tiles of three vectors.
template <class T, int ROWS = 4>
void multiply(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns, Prefetch &ahead) {
    for (int64_t j = 0, width; j < columns; j += width) {
        width = panel_width(columns - j);
        auto panel = width == 3 * LANES   ? multiply_panel<T, ROWS, 3>
                     : width == 2 * LANES ? multiply_panel<T, 6, 2>
                                          : multiply_panel<T, 6, 1>;
        panel(out.from(0, j), left, right.from(0, j), rows, depth, ahead);
    }
}
