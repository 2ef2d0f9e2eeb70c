// The steps of a block that treat each token alone, on `[tokens, features]`.
// `STREAM` is the type of the residual stream and the norms' weights, and `OPERAND` that of the matrix products.

#include "common.h"

#define EACH_TOKEN(tensor) _Pragma("omp parallel for") for (int64_t t = 0; t < tensor.size[0]; t++)

inline float inverse_rms(const STREAM *x, int64_t width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
    return 1 / __builtin_sqrtf(squares / width + epsilon);
}

KERNEL norm(Tensor<OPERAND> outputs, Tensor<STREAM> inputs, Tensor<STREAM> weight, float epsilon) {
    int64_t width = inputs.size[1];
    EACH_TOKEN (inputs) {
        STREAM *x = inputs.at(t), *w = weight.data;
        OPERAND *y = outputs.at(t);
        float factor = inverse_rms(x, width, epsilon);
        SIMD for (int64_t i = 0; i < width; i++) y[i] = x[i] * factor * w[i];
    }
}

// The weight's gradient is the sum of the rows of `d_weights`, to each of which a share of the tokens adds.
KERNEL norm_backward(Tensor<STREAM> d_inputs, Tensor<float> d_weights, Tensor<OPERAND> d_outputs, Tensor<STREAM> inputs,
                     Tensor<STREAM> weight, float epsilon) {
    int64_t tokens = inputs.size[0], width = inputs.size[1], shares = d_weights.size[0];
#pragma omp parallel for
    for (int64_t share = 0; share < shares; share++)
        for (int64_t t = share * tokens / shares; t < (share + 1) * tokens / shares; t++) {
            STREAM *x = inputs.at(t), *w = weight.data, *d_x = d_inputs.at(t);
            OPERAND *d_y = d_outputs.at(t);
            float *d_w = d_weights.at(share), factor = inverse_rms(x, width, epsilon), along = 0;
#pragma omp simd reduction(+ : along)
            for (int64_t i = 0; i < width; i++) {
                d_w[i] += d_y[i] * x[i] * factor;
                along += d_y[i] * x[i] * factor * w[i];
            }
            along *= factor / width; // the part along the inputs only rescales them, which the norm undoes
            SIMD for (int64_t i = 0; i < width; i++) d_x[i] = (d_y[i] * w[i] - x[i] * along) * factor;
        }
}

inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// silu(gate) · up
KERNEL gated(Tensor<OPERAND> outputs, Tensor<OPERAND> gate, Tensor<OPERAND> up) {
    int64_t width = gate.size[1];
    EACH_TOKEN (gate) {
        OPERAND *y = outputs.at(t), *g = gate.at(t), *u = up.at(t);
        SIMD for (int64_t i = 0; i < width; i++) y[i] = g[i] * sigmoid(g[i]) * u[i];
    }
}

// `outputs` holds their gradient on entry, and their values on return. `d_gate` and `d_up` may be `gate` and `up`.
KERNEL gated_backward(Tensor<OPERAND> d_gate, Tensor<OPERAND> d_up, Tensor<OPERAND> outputs, Tensor<OPERAND> gate,
                      Tensor<OPERAND> up) {
    int64_t width = gate.size[1];
    EACH_TOKEN (gate) {
        OPERAND *d_gs = d_gate.at(t), *d_us = d_up.at(t), *ys = outputs.at(t), *gs = gate.at(t), *us = up.at(t);
        SIMD for (int64_t i = 0; i < width; i++) {
            float g = gs[i], u = us[i], d_y = ys[i], open = sigmoid(g);
            d_gs[i] = d_y * u * open * (1 + g * (1 - open));
            d_us[i] = d_y * g * open;
            ys[i] = g * open * u;
        }
    }
}

// Rotary positions on the first `heads` heads of each token, in place. A `direction` of -1 is the backward pass.
KERNEL rotate(Tensor<OPERAND> mixed, Tensor<STREAM> cos, Tensor<STREAM> sin, int64_t heads, float direction) {
    int64_t half = cos.size[1] / 2;
    EACH_TOKEN (mixed)
        for (int64_t head = 0; head < heads; head++) {
            OPERAND *first = mixed.at(t) + 2 * half * head, *second = first + half;
            STREAM *c = cos.at(t), *s = sin.at(t);
            SIMD for (int64_t i = 0; i < half; i++) {
                float a = first[i], b = second[i];
                first[i] = a * c[i] - direction * b * s[i];
                second[i] = b * c[i] + direction * a * s[i];
            }
        }
}
