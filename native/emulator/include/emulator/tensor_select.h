// Comparisons that write a bit for each element, and the calls that choose by such bits.
#pragma once
#include "repeats.h"

namespace AscendC {

enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

struct DropOutShapeInfo {
    DropOutShapeInfo() {}
    uint32_t firstAxis = 0, srcLastAxis = 0, maskLastAxis = 0;
};

namespace detail {

template <class T>
void compare(CMPMODE mode, const Operands& on, const T* scalar, const emu::Extent& extent, emu::Call call) {
    constexpr bool whole = std::is_same_v<T, int32_t>;
    static_assert(emu::kIs950<T> || whole || emu::supports(emu::Op::Sqrt, emu::type_of<T>()),
                  "the 910B compares half, float and int32_t");
    if (!emu::kIs950<T> && whole && mode != CMPMODE::EQ)
        emu::misuse("compares int32_t, which the 910B does only for EQ", call);
    emu::tensor_compare(emu::Relation(mode), emu::ordered<emu::type_of<T>()>(), on.dst.local, on.a,
                        scalar ? nullptr : &on.b, scalar ? emu::bits_of(*scalar) : 0, extent, call);
}

template <class Tensor>
void Comparison<Tensor>::into(const emu::Local& bits) const {
    compare<typename Tensor::PrimType>(mode, {{bits}, {a.view}, {b.tensor.view}}, nullptr, {a.GetSize()},
                                       {"Compare", b.where});
}

// In mode 0 every repeat takes the same bits.
template <class T>
void select(SELMODE mode, const Operands& on, const emu::Local& bits, const T* scalar, const emu::Extent& extent,
            emu::Call call) {
    if (!scalar && mode == SELMODE::VSEL_TENSOR_SCALAR_MODE)
        emu::misuse("has two tensors, and the SELMODE for a scalar", call);
    if (scalar && mode != SELMODE::VSEL_TENSOR_SCALAR_MODE)
        emu::misuse("has a scalar, and the SELMODE for two tensors", call);
    emu::tensor_select(emu::type_of<T>(), on.dst, bits, mode == SELMODE::VSEL_CMPMASK_SPR, &on.a,
                       scalar ? nullptr : &on.b, scalar ? emu::bits_of(*scalar) : 0, extent, call);
}

}  // namespace detail

template <class T, class U>
inline void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
                    uint32_t count, BN3DLAB_SITE) {
    detail::compare<T>(mode, {{dst.view}, {src0.view}, {src1.view}}, nullptr, {count}, {"Compare", site});
}

template <class T, class U, bool isSetMask = true>
inline void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
                    detail::Lanes mask, int64_t repeats, const BinaryRepeatParams& p, BN3DLAB_SITE) {
    const emu::Extent extent = mask.times<T>(repeats, isSetMask);
    detail::compare<T>(mode, detail::operands(dst.view, src0.view, src1.view, p, extent, {"Compare", site}), nullptr,
                       extent, {"Compare", site});
}

