// Two sums for each channel of a cpu array: of a, and of a b, with b = x - centre. `a` is another array, or b itself.
#pragma once
#include "include/scratch.h"
#include "include/simd.h"
#include "include/sum_tiling.h"

namespace bn3dlab {
namespace summing {

// Lanes that a plane is summed in. Two of the widest vectors keep the adders busy during an addition's latency.
constexpr int64_t kStrands = 2 * kWidest;
constexpr int kVectors = kStrands / kLanes, kHalf = kVectors / 2;
constexpr int64_t kColumns = 512;  // of a matrix at a time, so that their sums stay in L1
constexpr int64_t kRows = 8;       // of a matrix at a time: more would evict each other at a power-of-two stride

template <class T, bool Squares>
struct Work {
    SumTiling t;
    const T *a, *x;
    const float* centres;  // by channel, or by column of the matrix
    double* partials;      // [slab][2][channel]

    // fetch(address, centre) loads a vector and subtracts the centre.
    template <class Fetch>
    BN3DLAB_INLINE void add(int64_t i, Vec centre, Vec& plain, Vec& products, Fetch fetch) const {
        const Vec b = fetch(x + i, centre), factor = Squares ? b : fetch(a + i, Vec{});
        plain += factor;
        products = fused(factor, b, products);
    }

