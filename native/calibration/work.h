// The vector work of each program.
#pragma once
#include "programs.h"
#if __NPU_ARCH__ == 3510
#include "softmax.h"
#endif

namespace calibration {

using AscendC::LocalTensor;
using Ub = LocalTensor<float>;

struct Operands {
    Ub x, y, z, spare;
    uint32_t count;  // of floats in x
};

__aicore__ inline void EndOfStep() { AscendC::PipeBarrier<PIPE_V>(); }

__aicore__ inline void GeluInCalls(const Operands& o) {
    using namespace AscendC;
    Mul(o.z, o.x, o.x, o.count), EndOfStep();
    Mul(o.z, o.z, o.x, o.count), EndOfStep();
    Muls(o.z, o.z, 0.04f, o.count), EndOfStep();
    Add(o.z, o.z, o.x, o.count), EndOfStep();
    Muls(o.z, o.z, -1.6f, o.count), EndOfStep();
    Exp(o.z, o.z, o.count), EndOfStep();
    Adds(o.z, o.z, 1.0f, o.count), EndOfStep();
    Div(o.z, o.x, o.z, o.count), EndOfStep();
}

#if __NPU_ARCH__ == 3510
template <class T = float>
__aicore__ inline __ubuf__ T* Raw(const Ub& tensor) {
    return (__ubuf__ T*)tensor.GetPhyAddr();
}

// RMS norm of a row of halves, to int8.
__aicore__ inline void NormInCalls(const Operands& o) {
    using namespace AscendC;
    const uint32_t n = 2 * o.count;
    const Ub wide = o.spare, work = o.spare[n], weights = o.spare[2 * n], sum = o.spare[3 * n];
    Cast(wide, o.x.ReinterpretCast<half>(), RoundMode::CAST_NONE, n);
    Mul(work, wide, wide, n);
    ReduceSum(sum, work, o.x, n);
    Duplicate(work, sum, n);
    Muls(work, work, 0.5f, n);
    Adds(work, work, 1.0f, n);
    Sqrt(work, work, n);
    Div(wide, wide, work, n);
    Mul(work, wide, weights, n);
    Muls(work, work, 2.0f, n);
    Adds(work, work, 1.0f, n);
    Cast(work.ReinterpretCast<half>(), work, RoundMode::CAST_NONE, n);
    Cast(o.z.ReinterpretCast<int8_t>(), work.ReinterpretCast<half>(), RoundMode::CAST_RINT, n);
}

constexpr uint32_t kLongRow = 2048;

// S reads each row's maximum and sum.
__aicore__ inline void SoftmaxInCalls(const Ub& x, const Ub& z, const Ub& spare) {
    using namespace AscendC;
    ReduceMax(spare, x, spare[8], kLongRow);
    Adds(z, x, -spare.GetValue(0), kLongRow), EndOfStep();
    Exp(z, z, kLongRow);
    ReduceSum(spare, z, spare[8], kLongRow);
    Muls(z, z, 1.0f / spare.GetValue(0), kLongRow);
}

__aicore__ inline void ShortSoftmaxInCalls(const Operands& o) {
    using namespace AscendC;
    for (uint32_t at = 0; at < kShortRows * kShort; at += kShort) {
        ReduceMax(o.spare, o.x[at], o.spare[8], kShort);
        Duplicate(o.y, o.spare, kShort);
        Sub(o.z[at], o.x[at], o.y, kShort);
        Exp(o.z[at], o.z[at], kShort);
        ReduceSum(o.spare, o.z[at], o.spare[8], kShort);
        Duplicate(o.y, o.spare, kShort);
        Div(o.z[at], o.z[at], o.y, kShort);
    }
}

__aicore__ inline void Broadcast(const Operands& o, int64_t variant) {
    constexpr uint32_t kRows = 17, kColumns = 653, kRowPitch = 656;
    At x = Raw(o.x), y = Raw(o.y), z = Raw(o.z);
    for (uint32_t row = 0, at = 0; row < kRows; ++row, at += kRowPitch) {
        if (variant == 0) AddToRows<kScalar>(x + at, y, z + at, 1, kColumns, 0, o.y.GetValue(row));
        if (variant == 1) AddToRows<kRow>(x + at, y, z + at, 1, kColumns, 0, 0);
    }
    if (variant == 2) AddToRows<kOneForEachRow>(x, y, z, kRows, kColumns, kRowPitch, 0);
    if (variant == 3) AddToColumns(x, y, z, kRows, kColumns, kRowPitch);
    if (variant == 4) AddToRows<kRow>(x, y, z, kRows, kColumns, kRowPitch, 0);
}

__aicore__ inline void DoWithRegisters(const Program& p, const Operands& o) {
    constexpr uint16_t kSummed = 78;
    const uint16_t vectors = o.count / kLanes;
    const int64_t v = p.variant;
    At x = Raw(o.x), y = Raw(o.y), z = Raw(o.z), spare = Raw(o.spare);
    switch (p.work) {
        case kGelu: return v ? Map<kSigmoidGelu, 6>(x, z, vectors) : Map<kSigmoidGelu, 1>(x, z, vectors);
        case kNormCalls: return NormInCalls(o);
        case kNormFunctions:
            RootMeanSquare(Raw<half>(o.x), spare, 2 * vectors);
            return Quantise(Raw<half>(o.x), spare + kLanes, spare, Raw<int8_t>(o.z), 2 * vectors);
        case kSpread: return Spread(x, z, vectors, vectors + v);
        case kModulo: return Modulo(Raw<int32_t>(o.x), Raw<int32_t>(o.y), Raw<int32_t>(o.z), vectors);
        case kSoftmaxCalls:
            for (uint32_t at = 0; at < o.count; at += kLongRow) SoftmaxInCalls(o.x[at], o.z[at], o.spare);
            return;
        case kSoftmaxFunctions:
            if (v) return SoftmaxInThreeFunctions<true>(x, spare + kLongRow, z, spare, kLongRow / kLanes);
            for (uint32_t at = 0; at < o.count; at += kLongRow)
                SoftmaxInThreeFunctions<false>(x + at, spare + kLongRow, z + at, spare, kLongRow / kLanes);
            return;
        case kSoftmaxMerged:
            for (uint32_t at = 0; at < o.count; at += 2 * kLongRow)
                SoftmaxInOneFunction(x + at, z + at, kLongRow / kLanes);
            return;
        case kShortSoftmax:
            if (v < 2) return v ? SoftmaxWithBarriers(x, y, z) : ShortSoftmaxInCalls(o);
            if (v < 4)
                return v == 2 ? SoftmaxOfShortRows<false, true>(x, y, z) : SoftmaxOfShortRows<true, true>(x, y, z);
            return v == 4 ? SoftmaxOfShortRows<false, false>(x, y, z) : SoftmaxOfShortRows<true, false>(x, y, z);
        case kCurve:  // a variant from 1 to 8 is the unrolling of the rational one
            if (v == 0 || v > 8) return v ? Map<kSilu, 1>(x, z, vectors) : Map<kFoldedGelu, 1>(x, z, vectors);
            if (v < 4) return v == 1 ? Map<kRationalGelu, 1>(x, z, vectors) : Map<kRationalGelu, 2>(x, z, vectors);
            return v == 4 ? Map<kRationalGelu, 4>(x, z, vectors) : Map<kRationalGelu, 8>(x, z, vectors);
        case kBroadcast: return Broadcast(o, v);
        case kAxpy:
            return v ? AddToRows<kScaledRow, 4>(x, y, z, 1, o.count, 0, 2)
                     : AddToRows<kScaledRow>(x, y, z, 1, o.count, 0, 2);
        case kRowSums:
            if (v < 2) return v ? SumRows<true>(x, z, kSummed) : SumRows<false>(x, z, kSummed);
            return v == 2 ? SumRows<false, 4>(x, z, kSummed) : SumRowsInPairs(x, z, kSummed);
        case kColumnSums:
            if (v < 2) return v ? SumColumns<true>(x, z, kSummed) : SumColumns<false>(x, z, kSummed);
            return SumColumns<false, 4>(x, z, kSummed);
    }
}
#endif

__aicore__ inline void Do(const Program& p, const Operands& o) {
    using namespace AscendC;
    switch (p.work) {
        case kNothing: return;
        case kScalarAdd:
            for (uint32_t i = 0; i < o.count; ++i) o.z.SetValue(i, o.x.GetValue(i) + o.y.GetValue(i));
            return;
        case kAdd: return Add(o.z, o.x, o.y, o.count);
        case kStridedAdd:  // each repeat takes one block of x, `variant` blocks on from the last
            return Add(o.z, o.x, o.y, uint64_t{64}, uint8_t(o.count / 64), {1, 0, 1, 8, uint8_t(p.variant), 8});
        case kMul: return Mul(o.z, o.x, o.y, o.count);
        case kDiv: return Div(o.z, o.x, o.y, o.count);
        case kExp: return Exp(o.z, o.x, o.count);
        case kSqrt: return Sqrt(o.z, o.x, o.count);
        case kAdds: return Adds(o.z, o.x, 1.0f, o.count);
        case kMuls: return Muls(o.z, o.x, 2.0f, o.count);
        case kGeluCalls: return GeluInCalls(o);
    }
#if __NPU_ARCH__ == 3510
    DoWithRegisters(p, o);
#endif
}

}  // namespace calibration
