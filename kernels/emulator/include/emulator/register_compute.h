// Arithmetic, casts, comparisons and masks on registers.
#pragma once
#include "register_types.h"

namespace AscendC::Reg {

namespace detail {

constexpr bool shifts(emu::Op op) { return op == emu::Op::ShiftLeft || op == emu::Op::ShiftRight; }

constexpr bool in_registers(emu::Op op, emu::Type type) {
    using emu::Op, emu::Type;
    if (op == Op::And || op == Op::Or || op == Op::Xor) return !emu::is_float(type);
    if (op != Op::Abs && op != Op::Neg && op != Op::Relu) return true;
    return type == Type::I32 || type == Type::F16 || type == Type::F32 ||
           (op != Op::Relu && (type == Type::I8 || type == Type::I16));
}

template <emu::Op op, class T, class R, auto mode>
constexpr emu::Operation operation() {
    constexpr emu::Type type = element<T, R>();
    static_assert(emu::supports(op, type) && in_registers(op, type),
                  "this instruction does not take this element type");
    if constexpr (std::is_pointer_v<decltype(mode)>) {
        using Algo = decltype(mode->algo);
        static_assert(op == (std::is_same_v<Algo, DivAlgo> ? emu::Op::Div : emu::Op::Sqrt),
                      "the mode is another instruction's");
        static_assert(mode->mrgMode == MaskMergeMode::ZEROING, "Div and Sqrt take only ZEROING");
        constexpr bool subnormals =
            mode->algo == Algo::PRECISION_0ULP_FTZ_FALSE || mode->algo == Algo::PRECISION_1ULP_FTZ_FALSE;
        static_assert(op == emu::Op::Div || subnormals || !mode->precisionMode,
                      "Sqrt's precisionMode alone is not emulated");
        constexpr bool plain = mode->algo == Algo::INTRINSIC || mode->algo == Algo::PRECISION_1ULP_FTZ_TRUE;
        return {op, type, false, mode->precisionMode || !plain, subnormals};
    } else {
        constexpr bool merges = op == emu::Op::Move || op == emu::Op::Add || op == emu::Op::Max || op == emu::Op::Min;
        static_assert(mode != MaskMergeMode::MERGING || merges, "this instruction takes only ZEROING");
        return {op, type, mode == MaskMergeMode::MERGING};
    }
}

template <class R, class S>
uint32_t scalar(S value) {
    return emu::bits_of(static_cast<typename R::ActualT>(value));
}

}  // namespace detail

template <class T, MaskPattern pattern = MaskPattern::ALL, const RegTrait& = RegTraitNumOne>
inline MaskReg CreateMask(BN3DLAB_SITE) {
    constexpr int value = static_cast<int>(pattern), lanes = emu::kVector / detail::size<T>();
    constexpr int count = value >= 0 ? value : value >= -2 ? lanes / (-2 * value) : lanes;
    return emu::make_mask(detail::size<T>(), count, value < -2 ? -value : 1, {"CreateMask", site});
}

template <class T, const RegTrait& = RegTraitNumOne>
inline MaskReg UpdateMask(uint32_t& remaining, BN3DLAB_SITE) {
    constexpr uint32_t lanes = emu::kVector / detail::size<T>();
    const uint32_t count = remaining < lanes ? remaining : lanes;
    remaining -= count;
    return emu::make_mask(detail::size<T>(), count, 1, {"UpdateMask", site});
}

#define BN3DLAB_BINARY(Name)                                                                                           \
    template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                                      \
    inline void Name(RegTensor<U>& dst, RegTensor<U>& a, RegTensor<U>& b, MaskReg& mask, BN3DLAB_SITE) {               \
        emu::compute(detail::operation<emu::Op::Name, T, RegTensor<U>, mode>(), dst, &a, &b, 0, &mask, {#Name, site}); \
    }
#define BN3DLAB_SCALAR(Name, op)                                                                                    \
    template <class T = DefaultType, class S, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                 \
    inline void Name(RegTensor<U>& dst, RegTensor<U>& a, S value, MaskReg& mask, BN3DLAB_SITE) {                    \
        static_assert(!detail::shifts(emu::Op::op) || std::is_same_v<S, int16_t>, #Name " takes an int16_t count"); \
        static_assert(mode == MaskMergeMode::ZEROING, #Name " takes only ZEROING");                                 \
        emu::compute(detail::operation<emu::Op::op, T, RegTensor<U>, mode>(), dst, &a, nullptr,                     \
                     detail::scalar<RegTensor<U>>(value), &mask, {#Name, site});                                    \
    }
#define BN3DLAB_UNARY(Name, op)                                                                           \
    template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                         \
    inline void Name(RegTensor<U>& dst, RegTensor<U>& a, MaskReg& mask, BN3DLAB_SITE) {                   \
        emu::compute(detail::operation<emu::Op::op, T, RegTensor<U>, mode>(), dst, &a, nullptr, 0, &mask, \
                     {#Name, site});                                                                      \
    }
#define BN3DLAB_LOGIC(Name, op)                                                           \
    inline void Name(MaskReg& dst, MaskReg& a, MaskReg& b, MaskReg& mask, BN3DLAB_SITE) { \
        emu::mask_logic(emu::Op::op, dst, a, b, mask, {#Name, site});                     \
    }
#define BN3DLAB_REDUCE(Name, type)                                                              \
    template <class T = DefaultType, class U>                                                   \
    inline void Name(RegTensor<U>& dst, RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) { \
        Reduce<ReduceType::type, T>(dst, src, mask, site);                                      \
    }

BN3DLAB_BINARY(Add)
BN3DLAB_BINARY(Sub) BN3DLAB_BINARY(Mul) BN3DLAB_BINARY(Div) BN3DLAB_BINARY(Max) BN3DLAB_BINARY(Min) BN3DLAB_BINARY(And)
    BN3DLAB_BINARY(Or) BN3DLAB_BINARY(Xor) BN3DLAB_BINARY(MulAddDst) BN3DLAB_BINARY(MulDstAdd) BN3DLAB_SCALAR(Adds, Add)
        BN3DLAB_SCALAR(Muls, Mul) BN3DLAB_SCALAR(Maxs, Max) BN3DLAB_SCALAR(Mins, Min) BN3DLAB_SCALAR(Axpy, MulAddDst)
            BN3DLAB_SCALAR(LeakyRelu, LeakyRelu) BN3DLAB_SCALAR(ShiftLefts, ShiftLeft)
                BN3DLAB_SCALAR(ShiftRights, ShiftRight) BN3DLAB_UNARY(Abs, Abs) BN3DLAB_UNARY(Neg, Neg)
                    BN3DLAB_UNARY(Relu, Relu) BN3DLAB_UNARY(Not, Not) BN3DLAB_UNARY(Sqrt, Sqrt) BN3DLAB_UNARY(Exp, Exp)
                        BN3DLAB_UNARY(Ln, Ln) BN3DLAB_UNARY(Log, Ln) BN3DLAB_LOGIC(And, And) BN3DLAB_LOGIC(Or, Or)
                            BN3DLAB_LOGIC(Xor, Xor) BN3DLAB_LOGIC(MaskAnd, And) BN3DLAB_LOGIC(MaskOr, Or)
                                BN3DLAB_LOGIC(MaskXor, Xor)

                                    inline void Not(MaskReg& dst, MaskReg& src, MaskReg& mask, BN3DLAB_SITE) {
    emu::mask_logic(emu::Op::Not, dst, src, src, mask, {"Not", site});
}
inline void MaskNot(MaskReg& dst, MaskReg& src, MaskReg& mask, BN3DLAB_SITE) { Not(dst, src, mask, site); }
inline void Move(MaskReg& dst, MaskReg& src, MaskReg& mask, BN3DLAB_SITE) { And(dst, src, src, mask, site); }
inline void Move(MaskReg& dst, MaskReg& src) { dst = src; }
inline void Select(MaskReg& dst, MaskReg& a, MaskReg& b, MaskReg& mask, BN3DLAB_SITE) {
    emu::mask_select(dst, a, b, mask, {"Select", site});
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::MERGING, class U>
inline void Move(RegTensor<U>& dst, RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    emu::compute(detail::operation<emu::Op::Move, T, RegTensor<U>, mode>(), dst, &src, nullptr, 0, &mask,
                 {"Move", site});
}

template <class T = DefaultType, class U>
inline void Move(RegTensor<U>& dst, RegTensor<U>& src, BN3DLAB_SITE) {
    emu::compute({emu::Op::Move, detail::element<T, RegTensor<U>>()}, dst, &src, nullptr, 0, nullptr, {"Move", site});
}

template <class T = DefaultType, class S, class U>
inline void Duplicate(RegTensor<U>& dst, S value, BN3DLAB_SITE) {
    emu::compute({emu::Op::Move, detail::element<T, RegTensor<U>>()}, dst, nullptr, nullptr,
                 detail::scalar<RegTensor<U>>(value), nullptr, {"Duplicate", site});
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class S, class U,
          std::enable_if_t<!std::is_base_of_v<emu::Register, S>, int> = 0>
inline void Duplicate(RegTensor<U>& dst, S value, MaskReg& mask, BN3DLAB_SITE) {
    emu::compute(detail::operation<emu::Op::Move, T, RegTensor<U>, mode>(), dst, nullptr, nullptr,
                 detail::scalar<RegTensor<U>>(value), &mask, {"Duplicate", site});
}

template <class T = DefaultType, HighLowPart part = HighLowPart::LOWEST, MaskMergeMode mode = MaskMergeMode::ZEROING,
          class U>
inline void Duplicate(RegTensor<U>& dst, RegTensor<U>& src, MaskReg& mask, BN3DLAB_SITE) {
    emu::broadcast(dst, src, part == HighLowPart::HIGHEST, mask, detail::size<U>(), mode == MaskMergeMode::MERGING,
                   {"Duplicate", site});
}

template <class T = DefaultType, IndexOrder order = IndexOrder::INCREASE_ORDER, class S, class U>
inline void Arange(RegTensor<U>& dst, S start, BN3DLAB_SITE) {
    static_assert(!std::is_unsigned_v<U> && !std::is_same_v<U, bfloat16_t>,
                  "Arange takes signed integers, half and float");
    emu::arange(detail::element<T, RegTensor<U>>(), dst, detail::scalar<RegTensor<U>>(start),
                order == IndexOrder::DECREASE_ORDER, {"Arange", site});
}

template <class T = DefaultType, class U>
inline void Interleave(RegTensor<U>& low, RegTensor<U>& high, RegTensor<U>& a, RegTensor<U>& b, BN3DLAB_SITE) {
    emu::interleave(low, high, a, b, detail::size<U>(), false, {"Interleave", site});
}

template <class T = DefaultType, class U>
inline void DeInterleave(RegTensor<U>& even, RegTensor<U>& odd, RegTensor<U>& a, RegTensor<U>& b, BN3DLAB_SITE) {
    emu::interleave(even, odd, a, b, detail::size<U>(), true, {"DeInterleave", site});
}

template <class T, class F, const CastTrait& trait, class U, class V>
inline void Cast(RegTensor<U>& dst, RegTensor<V>& src, MaskReg& mask, BN3DLAB_SITE) {
    constexpr emu::Type to = detail::element<T, RegTensor<U>>(), from = detail::element<F, RegTensor<V>>();
    constexpr int ratio = sizeof(U) > sizeof(V) ? sizeof(U) / sizeof(V) : sizeof(V) / sizeof(U);
    constexpr int part = ratio == 1 ? 0 : static_cast<int>(trait.layoutMode);
    constexpr bool rounds = trait.roundMode != RoundMode::UNKNOWN && trait.roundMode != RoundMode::CAST_NONE;
    static_assert(emu::converts(to, from), "Cast between these types is not emulated");
    static_assert(part >= 0 && part < ratio, "Cast between these widths needs another RegLayout");
    static_assert(rounds || (sizeof(U) > sizeof(V) && (emu::is_float(to) || !emu::is_float(from))),
                  "this Cast needs a RoundMode");
    emu::cast({to, from, rounds ? emu::Rounding(trait.roundMode) : emu::Rounding::None, part,
               trait.satMode == SatMode::SAT, trait.mrgMode == MaskMergeMode::MERGING},
              dst, src, mask, {"Cast", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class U>
inline void Compare(MaskReg& dst, RegTensor<U>& a, RegTensor<U>& b, MaskReg& mask, BN3DLAB_SITE) {
    emu::compare(emu::Relation(mode), detail::element<T, RegTensor<U>>(), dst, a, &b, 0, mask, {"Compare", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class U, class S>
inline void Compares(MaskReg& dst, RegTensor<U>& a, S value, MaskReg& mask, BN3DLAB_SITE) {
    emu::compare(emu::Relation(mode), detail::element<T, RegTensor<U>>(), dst, a, nullptr,
                 detail::scalar<RegTensor<U>>(value), mask, {"Compares", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class U, class S>
inline void CompareScalar(MaskReg& dst, RegTensor<U>& a, S value, MaskReg& mask, BN3DLAB_SITE) {
    Compares<T, mode>(dst, a, value, mask, site);
}

template <class T = DefaultType, class U>
inline void Select(RegTensor<U>& dst, RegTensor<U>& a, RegTensor<U>& b, MaskReg& mask, BN3DLAB_SITE) {
    emu::select(dst, a, b, mask, emu::size_of(detail::element<T, RegTensor<U>>()), {"Select", site});
}

template <ReduceType type = ReduceType::SUM, class T = DefaultType, class F = DefaultType,
          MaskMergeMode mode = MaskMergeMode::ZEROING, class U>
inline void Reduce(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    static_assert(mode == MaskMergeMode::ZEROING, "Reduce takes only ZEROING");
    static_assert(sizeof(U) == 4 || std::is_same_v<U, half>, "Reduce is emulated for half and 32-bit types");
    constexpr emu::Op op = type == ReduceType::SUM   ? emu::Op::Add
                           : type == ReduceType::MAX ? emu::Op::Max
                                                     : emu::Op::Min;
    emu::reduce(op, detail::element<T, RegTensor<U>>(), dst, src, mask, {"Reduce", site});
}
BN3DLAB_REDUCE(ReduceSum, SUM) BN3DLAB_REDUCE(ReduceMax, MAX) BN3DLAB_REDUCE(ReduceMin, MIN)

#undef BN3DLAB_BINARY
#undef BN3DLAB_SCALAR
#undef BN3DLAB_UNARY
#undef BN3DLAB_LOGIC
#undef BN3DLAB_REDUCE

}  // namespace AscendC::Reg
