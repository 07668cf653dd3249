// The vector functions: register code only. They take 128 columns at a time, which one load of the mask covers, and
// whose two registers give the core two independent chains. Only w and h pass through UB, in rows `width` long.
#pragma once
#include "include/ascend_registers.h"

namespace bn3dlab {

using Lanes = Reg::RegTensor<float>;
constexpr uint32_t kPair = 2 * kStep;

// q = 1 / sqrt(var + eps). A block has no more rows than a register has lanes.
__simd_vf__ inline void InverseDeviationVf(__ubuf__ float* q, __ubuf__ float* var, uint32_t rows, float eps) {
    Lanes one, s;
    Reg::MaskReg mask = Reg::UpdateMask<float>(rows);
    Reg::Duplicate(one, 1.0f);
    Reg::LoadAlign(s, var);
    Reg::Adds(s, s, eps, mask);
    Reg::Sqrt(s, s, mask);
    Reg::Div(s, one, s, mask);
    Reg::StoreAlign(q, s, mask);
}

// One register of d_u, w and h, and its terms of the column sums. Past the row's end w and h are 0.
template <typename T, bool isNeedDrop>
__simd_callee__ inline void Elementwise(__ubuf__ T* dU, __ubuf__ float* wOut, __ubuf__ float* hOut, __ubuf__ T* dOut,
                                        __ubuf__ T* x, __ubuf__ T* u, Lanes& mean, Lanes& q, Lanes& weight, Lanes& bias,
                                        Lanes& dWeight, Lanes& dBias, Lanes& zero, float scale, Reg::MaskReg& kept,
                                        Reg::MaskReg& mask, Reg::MaskReg& all) {
    Lanes g, h, e;
    LoadWide(g, dOut, mask);
    LoadWide(h, x, mask);
    LoadWide(e, u, mask);
    if constexpr (isNeedDrop) {
        Reg::Select(g, g, zero, kept);
        Reg::Muls(g, g, scale, mask);
    }
    Reg::Sub(h, h, mean, mask);
    Reg::Mul(h, h, q, mask);
    Reg::Mul(e, e, g, mask);
    Reg::StoreAlign(hOut, h, all);
    Reg::Add(dBias, dBias, e, mask);
    Reg::MulAddDst(dWeight, e, h, mask);
    Reg::Mul(e, e, weight, mask);
    Reg::StoreAlign(wOut, e, all);
    Reg::Mul(h, h, weight, mask);  // not fused, so that d_u has the same bits on both chips
    Reg::Add(h, h, bias, mask);
    Reg::Mul(h, h, g, mask);
    StoreNarrow(dU, h, mask);
}

__simd_callee__ inline void AddTo(__ubuf__ float* sum, Lanes& terms, Reg::MaskReg& all) {
    Lanes before;
    Reg::LoadAlign(before, sum);
    Reg::Add(before, before, terms, all);
    Reg::StoreAlign(sum, before, all);
}

// Down the rows, so that weight, bias and the column sums stay in registers. h follows w, bias weight, and d_bias
// d_weight, since more than 16 arguments would slow the start.
template <typename T, bool isNeedDrop>
__simd_vf__ inline void ColumnsVf(__ubuf__ T* dU, __ubuf__ float* w, __ubuf__ float* sums, __ubuf__ T* dOut,
                                  __ubuf__ T* x, __ubuf__ T* u, __ubuf__ float* means, __ubuf__ float* qs,
                                  __ubuf__ uint32_t* bits, __ubuf__ float* parameters, uint16_t rows, uint32_t columns,
                                  uint32_t pitch, uint32_t maskWords, uint16_t pairs, float scale) {
    const uint32_t width = pairs * kPair;
    __ubuf__ float* h = w + rows * width;
    Lanes zero, mean, q, weight0, weight1, bias0, bias1, dWeight0, dWeight1, dBias0, dBias1;
    Reg::MaskReg kept0, kept1, all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    Reg::Duplicate(zero, 0.0f);
    for (uint16_t pair = 0; pair < pairs; ++pair) {
        const uint32_t column = pair * kPair;
        Reg::MaskReg mask0 = Reg::UpdateMask<float>(columns);
        Reg::MaskReg mask1 = Reg::UpdateMask<float>(columns);
        Reg::LoadAlign(weight0, parameters + column);
        Reg::LoadAlign(weight1, parameters + column + kStep);
        Reg::LoadAlign(bias0, parameters + width + column);
        Reg::LoadAlign(bias1, parameters + width + column + kStep);
        Reg::Duplicate(dWeight0, 0.0f), Reg::Duplicate(dWeight1, 0.0f);
        Reg::Duplicate(dBias0, 0.0f), Reg::Duplicate(dBias1, 0.0f);
        for (uint16_t row = 0; row < rows; ++row) {
            Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(mean, means + row);
            Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(q, qs + row);
            if constexpr (isNeedDrop) {
                // The load gives a bit to each of 128 16-bit lanes, and the interleave spreads those over two masks.
                Reg::MaskReg halves;
                Reg::LoadAlign<uint32_t, Reg::MaskDist::DIST_US>(halves, bits + row * maskWords + pair * (kPair / 32));
                Reg::MaskInterleave<uint16_t>(kept0, kept1, halves, halves);
            }
            const uint32_t at0 = row * pitch + column, at1 = at0 + kStep, wide = row * width + column;
            Elementwise<T, isNeedDrop>(dU + at0, w + wide, h + wide, dOut + at0, x + at0, u + at0, mean, q, weight0,
                                       bias0, dWeight0, dBias0, zero, scale, kept0, mask0, all);
            Elementwise<T, isNeedDrop>(dU + at1, w + wide + kStep, h + wide + kStep, dOut + at1, x + at1, u + at1, mean,
                                       q, weight1, bias1, dWeight1, dBias1, zero, scale, kept1, mask1, all);
        }
        AddTo(sums + column, dWeight0, all);
        AddTo(sums + column + kStep, dWeight1, all);
        AddTo(sums + width + column, dBias0, all);
        AddTo(sums + width + column + kStep, dBias1, all);
    }
}

__simd_callee__ inline void StoreMean(__ubuf__ float* to, Lanes& sum, Lanes& more, float factor, Reg::MaskReg& all) {
    Reg::Add(sum, sum, more, all);
    Reg::Reduce<Reg::ReduceType::SUM>(sum, sum, all);
    Reg::Muls(sum, sum, factor, all);
    Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(to, sum, all);
}

// mean_row(w), and minus mean_row(w * h). No lane adds more than 32 terms in a run.
__simd_vf__ inline void RowMeansVf(__ubuf__ float* offsets, __ubuf__ float* slopes, __ubuf__ float* w,
                                   __ubuf__ float* h, uint16_t rows, uint16_t pairs, float reciprocal,
                                   float minusReciprocal) {
    Lanes w0, w1, h0, h1, sum0, sum1, dot0, dot1;
    Reg::MaskReg all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    for (uint16_t row = 0; row < rows; ++row) {
        Reg::Duplicate(sum0, 0.0f), Reg::Duplicate(sum1, 0.0f);
        Reg::Duplicate(dot0, 0.0f), Reg::Duplicate(dot1, 0.0f);
        for (uint16_t pair = 0; pair < pairs; ++pair) {
            const uint32_t at = (row * pairs + pair) * kPair;
            Reg::LoadAlign(w0, w + at), Reg::LoadAlign(w1, w + at + kStep);
            Reg::LoadAlign(h0, h + at), Reg::LoadAlign(h1, h + at + kStep);
            Reg::Add(sum0, sum0, w0, all), Reg::Add(sum1, sum1, w1, all);
            Reg::MulAddDst(dot0, w0, h0, all), Reg::MulAddDst(dot1, w1, h1, all);
        }
        StoreMean(offsets + row, sum0, sum1, reciprocal, all);
        StoreMean(slopes + row, dot0, dot1, minusReciprocal, all);
    }
}

template <typename T>
__simd_vf__ inline void InputGradientVf(__ubuf__ T* dX, __ubuf__ float* w, __ubuf__ float* h, __ubuf__ float* offsets,
                                        __ubuf__ float* slopes, __ubuf__ float* qs, uint16_t rows, uint32_t columns,
                                        uint32_t pitch, uint32_t width, uint16_t vectors) {
    Lanes offset, slope, q, t, hs;
    for (uint16_t row = 0; row < rows; ++row) {
        Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(offset, offsets + row);
        Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(slope, slopes + row);
        Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(q, qs + row);
        uint32_t left = columns;
        for (uint16_t v = 0; v < vectors; ++v) {
            Reg::MaskReg mask = Reg::UpdateMask<float>(left);
            Reg::LoadAlign(t, w + row * width + v * kStep);
            Reg::LoadAlign(hs, h + row * width + v * kStep);
            Reg::Sub(t, t, offset, mask);
            Reg::MulAddDst(t, hs, slope, mask);
            Reg::Mul(t, t, q, mask);
            StoreNarrow(dX + row * pitch + v * kStep, t, mask);
        }
    }
}

}  // namespace bn3dlab
