// norm_multiply_dropout on the host. Built with DTYPE, IS_NEED_DROP and DROP_ALL.
#include "include/pair_writers.h"
#include "include/scratch.h"
#include "tiling.h"

namespace bn3dlab {
namespace {

using T = DTYPE;
constexpr int kPairs = kStep / kPairLanes;

// Of a pair's columns: in load_pair()'s order within whole steps, and in the order of memory after the last.
struct Parameters {
    Pair weight, bias;
};

struct Work {
    const T *x, *u;
    const Parameters* parameters;
    T* output;
    float *mean, *var;
    Dropout dropout;
    float eps;
    RowTiles tiles;
};

void widen(const T* weight, const T* bias, int64_t columns, Parameters* to) {
    int64_t c = 0;
    for (; c < columns / kStep * kStep; c += kPairLanes) *to++ = {load_pair(weight + c), load_pair(bias + c)};
    for (int v = 0; c < columns; c += kLanes, ++v) {
        to[v / 2].weight[v % 2] = load_first(weight + c, min(columns - c, kLanes));
        to[v / 2].bias[v % 2] = load_first(bias + c, min(columns - c, kLanes));
    }
}

// In float64, and in kStep lanes on every machine, so that the bits do not depend on the CPU.
// Meanwhile it asks for the row at `soon`, if there is one.
template <class Term>
BN3DLAB_INLINE double mean_of(const T* x, int64_t columns, Term term, const T* soon = nullptr) {
    using Doubles = double __attribute__((vector_size(sizeof(Vec))));
    using Widened = double __attribute__((vector_size(2 * sizeof(Vec))));
    constexpr int kDoubles = kLanes / 2, kParts = kStep / kDoubles;
    Doubles sums[kParts]{};
    int64_t c = 0;
    for (; c + kStep <= columns; c += kStep) {
        if (soon) prefetch<kStep * sizeof(T)>(soon + c, 0);
#pragma GCC unroll 8
        for (int part = 0; part < kParts; part += 2) {
            const Widened widened = __builtin_convertvector(load(x + c + part * kDoubles), Widened);
            Doubles halves[2];
            memcpy(halves, &widened, sizeof halves);
            sums[part] += term(halves[0]), sums[part + 1] += term(halves[1]);
        }
    }
    double rest = 0;
    for (; c < columns; c += kLanes) {
        const int64_t count = min(columns - c, kLanes);
        const Vec values = load_first(x + c, count);
        for (int lane = 0; lane < count; ++lane) rest += term(double{values[lane]});
    }
#pragma GCC unroll 4
    for (int half = kParts / 2; half; half /= 2)
#pragma GCC unroll 8
        for (int part = 0; part < half; ++part) sums[part] += sums[part + half];
    Doubles last = sums[0];
#pragma GCC unroll 4
    for (int half = kDoubles / 2; half; half /= 2)
#pragma GCC unroll 4
        for (int lane = 0; lane < half; ++lane) last[lane] += last[lane + half];
    return (last[0] + rest) / columns;
}

// Returns a sum of what went to the writer, in which a NaN would show.
template <class Writer>
BN3DLAB_INLINE Vec write_row(const Work& w, int64_t row, double mean, double var, Writer& writer) {
    // The mean in two parts, since its rounding to fp32 can be as large as the row's spread.
    const float high = static_cast<float>(mean), low = static_cast<float>(mean - high);
    const float q = static_cast<float>(1 / __builtin_sqrt(var + w.eps));
    const auto result = [&](Vec x, Vec u, const Parameters& k, int n) {
        return u * fused(((x - high) - low) * q, k.weight[n], k.bias[n]);
    };

    const Parameters* k = w.parameters;
    const int64_t columns = w.tiles.columns, end = (row + 1) * columns;
    int64_t i = row * columns;
    Vec written{};
    for (; i + kStep <= end; i += kStep) {
        // The next row's x has been read, and the mean of the one after would wait for its own.
        prefetch<kStep * sizeof(T)>(w.x + i, 2 * columns * sizeof(T));
        const uint32_t bits = w.dropout.bits(i);
#pragma GCC unroll 4
        for (int p = 0; p < kPairs; ++p, ++k) {
            const int64_t at = i + p * kPairLanes;
            const Pair x = load_pair(w.x + at), u = load_pair(w.u + at);
            const Pair output =
                dropped<T>({{result(x[0], u[0], *k, 0), result(x[1], u[1], *k, 1)}}, w.dropout, bits, p);
            written += output[0] + output[1];
            writer.put(w.output + at, output);
        }
    }
    for (int v = 0; i < end; i += kLanes, ++v) {
        const int64_t count = min(end - i, kLanes);
        const Vec output = result(load_first(w.x + i, count), load_first(w.u + i, count), k[v / 2], v % 2);
        store_first(w.output + i, w.dropout.apply(w.dropout.first_bits(i, count), 0, output), count);
    }
    store_first(w.mean + row, splat(high), 1);
    store_first(w.var + row, splat(static_cast<float>(var)), 1);
    return written;
}

template <class Writer>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    // A copy: a store to the output could alias the caller's and force it to be reloaded.
    const Work w = *static_cast<const Work*>(context);
    const int64_t columns = w.tiles.columns, first = w.tiles.first_row(first_tile), last = w.tiles.first_row(last_tile);
    Writer writer(w.output + first * columns);
    Vec written{};
    // Two passes: the mean of squares minus the squared mean cancels when the mean is large.
    // A row is written between the next row's two, so that no loop waits for a division.
    double mean = 0, var = 0;
    const auto itself = [](auto value) { return value; };
    const auto square = [&](auto value) { return (value - mean) * (value - mean); };
    for (int64_t row = first; row <= last; ++row) {
        const double next_mean = row < last ? mean_of(w.x + row * columns, columns, itself) : 0;
        if (row > first) written += write_row(w, row - 1, mean, var, writer);
        mean = next_mean;
        if (row < last) var = mean_of(w.x + row * columns, columns, square, w.u + row * columns);
    }
    writer.finish(w.output + last * columns);
    if (has_nan(written)) unify_nans(w.output + first * columns, w.output + last * columns);
}

TileFunction fastest_for(const T* output, bool stream) {
    if (stream && is_aligned(output)) return run_tiles<PlainWriter<T, true>>;
    if (stream && UnalignedWriter<T, true>::takes(output)) return run_tiles<UnalignedWriter<T, true>>;
    return run_tiles<PlainWriter<T, false>>;
}

}  // namespace

