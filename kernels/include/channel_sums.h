// Two sums for each channel of a cpu array: of a, and of a b, with b = x - centre. `a` is another array, or b itself.
#pragma once
#include "include/blocks.h"
#include "include/scratch.h"
#include "include/simd.h"
#include "include/sum_tiling.h"

namespace bn3dlab {
namespace summing {

// Lanes that a plane is summed in. Two of the widest vectors keep the adders busy during an addition's latency.
constexpr int64_t kStrands = 2 * kWidest;
constexpr int kVectors = kStrands / kLanes, kHalf = kVectors / 2;
constexpr int64_t kColumns = 512;  // of a matrix at a time, so that their sums stay in L1
constexpr int kWide = 2;           // vectors of columns at a time; four are slower once the data come from memory
constexpr int64_t kRows = 8;       // of a matrix at a time: more would evict each other at a power-of-two stride

// The compiler keeps these in registers only if every loop over them is unrolled.
template <int N>
struct Sums {
    Vec plain[N], products[N];
};

template <class T, bool Squares>
struct Work {
    SumTiling t;
    const T *a, *x;
    const float* centres;  // by channel, or by column of the matrix
    double* partials;      // [slab][2][channel]

    // `fetch` loads a vector, and `keep` clears the lanes that do not count.
    template <class Fetch, class Keep>
    BN3DLAB_INLINE void add(int64_t i, Vec centre, Vec& plain, Vec& products, Fetch fetch, Keep keep) const {
        const Vec b = keep(difference<T>(fetch(x + i), centre));
        const Vec factor = Squares ? b : keep(fetch(a + i));
        plain += factor;
        products = fused(factor, b, products);
    }

    BN3DLAB_INLINE void add(int64_t i, Vec centre, Vec& plain, Vec& products) const {
        add(i, centre, plain, products, [](const T* from) { return load(from); }, [](Vec v) { return v; });
    }

