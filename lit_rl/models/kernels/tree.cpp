// Attention for `PackedRow`, on `[tokens, heads, DIM]` of type `OPERAND`. A task is one block and one key head.

#include "multiply.h"

// The products' type. In bf16 the weights and their gradients are rounded for them, as in a GPU's fused attention.
#ifndef FACTOR
#if NATIVE_PAIRS
#define FACTOR OPERAND
#else
#define FACTOR float
#endif
#endif

const int64_t WIDE = (DIM + LANES - 1) / LANES * LANES;
const int64_t QUERIES = 48; // at a time, so that their weights stay in the cache

struct Tree { // as in tree.py
    Tensor<int64_t> blocks, keys, positions, ends;
    int64_t window;
    float scale;
};

// The query heads that share the key head count as separate queries, token by token.
struct Task {
    const Tree &tree;
    int64_t head, group, offset, count, askers, padded;
    Scratch<int32_t> positions, ends;
    Table keys_across, queries, weights, room;
    int64_t first = 0, rows = 0, reach = 0; // the present queries, and how many keys the last of them may see

    Task(const Tree &tree, int64_t block, int64_t head, int64_t group, Tensor<OPERAND> key)
        : tree(tree), head(head), group(group), offset(tree.blocks.at(block)[0]), count(tree.blocks.at(block)[1]),
          askers(tree.blocks.at(block)[2]),
          padded(round_up(count, 16) | 16), // rows a power of two apart evict each other
          positions(padded), ends(padded), keys_across(DIM, padded), queries(QUERIES, WIDE), weights(QUERIES, padded),
          room(sizeof(FACTOR) == sizeof(float) ? 0 : QUERIES, most(padded, WIDE)) {
        for (int64_t j = 0; j < count; j++) {
            positions[j] = tree.positions.data[place(j)];
            ends[j] = tree.ends.data[place(j)];
        }
        gather_across(keys_across, key);
    }

    int64_t place(int64_t j) const { return tree.keys.data[offset + j]; }
    int64_t own_key(int64_t row) const { return count - askers + (first + row) / group; }
    OPERAND *asker(Tensor<OPERAND> tensor, int64_t row) const {
        return tensor.at(place(own_key(row)), head * group + (first + row) % group);
    }

    void gather(Matrix to, Tensor<OPERAND> from, int64_t start, int64_t stop) const {
        for (int64_t j = start; j < stop; j++) {
            OPERAND *source = from.at(place(j), head), *later = from.at(place(least(j + 8, count - 1)), head);
            for (int d = 0; d < DIM; d += 64 / sizeof(OPERAND)) __builtin_prefetch(later + d);
            SIMD for (int d = 0; d < DIM; d++) to[j - start][d] = source[d];
        }
    }

    // These two make a right operand for `times`.
    void gather_down(Matrix to, Tensor<OPERAND> from) const {
        gather(to, from, 0, count);
        as_right<FACTOR>(to, to, count, WIDE);
    }

    void gather_across(Matrix to, Tensor<OPERAND> from) const {
        float some[16 * DIM];
        for (int64_t j = 0; j < count; j += 16) {
            gather({some, DIM}, from, j, least(j + 16, count));
            transpose(to.from(0, j), {some, DIM}, least<int64_t>(16, count - j), DIM);
        }
        as_right<FACTOR>(to, to, DIM, padded);
    }

    void times(Matrix out, Matrix left, Matrix right, int64_t depth, int64_t columns) const {
        multiply<FACTOR>(out, as_left<FACTOR>(room, left, rows, depth), right, rows, floats_for<FACTOR>(depth),
                         columns);
    }

    // Add `[reach, WIDE]`, a sum over the present queries.
    void add_for_keys(Matrix totals, Matrix by_key, Matrix by_feature) const {
        Matrix left = as_right<FACTOR>(room, by_key, rows, reach).transposed();
        Matrix right = as_right<FACTOR>(room.from(QUERIES / 2, 0), by_feature, rows, WIDE);
        multiply<FACTOR>(totals, left, right, reach, floats_for<FACTOR>(rows), WIDE, true);
    }

    void read(Matrix to, Tensor<OPERAND> from) const {
        for (int64_t row = 0; row < rows; row++) {
            OPERAND *source = asker(from, row);
            SIMD for (int d = 0; d < DIM; d++) to[row][d] = source[d];
        }
    }

