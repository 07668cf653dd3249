// A block's arithmetic in the tensor-level API, for Ascend910B.
// Three fp32 tiles hold every intermediate, each taking the place of one that is no longer needed.
#pragma once
#include "../sums.h"
#include "rows.h"

namespace bn3dlab {

template <typename T, bool isNeedDrop>
class TensorArithmetic {
public:
    // fp32 data are worked where they arrive, and results are made in their output buffer. 16-bit data are cast.
    static constexpr bool kInPlace = AscendC::IsSameType<T, float>::value;
    static constexpr Step kInputsFree = kInPlace ? Step::kMakeDX : Step::kStart;
    static constexpr Step kUFree = kInPlace ? Step::kMakeDX : Step::kMakeDU;

    __aicore__ inline TensorArithmetic(const TilingData& tiling, const Scalars& scalars, ColumnSums& sums)
        : t_(tiling), s_(scalars), sums_(sums), byRow_(tiling) {}

    // On the 910B a call takes twice as long if its sources lie equally far into 512 bytes, as they then meet in the
    // same banks, and nearly so if its result shares 64 KiB with a source that does not. Hence the order and offsets.
    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        bias_ = Reserve(pipe, biasBuffer_, t_.tileItems);
        weight_ = Reserve(pipe, weightBuffer_, t_.tileItems);
        tables_ = Reserve(pipe, tableBuffer_, t_.tableItems);
        if constexpr (!kInPlace) g_ = Reserve(pipe, gBuffer_, t_.tileItems);
        sums_.Init(pipe);
        if constexpr (!kInPlace) {
            h_ = Reserve(pipe, hBuffer_, t_.tileItems);
            e_ = Reserve(pipe, eBuffer_, t_.tileItems + kBankItems / 2)[kBankItems / 2];
        }
        ones_ = Reserve(pipe, oneBuffer_, t_.rowItems);
        AscendC::Duplicate(ones_, 1.0f, Signed(t_.rowItems));
        values_ = Reserve(pipe, valueBuffer_, 2 * t_.rowItems);
        byRow_.Init(pipe);
        q_ = tables_[Unsigned(t_.tableItems - t_.blockRows * t_.entryItems)];
    }

    __aicore__ inline Floats Weights() const { return weight_; }
    __aicore__ inline Floats Biases() const { return bias_; }

    // q = 1 / sqrt(var + eps). Rsqrt would be one call, but on 910B it is only an approximation.
    // Calls that do not depend on each other share a barrier.
    __aicore__ inline void Start(const Inputs<T>& in, int64_t rows) {
        const int64_t items = rows * t_.columns;
        if constexpr (kInPlace) g_ = in.dOut, h_ = in.x;
        if constexpr (isNeedDrop) Drop(in.dOut, in.mask, items);
        AscendC::Adds(in.var, in.var, s_.eps, Signed(rows)), Finish();
        AscendC::Sqrt(in.var, in.var, Signed(rows));
        Widen(g_, in.dOut, items), Finish();
        AscendC::Div(in.var, ones_, in.var, Signed(rows));
        Widen(h_, in.x, items), Finish();
        const Floats means = tables_[Unsigned(t_.tableItems - (t_.rowItems + t_.blockRows) * t_.entryItems)];
        byRow_.Spread(means, in.mean, 1.0f, t_.rowItems + rows);
        if constexpr (isNeedDrop) AscendC::Muls(g_, g_, s_.scale, Signed(items));
        byRow_.ByRow<Op::kSub>(h_, h_, means, rows), Finish();
        byRow_.ByRow<Op::kMul>(h_, h_, q_, rows), Finish();
    }

    __aicore__ inline void MakeDU(const LocalTensor<T>& dU, const Inputs<T>&, const LocalTensor<T>& u, int64_t rows) {
        const int64_t items = rows * t_.columns;
        const Floats draft = Draft(dU);
        Apply<Op::kMul>(draft, h_, weight_, items);
        Apply<Op::kAdd>(draft, draft, bias_, items);
        Apply<Op::kMul>(draft, draft, g_, items);
        Narrow(dU, items);
        if constexpr (kInPlace) e_ = u;
        if constexpr (!kInPlace) Widen(e_, u, items), Finish();
    }

    // Leaves w in place of e, and the rows' means of -w and -w * h in the tables. d_u is still on its way out, so
    // nothing here touches the results' buffer.
    __aicore__ inline void Sum(int64_t rows) const {
        const int64_t items = rows * t_.columns;
        const Floats dBias = sums_.Recent(ColumnSums::kBias);
        Apply<Op::kMul>(e_, e_, g_, items);
        AscendC::MulAddDst(sums_.Recent(ColumnSums::kWeight), e_, h_, Signed(items));
        Apply<Op::kAdd>(dBias, dBias, e_, items);
        Apply<Op::kMul>(e_, e_, weight_, items);
        Apply<Op::kMul>(g_, e_, h_, items);
        byRow_.Sum(values_, e_, g_, tables_, rows);
        byRow_.Spread(tables_, values_, -s_.reciprocal, 2 * rows);
    }

    // One step applies both means, since a step by row can take several calls.
    __aicore__ inline void MakeDX(const LocalTensor<T>& dX, int64_t rows) const {
        byRow_.ByRow<Op::kMulAdd>(h_, tables_[Unsigned(rows * t_.entryItems)], tables_, rows), Finish();
        Apply<Op::kAdd>(g_, e_, h_, rows * t_.columns);
        byRow_.ByRow<Op::kMul>(Draft(dX), g_, q_, rows), Finish();
        Narrow(dX, rows * t_.columns);
    }

    // At least a row, free after MakeDX.
    __aicore__ inline Floats Spare() const { return h_; }

private:
    // Not DropOut, which takes 1 - p as fp32: that rounds the scale twice, and is refused for p below 3e-8.
    // Select only moves bits, so bf16 can pass as half, at 128 to a repeat.
    __aicore__ inline static void Drop(const LocalTensor<T>& dOut, const LocalTensor<uint8_t>& mask, int64_t items) {
        if constexpr (kInPlace) {
            AscendC::Select(dOut, mask, dOut, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, Unsigned(items));
        } else {
            const LocalTensor<half> bits = dOut.template ReinterpretCast<half>();
            AscendC::Select(bits, mask, bits, static_cast<half>(0), SELMODE::VSEL_TENSOR_SCALAR_MODE, Unsigned(items));
        }
    }

    __aicore__ inline static void Widen(const Floats& to, const LocalTensor<T>& from, int64_t items) {
        if constexpr (!kInPlace) CopyWide(to, from, items);
    }
    __aicore__ inline Floats Draft(const LocalTensor<T>& result) const {
        if constexpr (kInPlace) {
            return result;
        } else {
            return e_;
        }
    }
    __aicore__ inline void Narrow(const LocalTensor<T>& result, int64_t items) const {
        if constexpr (!kInPlace) AscendC::Cast(result, e_, AscendC::RoundMode::CAST_RINT, Unsigned(items)), Finish();
    }

    const TilingData& t_;
    const Scalars& s_;
    ColumnSums& sums_;
    RowArithmetic byRow_;
    Scratch gBuffer_, hBuffer_, eBuffer_, weightBuffer_, biasBuffer_, oneBuffer_, tableBuffer_, valueBuffer_;
    Floats g_, h_, e_, weight_, bias_, ones_, values_;
    Floats tables_, q_;  // q's table comes last. Before it lie x's means, then partial sums, then the means of d_x.
};

}  // namespace bn3dlab
