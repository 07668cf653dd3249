// The vector functions that the cost model is fitted on. Each has the instructions of a published one.
#pragma once
#include "kernel_operator.h"

namespace calibration {

namespace Reg = AscendC::Reg;
using Floats = Reg::RegTensor<float>;
using Mask = Reg::MaskReg;
using At = __ubuf__ float*;
constexpr uint16_t kLanes = 64;
constexpr auto kMerging = Reg::MaskMergeMode::MERGING, kZeroing = Reg::MaskMergeMode::ZEROING;
constexpr auto kEverywhere = Reg::LoadDist::DIST_BRC_B32;

enum Curve { kSigmoidGelu, kFoldedGelu, kRationalGelu, kSilu };

__simd_callee__ inline void Horner(Floats& sum, Floats& x, Mask& on) {
    Reg::Mul(sum, sum, x, on);
    Reg::Adds(sum, sum, 3.0f, on);
}

template <Curve curve>
__simd_callee__ inline void Evaluate(Floats& y, Floats& x, Mask& on) {
    Floats a, b, c, d;
    if constexpr (curve == kSigmoidGelu) {
        Reg::Mul(a, x, x, on);
        Reg::Mul(a, a, x, on);
        Reg::Muls(a, a, 0.04f, on);
        Reg::Add(a, a, x, on);
        Reg::Muls(a, a, -1.6f, on);
        Reg::Exp(a, a, on);
        Reg::Adds(a, a, 1.0f, on);
        Reg::Div(y, x, a, on);
    } else if constexpr (curve == kFoldedGelu) {
        Reg::Abs(a, x, on);
        Reg::Muls(b, a, -1.7f, on);
        Reg::Muls(c, x, 0.85f, on);
        Reg::Exp(c, c, on);
        Reg::Mul(c, c, x, on);
        Reg::Sub(a, x, a, on);
        Reg::Mul(c, c, a, on);
        Reg::Exp(b, b, on);
        Reg::Adds(b, b, 1.0f, on);
        Reg::Div(y, c, b, on);
    } else if constexpr (curve == kRationalGelu) {
        Reg::Muls(y, x, 0.5f, on);
        Reg::Muls(a, x, 0.7f, on);
        Reg::Mins(a, a, 4.0f, on);
        Reg::Maxs(a, a, -4.0f, on);
        Reg::Mul(b, a, a, on);
        Reg::Muls(c, b, 0.5f, on);
        Reg::Adds(c, c, 3.0f, on);
        Horner(c, b, on), Horner(c, b, on), Horner(c, b, on), Horner(c, b, on);
        Reg::Mul(c, c, a, on);
        Reg::Adds(d, b, 3.0f, on);
        Horner(d, b, on), Horner(d, b, on), Horner(d, b, on), Horner(d, b, on);
        Reg::Div(d, c, d, on);
        Reg::Adds(d, d, 1.0f, on);
        Reg::Mul(y, y, d, on);
    } else {
        Reg::Muls(a, x, -1.0f, on);
        Reg::Exp(a, a, on);
        Reg::Adds(a, a, 1.0f, on);
        Reg::Muls(b, x, 0.0f, on);
        Reg::Adds(b, b, 1.0f, on);
        Reg::Div(b, b, a, on);
        Reg::Mul(y, x, b, on);
    }
}

template <Curve curve, int unrolled>
__simd_vf__ inline void Map(At from, At to, uint16_t vectors) {
    Floats x, y;
    Mask on = Reg::CreateMask<float>();
    uint32_t left = vectors * kLanes;
#pragma unroll unrolled
    for (uint16_t v = 0; v < vectors; ++v) {
        if constexpr (curve == kSigmoidGelu) on = Reg::UpdateMask<float>(left);
        Reg::LoadAlign(x, from + v * kLanes);
        Evaluate<curve>(y, x, on);
        Reg::StoreAlign(to + v * kLanes, y, on);
    }
}

// What is added to each row.
enum Addend { kScalar, kOneForEachRow, kRow, kScaledRow };

template <Addend addend, int unrolled = 1>
__simd_vf__ inline void AddToRows(At from, At other, At to, uint16_t rows, uint32_t width, uint32_t pitch,
                                  float scalar) {
    Floats x, a;
    const uint16_t vectors = (width + kLanes - 1) / kLanes;
    for (uint16_t row = 0; row < rows; ++row) {
        uint32_t left = width;
        if constexpr (addend == kOneForEachRow) Reg::LoadAlign<float, kEverywhere>(a, other + row);
#pragma unroll unrolled
        for (uint16_t v = 0; v < vectors; ++v) {
            Mask on = Reg::UpdateMask<float>(left);
            Reg::LoadAlign(x, from + row * pitch + v * kLanes);
            if constexpr (addend >= kRow) Reg::LoadAlign(a, other + v * kLanes);
            if constexpr (addend == kScaledRow) Reg::Muls(x, x, scalar, on);
            if constexpr (addend == kScalar) Reg::Adds(x, x, scalar, on);
            if constexpr (addend != kScalar) Reg::Add(x, x, a, on);
            Reg::StoreAlign(to + row * pitch + v * kLanes, x, on);
        }
    }
}

__simd_vf__ inline void AddToColumns(At from, At other, At to, uint16_t rows, uint32_t width, uint32_t pitch) {
    Floats x, a;
    const uint16_t vectors = (width + kLanes - 1) / kLanes;
    for (uint16_t v = 0; v < vectors; ++v) {
        Mask on = Reg::UpdateMask<float>(width);
        Reg::LoadAlign(a, other + v * kLanes);
        for (uint16_t row = 0; row < rows; ++row) {
            Reg::LoadAlign(x, from + row * pitch + v * kLanes);
            Reg::Add(x, x, a, on);
            Reg::StoreAlign(to + row * pitch + v * kLanes, x, on);
        }
    }
}

// The sums are over rows of four vectors, of which the last is not full.
constexpr uint32_t kWidth = 250, kPitch = 256;

template <Reg::MaskMergeMode mode>
__simd_callee__ inline void Gather(Floats& sum, At from, Mask& on) {
    Floats x;
    Reg::LoadAlign(x, from);
    Reg::Add<float, mode>(sum, sum, x, on);
}

__simd_callee__ inline void Append(At& to, Floats& lanes, Reg::UnalignRegForStore& rest, Mask& all) {
    Reg::ReduceSum(lanes, lanes, all);
    Reg::StoreUnAlign(to, lanes, rest, 1);
}

template <bool fourAtOnce, int unrolled = 1>
__simd_vf__ inline void SumRows(At from, At to, uint16_t rows) {
    Floats a, b, c, d;
    Reg::UnalignRegForStore rest;
    Mask all = Reg::CreateMask<float>();
    const uint16_t groups = fourAtOnce ? rows / 4 : 0;
    for (uint16_t group = 0; group < groups; ++group) {
        uint32_t left = kWidth;
        Reg::Duplicate(a, 0.0f), Reg::Duplicate(b, 0.0f), Reg::Duplicate(c, 0.0f), Reg::Duplicate(d, 0.0f);
        for (uint16_t v = 0; v < 4; ++v) {
            Mask on = Reg::UpdateMask<float>(left);
            At at = from + group * 4 * kPitch + v * kLanes;
            Gather<kMerging>(a, at, on), Gather<kMerging>(b, at + kPitch, on);
            Gather<kMerging>(c, at + 2 * kPitch, on), Gather<kMerging>(d, at + 3 * kPitch, on);
        }
        Append(to, a, rest, all), Append(to, b, rest, all), Append(to, c, rest, all), Append(to, d, rest, all);
    }
    const uint16_t others = rows - 4 * groups;
#pragma unroll unrolled
    for (uint16_t row = 0; row < others; ++row) {
        uint32_t left = kWidth;
        Reg::Duplicate(a, 0.0f);
        for (uint16_t v = 0; v < 4; ++v) {
            Mask on = Reg::UpdateMask<float>(left);
            Gather<kMerging>(a, from + (4 * groups + row) * kPitch + v * kLanes, on);
        }
        Append(to, a, rest, all);
    }
    Reg::StoreUnAlignPost(to, rest, 0);
}

__simd_vf__ inline void SumRowsInPairs(At from, At to, uint16_t rows) {
    Floats a, b;
    Reg::UnalignRegForStore rest;
    Mask all = Reg::CreateMask<float>();
    for (uint16_t row = 0; row < rows; ++row) {
        uint32_t left = kWidth - 3 * kLanes;
        Mask tail = Reg::UpdateMask<float>(left);
        Reg::LoadAlign(a, from + row * kPitch);
        Reg::LoadAlign(b, from + row * kPitch + kLanes);
        Gather<kZeroing>(a, from + row * kPitch + 2 * kLanes, all);
        Gather<kMerging>(b, from + row * kPitch + 3 * kLanes, tail);
        Reg::Add(a, a, b, all);
        Append(to, a, rest, all);
    }
    Reg::StoreUnAlignPost(to, rest, 0);
}

template <bool fourAtOnce, int unrolled = 1>
__simd_vf__ inline void SumColumns(At from, At to, uint16_t rows) {
    Floats a, b, c, d;
    uint32_t left = kWidth;
    const uint16_t groups = fourAtOnce ? rows / 4 : 0, others = rows - 4 * groups;
    for (uint16_t v = 0; v < 4; ++v) {
        Mask on = Reg::UpdateMask<float>(left);
        Reg::Duplicate(a, 0.0f);
        if constexpr (fourAtOnce) Reg::Duplicate(b, 0.0f), Reg::Duplicate(c, 0.0f), Reg::Duplicate(d, 0.0f);
        for (uint16_t group = 0; group < groups; ++group) {
            At at = from + group * 4 * kPitch + v * kLanes;
            Gather<kZeroing>(a, at, on), Gather<kZeroing>(b, at + kPitch, on);
            Gather<kZeroing>(c, at + 2 * kPitch, on), Gather<kZeroing>(d, at + 3 * kPitch, on);
        }
#pragma unroll unrolled
        for (uint16_t row = 0; row < others; ++row)
            Gather<kZeroing>(a, from + (4 * groups + row) * kPitch + v * kLanes, on);
        if constexpr (fourAtOnce) Reg::Add(a, a, b, on), Reg::Add(c, c, d, on), Reg::Add(a, a, c, on);
        Reg::StoreAlign(to + v * kLanes, a, on);
    }
}

constexpr Reg::CastTrait kWiden = {Reg::RegLayout::ZERO, Reg::SatMode::UNKNOWN, kZeroing, AscendC::RoundMode::UNKNOWN};
constexpr Reg::CastTrait kNarrow = {Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, kZeroing,
                                    AscendC::RoundMode::CAST_TRUNC};

__simd_callee__ inline void LoadHalves(Floats& wide, __ubuf__ half* from, Mask& on) {
    Reg::RegTensor<half> narrow;
    Reg::LoadAlign<half, Reg::LoadDist::DIST_UNPACK_B16>(narrow, from);
    Reg::Cast<float, half, kWiden>(wide, narrow, on);
}

__simd_vf__ inline void RootMeanSquare(__ubuf__ half* from, At to, uint16_t vectors) {
    Floats x, sum;
    Mask all = Reg::CreateMask<float>();
    uint32_t left = vectors * kLanes;
    Reg::Duplicate(sum, 0.0f);
    for (uint16_t v = 0; v < vectors; ++v) {
        Mask on = Reg::UpdateMask<float>(left);
        LoadHalves(x, from + v * kLanes, on);
        Reg::Mul(x, x, x, on);
        Reg::Add(sum, sum, x, all);
    }
    Reg::ReduceSum(sum, sum, all);
    Horner(sum, x, all);
    Reg::Sqrt(sum, sum, all);
    Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(to, sum, all);
}

__simd_vf__ inline void Quantise(__ubuf__ half* from, At weights, At norm, __ubuf__ int8_t* to, uint16_t vectors) {
    Floats x, weight, divisor;
    Reg::RegTensor<half> halves;
    Reg::RegTensor<int8_t> bytes;
    uint32_t left = vectors * kLanes;
    Reg::LoadAlign<float, kEverywhere>(divisor, norm);
    for (uint16_t v = 0; v < vectors; ++v) {
        Mask on = Reg::UpdateMask<float>(left);
        LoadHalves(x, from + v * kLanes, on);
        Reg::LoadAlign(weight, weights + v * kLanes);
        Reg::Div(x, x, divisor, on);
        Reg::Muls(x, x, 2.0f, on);
        Horner(x, weight, on);
        Reg::Cast<half, float, kNarrow>(halves, x, on);
        Reg::Cast<int8_t, half, kNarrow>(bytes, halves, on);
        Reg::StoreAlign<int8_t, Reg::StoreDist::DIST_PACK4_B32>(to + v * kLanes, bytes, on);
    }
}

// Each row's eight blocks go `stride` blocks apart.
__simd_vf__ inline void Spread(At from, At to, uint16_t rows, uint32_t stride) {
    Floats x;
    Mask all = Reg::CreateMask<float>();
    for (uint16_t row = 0; row < rows; ++row) {
        Reg::LoadAlign(x, from + row * kLanes);
        Reg::StoreAlign<float, Reg::DataCopyMode::DATA_BLOCK_COPY>(to + row * 8, x, stride, all);
    }
}

// The remainder with the divisor's sign, and -1 for a divisor of 0.
__simd_vf__ inline void Modulo(__ubuf__ int32_t* from, __ubuf__ int32_t* by, __ubuf__ int32_t* to, uint16_t vectors) {
    Reg::RegTensor<int32_t> x, y, rest, shifted, none, sign;
    Mask valid, inexact, opposite;
    uint32_t left = vectors * kLanes;
    Reg::Duplicate(none, -1);
    Reg::Duplicate(sign, INT32_MIN);
    for (uint16_t v = 0; v < vectors; ++v) {
        Mask on = Reg::UpdateMask<int32_t>(left);
        Reg::LoadAlign(x, from + v * kLanes);
        Reg::LoadAlign(y, by + v * kLanes);
        Reg::Div(rest, x, y, on);
        Reg::Mul(rest, rest, y, on);
        Reg::Sub(rest, x, rest, on);
        Reg::Compares<int32_t, AscendC::CMPMODE::NE>(valid, y, 0, on);
        Reg::Select(rest, rest, none, valid);
        Reg::Add(shifted, rest, y, on);
        Reg::Compares<int32_t, AscendC::CMPMODE::NE>(inexact, rest, 0, on);
        Reg::And(x, rest, sign, on);
        Reg::And(y, y, sign, on);
        Reg::Compare<int32_t, AscendC::CMPMODE::NE>(opposite, x, y, inexact);
        Reg::Select(rest, shifted, rest, opposite);
        Reg::StoreAlign(to + v * kLanes, rest, on);
    }
}

}  // namespace calibration
