// Attention for `SharedPromptCache`, on heads of `DIM` numbers of type `OPERAND`. `GROUP` queries share a key.

#include "multiply.h"

#include <algorithm>
#include <omp.h>
#include <vector>

const int WHOLE = DIM / LANES * LANES; // the numbers of a head that fill vectors; the rest go one by one
const int64_t READERS = 4;             // that take turns in a thread: memory serves several streams faster than one
const int64_t TURN = most<int64_t>(2, 512 / sizeof(OPERAND[DIM])); // tokens that a reader takes at once

const int64_t QUERY_TILE = 48; // queries that read a prompt in one product

struct Span { // consecutive tokens of one head in a store
    const OPERAND *keys, *values;
    int64_t count;
};

// The tokens from `first` up to `end` of one of the store's `[2 · holders, heads, tokens, DIM]` holders, keys first.
inline Span span(Tensor<OPERAND> store, int64_t holder, int64_t head, int64_t first, int64_t end) {
    first = least(most<int64_t>(first, 0), end);
    return {store.at(holder, head, first), store.at(store.size[0] / 2 + holder, head, first), end - first};
}

// Each key is read once for all the queries, whose sums then also don't wait for each other.
inline void score(Matrix scores, const float (&queries)[GROUP][DIM], Span part) {
    for (int64_t t = 0; t < part.count; t++) {
        const OPERAND *key = part.keys + t * DIM;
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

// In base 2, and in place. The memory must reach to the end of the last vector.
inline void softmax(float *scores, int64_t count) {
    int64_t padded = round_up(count, LANES);
    for (int64_t i = count; i < padded; i++) scores[i] = -__builtin_inff();
    Vector peaks = load(scores), totals = {};
    for (int64_t i = LANES; i < padded; i += LANES) peaks = load(scores + i) > peaks ? load(scores + i) : peaks;
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = most<float>(peak, peaks[i]);
    SIMD for (int64_t i = 0; i < padded; i++) scores[i] = power_of_two(scores[i] - peak);
    for (int64_t i = 0; i < padded; i += LANES) totals += load(scores + i);
    float share = 1 / sum(totals);
    for (int64_t i = 0; i < padded; i += LANES) store(scores + i, load(scores + i) * share);
}

// Add the weighted values from column `FIRST` on, as many vectors at a time as the registers hold.
template <int FIRST = 0> inline void mix(float (&outputs)[GROUP][DIM], Matrix weights, Span part) {
    constexpr int VECTORS = least((WHOLE - FIRST) / LANES, most(1, 12 / GROUP));
    if constexpr (VECTORS > 0) {
        Vector sums[GROUP][VECTORS] = {};
        for (int64_t t = 0; t < part.count; t++) {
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

// A prompt as one key for each of some queries: its score is their log-sum-exp, and its value the weighted mean.
// `queries` is `[DIM, QUERY_TILE]`, and a summary is the value followed by the score.
inline void summarise(Matrix summaries, Matrix queries, int64_t count, Span prompt) {
    int64_t width = round_up(count, LANES);
    Table weights(prompt.count, width, false);
    Prefetch values = {(const char *)prompt.values, 12 * LANES * int64_t(sizeof(float)) / width},
             none = {(const char *)prompt.values};
    multiply<float>(weights, {(float *)prompt.keys, DIM}, queries, prompt.count, DIM, width, values);
    float peaks[QUERY_TILE], totals[QUERY_TILE] = {};
    for (int64_t j = 0; j < width; j += LANES) {
        Vector peak = load(weights[0] + j);
        for (int64_t t = 1; t < prompt.count; t++) peak = load(weights[t] + j) > peak ? load(weights[t] + j) : peak;
        store(peaks + j, peak);
        for (int64_t t = 0; t < prompt.count; t++) {
            float *row = weights[t] + j;
            SIMD for (int i = 0; i < LANES; i++) totals[j + i] += row[i] = power_of_two(row[i] - peaks[j + i]);
        }
    }
    multiply<float>(summaries, weights.transposed(), {(float *)prompt.values, DIM}, count, prompt.count, DIM, none);
    for (int64_t q = 0; q < count; q++) {
        float share = 1 / totals[q];
        for (int d = 0; d < DIM; d++) summaries[q][d] *= share;
        summaries[q][DIM] = peaks[q] + __builtin_log2f(totals[q]);
    }
}

struct Reader { // one token's queries for one key head
    alignas(64) float queries[GROUP][DIM], sums[GROUP][DIM];
    Span prompt, own;
    Matrix summaries; // if there are any, they stand in for the prompt, and come last in `scores`
    Matrix scores;    // and then weights
    OPERAND *outputs;
};

// Visit all the readers' tokens, with their scores. Prompts go whole, since rows share them and so find them cached.
template <class Visit> inline void in_turns(Reader *first, Reader *end, Visit visit) {
    int64_t longest = 0;
    for (Reader *reader = first; reader < end; reader++) {
        visit(*reader, reader->scores, reader->prompt);
        longest = most(longest, reader->own.count);
    }
    for (int64_t t = 0; t < longest; t += TURN)
        for (Reader *reader = first; reader < end; reader++) {
            if (t >= reader->own.count) continue;
            Span own = reader->own, turn = {own.keys + t * DIM, own.values + t * DIM, least(TURN, own.count - t)};
            visit(*reader, reader->scores.from(0, reader->prompt.count + t), turn);
        }
}

inline void attend_together(Reader *first, Reader *end) {
    in_turns(first, end, [](Reader &reader, Matrix scores, Span part) { score(scores, reader.queries, part); });
    for (Reader *reader = first; reader < end; reader++)
        for (int64_t g = 0, count = reader->prompt.count + reader->own.count; g < GROUP; g++) {
            float *scores = reader->scores[g], *summary = reader->summaries.data ? reader->summaries[g] : nullptr;
            if (summary) scores[count] = summary[DIM];
            softmax(scores, count + bool(summary));
            if (summary) SIMD for (int d = 0; d < DIM; d++) reader->sums[g][d] = scores[count] * summary[d];
        }
    in_turns(first, end, [](Reader &reader, Matrix weights, Span part) { mix(reader.sums, weights, part); });
    for (Reader *reader = first; reader < end; reader++)
        for (int g = 0; g < GROUP; g++)
            for (int d = 0; d < DIM; d++) reader->outputs[g * DIM + d] = reader->sums[g][d];
}

struct Bench { // consecutive rows that see all of the same prompt
    int64_t first, count;
};

// Those with enough queries to repay a product, which takes only whole vectors of fp32.
inline std::vector<Bench> find_benches(Tensor<int64_t> prompts, Tensor<int64_t> prompt_lengths, Tensor<int64_t> columns,
                                       int64_t window) {
    std::vector<Bench> benches;
    if (sizeof(OPERAND) < sizeof(float) || WHOLE < DIM || columns.size[1] > 1) return benches;
    for (int64_t first = 0, end; first < columns.size[0]; first = most(end, first + 1)) {
        for (end = first; end < least(columns.size[0], first + QUERY_TILE / GROUP); end++)
            if (*prompts.at(end) != *prompts.at(first) || *prompt_lengths.at(end) + *columns.at(end) >= window) break;
        if ((end - first) * GROUP >= LANES && *prompt_lengths.at(first)) benches.push_back({first, end - first});
    }
    return benches;
}

// Write each row's new keys and values at its `columns` of `own`, and attend to its prompt and its own tokens so far.
// `outputs` is `[rows, tokens, heads, DIM]`, and `query`, `key` and `value` are `[rows, heads, tokens, DIM]`.
KERNEL attend(Tensor<OPERAND> outputs, Tensor<OPERAND> query, Tensor<OPERAND> key, Tensor<OPERAND> value,
              Tensor<OPERAND> shared, Tensor<OPERAND> own, Tensor<int64_t> prompts, Tensor<int64_t> prompt_lengths,
              Tensor<int64_t> columns, int64_t window, float scale) {
    int64_t rows = key.size[0], heads = key.size[1], tokens = key.size[2];
    int64_t together = least(READERS, most<int64_t>(1, heads * rows / omp_get_max_threads()));
    std::vector<Bench> benches = find_benches(prompts, prompt_lengths, columns, window);
    std::vector<bool> seated(rows);
    for (Bench bench : benches) std::fill_n(seated.begin() + bench.first, bench.count, true);
    Table summaries(benches.empty() ? 0 : heads * rows * GROUP, DIM + LANES, false);
#pragma omp parallel
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t head = 0; head < heads; head++)
            for (uint64_t i = 0; i < benches.size(); i++) {
                auto [first, count] = benches[i];
                Table queries(DIM, QUERY_TILE);
                for (int64_t q = 0; q < count * GROUP; q++)
                    for (int d = 0; d < DIM; d++)
                        queries[d][q] = query.at(first + q / GROUP, head * GROUP + q % GROUP)[d] * (scale * LOG2_E);
                summarise(summaries.from((head * rows + first) * GROUP, 0), queries, count * GROUP,
                          span(shared, *prompts.at(first), head, 0, *prompt_lengths.at(first)));
            }
        Table scores(together * GROUP, round_up(shared.size[2] + own.size[2], LANES));
        Reader readers[READERS];
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < heads * rows; first += together)
            for (int64_t t = 0, count = least(together, heads * rows - first); t < tokens; t++) {
                for (int64_t i = 0; i < count; i++) {
                    int64_t head = (first + i) / rows, row = (first + i) % rows;
                    int64_t column = columns.at(row)[t], length = *prompt_lengths.at(row), oldest = column + 1 - window;
                    __builtin_memcpy(own.at(row, head, column), key.at(row, head, t), sizeof(OPERAND[DIM]));
                    __builtin_memcpy(own.at(own.size[0] / 2 + row, head, column), value.at(row, head, t),
                                     sizeof(OPERAND[DIM]));
                    Reader &reader = readers[i] = {};
                    reader.prompt = span(shared, *prompts.at(row), head, length + oldest, length);
                    if (seated[row]) reader.prompt.count = 0, reader.summaries = summaries.from((first + i) * GROUP, 0);
                    reader.own = span(own, row, head, oldest, column + 1);
                    reader.scores = scores.from(i * GROUP, 0), reader.outputs = outputs.at(row, t, head * GROUP);
                    for (int g = 0; g < GROUP; g++)
                        for (int d = 0; d < DIM; d++)
                            reader.queries[g][d] = query.at(row, head * GROUP + g, t)[d] * (scale * LOG2_E);
                }
                attend_together(readers, readers + count);
            }
    }
}
