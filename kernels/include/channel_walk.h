// Applies a formula with per-channel coefficients to every element of a cpu array. Needs UNROLL and STREAM.
//
// Every path walks the flat array in whole vectors, aligned to the result's cache lines, whatever the
// channel count or the plane's length. Only the array's two ends are partial. The formula is a Map, with:
//   kCoefficients                 how many floats a channel has
//   step<N>(i, coefficients)      N whole vectors from element i on; coefficients(n) gives those of the n-th
//   partial(i, count, k)          `count` elements, touching nothing past them
#pragma once
#include "include/channel_tiling.h"
#include "include/scratch.h"
#include "include/simd.h"

namespace bn3dlab {
namespace walking {

constexpr int64_t kStep = UNROLL * kLanes;
static_assert(kStep <= kMaxStep, "the table is padded for an unroll of at most 8");

// One row for each coefficient.
struct Rows {
    float* data;
    int64_t stride;

    BN3DLAB_INLINE float* operator[](int row) const { return data + row * stride; }
};

template <class Map>
struct Walk {
    ChannelTiling t;
    Map map;
    int64_t first, last;  // the whole vectors between the two partial ends
    Rows by_channel;
    Rows table;  // column j belongs to element first + j

    BN3DLAB_INLINE void broadcast(int64_t channel, Vec* k) const {
        for (int row = 0; row < Map::kCoefficients; ++row) k[row] = splat(by_channel[row][channel]);
    }

    BN3DLAB_INLINE void look_up(int64_t column, Vec* k) const {
        for (int row = 0; row < Map::kCoefficients; ++row) k[row] = load(table[row] + column);
    }
};

// The loops take the Walk by value: a store to the result could alias a Walk in memory and force it to be reloaded.

template <class Map>
void walk_planes(const Walk<Map> w, int64_t i, int64_t end) {
    int64_t channel = i / w.t.plane % w.t.channels;
    int64_t plane_end = (i / w.t.plane + 1) * w.t.plane;
    Vec k[Map::kCoefficients], next[Map::kCoefficients];
    const auto held = [&](int) { return k; };
    for (;; plane_end += w.t.plane) {
        w.broadcast(channel, k);
        const int64_t stop = min(plane_end, end);
        for (; i + kStep <= stop; i += kStep) w.map.template step<UNROLL>(i, held);
        for (; i + kLanes <= stop; i += kLanes) w.map.template step<1>(i, held);
        if (i == end) return;
        if (++channel == w.t.channels) channel = 0;
        if (i == plane_end) continue;
        // This vector spans two planes.
        w.broadcast(channel, next);
        const Ints before = lane_numbers() < static_cast<int32_t>(plane_end - i);
        for (int row = 0; row < Map::kCoefficients; ++row) k[row] = before ? k[row] : next[row];
        w.map.template step<1>(i, held);
        i += kLanes;
    }
}

template <class Map>
void walk_table(const Walk<Map> w, int64_t i, int64_t end) {
    int64_t column = (i - w.first) % w.t.period;
    Vec k[Map::kCoefficients];
    const auto looked_up = [&](int n) { return w.look_up(column + n * kLanes, k), k; };
    for (; i + kStep <= end; i += kStep) {
        w.map.template step<UNROLL>(i, looked_up);
        if ((column += kStep) >= w.t.period) column -= w.t.period;
    }
    for (; i < end; i += kLanes, column += kLanes) w.map.template step<1>(i, looked_up);
}

// Columns [column, period) of the rows in [begin, end), N vectors of them at a time.
template <int N, class Map>
void walk_pass1(const Walk<Map> w, int64_t begin, int64_t end, int64_t column) {
    for (; column + N * kLanes <= w.t.period; column += N * kLanes) {
        Vec k[N][Map::kCoefficients];
        for (int n = 0; n < N; ++n) w.look_up(column + n * kLanes, k[n]);
        for (int64_t i = begin + column; i < end; i += w.t.period)
            w.map.template step<N>(i, [&](int n) { return k[n]; });
    }
    if constexpr (N > 1)
        if (column < w.t.period) walk_pass1<N - 1>(w, begin, end, column);
}

template <class Map>
void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
    const Walk<Map>& w = *static_cast<const Walk<Map>*>(context);
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
        int64_t begin = w.first + tile * w.t.tile;
        const int64_t end = min(begin + w.t.tile, w.last);
        if (w.t.path == kPass1) {
            const int64_t rows_end = end - (end - begin) % w.t.period;
            walk_pass1<kHeld>(w, begin, rows_end, 0);
            begin = rows_end;  // the array's last, partial row goes by the table
        }
        if (w.t.path == kPlanes)
            walk_planes(w, begin, end);
        else
            walk_table(w, begin, end);
    }
    if (STREAM) finish_streaming();
}