    BN3DLAB_INLINE void look_ahead(int64_t i, int64_t ahead) const {
        prefetch<kStrands * sizeof(T)>(x + i, ahead);
        if (!Squares) prefetch<kStrands * sizeof(T)>(a + i, ahead);
    }
};

constexpr auto kWhole = [](auto* from, Vec centre) { return load(from) - centre; };

template <class W>
void sum_planes(const W w, int64_t part) {
    const SumTiling& t = w.t;
    const int64_t channel = part % t.channels, slab = part / t.channels, segment = slab % t.segments;
    const int64_t first_plane = slab / t.segments * t.group, last_plane = min(first_plane + t.group, t.outer);
    const int64_t from = t.plane * segment / t.segments, to = t.plane * (segment + 1) / t.segments;
    const Vec centre = splat(w.centres[channel]);
    Vec plain[kVectors]{}, products[kVectors]{};
    double totals[2]{};
    int64_t room = kDepth;
    const auto flush = [&]() __attribute__((always_inline)) {
        Sum16 folded[2];
        for (int n = 0; n < kHalf; ++n) {
            folded[0][n] = plain[n] + plain[kHalf + n];
            folded[1][n] = products[n] + products[kHalf + n];
            plain[n] = plain[kHalf + n] = products[n] = products[kHalf + n] = Vec{};
        }
        totals[0] += folded[0].total(), totals[1] += folded[1].total();
        room = kDepth;
    };
    for (int64_t plane = first_plane; plane < last_plane; ++plane) {
        const int64_t start = (plane * t.channels + channel) * t.plane, end = start + to;
        int64_t i = start + from;
        while (i + kStrands <= end) {
            const int64_t steps = min(room, (end - i) / kStrands);
            for (const int64_t stop = i + steps * kStrands; i < stop; i += kStrands) {
                if (t.prefetch_bytes) w.look_ahead(i, t.prefetch_bytes);
#pragma GCC unroll 8
                for (int n = 0; n < kVectors; ++n) w.add(i + n * kLanes, centre, plain[n], products[n], kWhole);
            }
            if ((room -= steps) == 0) flush();
        }
        if (i == end) continue;
        if (end - i > kWidest) {
#pragma GCC unroll 4
            for (int n = 0; n < kHalf; ++n) w.add(i + n * kLanes, centre, plain[n], products[n], kWhole);
            i += kWidest;
        }
        // The last vector ends with the plane, and leaves out the lanes that were already added.
        const uint32_t fresh = 0xffffu << (kWidest - (end - i));
#pragma GCC unroll 4
        for (int n = 0; n < kHalf; ++n) {
            const auto masked = [&](auto* at, Vec c) { return where_set(fresh >> n * kLanes, load(at) - c); };
            w.add(end - kWidest + n * kLanes, centre, plain[kHalf + n], products[kHalf + n], masked);
        }
        if (--room == 0) flush();
    }
    flush();
    for (int n = 0; n < 2; ++n) w.partials[(2 * slab + n) * t.channels + channel] = totals[n];
}

// Adds `rows` rows from element `start` on to the fp32 sums of columns [first, first + width).
template <class W>
BN3DLAB_INLINE void add_rows(const W& w, int64_t start, int64_t rows, int64_t first, int64_t width,
                             float (&sums)[2][kColumns]) {
    const auto vectors = [&](auto count, int64_t column, auto fetch) __attribute__((always_inline)) {
        Vec centre[count], plain[count], products[count];
        for (int n = 0; n < count; ++n) {
            centre[n] = load(w.centres + first + column + n * kLanes);
            plain[n] = load(sums[0] + column + n * kLanes), products[n] = load(sums[1] + column + n * kLanes);
        }
#pragma GCC unroll 8
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t i = start + row * w.t.period + first + column;
            // Asks for the next rows, in memory order.
            if (count > 1 && w.t.prefetch_bytes) {
                const int64_t ahead = width < w.t.period ? i : start + column * kRows + row * count * kLanes;
                w.look_ahead(ahead + kRows * w.t.period, w.t.prefetch_bytes);
            }
            for (int n = 0; n < count; ++n) w.add(i + n * kLanes, centre[n], plain[n], products[n], fetch);
        }
        for (int n = 0; n < count; ++n) {
            write<false>(sums[0] + column + n * kLanes, plain[n]);
            write<false>(sums[1] + column + n * kLanes, products[n]);
        }
    };
    int64_t column = 0;
    for (; column + 2 * kLanes <= width; column += 2 * kLanes)
        vectors(std::integral_constant<int, 2>(), column, kWhole);
    for (; column < width; column += kLanes) {
        const auto some = [&](auto* at, Vec c) { return load_first(at, min(kLanes, width - column)) - c; };
        vectors(std::integral_constant<int, 1>(), column, some);
    }
}

template <class W>
void sum_columns(const W w, int64_t slab) {
    const SumTiling& t = w.t;
    const int64_t elements = t.outer * t.channels * t.plane, whole_rows = elements / t.period;
    const int64_t first_row = slab * t.group, last_row = min(first_row + t.group, whole_rows);
    double* const partials = w.partials + 2 * slab * t.channels;
    memset(partials, 0, 2 * t.channels * sizeof(double));
    for (int64_t first = 0; first < t.period; first += kColumns) {
        const int64_t width = min(kColumns, t.period - first), padded = round_up(width, kLanes);
        alignas(kLineBytes) float sums[2][kColumns];
        alignas(kLineBytes) double totals[2][kColumns];
        for (int n = 0; n < 2; ++n) memset(sums[n], 0, padded * 4), memset(totals[n], 0, padded * 8);
        const auto flush = [&] {
            for (int n = 0; n < 2; ++n)
                for (int64_t j = 0; j < padded; j += kLanes)
                    for (int64_t lane = j; lane < j + kLanes; ++lane)
                        totals[n][lane] += sums[n][lane], sums[n][lane] = 0;
        };
        for (int64_t row = first_row; row < last_row; flush()) {
            const int64_t stop = min(row + kDepth, last_row);
            for (; row + kRows <= stop; row += kRows) add_rows(w, row * t.period, kRows, first, width, sums);
            if (row < stop) add_rows(w, row * t.period, stop - row, first, width, sums);
            row = stop;
        }
        if (const int64_t left = min(elements % t.period - first, width); slab == t.slabs - 1 && left > 0) {
            add_rows(w, whole_rows * t.period, 1, first, left, sums);
            for (int n = 0; n < 2; ++n)
                for (int64_t j = 0; j < left; ++j) totals[n][j] += sums[n][j];
        }
        int64_t channel = first / t.plane % t.channels, offset = first % t.plane;
        for (int64_t j = 0, run; j < width; j += run, offset = 0) {
            run = min(t.plane == 1 ? t.channels - channel : t.plane - offset, width - j);
            for (int n = 0; n < 2; ++n) {
                double* const to = partials + n * t.channels + channel;
                if (t.plane == 1)
                    for (int64_t k = 0; k < run; ++k) to[k] += totals[n][j + k];
                else
                    for (int64_t k = 0; k < run; ++k) *to += totals[n][j + k];
            }
            if (t.plane == 1 || ++channel == t.channels) channel = 0;
        }
    }
}

template <class W>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    const W& w = *static_cast<const W*>(context);
    for (int64_t part = first_tile * w.t.tile; part < min(last_tile * w.t.tile, w.t.parts); ++part) {
        if (w.t.period)
            sum_columns(w, part);
        else
            sum_planes(w, part);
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
        if (t_.period) {
            for (int64_t j = 0, c = 0; j < t_.period; c = c + 1 == t_.channels ? 0 : c + 1)
                for (int64_t n = 0; n < t_.plane; ++n) columns_[j++] = centres[c];
            memset(columns_ + t_.period, 0, kLanes * sizeof(float));
        }
        using Work = summing::Work<T, Squares>;
        const Work w{t_, a, x, t_.period ? columns_ : centres, partials_};
        for_tiles(summing::run_tiles<Work>, &w, ceil_div(t_.parts, t_.tile), t_.threads);
        const int64_t size = 2 * t_.channels;
        for (int64_t slab = 1; slab < t_.slabs; ++slab)
            for (int64_t n = 0; n < size; ++n) partials_[n] += partials_[slab * size + n];
    }

    double plain(int64_t channel) const { return partials_[channel]; }
    double products(int64_t channel) const { return partials_[t_.channels + channel]; }

private:
    const SumTiling& t_;
    Scratch<double> partials_;
    Scratch<float> columns_;
};

}  // namespace bn3dlab
