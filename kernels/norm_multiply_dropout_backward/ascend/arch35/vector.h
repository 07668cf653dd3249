// The vector functions: register code only. They take 128 columns at a time, which one load of the mask covers, and
// whose two registers give the core two independent chains. Only w and h pass through UB, each group's w and then its
// h, both `width` long. The parameters are likewise weight, bias and, if packed, each lane's row within the group.
#pragma once
#include "../tiling_data.h"
#include "include/ascend_registers.h"

namespace bn3dlab {

using Lanes = Reg::RegTensor<float>;
using LaneRows = Reg::RegTensor<uint32_t>;
constexpr uint32_t kPair = 2 * kStep;

// q = 1 / sqrt(var + eps).
__simd_vf__ inline void InverseDeviationVf(__ubuf__ float* q, __ubuf__ float* var, uint32_t rows, uint16_t vectors,
                                           float eps) {
    Lanes one, s;
    Reg::Duplicate(one, 1.0f);
    for (uint16_t v = 0; v < vectors; ++v) {
        Reg::MaskReg mask = Reg::UpdateMask<float>(rows);
        Reg::LoadAlign(s, var + v * kStep);
        Reg::Adds(s, s, eps, mask);
        Reg::Sqrt(s, s, mask);
        Reg::Div(s, one, s, mask);
        Reg::StoreAlign(q + v * kStep, s, mask);
    }
}

// Gives each lane its row's value. `rows` counts only if packed.
template <bool packed>
__simd_callee__ inline void LoadByRow(Lanes& to, __ubuf__ float* values, uint16_t group, LaneRows& rows) {
    if constexpr (packed) {
        Lanes loaded;
        Reg::LoadAlign(loaded, values + group * uint32_t{kPackedRows});
        Reg::Gather(to, loaded, rows);
    } else {
        Reg::LoadAlign<float, Reg::LoadDist::DIST_BRC_B32>(to, values + group);
    }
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

// Down the groups, so that weight, bias and the column sums stay in registers. d_weight follows d_bias, since more than
// 16 arguments would slow the start.
template <typename T, bool isNeedDrop, bool packed>
__simd_vf__ inline void ColumnsVf(__ubuf__ T* dU, __ubuf__ float* w, __ubuf__ float* sums, __ubuf__ T* dOut,
                                  __ubuf__ T* x, __ubuf__ T* u, __ubuf__ float* means, __ubuf__ float* qs,
                                  __ubuf__ uint32_t* bits, __ubuf__ float* parameters, uint16_t groups,
                                  uint32_t columns, uint32_t pitch, uint32_t maskWords, uint16_t pairs, float scale) {
    const uint32_t width = pairs * kPair;
    __ubuf__ float* h = w + width;
    Lanes zero, mean, q, weight0, weight1, bias0, bias1, dWeight0, dWeight1, dBias0, dBias1;
    LaneRows rows0, rows1;
    Reg::MaskReg kept0, kept1, all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    Reg::Duplicate(zero, 0.0f);
    for (uint16_t pair = 0; pair < pairs; ++pair) {
        const uint32_t column = pair * kPair;
        Reg::MaskReg mask0 = Reg::UpdateMask<float>(columns);
        Reg::MaskReg mask1 = Reg::UpdateMask<float>(columns);
        if constexpr (packed) {
            Reg::LoadAlign(rows0, (__ubuf__ uint32_t*)parameters + 2 * width + column);
            Reg::LoadAlign(rows1, (__ubuf__ uint32_t*)parameters + 2 * width + column + kStep);
        }
        Reg::LoadAlign(weight0, parameters + column);
        Reg::LoadAlign(weight1, parameters + column + kStep);
        Reg::LoadAlign(bias0, parameters + width + column);
        Reg::LoadAlign(bias1, parameters + width + column + kStep);
        Reg::Duplicate(dWeight0, 0.0f), Reg::Duplicate(dWeight1, 0.0f);
        Reg::Duplicate(dBias0, 0.0f), Reg::Duplicate(dBias1, 0.0f);
        for (uint16_t group = 0; group < groups; ++group) {
            LoadByRow<packed>(mean, means, group, rows0), LoadByRow<packed>(q, qs, group, rows0);
            if constexpr (isNeedDrop) {
                // The load gives a bit to each of 128 16-bit lanes, and the interleave spreads those over two masks.
                Reg::MaskReg halves;
                Reg::LoadAlign<uint32_t, Reg::MaskDist::DIST_US>(halves,
                                                                 bits + group * maskWords + pair * (kPair / 32));
                Reg::MaskInterleave<uint16_t>(kept0, kept1, halves, halves);
            }
            const uint32_t at0 = group * pitch + column, at1 = at0 + kStep, wide = group * 2 * width + column;
            Elementwise<T, isNeedDrop>(dU + at0, w + wide, h + wide, dOut + at0, x + at0, u + at0, mean, q, weight0,
                                       bias0, dWeight0, dBias0, zero, scale, kept0, mask0, all);
            if constexpr (packed) LoadByRow<true>(mean, means, group, rows1), LoadByRow<true>(q, qs, group, rows1);
            Elementwise<T, isNeedDrop>(dU + at1, w + wide + kStep, h + wide + kStep, dOut + at1, x + at1, u + at1, mean,
                                       q, weight1, bias1, dWeight1, dBias1, zero, scale, kept1, mask1, all);
        }
        AddTo(sums + column, dBias0, all);
        AddTo(sums + column + kStep, dBias1, all);
        AddTo(sums + width + column, dWeight0, all);
        AddTo(sums + width + column + kStep, dWeight1, all);
    }
}

__simd_callee__ inline void StoreMean(__ubuf__ float* to, Lanes& terms, float factor, Reg::MaskReg& mask) {
    Reg::Reduce<Reg::ReduceType::SUM>(terms, terms, mask);
    Reg::Muls(terms, terms, factor, mask);
    Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(to, terms, mask);
}

// mean_row(w), and minus mean_row(w * h). No lane adds more than 32 terms in a run.
__simd_vf__ inline void RowMeansVf(__ubuf__ float* offsets, __ubuf__ float* slopes, __ubuf__ float* w, uint16_t rows,
                                   uint16_t pairs, float reciprocal, float minusReciprocal) {
    __ubuf__ float* h = w + pairs * kPair;
    Lanes w0, w1, h0, h1, sum0, sum1, dot0, dot1;
    Reg::MaskReg all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    for (uint16_t row = 0; row < rows; ++row) {
        Reg::Duplicate(sum0, 0.0f), Reg::Duplicate(sum1, 0.0f);
        Reg::Duplicate(dot0, 0.0f), Reg::Duplicate(dot1, 0.0f);
        for (uint16_t pair = 0; pair < pairs; ++pair) {
            const uint32_t at = (row * 2 * pairs + pair) * kPair;
            Reg::LoadAlign(w0, w + at), Reg::LoadAlign(w1, w + at + kStep);
            Reg::LoadAlign(h0, h + at), Reg::LoadAlign(h1, h + at + kStep);
            Reg::Add(sum0, sum0, w0, all), Reg::Add(sum1, sum1, w1, all);
            Reg::MulAddDst(dot0, w0, h0, all), Reg::MulAddDst(dot1, w1, h1, all);
        }
        Reg::Add(sum0, sum0, sum1, all), StoreMean(offsets + row, sum0, reciprocal, all);
        Reg::Add(dot0, dot0, dot1, all), StoreMean(slopes + row, dot0, minusReciprocal, all);
    }
}

// The same for packed rows. Each is loaded into the first lanes, so that its sums do not depend on its place.
__simd_vf__ inline void PackedMeansVf(__ubuf__ float* offsets, __ubuf__ float* slopes, __ubuf__ float* w,
                                      uint16_t groups, uint16_t rows, uint32_t columns, uint32_t width,
                                      float reciprocal, float minusReciprocal) {
    Lanes ws, hs;
    uint32_t lanes = columns;
    Reg::MaskReg mask = Reg::UpdateMask<float>(lanes);
    for (uint16_t group = 0; group < groups; ++group) {
        for (uint16_t row = 0; row < rows; ++row) {
            const uint32_t at = group * 2 * width + row * columns, value = group * rows + row;
            Reg::LoadAlign(ws, w + at), Reg::LoadAlign(hs, w + width + at);
            Reg::Mul(hs, hs, ws, mask);
            StoreMean(offsets + value, ws, reciprocal, mask);
            StoreMean(slopes + value, hs, minusReciprocal, mask);
        }
    }
}

template <typename T, bool packed>
__simd_vf__ inline void InputGradientVf(__ubuf__ T* dX, __ubuf__ float* w, __ubuf__ float* offsets,
                                        __ubuf__ float* slopes, __ubuf__ float* qs, __ubuf__ float* parameters,
                                        uint16_t groups, uint32_t columns, uint32_t pitch, uint32_t width,
                                        uint16_t vectors) {
    Lanes offset, slope, q, t, hs;
    LaneRows rows;
    for (uint16_t group = 0; group < groups; ++group) {
        if constexpr (!packed) {
            LoadByRow<false>(offset, offsets, group, rows), LoadByRow<false>(slope, slopes, group, rows);
            LoadByRow<false>(q, qs, group, rows);
        }
        uint32_t left = columns;
        for (uint16_t v = 0; v < vectors; ++v) {
            Reg::MaskReg mask = Reg::UpdateMask<float>(left);
            if constexpr (packed) {
                Reg::LoadAlign(rows, (__ubuf__ uint32_t*)parameters + 2 * width + v * kStep);
                LoadByRow<true>(offset, offsets, group, rows), LoadByRow<true>(slope, slopes, group, rows);
                LoadByRow<true>(q, qs, group, rows);
            }
            Reg::LoadAlign(t, w + group * 2 * width + v * kStep);
            Reg::LoadAlign(hs, w + group * 2 * width + width + v * kStep);
            Reg::Sub(t, t, offset, mask);
            Reg::MulAddDst(t, hs, slope, mask);
            Reg::Mul(t, t, q, mask);
            StoreNarrow(dX + group * pitch + v * kStep, t, mask);
        }
    }
}

}  // namespace bn3dlab
