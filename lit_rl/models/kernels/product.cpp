// A linear layer on a few rows in fp32. It reads the weights once, where they lie, and computes while they arrive.

#include "multiply.h"

const int64_t STRIP = 12; // rows of the weight at a time

KERNEL product(Tensor<float> outputs, Tensor<float> inputs, Tensor<float> weight) {
    int64_t rows = inputs.size[0], width = weight.size[0], depth = weight.size[1], padded = round_up(rows, LANES),
            vectors = padded / LANES;
#pragma omp parallel
    {
        Scratch<float> columns(depth * padded), sums(STRIP * padded);
        auto panel = [&](int64_t row) { return Matrix{columns + row * depth, panel_width(padded - row)}; };
        for (int64_t row = 0; row < rows; row += panel(row).row_stride) {
            Matrix to = panel(row);
            for (int64_t k = 0; k < depth; k++)
                for (int64_t i = 0; i < least(to.row_stride, rows - row); i++) to[k][i] = inputs.at(row + i)[k];
        }
#pragma omp for schedule(static)
        for (int64_t first = 0; first < width; first += STRIP) {
            int64_t count = least(STRIP, width - first);
            Prefetch next_strip = {(char *)weight.at(first + count),
                                   round_up(STRIP * sizeof(float), vectors) / vectors};
            for (int64_t row = 0; row < rows; row += panel(row).row_stride)
                multiply<true>({sums + row, padded}, {weight.at(first), depth}, panel(row), count, depth,
                               panel(row).row_stride, false, &next_strip);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t i = 0; i < count; i++) outputs.at(row)[first + i] = sums[i * padded + row];
        }
    }
}
