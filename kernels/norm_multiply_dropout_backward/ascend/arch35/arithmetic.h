// A block's arithmetic on Ascend950: four vector functions.
#pragma once
#include "../sums.h"
#include "vector.h"

namespace bn3dlab {

// They work on groups of rows. A group is one row or, if `packed`, kPackedRows narrow ones end to end.
template <typename T, bool isNeedDrop, bool packed>
class RegisterArithmetic {
public:
    static constexpr Step kInputsFree = Step::kMakeDU, kUFree = Step::kMakeDU;

    __aicore__ inline RegisterArithmetic(const TilingData& tiling, const Scalars& scalars, ColumnSums& sums)
        : t_(tiling), s_(scalars), sums_(sums), pairs_(static_cast<uint16_t>(tiling.groupItems / kPair)) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        sums_.Init(pipe);
        parameters_ = Reserve(pipe, parameterBuffer_, (2 + packed) * t_.groupItems);
        w_ = Reserve(pipe, wBuffer_, 2 * Groups(t_.blockRows) * t_.groupItems);
        q_ = Reserve(pipe, valueBuffer_, t_.tableItems);
        if constexpr (packed) {
            for (int32_t row = 0, at = 0; row < t_.groupRows; ++row, at += Signed(t_.columns))
                AscendC::Duplicate(LaneRows()[at], Unsigned(row), Signed(t_.groupItems - at));
        }
    }

    __aicore__ inline Floats Weights() const { return parameters_; }
    __aicore__ inline Floats Biases() const { return parameters_[Unsigned(t_.groupItems)]; }

    __aicore__ inline void Start(const Inputs<T>& in, int64_t rows) const {
        asc_vf_call<InverseDeviationVf>(Address(q_), Address(in.var), Unsigned(rows),
                                        static_cast<uint16_t>((rows + kLanes - 1) / kLanes), s_.eps);
    }

    // A short last group has a call of its own, which keeps the missing rows out of the column sums.
    __aicore__ inline void MakeDU(const LocalTensor<T>& dU, const Inputs<T>& in, const LocalTensor<T>& u,
                                  int64_t rows) const {
        const int64_t whole = rows / kGroupRows, rest = rows % kGroupRows;
        if (whole) Columns(dU, in, u, 0, whole, kGroupRows);
        if (rest) Columns(dU, in, u, whole, 1, rest);
    }

    __aicore__ inline void Sum(int64_t rows) const {
        if constexpr (packed) {
            asc_vf_call<PackedMeansVf>(Offsets(), Slopes(), Address(w_), Groups(rows),
                                       static_cast<uint16_t>(t_.groupRows), Unsigned(t_.columns),
                                       Unsigned(t_.groupItems), s_.reciprocal, -s_.reciprocal);
        } else {
            asc_vf_call<RowMeansVf>(Offsets(), Slopes(), Address(w_), Groups(rows), pairs_, s_.reciprocal,
                                    -s_.reciprocal);
        }
    }

    __aicore__ inline void MakeDX(const LocalTensor<T>& dX, int64_t rows) const {
        const int64_t columns = t_.groupRows * t_.columns;
        asc_vf_call<InputGradientVf<T, packed>>(Address(dX), Address(w_), Offsets(), Slopes(), Address(q_),
                                                Address(parameters_), Groups(rows), Unsigned(columns),
                                                Unsigned(kGroupRows * t_.pitch), Unsigned(t_.groupItems),
                                                static_cast<uint16_t>((columns + kLanes - 1) / kLanes));
    }

    // At least a row, free after MakeDX.
    __aicore__ inline Floats Spare() const { return w_; }

private:
    static constexpr int64_t kGroupRows = packed ? kPackedRows : 1;

    __aicore__ inline static uint16_t Groups(int64_t rows) {
        return static_cast<uint16_t>((rows + kGroupRows - 1) / kGroupRows);
    }

    __aicore__ inline void Columns(const LocalTensor<T>& dU, const Inputs<T>& in, const LocalTensor<T>& u,
                                   int64_t first, int64_t groups, int64_t groupRows) const {
        const int64_t row = first * kGroupRows, at = row * t_.pitch;
        asc_vf_call<ColumnsVf<T, isNeedDrop, packed>>(
            Address(dU) + at, Address(w_) + 2 * at, Address(sums_.Recent(ColumnSums::kBias)), Address(in.dOut) + at,
            Address(in.x) + at, Address(u) + at, Address(in.mean) + row, Address(q_) + row,
            Address(in.mask.template ReinterpretCast<uint32_t>()) + at / 32, Address(parameters_),
            static_cast<uint16_t>(groups), Unsigned(groupRows * t_.columns), Unsigned(kGroupRows * t_.pitch),
            Unsigned(kGroupRows * t_.maskPitch / 4), pairs_, s_.scale);
    }

    // For each lane of a group, its row.
    __aicore__ inline LocalTensor<uint32_t> LaneRows() const {
        return parameters_[Unsigned(2 * t_.groupItems)].template ReinterpretCast<uint32_t>();
    }
    __aicore__ inline int64_t Values() const { return packed ? t_.rowItems : kLanes; }
    __aicore__ inline __ubuf__ float* Offsets() const { return Address(q_) + Values(); }
    __aicore__ inline __ubuf__ float* Slopes() const { return Offsets() + Values(); }

    const TilingData& t_;
    const Scalars& s_;
    ColumnSums& sums_;
    uint16_t pairs_;
    Scratch parameterBuffer_, wBuffer_, valueBuffer_;
    Floats parameters_, w_, q_;
};

}  // namespace bn3dlab
