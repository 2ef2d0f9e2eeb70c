// Pairs of bf16 numbers. AVX-512 BF16 multiplies a pair in each lane, which on Zen 4 takes as long as one fp32 number.
// A pair is stored as a `float`, so all that moves or transposes floats serves for pairs too.

#pragma once

#include "vectors.h"

#if defined(__AVX512BF16__) && !defined(__AMX_BF16__) && LANES == 16
#define NATIVE_PAIRS true
#else
#define NATIVE_PAIRS false // the emulation lets the tests run anywhere
#endif

// `sums + left · right`, on single numbers or on pairs.
template <class T> inline Vector add_products(Vector sums, float left, Vector right) {
    if constexpr (sizeof(T) == sizeof(float)) return sums + left * right;
    Words a = Words{} + same_bits<uint32_t>(left), b = (Words)right;
#if NATIVE_PAIRS
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return sums + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000) + (Vector)(a << 16) * (Vector)(b << 16);
#endif
}

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

inline Halves rounded(Vector numbers) {
    Halves halves;
#if NATIVE_PAIRS
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(numbers));
#else
    for (int i = 0; i < LANES; i++) {
        bfloat16 half;
        half = numbers[i], halves[i] = half.bits;
    }
#endif
    return halves;
}

inline void store(bfloat16 *numbers, Vector vector) {
    Halves halves = rounded(vector);
    __builtin_memcpy((void *)numbers, &halves, sizeof halves);
}

// Each lane of `first` with that of `second`.
inline Vector paired(const bfloat16 *first, const bfloat16 *second) {
    return (Vector)((Words)load(first) >> 16 | (Words)load(second));
}

// `[rows, columns]` as a left operand in `T`: itself, or pairs along its rows in `room`.
template <class T> inline Matrix as_left(Matrix room, Matrix from, int64_t rows, int64_t columns) {
    if (sizeof(T) == sizeof(float)) return from;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j += LANES) store((bfloat16 *)room[i] + j, load(from[i] + j));
    return room;
}

// The same for a right operand, whose pairs lie along its columns. `room` may be `from`.
template <class T> inline Matrix as_right(Matrix room, Matrix from, int64_t rows, int64_t columns) {
    if (sizeof(T) == sizeof(float)) return from;
    for (int64_t i = 0; i < rows; i += 2)
        for (int64_t j = 0; j < columns; j += LANES) {
            bfloat16 first[LANES], second[LANES];
            store(first, load(from[i] + j)), store(second, i + 1 < rows ? load(from[i + 1] + j) : Vector{});
            store(room[i / 2] + j, paired(first, second));
        }
    return room;
}

// How many floats hold so many numbers.
template <class T> constexpr int64_t floats_for(int64_t count) { return (count * sizeof(T) + 3) / sizeof(float); }
