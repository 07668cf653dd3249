// Tensor-level sums along each row of a block in UB, and arithmetic with one value for each row.
// Nothing here reads a vector result as a scalar.
#pragma once
#include "../block.h"

namespace bn3dlab {

// The fewest calls that cover a matrix, with no repeat across two rows.
class RowWalk {
public:
    // What one call covers: where it starts in the data, the table and the partial sums, and its steps in each.
    struct Piece {
        int32_t lanes, repeats;
        int32_t offset, stride;
        int32_t entry, entryStride;
        int32_t partial, partialStride;
    };

    __aicore__ inline RowWalk(int64_t rows, int64_t columns, bool flat)
        : rows_(Signed(rows)), columns_(Signed(columns)), flat_(flat) {
        const int64_t along = rows * (columns % kLanes == 0 ? 1 : 2);
        down_ = columns / kBlockLanes <= kMaxRepeats && Repeats() <= along;
        calls_ = Signed(flat ? 1 : down_ ? Repeats() : along);
    }

    __aicore__ inline int32_t Calls() const { return calls_; }
    __aicore__ inline int32_t Repeats() const { return Signed(Parts(columns_, kLanes)); }  // in a row

    __aicore__ inline Piece Locate(int32_t call) const {
        const int32_t lanes = kLanes, whole = columns_ / lanes, rest = columns_ % lanes;
        const int32_t pitch = Signed(Parts(Repeats(), kBlockLanes) * kBlockLanes);
        if (flat_) return {lanes, rows_ * whole, 0, 8, 0, 1, 0, 1};
        // Down the rows, in a band of 64 columns.
        if (down_) return {call < whole ? lanes : rest, rows_, call * lanes, columns_ / 8, 0, 1, call, pitch};
        // Along one row: first each row's whole repeats, then each row's rest.
        const int32_t row = call % rows_;
        if (call < rows_) return {lanes, whole, row * columns_, 8, row, 0, row * pitch, 1};
        return {rest, 1, row * columns_ + whole * lanes, 8, row, 0, row * pitch + whole, 1};
    }

private:
    int32_t rows_, columns_, calls_;
    bool flat_, down_;
};

// Values and tables come in pairs, mean with q and then the two row means, so that a pair shares its calls.
// Each function has finished on V when it returns.
class RowArithmetic {
public:
    __aicore__ inline explicit RowArithmetic(const TilingData& tiling) : t_(tiling) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        partials_ = Reserve(pipe, partialBuffer_, 2 * t_.rowItems * t_.partialItems);
        blocks_ = Reserve(pipe, blockBuffer_, 2 * t_.rowItems * kBlockLanes);
    }

    // The sums of the rows of `first`, and right after them those of `second`, each as a pairwise tree. Summing a whole
    // repeat takes seven cycles and summing its blocks one, so that is preferred wherever it leaves each row on a
    // block. `spare` is a quarter of a tile.
    __aicore__ inline void Sum(const Floats& sums, const Floats& first, const Floats& second, const Floats& spare,
                               int64_t rows) const {
        if (t_.columns <= kLanes) {
            SumRows(sums, first, rows, t_.columns, t_.columns / kBlockLanes);
            SumRows(sums[Unsigned(rows)], second, rows, t_.columns, t_.columns / kBlockLanes), Finish();
            return;
        }
        Floats parts = partials_;
        int64_t columns = t_.columns;
        if (columns % kLanes != 0) {
            SumRepeats(partials_, first, rows, columns);
            SumRepeats(partials_[Unsigned(rows * t_.partialItems)], second, rows, columns), Finish();
            columns = Parts(columns, kLanes);
        } else {
            SumBlocks(spare, first, rows * columns);
            SumBlocks(spare[Unsigned(rows * columns / kBlockLanes)], second, rows * columns), Finish();
            columns /= kBlockLanes;
            if (columns % kLanes == 0) {
                SumBlocks(partials_, spare, 2 * rows * columns), Finish();
                columns /= kBlockLanes;
            } else if (columns > kLanes) {
                SumRepeats(partials_, spare, 2 * rows, columns), Finish();
                columns = Parts(columns, kLanes);
            } else {
                parts = spare;
            }
        }
        if (columns == kBlockLanes) {
            SumBlocks(sums, parts, 2 * rows * columns), Finish();
        } else {
            SumRows(sums, parts, 2 * rows, columns, Parts(columns, kBlockLanes)), Finish();
        }
    }

