// norm_multiply_dropout_backward on the host. Built with DTYPE, IS_NEED_DROP, DROP_ALL and STREAM.
//
// Sums of d_weight and d_bias belong to a tile, not to a thread, and are merged in the tiles' order. So the bits
// do not depend on which thread took which tile, and MERGE_ATOMIC has nothing to gain here.
#include <fenv.h>

#include <atomic>
#include <initializer_list>

#include "include/scratch.h"
#include "rows.h"

namespace bn3dlab {
namespace {

// Of kStep columns.
template <class Number>
struct Sums {
    Number d_weight[kStep], d_bias[kStep];

    BN3DLAB_INLINE void add(const float* more_weight, const float* more_bias) {
        for (int c = 0; c < kStep; ++c) d_weight[c] += more_weight[c], d_bias[c] += more_bias[c];
    }

    BN3DLAB_INLINE Sums<float> rounded() const {
        Sums<float> sums;
        for (int c = 0; c < kStep; ++c) sums.d_weight[c] = d_weight[c], sums.d_bias[c] = d_bias[c];
        return sums;
    }
};

struct Work {
    Tensors tensors;
    const T *weight, *bias;
    RowTiles tiles;
    int64_t steps;         // in a row
    Sums<float>* by_tile;  // [tile][step]
    std::atomic<bool>* no_memory;
};

void widen(const T* from, int64_t count, Pair (&to)[kPairs]) {
    for (int p = 0; p < kPairs; ++p) {
        if (count >= kStep) {
            to[p] = load_pair(from + p * kPairLanes);
            continue;
        }
        for (int n = 0; n < 2; ++n) {
            const int64_t c = p * kPairLanes + n * kLanes;
            to[p][n] = c < count ? load_first(from + c, min(count - c, kLanes)) : Vec{};
        }
    }
}

void widen_parameters(const Work& w, Columns* k) {
    for (int64_t column = 0; column < w.tiles.columns; column += kStep, ++k) {
        widen(w.weight + column, w.tiles.columns - column, k->weight);
        widen(w.bias + column, w.tiles.columns - column, k->bias);
        for (int p = 0; p < kPairs; ++p) k->d_weight[p] = k->d_bias[p] = Pair{};
    }
}

void end_block(Columns* kept, Sums<double>* sums, int64_t steps) {
    for (Columns* k = kept; k < kept + steps; ++k) {
        sums++->add(reinterpret_cast<float*>(k->d_weight), reinterpret_cast<float*>(k->d_bias));
        for (int p = 0; p < kPairs; ++p) k->d_weight[p] = k->d_bias[p] = Pair{};
    }
}

// Rows stores NaNs as they come, which spares its loops a tenth of their instructions. Arithmetic that makes a NaN
// raises a flag. One from an input shows in d_weight, unless the input is a parameter.
bool may_have_stored_nan(const Columns* kept, const Sums<float>* sums, int64_t steps) {
    Vec all{};
    for (int64_t step = 0; step < steps; ++step)
        for (int v = 0; v < 2 * kPairs; ++v)
            all += load(sums[step].d_weight + v * kLanes) + kept[step].weight[v / 2][v % 2] +
                   kept[step].bias[v / 2][v % 2];
    return has_nan(all) || fetestexcept(FE_INVALID);
}

template <bool Whole, class Writer>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    const Work& w = *static_cast<const Work*>(context);
    // Allocated here, so that a thread gets back the memory that is already in its cache.
    const Scratch<Columns> kept(w.steps);
    const Scratch<Sums<double>> sums(w.steps);
    if (!kept || !sums) return w.no_memory->store(true);
    widen_parameters(w, kept);
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
        const int64_t first = w.tiles.first_row(tile), last = w.tiles.first_row(tile + 1);
        Sums<float>* const own = w.by_tile + tile * w.steps;
        memset(sums, 0, w.steps * sizeof(Sums<double>));
        Rows<Whole, Writer> rows(w.tensors, kept, first);
        rows.template pass<true, false>(first);
        for (int64_t row = first + 1; row < last; ++row) {
            if ((row - first) % kBlockRows == 0) end_block(kept, sums, w.steps);
            rows.template pass<true, true>(row);
        }
        rows.template pass<false, true>(last);
        end_block(kept, sums, w.steps);
        for (int64_t step = 0; step < w.steps; ++step) own[step] = sums[step].rounded();
        if (may_have_stored_nan(kept, own, w.steps)) {
            for (T* output : {w.tensors.d_u, w.tensors.d_x})
                unify_nans(output + first * w.tiles.columns, output + last * w.tiles.columns);
            feclearexcept(FE_INVALID);
        }
    }
}

TileFunction fastest_for(const Tensors& t) {
    if (t.columns % kStep == 0) {
        if (is_aligned(t.d_u) && is_aligned(t.d_x)) return run_tiles<true, PlainWriter<T, STREAM>>;
        using Writer = UnalignedWriter<T, STREAM>;
        if (Writer::takes(t.d_u) && Writer::takes(t.d_x)) return run_tiles<true, Writer>;
    }
    return run_tiles<false, PlainWriter<T, false>>;
}

// A step of d_weight or d_bias, of which the row has `count` columns left.
BN3DLAB_INLINE void store_step(float* to, const float* sums, int64_t count) {
    if (count >= kStep) {
        for (int64_t c = 0; c < kStep; c += kPairLanes) {
            const Pair pair = in_order<T>(load_pair(sums + c));
            store(to + c, pair[0]), store(to + c + kLanes, pair[1]);
        }
    } else {
        for (int64_t c = 0; c < count; c += kLanes) store_first(to + c, load(sums + c), min(count - c, kLanes));
    }
}

// Runs when all inputs have been read, so d_weight and d_bias may lie on any of them.
void merge(const Work& w, float* d_weight, float* d_bias) {
    for (int64_t step = 0; step < w.steps; ++step) {
        Sums<double> total{};
        for (int64_t tile = 0; tile < w.tiles.count; ++tile) {
            const Sums<float>& part = w.by_tile[tile * w.steps + step];
            prefetch<sizeof part>(&part, 4 * sizeof part);  // it lies in another core's cache
            total.add(part.d_weight, part.d_bias);
        }
        const Sums<float> sums = total.rounded();
        const int64_t column = step * kStep;
        store_step(d_weight + column, sums.d_weight, w.tiles.columns - column);
        store_step(d_bias + column, sums.d_bias, w.tiles.columns - column);
    }
}

}  // namespace

// tensors: d_out, x, u, weight, bias, mean, var, mask; d_u, d_x, d_weight, d_bias. scalars: eps, dropout_ratio.
BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto data = [&](int n) { return static_cast<T*>(tensors[n]); };
    const auto floats = [&](int n) { return static_cast<float*>(tensors[n]); };
    const Tensors all{data(0),
                      data(1),
                      data(2),
                      floats(5),
                      floats(6),
                      data(8),
                      data(9),
                      Dropout(tensors[7], scalars[1]),
                      static_cast<float>(scalars[0]),
                      t.tiles.columns,
                      t.prefetch_bytes};

    const int64_t steps = ceil_div(t.tiles.columns, kStep);
    const Scratch<Sums<float>> by_tile(t.tiles.count * steps);
    if (!by_tile) return false;
    std::atomic<bool> no_memory{false};
    const Work w{all, data(3), data(4), t.tiles, steps, by_tile, &no_memory};
    for_tiles(fastest_for(all), &w, t.tiles.count, t.threads);
    if (no_memory) return false;
    merge(w, floats(10), floats(11));
    return true;
}

}  // namespace bn3dlab
