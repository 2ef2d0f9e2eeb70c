// Attention for `PackedRow`, on `[tokens, heads, DIM]` of type `OPERAND`. A task is one block and one key head.
//
// Weights lie as `[keys, queries]`. So each query has a lane to itself, and a softmax never sums across a vector.

#include "multiply.h"

// The products' type. In bf16 the weights and their gradients are rounded for them, as in a GPU's fused attention.
#ifndef FACTOR
#if NATIVE_PAIRS
#define FACTOR OPERAND
#else
#define FACTOR float
#endif
#endif

const bool PAIRED = sizeof(FACTOR) < sizeof(float);
const int64_t WIDE = (DIM + LANES - 1) / LANES * LANES;
const int64_t QUERIES = 48, KEYS = 96; // at a time, so that a product's operands stay in the nearest cache
static_assert(QUERIES % LANES == 0 && KEYS % 2 == 0, "queries fill vectors, and no pair of keys is split");

#define EACH_QUERY SIMD for (int q = 0; q < QUERIES; q++)

struct Tree { // as in tree.py
    Tensor<int64_t> blocks, keys, positions, ends;
    int64_t window;
    float scale; // positive, since hidden keys get their −inf before it
};

struct Part { // of a block's keys
    int64_t first, end;
    int64_t count() const { return end - first; }
};

// The query heads that share the key head count as separate queries, token by token.
struct Task {
    const Tree &tree;
    int64_t head, group, offset, count, askers;
    int64_t first = 0, rows = 0, reach = 0; // the present queries, and how many keys the last of them may see
    Table keys, weights, paired_factors{PAIRED * KEYS, QUERIES};
    Table queries{QUERIES, WIDE}, queries_across{DIM, QUERIES};
    float peaks[QUERIES], totals[QUERIES];

    Task(const Tree &tree, int64_t block, int64_t head, int64_t group, Tensor<OPERAND> key)
        : tree(tree), head(head), group(group), offset(tree.blocks.at(block)[0]), count(tree.blocks.at(block)[1]),
          askers(tree.blocks.at(block)[2]), keys(count, WIDE), weights(count, QUERIES) {
        gather_left(keys, key);
    }

    int64_t place(int64_t j) const { return tree.keys.data[offset + j]; }
    int64_t own_key(int64_t row) const { return count - askers + (first + row) / group; }
    OPERAND *asker(Tensor<OPERAND> tensor, int64_t row) const {
        return tensor.at(place(own_key(row)), head * group + (first + row) % group);
    }

    template <class Visit> void each_part(Visit visit) const {
        for (int64_t j = 0; j < reach; j += KEYS) visit(Part{j, least(j + KEYS, reach)});
    }

    void gather(Matrix to, Tensor<OPERAND> from) const {
        for (int64_t j = 0; j < count; j++) {
            OPERAND *source = from.at(place(j), head), *later = from.at(place(least(j + 8, count - 1)), head);
            for (int d = 0; d < DIM; d += 64 / sizeof(OPERAND)) __builtin_prefetch(later + d);
            SIMD for (int d = 0; d < DIM; d++) to[j][d] = source[d];
        }
    }

    void gather_left(Matrix to, Tensor<OPERAND> from) const { gather(to, from), as_left<FACTOR>(to, to, count, WIDE); }
    void gather_right(Matrix to, Tensor<OPERAND> from) const {
        gather(to, from), as_right<FACTOR>(to, to, count, WIDE);
    }

    // The present queries' rows as two right operands. The last row fills the spare lanes: in bf16 an odd
    // one out is paired with the next lane, which must be finite.
    void read(Matrix down, Matrix across, Tensor<OPERAND> from) const {
        for (int64_t row = 0; row < QUERIES; row++) {
            OPERAND *source = asker(from, least(row, rows - 1));
            SIMD for (int d = 0; d < DIM; d++) down[row][d] = source[d];
        }
        transpose(across, down, QUERIES, DIM);
        as_right<FACTOR>(across, across, DIM, QUERIES);
        as_right<FACTOR>(down, down, rows, WIDE);
    }

    void write(Tensor<OPERAND> to, Matrix from) const {
        for (int64_t row = 0; row < rows; row++) {
            OPERAND *target = asker(to, row);
            SIMD for (int d = 0; d < DIM; d++) target[d] = from[row][d];
        }
    }

    // The three products, on a part of `[keys, queries]` and on rows of features for the keys or the queries.
    void sum_over_features(Matrix to, Matrix of_keys, Matrix across, Part part) const {
        multiply<FACTOR>(to.from(part.first, 0), of_keys.from(part.first, 0), across, part.count(),
                         floats_for<FACTOR>(DIM), round_up(rows, LANES));
    }

    void sum_over_keys(Matrix to, Matrix factors, Matrix of_keys, Part part) const {
        Matrix left = as_right<FACTOR>(paired_factors, factors.from(part.first, 0), part.count(), QUERIES).transposed();
        multiply<FACTOR>(to, left, of_keys.from(floats_for<FACTOR>(part.first), 0), rows,
                         floats_for<FACTOR>(part.count()), WIDE, part.first > 0);
    }

