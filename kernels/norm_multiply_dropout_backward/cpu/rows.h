// The formula, along the rows of one tile.
//
// d_x needs two sums over its whole row. A second pass along the row would leave the memory's read side idle, so one
// pass begins a row and finishes the row before: three reads and two writes flow all the time.
#pragma once
#include "include/pair_writers.h"
#include "tiling.h"

namespace bn3dlab {

using T = DTYPE;
constexpr int kPairs = kStep / kPairLanes;
// An fp32 sum of n equal terms can be n/2 units off. These keep n at 16 along a row and 64 down a column;
// the blocks are then added in float64. Compensated sums would turn an Inf into NaN.
constexpr int64_t kBlockColumns = 256, kBlockRows = 64;
// One loop for both rows keeps the traffic even, but has too many values for 16 registers. So there two loops take
// turns on a block, except for streaming fp32, which waits for memory anyway.
constexpr bool kOneLoop = kRegisters > 16 || (STREAM && sizeof(T) == 4);
// The loop that finishes reads no input. It asks for the next block of u, so that memory does not idle meanwhile.
constexpr bool kFinishPrefetches = STREAM && !kOneLoop;
// From memory, three streams prefetched into L1 take up to a fifth longer on Zen 4 than into L2.
constexpr Cache kPrefetchInto = STREAM ? kL2 : kL1;

// All that is kept for kStep columns, side by side so that it cannot collide with itself in the cache. A whole step
// has its lanes in load_pair()'s order, and the partial one at a row's end has them in the order of memory.
struct Columns {
    Pair weight[kPairs], bias[kPairs];
    Pair h[kPairs], w[kPairs];  // of the row that was begun last
    Pair d_weight[kPairs], d_bias[kPairs];
};

struct Tensors {
    const T *d_out, *x, *u;
    const float *mean, *var;
    T *d_u, *d_x;
    Dropout dropout;
    float eps;
    int64_t columns, prefetch_bytes;
};

// Whole promises that a row is whole steps.
template <bool Whole, class Writer>
class Rows {
public:
    BN3DLAB_INLINE Rows(const Tensors& tensors, Columns* kept, int64_t first_row)
        : t_(tensors), kept_(kept), d_u_(t_.d_u + first_row * t_.columns), d_x_(t_.d_x + first_row * t_.columns) {}

    // Begin: d_u and the sums of `row`. Finish: d_x of the row before.
    template <bool Begin, bool Finish>
    BN3DLAB_INLINE void pass(int64_t row) {
        if (Begin) {
            // narrowed() clears a NaN's payload, for pack_pair().
            mean_ = narrowed(t_.mean[row]);
            q_ = narrowed(1 / __builtin_sqrt(double{t_.var[row]} + t_.eps));
        }
        double total_w = 0, total_wh = 0;
        Columns* kept = kept_;
        for (int64_t i = row * t_.columns, end = i + t_.columns; i < end;) {
            const int64_t stop = min(i + kBlockColumns, end);
            if (Finish && !(Begin && kOneLoop)) finish_steps(i, stop, kept);
            Sum16 sum_w, sum_wh;
            for (; has_step(i, stop); i += kStep, ++kept) {
                if (Begin) begin_step<Finish && kOneLoop>(i, *kept, sum_w, sum_wh);
            }
            put_in_order(sum_w), put_in_order(sum_wh);
            if (!Whole && i < stop) {
                if (Finish) finish_partial_step(i, stop - i, *kept);
                if (Begin) begin_partial_step(i, stop - i, *kept, sum_w, sum_wh);
                i = stop;
            }
            total_w += sum_w.total();
            total_wh += sum_wh.total();
        }
        begun_ = {static_cast<float>(total_w / t_.columns), static_cast<float>(total_wh / t_.columns), q_};
        if (!Begin) {
            d_u_.finish(t_.d_u + row * t_.columns);
            d_x_.finish(t_.d_x + row * t_.columns);
        }
    }

private:
    static bool has_step(int64_t i, int64_t stop) { return Whole ? i < stop : i + kStep <= stop; }

    BN3DLAB_INLINE void ask_for(const T* step) const {
        prefetch<kStep * sizeof(T), kPrefetchInto>(step, t_.prefetch_bytes);
    }

