// A large matrix product in fp32, for AVX2 processors whose adders would otherwise idle beside their multipliers.
//
// By Winograd's identity (1968), a·b + c·d = (a + d)(c + b) − a·c − b·d. Where a and c come from a row of the left
// operand and b and d from a column of the right, the last two products are shared by a whole row or column of the
// result. So two additions replace a multiplication. Half of the terms go that way, to keep both kinds of unit busy.

#define LANES 8
#include "panels.h"

#include <atomic>
#include <omp.h>
#include <vector>

const int64_t ROWS = 4, COLUMNS = 16; // of a tile, whose sums stay in registers
const int64_t BLOCK = 168;            // rows at a time, whose panels stay in a core's cache
const int64_t LAST_PANELS = 16;       // during which the next block is fetched: any sooner, it would be evicted again

// In assembly, since it needs all 16 registers and compilers then spill some. Each turn also fetches `pace` bytes
// ahead.
inline void add_terms(Vector (&sums)[ROWS][2], const float *left, const float *right, int64_t turns, const char *ahead,
                      int64_t pace) {
    asm(R"(
        .macro pair at, near, far
            vbroadcastss \at(%[left]), %%ymm12; vbroadcastss \at+16(%[left]), %%ymm13
            vaddps %%ymm10, %%ymm12, %%ymm14; vaddps %%ymm8, %%ymm13, %%ymm15; vfmadd231ps %%ymm14, %%ymm15, \near
            vaddps %%ymm11, %%ymm12, %%ymm12; vaddps %%ymm9, %%ymm13, %%ymm13; vfmadd231ps %%ymm12, %%ymm13, \far
        .endm
        .macro single at, near, far
            vbroadcastss \at(%[left]), %%ymm12; vfmadd231ps %%ymm12, %%ymm8, \near; vfmadd231ps %%ymm12, %%ymm9, \far
        .endm
        .macro each_row step, k
            vmovaps 64*(\k)(%[right]), %%ymm8; vmovaps 64*(\k)+32(%[right]), %%ymm9
            \step 16*(\k), %0, %1; \step 16*(\k)+4, %2, %3; \step 16*(\k)+8, %4, %5; \step 16*(\k)+12, %6, %7
        .endm
        .p2align 6
    1:  .irp k, 0, 4, 8
            vmovaps 64*\k+64(%[right]), %%ymm10; vmovaps 64*\k+96(%[right]), %%ymm11
            each_row pair, \k; each_row single, \k+2; each_row single, \k+3
        .endr
        prefetcht1 (%[ahead]); add %[pace], %[ahead]
        add $16*12, %[left]; add $64*12, %[right]; dec %[turns]; jnz 1b
        .purgem pair; .purgem single; .purgem each_row)"
        : "+x"(sums[0][0]), "+x"(sums[0][1]), "+x"(sums[1][0]), "+x"(sums[1][1]), "+x"(sums[2][0]), "+x"(sums[2][1]),
          "+x"(sums[3][0]),
          "+x"(sums[3][1]), [left] "+&r"(left), [right] "+&r"(right), [turns] "+&r"(turns), [ahead] "+&r"(ahead)
        : [pace] "r"(pace)
        : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

// Memory to fetch while tiles are computed. Each takes one of the `runs`, and the next begins a `step` further.
struct Fetch {
    const void *next;
    int64_t pace, step, runs;

    // What `pack` will read: a row of memory in each run, or of a single panel in each turn.
    static Fetch of(Matrix from, int64_t depth, int64_t columns, int64_t turns) {
        const int64_t size = sizeof(float), spare = 3; // since rows need not be aligned
        if (from.column_stride != 1) return {from.data, size * STRIDE + spare, size * from.column_stride, columns};
        if (columns > COLUMNS) return {from.data, size * columns / turns + spare, size * from.row_stride, depth};
        return {from.data, size * from.row_stride, size * from.row_stride * turns, STRIDE};
    }
};

inline void write_tile(Matrix out, Vector (&sums)[ROWS][2], int64_t rows, int64_t columns, bool add) {
    UNROLLED for (int i = 0; i < ROWS; i++) {
        UNROLLED for (int j = 0; j < 2; j++) {
            float *to = out[i] + j * LANES;
            Vector part = sums[i][j];
            if (rows >= ROWS && columns >= COLUMNS)
                store(to, add ? load(to) + part : part);
            else if (i < rows)
                for (int n = 0; n < least<int64_t>(LANES, columns - j * LANES); n++)
                    to[n] = add ? to[n] + part[n] : part[n];
        }
    }
}

// A block's rows times one panel of the right operand.
__attribute__((noinline)) static void multiply_block(Matrix out, const Panel<ROWS> *left, const Panel<COLUMNS> &right,
                                                     int64_t rows, int64_t turns, int64_t columns, bool add, Fetch soon,
                                                     Fetch &later) {
    for (; rows > 0; rows -= ROWS, out = out.from(ROWS, 0), left++) {
        Vector sums[ROWS][2];
        UNROLLED for (int i = 0; i < ROWS; i++) {
            __builtin_prefetch(out[i], 1), __builtin_prefetch(out[i] + COLUMNS - 1, 1);
            UNROLLED for (int j = 0; j < 2; j++) sums[i][j] = -left->excess[i] - load(right.excess + j * LANES);
        }
        const char *ahead = (const char *)left;
        int64_t pace = 0;
        if (Fetch &fetch = soon.runs ? soon : later; fetch.runs)
            ahead = (const char *)fetch.next, pace = fetch.pace, fetch.next = ahead + fetch.step, fetch.runs--;
        add_terms(sums, left->numbers[0], right.numbers[0], turns, ahead, pace);
        UNROLLED for (int i = 0; i < ROWS; i++) {
            UNROLLED for (int j = 0; j < 2; j++) sums[i][j] =
                sums[i][j] * left->scales[i] * load(right.scales + j * LANES);
        }
        if (rows >= ROWS && columns >= COLUMNS) // apart, so that its sums stay in registers
            write_tile(out, sums, ROWS, COLUMNS, add);
        else
            write_tile(out, sums, rows, columns, add);
    }
}

// The first thread to need a panel of the right operand packs it, having fetched it during the one before.
enum State { RAW, CLAIMED, PACKED };

template <class Pack> inline void pack_once(std::atomic<State> &state, Pack pack) {
    if (State raw = RAW; state == RAW && state.compare_exchange_strong(raw, CLAIMED))
        pack(), state.store(PACKED, std::memory_order_release);
    while (state != PACKED) __builtin_ia32_pause();
}

inline Matrix as_matrix(Tensor<float> tensor, bool transposed) {
    Matrix matrix = {tensor.data, tensor.stride[0]};
    return transposed ? matrix.transposed() : matrix;
}

// `outputs` becomes, or has added to it, the product of the operands or of their transposes. None may be empty.
KERNEL product(Tensor<float> outputs, Tensor<float> left, int64_t transpose_left, Tensor<float> right,
               int64_t transpose_right, int64_t add) {
    Matrix out = as_matrix(outputs, false), a = as_matrix(left, !transpose_left), b = as_matrix(right, transpose_right);
    int64_t rows = outputs.size[0], columns = outputs.size[1], terms = left.size[!transpose_left];
    int64_t passes = round_up(terms, DEPTH) / DEPTH, pass = round_up(round_up(terms, passes) / passes, STRIDE);
    int64_t down = round_up(rows, ROWS) / ROWS, across = round_up(columns, COLUMNS) / COLUMNS;
    int64_t blocks = round_up(round_up(rows, BLOCK) / BLOCK, omp_get_max_threads());
    static thread_local std::vector<Panel<COLUMNS>> kept; // made afresh, they would splinter the heap
    kept.resize(most<int64_t>(across, kept.size()));
    Panel<COLUMNS> *rights = kept.data();
    Scratch<int64_t> taken(passes * blocks * 8); // how many of a block's panels; a cache line for each count
    std::vector<std::atomic<State>> states(passes * across);
    auto top = [&](int64_t block) { return least(rows, block * down / blocks * ROWS); };
#pragma omp parallel
    for (int64_t k = 0; k < terms; k += pass) {
        int64_t depth = least(pass, terms - k), turns = round_up(depth, STRIDE) / STRIDE;
        int64_t share = blocks / omp_get_num_threads(), own = share * omp_get_thread_num();
        std::atomic<State> *state = &states[k / pass * across];
        auto fetch_left = [&](int64_t term, int64_t block) {
            return term < terms ? Fetch::of(a.from(term, top(block)), depth, top(block + 1) - top(block), turns)
                                : Fetch{};
        };
        auto fetch_right = [&](int64_t j) {
            if (state[j] == RAW) return Fetch::of(b.from(k, j * COLUMNS), depth, COLUMNS, turns);
            return Fetch{rights + j, 64, 64 * turns, STRIDE + 1};
        };
        // A thread starts on its own blocks, and then helps with the others'. Cores that are shared differ in speed.
        for (int64_t turn = 0; turn < blocks; turn++) {
            int64_t block = (own + turn) % blocks, first = top(block), count = top(block + 1) - first;
            int64_t *next = taken + (k / pass * blocks + block) * 8, begun = __atomic_load_n(next, __ATOMIC_RELAXED);
            if (!count || (begun && across - begun < 8)) continue; // what is left would not repay the packing
            Panel<ROWS> lefts[BLOCK / ROWS];
            pack(lefts, a.from(k, first), depth, count);
            Fetch nothing = {}, next_block = turn + 1 < share ? fetch_left(k, block + 1) : fetch_left(k + pass, own);
            for (int64_t n; (n = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < across;) {
                int64_t j = (n + block * across / blocks) % across; // so threads begin by packing different panels
                int64_t wide = least(COLUMNS, columns - j * COLUMNS);
                pack_once(state[j], [&] { pack(rights + j, b.from(k, j * COLUMNS), depth, wide); });
                multiply_block(out.from(first, j * COLUMNS), lefts, rights[j], count, turns, wide, add || k,
                               fetch_right((j + 1) % across), across - n <= LAST_PANELS ? next_block : nothing);
            }
        }
#pragma omp barrier
    }
}
