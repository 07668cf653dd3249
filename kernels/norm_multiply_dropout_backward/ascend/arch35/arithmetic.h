// A block's arithmetic on Ascend950: four vector functions.
#pragma once
#include "../sums.h"
#include "vector.h"

namespace bn3dlab {

template <typename T, bool isNeedDrop>
class RegisterArithmetic {
public:
    static constexpr Step kInputsFree = Step::kMakeDU, kUFree = Step::kMakeDU;

    __aicore__ inline RegisterArithmetic(const TilingData& tiling, const Scalars& scalars, const ColumnSums& sums)
        : t_(tiling), s_(scalars), sums_(sums), pairs_(static_cast<uint16_t>(tiling.widthItems / kPair)) {}

    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        parameters_ = Reserve(pipe, parameterBuffer_, 2 * t_.widthItems);
        w_ = Reserve(pipe, wBuffer_, 2 * t_.blockRows * t_.widthItems);
        q_ = Reserve(pipe, valueBuffer_, 3 * kLanes);
    }

    __aicore__ inline void SetParameters(const LocalTensor<T>& weight, const LocalTensor<T>& bias) const {
        CopyWide(parameters_, weight, t_.columns);
        CopyWide(parameters_[Unsigned(t_.widthItems)], bias, t_.columns);
    }

    __aicore__ inline void Start(const Inputs<T>& in, int64_t rows) const {
        asc_vf_call<InverseDeviationVf>(Address(q_), Address(in.var), Unsigned(rows), s_.eps);
    }

    __aicore__ inline void MakeDU(const LocalTensor<T>& dU, const Inputs<T>& in, const LocalTensor<T>& u,
                                  int64_t rows) const {
        asc_vf_call<ColumnsVf<T, isNeedDrop>>(Address(dU), Address(w_), Address(sums_.Recent(ColumnSums::kWeight)),
                                              Address(in.dOut), Address(in.x), Address(u), Address(in.mean),
                                              Address(q_), Address(in.mask.template ReinterpretCast<uint32_t>()),
                                              Address(parameters_), static_cast<uint16_t>(rows), Unsigned(t_.columns),
                                              Unsigned(t_.pitch), Unsigned(t_.maskPitch / 4), pairs_, s_.scale);
    }

    __aicore__ inline void Sum(int64_t rows) const {
        asc_vf_call<RowMeansVf>(Offsets(), Slopes(), Address(w_), H(rows), static_cast<uint16_t>(rows), pairs_,
                                s_.reciprocal, -s_.reciprocal);
    }

    __aicore__ inline void MakeDX(const LocalTensor<T>& dX, int64_t rows) const {
        asc_vf_call<InputGradientVf<T>>(Address(dX), Address(w_), H(rows), Offsets(), Slopes(), Address(q_),
                                        static_cast<uint16_t>(rows), Unsigned(t_.columns), Unsigned(t_.pitch),
                                        Unsigned(t_.widthItems), static_cast<uint16_t>(Parts(t_.columns, kLanes)));
    }

    // At least a row, free after MakeDX.
    __aicore__ inline Floats Spare() const { return w_; }

private:
    __aicore__ inline __ubuf__ float* H(int64_t rows) const { return Address(w_) + rows * t_.widthItems; }
    __aicore__ inline __ubuf__ float* Offsets() const { return Address(q_) + kLanes; }
    __aicore__ inline __ubuf__ float* Slopes() const { return Offsets() + kLanes; }

    const TilingData& t_;
    const Scalars& s_;
    const ColumnSums& sums_;
    uint16_t pairs_;
    Scratch parameterBuffer_, wBuffer_, valueBuffer_;
    Floats parameters_, w_, q_;
};

}  // namespace bn3dlab