// tensors: x, u, weight, bias, mask; output, mean, var. scalars: eps, dropout_ratio.
BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto data = [&](int n) { return static_cast<T*>(tensors[n]); };
    const auto floats = [&](int n) { return static_cast<float*>(tensors[n]); };

    // Outputs may lie exactly on inputs of their size. That is safe where rows coincide, so the rest is copied:
    // the parameters, and a mask whose rounding up to bytes can make it as long as mean (28 bytes at most).
    const int64_t mask_bytes = ceil_div(t.tiles.rows * t.tiles.columns, 8);
    const Scratch<Parameters> parameters(ceil_div(t.tiles.columns, kPairLanes));
    if (!parameters) return false;
    widen(data(2), data(3), t.tiles.columns, parameters);
    uint8_t small_mask[28];
    const bool copied = IS_NEED_DROP && !DROP_ALL && mask_bytes <= int64_t{sizeof small_mask};
    const Dropout dropout(copied ? memcpy(small_mask, tensors[4], mask_bytes) : tensors[4], scalars[1]);

    const Work w{data(0), data(1), parameters, data(5), floats(6), floats(7), dropout, static_cast<float>(scalars[0]),
                 t.tiles};
    for_tiles(fastest_for(w.output, t.stream), &w, t.tiles.count, t.threads);
    return true;
}

}  // namespace bn3dlab
