// The host's tiling: pure functions from the case, the chip and the knobs to TilingData and a tiling key.
#pragma once
#include <stdio.h>

#include "include/integers.h"
#include "runtime/knobs.h"
#include "tiling_data.h"

#define BN3DLAB_BASELINE "upstream's tiling rule on our kernel"
#define BN3DLAB_DESCRIBES_TILING

namespace bn3dlab {

constexpr int64_t kMaxWindow = 2048;  // 80 KiB of parameters and coefficients at most
// A register load takes no mask, so the last one of a buffer may read this far past its data.
constexpr int64_t kSlackBytes = 256;
constexpr int64_t kBankBytes = 512;  // one turn through the 910B's banks
constexpr int64_t kDefaultUnroll = 2;

// Without registers, on the 910B, the intermediates lie in UB, and Select keeps its operand in the last 8 KiB.
inline bool has_registers(const Machine& chip) { return chip.arch != 2201; }
inline int64_t usable_bytes(const Machine& chip) { return chip.ub_bytes - (has_registers(chip) ? 0 : 8192); }

// The parameters, seen as 5-D, are 1 on every axis but C. So an axis is 1 everywhere when it is 1 in the data.
inline int64_t pad_and_squeeze(const Case& c, TilingData& t) {
    int64_t rank = 0;
    t.channelAxis = kRank8;
    for (int64_t& length : t.shape) length = 1;
    for (int64_t axis = 0; axis < c.rank; ++axis) {
        if (c.shape[axis] == 1) continue;
        if (axis == c.channel_axis) t.channelAxis = rank;
        t.shape[rank++] = c.shape[axis];
    }
    return max(rank, 1);
}

// The length of the fewest equal parts of at most `most`, in multiples of `grain`.
constexpr int64_t even_part(int64_t length, int64_t most, int64_t grain) {
    return min(length, round_up(ceil_div(length, ceil_div(length, most / grain * grain)), grain));
}

inline int64_t queue_bytes(const TilingData& t) { return 3 * t.buffers * t.tileBytes; }
// One more block holds the repair's alarm, and on the 910B a repeat its partial sums.
inline int64_t window_bytes(const TilingData& t) {
    return kCoefficients * (t.parameterBytes + t.coefficientBytes) + kBlockBytes + (t.spareBytes ? 4 * kLanes : 0);
}

inline int64_t intermediate_bytes(const TilingData& t) {
    return t.draftBytes + t.divisorBytes + t.spareBytes + t.skewBytes;
}

// UB for tiles of this many elements. Returns all that the kernel then takes, with the widest skew.
inline int64_t size_buffers(TilingData& t, const Case& c, const Machine& chip, int64_t items) {
    t.tileBytes = items * c.item_bytes + kSlackBytes;
    if (!has_registers(chip)) {
        t.draftBytes = c.item_bytes == 4 ? 0 : 4 * items;
        t.divisorBytes = round_up(4 * items, kBankBytes);
        t.spareBytes = max(t.divisorBytes, 4 * kRepairArrays * kRepairItems);
        const int64_t below = t.draftBytes + queue_bytes(t) + kCoefficients * t.parameterBytes;
        t.skewBytes = (3 * kBankBytes / 2 - below % kBankBytes) % kBankBytes;
    }
    return queue_bytes(t) + window_bytes(t) + intermediate_bytes(t) + (t.spareBytes ? kBankBytes - t.skewBytes : 0);
}

inline Tiling make_tiling(const Case& c, const Machine& chip, const Knobs& knobs, Refusal& refusal) {
    Tiling tiling{};
    TilingData& t = tiling.data;
    tiling.key = pad_and_squeeze(c, t) > kRank4;

    const int64_t elements = product(c, 0), channels = c.shape[c.channel_axis];
    const int64_t plane = channels == 1 ? elements : product(c, c.channel_axis + 1);
    const int64_t period = channels * plane, block = kBlockBytes / c.item_bytes;
    const bool registers = has_registers(chip);
    const int64_t widest = min(knobs.tile, registers ? kMaxWindow : kWidestTable);
    const int64_t tallest = registers ? kMaxWindow : kMaxRepeats;
    // Planes that fill under half a register, or whose whole period fits the window, are laid end to end.
    if (channels == 1 || (plane >= kLanes / 2 && period > widest)) {
        t.path = kPlanes;
        t.slabs = elements / period, t.rows = channels, t.columns = plane;
    } else {
        const bool pass1 = registers && plane == 1 && knobs.pass1_min_c <= channels && channels <= knobs.pass1_max_c &&
                           channels * c.item_bytes % knobs.pass1_align == 0;
        t.path = pass1 ? kPass1 : kTable;
        // Several periods make one row, so that a narrow C fills the registers, or at least whole blocks.
        t.columns = lcm(period, kLanes) <= widest  ? lcm(period, kLanes)
                    : lcm(period, block) <= widest ? lcm(period, block)
                                                   : period;
        t.slabs = 1, t.rows = ceil_div(elements, t.columns);
    }
    const int64_t most_columns = t.path == kPlanes ? knobs.tile : widest;
    t.tileColumns = round_up(t.columns, block) <= most_columns ? t.columns : even_part(t.columns, most_columns, kLanes);
    const int64_t pitch = round_up(t.tileColumns, block);  // each row starts a block in UB
    t.tileRows = even_part(t.rows, min(max(knobs.tile / pitch, 1), tallest), 1);
    if (t.columns * c.item_bytes > UINT32_MAX) t.tileRows = 1;  // the gap between a copy's runs has 32 bits
    t.window = t.path == kPlanes ? min(t.rows, tallest / t.tileRows * t.tileRows) : t.tileColumns;

    const int64_t tiles = t.slabs * ceil_div(t.rows, t.tileRows) * ceil_div(t.columns, t.tileColumns);
    tiling.blocks = min(min(knobs.cores, chip.cores), tiles);
    t.tilesPerCore = tiles / tiling.blocks, t.bigCores = tiles % tiling.blocks;
    t.buffers = knobs.buffers;
    t.l2Bypass = knobs.l2_bypass;
    t.parameterBytes = round_up(min(channels, t.window) * 4, kBlockBytes);
    t.coefficientBytes = round_up(t.window * (t.path == kPlanes && !registers ? kBlockLanes : 1), kLanes) * 4;

    // Judged by the tile that was asked for, so that a small case does not hide a configuration that cannot fit.
    const int64_t needed = size_buffers(t, c, chip, round_up(knobs.tile, block));
    if (needed > usable_bytes(chip))
        snprintf(refusal.reason, sizeof refusal.reason, "it needs %lld bytes of UB, and %lld are available",
                 static_cast<long long>(needed), static_cast<long long>(usable_bytes(chip)));
    // Any other value would only build the same kernel again.
    if (!registers && knobs.unroll != kDefaultUnroll)
        snprintf(refusal.reason, sizeof refusal.reason, "unroll is for the 950's loops. Leave it at 2 on the 910B");
    // A buffer beyond a core's number of tiles would never be used.
    t.buffers = min(t.buffers, ceil_div(tiles, tiling.blocks));
    size_buffers(t, c, chip, t.tileRows * pitch);
    return tiling;
}

inline void default_knobs(const Case& c, const Machine& chip, Knobs& knobs) {
    knobs.cores = chip.cores;
    // Copies of 16 KiB come near the peak rate. Smaller tiles are worth it only to give every core two.
    knobs.tile = 16384 / c.item_bytes;
    while (knobs.tile > 2048 && product(c, 0) < 2 * chip.cores * knobs.tile) knobs.tile /= 2;
    // On the 910B the intermediates can leave less room than that.
    for (; knobs.tile > 2048; knobs.tile -= 1024) {
        Refusal refusal{};
        make_tiling(c, chip, knobs, refusal);
        if (!refusal.reason[0]) break;
    }
}

// Upstream cuts UB into eight slots, sizes a tile as fp32 whatever the dtype, and has one buffer. Its Pass1 wants
// at least 12 channels, in whole blocks, whose five parameters fit a slot.
inline void baseline_knobs(const Case&, const Machine& chip, Knobs& knobs) {
    const int64_t slot = (chip.ub_bytes - 1024) / 8 / kBlockBytes * kBlockBytes;
    knobs.tile = slot / 4;
    knobs.buffers = 1;
    knobs.cores = chip.cores;
    knobs.pass1_min_c = 12;
    knobs.pass1_max_c = slot / 20;
    knobs.pass1_align = kBlockBytes;
    knobs.l2_bypass = 0;
}

inline void describe(const Tiling& tiling, Say say) {
    const TilingData& t = tiling.data;
    say("tiling_key", tiling.key), say("cores", tiling.blocks), say("buffers", t.buffers);
    say("pass1", t.path == kPass1), say("by_column", t.path != kPlanes);
    say("slabs", t.slabs), say("rows", t.rows), say("columns", t.columns);
    say("tile_rows", t.tileRows), say("tile_columns", t.tileColumns);
    say("tiles_per_core", t.tilesPerCore), say("big_cores", t.bigCores);
    say("ub_queue_bytes", queue_bytes(t)), say("ub_coefficient_bytes", window_bytes(t));
    if (t.spareBytes) say("ub_intermediate_bytes", intermediate_bytes(t));
}

}  // namespace bn3dlab