template <class Map>
void run_end(const Walk<Map>& w, int64_t i, int64_t end) {
    for (; i < end; i += kLanes) {
        const int64_t count = min(kLanes, end - i);
        Vec k[Map::kCoefficients]{};
        for (int64_t lane = 0; lane < count; ++lane) {
            const int64_t channel = (i + lane) / w.t.plane % w.t.channels;
            for (int row = 0; row < Map::kCoefficients; ++row) k[row][lane] = w.by_channel[row][channel];
        }
        w.map.partial(i, count, k);
    }
}

template <class Map, class Coefficients>
void fill_by_channel(const Walk<Map> w, const Coefficients coefficients) {
    // The rows are fresh memory; without this promise the loop, square root included, stays scalar.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (int64_t c = 0; c < w.t.channels; ++c) {
        float k[Map::kCoefficients];
        coefficients(c, k);
        for (int row = 0; row < Map::kCoefficients; ++row) w.by_channel[row][c] = k[row];
    }
}

template <class Map>
void fill_table(const Walk<Map> w) {
    for (int row = 0; row < Map::kCoefficients; ++row) {
        int64_t channel = w.first / w.t.plane % w.t.channels, offset = w.first % w.t.plane;
        for (int64_t j = 0, run; j < w.table.stride; j += run, offset = 0) {
            if (w.t.plane == 1) {
                run = min(w.t.channels - channel, w.table.stride - j);
                memcpy(w.table[row] + j, w.by_channel[row] + channel, run * sizeof(float));
                channel = 0;
            } else {
                run = min(w.t.plane - offset, w.table.stride - j);
                for (int64_t n = 0; n < run; ++n) w.table[row][j + n] = w.by_channel[row][channel];
                if (++channel == w.t.channels) channel = 0;
            }
        }
    }
}

}  // namespace walking

// coefficients(c, k) fills in channel c's, before anything is written. False if there was no memory.
template <class Map, class Coefficients, class T>
bool walk_channels(const ChannelTiling& t, Map map, Coefficients coefficients, const T* result, ForTiles for_tiles) {
    using namespace walking;
    const int64_t channel_stride = round_up(t.channels, kLanes);
    const int64_t table_stride = t.path == kPlanes ? 0 : round_up(t.period + kStep, kLanes);
    const Scratch<float> scratch(Map::kCoefficients * (channel_stride + table_stride));
    if (!scratch) return false;
    const Rows by_channel{scratch, channel_stride}, table{by_channel[Map::kCoefficients], table_stride};

    const int64_t first = min(elements_to_line(result), t.elements);
    const int64_t last = t.elements - (t.elements - first) % kLanes;
    const Walk<Map> w{t, map, first, last, by_channel, table};
    fill_by_channel(w, coefficients);
    fill_table(w);
    run_end(w, 0, first);
    run_end(w, last, t.elements);
    for_tiles(run_tiles<Map>, &w, ceil_div(last - first, t.tile), t.threads);
    return true;
}

}  // namespace bn3dlab