    void write(Tensor<OPERAND> to, Matrix from) const {
        for (int64_t row = 0; row < rows; row++) {
            OPERAND *target = asker(to, row);
            SIMD for (int d = 0; d < DIM; d++) target[d] = from[row][d];
        }
    }

    // Move on to the next queries, if there are any, and find their weights.
    bool advance(Tensor<OPERAND> query) {
        first += rows;
        rows = least(QUERIES, askers * group - first);
        if (!rows) return false;
        reach = own_key(rows - 1) + 1;
        int32_t columns = round_up(reach, LANES), *key_positions = positions, *key_ends = ends;
        read(queries, query);
        times(weights, queries, keys_across, DIM, columns);
        for (int64_t row = 0; row < rows; row++) {
            int32_t own = own_key(row), at = place(own), too_old = positions[own] - tree.window;
            float *scores = weights[row], scale = tree.scale;
            SIMD for (int32_t j = 0; j < columns; j++) {
                bool visible = (j <= own) & (at < key_ends[j]) & (key_positions[j] > too_old);
                scores[j] = visible ? scores[j] * scale : -__builtin_inff();
            }
            softmax(scores, columns);
        }
        return true;
    }
};

#define TREE                                                                                                           \
    Tensor<int64_t> blocks, Tensor<int64_t> keys, Tensor<int64_t> positions, Tensor<int64_t> ends, int64_t window,     \
        float scale

KERNEL attend(Tensor<OPERAND> outputs, Tensor<OPERAND> query, Tensor<OPERAND> key, Tensor<OPERAND> value, TREE) {
    Tree tree = {blocks, keys, positions, ends, window, scale};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t block = 0; block < blocks.size[0]; block++)
        for (int64_t head = 0; head < key.size[1]; head++) {
            Task task(tree, block, head, query.size[1] / key.size[1], key);
            Table values(task.count, WIDE), sums(QUERIES, WIDE);
            task.gather_down(values, value);
            while (task.advance(query)) {
                task.times(sums, task.weights, values, task.reach, WIDE);
                task.write(outputs, sums);
            }
        }
}

// `d_gathered` is `[2, keys, heads, DIM]`: the gradients of keys and of values, for each entry of `keys`.
KERNEL attend_backward(Tensor<OPERAND> d_query, Tensor<float> d_gathered, Tensor<OPERAND> d_outputs,
                       Tensor<OPERAND> query, Tensor<OPERAND> key, Tensor<OPERAND> value, TREE) {
    Tree tree = {blocks, keys, positions, ends, window, scale};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t block = 0; block < blocks.size[0]; block++)
        for (int64_t head = 0; head < key.size[1]; head++) {
            Task task(tree, block, head, query.size[1] / key.size[1], key);
            Table keys_down(task.count, WIDE), values_across(DIM, task.padded);
            Table d_keys(task.count, WIDE), d_values(task.count, WIDE);
            Table d_sums(QUERIES, WIDE), d_scores(QUERIES, task.padded), d_queries(QUERIES, WIDE);
            task.gather_down(keys_down, key);
            task.gather_across(values_across, value);
            while (task.advance(query)) {
                int64_t rows = task.rows, reach = task.reach, columns = round_up(reach, LANES);
                task.read(d_sums, d_outputs);
                task.times(d_scores, d_sums, values_across, DIM, columns);
                for (int64_t row = 0; row < rows; row++) {
                    float *p = task.weights[row], *d = d_scores[row], mean = 0;
#pragma omp simd reduction(+ : mean)
                    for (int64_t j = 0; j < columns; j++) mean += p[j] * d[j];
                    SIMD for (int64_t j = 0; j < columns; j++) d[j] = p[j] * (d[j] - mean) * scale;
                }
                task.add_for_keys(d_values, task.weights, d_sums);
                task.add_for_keys(d_keys, d_scores, task.queries);
                task.times(d_queries, d_scores, keys_down, reach, WIDE);
                task.write(d_query, d_queries);
            }
            for (int64_t j = 0; j < task.count; j++) {
                __builtin_memcpy(d_gathered.at(0, task.offset + j, head), d_keys[j], sizeof(float[DIM]));
                __builtin_memcpy(d_gathered.at(1, task.offset + j, head), d_values[j], sizeof(float[DIM]));
            }
        }
}