    // Each element is read before its place in d_u is written, so outputs may lie on inputs.
    template <bool AlsoFinish>
    BN3DLAB_INLINE void begin_step(int64_t i, Columns& k, Sum16& sum_w, Sum16& sum_wh) {
        const uint32_t bits = t_.dropout.template bits<Whole>(i);
        ask_for(t_.d_out + i), ask_for(t_.x + i);
        if (!kFinishPrefetches) ask_for(t_.u + i);
#pragma GCC unroll 4
        for (int p = 0; p < kPairs; ++p, i += kPairLanes) {
            const Pair g = load_dropped(t_.d_out + i, t_.dropout, bits, p);
            const Pair x = load_pair(t_.x + i), u = load_pair(t_.u + i);
            const Pair d_x = AlsoFinish ? finish_pair(k, p) : Pair{};
            Pair d_u;
#pragma GCC unroll 2
            for (int n = 0; n < 2; ++n)
                d_u[n] = begin_vector(g[n], (x[n] - mean_) * q_, u[n], k, 2 * p + n, sum_w, sum_wh);
            d_u_.put(t_.d_u + i, d_u);
            // After the loads: one would wait for an earlier store whose low address bits match its own.
            if (AlsoFinish) d_x_.put(t_.d_x + i - t_.columns, d_x);
        }
    }

    BN3DLAB_INLINE void begin_partial_step(int64_t i, int64_t count, Columns& k, Sum16& sum_w, Sum16& sum_wh) {
        const uint32_t bits = t_.dropout.first_bits(i, count);
#pragma GCC unroll 8
        for (int v = 0; v < 2 * kPairs; ++v, i += kLanes) {
            const int64_t lanes = min(count - v * kLanes, kLanes);
            if (lanes <= 0) break;
            const Vec g = t_.dropout.apply(bits, v, load_first(t_.d_out + i, lanes));
            // An Inf past the row's end would reach the sums.
            const Vec h = where_set((1u << lanes) - 1, (load_first(t_.x + i, lanes) - mean_) * q_);
            store_first(t_.d_u + i, begin_vector(g, h, load_first(t_.u + i, lanes), k, v, sum_w, sum_wh), lanes);
        }
    }

    // The v-th of its step. Returns d_u.
    static BN3DLAB_INLINE Vec begin_vector(Vec g, Vec h, Vec u, Columns& k, int v, Sum16& sum_w, Sum16& sum_wh) {
        const int p = v / 2, n = v % 2;
        const Vec weight = in_register(k.weight[p][n]);
        const Vec e = g * u, w = e * weight, d_u = g * fused(h, weight, k.bias[p][n]);
        sum_w[v] += w;
        sum_wh[v] = fused(w, h, sum_wh[v]);
        k.h[p][n] = h;
        k.w[p][n] = w;
        k.d_weight[p][n] = fused(e, h, k.d_weight[p][n]);
        k.d_bias[p][n] += e;
        return d_u;
    }

    static BN3DLAB_INLINE void put_in_order(Sum16& sum) {
        if constexpr (kLanes == 8) {
            const Pair pair = in_order<T>({{sum[0], sum[1]}});
            sum[0] = pair[0], sum[1] = pair[1];
        }
    }

    // These take the place i of the row that is being begun, and write one row before it.
    BN3DLAB_INLINE void finish_steps(int64_t i, int64_t stop, const Columns* k) {
        for (; has_step(i, stop); i += kStep) {
            if (kFinishPrefetches) ask_for(t_.u + i + kBlockColumns);
            finish_step(i, *k++);
        }
    }

    BN3DLAB_INLINE void finish_step(int64_t i, const Columns& k) {
#pragma GCC unroll 4
        for (int p = 0; p < kPairs; ++p) d_x_.put(t_.d_x + i - t_.columns + p * kPairLanes, finish_pair(k, p));
    }

    BN3DLAB_INLINE Pair finish_pair(const Columns& k, int p) const {
        return {{finish_vector(k, 2 * p), finish_vector(k, 2 * p + 1)}};
    }

    BN3DLAB_INLINE void finish_partial_step(int64_t i, int64_t count, const Columns& k) {
        for (int64_t c = 0; c < count; c += kLanes)
            store_first(t_.d_x + i - t_.columns + c, finish_vector(k, c / kLanes), min(count - c, kLanes));
    }

    BN3DLAB_INLINE Vec finish_vector(const Columns& k, int v) const {
        const int p = v / 2, n = v % 2;
        return fused(k.h[p][n], splat(-begun_.mean_wh), k.w[p][n] - begun_.mean_w) * begun_.q;
    }

    const Tensors t_;  // a copy: a store to an output could alias the caller's and force it to be reloaded
    Columns* const kept_;
    Writer d_u_, d_x_;
    float mean_ = 0, q_ = 0;
    struct {
        float mean_w, mean_wh, q;
    } begun_{};
};

}  // namespace bn3dlab
