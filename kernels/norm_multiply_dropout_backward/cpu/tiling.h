// How the cpu kernel deals out the rows: pure functions of the case, the machine and the knobs.
#pragma once
#include "include/lanes.h"
#include "include/row_tiles.h"
#include "runtime/knobs.h"

namespace bn3dlab {

struct Tiling {
    RowTiles tiles;
    int64_t threads;
    int64_t prefetch_bytes;
};

constexpr int64_t kStep = 32;  // columns in an iteration: a word of the mask, and a cache line of 16-bit data
// Each tile keeps its own d_weight and d_bias until the merge, so this bounds the extra memory.
constexpr int64_t kMaxTiles = 256;

inline void default_knobs(const Case& c, const Machine& machine, Knobs& knobs) {
    const RowTiles all = row_tiles(c, 1);
    const int64_t elements = all.rows * all.columns;
    // Handing work to another thread costs about as much as 16,384 elements.
    knobs.threads = min(machine.cores, ceil_div(elements, 32768));
    // Several tiles a thread even out the threads' speeds, but each costs about as much as four more rows.
    const int64_t share = ceil_div(all.rows, knobs.threads);
    knobs.tile = knobs.threads == 1 ? share : max(ceil_div(share, 16), min(share, 128));
    // Past the cache, a plain store first reads the line that it overwrites: two fifths more traffic.
    // One process gets about three quarters of a shared cache.
    knobs.stream = all.columns % kStep == 0 && 5 * elements * c.item_bytes > machine.cache_bytes / 4 * 3;
    if (knobs.stream) knobs.prefetch = 32;  // memory takes longer to answer than the cache
}

inline Tiling make_tiling(const Case& c, const Machine&, const Knobs& knobs, Refusal&) {
    RowTiles tiles = row_tiles(c, knobs.tile);
    tiles.count = min(tiles.count, kMaxTiles);
    return {tiles, min(knobs.threads, tiles.count), knobs.prefetch * kLineBytes};
}

}  // namespace bn3dlab
