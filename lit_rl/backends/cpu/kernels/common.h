// What all kernels share. They sum in fp32, and each output comes from one thread, so runs repeat bit for bit.

#pragma once

#include <stdint.h>

#define SIMD _Pragma("omp simd")
#define UNROLLED _Pragma("GCC unroll 16") // early enough for an array that the loop indexes to stay in registers
#define KERNEL extern "C" __attribute__((visibility("default"))) void

template <class To, class From> inline To same_bits(From value) {
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}

using float32 = float;

struct bfloat16 {
    uint16_t bits;
    operator float() const { return same_bits<float>(uint32_t(bits) << 16); }
    void operator=(float value) { // rounds to the nearest, and to even in a tie
        uint32_t wide = same_bits<uint32_t>(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

// A tensor as `__init__.py` passes it. Its last dimension has no gaps.
template <class T> struct View {
    T *data;
    int64_t size[4], stride[4];
    T *at(int64_t i, int64_t j = 0, int64_t k = 0) const {
        return data + i * stride[0] + j * stride[1] + k * stride[2];
    }
};
template <class T> using Tensor = const View<T> &;

template <class T> constexpr T least(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T most(T a, T b) { return b > a ? b : a; }
inline int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Memory for as long as a scope lasts.
template <class T> struct Scratch {
    T *data;
    explicit Scratch(int64_t count, bool zeroed = true) : data(new T[count + 64 / sizeof(T)]) {
        if (zeroed) __builtin_memset(*this, 0, count * sizeof(T));
    }
    Scratch(const Scratch &) = delete;
    ~Scratch() { delete[] data; }
    operator T *() const { return (T *)round_up((intptr_t)data, 64); }
};

struct Matrix {
    float *data;
    int64_t row_stride, column_stride = 1;
    float *operator[](int64_t row) const { return data + row * row_stride; }
    Matrix from(int64_t row, int64_t column) const {
        return {(*this)[row] + column * column_stride, row_stride, column_stride};
    }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct Table : Scratch<float>, Matrix {
    Table(int64_t rows, int64_t columns, bool zeroed = true)
        : Scratch(rows * columns, zeroed), Matrix{*this, columns} {}
    using Matrix::operator[];
};

const float LOG2_E = 1.44269504f;
const float SHIFTER = 12582912.0f; // 1.5 · 2^23: a sum with it is rounded to a whole number, in its lowest bits

// e^x within two units of the last place, in a form that compilers vectorise. It is 0 below -87, and flat above 88.
inline float exponential(float x) {
    float bounded = least(most(x, -87.0f), 88.0f);
    float shifted = bounded * LOG2_E + SHIFTER, twos = shifted - SHIFTER;
    float r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f; // ln 2 in two parts, the first one exact
    float series =
        1 +
        r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
    return x < -87.0f ? 0.0f : series * same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
}

// 2^x for x ≤ 0, in fewer steps than `exponential`. Attention puts the change of base into its scale. The polynomial
// is a minimax fit, within 2 · 10^-7 with rounding. The result is 0 from -127 down.
inline float power_of_two(float x) {
    const float biased = SHIFTER + 127; // as a float's exponent is
    float bounded = most(x, -127.0f), shifted = bounded + biased, r = bounded - (shifted - biased);
    float series =
        1 + r * (0.693146978f + r * (0.240222421f + r * (0.0555073374f + r * (0.00967151318f + r * 0.00132647288f))));
    return series * same_bits<float>(same_bits<uint32_t>(shifted) << 23);
}
