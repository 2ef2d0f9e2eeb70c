// A whole block on one new token of each row, all of type `OPERAND`: what blocks.py does, without Python between the
// kernels.

#include "cache.cpp"
#include "product.cpp"
#include "tokenwise.cpp"

struct Linear {
    View<OPERAND> weight, bias; // which may be empty

    void apply(Tensor<OPERAND> outputs, Tensor<OPERAND> inputs) const {
        product(outputs, inputs, weight);
        for (int64_t row = 0; row < outputs.size[0]; row++)
            SIMD for (int64_t i = 0; i < bias.size[0]; i++) outputs.at(row)[i] = outputs.at(row)[i] + bias.data[i];
    }
};

struct Weights { // as in decoding.py. The norms of queries and keys may be empty
    Linear qkv, out, gate, up, down;
    View<OPERAND> attention_norm, mlp_norm, query_norm, key_norm;
};

struct Tokens : Scratch<OPERAND>, View<OPERAND> {
    Tokens(int64_t rows, int64_t width)
        : Scratch(rows * width, false), View<OPERAND>{*this, {rows, width}, {width, 1}} {}
    View<OPERAND> heads(int64_t first, int64_t count) const { // as `[rows, heads, 1, DIM]`
        return {at(0, first * DIM), {size[0], count, 1, DIM}, {size[1], DIM}};
    }
};

inline void add(Tensor<OPERAND> total, Tensor<OPERAND> a, Tensor<OPERAND> b) {
    EACH_TOKEN (a) SIMD for (int64_t i = 0; i < a.size[1]; i++) total.at(t)[i] = a.at(t)[i] + b.at(t)[i];
}

inline View<OPERAND> flat(Tensor<OPERAND> x) { return {x.data, {x.size[0], x.size[2]}, {x.stride[0], 1}}; }

// The first four are `[rows, 1, features]`. The arguments from `shared` on are those of `attend`.
KERNEL step(Tensor<OPERAND> outputs, Tensor<OPERAND> inputs, Tensor<OPERAND> cos, Tensor<OPERAND> sin, const Weights &w,
            float epsilon, Tensor<OPERAND> shared, Tensor<OPERAND> own, Tensor<int64_t> prompts,
            Tensor<int64_t> prompt_lengths, Tensor<int64_t> columns, int64_t window, float scale) {
    int64_t rows = inputs.size[0], width = inputs.size[2], keys = own.size[1], queries = GROUP * keys;
    Tokens normed(rows, width), change(rows, width), mixed(rows, (queries + 2 * keys) * DIM);
    Tokens attended(rows, queries * DIM), gate(rows, w.gate.weight.size[0]), up(rows, gate.size[1]);

    norm(normed, flat(inputs), w.attention_norm, epsilon);
    w.qkv.apply(mixed, normed);
    for (int64_t head = 0; head < queries + keys && w.query_norm.size[0]; head++) {
        View<OPERAND> part = {mixed.at(0, head * DIM), {rows, DIM}, {mixed.size[1], 1}};
        norm(part, part, head < queries ? w.query_norm : w.key_norm, epsilon);
    }
    rotate(mixed, flat(cos), flat(sin), queries + keys, 1);
    attend({attended.at(0), {rows, 1, queries, DIM}, {queries * DIM, 0, DIM}}, mixed.heads(0, queries),
           mixed.heads(queries, keys), mixed.heads(queries + keys, keys), shared, own, prompts, prompt_lengths, columns,
           window, scale);
    w.out.apply(change, attended);
    add(flat(outputs), flat(inputs), change);

    norm(normed, flat(outputs), w.mlp_norm, epsilon);
    w.gate.apply(gate, normed);
    w.up.apply(up, normed);
    gated(gate, gate, up);
    w.down.apply(change, gate);
    add(flat(outputs), flat(outputs), change);
}
