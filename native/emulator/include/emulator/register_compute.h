// Arithmetic, casts, comparisons and masks on registers.
#pragma once
#include "register_types.h"

namespace AscendC::Reg {

namespace detail {

constexpr bool shifts(emu::Op op) { return op == emu::Op::ShiftLeft || op == emu::Op::ShiftRight; }

constexpr bool in_registers(emu::Op op, emu::Type type) {
    using emu::Op, emu::Type;

    if (op != Op::Abs && op != Op::Neg && op != Op::Relu) return true;
    return type == Type::I64 || type == Type::I32 || type == Type::F16 || type == Type::F32 ||
           (op != Op::Relu && (type == Type::I8 || type == Type::I16));
}

template <emu::Op op, class T, class R, auto mode>
constexpr emu::Operation operation() {
    constexpr emu::Type type = element<T, R>();
    static_assert(emu::supports(op, type) && in_registers(op, type),
                  "this instruction does not take this element type");
    if constexpr (std::is_pointer_v<decltype(mode)>) {
        using Algo = std::remove_const_t<decltype(mode->algo)>;
        static_assert((op == emu::Op::Div) == std::is_same_v<Algo, DivAlgo> &&
                          (op == emu::Op::Sqrt) == std::is_same_v<Algo, SqrtAlgo>,
                      "the mode is another instruction's");
        static_assert(mode->mrgMode == MaskMergeMode::ZEROING, "this instruction takes only ZEROING");
        emu::Operation result = AscendC::detail::with_algo(op, type, mode->algo);
        result.exact |= mode->precisionMode;
        return result;
    } else {
        constexpr bool merges = op == emu::Op::Move || op == emu::Op::Add || op == emu::Op::Max || op == emu::Op::Min;
        static_assert(mode != MaskMergeMode::MERGING || merges, "this instruction takes only ZEROING");
        return {op, type, mode == MaskMergeMode::MERGING};
    }
}

template <class R, class S>
uint64_t scalar(S value) {
    return emu::bits_of(static_cast<typename R::ActualT>(value));
}

// A pair of registers has a lane of 32 bits for each 64-bit element.
template <class T>
constexpr int lane_size(RegTrait trait) {
    return trait.REG_NUM == 2 && sizeof(T) == 8 ? 4 : size<T>();
}

}  // namespace detail

template <class T, MaskPattern pattern = MaskPattern::ALL, const RegTrait& trait = RegTraitNumOne>
inline MaskReg CreateMask(BN3DLAB_SITE) {
    constexpr int value = static_cast<int>(pattern), size = detail::lane_size<T>(trait), lanes = emu::kVector / size;
    constexpr int count = value >= 0 ? value : value >= -2 ? lanes / (-2 * value) : lanes;
    return emu::make_mask(size, count, value < -2 ? -value : 1, {"CreateMask", site});
}

template <class T, const RegTrait& trait = RegTraitNumOne>
inline MaskReg UpdateMask(uint32_t& remaining, BN3DLAB_SITE) {
    constexpr uint32_t size = detail::lane_size<T>(trait), lanes = emu::kVector / size;
    const uint32_t count = remaining < lanes ? remaining : lanes;
    remaining -= count;
    return emu::make_mask(size, count, 1, {"UpdateMask", site});
}

#define BN3DLAB_BINARY(Name, op)                                                                                     \
    template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                                    \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& a, const RegTensor<U>& b, const MaskReg& mask,           \
                     BN3DLAB_SITE) {                                                                                 \
        emu::compute(detail::operation<emu::Op::op, T, RegTensor<U>, mode>(), dst, &a, &b, 0, &mask, {#Name, site}); \
    }                                                                                                                \
    static_assert(true)
#define BN3DLAB_SCALAR(Name, op)                                                                                    \
    template <class T = DefaultType, class S, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                 \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& a, S value, const MaskReg& mask, BN3DLAB_SITE) {        \
        static_assert(!detail::shifts(emu::Op::op) || std::is_same_v<S, int16_t>, #Name " takes an int16_t count"); \
        static_assert(mode == MaskMergeMode::ZEROING, #Name " takes only ZEROING");                                 \
        emu::compute(detail::operation<emu::Op::op, T, RegTensor<U>, mode>(), dst, &a, nullptr,                     \
                     detail::scalar<RegTensor<U>>(value), &mask, {#Name, site});                                    \
    }                                                                                                               \
    static_assert(true)
#define BN3DLAB_UNARY(Name, op)                                                                           \
    template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                         \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& a, const MaskReg& mask, BN3DLAB_SITE) {       \
        emu::compute(detail::operation<emu::Op::op, T, RegTensor<U>, mode>(), dst, &a, nullptr, 0, &mask, \
                     {#Name, site});                                                                      \
    }                                                                                                     \
    static_assert(true)
#define BN3DLAB_SHIFT(Name)                                                                                        \
    template <class T = DefaultType, class S = DefaultType, class U, class V>                                      \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& a, const RegTensor<V>& by, const MaskReg& mask,        \
                     BN3DLAB_SITE) {                                                                               \
        static_assert(sizeof(U) == sizeof(V), #Name " takes counts as wide as the data");                          \
        emu::compute(detail::operation<emu::Op::Name, T, RegTensor<U>, MaskMergeMode::ZEROING>(), dst, &a, &by, 0, \
                     &mask, {#Name, site});                                                                        \
    }                                                                                                              \
    static_assert(true)
#define BN3DLAB_LOGIC(Name, op)                                                                             \
    inline void Name(MaskReg& dst, const MaskReg& a, const MaskReg& b, const MaskReg& mask, BN3DLAB_SITE) { \
        emu::mask_logic(emu::Op::op, dst, a, b, mask, {#Name, site});                                       \
    }                                                                                                       \
    static_assert(true)

BN3DLAB_BINARY(Add, Add);
BN3DLAB_BINARY(Sub, Sub);
BN3DLAB_BINARY(Mul, Mul);
BN3DLAB_BINARY(Div, Div);
BN3DLAB_BINARY(Max, Max);
BN3DLAB_BINARY(Min, Min);
BN3DLAB_BINARY(And, And);
BN3DLAB_BINARY(Or, Or);
BN3DLAB_BINARY(Xor, Xor);
BN3DLAB_BINARY(MulAddDst, MulAddDst);
BN3DLAB_BINARY(MulDstAdd, MulDstAdd);
BN3DLAB_BINARY(FusedMulDstAdd, MulDstAdd);
BN3DLAB_BINARY(Mula, MulAddDst);
BN3DLAB_BINARY(Prelu, LeakyRelu);
BN3DLAB_SCALAR(Adds, Add);
BN3DLAB_SCALAR(Muls, Mul);
BN3DLAB_SCALAR(Maxs, Max);
BN3DLAB_SCALAR(Mins, Min);
BN3DLAB_SCALAR(Axpy, MulAddDst);
BN3DLAB_SCALAR(LeakyRelu, LeakyRelu);
BN3DLAB_SCALAR(ShiftLefts, ShiftLeft);
BN3DLAB_SCALAR(ShiftRights, ShiftRight);
BN3DLAB_UNARY(Abs, Abs);
BN3DLAB_UNARY(Neg, Neg);
BN3DLAB_UNARY(Relu, Relu);
BN3DLAB_UNARY(Not, Not);
BN3DLAB_UNARY(Sqrt, Sqrt);
BN3DLAB_UNARY(Exp, Exp);
BN3DLAB_UNARY(Ln, Ln);
BN3DLAB_UNARY(Log2, Log2);
BN3DLAB_UNARY(Log10, Log10);
BN3DLAB_UNARY(Log, Ln);
BN3DLAB_SHIFT(ShiftLeft);
BN3DLAB_SHIFT(ShiftRight);
BN3DLAB_LOGIC(And, And);
BN3DLAB_LOGIC(Or, Or);
BN3DLAB_LOGIC(Xor, Xor);
BN3DLAB_LOGIC(MaskAnd, And);
BN3DLAB_LOGIC(MaskOr, Or);
BN3DLAB_LOGIC(MaskXor, Xor);

inline void Not(MaskReg& dst, MaskReg& src, const MaskReg& mask, BN3DLAB_SITE) {
    emu::mask_logic(emu::Op::Not, dst, src, src, mask, {"Not", site});
}
inline void MaskNot(MaskReg& dst, MaskReg& src, const MaskReg& mask, BN3DLAB_SITE) { Not(dst, src, mask, site); }
inline void Move(MaskReg& dst, MaskReg& src, const MaskReg& mask, BN3DLAB_SITE) { And(dst, src, src, mask, site); }
inline void Move(MaskReg& dst, MaskReg& src) { dst = src; }
inline void MaskMov(MaskReg& dst, MaskReg& src) { dst = src; }
inline void MaskSel(MaskReg& dst, MaskReg& a, MaskReg& b, const MaskReg& mask, BN3DLAB_SITE) {
    emu::mask_select(dst, a, b, mask, {"MaskSel", site});
}
inline void Select(MaskReg& dst, MaskReg& a, MaskReg& b, const MaskReg& mask, BN3DLAB_SITE) {
    emu::mask_select(dst, a, b, mask, {"Select", site});
}

#define BN3DLAB_MOVE(Name)                                                                                    \
    template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::MERGING, class U>                    \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {         \
        emu::compute(detail::operation<emu::Op::Move, T, RegTensor<U>, mode>(), dst, &src, nullptr, 0, &mask, \
                     {#Name, site});                                                                          \
    }                                                                                                         \
    template <class T = DefaultType, class U>                                                                 \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& src, BN3DLAB_SITE) {                              \
        emu::compute({emu::Op::Move, detail::element<T, RegTensor<U>>()}, dst, &src, nullptr, 0, nullptr,     \
                     {#Name, site});                                                                          \
    }                                                                                                         \
    static_assert(true)
BN3DLAB_MOVE(Move);
BN3DLAB_MOVE(Copy);

// The low and the high half of each product.
template <class T = DefaultType, class U>
inline void Mull(RegTensor<U>& low, RegTensor<U>& high, const RegTensor<U>& a, const RegTensor<U>& b,
                 const MaskReg& mask, BN3DLAB_SITE) {
    static_assert(std::is_integral_v<U> && sizeof(U) == 4, "Mull takes 32-bit integers");
    RegTensor<U> product;
    Mul<T>(product, a, b, mask, site);
    emu::compute({emu::Op::MulHigh, emu::type_of<U>()}, high, &a, &b, 0, &mask, {"Mull", site});
    low = product;
}

#define BN3DLAB_OF_DIFFERENCE(Name, Then)                                                                  \
    template <class T = DefaultType, class = DefaultType, class U>                                         \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& a, const RegTensor<U>& b, const MaskReg& mask, \
                     BN3DLAB_SITE) {                                                                       \
        Sub<T>(dst, a, b, mask, site);                                                                     \
        emu::fold_into_next();                                                                             \
        Then<T>(dst, dst, mask, site);                                                                     \
    }                                                                                                      \
    static_assert(true)
BN3DLAB_OF_DIFFERENCE(AbsSub, Abs);
BN3DLAB_OF_DIFFERENCE(ExpSub, Exp);
BN3DLAB_OF_DIFFERENCE(FusedExpSub, Exp);

template <class T = DefaultType, RoundMode rounding = RoundMode::CAST_NONE, MaskMergeMode mode = MaskMergeMode::ZEROING,
          class U>
inline void Truncate(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    constexpr emu::Type type = detail::element<T, RegTensor<U>>();
    static_assert(emu::is_float(type) && mode == MaskMergeMode::ZEROING, "Truncate takes floats, and only ZEROING");
    emu::cast({type, type, emu::Rounding(rounding)}, dst, src, mask, {"Truncate", site});
}

template <class T = DefaultType, class S, class = void, class U>
inline void Duplicate(RegTensor<U>& dst, S value, BN3DLAB_SITE) {
    emu::compute({emu::Op::Move, detail::element<T, RegTensor<U>>()}, dst, nullptr, nullptr,
                 detail::scalar<RegTensor<U>>(value), nullptr, {"Duplicate", site});
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class S, class U,
          std::enable_if_t<!std::is_base_of_v<emu::Register, S>, int> = 0>
inline void Duplicate(RegTensor<U>& dst, S value, const MaskReg& mask, BN3DLAB_SITE) {
    emu::compute(detail::operation<emu::Op::Move, T, RegTensor<U>, mode>(), dst, nullptr, nullptr,
                 detail::scalar<RegTensor<U>>(value), &mask, {"Duplicate", site});
}

template <class T = DefaultType, HighLowPart part = HighLowPart::LOWEST, MaskMergeMode mode = MaskMergeMode::ZEROING,
          class U>
inline void Duplicate(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    emu::broadcast(dst, src, part == HighLowPart::HIGHEST, mask, detail::size<U>(), mode == MaskMergeMode::MERGING,
                   {"Duplicate", site});
}

template <class T = DefaultType, IndexOrder order = IndexOrder::INCREASE_ORDER, class S, class U>
inline void Arange(RegTensor<U>& dst, S start, BN3DLAB_SITE) {
    static_assert(!std::is_unsigned_v<U> && !std::is_same_v<U, bfloat16_t>,
                  "Arange takes signed integers, half and float");
    emu::arange(emu::ordered<detail::element<T, RegTensor<U>>()>(), dst, detail::scalar<RegTensor<U>>(start),
                order == IndexOrder::DECREASE_ORDER, {"Arange", site});
}

template <class T, class F, const CastTrait& trait, class U, class V>
inline void Cast(RegTensor<U>& dst, const RegTensor<V>& src, const MaskReg& mask, BN3DLAB_SITE) {
    constexpr emu::Type to = detail::element<T, RegTensor<U>>(), from = detail::element<F, RegTensor<V>>();
    constexpr bool pairs = emu::is_nibble(to) || emu::is_nibble(from);  // a byte goes with a lane of two elements
    constexpr int ratio = pairs ? 4 : sizeof(U) > sizeof(V) ? sizeof(U) / sizeof(V) : sizeof(V) / sizeof(U);
    constexpr int part = ratio == 1 ? 0 : static_cast<int>(trait.layoutMode);
    constexpr bool rounds = trait.roundMode != RoundMode::UNKNOWN && trait.roundMode != RoundMode::CAST_NONE;
    constexpr bool listed = emu::converts(to, from) && to != from && to != emu::Type::F64 && from != emu::Type::F64 &&
                            !(to == emu::Type::F16 && from == emu::Type::I32);
    static_assert(!listed || (part >= 0 && part < ratio), "Cast between these widths needs another RegLayout");
    constexpr bool none_is_even = trait.roundMode == RoundMode::CAST_NONE &&
                                  ((to == emu::Type::F32 && from == emu::Type::I32) ||
                                   (to == emu::Type::F16 && (from == emu::Type::I16 || from == emu::Type::F32)) ||
                                   (from == emu::Type::F16 && sizeof(U) == 1));
    static_assert(!emu::is_minifloat(to) || !listed || emu::rounds_to_minifloat(to, emu::Rounding(trait.roundMode)),
                  "Cast to this type does not take this RoundMode");
    static_assert(rounds || none_is_even || !listed || to == emu::Type::E8M0 ||
                      !(emu::is_float(to) || emu::is_float(from)) || (sizeof(U) > sizeof(V) && emu::is_float(to)),
                  "this Cast needs a RoundMode");
    // The vendor's builds, and gives nothing. Kernels have it in branches that they do not take.
    if (!listed)
        return emu::misuse("has no instruction for these types, and leaves its destination as it was", {"Cast", site});
    emu::cast({to, from,
               rounds         ? emu::Rounding(trait.roundMode)
               : none_is_even ? emu::Rounding::Even
                              : emu::Rounding::None,
               part, trait.satMode == SatMode::SAT, trait.mrgMode == MaskMergeMode::MERGING},
              dst, src, mask, {"Cast", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class U>
inline void Compare(MaskReg& dst, const RegTensor<U>& a, const RegTensor<U>& b, const MaskReg& mask, BN3DLAB_SITE) {
    emu::compare(emu::Relation(mode), emu::ordered<detail::element<T, RegTensor<U>>()>(), dst, a, &b, 0, mask,
                 {"Compare", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class = void, class S, class U>
inline void Compares(MaskReg& dst, const RegTensor<U>& a, S value, const MaskReg& mask, BN3DLAB_SITE) {
    emu::compare(emu::Relation(mode), emu::ordered<detail::element<T, RegTensor<U>>()>(), dst, a, nullptr,
                 detail::scalar<RegTensor<U>>(value), mask, {"Compares", site});
}

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class = void, class S, class U>
inline void CompareScalar(MaskReg& dst, const RegTensor<U>& a, S value, const MaskReg& mask, BN3DLAB_SITE) {
    Compares<T, mode>(dst, a, value, mask, site);
}

template <class T = DefaultType, class U>
inline void Select(RegTensor<U>& dst, const RegTensor<U>& a, const RegTensor<U>& b, const MaskReg& mask, BN3DLAB_SITE) {
    emu::select(dst, a, b, mask, emu::size_of(detail::element<T, RegTensor<U>>()), {"Select", site});
}

#undef BN3DLAB_BINARY
#undef BN3DLAB_SCALAR
#undef BN3DLAB_UNARY
#undef BN3DLAB_LOGIC
#undef BN3DLAB_SHIFT
#undef BN3DLAB_MOVE
#undef BN3DLAB_OF_DIFFERENCE

}  // namespace AscendC::Reg
