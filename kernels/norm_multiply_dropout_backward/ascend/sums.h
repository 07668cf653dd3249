// d_weight and d_bias: a core's own sums, and how those of all the cores are joined within the launch.
#pragma once
#include "block.h"

namespace bn3dlab {

// Leaves the sum of the rows in the first. It is a tree, so the error grows with log2(rows).
__aicore__ inline void FoldRows(const Floats& data, int64_t rows, int64_t columns) {
    for (; rows > 1; rows -= rows / 2)
        Apply<Op::kAdd>(data, data, data[Unsigned((rows - rows / 2) * columns)], rows / 2 * columns);
}

// A plain running sum loses up to a unit with every block. Here blocks are added to a recent sum, which Settle moves
// into the total while keeping what that addition rounded away, so the error does not grow with the rows.
// The recent sum has a row for each of a group's, so that one step adds a whole group.
class ColumnSums {
public:
    static constexpr int64_t kBias = 0, kWeight = 1;
    static constexpr int64_t kSettleBlocks = 16;

    __aicore__ inline explicit ColumnSums(const TilingData& tiling) : t_(tiling) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        const int64_t items = 2 * (t_.groupItems + t_.widthItems);
        sums_ = Reserve(pipe, sumBuffer_, items);
        finite_ = Reserve(pipe, flagBuffer_, kBankItems).ReinterpretCast<uint8_t>();
        AscendC::Duplicate(sums_, 0.0f, Signed(items)), Finish();
    }

    __aicore__ inline void Settle(int64_t which, const Floats& spare) const {
        const Floats total = Total(which), recent = Recent(which);
        const int64_t width = t_.widthItems;
        if (t_.groupRows > 1) {
            FoldRows(recent, t_.groupRows, t_.columns);
            AscendC::Duplicate(recent[Unsigned(t_.columns)], 0.0f, Signed(t_.groupItems - t_.columns)), Finish();
        }
        Apply<Op::kAdd>(spare, total, recent, width);
        Apply<Op::kSub>(total, spare, total, width);
        Apply<Op::kSub>(recent, recent, total, width);
        CopyWide(total, spare, width), Finish();
        // Beside an infinite total the remainder is Inf or NaN, which would turn that total into NaN.
        Apply<Op::kSub>(spare, recent, recent, width);
        AscendC::CompareScalar(finite_, spare, 0.0f, CMPMODE::EQ, Unsigned(width)), Finish();
        AscendC::Select(recent, finite_, recent, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, Unsigned(width)), Finish();
    }

    // After the last block no remainder is needed.
    __aicore__ inline void Close(int64_t which) const {
        FoldRows(Recent(which), t_.groupRows, t_.columns);
        Apply<Op::kAdd>(Total(which), Total(which), Recent(which), t_.columns);
    }

    __aicore__ inline Floats Total(int64_t which) const { return Recent(2)[Unsigned(which * t_.widthItems)]; }
    __aicore__ inline Floats Recent(int64_t which) const { return sums_[Unsigned(which * t_.groupItems)]; }

private:
    const TilingData& t_;
    Scratch sumBuffer_, flagBuffer_;
    Floats sums_;
    LocalTensor<uint8_t> finite_;
};

// Every core of the launch must call Join, which waits for all of them.
class Merge {
public:
    __aicore__ inline Merge(const TilingData& tiling, __gm__ float* dWeight, __gm__ float* dBias,
                            __gm__ float* workspace)
        : t_(tiling), core_(AscendC::GetBlockIdx()) {
        results_[ColumnSums::kWeight].SetGlobalBuffer(dWeight);
        results_[ColumnSums::kBias].SetGlobalBuffer(dBias);
        shares_.SetGlobalBuffer(workspace);
    }

    __aicore__ inline void Join(AscendC::TPipe& pipe, const ColumnSums& sums) {
        Await<HardEvent::V_MTE3>();  // the sums lie in a TBuf
        if (t_.cores == 1) {
            Store(sums, results_[0], results_[1]);
        } else if (t_.atomic) {
            // The first core's sums take the place of zeros, so the caller has nothing to clear.
            if (core_ == 0) Store(sums, results_[0], results_[1]);
            AscendC::SyncAll();  // before the first atomic add
            AscendC::SetAtomicAdd<float>();
            if (core_ != 0) Store(sums, results_[0], results_[1]);
            AscendC::SetAtomicNone();
        } else {
            Store(sums, shares_[core_ * t_.columns], shares_[(t_.cores + core_) * t_.columns]);
            AscendC::SyncAll();  // before any share is read
            pipe.Reset();
            AddBand(pipe);
        }
    }

private:
    __aicore__ inline void Store(const ColumnSums& sums, const GlobalTensor<float>& dBias,
                                 const GlobalTensor<float>& dWeight) const {
        AscendC::DataCopy(dWeight, sums.Total(ColumnSums::kWeight), Unsigned(t_.columns));
        AscendC::DataCopy(dBias, sums.Total(ColumnSums::kBias), Unsigned(t_.columns));
    }

    // A core adds up one band of one result, in a tree that only the number of cores shapes.
    __aicore__ inline void AddBand(AscendC::TPipe& pipe) {
        const int64_t which = core_ % 2, first = core_ / 2 * t_.bandColumns;
        if (first >= t_.columns) return;
        const int64_t width = Least(t_.bandColumns, t_.columns - first);
        const Floats band = Reserve(pipe, bandBuffer_, t_.cores * width);
        const AscendC::DataCopyParams runs(static_cast<uint16_t>(t_.cores), static_cast<uint16_t>(width / kBlockLanes),
                                           static_cast<uint16_t>((t_.columns - width) / kBlockLanes), 0);
        AscendC::DataCopy(band, shares_[which * t_.cores * t_.columns + first], runs);
        Await<HardEvent::MTE2_V>();
        FoldRows(band, t_.cores, width);
        Await<HardEvent::V_MTE3>();  // for the band
        AscendC::DataCopy(results_[which][first], band, Unsigned(width));
    }

    const TilingData& t_;
    int64_t core_;
    GlobalTensor<float> results_[2], shares_;
    Scratch bandBuffer_;
};

}  // namespace bn3dlab
