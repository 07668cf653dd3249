// The vector functions: register code only. Their arguments are scalars and UB pointers, and each loop counts a
// uint16_t from 0 to a fixed bound with no branch inside, so that it becomes a hardware loop.
#pragma once
#include "repair.h"

namespace bn3dlab {

constexpr int kUnroll = UNROLL;
// The single instruction is within 1 ULP. The exact form takes about 25, once for each channel.
constexpr Reg::SqrtSpecificMode kExactSqrt = {Reg::MaskMergeMode::ZEROING, true,
                                              AscendC::SqrtAlgo::PRECISION_0ULP_FTZ_FALSE};

// In place, from diff_scale, diff_offset and scale. The chain needs diff_offset * r; folded needs B, K and A.
__simd_callee__ inline void Derive(Floats& diffScale, Floats& offset, Floats& scale, Floats& s, float r, float minusR,
                                   Reg::MaskReg& mask) {
    Reg::Muls(offset, offset, kFolded ? minusR : r, mask);
    if constexpr (kFolded) {
        // Div takes a subnormal for zero, and its exact form costs over 100 instructions. s and 1 / s are never
        // subnormal, so one plain Div serves, and the result stays within 15 units.
        Floats inverse;
        Reg::Duplicate(inverse, 1.0f);
        Reg::Div(inverse, inverse, s, mask);
        Reg::Mul(scale, scale, inverse, mask);
        Reg::Mul(offset, offset, scale, mask);
        Reg::Muls(diffScale, diffScale, minusR, mask);
        Reg::Mul(diffScale, diffScale, inverse, mask);
        Reg::Mul(diffScale, diffScale, scale, mask);
    }
}

// Fills a Window of the five coefficient rows: mean, diff_scale, s, diff_offset and scale, derived unless Raw.
template <bool Raw>
__simd_vf__ inline void CoefficientsVf(__ubuf__ float* table, uint32_t tableStride, __ubuf__ float* parameters,
                                       uint32_t parameterStride, uint32_t count, uint16_t vectors, int32_t skip,
                                       int32_t repeat, int32_t channels, float epsilon, float r, float minusR) {
    Floats diffScale, offset, scale, mean, s;
    Ints channel, laps, repeats, lapLength;
    Reg::Duplicate(repeats, repeat);
    Reg::Duplicate(lapLength, channels);
    for (uint16_t v = 0; v < vectors; ++v) {
        Reg::MaskReg mask = Reg::UpdateMask<float>(count);
        Reg::Arange(channel, static_cast<int32_t>(skip + v * kStep));
        Reg::Div(channel, channel, repeats, mask);
        Reg::Div(laps, channel, lapLength, mask);
        Reg::Mul(laps, laps, lapLength, mask);
        Reg::Sub(channel, channel, laps, mask);
        auto& index = reinterpret_cast<Reg::RegTensor<uint32_t>&>(channel);
        Reg::Gather(diffScale, parameters, index, mask);
        Reg::Gather(offset, parameters + parameterStride, index, mask);
        Reg::Gather(scale, parameters + 2 * parameterStride, index, mask);
        Reg::Gather(mean, parameters + 3 * parameterStride, index, mask);
        Reg::Gather(s, parameters + 4 * parameterStride, index, mask);

        Reg::Adds(s, s, epsilon, mask);  // chain S
        Reg::Sqrt<float, &kExactSqrt>(s, s, mask);
        if constexpr (!Raw) Derive(diffScale, offset, scale, s, r, minusR, mask);
        __ubuf__ float* entry = table + v * kStep;
        Reg::StoreAlign(entry, mean, mask);
        Reg::StoreAlign(entry + tableStride, diffScale, mask);
        Reg::StoreAlign(entry + 2 * tableStride, s, mask);
        Reg::StoreAlign(entry + 3 * tableStride, offset, mask);
        Reg::StoreAlign(entry + 4 * tableStride, scale, mask);
    }
}

template <Reg::LoadDist Dist, bool NeedsS = !kFolded>
__simd_callee__ inline void LoadCoefficients(Floats& mean, Floats& diffScale, Floats& s, Floats& offset, Floats& scale,
                                             __ubuf__ float* entry, uint32_t stride) {
    Reg::LoadAlign<float, Dist>(mean, entry);
    Reg::LoadAlign<float, Dist>(diffScale, entry + stride);
    if constexpr (NeedsS) Reg::LoadAlign<float, Dist>(s, entry + 2 * stride);
    Reg::LoadAlign<float, Dist>(offset, entry + 3 * stride);
    Reg::LoadAlign<float, Dist>(scale, entry + 4 * stride);
}

// One register of y. All the steps run in one pass, so no intermediate goes through UB.
__simd_callee__ inline void Plain(Floats& t, Floats& g, Floats& x, Floats& mean, Floats& diffScale, Floats& s,
                                  Floats& offset, Floats& scale, float r, Reg::MaskReg& mask) {
    Reg::Sub(t, x, mean, mask);
    if constexpr (kFolded) {
        Reg::MulDstAdd(t, diffScale, offset, mask);
        Reg::MulAddDst(t, g, scale, mask);
    } else {
        Reg::Mul(t, t, diffScale, mask);  // A1
        Reg::Muls(t, t, r, mask);
        Reg::Div(t, t, s, mask);  // A2
        Reg::Sub(t, g, t, mask);
        Reg::Sub(t, t, offset, mask);  // B
        Reg::Mul(t, t, scale, mask);   // C
        Reg::Div(t, t, s, mask);
    }
}

// `alarm` stays 0 until a result is Inf or NaN, whose product with 0 is NaN. It is updated in all lanes, since a
// tail's mask would clear the others.
template <typename T>
__simd_callee__ inline void Evaluate(__ubuf__ T* y, __ubuf__ T* grads, __ubuf__ T* x, Floats& mean, Floats& diffScale,
                                     Floats& s, Floats& offset, Floats& scale, float r, Reg::MaskReg& mask,
                                     Floats& alarm, Reg::MaskReg& all) {
    Floats g, t;
    LoadWide(g, grads, mask);
    LoadWide(t, x, mask);
    Plain(t, g, t, mean, diffScale, s, offset, scale, r, mask);
    StoreNarrow(y, t, mask);
    if constexpr (kRepair == Repair::kInf) Reg::Add(t, t, s, mask);  // condA also turns a finite -0 into +0
    if constexpr (kRepair != Repair::kOff) Reg::Axpy(alarm, t, 0.0f, all);
}

__simd_callee__ inline void StoreAlarm(__ubuf__ float* to, Floats& alarm, Reg::MaskReg& all) {
    if constexpr (kRepair != Repair::kOff) {
        Reg::Reduce<Reg::ReduceType::SUM>(alarm, alarm, all);
        Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(to, alarm, all);
    }
}

// The general path, row by row. A plane takes one table entry for the whole row; otherwise each vector has its own.
template <typename T, bool Planes>
__simd_vf__ inline void RowsVf(__ubuf__ T* y, __ubuf__ T* grads, __ubuf__ T* x, __ubuf__ float* table,
                               uint32_t tableStride, uint16_t rows, uint32_t pitch, uint32_t columns, uint16_t vectors,
                               float r, __ubuf__ float* alarmOut) {
    Floats mean, diffScale, s, offset, scale, alarm;
    Reg::MaskReg all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    Reg::Duplicate(alarm, 0.0f);
    for (uint16_t row = 0; row < rows; ++row) {
        if constexpr (Planes)
            LoadCoefficients<Reg::LoadDist::DIST_BRC_B32>(mean, diffScale, s, offset, scale, table + row, tableStride);
        uint32_t left = columns;
#pragma unroll kUnroll
        for (uint16_t v = 0; v < vectors; ++v) {
            Reg::MaskReg mask = Reg::UpdateMask<float>(left);
            if constexpr (!Planes)
                LoadCoefficients<Reg::LoadDist::DIST_NORM>(mean, diffScale, s, offset, scale, table + v * kStep,
                                                           tableStride);
            const uint32_t at = row * pitch + v * kStep;
            Evaluate(y + at, grads + at, x + at, mean, diffScale, s, offset, scale, r, mask, alarm, all);
        }
    }
    StoreAlarm(alarmOut, alarm, all);
}

// Pass1: 64 columns' coefficients stay in registers for all the rows.
template <typename T>
__simd_vf__ inline void Pass1Vf(__ubuf__ T* y, __ubuf__ T* grads, __ubuf__ T* x, __ubuf__ float* table,
                                uint32_t tableStride, uint16_t rows, uint32_t pitch, uint32_t columns, uint16_t vectors,
                                float r, __ubuf__ float* alarmOut) {
    Floats mean, diffScale, s, offset, scale, alarm;
    Reg::MaskReg all = Reg::CreateMask<float, Reg::MaskPattern::ALL>();
    Reg::Duplicate(alarm, 0.0f);
    for (uint16_t v = 0; v < vectors; ++v) {
        Reg::MaskReg mask = Reg::UpdateMask<float>(columns);
        LoadCoefficients<Reg::LoadDist::DIST_NORM>(mean, diffScale, s, offset, scale, table + v * kStep, tableStride);
#pragma unroll kUnroll
        for (uint16_t row = 0; row < rows; ++row) {
            const uint32_t at = row * pitch + v * kStep;
            Evaluate(y + at, grads + at, x + at, mean, diffScale, s, offset, scale, r, mask, alarm, all);
        }
    }
    StoreAlarm(alarmOut, alarm, all);
}

// FixVF: a whole tile again, from a Raw table, for either path. Only the lanes that need it get another value, so
// it makes no difference to an element whether its tile came here.
template <typename T, bool Planes>
__simd_vf__ inline void FixVf(__ubuf__ T* y, __ubuf__ T* grads, __ubuf__ T* x, __ubuf__ float* table,
                              uint32_t tableStride, uint16_t rows, uint32_t pitch, uint32_t columns, uint16_t vectors,
                              float r, float minusR) {
    constexpr Reg::LoadDist kDist = Planes ? Reg::LoadDist::DIST_BRC_B32 : Reg::LoadDist::DIST_NORM;
    Floats mean, diffScale, s, offset, scale, g, value, t, fixed;
    Reg::MaskReg broken;
    for (uint16_t row = 0; row < rows; ++row) {
        uint32_t left = columns;
        for (uint16_t v = 0; v < vectors; ++v) {
            Reg::MaskReg mask = Reg::UpdateMask<float>(left);
            const uint32_t at = row * pitch + v * kStep;
            __ubuf__ float* entry = table + (Planes ? row : v * kStep);
            LoadCoefficients<kDist, true>(mean, diffScale, s, offset, scale, entry, tableStride);
            LoadWide(g, grads + at, mask);
            LoadWide(value, x + at, mask);
            if constexpr (kRepair == Repair::kFull) {
                ChainOfPairs<T>(fixed, g, value, mean, diffScale, s, offset, scale, r, mask);
            } else {
                UpstreamRules(fixed, broken, g, value, mean, diffScale, s, offset, scale, r, mask);
            }
            Derive(diffScale, offset, scale, s, r, minusR, mask);
            Plain(t, g, value, mean, diffScale, s, offset, scale, r, mask);
            if constexpr (kRepair == Repair::kFull) {
                IsFinite(broken, t, mask);
                Reg::Not(broken, broken, mask);
            }
            Reg::Select(t, fixed, t, broken);
            StoreNarrow(y + at, t, mask);
        }
    }
}

}  // namespace bn3dlab
