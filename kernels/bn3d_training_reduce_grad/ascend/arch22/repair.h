// The two repairs of special values, for a piece of a row. They take the steps of arch35/repair.h, with arrays in UB
// for its registers. Every choice is a select, lane by lane.
#pragma once
#include "coefficients.h"

namespace bn3dlab {

// One value for each element of the piece, in fp32.
struct Operands {
    Floats g, x, diffScale, diffOffset, scale, mean, s;
};

template <typename T>
class Repairs {
public:
    static constexpr uint32_t kFirstFree = 13;  // of the arrays: the rest are left for the operands

    // Compare takes whole repeats. What it makes of the lanes past `count` is never used.
    __aicore__ inline Repairs(const Floats& spare, int32_t count, float r)
        : spare_(spare), n_(count), whole_(Unsigned(Parts(count, kLanes) * kLanes)), r_(r) {}

    __aicore__ inline Floats Array(uint32_t n) const { return spare_[n * Unsigned(kRepairItems)]; }

    // repair="full": the lanes of y that are not finite take the chain on (mantissa, exponent) pairs.
    __aicore__ inline void ChainOfPairs(const Floats& plain, const Operands& in) const {
        const Floats y = Array(3), t = Array(4), offset = Array(5), m = Array(6), sMantissa = Array(7);
        const Ints yExponent = Whole(8), tExponent = Whole(9), offsetExponent = Whole(10), sExponent = Whole(11),
                   top = Whole(12);
        AscendC::Duplicate(spare_[8 * kRepairItems].template ReinterpretCast<int32_t>(), 0, Signed(4 * kRepairItems));
        AscendC::Duplicate(top, 1, n_), Finish();
        Split(sMantissa, sExponent, in.s);

        // x - mean, or half of it where that overflows.
        AscendC::Sub(t, in.x, in.mean, n_);
        HalfDifference(m, in);
        MarkFinite(t);
        Choose(t, t, m);
        Choose(AsFloats(tExponent), AsFloats(tExponent), AsFloats(top));

        Split(t, tExponent, t);  // A1
        Split(m, tExponent, in.diffScale);
        AscendC::Mul(t, t, m, n_), Finish();
        AscendC::Muls(t, t, r_, n_), Finish();
        AscendC::Div(t, t, sMantissa, n_);  // A2
        AscendC::Sub(tExponent, tExponent, sExponent, n_), Finish();
        SplitTerm(t, tExponent, t);

        Split(offset, offsetExponent, in.diffOffset);
        AscendC::Muls(offset, offset, r_, n_), Finish();
        SplitTerm(offset, offsetExponent, offset);
        SplitTerm(y, yExponent, in.g);

        AscendC::Max(top, tExponent, offsetExponent, n_), Finish();
        AscendC::Max(top, top, yExponent, n_), Finish();
        Align(y, yExponent, top);
        Align(t, tExponent, top);
        Align(offset, offsetExponent, top);
        AscendC::Sub(y, y, t, n_), Finish();
        AscendC::Sub(y, y, offset, n_), Finish();  // B

        Split(y, top, y);  // C
        Split(m, top, in.scale);
        AscendC::Mul(y, y, m, n_), Finish();
        AscendC::Div(y, y, sMantissa, n_);
        AscendC::Sub(top, top, sExponent, n_), Finish();
        Split(y, top, y);
        Join(y, top, yExponent, tExponent);
        MarkFinite(plain);
        Choose(plain, plain, y);
    }

    // repair="inf": upstream's condA, condB and condC. A condition is an array of 1 and 0, which each clause thins out.
    __aicore__ inline void UpstreamRules(const Floats& y, const Operands& in) const {
        const Floats tame = Array(3), condA = Array(4), condB = Array(5), condC = Array(6), tA = Array(7), t = Array(8),
                     other = Array(9);
        AscendC::Duplicate(tame, 1.0f, n_);
        HalfDifference(t, in);
        MarkFinite(t), Keep(tame, tame);
        MarkFinite(in.diffScale), Keep(tame, tame);
        Mark(in.s, CMPMODE::GT, kLargest), Keep(condA, tame);
        MarkFinite(in.g), Keep(condA, condA);
        MarkFinite(in.diffOffset), Keep(condA, condA);
        MarkFinite(in.scale), Keep(condA, condA);
        MarkFinite(in.s), Keep(tame, tame);

        AscendC::Sub(tA, in.x, in.mean, n_), Finish();
        AscendC::Mul(tA, tA, in.diffScale, n_), Finish();
        AscendC::Muls(tA, tA, r_, n_), Finish();
        MarkMagnitude(in.g, CMPMODE::GT), Keep(condB, tame);
        AscendC::Mul(t, in.g, tA, n_), Finish();
        Mark(t, CMPMODE::GT, 0.0f), Keep(condB, condB);
        AscendC::Duplicate(other, 0.0f, n_);
        AscendC::Compare(Marks(), in.diffOffset, in.g, CMPMODE::EQ, whole_), Finish();
        Choose(condB, other, condB);

        MarkFinite(in.g), Keep(condC, tame);
        MarkMagnitude(in.diffOffset, CMPMODE::GT), Keep(condC, condC);
        AscendC::Div(t, tA, in.s, n_), Finish();
        AscendC::Sub(t, in.g, t, n_), Finish();
        AscendC::Mul(t, t, in.diffOffset, n_), Finish();
        Mark(t, CMPMODE::GT, 0.0f), Keep(condC, condC);

        Mark(condA, CMPMODE::GT, 0.0f), Choose(y, other, y);
        AscendC::Muls(t, in.diffOffset, -1.0f, n_);
        Mark(condB, CMPMODE::GT, 0.0f), Choose(t, in.g, t);
        AscendC::Muls(other, t, -1.0f, n_);
        Mark(in.scale, CMPMODE::GT, 0.0f), Choose(t, t, other);
        AscendC::Add(condB, condB, condC, n_), Finish();
        Mark(condB, CMPMODE::GT, 0.0f), Choose(y, t, y);
    }

private:
    // Array 0 holds a bit for each lane. Arrays 1 and 2 are the helpers' own.
    __aicore__ inline LocalTensor<uint8_t> Marks() const { return spare_.template ReinterpretCast<uint8_t>(); }
    __aicore__ inline Ints Whole(uint32_t n) const { return Array(n).template ReinterpretCast<int32_t>(); }
    __aicore__ inline static Floats AsFloats(const Ints& bits) { return bits.template ReinterpretCast<float>(); }

