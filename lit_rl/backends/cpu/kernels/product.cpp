// A linear layer on a few rows of type `OPERAND`. It reads the weights once, where they lie, and computes while they
// arrive.

#include "multiply.h"

const int64_t STRIP = 12;        // rows of the weight at a time
const int64_t SHARE = 4 * STRIP; // that a thread takes at once: whole cache lines of the outputs

// In bf16, the rows' lengths and strides must be even.
inline Matrix lanes(Tensor<OPERAND> tensor, int64_t row) {
    return {(float *)tensor.at(row), floats_for<OPERAND>(tensor.stride[0])};
}

inline void write_across(Tensor<float> outputs, int64_t first, Matrix sums, int64_t count) {
    transpose({outputs.data + first, outputs.stride[0]}, sums, count, outputs.size[0]);
}

inline void write_across(Tensor<bfloat16> outputs, int64_t first, Matrix sums, int64_t count) {
    for (int64_t row = 0; row < outputs.size[0]; row += 4) {
        float exact[4 * STRIP];
        bfloat16 narrow[4 * STRIP];
        transpose({exact, STRIP}, sums.from(0, row), STRIP, 4);
        for (int i = 0; i < 4 * STRIP; i += LANES) store(narrow + i, load(exact + i));
        for (int64_t i = 0; i < least<int64_t>(4, outputs.size[0] - row); i++)
            if (count == STRIP)
                __builtin_memcpy(outputs.at(row + i, first), narrow + i * STRIP, sizeof(bfloat16[STRIP]));
            else
                __builtin_memcpy(outputs.at(row + i, first), narrow + i * STRIP, count * sizeof(bfloat16));
    }
}

extern "C" __attribute__((visibility("default"))) const bool native_pairs = NATIVE_PAIRS;

KERNEL product(Tensor<OPERAND> outputs, Tensor<OPERAND> inputs, Tensor<OPERAND> weight) {
    int64_t rows = inputs.size[0], width = weight.size[0], depth = floats_for<OPERAND>(weight.size[1]),
            padded = round_up(rows, LANES), vectors = padded / LANES;
    alignas(64) int64_t taken = 0; // first come, first served, since cores that are shared differ in speed
    auto take = [&] { return __atomic_fetch_add(&taken, SHARE, __ATOMIC_RELAXED); };
#pragma omp parallel
    {
        Scratch<float> columns(depth * padded, padded > rows), sums(STRIP * padded, false);
        auto panel = [&](int64_t row) { return Matrix{columns + row * depth, panel_width(padded - row)}; };
        for (int64_t row = 0; row < rows; row += panel(row).row_stride)
            transpose(panel(row), lanes(inputs, row), least(panel(row).row_stride, rows - row), depth);
        for (int64_t first = take(), next; first < width; first = next) {
            int64_t count = least(STRIP, width - first);
            next = (first + STRIP) % SHARE ? first + STRIP : take();
            Prefetch next_strip = {(char *)weight.at(next), round_up(STRIP * sizeof(float), vectors) / vectors};
            for (int64_t row = 0; row < rows; row += panel(row).row_stride)
                multiply<OPERAND>({sums + row, padded}, lanes(weight, first), panel(row), count, depth,
                                  panel(row).row_stride, next_strip);
            write_across(outputs, first, {sums, padded}, count);
        }
    }
}
