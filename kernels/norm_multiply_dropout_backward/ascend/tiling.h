// The host's tiling: pure functions from the case, the chip and the knobs to TilingData and a tiling key.
#pragma once
#include <stdio.h>

#include "include/integers.h"
#include "runtime/knobs.h"
#include "tiling_data.h"
#include "tiling_key.h"

#define BN3DLAB_BASELINE "upstream's tiling rule on our kernel"
#define BN3DLAB_DESCRIBES_TILING
#define BN3DLAB_NEEDS_WORKSPACE

namespace bn3dlab {

constexpr int64_t kMaxColumns = kLanes * kLanes;  // a row sum's last stage is one repeat
constexpr int64_t kArch910b = 2201;

// On 910B, Select keeps its operand in the last 8 KiB of UB.
inline int64_t usable_bytes(const Machine& chip) { return chip.ub_bytes - (chip.arch == kArch910b ? 8192 : 0); }

inline bool is_fused(const Machine& chip) { return kUseRegisters && chip.arch != kArch910b; }

// A row to a pair of registers would leave most of the lanes idle.
inline bool is_packed(const Case& c, const Machine& chip) { return is_fused(chip) && c.shape[c.rank - 1] <= kLanes; }

inline int64_t most_rows(const Case& c, const Machine& chip) {
    const int64_t columns = c.shape[c.rank - 1];
    // In registers a block's column sums are running sums, whose error must stay far below the limit.
    if (is_fused(chip)) return is_packed(c, chip) ? kMaxRepeats : kLanes;
    // A call down the rows has a repeat for each, and a row as its stride. A flat call has more repeats, but UB is full
    // long before they reach 255.
    return columns % kLanes != 0 && columns / kBlockLanes > kMaxRepeats ? 1 : kMaxRepeats;
}

// These four add up the kernel's InitBuffer calls.
inline int64_t queue_bytes(const TilingData& t) { return t.buffers * (t.inBytes + 2 * t.tileBytes); }
inline int64_t parameter_bytes(const TilingData& t) { return 4 * (2 + t.packed) * t.groupItems; }
inline int64_t sum_bytes(const TilingData& t) { return 4 * (2 * t.groupItems + 2 * t.widthItems + kBankItems); }
inline int64_t intermediate_bytes(const Tiling& tiling) {
    const TilingData& t = tiling.data;
    if (t.fused) return 4 * (2 * ceil_div(t.blockRows, t.groupRows) * t.groupItems + t.tableItems);
    const int64_t widened = tiling.itemBytes == 4 ? 0 : 3 * t.tileItems + kBankItems / 2;
    return 4 * (widened + t.tableItems + t.partialItems + (3 + 2 * kBlockLanes) * t.rowItems);
}

inline Tiling make_tiling(const Case& c, const Machine& chip, const Knobs& knobs, Refusal& refusal) {
    Tiling tiling{GET_TPL_TILING_KEY(c.dtype, IS_NEED_DROP), c.item_bytes, {}};
    TilingData& t = tiling.data;
    t.columns = c.shape[c.rank - 1], t.rows = product(c, 0) / t.columns;
    // Every row must start a block in UB and a byte of the mask.
    if (t.columns % kBlockLanes != 0 || t.columns > kMaxColumns) {
        snprintf(refusal.reason, sizeof refusal.reason,
                 "C is %lld, and the Ascend kernel takes multiples of 8 up to 4096. The cpu back end takes any C.",
                 static_cast<long long>(t.columns));
        return tiling;
    }
    t.cores = min(min(knobs.cores, chip.cores), t.rows);
    t.rowsPerCore = t.rows / t.cores, t.bigCores = t.rows % t.cores;
    const int64_t share = ceil_div(t.rows, t.cores), repeats = ceil_div(t.columns, kLanes);
    t.fused = is_fused(chip), t.packed = is_packed(c, chip);
    t.blockRows = min(min(knobs.block_rows, most_rows(c, chip)), share);
    // A flat block needs longer tables, which on short rows cost more than the calls that they save.
    t.flat = !t.fused && t.blockRows > 1 && t.columns % kLanes == 0 && repeats >= 4;
    t.groupRows = t.packed ? min(t.blockRows, kPackedRows) : t.fused ? 1 : t.blockRows;
    t.buffers = knobs.buffers;
    t.l2Bypass = knobs.l2_bypass;
    t.dropAll = DROP_ALL;
#ifdef MERGE_ATOMIC
    t.atomic = t.cores > 1;
#endif
    t.bandColumns = round_up(ceil_div(t.columns, max(t.cores / 2, 1)), 32);  // a copy moves 128 bytes at the least

    // A register load starts on a block, and one of 128 mask bits on 16 bytes.
    const bool padded = t.fused && !t.packed;
    t.pitch = padded ? round_up(t.columns, kBlockBytes / c.item_bytes) : t.columns;
    t.maskPitch = padded && t.columns % 128 != 0 ? round_up(t.columns / 8, kBlockBytes) : t.columns / 8;
    const int64_t held = round_up(t.blockRows, t.groupRows);
    t.widthItems = round_up(t.columns, 2 * kLanes);
    // The last row's loads take whole pairs of registers, and must stay in their own buffer.
    t.tileItems = round_up(held * t.pitch + (padded ? t.widthItems - t.pitch : 0), kBankItems);
    t.groupItems = round_up(t.groupRows * t.columns, 2 * kLanes);
    t.rowItems = round_up(t.blockRows, t.packed ? kLanes : kBlockLanes);
    if (t.fused) {
        t.tableItems = (3 + t.packed) * round_up(t.rowItems, kLanes);  // a packed load reads on past its rows
    } else {
        t.partialItems = repeats < kBlockLanes ? kLanes : round_up(2 * held * round_up(repeats, kBlockLanes), kLanes);
        t.entryItems = (t.flat ? repeats : 1) * kBlockLanes;
        const int64_t before_q = max(t.rowItems * t.entryItems, 2 * held * repeats * kBlockLanes);
        t.tableItems = round_up(before_q + held * t.entryItems, kBankItems);
    }
    t.maskBytes = IS_NEED_DROP ? round_up(held * t.maskPitch, kBlockBytes) : 0;
    t.inBytes = round_up(2 * t.tileItems * c.item_bytes + 2 * 4 * t.rowItems + t.maskBytes, 4 * kBankItems);
    t.tileBytes = round_up(t.tileItems * c.item_bytes, 4 * kBankItems);

    const int64_t needed = queue_bytes(t) + parameter_bytes(t) + sum_bytes(t) + intermediate_bytes(tiling);
    if (needed > usable_bytes(chip))
        snprintf(refusal.reason, sizeof refusal.reason, "it needs %lld bytes of UB, and %lld are available",
                 static_cast<long long>(needed), static_cast<long long>(usable_bytes(chip)));
    return tiling;
}

// Each core's d_bias, then each core's d_weight. An atomic merge has it too, for results that lie on inputs.
inline int64_t workspace_bytes(const Tiling& tiling) {
    return tiling.data.cores > 1 ? 2 * 4 * tiling.data.cores * tiling.data.columns : 0;
}

// Lowers block_rows until the tiling fits, or to 1.
inline bool shrink_to_fit(const Case& c, const Machine& chip, Knobs& knobs) {
    for (;; --knobs.block_rows) {
        Refusal refusal{};
        make_tiling(c, chip, knobs, refusal);
        if (!refusal.reason[0] || knobs.block_rows == 1) return !refusal.reason[0];
    }
}

// A vector call has a start-up cost of tens of repeats, so blocks are as large as UB allows. On the 910B, 16-bit inputs
// leave their buffer once they are cast, so one buffer already lets the next load overlap the arithmetic.
inline void default_knobs(const Case& c, const Machine& chip, Knobs& knobs) {
    const int64_t share = ceil_div(product(c, 0) / c.shape[c.rank - 1], chip.cores);
    knobs.cores = chip.cores;
    for (knobs.buffers = c.item_bytes == 4 || chip.arch != kArch910b ? 2 : 1;; knobs.buffers = 1) {
        knobs.block_rows = min(share, most_rows(c, chip));
        if (shrink_to_fit(c, chip, knobs) || knobs.buffers == 1) break;
    }
    knobs.block_rows = ceil_div(share, ceil_div(share, knobs.block_rows));  // as many blocks, with no short tail
}

// Upstream has one buffer, and budgets twelve fp32 tiles, the mask, the statistics and the partial sums for each row.
inline void baseline_knobs(const Case& c, const Machine& chip, Knobs& knobs) {
    const int64_t columns = c.shape[c.rank - 1], reserve = chip.arch == kArch910b ? 2048 : 10240;
    const int64_t row_bytes = 48 * columns + columns / 8 + 8 + 8 * (columns / 64 + 1);
    knobs.block_rows = max(1, (chip.ub_bytes - reserve - 8 * columns - 20480) / row_bytes);
    knobs.buffers = 1;
    knobs.cores = chip.cores;
    knobs.l2_bypass = 0;
}

inline void describe(const Tiling& tiling, Say say) {
    const TilingData& t = tiling.data;
    say("tiling_key", tiling.key), say("cores", t.cores), say("buffers", t.buffers);
    say("rows", t.rows), say("columns", t.columns), say("block_rows", t.blockRows);
    say("rows_per_core", t.rowsPerCore), say("big_cores", t.bigCores), say("fused", t.fused);
    say("packed", t.packed);
    say("workspace_bytes", workspace_bytes(tiling));
    say("ub_queue_bytes", queue_bytes(t)), say("ub_parameter_bytes", parameter_bytes(t));
    say("ub_sum_bytes", sum_bytes(t)), say("ub_intermediate_bytes", intermediate_bytes(tiling));
}

}  // namespace bn3dlab
