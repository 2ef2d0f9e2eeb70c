// Vectors as wide as the processor's registers.

#include "common.h"

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

inline Vector load(const float *numbers) { return *(const Vector *)numbers; }
inline void store(float *numbers, Vector vector) { *(Vector *)numbers = vector; }

inline Vector load(const bfloat16 *numbers) {
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    Words words;
    for (int i = 0; i < LANES; i++) words[i] = numbers[i].bits;
    return (Vector)(words << 16);
}

// By halves, since a sum in order waits for each addition.
inline float sum(Vector vector) {
    typedef float Four __attribute__((vector_size(16)));
    Four fours[LANES / 4], total;
    __builtin_memcpy(fours, &vector, sizeof vector);
    total = fours[0];
    for (int i = 1; i < LANES / 4; i++) total += fours[i];
    total += Four{total[2], total[3], total[2], total[3]};
    return total[0] + total[1];
}

// In place. The memory must reach to the end of the last vector, and holds zeros there afterwards.
inline void softmax(float *scores, int64_t count) {
    int64_t padded = round_up(count, LANES);
    for (int64_t i = count; i < padded; i++) scores[i] = -__builtin_inff();
    Vector peaks = load(scores), totals = {};
    for (int64_t i = LANES; i < padded; i += LANES) peaks = load(scores + i) > peaks ? load(scores + i) : peaks;
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = most<float>(peak, peaks[i]);
    SIMD for (int64_t i = 0; i < padded; i++) scores[i] = exponential(scores[i] - peak);
    for (int64_t i = 0; i < padded; i += LANES) totals += load(scores + i);
    float share = 1 / sum(totals);
    for (int64_t i = 0; i < padded; i += LANES) store(scores + i, load(scores + i) * share);
}
