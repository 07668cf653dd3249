// The table of coefficients on Ascend910B, and the calls that apply one of them to a whole tile.
#pragma once
#include "../variant.h"

namespace bn3dlab {

using Floats = LocalTensor<float>;
using Ints = LocalTensor<int32_t>;

// The rows of the table, in the order of the parameters that they are made from.
enum Coefficient : uint32_t { kDiffScale, kOffset, kScale, kMean, kS };

// On kPlanes an entry is a block of eight equal values, which a block stride of 0 shows to all the lanes.
// Otherwise it is one value, and a row of the table lines up with a row of the tile.
class Coefficients {
public:
    __aicore__ inline explicit Coefficients(const TilingData& tiling) : t_(tiling), planes_(tiling.path == kPlanes) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        table_ = Reserve(pipe, buffer_, kCoefficients * t_.coefficientBytes / 4);
    }

    // `channels` holds the five rows with a value for each channel.
    __aicore__ inline void Fill(const Floats& channels, const Window& w, const Floats& spare) const {
        const uint32_t stride = Unsigned(t_.parameterBytes / 4);
        if (planes_) {
            Await<HardEvent::S_V>();
            for (uint32_t n = 0; n < kCoefficients; ++n)
                AscendC::Brcb(Row(n), channels[n * stride], static_cast<uint8_t>(Parts(w.count, kBlockLanes)), {1, 8});
            Await<HardEvent::V_S>();
        } else {
            const int32_t count = Signed(Parts(w.count, kLanes) * kLanes);
            const LocalTensor<uint32_t> offsets = Offsets({count, w.skip, w.repeat, w.channels}, spare);
            for (uint32_t n = 0; n < kCoefficients; ++n)
                AscendC::Gather(Row(n), channels[n * stride], offsets, 0u, Unsigned(count));
        }
        Finish();
    }

    // Takes the fewer calls: one for each row, or one down the rows for each band of 64 columns. The gaps between
    // rows are worked on too, so that a call with a count finds no stale value there.
    template <Op op>
    __aicore__ inline void Apply(const Floats& to, const Floats& from, Coefficient which, const TileView& tile) const {
        const int32_t blocks = tile.pitch / Signed(kBlockLanes);
        if (blocks <= kMaxRepeats && Parts(tile.pitch, kLanes) <= tile.rows) {
            for (int32_t at = 0; at < tile.pitch; at += kLanes)
                ApplyToBand<op>(to[at], from[at], Entry(which, tile, 0, at), Least(kLanes, tile.pitch - at),
                                static_cast<uint8_t>(tile.rows), static_cast<uint8_t>(blocks));
        } else {
            for (int32_t row = 0; row < tile.rows; ++row)
                ApplyToRow<op>(to[row * tile.pitch], from[row * tile.pitch], Entry(which, tile, row, 0), tile.pitch);
        }
    }

    // A value for each of `count` elements of a row. A plane's are made in `spare`.
    __aicore__ inline Floats Spread(Coefficient which, const TileView& tile, int32_t row, int32_t column, int32_t count,
                                    const Floats& spare) const {
        const Floats entry = Entry(which, tile, row, column);
        if (!planes_) return entry;
        AscendC::Duplicate(spare, entry.GetValue(0), count);
        return spare;
    }

private:
    __aicore__ inline Floats Row(uint32_t n) const { return table_[n * Unsigned(t_.coefficientBytes / 4)]; }
    __aicore__ inline Floats Entry(Coefficient which, const TileView& tile, int32_t row, int32_t column) const {
        return Row(which)[Unsigned(planes_ ? (tile.entry + row) * kBlockLanes : column)];
    }

    template <Op op>
    __aicore__ inline void ApplyToBand(const Floats& to, const Floats& from, const Floats& entry, uint64_t lanes,
                                       uint8_t rows, uint8_t blocks) const {
        const uint8_t across = planes_ ? 0 : 1, down = planes_ ? 1 : 0;
        if constexpr (op == Op::kCopy) {
            AscendC::Muls(to, entry, 1.0f, lanes, rows, AscendC::UnaryRepeatParams(1, across, blocks, down));
        } else {
            Issue<op>(to, from, entry, lanes, rows, AscendC::BinaryRepeatParams(1, 1, across, blocks, blocks, down));
        }
    }

    // A scalar operand spares a second read of UB, and so any conflict of banks.
    template <Op op>
    __aicore__ inline void ApplyToRow(const Floats& to, const Floats& from, const Floats& entry, int32_t count) const {
        if (planes_) {
            const float value = entry.GetValue(0);
            if constexpr (op == Op::kAdd) AscendC::Adds(to, from, value, count);
            if constexpr (op == Op::kMul) AscendC::Muls(to, from, value, count);
            if constexpr (op == Op::kCopy) AscendC::Duplicate(to, value, count);
        } else if constexpr (op == Op::kCopy) {
            AscendC::Muls(to, entry, 1.0f, count);
        } else {
            Issue<op>(to, from, entry, count);
        }
    }

    // Each entry's channel, in bytes. There is no integer division, but these numbers are a few thousand at most: with
    // a half added, no rounding brings a quotient near a whole number.
    __aicore__ inline static LocalTensor<uint32_t> Offsets(const Window& w, const Floats& spare) {
        const Floats channel = spare, laps = spare[kWidestTable];
        const Ints offsets = laps.ReinterpretCast<int32_t>();
        AscendC::CreateVecIndex(channel, static_cast<float>(w.skip), Unsigned(w.count)), Finish();
        if (w.repeat > 1) Quotient(channel, channel, w.repeat, w.count);
        Quotient(laps, channel, w.channels, w.count);
        AscendC::Axpy(channel, laps, -static_cast<float>(w.channels), w.count), Finish();
        AscendC::Cast(offsets, channel, AscendC::RoundMode::CAST_RINT, Unsigned(w.count)), Finish();
        AscendC::Muls(offsets, offsets, 4, w.count), Finish();
        return offsets.ReinterpretCast<uint32_t>();
    }

    __aicore__ inline static void Quotient(const Floats& to, const Floats& from, int32_t divisor, int32_t count) {
        AscendC::Adds(to, from, 0.5f, count), Finish();
        AscendC::Muls(to, to, 1.0f / static_cast<float>(divisor), count), Finish();
        AscendC::Cast(to, to, AscendC::RoundMode::CAST_FLOOR, Unsigned(count)), Finish();
    }

    const TilingData& t_;
    bool planes_;
    Scratch buffer_;
    Floats table_;
};

}  // namespace bn3dlab
