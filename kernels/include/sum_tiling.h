// How channel_sums.h cuts a case. Reads the knobs tile, threads and prefetch.
//
// The order of every addition follows from the shape alone: the knobs only deal the parts out, and nothing here
// depends on the vector width. So the sums have the same bits in every configuration and on every CPU.
#pragma once
#include "include/integers.h"
#include "include/lanes.h"
#include "runtime/knobs.h"

namespace bn3dlab {

constexpr int64_t kWidest = 16;  // lanes of the widest vector that any CPU has
constexpr int64_t kDepth = 32;   // additions in fp32 before a sum moves to float64, each worth a unit of error at most

// The array is [outer][channels][plane]. A slab is a range of `outer` and of the plane, across all channels.
// With planes of at least a vector, a part is one channel of a slab. Otherwise it is a whole slab, read as a
// matrix of `period` columns.
struct SumTiling {
    int64_t outer, channels, plane;
    int64_t period;    // 0 if the planes are long
    int64_t group;     // planes, or rows of the matrix, in a slab
    int64_t segments;  // slabs that a plane is cut into
    int64_t slabs, parts;
    int64_t tile, threads;  // a tile is in parts
    int64_t prefetch_bytes;
};

inline void default_sums(const Case& c, const Machine& machine, Knobs& knobs) {
    const int64_t elements = product(c, 0);
    // Handing work to another thread costs about as much as 32,768 elements.
    knobs.threads = min(machine.cores, ceil_div(elements, 65536));
    // With fewer than 16 tiles a thread, the last one leaves the other threads idle for too long.
    while (knobs.tile > 8192 && elements < 16 * knobs.threads * knobs.tile) knobs.tile /= 2;
    // Once the data come from memory: the hardware does not follow a walk down the columns, and runs too short a way
    // ahead of 16-bit planes. Planes of fp32 fill the bus without help.
    const bool by_columns = product(c, c.channel_axis + 1) < kWidest;
    if ((by_columns || c.item_bytes == 2) && 4 * elements * c.item_bytes > machine.cache_bytes) knobs.prefetch = 32;
}

inline SumTiling sum_tiling(const Case& c, const Knobs& knobs) {
    SumTiling t{};
    const int64_t elements = product(c, 0);
    t.channels = c.shape[c.channel_axis];
    t.plane = t.channels == 1 ? elements : product(c, c.channel_axis + 1);
    const int64_t row = t.channels * t.plane;
    t.outer = elements / row;
    if (t.plane >= kWidest) {
        t.group = min(ceil_div(1024, t.plane), 8);  // more streams than that defeat the hardware's prefetch
        t.segments = ceil_div(t.plane, 65536);
        t.slabs = ceil_div(t.outer, t.group) * t.segments;
        t.parts = t.slabs * t.channels;
    } else {
        // Rows of whole vectors waste no lanes; worth it while they are short.
        t.period = round_up(4 * kWidest, lcm(row, kWidest) <= 512 ? lcm(row, kWidest) : row);
        const int64_t rows = elements / t.period;
        t.group = round_up(max(ceil_div(32768, t.period), ceil_div(rows, 1024)), kDepth);
        t.slabs = t.parts = max(ceil_div(rows, t.group), 1);
    }
    t.tile = min(ceil_div(knobs.tile, ceil_div(elements, t.parts)), t.parts);
    t.threads = min(knobs.threads, ceil_div(t.parts, t.tile));
    t.prefetch_bytes = knobs.prefetch * kLineBytes;
    return t;
}

}  // namespace bn3dlab