    // Turns `count` values, times `factor`, into the entries of a table that ByRow reads.
    __aicore__ inline void Spread(const Floats& table, const Floats& values, float factor, int64_t count) const {
        AscendC::Brcb(blocks_, values, static_cast<uint8_t>(Parts(count, kBlockLanes)), {1, 8}), Finish();
        const int64_t repeats = t_.columns / kLanes;
        const AscendC::UnaryRepeatParams strides(1, 0, static_cast<uint8_t>(repeats), 1);
        if (!t_.flat) AscendC::Muls(table, blocks_, factor, Signed(count * kBlockLanes));
        for (int64_t repeat = 0; t_.flat && repeat < repeats; repeat += kBlockLanes)
            AscendC::Muls(table[Unsigned(repeat * kBlockLanes)], blocks_, factor, uint64_t{kLanes},
                          static_cast<uint8_t>(count), strides);
        Finish();
    }

    // A block stride of 0 shows one block of the table to all 64 lanes. The caller finishes this one.
    template <Op op>
    __aicore__ inline void ByRow(const Floats& to, const Floats& data, const Floats& table, int64_t rows) const {
        const RowWalk walk(rows, t_.columns, t_.flat);
        for (int32_t call = 0; call < walk.Calls(); ++call) {
            const RowWalk::Piece p = walk.Locate(call);
            const auto stride = static_cast<uint8_t>(p.stride);
            const auto step = static_cast<uint8_t>(p.entryStride), repeats = static_cast<uint8_t>(p.repeats);
            const auto lanes = static_cast<uint64_t>(p.lanes);
            const Floats entry = table[Unsigned(p.entry * kBlockLanes)];
            if constexpr (op == Op::kMulAdd) {  // to * table + data
                Issue<op>(to[p.offset], entry, data[p.offset], lanes, repeats,
                          AscendC::BinaryRepeatParams(1, 0, 1, stride, step, stride));
            } else {
                Issue<op>(to[p.offset], data[p.offset], entry, lanes, repeats,
                          AscendC::BinaryRepeatParams(1, 1, 0, stride, stride, step));
            }
        }
    }

private:
    __aicore__ inline static void SumBlocks(const Floats& sums, const Floats& data, int64_t items) {
        AscendC::BlockReduceSum(sums, data, Signed(Parts(items, kLanes)), Signed(kLanes), 1, 1, 8);
    }
    // Rows of at most one repeat, `blocks` apart.
    __aicore__ inline static void SumRows(const Floats& sums, const Floats& data, int64_t rows, int64_t columns,
                                          int64_t blocks) {
        AscendC::WholeReduceSum(sums, data, Signed(columns), Signed(rows), 1, 1, Signed(blocks));
    }
    // Each row's sums start a block.
    __aicore__ inline static void SumRepeats(const Floats& sums, const Floats& data, int64_t rows, int64_t columns) {
        const RowWalk walk(rows, columns, false);
        for (int32_t call = 0; call < walk.Calls(); ++call) {
            const RowWalk::Piece p = walk.Locate(call);
            AscendC::WholeReduceSum(sums[p.partial], data[p.offset], p.lanes, p.repeats, p.partialStride, 1, p.stride);
        }
    }

    const TilingData& t_;
    Scratch partialBuffer_, blockBuffer_;
    Floats partials_, blocks_;
};

}  // namespace bn3dlab
