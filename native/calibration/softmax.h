// Softmax of rows, in the published arrangements: each is some passes over one row or two at once.
#pragma once
#include "functions.h"

namespace calibration {

// What a pass does with each vector, in this order.
enum Does { kLargest = 1, kSubtracts = 2, kRaises = 4, kExpSub = 8, kSums = 16, kDivides = 32, kStores = 64 };

// `tails` masks each vector, and so must merge into the accumulator.
template <int does, bool tails>
__simd_callee__ inline void Visit(At from, At to, Floats& largest, Floats& sum, Mask& on) {
    constexpr auto mode = tails ? kMerging : kZeroing;
    Floats x;
    Reg::LoadAlign(x, from);
    if constexpr (does & kLargest) Reg::Max<float, mode>(largest, largest, x, on);
    if constexpr (does & kSubtracts) Reg::Sub(x, x, largest, on);
    if constexpr (does & kRaises) Reg::Exp(x, x, on);
    if constexpr (does & kExpSub) Reg::ExpSub(x, x, largest, on);
    if constexpr (does & kSums) Reg::Add<float, mode>(sum, sum, x, on);
    if constexpr (does & kDivides) Reg::Div(x, x, sum, on);
    if constexpr (does & kStores) Reg::StoreAlign(to, x, on);
}

// Over one row, or also the one `apart` elements on. It leaves a maximum or a sum in lane 0, or with `spreads` in all.
template <int does, bool pairs, bool tails, bool spreads = true>
__simd_callee__ inline void Pass(At from, At to, uint32_t apart, uint16_t vectors, Floats& a, Floats& b, Floats& sumA,
                                 Floats& sumB, Mask& all) {
    Floats &first = does & kLargest ? a : sumA, &second = does & kLargest ? b : sumB;
    constexpr bool reduces = does & (kLargest | kSums);
    if constexpr (reduces) Reg::Duplicate(first, 0.0f);
    if constexpr (reduces && pairs) Reg::Duplicate(second, 0.0f);
    uint32_t left = vectors * kLanes;
    Mask on = all;
    for (uint16_t v = 0; v < vectors; ++v) {
        if constexpr (tails) on = Reg::UpdateMask<float>(left);
        Visit<does, tails>(from + v * kLanes, to + v * kLanes, a, sumA, on);
        if constexpr (pairs) Visit<does, tails>(from + apart + v * kLanes, to + apart + v * kLanes, b, sumB, on);
    }
    if constexpr (does & kLargest) Reg::ReduceMax(a, a, all);
    if constexpr (does & kLargest && pairs) Reg::ReduceMax(b, b, all);
    if constexpr (does & kSums) Reg::ReduceSum(sumA, sumA, all);
    if constexpr (does & kSums && pairs) Reg::ReduceSum(sumB, sumB, all);
    if constexpr (reduces && spreads) Reg::Duplicate(first, first, all);
    if constexpr (reduces && spreads && pairs) Reg::Duplicate(second, second, all);
}

// One pass as a function, which finds and leaves the rows' figures in UB.
template <int does, bool pairs>
__simd_vf__ inline void PassAlone(At from, At to, At figures, uint16_t vectors) {
    Floats a, b;
    Mask all = Reg::CreateMask<float>();
    if constexpr (does != kLargest) Reg::LoadAlign<float, kEverywhere>(a, figures);
    if constexpr (does != kLargest && pairs) Reg::LoadAlign<float, kEverywhere>(b, figures + 8);
    Floats sumA = a, sumB = b;
    Pass<does, pairs, true, false>(from, to, vectors * kLanes, vectors, a, b, sumA, sumB, all);
    if constexpr (!(does & kDivides)) {
        Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(figures + 16, does == kLargest ? a : sumA, all);
        if constexpr (pairs)
            Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(figures + 24, does == kLargest ? b : sumB,
                                                                           all);
    }
}

template <bool pairs>
__aicore__ inline void SoftmaxInThreeFunctions(At from, At between, At to, At figures, uint16_t vectors) {
    PassAlone<kLargest, pairs>(from, to, figures + 64, vectors);
    PassAlone<kSubtracts | kRaises | kSums | kStores, pairs>(from, between, figures + 80, vectors);
    PassAlone<kDivides | kStores, pairs>(between, to, figures + 96, vectors);
}

// Of two rows, and raising each element twice instead of storing it.
__simd_vf__ inline void SoftmaxInOneFunction(At from, At to, uint16_t vectors) {
    Floats a, b, sumA, sumB;
    Mask all = Reg::CreateMask<float>();
    const uint32_t apart = vectors * kLanes;
    Pass<kLargest, true, true>(from, to, apart, vectors, a, b, sumA, sumB, all);
    Pass<kSubtracts | kRaises | kSums, true, true>(from, to, apart, vectors, a, b, sumA, sumB, all);
    Pass<kSubtracts | kRaises | kDivides | kStores, true, true>(from, to, apart, vectors, a, b, sumA, sumB, all);
}

constexpr uint16_t kShortRows = 128, kShort = 2 * kLanes;

template <bool pairs, bool tails>
__simd_vf__ inline void SoftmaxOfShortRows(At from, At between, At to) {
    Floats a, b;
    Mask all = Reg::CreateMask<float>();
    constexpr uint16_t rows = pairs ? kShortRows / 2 : kShortRows, apart = rows * kShort;
    for (uint16_t row = 0; row < rows; ++row) {
        Pass<kLargest, pairs, tails>(from + row * kShort, to, apart, 2, a, b, a, b, all);
        Pass<kExpSub | kStores, pairs, tails>(from + row * kShort, between + row * kShort, apart, 2, a, b, a, b, all);
    }
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
    for (uint16_t row = 0; row < rows; ++row) {
        Pass<kSums, pairs, tails>(between + row * kShort, to, apart, 2, a, b, a, b, all);
        Pass<kDivides | kStores, pairs, tails>(between + row * kShort, to + row * kShort, apart, 2, a, b, a, b, all);
    }
}

template <int does>
__simd_callee__ inline void PassThroughUb(At from, At to, At figure, Mask& all) {
    Floats a;
    if constexpr (does & (kSubtracts | kDivides)) Reg::LoadAlign(a, figure);
    Pass<does, false, true, false>(from, to, 0, 2, a, a, a, a, all);
    if constexpr (!(does & kStores)) {
        Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(figure, a, all);
        Reg::LocalMemBar<Reg::MemType::VEC_ALL, Reg::MemType::VEC_ALL>();
        Reg::LoadAlign(a, figure);
        Reg::Duplicate(a, a, all);
        for (uint16_t v = 0; v < 2; ++v) Reg::StoreAlign(figure + v * kLanes, a, all);
    }
    Reg::LocalMemBar<Reg::MemType::VEC_ALL, Reg::MemType::VEC_ALL>();
}

// Each of the seven steps goes through UB, behind a barrier.
__simd_vf__ inline void SoftmaxWithBarriers(At from, At figure, At to) {
    Mask all = Reg::CreateMask<float>();
    for (uint16_t row = 0; row < kShortRows; ++row) {
        At y = to + row * kShort;
        PassThroughUb<kLargest>(from + row * kShort, y, figure, all);
        PassThroughUb<kSubtracts | kStores>(from + row * kShort, y, figure, all);
        PassThroughUb<kRaises | kStores>(y, y, figure, all);
        PassThroughUb<kSums>(y, y, figure, all);
        PassThroughUb<kDivides | kStores>(y, y, figure, all);
    }
}

}  // namespace calibration
