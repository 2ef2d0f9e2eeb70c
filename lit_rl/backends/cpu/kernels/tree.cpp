// Attention for `PackedRow`, on `[tokens, heads, DIM]` of type `OPERAND`. A task is one block and one key head.
//
// Weights lie as `[keys, queries]`. So each query has a lane to itself, and a softmax never sums across a vector.

#include "pairs.h"

#include <initializer_list>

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
const int ACROSS_WIDE = WIDE / LANES % 3 == 0 ? 3 : 2 - WIDE / LANES % 2; // vectors in a tile
static_assert(QUERIES % (3 * LANES) == 0 && KEYS % 2 == 0, "queries fill tiles, and no pair of keys is split");

#define INLINED __attribute__((always_inline)) inline // so that constant strides become part of addresses
#define APART __attribute__((noinline))               // so that a product has all the registers
#define EACH_QUERY SIMD for (int q = 0; q < QUERIES; q++)

// A part of a product whose sums and operands fit the registers. Up to `ROWS` of its rows exist.
template <int ROWS, int VECTORS>
INLINED void multiply_tile(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, bool add) {
    Vector sums[ROWS][VECTORS] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++) {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            float factor = *left.from(least<int64_t>(i, rows - 1), k).data;
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                sums[i][j] = add_products<FACTOR>(sums[i][j], factor, load(right[k] + j * LANES));
            }
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++) {
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            float *to = out[i] + j * LANES;
            if (i < rows) store(to, add ? load(to) + sums[i][j] : sums[i][j]);
        }
    }
}

// As in multiply.h, but for small operands with constant strides. `columns` is rounded up to so many `VECTORS`.
template <int VECTORS>
INLINED void multiply(Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns,
                      bool add = false) {
    constexpr int ROWS = VECTORS == 3 ? 4 : 6;
    for (int64_t i = 0; i < rows; i += ROWS)
        for (int64_t j = 0; j < columns; j += VECTORS * LANES) {
            Matrix to = out.from(i, j), a = left.from(i, 0), b = right.from(0, j);
            if (rows - i >= ROWS)
                multiply_tile<ROWS, VECTORS>(to, a, b, ROWS, depth, add);
            else
                multiply_tile<ROWS, VECTORS>(to, a, b, rows - i, depth, add);
        }
}

struct Tree { // as in tree.py
    Tensor<int64_t> blocks, keys, positions, ends;
    int64_t window;
    float scale; // positive, since hidden keys get their −inf before it
};

struct Part { // of a block's keys
    int64_t first, count;
};

template <int ROWS, int COLUMNS> struct Fixed {
    alignas(64) float numbers[ROWS * COLUMNS] = {};
    float *operator[](int64_t row) { return numbers + row * COLUMNS; }
    operator Matrix() { return {numbers, COLUMNS}; }
};
using Weights = Fixed<KEYS, QUERIES>;
using Down = Fixed<QUERIES, WIDE>;
using Across = Fixed<DIM, QUERIES>;

// By vectors, or the compiler would call `memcpy`, which is slow for so little.
template <class To, class From> inline void copy_head(To *to, const From *from) {
    UNROLLED for (int d = 0; d + LANES <= DIM; d += LANES) store(to + d, load(from + d));
    for (int d = DIM / LANES * LANES; d < DIM; d++) to[d] = float(from[d]);
}

// The query heads that share the key head count as separate queries, token by token.
struct Task {
    const Tree &tree;
    int64_t head, group, offset, count, askers;
    int64_t first = 0, rows = 0; // the present queries
    int32_t places[QUERIES], heads[QUERIES], too_old[QUERIES], too_old_for_some;
    Table keys;
    Weights weights, paired_factors;
    Down queries;
    Across queries_across;

    Task(const Tree &tree, int64_t block, int64_t head, int64_t group, Tensor<OPERAND> key)
        : tree(tree), head(head), group(group), offset(tree.blocks.at(block)[0]), count(tree.blocks.at(block)[1]),
          askers(tree.blocks.at(block)[2]), keys(count, WIDE, WIDE > DIM) {
        gather_left(keys, key);
    }

    int64_t place(int64_t j) const { return tree.keys.data[offset + j]; }
    int64_t own_key(int64_t row) const { return count - askers + (first + row) / group; }

    template <class T> T *asker(Tensor<T> tensor, int64_t row) const { return tensor.at(places[row], heads[row]); }

    // The keys up to the last query's own.
    template <class Visit> void each_part(Visit visit) const {
        for (int64_t j = 0, reach = own_key(rows - 1) + 1; j < reach; j += KEYS) visit(Part{j, least(KEYS, reach - j)});
    }

    void gather(Matrix to, Tensor<OPERAND> from) const {
        for (int64_t j = 0; j < count; j++) {
            OPERAND *source = from.at(place(j), head), *later = from.at(place(least(j + 8, count - 1)), head);
            for (int d = 0; d < DIM; d += 64 / sizeof(OPERAND)) __builtin_prefetch(later + d);
            copy_head(to[j], source);
        }
    }

