// A large matrix product in bf16, for processors that multiply pairs of such numbers in one instruction.
//
// An operand in fp32 is rounded as it is copied into panels. So a weight needs no cast of its own, and the sums reach
// an fp32 result, such as a gradient, without a rounding or a temporary.

#include "multiply.h"

#include <omp.h>

const int64_t SIDE = 48; // columns of a panel, which is `[pairs of terms, SIDE]`
const int64_t ROWS = 8;  // of the result at a time

struct Operand { // as in matmul.py: `[columns, terms]`, or its transpose
    View<char> matrix;
    int64_t transposed, width; // in bytes, of a number

    int64_t columns() const { return matrix.size[transposed]; }
    int64_t terms() const { return matrix.size[!transposed]; }
    char *at(int64_t i, int64_t j) const { return matrix.data + (i * matrix.stride[0] + j) * width; }

    void prefetch(int64_t i, int64_t j, int64_t rows, int64_t count) const {
        for (int64_t row = i; row < i + rows; row++)
            for (int64_t byte = 0; byte < count * width + 32; byte += 64) __builtin_prefetch(at(row, j) + byte, 0, 2);
    }

    // One of so many parts of what a panel is made from.
    void prefetch_part(int64_t place, int64_t part, int64_t parts) const {
        int64_t count = terms() / parts + 1, strips = SIDE / ROWS;
        if (transposed) return prefetch(part * count, place * SIDE, count, SIDE);
        count = terms() * strips / parts + 1;
        prefetch(place * SIDE + part % strips * ROWS, part / strips * count, ROWS, count);
    }
};

template <int ROOM, class T> inline void copy_rounded(bfloat16 (&to)[ROOM], const T *from, int64_t count) {
    if (count < ROOM)
        for (int i = 0; i < ROOM; i++) to[i] = i < count ? float(from[i]) : 0.0f;
    else if (sizeof(T) == sizeof(bfloat16))
        __builtin_memcpy(to, from, sizeof to);
    else
        for (int i = 0; i < ROOM; i += LANES) store(to + i, load(from + i));
}

// From `[terms, columns]`.
template <class T> void pack_down(Matrix panel, const T *from, int64_t stride, int64_t terms, int64_t columns) {
    for (int64_t k = 0; k < terms; k += 2) {
        bfloat16 rows[2][SIDE];
        for (int i = 0; i < 2; i++) {
            const T *row = from + (k + i) * stride;
            for (int j = 0; j <= SIDE; j += 64 / sizeof(T)) __builtin_prefetch(row + 16 * stride + j);
            copy_rounded(rows[i], row, k + i < terms ? columns : 0);
        }
        for (int j = 0; j < SIDE; j += LANES) store(panel[k / 2] + j, paired(rows[0] + j, rows[1] + j));
    }
}

// From `[columns, terms]`.
template <class T> void pack_across(Matrix panel, const T *from, int64_t stride, int64_t terms, int64_t columns) {
    const int64_t PAIRS = 32;
    for (int64_t j = 0; j < SIDE; j += 4)
        for (int64_t k = 0; k < terms; k += 2 * PAIRS) {
            bfloat16 rows[4][2 * PAIRS];
            float pairs[4 * PAIRS];
            int64_t count = least(2 * PAIRS, terms - k);
            for (int i = 0; i < 4; i++) {
                const T *row = from + (j + i) * stride + k;
                for (int n = 0; n < 2 * PAIRS; n += 64 / sizeof(T)) __builtin_prefetch(row + 4 * stride + n);
                copy_rounded(rows[i], row, j + i < columns ? count : 0);
            }
            __builtin_memcpy(pairs, rows, sizeof rows);
            transpose(panel.from(k / 2, j), {pairs, PAIRS}, 4, (count + 1) / 2);
        }
}

// Zeros fill up the last panel and the last pair.
template <class T> void pack_numbers(Matrix panel, const Operand &from, int64_t first) {
    int64_t stride = from.matrix.stride[0], columns = least(SIDE, from.columns() - first);
    if (from.transposed) return pack_down(panel, (T *)from.at(0, first), stride, from.terms(), columns);
    pack_across(panel, (T *)from.at(first, 0), stride, from.terms(), columns);
}

inline void pack(Matrix panel, const Operand &from, int64_t place) {
    (from.width == sizeof(float) ? pack_numbers<float> : pack_numbers<bfloat16>)(panel, from, place * SIDE);
}

// A panel's transpose, where it lies if it can be.
inline Matrix as_pairs(const Operand &from, int64_t place, Matrix room) {
    int64_t stride = from.matrix.stride[0];
    bool whole = stride % 2 == 0 && from.terms() % 2 == 0 && uintptr_t(from.at(0, 0)) % sizeof(float) == 0;
    if (!from.transposed && from.width == sizeof(bfloat16) && whole)
        return {(float *)from.at(place * SIDE, 0), stride / 2};
    pack(room, from, place);
    return room.transposed();
}

template <class T> inline void write(T *to, const float *sums, int64_t count, bool add) {
    if (count < SIDE)
        for (int j = 0; j < count; j++) to[j] = add ? to[j] + sums[j] : sums[j];
    else
        for (int j = 0; j < SIDE; j += LANES) store(to + j, add ? load(to + j) + load(sums + j) : load(sums + j));
}

// `outputs` becomes, or has added to it, `left` times the transpose of `right`. None may be empty. `room` has a row for
// each panel of `right` and for each thread.
KERNEL product(const Operand &outputs, const Operand &left, const Operand &right, Tensor<float> room, int64_t add) {
    int64_t rows = left.columns(), columns = right.columns(), pairs = (left.terms() + 1) / 2;
    int64_t down = round_up(rows, SIDE) / SIDE, across = round_up(columns, SIDE) / SIDE;
    int64_t threads = room.size[0] - across, shares = least(across, 1 + 4 * threads / down);
    alignas(64) int64_t taken = 0; // a task is a panel of `left` times a share of those of `right`
    auto take = [&] { return __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED); };
    auto panel = [&](int64_t place) { return Matrix{room.at(place), SIDE}; };
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t j = 0; j < across; j++) pack(panel(j), right, j);
        for (int64_t task = take(), next; task < down * shares; task = next) {
            int64_t top = task % down * SIDE, first = task / down * across / shares;
            int64_t end = (task / down + 1) * across / shares, part = 0;
            Matrix own = as_pairs(left, task % down, panel(across + omp_get_thread_num()));
            next = take();
            for (int64_t j = first; j < end; j++) {
                Prefetch ahead = {(char *)room.at(j + 1 < end ? j + 1 : first), 16};
                int64_t wide = least(SIDE, columns - j * SIDE);
                for (int64_t i = top; i < least(rows, top + SIDE); i += ROWS) {
                    alignas(64) float sums[ROWS][SIDE];
                    int64_t high = least(ROWS, rows - i);
                    outputs.prefetch(i, j * SIDE, high, wide);
                    left.prefetch_part(next % down, part++, (end - first) * SIDE / ROWS);
                    multiply<bfloat16, ROWS>({sums[0], SIDE}, own.from(i - top, 0), panel(j), high, pairs,
                                             round_up(wide, LANES), ahead);
                    for (int64_t row = 0; row < high; row++)
                        if (char *to = outputs.at(i + row, j * SIDE); outputs.width == sizeof(float))
                            write((float *)to, sums[row], wide, add);
                        else
                            write((bfloat16 *)to, sums[row], wide, add);
                }
            }
        }
    }
}