#define BN3DLAB_COMPARES(Name)                                                                                     \
    template <class T, class U>                                                                                    \
    inline void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, CMPMODE mode, \
                     uint32_t count, BN3DLAB_SITE) {                                                               \
        detail::compare(mode, {{dst.view}, {src.view}, {}}, &scalar, {count}, {#Name, site});                      \
    }                                                                                                              \
    template <class T, class U, bool isSetMask = true>                                                             \
    inline void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, CMPMODE mode, \
                     detail::Lanes mask, int64_t repeats, const UnaryRepeatParams& p, BN3DLAB_SITE) {              \
        const emu::Extent extent = mask.times<T>(repeats, isSetMask);                                              \
        detail::compare(mode, detail::operands(dst.view, src.view, p, extent, {#Name, site}), &scalar, extent,     \
                        {#Name, site});                                                                            \
    }                                                                                                              \
    static_assert(true)
BN3DLAB_COMPARES(Compares);
BN3DLAB_COMPARES(CompareScalar);
#undef BN3DLAB_COMPARES

template <class T, class U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
                   const LocalTensor<T>& src1, SELMODE mode, uint32_t count, BN3DLAB_SITE) {
    detail::select<T>(mode, {{dst.view}, {src0.view}, {src1.view}}, bits.view, nullptr, {count}, {"Select", site});
}

template <class T, class U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src,
                   detail::Scalar<T> scalar, SELMODE mode, uint32_t count, BN3DLAB_SITE) {
    detail::select(mode, {{dst.view}, {src.view}, {}}, bits.view, &scalar, {count}, {"Select", site});
}

template <class T, class U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, detail::Scalar<T> scalar,
                   const LocalTensor<T>& src, SELMODE mode, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has Select with the scalar first");
    const emu::Call call{"Select", site};
    if (mode != SELMODE::VSEL_TENSOR_SCALAR_MODE) emu::misuse("has a scalar, and the SELMODE for two tensors", call);
    const emu::Operand second{src.view};
    emu::tensor_select(emu::type_of<T>(), {dst.view}, bits.view, false, nullptr, &second, emu::bits_of(scalar), {count},
                       call);
}

template <class T, class U, bool isSetMask = true>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
                   const LocalTensor<T>& src1, SELMODE mode, detail::Lanes mask, int64_t repeats,
                   const BinaryRepeatParams& p, BN3DLAB_SITE) {
    const emu::Extent extent = mask.times<T>(repeats, isSetMask);
    detail::select<T>(mode, detail::operands(dst.view, src0.view, src1.view, p, extent, {"Select", site}), bits.view,
                      nullptr, extent, {"Select", site});
}

template <class T, class U, bool isSetMask = true>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src,
                   detail::Scalar<T> scalar, SELMODE mode, detail::Lanes mask, int64_t repeats,
                   const BinaryRepeatParams& p, BN3DLAB_SITE) {
    const emu::Extent extent = mask.times<T>(repeats, isSetMask);
    detail::select(mode, detail::operands(dst.view, src.view, {}, p, extent, {"Select", site}), bits.view, &scalar,
                   extent, {"Select", site});
}

namespace detail {

template <class T, uint32_t mode>
void drop_out(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& mask,
              const emu::Local* scratch, float keep, const DropOutShapeInfo& info, emu::Site site) {
    static_assert(mode == 0 || mode == 3,
                  "DropOut is emulated for a dense mask of bits: mode 3, or mode 0 where that means 3");
    static_assert(emu::is_float(emu::type_of<T>()) && emu::supports(emu::Op::Mul, emu::type_of<T>()),
                  "DropOut does not take this element type");
    if (scratch) emu::check_scratch(scratch->end - scratch->at, 2 * emu::kVector, true, {"DropOut", site});
    emu::tensor_dropout(emu::type_of<T>(), dst.view, src.view, mask.view, scratch, keep,
                        emu::bits_of(static_cast<T>(1 / keep)), int64_t{info.firstAxis} * info.srcLastAxis,
                        mode == 3 || info.srcLastAxis == 8 * info.maskLastAxis, {"DropOut", site});
}

}  // namespace detail

template <class T, bool isInitBitMode = false, uint32_t mode = 0>
inline void DropOut(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& mask,
                    float keepProb, const DropOutShapeInfo& info, BN3DLAB_SITE) {
    detail::drop_out<T, mode>(dst, src, mask, nullptr, keepProb, info, site);
}

template <class T, bool isInitBitMode = false, uint32_t mode = 0>
inline void DropOut(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& mask,
                    const LocalTensor<uint8_t>& scratch, float keepProb, const DropOutShapeInfo& info, BN3DLAB_SITE) {
    detail::drop_out<T, mode>(dst, src, mask, isInitBitMode ? nullptr : &scratch.view, keepProb, info, site);
}

}  // namespace AscendC
