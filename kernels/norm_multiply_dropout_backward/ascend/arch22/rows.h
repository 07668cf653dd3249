// Tensor-level sums along each row of a block in UB, and arithmetic with one value for each row.
// Nothing here reads a vector result as a scalar.
#pragma once
#include "../block.h"

namespace bn3dlab {

// No repeat may cross two rows. Unless the block is flat, a call therefore goes along one row's whole repeats, or down
// the rows in a band of 64 columns. Returns how many columns to take the first way, for the fewest calls.
__aicore__ inline int64_t ColumnsAlong(int64_t rows, int64_t columns) {
    const int64_t repeats = columns / kLanes;
    return rows < repeats ? repeats * kLanes : 0;
}

// Values and tables come in pairs, mean with q and then the two row means, so that a pair shares its calls.
// Each function has finished on V when it returns.
class RowArithmetic {
public:
    __aicore__ inline explicit RowArithmetic(const TilingData& tiling)
        : t_(tiling), stride_(static_cast<uint8_t>(tiling.blockRows > 1 ? tiling.columns / kBlockLanes : 0)) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        partials_ = Reserve(pipe, partialBuffer_, t_.partialItems);
        blocks_ = Reserve(pipe, blockBuffer_, 2 * t_.rowItems * kBlockLanes);
    }

    // The sums of the rows of `first`, and right after them those of `second`, each as a pairwise tree. Summing a whole
    // repeat takes seven cycles and summing its blocks one, so only the last stage does the former.
    __aicore__ inline void Sum(const Floats& sums, const Floats& first, const Floats& second, const Floats& spare,
                               int64_t rows) const {
        if (t_.columns <= kLanes) {
            SumRows(sums, first, rows, t_.columns);
            SumRows(sums[Unsigned(rows)], second, rows, t_.columns), Finish();
            return;
        }
        SumBlocks(spare, first, rows, t_.columns);
        SumBlocks(spare[Unsigned(rows * Repeats(t_.columns) * kBlockLanes)], second, rows, t_.columns), Finish();
        const int64_t blocks = t_.columns / kBlockLanes;
        if (blocks < kLanes) return SumRows(sums, spare, 2 * rows, blocks), Finish();
        SumBlocks(partials_, spare, 2 * rows, blocks), Finish();
        if (blocks > kLanes) return SumRows(sums, partials_, 2 * rows, Blocks(blocks)), Finish();
        SumBlocks(sums, partials_, Blocks(2 * rows), kLanes), Finish();  // a row has become one block
    }

    // Turns `count` values, times `factor`, into the entries of a table that ByRow reads.
    __aicore__ inline void Spread(const Floats& table, const Floats& values, float factor, int64_t count) const {
        AscendC::Brcb(blocks_, values, static_cast<uint8_t>(Blocks(count)), {1, 8}), Finish();
        if (!t_.flat) return AscendC::Muls(table, blocks_, factor, Signed(count * kBlockLanes)), Finish();
        const AscendC::UnaryRepeatParams strides(1, 0, static_cast<uint8_t>(t_.entryItems / kBlockLanes), 1);
        for (uint32_t at = 0; at < t_.entryItems; at += kLanes)
            AscendC::Muls(table[at], blocks_, factor, static_cast<uint64_t>(Least(kLanes, t_.entryItems - at)),
                          static_cast<uint8_t>(count), strides);
        Finish();
    }

    // `a` is data and `b` a table, but for kMulAdd, to * a + b, both are tables. The caller finishes this one.
    template <Op op>
    __aicore__ inline void ByRow(const Floats& to, const Floats& a, const Floats& b, int64_t rows) const {
        constexpr bool kTables = op == Op::kMulAdd;
        if (t_.flat) return Piece<op>(to, a, b, kLanes, rows * t_.columns / kLanes, 8, 1);
        const uint32_t columns = Unsigned(t_.columns), along = Unsigned(ColumnsAlong(rows, columns));
        const uint32_t end = along ? Unsigned(rows * columns) : 0, repeats = along / kLanes;
        for (uint32_t at = 0, entry = 0; at < end; at += columns, entry += kBlockLanes)
            Piece<op>(to[at], a[kTables ? entry : at], b[entry], kLanes, repeats, 8, 0);
        for (uint32_t at = along; at < columns; at += kLanes)
            Piece<op>(to[at], a[kTables ? 0 : at], b, Least(kLanes, columns - at), rows, stride_, 1);
    }

private:
    __aicore__ inline static int64_t Blocks(int64_t items) { return (items + kBlockLanes - 1) / kBlockLanes; }
    __aicore__ inline static int64_t Repeats(int64_t items) { return (items + kLanes - 1) / kLanes; }

    // A block stride of 0 shows one block of a table to all 64 lanes. From one repeat to the next, the data move on by
    // `stride` blocks and the tables by `step`.
    template <Op op>
    __aicore__ inline static void Piece(const Floats& to, const Floats& a, const Floats& b, int64_t lanes,
                                        int64_t repeats, uint8_t stride, uint8_t step) {
        AscendC::BinaryRepeatParams strides(1, 1, 0, stride, stride, step);
        if constexpr (op == Op::kMulAdd) strides = AscendC::BinaryRepeatParams(1, 0, 0, stride, step, step);
        Issue<op>(to, a, b, static_cast<uint64_t>(lanes), static_cast<uint8_t>(repeats), strides);
    }

    // In these two each row of the data starts a block, as does each row of the blocks' sums.
    __aicore__ inline static void SumBlocks(const Floats& sums, const Floats& data, int64_t rows, int64_t columns) {
        const int32_t repeats = Signed(Repeats(columns)), blocks = Signed(Blocks(columns)), lanes = kLanes;
        if (columns % kLanes == 0) return AscendC::BlockReduceSum(sums, data, Signed(rows * repeats), lanes, 1, 1, 8);
        const int32_t along = Signed(ColumnsAlong(rows, columns));
        for (int32_t row = 0; along && row < rows; ++row)
            AscendC::BlockReduceSum(sums[row * repeats * 8], data[row * blocks * 8], along / lanes, lanes, 1, 1, 8);
        for (int32_t at = along; at < columns; at += lanes)
            AscendC::BlockReduceSum(sums[at / 8], data[at], Signed(rows), Signed(Least(lanes, columns - at)), repeats,
                                    1, blocks);
    }
    __aicore__ inline static void SumRows(const Floats& sums, const Floats& data, int64_t rows, int64_t columns) {
        AscendC::WholeReduceSum(sums, data, Signed(columns), Signed(rows), 1, 1, Signed(Blocks(columns)));
    }

    const TilingData& t_;
    uint8_t stride_;  // from one row to the next, in blocks
    Scratch partialBuffer_, blockBuffer_;
    Floats partials_, blocks_;
};

}  // namespace bn3dlab
