// Applies a formula with per-channel coefficients to every element of a cpu array. Needs UNROLL and STREAM.
//
// Every path walks the flat array in whole vectors, aligned to the result's cache lines, whatever the
// channel count or the plane's length. Only the array's two ends are partial. The formula is a Map, with:
//   kCoefficients                 how many floats a channel has
//   step<N>(i, coefficients)      N whole vectors from element i on; coefficients(n) gives those of the n-th
//   partial(i, count, k)          `count` elements, touching nothing past them
// It may also set these to true:
//   kPairs                        for bf16: an even N may come as step<N, true>, in the paired order of blocks.h
//   kStartsAhead                  a step is also finish(i, coefficients, start(i, coefficients)), and the next step's
//                                 start comes before this one's finish
#pragma once
#include "include/channel_tiling.h"
#include "include/scratch.h"
#include "include/simd.h"

namespace bn3dlab {
namespace walking {

static_assert(UNROLL * kLanes <= kMaxStep, "the table is padded for an unroll of at most 8");

// The fewest vectors in a step, as group_of() has it.
template <class Map, class = void>
constexpr int kGroup = 1;
template <class Map>
constexpr int kGroup<Map, std::enable_if_t<Map::kPairs && kBf16InPairs>> = 2;

template <class Map, class = void>
constexpr bool kStartsAhead = false;
template <class Map>
constexpr bool kStartsAhead<Map, std::enable_if_t<Map::kStartsAhead>> = true;

// Where a step starts, in the array and in the table.
struct Place {
    int64_t i, column;
};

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
    // Column j belongs to element first + j. For pairs, a row has all its even columns and then all its odd ones.
    Rows table;
    const float* table_rows[Map::kCoefficients];  // from a stride, the compiler works each address out in every step

    template <int N>
    static constexpr bool kPaired = kGroup<Map> == 2 && N % 2 == 0;

    template <int N, class Coefficients>
    BN3DLAB_INLINE void step(int64_t i, Coefficients coefficients) const {
        if constexpr (kPaired<N>)
            map.template step<N, true>(i, coefficients);
        else
            map.template step<N>(i, coefficients);
    }

    // Steps of N vectors, `stride` elements apart, while they start before `end`. Gives the place after the last.
    // look(column, n) gives the n-th vector's coefficients.
    template <int N, class Look>
    BN3DLAB_INLINE Place steps(Place at, int64_t stride, int64_t end, Look look) const {
        const auto after = [&](Place p) {
            const int64_t column = p.column + stride;
            return Place{p.i + stride, column < t.period ? column : column - t.period};
        };
        const auto coefficients = [&](Place p) { return [=](int n) { return look(p.column, n); }; };
        if constexpr (kStartsAhead<Map>) {
            if (at.i >= end) return at;
            auto started = map.template start<N, kPaired<N>>(at.i, coefficients(at));
            for (Place next = after(at); next.i < end; at = next, next = after(at)) {
                const auto ahead = map.template start<N, kPaired<N>>(next.i, coefficients(next));
                map.template finish<N, kPaired<N>>(at.i, coefficients(at), started);
                started = ahead;
            }
            map.template finish<N, kPaired<N>>(at.i, coefficients(at), started);
            return after(at);
        } else {
            for (; at.i < end; at = after(at)) step<N>(at.i, coefficients(at));
            return at;
        }
    }

    BN3DLAB_INLINE void broadcast(int64_t channel, Vec* k) const {
        for (int row = 0; row < Map::kCoefficients; ++row) k[row] = splat(by_channel[row][channel]);
    }