    template <int64_t Elements>
    BN3DLAB_INLINE void look_ahead(int64_t i) const {
        prefetch<Elements * sizeof(T)>(x + i, t.prefetch_bytes);
        if (!Squares) prefetch<Elements * sizeof(T)>(a + i, t.prefetch_bytes);
    }
};

// Moves the strands' sums to float64.
BN3DLAB_INLINE void flush(Sums<kVectors>& sums, double& plain, double& products) {
    Sum16 folded[2];
#pragma GCC unroll 4
    for (int n = 0; n < kHalf; ++n) {
        folded[0][n] = sums.plain[n] + sums.plain[kHalf + n];
        folded[1][n] = sums.products[n] + sums.products[kHalf + n];
    }
    plain += folded[0].total(), products += folded[1].total();
    sums = {};
}

// Channels [first_channel, last_channel) of a slab.
template <bool Prefetch, class W>
__attribute__((noinline)) void sum_planes(const W w, int64_t slab, int64_t first_channel, int64_t last_channel) {
    const SumTiling& t = w.t;
    const int64_t segment = slab % t.segments, row = t.channels * t.plane;
    const int64_t first_plane = slab / t.segments * t.group, planes = min(t.group, t.outer - first_plane);
    const int64_t from = t.plane * segment / t.segments, length = t.plane * (segment + 1) / t.segments - from;
    const int64_t rest = length % kStrands, whole = length - rest;
    // The last vectors end with the plane, and leave out the lanes that were already added.
    const int added = static_cast<int>(round_up(rest, kWidest) - rest);
    Bits fresh[kHalf];
#pragma GCC unroll 4
    for (int n = 0; n < kHalf; ++n) fresh[n] = (Bits)(lane_numbers() + n * int{kLanes} >= added);
    double* const partials = w.partials + 2 * slab * t.channels;

    for (int64_t channel = first_channel; channel < last_channel; ++channel) {
        const Vec centre = splat(w.centres[channel]);
        Sums<kVectors> sums{};
        double plain = 0, products = 0;
        int64_t room = kDepth, start = first_plane * row + channel * t.plane + from;
        for (int64_t plane = 0; plane < planes; ++plane, start += row) {
            int64_t i = start;
            for (; i < start + whole; i += kStrands) {
                if (Prefetch) w.template look_ahead<kStrands>(i);
#pragma GCC unroll 8
                for (int n = 0; n < kVectors; ++n) w.add(i + n * kLanes, centre, sums.plain[n], sums.products[n]);
                if (__builtin_expect(--room == 0, 0)) flush(sums, plain, products), room = kDepth;
            }
            if (!rest) continue;
            if (rest > kWidest) {
#pragma GCC unroll 4
                for (int n = 0; n < kHalf; ++n) w.add(i + n * kLanes, centre, sums.plain[n], sums.products[n]);
            }
#pragma GCC unroll 4
            for (int n = 0; n < kHalf; ++n) {
                if (n < kHalf - 1 && (n + 1) * kLanes <= added) continue;
                w.add(
                    start + length - kWidest + n * kLanes, centre, sums.plain[kHalf + n], sums.products[kHalf + n],
                    [](auto* at) { return load(at); }, [&](Vec v) { return (Vec)((Bits)v & fresh[n]); });
            }
            if (__builtin_expect(--room == 0, 0)) flush(sums, plain, products), room = kDepth;
        }
        if (room < kDepth) flush(sums, plain, products);
        partials[channel] = plain, partials[t.channels + channel] = products;
    }
}

template <class Item>
BN3DLAB_INLINE void add_to(double* __restrict totals, const Item* __restrict terms, int64_t count) {
    for (int64_t j = 0; j < count; ++j) totals[j] += terms[j];
}

// The sums of up to kColumns adjacent columns of the matrix.
struct Columns {
    int64_t first, width;
    float* sums[2];  // of the rows since the last that went into the totals
    double* totals[2];
};

// Adds `rows` rows from element `start` on. They may open a run of kDepth rows, or close it, or both.
template <bool Prefetch, class W>
BN3DLAB_INLINE void add_rows(const W& w, int64_t start, int64_t rows, const Columns& c, bool opens, bool closes) {
    const int64_t period = w.t.period;
    const auto vectors = [&](auto count, int64_t column, auto fetch) __attribute__((always_inline)) {
        constexpr int N = count;
        Vec centre[N];
        Sums<N> sums{};
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) centre[n] = load(w.centres + c.first + column + n * kLanes);
        if (!opens) {
#pragma GCC unroll 4
            for (int n = 0; n < N; ++n) {
                sums.plain[n] = load(c.sums[0] + column + n * kLanes);
                sums.products[n] = load(c.sums[1] + column + n * kLanes);
            }
        }
        // Asks for the next rows, in memory order if they are whole.
        int64_t i = start + c.first + column, ahead = (c.width < period ? i : start + column * kRows) + kRows * period;
        const int64_t ahead_step = c.width < period ? period : N * kLanes;
#pragma GCC unroll 1
        for (int64_t row = 0; row < rows; ++row, i += period, ahead += ahead_step) {
            if (Prefetch && N > 1) w.template look_ahead<N * kLanes>(ahead);
#pragma GCC unroll 4
            for (int n = 0; n < N; ++n)
                w.add(i + n * kLanes, centre[n], sums.plain[n], sums.products[n], fetch, [](Vec v) { return v; });
        }
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) {
            write<false>(c.sums[0] + column + n * kLanes, sums.plain[n]);
            write<false>(c.sums[1] + column + n * kLanes, sums.products[n]);
        }
    };
    int64_t column = 0;
    for (; column + kWide * kLanes <= c.width; column += kWide * kLanes)
        vectors(std::integral_constant<int, kWide>(), column, [](auto* at) { return load(at); });
    for (; column + kLanes <= c.width; column += kLanes)
        vectors(std::integral_constant<int, 1>(), column, [](auto* at) { return load(at); });
    if (column < c.width)
        vectors(std::integral_constant<int, 1>(), column, [&](auto* at) { return load_first(at, c.width - column); });
    if (closes)
        for (int n = 0; n < 2; ++n) add_to(c.totals[n], c.sums[n], c.width);
}

// Adds the columns' totals to those of their channels.
inline void fold(const SumTiling& t, const Columns& c, double* partials) {
    int64_t channel = c.first / t.plane % t.channels, offset = c.first % t.plane;
    for (int64_t j = 0, run; j < c.width; j += run, offset = 0) {
        run = min(t.plane == 1 ? t.channels - channel : t.plane - offset, c.width - j);
        for (int n = 0; n < 2; ++n) {
            double* const to = partials + n * t.channels + channel;
            if (t.plane == 1)
                add_to(to, c.totals[n] + j, run);
            else
                for (int64_t k = 0; k < run; ++k) *to += c.totals[n][j + k];
        }
        if (t.plane == 1 || ++channel == t.channels) channel = 0;
    }
}

