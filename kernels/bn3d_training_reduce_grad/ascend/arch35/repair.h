// The two repairs of special values, for one register. Every choice is a select, lane by lane.
#pragma once
#include "../variant.h"
#include "include/ascend_registers.h"

namespace bn3dlab {

using Floats = Reg::RegTensor<float>;
using Ints = Reg::RegTensor<int32_t>;

__simd_callee__ inline void IsFinite(Reg::MaskReg& finite, Floats& v, Reg::MaskReg& mask) {
    Floats magnitude;
    Reg::Abs(magnitude, v, mask);
    Reg::Compares<float, CMPMODE::LE>(finite, magnitude, kLargest, mask);
}

// v = from * 2^n, for n from -126 to 127.
__simd_callee__ inline void TimesPowerOfTwo(Floats& v, Floats& from, Ints& n, Reg::MaskReg& mask) {
    Ints bits;
    Reg::Adds(bits, n, kBias, mask);
    Reg::ShiftLefts(bits, bits, kFractionBits, mask);
    Reg::Mul(v, from, reinterpret_cast<Floats&>(bits), mask);
}

// Moves v's exponent into e, exactly: m is under 4, and at least 1 unless v is subnormal. 0, Inf and NaN stay in m,
// where they go through the arithmetic as they do in float64.
__simd_callee__ inline void Split(Floats& m, Ints& e, Floats& v, Reg::MaskReg& mask) {
    Floats magnitude;
    Ints n;
    Reg::Abs(magnitude, v, mask);
    Reg::ShiftRights(n, reinterpret_cast<Ints&>(magnitude), kFractionBits, mask);
    Reg::Adds(n, n, -kBias, mask);
    Reg::Maxs(n, n, -126, mask);
    Reg::Mins(n, n, 126, mask);
    Reg::Add(e, e, n, mask);
    Reg::Neg(n, n, mask);
    TimesPowerOfTwo(m, v, n, mask);
}

// A term of the bracket. A zero must not set the exponent that the others are aligned to.
__simd_callee__ inline void SplitTerm(Floats& m, Ints& e, Floats& v, Reg::MaskReg& mask) {
    Ints lowest;
    Reg::MaskReg zero;
    Split(m, e, v, mask);
    Reg::Duplicate(lowest, kExponentOfZero);
    Reg::Compares<float, CMPMODE::EQ>(zero, m, 0.0f, mask);
    Reg::Select(e, lowest, e, zero);
}

// The factor never reaches 0, which would turn an Inf into NaN. What the limit leaves of a term is far below a unit.
__simd_callee__ inline void Align(Floats& m, Ints& e, Ints& top, Reg::MaskReg& mask) {
    Reg::Sub(e, e, top, mask);
    Reg::Maxs(e, e, -126, mask);
    TimesPowerOfTwo(m, m, e, mask);
}

// m * 2^e with one rounding: the first of the two products is exact.
template <typename T>
__simd_callee__ inline void Join(Floats& m, Ints& e, Reg::MaskReg& mask) {
    Ints half, extra;
    Reg::Duplicate(extra, 0);
    if constexpr (AscendC::IsSameType<T, bfloat16_t>::value) {
        // bf16's subnormals lie 2^16 further apart than fp32's. Rounding to them here spares a second rounding.
        Reg::MaskReg subnormal;
        Reg::Compares<int32_t, CMPMODE::LT>(subnormal, e, -126, mask);
        Reg::Duplicate(extra, 16, subnormal);
        Reg::Sub(e, e, extra, mask);
    }
    Reg::Maxs(e, e, -252, mask);
    Reg::Mins(e, e, 252, mask);
    Reg::ShiftRights(half, e, static_cast<int16_t>(1), mask);
    Reg::Sub(e, e, half, mask);
    TimesPowerOfTwo(m, m, half, mask);
    TimesPowerOfTwo(m, m, e, mask);
    TimesPowerOfTwo(m, m, extra, mask);
}

// repair="full": the chain on (mantissa, exponent) pairs, which has its roundings and cannot overflow. The vector
// core has no float64.
template <typename T>
__simd_callee__ inline void ChainOfPairs(Floats& y, Floats& g, Floats& x, Floats& mean, Floats& diffScale, Floats& s,
                                         Floats& diffOffset, Floats& scale, float r, Reg::MaskReg& mask) {
    Floats t, offset, m, sMantissa;
    Ints yExponent, tExponent, offsetExponent, sExponent, top;
    Reg::MaskReg fits;
    Reg::Duplicate(sExponent, 0);
    Split(sMantissa, sExponent, s, mask);

    // x - mean, or half of it where that overflows.
    Reg::Sub(t, x, mean, mask);
    IsFinite(fits, t, mask);
    Reg::Muls(m, x, 0.5f, mask);
    Reg::Axpy(m, mean, -0.5f, mask);
    Reg::Select(t, t, m, fits);
    Reg::Not(fits, fits, mask);
    Reg::Duplicate(tExponent, 1, fits);

    Split(t, tExponent, t, mask);  // A1
    Split(m, tExponent, diffScale, mask);
    Reg::Mul(t, t, m, mask);
    Reg::Muls(t, t, r, mask);
    Reg::Div(t, t, sMantissa, mask);  // A2
    Reg::Sub(tExponent, tExponent, sExponent, mask);
    SplitTerm(t, tExponent, t, mask);

    Reg::Duplicate(offsetExponent, 0);
    Split(offset, offsetExponent, diffOffset, mask);
    Reg::Muls(offset, offset, r, mask);
    SplitTerm(offset, offsetExponent, offset, mask);
    Reg::Duplicate(yExponent, 0);
    SplitTerm(y, yExponent, g, mask);

    Reg::Max(top, tExponent, offsetExponent, mask);
    Reg::Max(top, top, yExponent, mask);
    Align(y, yExponent, top, mask);
    Align(t, tExponent, top, mask);
    Align(offset, offsetExponent, top, mask);
    Reg::Sub(y, y, t, mask);
    Reg::Sub(y, y, offset, mask);  // B

    Split(y, top, y, mask);  // C
    Split(m, top, scale, mask);
    Reg::Mul(y, y, m, mask);
    Reg::Div(y, y, sMantissa, mask);
    Reg::Sub(top, top, sExponent, mask);
    Split(y, top, y, mask);
    Join<T>(y, top, mask);
}

// repair="inf": upstream's condA, condB and condC. `applies` marks the lanes of y that one of them decides.
// A comparison is false where its mask is, so a chain of them is their conjunction.
__simd_callee__ inline void UpstreamRules(Floats& y, Reg::MaskReg& applies, Floats& g, Floats& x, Floats& mean,
                                          Floats& diffScale, Floats& s, Floats& diffOffset, Floats& scale, float r,
                                          Reg::MaskReg& mask) {
    Floats tA, t, other;
    Reg::MaskReg tame, condA, condB, condC;
    Reg::Muls(t, x, 0.5f, mask);
    Reg::Axpy(t, mean, -0.5f, mask);
    IsFinite(tame, t, mask);
    IsFinite(tame, diffScale, tame);
    Reg::Compares<float, CMPMODE::GT>(condA, s, kLargest, tame);
    IsFinite(condA, g, condA);
    IsFinite(condA, diffOffset, condA);
    IsFinite(condA, scale, condA);
    IsFinite(tame, s, tame);

    Reg::Sub(tA, x, mean, mask);
    Reg::Mul(tA, tA, diffScale, mask);
    Reg::Muls(tA, tA, r, mask);
    Reg::Abs(t, g, mask);
    Reg::Compares<float, CMPMODE::GT>(condB, t, kLargest, tame);
    Reg::Mul(t, g, tA, mask);
    Reg::Compares<float, CMPMODE::GT>(condB, t, 0.0f, condB);
    Reg::Compare<float, CMPMODE::EQ>(applies, diffOffset, g, mask);
    Reg::Not(condB, applies, condB);

    IsFinite(condC, g, tame);
    Reg::Abs(t, diffOffset, mask);
    Reg::Compares<float, CMPMODE::GT>(condC, t, kLargest, condC);
    Reg::Div(t, tA, s, mask);
    Reg::Sub(t, g, t, mask);
    Reg::Mul(t, t, diffOffset, mask);
    Reg::Compares<float, CMPMODE::GT>(condC, t, 0.0f, condC);

    Reg::Neg(other, diffOffset, mask);
    Reg::Select(y, g, other, condB);
    Reg::Neg(other, y, mask);
    Reg::Compares<float, CMPMODE::GT>(applies, scale, 0.0f, mask);
    Reg::Select(y, y, other, applies);
    Reg::Duplicate(other, 0.0f);
    Reg::Select(y, other, y, condA);
    Reg::Or(applies, condA, condB, mask);
    Reg::Or(applies, applies, condC, mask);
}

}  // namespace bn3dlab