    // For the n-th vector of a step that starts at this column.
    BN3DLAB_INLINE void look_up(int64_t column, int n, Vec* k) const {
        constexpr int G = kGroup<Map>;
        for (int row = 0; row < Map::kCoefficients; ++row) {
            const float* start = table_rows[row] + (n % G ? table.stride / 2 : 0) + (G == 2 ? column >> 1 : column);
            k[row] = load(start + n / G * kLanes);
        }
    }
};

// The loops take the Walk by value: a store to the result could alias a Walk in memory and force it to be reloaded.

// The last `left` elements of a plane as one step of up to N vectors. Its last G may reach into the next plane.
template <int N, int G, class Map>
BN3DLAB_INLINE void end_plane(const Walk<Map>& w, int64_t i, int64_t left, const Vec* k, int64_t next_channel) {
    if constexpr (N > G)
        if (left <= (N - G) * kLanes) return end_plane<N - G, G>(w, i, left, k, next_channel);
    Vec next[Map::kCoefficients], mixed[G][Map::kCoefficients];
    for (int n = 0; n < G; ++n)
        for (int row = 0; row < Map::kCoefficients; ++row) mixed[n][row] = k[row];
    if (left < N * kLanes) {
        w.broadcast(next_channel, next);
        for (int n = 0; n < G; ++n) {
            const Ints before = lane_numbers() * G + (n + (N - G) * int{kLanes}) < static_cast<int32_t>(left);
            for (int row = 0; row < Map::kCoefficients; ++row) mixed[n][row] = before ? k[row] : next[row];
        }
    }
    w.template step<N>(i, [&](int n) { return n < N - G ? k : mixed[n - (N - G)]; });
}

// In groups of G vectors, which keeps a pair's store aligned. No plane is shorter than a group.
template <int G, class Map>
void walk_planes(const Walk<Map> w, int64_t i, int64_t end) {
    constexpr int kVectors = G < kGroup<Map> ? 1 : round_up(UNROLL, G);
    constexpr int64_t kStep = kVectors * kLanes;
    int64_t channel = i / w.t.plane % w.t.channels;
    for (int64_t plane_end = (i / w.t.plane + 1) * w.t.plane; i < end; plane_end += w.t.plane) {
        Vec k[Map::kCoefficients];
        w.broadcast(channel, k);
        const int64_t stop = min(plane_end, end);
        i = w.template steps<kVectors>({i, 0}, kStep, stop - kStep + 1, [&](int64_t, int) { return k; }).i;
        if (++channel == w.t.channels) channel = 0;
        if (i == stop) continue;
        end_plane<kVectors, G>(w, i, stop - i, k, channel);
        i += (stop - i + G * kLanes - 1) & -(G * kLanes);  // round_up, with no care for the sign
    }
}

template <class Map>
void walk_table(const Walk<Map> w, int64_t i, int64_t end) {
    constexpr int kVectors = round_up(UNROLL, kGroup<Map>);
    constexpr int64_t kStep = kVectors * kLanes, kSmallStep = kGroup<Map> * kLanes;
    Vec k[Map::kCoefficients];
    const auto look = [&](int64_t column, int n) { return w.look_up(column, n, k), k; };
    Place at = w.template steps<kVectors>({i, (i - w.first) % w.t.period}, kStep, end - kStep + 1, look);
    for (; at.i < end; at.i += kSmallStep, at.column += kSmallStep)
        w.template step<kGroup<Map>>(at.i, [&](int n) { return look(at.column, n); });
}

// Columns [column, period) of the rows in [begin, end), N vectors of them at a time.
template <int N, class Map>
void walk_pass1(const Walk<Map> w, int64_t begin, int64_t end, int64_t column) {
    for (; column + N * kLanes <= w.t.period; column += N * kLanes) {
        Vec k[N][Map::kCoefficients];
        for (int n = 0; n < N; ++n) w.look_up(column, n, k[n]);
        w.template steps<N>({begin + column, 0}, w.t.period, end, [&](int64_t, int n) { return k[n]; });
    }
    if constexpr (N > kGroup<Map>)
        if (column < w.t.period) walk_pass1<N - kGroup<Map>>(w, begin, end, column);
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
        if (w.t.path != kPlanes)
            walk_table(w, begin, end);
        else if (w.t.plane >= kGroup<Map> * kLanes)
            walk_planes<kGroup<Map>>(w, begin, end);
        else
            walk_planes<1>(w, begin, end);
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

// Row `row` of the table, in the order of the elements.
template <class Map>
void lay_out(const Walk<Map> w, int row, float* to) {
    int64_t channel = w.first / w.t.plane % w.t.channels, offset = w.first % w.t.plane;
    for (int64_t j = 0, run; j < w.table.stride; j += run, offset = 0) {
        if (w.t.plane == 1) {
            run = min(w.t.channels - channel, w.table.stride - j);
            memcpy(to + j, w.by_channel[row] + channel, run * sizeof(float));
            channel = 0;
        } else {
            run = min(w.t.plane - offset, w.table.stride - j);
            for (int64_t n = 0; n < run; ++n) to[j + n] = w.by_channel[row][channel];
            if (++channel == w.t.channels) channel = 0;
        }
    }
}

// For pairs, the table has a spare row after its last.
template <class Map>
void fill_table(const Walk<Map> w) {
    for (int row = 0; row < Map::kCoefficients; ++row) {
        if constexpr (kGroup<Map> == 1) {
            lay_out(w, row, w.table[row]);
        } else {
            float *in_order = w.table[row + 1], *even = w.table[row], *odd = even + w.table.stride / 2;
            lay_out(w, row, in_order);
            for (int64_t j = 0; j < w.table.stride / 2; ++j) even[j] = in_order[2 * j], odd[j] = in_order[2 * j + 1];
        }
    }
}

}  // namespace walking

// coefficients(c, k) fills in channel c's, before anything is written. False if there was no memory.
template <class Map, class Coefficients, class T>
bool walk_channels(const ChannelTiling& t, Map map, Coefficients coefficients, const T* result, ForTiles for_tiles) {
    using namespace walking;
    const int64_t channel_stride = round_up(t.channels, kLanes);
    const int64_t table_stride = t.path == kPlanes ? 0 : round_up(t.period + kMaxStep, 2 * kLanes);
    const int64_t spare = kGroup<Map> == 2 ? table_stride : 0;
    const Scratch<float> scratch(Map::kCoefficients * (channel_stride + table_stride) + spare);
    if (!scratch) return false;
    const Rows by_channel{scratch, channel_stride}, table{by_channel[Map::kCoefficients], table_stride};

    const int64_t first = min(elements_to_line(result), t.elements);
    const int64_t last = t.elements - (t.elements - first) % (kGroup<Map> * kLanes);
    Walk<Map> w{t, map, first, last, by_channel, table, {}};
    for (int row = 0; row < Map::kCoefficients; ++row) w.table_rows[row] = table[row];
    fill_by_channel(w, coefficients);
    fill_table(w);
    run_end(w, 0, first);
    run_end(w, last, t.elements);
    for_tiles(run_tiles<Map>, &w, ceil_div(last - first, t.tile), t.threads);
    return true;
}

}  // namespace bn3dlab