template <bool Prefetch, class W>
__attribute__((noinline)) void sum_columns(const W w, int64_t slab) {
    const SumTiling& t = w.t;
    const int64_t elements = t.outer * t.channels * t.plane, whole_rows = elements / t.period;
    const int64_t first_row = slab * t.group, last_row = min(first_row + t.group, whole_rows);
    double* const partials = w.partials + 2 * slab * t.channels;
    memset(partials, 0, 2 * t.channels * sizeof(double));
    const bool own_columns = t.period == t.channels;  // each channel has one
    for (int64_t first = 0; first < t.period; first += kColumns) {
        alignas(kLineBytes) float sums[2][kColumns];
        alignas(kLineBytes) double totals[2][kColumns];
        Columns c{first, min(kColumns, t.period - first), {sums[0], sums[1]}, {totals[0], totals[1]}};
        for (int n = 0; n < 2; ++n) {
            if (own_columns)
                c.totals[n] = partials + n * t.channels + first;
            else
                memset(totals[n], 0, c.width * sizeof(double));
        }
        for (int64_t row = first_row; row < last_row; row += kRows) {
            const int64_t stop = min(row + kRows, last_row);
            const bool opens = row % kDepth == 0, closes = stop % kDepth == 0 || stop == last_row;
            add_rows<Prefetch>(w, row * t.period, stop - row, c, opens, closes);
        }
        if (const int64_t left = min(elements % t.period - first, c.width); slab == t.slabs - 1 && left > 0) {
            Columns some = c;
            some.width = left;
            add_rows<false>(w, whole_rows * t.period, 1, some, true, true);
        }
        if (!own_columns) fold(t, c, partials);
    }
}

template <bool Prefetch, class W>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    const W& w = *static_cast<const W*>(context);
    const int64_t last_part = min(last_tile * w.t.tile, w.t.parts);
    for (int64_t part = first_tile * w.t.tile; part < last_part;) {
        if (w.t.period) {
            sum_columns<Prefetch>(w, part++);
        } else {
            const int64_t channel = part % w.t.channels, count = min(w.t.channels - channel, last_part - part);
            sum_planes<Prefetch>(w, part / w.t.channels, channel, channel + count);
            part += count;
        }
    }
}

}  // namespace summing

class ChannelSums {
public:
    explicit ChannelSums(const SumTiling& t)
        : t_(t), partials_(2 * t.slabs * t.channels), columns_(t.period + kLanes) {}

    bool has_memory() const { return partials_ && columns_; }

    // With Squares, `a` is not read.
    template <bool Squares, class T>
    void run(const T* a, const T* x, const float* centres, ForTiles for_tiles) {
        if (t_.period) lay_out(t_, centres, columns_);
        using Work = summing::Work<T, Squares>;
        const Work w{t_, a, x, t_.period ? columns_ : centres, partials_};
        const auto run_tiles = t_.prefetch_bytes ? summing::run_tiles<true, Work> : summing::run_tiles<false, Work>;
        for_tiles(run_tiles, &w, ceil_div(t_.parts, t_.tile), t_.threads);
        double* const totals = partials_;
        const int64_t size = 2 * t_.channels, slabs = t_.slabs;
        for (int64_t slab = 1; slab < slabs; ++slab) summing::add_to(totals, totals + slab * size, size);
    }

    double plain(int64_t channel) const { return partials_[channel]; }
    double products(int64_t channel) const { return partials_[t_.channels + channel]; }

private:
    static void lay_out(const SumTiling t, const float* centres, float* columns) {
        for (int64_t j = 0; j < t.period; j += t.channels * t.plane) {
            if (t.plane == 1)
                memcpy(columns + j, centres, t.channels * sizeof(float));
            else
                for (int64_t c = 0; c < t.channels; ++c)
                    for (int64_t n = 0; n < t.plane; ++n) columns[j + c * t.plane + n] = centres[c];
        }
        memset(columns + t.period, 0, kLanes * sizeof(float));
    }

    const SumTiling& t_;
    Scratch<double> partials_;
    Scratch<float> columns_;
};

}  // namespace bn3dlab
