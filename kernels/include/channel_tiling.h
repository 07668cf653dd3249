// How channel_walk.h goes through a case. Reads the knobs tile, threads, pass1_min_c, pass1_max_c, prefetch and stream.
#pragma once
#include "include/integers.h"
#include "include/lanes.h"
#include "runtime/knobs.h"

namespace bn3dlab {

enum Path : int64_t {
    kPlanes,  // a channel covers at least a vector: broadcast its parameters
    kTable,   // channels change within a vector: load parameters from a table laid out like the data
    kPass1,   // the same table, held in registers across all the rows of a tile
};

// Either layout is an array of [outer][channels][plane]; NDHWC has a plane of 1.
struct ChannelTiling {
    int64_t elements, channels, plane;
    int64_t path;
    int64_t period;  // elements after which the table repeats
    int64_t tile, threads;
    int64_t prefetch_bytes;
};

constexpr int64_t kMaxStep = 8 * kLanes;  // elements in an iteration at the largest unroll
// Vectors of channels that Pass1 holds at a time: up to six registers each, and a quarter left for the data.
constexpr int kHeld = kRegisters / 8;

// bf16 goes in the pairs of vectors of blocks.h, unless the CPU narrows it by itself or has no fused multiply-add.
#if !defined(__AVX512BF16__) && (defined(__FMA__) || defined(__aarch64__))
constexpr bool kBf16InPairs = true;
#else
constexpr bool kBf16InPairs = false;
#endif

// The fewest vectors in a step.
inline int64_t group_of(const Case& c) {
    constexpr int64_t kBf16 = 27;
    return kBf16InPairs && c.dtype == kBf16 ? 2 : 1;
}

// `arrays` is how many of the data's size the kernel reads and writes.
inline void default_walk(const Case& c, const Machine& machine, int64_t arrays, Knobs& knobs) {
    const int64_t elements = product(c, 0);
    // Handing work to another thread costs about as much as 16,384 elements.
    knobs.threads = min(machine.cores, ceil_div(elements, 32768));
    // With fewer than 16 tiles a thread, the last one leaves the other threads idle for too long.
    while (knobs.tile > 8192 && elements < 16 * knobs.threads * knobs.tile) knobs.tile /= 2;
    // Past the cache, a plain store first reads the line that it overwrites.
    // One process gets about three quarters of a shared cache.
    // There the hardware's prefetch alone also runs too short a way ahead, which costs up to a third.
    if (arrays * elements * c.item_bytes > machine.cache_bytes / 4 * 3) knobs.stream = 1, knobs.prefetch = 32;
    // Channels that do not all fit the registers make Pass1 stride, which the hardware prefetches badly.
    if (lcm(c.shape[c.channel_axis], group_of(c) * kLanes) > kHeld * kLanes) knobs.pass1_max_c = 0;
}

inline ChannelTiling channel_tiling(const Case& c, const Knobs& knobs) {
    ChannelTiling t{};
    t.elements = product(c, 0);
    t.channels = c.shape[c.channel_axis];
    t.plane = t.channels == 1 ? t.elements : product(c, c.channel_axis + 1);
    const bool pass1 = t.plane == 1 && knobs.pass1_min_c <= t.channels && t.channels <= knobs.pass1_max_c;
    t.path = t.plane >= kLanes ? kPlanes : pass1 ? kPass1 : kTable;

    // Tiles are whole cache lines, so that no two threads write to one line.
    int64_t grain = kLineBytes / c.item_bytes;
    const int64_t lanes = group_of(c) * kLanes;
    if (t.path == kPass1) {
        t.period = lcm(t.channels, lanes);
        for (grain = t.period; grain * c.item_bytes % kLineBytes;) grain *= 2;
    } else if (t.path == kTable) {
        // A period of whole vectors keeps the table's loads aligned; worth it while the table fits L1.
        const int64_t row = t.channels * t.plane;
        t.period = round_up(kMaxStep, lcm(row, lcm(row, lanes) <= 1024 ? lanes : group_of(c)));
    }
    t.tile = round_up(min(knobs.tile, t.elements), grain);
    t.threads = min(knobs.threads, ceil_div(t.elements, t.tile));
    t.prefetch_bytes = knobs.prefetch * kLineBytes;
    return t;
}

}  // namespace bn3dlab
