// The operands of winograd.cpp, copied into the order that it reads them in.

#pragma once

#include "vectors.h"

const int64_t DEPTH = 288; // terms of a sum at a time
const int64_t STRIDE = 12; // terms in one turn of the inner loop, of which the first two in every four are a pair

// `SIDE` columns of a `[depth, columns]` matrix, each divided by its scale. `excess` sums the products of its pairs.
template <int SIDE> struct alignas(64) Panel {
    float numbers[DEPTH][SIDE], scales[SIDE], excess[SIDE];
};

// Zeros fill up the last panel and the last turn.
template <int SIDE> void gather(Panel<SIDE> *panels, Matrix from, int64_t depth, int64_t columns) {
    auto to = [&](uint64_t k, uint64_t j) { return &panels[j / SIDE].numbers[k][j % SIDE]; };
    int64_t deep = depth / 4 * 4, wide = columns / SIDE * SIDE;
    if (from.column_stride == 1)
        for (int64_t k = 0; k < deep; k++) {
            for (int64_t j = 0; j < wide; j += 16) __builtin_prefetch(from[k + 8] + j);
            for (int64_t j = 0; j < wide; j += SIDE) __builtin_memcpy(to(k, j), from[k] + j, sizeof(float[SIDE]));
        }
    else
        for (int64_t j = 0; j < wide; j += 4) {
            Matrix source = from.transposed().from(j, 0);
            Matrix target = {to(0, j), SIDE};
            for (int64_t k = 0; k < deep; k += 4) {
                __builtin_prefetch(source[8 + k / 4 % 4] + k);
                transpose_square(target.from(k, 0), source.from(0, k));
            }
        }
    for (int64_t j = 0; j < round_up(columns, SIDE); j++)
        for (int64_t k = j < wide ? deep : 0; k < round_up(depth, STRIDE); k++)
            *to(k, j) = k < depth && j < columns ? *from.from(k, j).data : 0;
}

// The two operands' numbers get added to each other, so they must be of like size. A scale is a power of two near its
// column's length: the geometric mean of the sum and the greatest of its magnitudes, as squares could overflow.
template <int SIDE> void balance(Panel<SIDE> &panel, int64_t depth) {
    constexpr int WIDTH = least(SIDE, LANES);
    typedef float Floats __attribute__((vector_size(4 * WIDTH)));
    typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH)));
    for (int j = 0; j < SIDE; j += WIDTH) {
        auto at = [&](int64_t k) -> Floats & { return *(Floats *)&panel.numbers[k][j]; };
        auto size = [&](int64_t k) { return (Floats)((Bits)at(k) & 0x7fffffff); };
        Floats total = {}, peak = {}, excess = {};
        for (int64_t k = 0; k < depth; k += 4) {
            Floats four = (size(k) + size(k + 1)) + (size(k + 2) + size(k + 3));
            total += four, peak = four > peak ? four : peak;
        }
        Floats scale = (Floats)(((Bits)total + (Bits)peak) >> 1 & 0x7f800000), factor = scale == 0 ? 0 : 1 / scale;
        for (int64_t k = 0; k < depth; k += 4) {
            for (int i = 0; i < 4; i++) at(k + i) *= factor;
            excess += at(k) * at(k + 1);
        }
        *(Floats *)&panel.scales[j] = scale, *(Floats *)&panel.excess[j] = excess;
    }
}

template <int SIDE> void pack(Panel<SIDE> *panels, Matrix from, int64_t depth, int64_t columns) {
    gather(panels, from, depth, columns);
    for (int64_t j = 0; j < columns; j += SIDE) balance(panels[j / SIDE], round_up(depth, STRIDE));
}
