// How the cpu kernel deals out the rows: pure functions of the case, the machine and the knobs.
#pragma once
#include "include/row_tiles.h"
#include "runtime/knobs.h"

namespace bn3dlab {

struct Tiling {
    RowTiles tiles;
    int64_t threads;
    int64_t stream;  // 1 writes the output past the cache
};

constexpr int64_t kStep = 32;  // columns in an iteration: a word of the mask

inline void default_knobs(const Case& c, const Machine& machine, Knobs& knobs) {
    const RowTiles all = row_tiles(c, 1);
    // Handing work to another thread costs about as much as 16,384 elements.
    knobs.threads = min(machine.cores, ceil_div(all.rows * all.columns, 32768));
    // With fewer than 16 tiles a thread, the last one leaves the other threads idle for too long.
    knobs.tile = max(ceil_div(all.rows, 16 * knobs.threads), ceil_div(8192, all.columns));
}

inline Tiling make_tiling(const Case& c, const Machine& machine, const Knobs& knobs, Refusal&) {
    const RowTiles tiles = row_tiles(c, knobs.tile);
    // Past the cache, a plain store first reads the line that it overwrites: a third more traffic.
    const bool past_cache = 3 * tiles.rows * tiles.columns * c.item_bytes > machine.cache_bytes;
    return {tiles, min(knobs.threads, tiles.count), past_cache && tiles.columns % kStep == 0};
}

}  // namespace bn3dlab
