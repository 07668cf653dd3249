// Element-wise instructions on LocalTensors. Each is a row: its name, its operation and the type of its modes.
#pragma once
#include "composite.h"
#include "precision.h"
#include "repeats.h"

namespace AscendC {

namespace detail {

enum class ThenRelu { INTRINSIC };
enum Sources { kNeither, kFirst, kSecond, kBoth };  // the operands that are tensors

template <emu::Op op, Sources sources, class T, class Algo = NoAlgo>
void compute(const Operands& on, T scalar, const emu::Extent& extent, emu::Call call, Algo algo = {}) {
    static_assert(emu::supports(op, emu::type_of<T>()), "this instruction does not take this element type");
    emu::Operation operation{op, emu::type_of<T>()};
    if constexpr (std::is_same_v<Algo, ThenRelu>) {
        operation.rectified = true;
    } else {
        operation = with_algo(op, operation.type, algo);
    }
    emu::tensor_compute(operation, on.dst, sources & kFirst ? &on.a : nullptr, sources & kSecond ? &on.b : nullptr,
                        emu::bits_of(scalar), extent, call);
}

template <emu::Op op, class Tensor>
void Expression<op, Tensor>::into(const Tensor& dst) const {
    compute<op, kBoth>({{dst.view}, {a.view}, {b.tensor.view}}, typename Tensor::PrimType{}, {dst.GetSize()},
                       {name, b.where});
}

// A parameter that is taken by value is deduced as a reference only when the function's address is taken.
template <class Params>
constexpr bool kOnlyByAddress = std::is_reference_v<Params>;

}  // namespace detail

#define BN3DLAB_CONFIG(Algo) const detail::Config<Algo>& config = detail::kDefaultConfig<Algo>

#define BN3DLAB_BINARY(Name, op, Algo)                                                                               \
    template <class T, BN3DLAB_CONFIG(Algo)>                                                                         \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,              \
                     const int32_t& count, BN3DLAB_SITE) {                                                           \
        detail::compute<emu::Op::op, detail::kBoth>({{dst.view}, {src0.view}, {src1.view}}, T{}, {count},            \
                                                    {#Name, site}, config.algo);                                     \
    }                                                                                                                \
    template <class T, bool isSetMask = true, BN3DLAB_CONFIG(Algo)>                                                  \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,              \
                     detail::Lanes mask, int64_t repeats, const BinaryRepeatParams& p, BN3DLAB_SITE) {               \
        const emu::Extent extent = mask.times<T>(repeats, isSetMask);                                                \
        detail::compute<emu::Op::op, detail::kBoth>(                                                                 \
            detail::operands(dst.view, src0.view, src1.view, p, extent, {#Name, site}), T{}, extent, {#Name, site},  \
            config.algo);                                                                                            \
    }                                                                                                                \
    BN3DLAB_PLAIN(Name, (dst, a, b, count, BN3DLAB_CALLER), const L& dst, const L& a, const L& b,                    \
                  const int32_t& count);                                                                             \
    template <class T, bool isSetMask = true, class Mask, class Repeats, class Params,                               \
              std::enable_if_t<detail::kOnlyByAddress<Params>, int> = 0>                                             \
    __attribute__((noinline)) void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, \
                                        Mask mask, Repeats repeats, Params p) {                                      \
        Name<T, isSetMask>(dst, a, b, mask, repeats, p, BN3DLAB_CALLER);                                             \
    }                                                                                                                \
    static_assert(true)

#define BN3DLAB_SCALAR(Name, op)                                                                                       \
    template <class T, bool isSetMask = true>                                                                          \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const detail::Scalar<T>& scalar,            \
                     const int32_t& count, BN3DLAB_SITE) {                                                             \
        detail::compute<emu::Op::op, detail::kFirst>({{dst.view}, {src.view}, {}}, scalar,                             \
                                                     detail::counted(count, isSetMask), {#Name, site});                \
    }                                                                                                                  \
    template <class T, bool isSetMask = true>                                                                          \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar,                   \
                     detail::Lanes mask, int64_t repeats, const UnaryRepeatParams& p, BN3DLAB_SITE) {                  \
        const emu::Extent extent = mask.times<T>(repeats, isSetMask);                                                  \
        detail::compute<emu::Op::op, detail::kFirst>(detail::operands(dst.view, src.view, p, extent, {#Name, site}),   \
                                                     scalar, extent, {#Name, site});                                   \
    }                                                                                                                  \
    template <class T>                                                                                                 \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& first, int32_t count, \
                     BN3DLAB_SITE) {                                                                                   \
        static_assert(emu::kIs950<T>, "only Ascend 950 takes the scalar from a tensor");                               \
        const bool has_value = detail::Composite(#Name, site).reads(first, 1, sizeof(T)).emit(1, sizeof(T));           \
        Name(dst, src, has_value ? detail::element(first, 0).value : T{}, count, site);                                \
    }                                                                                                                  \
    BN3DLAB_PLAIN(Name, (dst, a, b, count, BN3DLAB_CALLER), const L& dst, const L& a, const typename L::PrimType& b,   \
                  const int32_t& count)

#define BN3DLAB_SCALAR_FIRST(Name, op)                                                                               \
    template <class T>                                                                                               \
    inline void Name(const LocalTensor<T>& dst, detail::Scalar<T> scalar, const LocalTensor<T>& src, int32_t count,  \
                     BN3DLAB_SITE) {                                                                                 \
        detail::compute<emu::Op::op, detail::kSecond>({{dst.view}, {}, {src.view}}, scalar, {count}, {#Name, site}); \
    }                                                                                                                \
    static_assert(true)

#define BN3DLAB_UNARY(Name, Algo)                                                                                      \
    template <class T, BN3DLAB_CONFIG(Algo)>                                                                           \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count, BN3DLAB_SITE) {       \
        detail::compute<emu::Op::Name, detail::kFirst>({{dst.view}, {src.view}, {}}, T{}, {count}, {#Name, site},      \
                                                       config.algo);                                                   \
    }                                                                                                                  \
    template <class T, bool isSetMask = true, BN3DLAB_CONFIG(Algo)>                                                    \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int64_t repeats,        \
                     const UnaryRepeatParams& p, BN3DLAB_SITE) {                                                       \
        const emu::Extent extent = mask.times<T>(repeats, isSetMask);                                                  \
        detail::compute<emu::Op::Name, detail::kFirst>(detail::operands(dst.view, src.view, p, extent, {#Name, site}), \
                                                       T{}, extent, {#Name, site}, config.algo);                       \
    }                                                                                                                  \
    BN3DLAB_PLAIN(Name, (dst, a, count, BN3DLAB_CALLER), const L& dst, const L& a, const int32_t& count)

BN3DLAB_BINARY(Add, Add, detail::NoAlgo);
BN3DLAB_BINARY(Sub, Sub, detail::NoAlgo);
BN3DLAB_BINARY(Mul, Mul, detail::NoAlgo);
BN3DLAB_BINARY(Div, Div, DivAlgo);
BN3DLAB_BINARY(Max, Max, detail::NoAlgo);
BN3DLAB_BINARY(Min, Min, detail::NoAlgo);
BN3DLAB_BINARY(And, And, detail::NoAlgo);
BN3DLAB_BINARY(Or, Or, detail::NoAlgo);
BN3DLAB_BINARY(FusedMulAdd, MulDstAdd, detail::NoAlgo);
BN3DLAB_BINARY(MulAddDst, MulAddDst, detail::NoAlgo);
BN3DLAB_BINARY(AddRelu, Add, detail::ThenRelu);
BN3DLAB_BINARY(SubRelu, Sub, detail::ThenRelu);
BN3DLAB_BINARY(MulAddRelu, MulDstAdd, detail::ThenRelu);
BN3DLAB_BINARY(FusedMulAddRelu, MulDstAdd, detail::ThenRelu);
BN3DLAB_SCALAR(Adds, Add);
BN3DLAB_SCALAR(Muls, Mul);
BN3DLAB_SCALAR(Maxs, Max);
BN3DLAB_SCALAR(Mins, Min);
BN3DLAB_SCALAR(Axpy, MulAddDst);
BN3DLAB_SCALAR(LeakyRelu, LeakyRelu);
BN3DLAB_SCALAR(ShiftLeft, ShiftLeft);
BN3DLAB_SCALAR(ShiftRight, ShiftRight);
BN3DLAB_UNARY(Abs, detail::NoAlgo);
BN3DLAB_UNARY(Relu, detail::NoAlgo);
BN3DLAB_UNARY(Not, detail::NoAlgo);
BN3DLAB_UNARY(Exp, ExpAlgo);
BN3DLAB_UNARY(Ln, LnAlgo);
BN3DLAB_UNARY(Sqrt, SqrtAlgo);
BN3DLAB_UNARY(Rsqrt, RsqrtAlgo);
BN3DLAB_UNARY(Reciprocal, ReciprocalAlgo);
#if __NPU_ARCH__ == 3510
BN3DLAB_SCALAR(Subs, Sub);
BN3DLAB_SCALAR(Divs, Div);
BN3DLAB_SCALAR(Ands, And);
BN3DLAB_SCALAR(Ors, Or);
BN3DLAB_SCALAR_FIRST(Adds, Add);
BN3DLAB_SCALAR_FIRST(Muls, Mul);
BN3DLAB_SCALAR_FIRST(Maxs, Max);
BN3DLAB_SCALAR_FIRST(Mins, Min);
BN3DLAB_SCALAR_FIRST(Ands, And);
BN3DLAB_SCALAR_FIRST(Ors, Or);
BN3DLAB_SCALAR_FIRST(Subs, Sub);
BN3DLAB_SCALAR_FIRST(Divs, Div);
BN3DLAB_UNARY(Neg, detail::NoAlgo);
#endif
#undef BN3DLAB_CONFIG
#undef BN3DLAB_BINARY
#undef BN3DLAB_SCALAR
#undef BN3DLAB_SCALAR_FIRST
#undef BN3DLAB_UNARY

// The vendor's forms of these two name the types of the destination and of the sources apart.
template <class T, class U, std::enable_if_t<std::is_same_v<T, U>, int> = 0>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<std::remove_const_t<U>>& src, detail::Scalar<U> scalar,
                 int32_t count, BN3DLAB_SITE) {
    Axpy(dst, src, scalar, count, site);
}

template <class T, class U, std::enable_if_t<std::is_same_v<T, float> && std::is_same_v<U, half>, int> = 0>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, detail::Scalar<U> scalar, int32_t count,
                 BN3DLAB_SITE) {
    detail::Composite call("Axpy", site);
    if (!call.reads(src, count).reads(dst, count).writes(dst, count).emit(1, count * sizeof(T))) return;
    for (int32_t i = 0; i < count; ++i)
        detail::put(dst, i, detail::real(src, i) * detail::real(scalar) + detail::real(dst, i));
}

template <class T, class U, std::enable_if_t<std::is_same_v<T, U>, int> = 0>
inline void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<std::remove_const_t<U>>& src0,
                      const LocalTensor<T>& src1, int32_t count, BN3DLAB_SITE) {
    MulAddDst(dst, src0, src1, count, site);
}

template <class T>
inline void Duplicate(const LocalTensor<T>& dst, detail::Scalar<T> scalar, int32_t count, BN3DLAB_SITE) {
    detail::compute<emu::Op::Move, detail::kNeither>({{dst.view}, {}, {}}, scalar, {count}, {"Duplicate", site});
}

// Repeats the source's first element.
template <class T>
inline void Duplicate(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has Duplicate from a tensor");
    if (!detail::Composite("Duplicate", site).reads(src, 1, sizeof(T)).writes(dst, count).emit(1, count * sizeof(T)))
        return;
    const detail::Element<T> first = detail::element(src, 0);
    for (int32_t i = 0; i < count; ++i) detail::put(dst, i, first);
}

template <class T, bool isSetMask = true>
inline void Duplicate(const LocalTensor<T>& dst, detail::Scalar<T> scalar, detail::Lanes mask, int64_t repeats,
                      detail::Given blockStride, detail::Given repeatStride, BN3DLAB_SITE) {
    const emu::Extent extent = mask.times<T>(repeats, isSetMask);
    detail::compute<emu::Op::Move, detail::kNeither>(
        detail::operands(dst.view, {}, {blockStride, 1, repeatStride, 8}, extent, {"Duplicate", site}), scalar, extent,
        {"Duplicate", site});
}

template <class T, bool isSetMask = true>
inline void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int64_t repeats,
                 const CopyRepeatParams& p, BN3DLAB_SITE) {
    const emu::Call call{"Copy", site};
    if (repeats > 1)
        emu::within("a repeat stride of", p.dstRepeatSize > p.srcRepeatSize ? p.dstRepeatSize : p.srcRepeatSize, 0,
                    4095, call);
    static_assert(emu::supports(emu::Op::Move, emu::type_of<T>()), "Copy does not take this element type");
    emu::tensor_copy(emu::type_of<T>(),
                     {dst.view, BN3DLAB_PARAM(p, dstStride, true), BN3DLAB_PARAM(p, dstRepeatSize, repeats > 1)},
                     {src.view, BN3DLAB_PARAM(p, srcStride, true), BN3DLAB_PARAM(p, srcRepeatSize, repeats > 1)},
                     mask.times<T>(repeats, isSetMask), call);
}

template <class T, bool isSetMask = true>
inline void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has Copy with a count");
    detail::compute<emu::Op::Move, detail::kFirst>({{dst.view}, {src.view}, {}}, T{}, {count}, {"Copy", site});
}

template <class T>
inline void CreateVecIndex(const LocalTensor<T>& dst, detail::Scalar<T> first, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::supports(emu::Op::Add, emu::type_of<T>()), "CreateVecIndex does not take this element type");
    emu::tensor_index(emu::type_of<T>(), {dst.view}, emu::bits_of(first), {count}, {"CreateVecIndex", site});
}

namespace detail {

template <class T, class U>
emu::Conversion conversion(RoundMode mode, emu::Site site) {
    constexpr bool converts = emu::converts(emu::type_of<T>(), emu::type_of<U>());
    // The 950's kernels have casts of integers that it lacks, in branches that those types never take.
    static_assert(converts || (emu::kIs950<> && std::is_integral_v<T>),
                  "Cast between these types is not emulated, or not on this chip");
    if (!converts) emu::trap("is between types that the chip does not convert", {"Cast", site});
    return {emu::type_of<T>(), emu::type_of<U>(), emu::Rounding(mode)};
}

}  // namespace detail

template <class T, class U>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count, BN3DLAB_SITE) {
    if constexpr (emu::is_complex(emu::type_of<T>()) && emu::is_complex(emu::type_of<U>())) {
        Cast(dst.template ReinterpretCast<typename T::EleType>(), src.template ReinterpretCast<typename U::EleType>(),
             mode, 2 * count, site);
    } else {
        emu::tensor_cast(detail::conversion<T, U>(mode, site), {dst.view}, {src.view}, {count}, {"Cast", site});
    }
}

// The mask counts the elements of the wider type.
template <class T, class U, bool isSetMask = true>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, detail::Lanes mask,
                 int64_t repeats, const UnaryRepeatParams& p, BN3DLAB_SITE) {
    const emu::Extent extent = mask.times<std::conditional_t<(sizeof(T) > sizeof(U)), T, U>>(repeats, isSetMask);
    const detail::Operands on = detail::operands(dst.view, src.view, p, extent, {"Cast", site});
    emu::tensor_cast(detail::conversion<T, U>(mode, site), on.dst, on.a, extent, {"Cast", site});
}

template <class T, RoundMode mode>
inline void Truncate(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T> && emu::is_float(emu::type_of<T>()), "only Ascend 950 has Truncate, and for floats");
    emu::tensor_cast({emu::type_of<T>(), emu::type_of<T>(), emu::Rounding(mode)}, {dst.view}, {src.view}, {count},
                     {"Truncate", site});
}

// Fills a block with each element, eight to a repeat.
template <class T>
inline void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats, const BrcbRepeatParams& p,
                 BN3DLAB_SITE) {
    static_assert(emu::supports(emu::Op::Move, emu::type_of<T>()), "Brcb does not take this element type");
    const emu::Call call{"Brcb", site};
    emu::tensor_broadcast(sizeof(T),
                          {dst.view, BN3DLAB_PARAM(p, dstBlkStride, true), BN3DLAB_PARAM(p, dstRepStride, repeats > 1)},
                          src.view, repeats, call);
}

}  // namespace AscendC
