// Vectors as wide as the processor's registers.

#pragma once

#include "common.h"

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));

inline Vector load(const float *numbers) { return *(const Vector *)numbers; }
inline void store(float *numbers, Vector vector) { *(Vector *)numbers = vector; }

inline Vector load(const bfloat16 *numbers) {
    Words words;
    for (int i = 0; i < LANES; i++) words[i] = numbers[i].bits;
    return (Vector)(words << 16);
}

// By halves, since a sum in order waits for each addition.
inline float sum(Vector vector) {
    Four fours[LANES / 4], total;
    __builtin_memcpy(fours, &vector, sizeof vector);
    total = fours[0];
    for (int i = 1; i < LANES / 4; i++) total += fours[i];
    total += Four{total[2], total[3], total[2], total[3]};
    return total[0] + total[1];
}

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t Places __attribute__((vector_size(16)));
#define PICK(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

// Four rows of four numbers.
inline void transpose_square(Matrix to, Matrix from) {
    Four a = *(Four *)from[0], b = *(Four *)from[1], c = *(Four *)from[2], d = *(Four *)from[3];
    Four ab[] = {PICK(a, b, 0, 4, 1, 5), PICK(a, b, 2, 6, 3, 7)},
         cd[] = {PICK(c, d, 0, 4, 1, 5), PICK(c, d, 2, 6, 3, 7)};
    for (int i = 0; i < 2; i++) {
        *(Four *)to[2 * i] = PICK(ab[i], cd[i], 0, 1, 4, 5);
        *(Four *)to[2 * i + 1] = PICK(ab[i], cd[i], 2, 3, 6, 7);
    }
}

// `from` is `[rows, columns]`.
inline void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    int64_t deep = rows / 4 * 4, wide = columns / 4 * 4;
    for (int64_t i = 0; i < deep; i += 4)
        for (int64_t j = 0; j < wide; j += 4) transpose_square(to.from(j, i), from.from(i, j));
    for (int64_t i = wide == columns ? deep : 0; i < rows; i++)
        for (int64_t j = i < deep ? wide : 0; j < columns; j++) to[j][i] = from[i][j];
}