    void add_over_queries(Matrix to, Matrix factors, Matrix of_queries, Part part) const {
        Matrix left = as_left<FACTOR>(paired_factors, factors.from(part.first, 0), part.count(), rows);
        multiply<FACTOR>(to.from(part.first, 0), left, of_queries, part.count(), floats_for<FACTOR>(rows), WIDE, true);
    }

    // Move on to the next queries, if there are any, and find their scores.
    bool advance(Tensor<OPERAND> query) {
        first += rows;
        rows = least(QUERIES, askers * group - first);
        if (!rows) return false;
        reach = own_key(rows - 1) + 1;
        read(queries, queries_across, query);
        int32_t places[QUERIES], too_old[QUERIES], too_old_for_some = INT32_MIN;
        float highest[QUERIES];
        for (int64_t q = 0; q < QUERIES; q++) {
            places[q] = place(own_key(least(q, rows - 1))), too_old[q] = tree.positions.data[places[q]] - tree.window;
            too_old_for_some = most(too_old_for_some, too_old[q]), highest[q] = -__builtin_inff(), totals[q] = 0;
        }
        each_part([&](Part part) {
            sum_over_features(weights, keys, queries_across, part);
            for (int64_t j = part.first; j < part.end; j++) {
                int32_t at = place(j), end = tree.ends.data[at], position = tree.positions.data[at];
                float *scores = weights[j];
                bool seen_by_all = at <= places[0] && places[QUERIES - 1] < end && position > too_old_for_some;
                if (!seen_by_all) {
                    EACH_QUERY {
                        bool visible = (at <= places[q]) & (places[q] < end) & (position > too_old[q]);
                        scores[q] = visible ? scores[q] : -__builtin_inff();
                    }
                }
                EACH_QUERY highest[q] = most(highest[q], scores[q]);
            }
        });
        EACH_QUERY peaks[q] = highest[q];
        return true;
    }

    // Turn scores into weights, which are yet to be divided by `totals`.
    void weigh(Part part) {
        float sums[QUERIES] = {}, to_base_2 = tree.scale * LOG2_E;
        for (int64_t j = part.first; j < part.end; j++) {
            float *scores = weights[j];
            EACH_QUERY sums[q] += scores[q] = power_of_two((scores[q] - peaks[q]) * to_base_2);
        }
        EACH_QUERY totals[q] += sums[q];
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
            task.gather_right(values, value);
            while (task.advance(query)) {
                task.each_part([&](Part part) {
                    task.weigh(part);
                    task.sum_over_keys(sums, task.weights, values, part);
                });
                for (int64_t row = 0; row < task.rows; row++) {
                    float share = 1 / task.totals[row];
                    SIMD for (int d = 0; d < DIM; d++) sums[row][d] *= share;
                }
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
            Table values(task.count, WIDE), paired_keys(PAIRED * task.count, WIDE);
            Table d_keys(task.count, WIDE), d_values(task.count, WIDE), d_scores(task.count, QUERIES);
            Table d_sums(QUERIES, WIDE), d_sums_across(DIM, QUERIES), d_queries(QUERIES, WIDE);
            task.gather_left(values, value);
            if (PAIRED) task.gather_right(paired_keys, key); // in fp32, one table serves on both sides
            while (task.advance(query)) {
                float means[QUERIES] = {}, shares[QUERIES];
                task.read(d_sums, d_sums_across, d_outputs);
                task.each_part([&](Part part) {
                    task.weigh(part);
                    task.sum_over_features(d_scores, values, d_sums_across, part);
                    float sums[QUERIES] = {};
                    for (int64_t j = part.first; j < part.end; j++) {
                        float *p = task.weights[j], *d = d_scores[j];
                        EACH_QUERY sums[q] += p[q] * d[q];
                    }
                    EACH_QUERY means[q] += sums[q];
                });
                EACH_QUERY shares[q] = 1 / task.totals[q], means[q] *= shares[q];
                task.each_part([&](Part part) {
                    for (int64_t j = part.first; j < part.end; j++) {
                        float *p = task.weights[j], *d = d_scores[j];
                        EACH_QUERY p[q] *= shares[q], d[q] = p[q] * (d[q] - means[q]) * scale;
                    }
                    task.add_over_queries(d_values, task.weights, d_sums, part);
                    task.add_over_queries(d_keys, d_scores, task.queries, part);
                    task.sum_over_keys(d_queries, d_scores, PAIRED ? paired_keys : task.keys, part);
                });
                task.write(d_query, d_queries);
            }
            for (int64_t j = 0; j < task.count; j++) {
                __builtin_memcpy(d_gathered.at(0, task.offset + j, head), d_keys[j], sizeof(float[DIM]));
                __builtin_memcpy(d_gathered.at(1, task.offset + j, head), d_values[j], sizeof(float[DIM]));
            }
        }
}