    void gather_left(Matrix to, Tensor<OPERAND> from) const { gather(to, from), as_left<FACTOR>(to, to, count, WIDE); }
    void gather_right(Matrix to, Tensor<OPERAND> from) const {
        gather(to, from), as_right<FACTOR>(to, to, count, WIDE);
    }

    // The present queries' rows as two right operands.
    void read(Down &down, Across &across, Tensor<OPERAND> from) const {
        for (int64_t row = 0; row < QUERIES; row++) copy_head(down[row], asker(from, row));
        transpose(across, down, QUERIES, DIM);
        as_right<FACTOR>(across, across, DIM, QUERIES);
        as_right<FACTOR>(down, down, rows, WIDE);
    }

    void write(Tensor<OPERAND> to, Down &from) const {
        for (int64_t row = 0; row < rows; row++) copy_head(asker(to, row), from[row]);
    }

    // The three products, on a part's `[keys, queries]` and on rows of features for the keys or the queries.
    APART void sum_over_features(Weights &to, Matrix of_keys, Across &across, Part part) const {
        multiply<3>(to, {of_keys[part.first], WIDE}, across, part.count, floats_for<FACTOR>(DIM), rows);
    }

    APART void sum_over_keys(Down &to, Weights &factors, Matrix of_keys, Part part) {
        Matrix left = as_right<FACTOR>(paired_factors, factors, part.count, QUERIES).transposed();
        multiply<ACROSS_WIDE>(to, left, {of_keys[floats_for<FACTOR>(part.first)], WIDE}, rows,
                              floats_for<FACTOR>(part.count), WIDE, part.first > 0);
    }

    APART void add_over_queries(Matrix to, Weights &factors, Down &of_queries, Part part) {
        Matrix left = as_left<FACTOR>(paired_factors, factors, part.count, rows);
        multiply<ACROSS_WIDE>({to[part.first], WIDE}, left, of_queries, part.count, floats_for<FACTOR>(rows), WIDE,
                              true);
    }

    // Move on to the next queries, if there are any. The last one fills the spare lanes: in bf16 an odd one out is
    // paired with the next lane, which must be finite.
    bool advance(Tensor<OPERAND> query) {
        first += rows;
        rows = least(QUERIES, askers * group - first);
        if (!rows) return false;
        too_old_for_some = INT32_MIN;
        for (int64_t q = 0; q < QUERIES; q++) {
            int64_t row = least(q, rows - 1);
            places[q] = place(own_key(row)), heads[q] = head * group + (first + row) % group;
            too_old[q] = tree.positions.data[places[q]] - tree.window;
            too_old_for_some = most(too_old_for_some, too_old[q]);
        }
        read(queries, queries_across, query);
        return true;
    }

    // Put the scores where the weights will be.
    void score(Part part) {
        sum_over_features(weights, keys, queries_across, part);
        for (int64_t j = 0; j < part.count; j++) {
            int32_t at = place(part.first + j), end = tree.ends.data[at], position = tree.positions.data[at];
            if (at <= places[0] && places[QUERIES - 1] < end && position > too_old_for_some) continue;
            EACH_QUERY {
                bool visible = (at <= places[q]) & (places[q] < end) & (position > too_old[q]);
                weights[j][q] = visible ? weights[j][q] : -__builtin_inff();
            }
        }
    }
};

#define TREE                                                                                                           \
    Tensor<int64_t> blocks, Tensor<int64_t> keys, Tensor<int64_t> positions, Tensor<int64_t> ends, int64_t window,     \
        float scale

// `softmax` is `[tokens, heads, 2]`: each query's highest score, and the weight of that score's key.
KERNEL attend(Tensor<OPERAND> outputs, Tensor<float> softmax, Tensor<OPERAND> query, Tensor<OPERAND> key,
              Tensor<OPERAND> value, TREE) {
    Tree tree = {blocks, keys, positions, ends, window, scale};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t block = 0; block < blocks.size[0]; block++)
        for (int64_t head = 0; head < key.size[1]; head++) {
            Task task(tree, block, head, query.size[1] / key.size[1], key);
            Table values(task.count, WIDE, WIDE > DIM);
            Down sums;
            task.gather_right(values, value);
            while (task.advance(query)) {
                float peaks[QUERIES], totals[QUERIES] = {}, factors[QUERIES], to_base_2 = scale * LOG2_E;
                auto rescale = [&] {
                    for (int64_t row = 0; row < task.rows; row++)
                        SIMD for (int d = 0; d < DIM; d++) sums[row][d] *= factors[row];
                };
                EACH_QUERY peaks[q] = -__FLT_MAX__; // finite, since a whole part may be hidden
                task.each_part([&](Part part) {
                    task.score(part);
                    float highest[QUERIES], more[QUERIES] = {};
                    EACH_QUERY highest[q] = peaks[q];
                    for (int64_t j = 0; j < part.count; j++)
                        EACH_QUERY highest[q] = most(highest[q], task.weights[j][q]);
                    for (int64_t j = 0; j < part.count; j++) {
                        float *p = task.weights[j];
                        EACH_QUERY more[q] += p[q] = power_of_two((p[q] - highest[q]) * to_base_2);
                    }
                    EACH_QUERY factors[q] = power_of_two((peaks[q] - highest[q]) * to_base_2); // for the earlier parts
                    EACH_QUERY totals[q] = totals[q] * factors[q] + more[q], peaks[q] = highest[q];
                    if (part.first) rescale();
                    task.sum_over_keys(sums, task.weights, values, part);
                });
                EACH_QUERY factors[q] = 1 / totals[q];
                rescale();
                task.write(outputs, sums);
                for (int64_t row = 0; row < task.rows; row++)
                    task.asker(softmax, row)[0] = peaks[row], task.asker(softmax, row)[1] = factors[row];
            }
        }
}

