// norm_multiply_dropout on the host. Built with DTYPE, IS_NEED_DROP and DROP_ALL.
#include <atomic>

#include "include/dropout.h"
#include "include/scratch.h"
#include "tiling.h"

namespace bn3dlab {
namespace {

using T = DTYPE;
constexpr int64_t kStep = 32;  // columns in an iteration: a word of the mask
constexpr int kVectors = kStep / kLanes;

struct Work {
    const T *x, *u;
    const Vec *weight, *bias;
    T* output;
    float *mean, *var;
    Dropout dropout;
    float eps;
    RowTiles tiles;
    std::atomic<bool>* no_memory;
};

void widen(const T* from, int64_t count, Vec* to) {
    int64_t c = 0;
    for (; c + kLanes <= count; c += kLanes) *to++ = load(from + c);
    if (c < count) *to = load_first(from + c, count - c);
}

// In float64, and in kStep lanes on every machine, so that the bits do not depend on the CPU.
template <class Term>
BN3DLAB_INLINE double mean_of(const Vec* row, int64_t count, Term term) {
    const float* x = reinterpret_cast<const float*>(row);
    double sums[kStep]{};
    int64_t c = 0;
    for (; c + kStep <= count; c += kStep)
        for (int lane = 0; lane < kStep; ++lane) sums[lane] += term(x[c + lane]);
    double rest = 0;
    for (; c < count; ++c) rest += term(x[c]);
#pragma GCC unroll 5
    for (int half = kStep / 2; half; half /= 2)
        for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    return (sums[0] + rest) / count;
}

BN3DLAB_INLINE void run_row(const Work& w, int64_t row, Vec* x) {
    const int64_t columns = w.tiles.columns, start = row * columns;
    widen(w.x + start, columns, x);
    // Two passes: the mean of squares minus the squared mean cancels when the mean is large.
    const double mean = mean_of(x, columns, [](double value) { return value; });
    const double var = mean_of(x, columns, [&](double value) { return (value - mean) * (value - mean); });
    // The mean in two parts, since its rounding to fp32 can be as large as the row's spread.
    const float high = static_cast<float>(mean), low = static_cast<float>(mean - high);
    const float q = static_cast<float>(1 / __builtin_sqrt(var + w.eps));
    const auto result = [&](int64_t n, Vec u, uint32_t kept) {
        return w.dropout.apply(kept, 0, u * fused(((x[n] - high) - low) * q, w.weight[n], w.bias[n]));
    };

    const T* u = w.u + start;
    T* output = w.output + start;
    int64_t n = 0, c = 0;
    while (c + kStep <= columns) {
        // The next row's x, which its first two passes would otherwise wait for.
        prefetch<kStep * sizeof(T)>(w.x + start + c, columns * sizeof(T));
        uint64_t bits = w.dropout.bits(start + c);
        for (int pair = 0; pair < kVectors; pair += 2, n += 2, c += 2 * kLanes, bits >>= 2 * kLanes) {
            Bits packed[sizeof(T) / 2];
            pack<T>(result(n, load(u + c), bits), result(n + 1, load(u + c + kLanes), bits >> kLanes), packed);
            memcpy(output + c, packed, sizeof packed);
        }
    }
    for (; c < columns; c += kLanes, ++n) {
        const int64_t count = min(columns - c, kLanes);
        store_first(output + c, result(n, load_first(u + c, count), w.dropout.first_bits(start + c, count)), count);
    }
    store_first(w.mean + row, splat(high), 1);
    store_first(w.var + row, splat(static_cast<float>(var)), 1);
}

void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    // A copy: a store to the output could alias the caller's and force it to be reloaded.
    const Work w = *static_cast<const Work*>(context);
    const Scratch<Vec> x(ceil_div(w.tiles.columns, kLanes));
    if (!x) return w.no_memory->store(true);
    for (int64_t row = w.tiles.first_row(first_tile), end = w.tiles.first_row(last_tile); row < end; ++row)
        run_row(w, row, x);
}

}  // namespace

// tensors: x, u, weight, bias, mask; output, mean, var. scalars: eps, dropout_ratio.
BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto data = [&](int n) { return static_cast<T*>(tensors[n]); };
    const auto floats = [&](int n) { return static_cast<float*>(tensors[n]); };

    // Outputs may lie exactly on inputs of their size. That is safe where rows coincide, so the rest is copied:
    // the parameters, and a mask whose rounding up to bytes can make it as long as mean (28 bytes at most).
    const int64_t vectors = ceil_div(t.tiles.columns, kLanes), mask_bytes = ceil_div(t.tiles.rows * t.tiles.columns, 8);
    const Scratch<Vec> parameters(2 * vectors);
    if (!parameters) return false;
    widen(data(2), t.tiles.columns, parameters);
    widen(data(3), t.tiles.columns, parameters + vectors);
    uint8_t small_mask[28];
    const bool copied = IS_NEED_DROP && !DROP_ALL && mask_bytes <= int64_t{sizeof small_mask};
    const Dropout dropout(copied ? memcpy(small_mask, tensors[4], mask_bytes) : tensors[4], scalars[1]);

    std::atomic<bool> no_memory{false};
    const Work w{data(0),   data(1),   parameters, parameters + vectors,           data(5),
                 floats(6), floats(7), dropout,    static_cast<float>(scalars[0]), t.tiles,
                 &no_memory};
    for_tiles(run_tiles, &w, t.tiles.count, t.threads);
    return !no_memory;
}

}  // namespace bn3dlab
