// What sampling and scoring need of a softmax over `[rows, words]` in fp32, in passes over a row that is in the cache.

#include "common.h"

struct Odds { // sums of e^(logit − peak), plain and weighted by that exponent
    float total, moment;
};

inline float greatest(const float *logits, int64_t count) {
    float peak = -__builtin_inff();
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < count; i++) peak = most(peak, logits[i]);
    return peak;
}

inline Odds sum_odds(const float *logits, int64_t count, float peak, float temperature) {
    float total = 0, moment = 0, factor = 1 / temperature;
#pragma omp simd reduction(+ : total, moment)
    for (int64_t i = 0; i < count; i++) {
        float exponent = most((logits[i] - peak) * factor, -100.0f), odds = exponential(exponent); // 0 · −inf is NaN
        total += odds, moment += odds * exponent;
    }
    return {total, moment};
}

const int64_t PART = 512; // words in a sum in fp32, whose error would grow with a whole vocabulary

// A row's softmax. `ends` takes the running total after each part.
struct Summary {
    float peak, log_total, entropy;

    Summary(const float *logits, int64_t words, float temperature, double *ends = nullptr) {
        double total = 0, moment = 0;
        peak = greatest(logits, words);
        for (int64_t first = 0; first < words; first += PART) {
            Odds part = sum_odds(logits + first, least(PART, words - first), peak, temperature);
            total += part.total, moment += part.moment;
            if (ends) ends[first / PART] = total;
        }
        log_total = __builtin_log(total), entropy = log_total - moment / total;
    }
};

// Each row's log-sum-exp and entropy.
KERNEL summarise(Tensor<float> masses, Tensor<float> entropies, Tensor<float> logits) {
#pragma omp parallel for
    for (int64_t row = 0; row < logits.size[0]; row++) {
        Summary softmax(logits.at(row), logits.size[1], 1);
        *masses.at(row) = softmax.peak + softmax.log_total, *entropies.at(row) = softmax.entropy;
    }
}

// A logit becomes −p · (intercept + slope · log p).
KERNEL pull(Tensor<float> logits, Tensor<float> masses, Tensor<float> intercepts, Tensor<float> slopes) {
#pragma omp parallel for
    for (int64_t row = 0; row < logits.size[0]; row++) {
        float *x = logits.at(row), mass = *masses.at(row), intercept = *intercepts.at(row), slope = *slopes.at(row);
        SIMD for (int64_t i = 0; i < logits.size[1]; i++) {
            float log_p = most(x[i] - mass, -100.0f);
            x[i] = -exponential(log_p) * (intercept + slope * log_p);
        }
    }
}

// One of the first `words`, by inverse CDF. Where rounding leaves a target beyond the end of its part, the last
// possible word there is drawn.
KERNEL draw(Tensor<int64_t> tokens, Tensor<float> logprobs, Tensor<float> entropies, Tensor<float> logits,
            Tensor<float> uniforms, float temperature, int64_t words) {
    int64_t parts = round_up(words, PART) / PART, last = (parts - 1) * PART;
#pragma omp parallel for
    for (int64_t row = 0; row < logits.size[0]; row++) {
        const float *x = logits.at(row);
        Scratch<double> ends(round_up(logits.size[1], PART) / PART);
        Summary softmax(x, logits.size[1], temperature, ends);
        ends[parts - 1] = sum_odds(x + last, words - last, softmax.peak, temperature).total;
        if (last) ends[parts - 1] += ends[parts - 2];
        auto exponent = [&](int64_t word) { return (x[word] - softmax.peak) * (1 / temperature); };
        double target = *uniforms.at(row) * ends[parts - 1];
        int64_t part = 0;
        while (ends[part] <= target && ends[part] < ends[parts - 1]) part++;
        int64_t token = part * PART;
        double total = part ? ends[part - 1] : 0;
        for (int64_t word = token; word < least(words, (part + 1) * PART) && total <= target; word++)
            if (float odds = exponential(exponent(word))) total += odds, token = word;
        *tokens.at(row) = token;
        *logprobs.at(row) = exponent(token) - softmax.log_total, *entropies.at(row) = softmax.entropy;
    }
}