// Each token's sum of the `[keys, WIDE]` rows that are its own.
inline void add_up(Tensor<OPERAND> to, int64_t head, Matrix from, Tensor<int64_t> keys) {
    Table totals(to.size[0], DIM);
    for (int64_t j = 0; j < keys.size[0]; j++) {
        float *total = totals[keys.data[j]];
        SIMD for (int d = 0; d < DIM; d++) total[d] += from[j][d];
    }
    for (int64_t t = 0; t < to.size[0]; t++) copy_head(to.at(t, head), totals[t]);
}

// `room` holds the gradients of keys and then of values: `WIDE` numbers for each head and entry of `keys`.
KERNEL attend_backward(Tensor<OPERAND> d_query, Tensor<OPERAND> d_key, Tensor<OPERAND> d_value, Tensor<float> room,
                       Tensor<OPERAND> d_outputs, Tensor<OPERAND> outputs, Tensor<float> softmax, Tensor<OPERAND> query,
                       Tensor<OPERAND> key, Tensor<OPERAND> value, TREE) {
    Tree tree = {blocks, keys, positions, ends, window, scale};
    int64_t heads = key.size[1], entries = keys.size[0];
    Matrix d_gathered = {room.data, WIDE};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t block = 0; block < blocks.size[0]; block++)
        for (int64_t head = 0; head < heads; head++) {
            Task task(tree, block, head, query.size[1] / heads, key);
            Table values(task.count, WIDE, WIDE > DIM), paired_keys(PAIRED * task.count, WIDE);
            Matrix d_keys = d_gathered.from(head * entries + task.offset, 0),
                   d_values = d_keys.from(heads * entries, 0);
            for (float *zeros : {d_keys.data, d_values.data})
                __builtin_memset(zeros, 0, task.count * sizeof(float[WIDE]));
            Weights d_scores;
            Down d_sums, d_queries;
            Across d_sums_across;
            task.gather_left(values, value);
            if (PAIRED) task.gather_right(paired_keys, key); // in fp32, one table serves on both sides
            while (task.advance(query)) {
                float peaks[QUERIES], shares[QUERIES], means[QUERIES], to_base_2 = scale * LOG2_E;
                task.read(d_sums, d_sums_across, d_outputs);
                for (int64_t q = 0; q < QUERIES; q++) {
                    OPERAND *y = task.asker(outputs, q), *d_y = task.asker(d_outputs, q);
                    float mean = 0; // of the weights' gradients, by weight
#pragma omp simd reduction(+ : mean)
                    for (int d = 0; d < DIM; d++) mean += y[d] * d_y[d];
                    peaks[q] = task.asker(softmax, q)[0], shares[q] = task.asker(softmax, q)[1], means[q] = mean;
                }
                task.each_part([&](Part part) {
                    task.score(part);
                    task.sum_over_features(d_scores, values, d_sums_across, part);
                    for (int64_t j = 0; j < part.count; j++) {
                        float *p = task.weights[j], *d = d_scores[j];
                        EACH_QUERY {
                            p[q] = power_of_two((p[q] - peaks[q]) * to_base_2) * shares[q];
                            d[q] = p[q] * (d[q] - means[q]) * scale;
                        }
                    }
                    task.add_over_queries(d_values, task.weights, d_sums, part);
                    task.add_over_queries(d_keys, d_scores, task.queries, part);
                    task.sum_over_keys(d_queries, d_scores, PAIRED ? paired_keys : task.keys, part);
                });
                task.write(d_query, d_queries);
            }
        }
#pragma omp parallel for
    for (int64_t i = 0; i < 2 * heads; i++)
        add_up(i < heads ? d_key : d_value, i % heads, d_gathered.from(i * entries, 0), keys);
}