    __aicore__ inline void Mark(const Floats& v, CMPMODE mode, float bound) const {
        AscendC::CompareScalar(Marks(), v, bound, mode, whole_), Finish();
    }
    __aicore__ inline void MarkMagnitude(const Floats& v, CMPMODE mode) const {
        AscendC::Abs(Array(1), v, n_), Finish();
        Mark(Array(1), mode, kLargest);
    }
    __aicore__ inline void MarkFinite(const Floats& v) const { MarkMagnitude(v, CMPMODE::LE); }

    // Select takes only floats, but it moves bits, so it serves for exponents too.
    __aicore__ inline void Choose(const Floats& to, const Floats& marked, const Floats& unmarked) const {
        AscendC::Select(to, Marks(), marked, unmarked, SELMODE::VSEL_TENSOR_TENSOR_MODE, Unsigned(n_)), Finish();
    }
    __aicore__ inline void Keep(const Floats& to, const Floats& marked) const {
        AscendC::Select(to, Marks(), marked, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, Unsigned(n_)), Finish();
    }

    __aicore__ inline void HalfDifference(const Floats& to, const Operands& in) const {
        AscendC::Muls(to, in.x, 0.5f, n_), Finish();
        AscendC::Axpy(to, in.mean, -0.5f, n_), Finish();
    }

    __aicore__ inline void Clamp(const Ints& e, int32_t lowest, int32_t highest) const {
        AscendC::Maxs(e, e, lowest, n_), Finish();
        AscendC::Mins(e, e, highest, n_), Finish();
    }

    // v = from * 2^n, for n from -126 to 127.
    __aicore__ inline void TimesPowerOfTwo(const Floats& v, const Floats& from, const Ints& n) const {
        const Ints bits = Whole(2);
        AscendC::Adds(bits, n, kBias, n_), Finish();
        AscendC::ShiftLeft(bits, bits, int32_t{kFractionBits}, n_), Finish();
        AscendC::Mul(v, from, AsFloats(bits), n_), Finish();
    }

    // Moves v's exponent into e, exactly. 0, Inf and NaN stay in m.
    __aicore__ inline void Split(const Floats& m, const Ints& e, const Floats& v) const {
        const Ints n = Whole(1);
        AscendC::Abs(AsFloats(n), v, n_), Finish();
        AscendC::ShiftRight(n, n, int32_t{kFractionBits}, n_), Finish();
        AscendC::Adds(n, n, -kBias, n_), Finish();
        Clamp(n, -126, 126);
        AscendC::Add(e, e, n, n_), Finish();
        AscendC::Muls(n, n, -1, n_), Finish();
        TimesPowerOfTwo(m, v, n);
    }

    // A term of the bracket. A zero must not set the exponent that the others are aligned to.
    __aicore__ inline void SplitTerm(const Floats& m, const Ints& e, const Floats& v) const {
        Split(m, e, v);
        AscendC::Duplicate(Whole(1), kExponentOfZero, n_);
        Mark(m, CMPMODE::EQ, 0.0f);
        Choose(AsFloats(e), Array(1), AsFloats(e));
    }

    // The factor never reaches 0, which would turn an Inf into NaN.
    __aicore__ inline void Align(const Floats& m, const Ints& e, const Ints& top) const {
        AscendC::Sub(e, e, top, n_), Finish();
        AscendC::Maxs(e, e, -126, n_), Finish();
        TimesPowerOfTwo(m, m, e);
    }

    // m * 2^e with one rounding: the first of the two products is exact.
    __aicore__ inline void Join(const Floats& m, const Ints& e, const Ints& part, const Ints& extra) const {
        constexpr bool kCoarse = AscendC::IsSameType<T, bfloat16_t>::value;
        if constexpr (kCoarse) {
            // bf16's subnormals lie 2^16 further apart than fp32's. Rounding to them here spares a second rounding.
            AscendC::Adds(extra, e, 126, n_), Finish();
            Clamp(extra, -1, 0);
            AscendC::Muls(extra, extra, -16, n_), Finish();
            AscendC::Sub(e, e, extra, n_), Finish();
        }
        Clamp(e, -252, 252);
        AscendC::ShiftRight(part, e, 1, n_), Finish();
        AscendC::Sub(e, e, part, n_);
        TimesPowerOfTwo(m, m, part);
        TimesPowerOfTwo(m, m, e);
        if constexpr (kCoarse) TimesPowerOfTwo(m, m, extra);
    }

    Floats spare_;
    int32_t n_;
    uint32_t whole_;
    float r_;
};

}  // namespace bn3dlab
