// Attention for `SharedPromptCache`, on heads of `DIM` numbers of type `OPERAND`. `GROUP` queries share a key.

#include "vectors.h"

struct Span { // consecutive tokens of one head in a store
    const OPERAND *keys, *values;
    int64_t count, next; // how far on the next holder's lie
};

// The tokens from `first` up to `end` of one of the store's `[2 · holders, heads, tokens, DIM]` holders, keys first.
inline Span span(Tensor<OPERAND> store, int64_t holder, int64_t head, int64_t first, int64_t end) {
    first = least(most<int64_t>(first, 0), end);
    return {store.at(holder, head, first), store.at(store.size[0] / 2 + holder, head, first), end - first,
            store.stride[0]};
}

const int WHOLE = DIM / LANES * LANES; // the numbers of a head that fill vectors; the rest go one by one

// Memory never idles: a row's values arrive while its keys are read, and the next row's keys while its values are.
inline void prefetch(const OPERAND *head) {
    for (int d = 0; d < DIM; d += 64 / sizeof(OPERAND)) __builtin_prefetch(head + d, 0, 2);
}

// Each key is read once for all the queries, whose sums then also don't wait for each other.
inline void score(Matrix scores, const float (&queries)[GROUP][DIM], Span part) {
    for (int64_t t = 0; t < part.count; t++) {
        const OPERAND *key = part.keys + t * DIM;
        prefetch(part.values + t * DIM);
        Vector products[GROUP] = {};
        UNROLLED for (int d = 0; d < WHOLE; d += LANES) {
            UNROLLED for (int g = 0; g < GROUP; g++) { products[g] += load(queries[g] + d) * load(key + d); }
        }
        UNROLLED for (int g = 0; g < GROUP; g++) {
            scores[g][t] = sum(products[g]);
            for (int d = WHOLE; d < DIM; d++) scores[g][t] += queries[g][d] * key[d];
        }
    }
}

// Add the weighted values from column `FIRST` on, as many vectors at a time as the registers hold.
template <int FIRST = 0> inline void mix(float (&outputs)[GROUP][DIM], Matrix weights, Span part) {
    constexpr int VECTORS = least((WHOLE - FIRST) / LANES, most(1, 12 / GROUP));
    if constexpr (VECTORS > 0) {
        Vector sums[GROUP][VECTORS] = {};
        for (int64_t t = 0; t < part.count; t++) {
            if (!FIRST) prefetch(part.keys + part.next + t * DIM);
            UNROLLED for (int i = 0; i < VECTORS; i++) {
                UNROLLED for (int g = 0; g < GROUP; g++) {
                    sums[g][i] += weights[g][t] * load(part.values + t * DIM + FIRST + i * LANES);
                }
            }
        }
        UNROLLED for (int g = 0; g < GROUP; g++) {
            UNROLLED for (int i = 0; i < VECTORS; i++) { *(Vector *)(outputs[g] + FIRST + i * LANES) += sums[g][i]; }
        }
        mix<FIRST + VECTORS * LANES>(outputs, weights, part);
    } else {
        for (int g = 0; g < GROUP; g++)
            for (int64_t t = 0; t < part.count; t++)
                for (int d = WHOLE; d < DIM; d++) outputs[g][d] += weights[g][t] * part.values[t * DIM + d];
    }
}

// One token's queries for one key head.
inline void attend_token(OPERAND *outputs, const OPERAND *query, int64_t query_stride, Span prompt, Span own,
                         float scale, Matrix scores) {
    float queries[GROUP][DIM], sums[GROUP][DIM] = {};
    for (int g = 0; g < GROUP; g++)
        for (int d = 0; d < DIM; d++) queries[g][d] = query[g * query_stride + d] * scale;
    score(scores, queries, prompt);
    score(scores.from(0, prompt.count), queries, own);
    for (int g = 0; g < GROUP; g++) softmax(scores[g], prompt.count + own.count);
    mix(sums, scores, prompt);
    mix(sums, scores.from(0, prompt.count), own);
    for (int g = 0; g < GROUP; g++)
        for (int d = 0; d < DIM; d++) outputs[g * DIM + d] = sums[g][d];
}

// Write each row's new keys and values at its `columns` of `own`, and attend to its prompt and its own tokens so far.
// `outputs` is `[rows, tokens, heads, DIM]`, and `query`, `key` and `value` are `[rows, heads, tokens, DIM]`.
KERNEL attend(Tensor<OPERAND> outputs, Tensor<OPERAND> query, Tensor<OPERAND> key, Tensor<OPERAND> value,
              Tensor<OPERAND> shared, Tensor<OPERAND> own, Tensor<int64_t> prompts, Tensor<int64_t> prompt_lengths,
              Tensor<int64_t> columns, int64_t window, float scale) {
    int64_t rows = key.size[0], heads = key.size[1], tokens = key.size[2];
#pragma omp parallel
    {
        Table scores(GROUP, round_up(shared.size[2] + own.size[2], LANES));
#pragma omp for collapse(2) schedule(static)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t row = 0; row < rows; row++)
                for (int64_t t = 0; t < tokens; t++) {
                    int64_t column = columns.at(row)[t], length = *prompt_lengths.at(row), first = column + 1 - window;
                    __builtin_memcpy(own.at(row, head, column), key.at(row, head, t), sizeof(OPERAND[DIM]));
                    __builtin_memcpy(own.at(own.size[0] / 2 + row, head, column), value.at(row, head, t),
                                     sizeof(OPERAND[DIM]));
                    Span prompt = span(shared, *prompts.at(row), head, length + first, length);
                    attend_token(outputs.at(row, t, head * GROUP), query.at(row, head * GROUP, t), query.stride[1],
                                 prompt, span(own, row, head, first, column + 1), scale, scores);
                }
    }
}
