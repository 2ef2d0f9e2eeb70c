// A linear layer on a few rows in fp32. It reads the weights once, where they lie, and computes while they arrive.

#include "multiply.h"

const int64_t STRIP = 12;        // rows of the weight at a time
const int64_t SHARE = 4 * STRIP; // that a thread takes at once: whole cache lines of the outputs

KERNEL product(Tensor<float> outputs, Tensor<float> inputs, Tensor<float> weight) {
    int64_t rows = inputs.size[0], width = weight.size[0], depth = weight.size[1], padded = round_up(rows, LANES),
            vectors = padded / LANES;
    alignas(64) int64_t taken = 0; // first come, first served, since cores that are shared differ in speed
    auto take = [&] { return __atomic_fetch_add(&taken, SHARE, __ATOMIC_RELAXED); };
#pragma omp parallel
    {
        Scratch<float> columns(depth * padded, padded > rows), sums(STRIP * padded, false);
        auto panel = [&](int64_t row) { return Matrix{columns + row * depth, panel_width(padded - row)}; };
        for (int64_t row = 0; row < rows; row += panel(row).row_stride)
            transpose(panel(row), {inputs.at(row), inputs.stride[0]}, least(panel(row).row_stride, rows - row), depth);
        for (int64_t first = take(), next; first < width; first = next) {
            int64_t count = least(STRIP, width - first);
            next = (first + STRIP) % SHARE ? first + STRIP : take();
            Prefetch next_strip = {(char *)weight.at(next), round_up(STRIP * sizeof(float), vectors) / vectors};
            for (int64_t row = 0; row < rows; row += panel(row).row_stride)
                multiply<true>({sums + row, padded}, {weight.at(first), depth}, panel(row), count, depth,
                               panel(row).row_stride, false, &next_strip);
            transpose({outputs.data + first, outputs.stride[0]}, {sums, padded}, count, rows);
        }
    }
}
