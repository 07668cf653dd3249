// norm_multiply_dropout_backward on the host. Built with DTYPE, IS_NEED_DROP, DROP_ALL and STREAM.
//
// Sums of d_weight and d_bias belong to a tile, not to a thread, and are merged in the tiles' order. So the bits
// do not depend on which thread took which tile, and MERGE_ATOMIC has nothing to gain here.
#include <atomic>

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

void widen_parameters(const Work& w, Columns* kept) {
    for (int64_t column = 0; column < w.steps * kStep; column += kLanes) {
        Columns& k = kept[column / kStep];
        const int64_t n = column % kStep / kLanes, count = min(w.tiles.columns - column, kLanes);
        k.weight[n] = count > 0 ? load_first(w.weight + column, count) : Vec{};
        k.bias[n] = count > 0 ? load_first(w.bias + column, count) : Vec{};
        k.d_weight[n] = k.d_bias[n] = Vec{};
    }
}

void end_block(Columns* kept, Sums<double>* sums, int64_t steps) {
    for (Columns* k = kept; k < kept + steps; ++k) {
        sums++->add(reinterpret_cast<float*>(k->d_weight), reinterpret_cast<float*>(k->d_bias));
        for (int n = 0; n < kVectors; ++n) k->d_weight[n] = k->d_bias[n] = Vec{};
    }
}

template <bool Whole>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    const Work& w = *static_cast<const Work*>(context);
    // Allocated here, so that a thread gets back the memory that is already in its cache.
    const Scratch<Columns> kept(w.steps);
    const Scratch<Sums<double>> sums(w.steps);
    if (!kept || !sums) return w.no_memory->store(true);
    widen_parameters(w, kept);
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
        const int64_t first = w.tiles.first_row(tile), last = w.tiles.first_row(tile + 1);
        memset(sums, 0, w.steps * sizeof(Sums<double>));
        Rows<Whole> rows(w.tensors, kept, first);
        rows.template pass<true, false>(first);
        for (int64_t row = first + 1; row < last; ++row) {
            if ((row - first) % kBlockRows == 0) end_block(kept, sums, w.steps);
            rows.template pass<true, true>(row);
        }
        rows.template pass<false, true>(last);
        end_block(kept, sums, w.steps);
        for (int64_t step = 0; step < w.steps; ++step) w.by_tile[tile * w.steps + step] = sums[step].rounded();
    }
}

// Runs when all inputs have been read, so d_weight and d_bias may lie on any of them.
void merge(const Work& w, float* d_weight, float* d_bias) {
    for (int64_t step = 0; step < w.steps; ++step) {
        Sums<double> total{};
        for (int64_t tile = 0; tile < w.tiles.count; ++tile) {
            const Sums<float>& part = w.by_tile[tile * w.steps + step];
            total.add(part.d_weight, part.d_bias);
        }
        const Sums<float> sums = total.rounded();
        for (int64_t c = 0; c < min(kStep, w.tiles.columns - step * kStep); c += kLanes) {
            const int64_t column = step * kStep + c, count = min(w.tiles.columns - column, kLanes);
            store_first(d_weight + column, load(sums.d_weight + c), count);
            store_first(d_bias + column, load(sums.d_bias + c), count);
        }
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
    using Writer = WholeWriter<T, STREAM>;
    const bool whole = all.columns % kStep == 0 && Writer::takes(all.d_u) && Writer::takes(all.d_x);
    for_tiles(whole ? run_tiles<true> : run_tiles<false>, &w, t.tiles.count, t.threads);
    if (no_memory) return false;
    merge(w, floats(10), floats(11));
    return true;
}

}  // namespace bn3dlab
