// Vector instructions on LocalTensors, by a count of elements or by a mask and repeats.
#pragma once
#include "tensor_abi.h"
#include "tensors.h"

namespace AscendC {

enum class SELMODE : uint8_t { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };

struct BinaryRepeatParams {
    BinaryRepeatParams() {}
    BinaryRepeatParams(uint8_t dstBlock, uint8_t src0Block, uint8_t src1Block, uint8_t dst, uint8_t src0, uint8_t src1)
        : dstBlkStride(dstBlock),
          src0BlkStride(src0Block),
          src1BlkStride(src1Block),
          dstRepStride(dst),
          src0RepStride(src0),
          src1RepStride(src1) {}
    uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
    uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct UnaryRepeatParams {
    UnaryRepeatParams() {}
    UnaryRepeatParams(uint16_t dstBlock, uint16_t srcBlock, uint8_t dst, uint8_t src)
        : dstBlkStride(dstBlock), srcBlkStride(srcBlock), dstRepStride(dst), srcRepStride(src) {}
    uint16_t dstBlkStride = 1, srcBlkStride = 1;
    uint8_t dstRepStride = 8, srcRepStride = 8;
};

struct BrcbRepeatParams {
    BrcbRepeatParams() {}
    BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}
    uint16_t dstBlkStride = 1, dstRepStride = 8;
};

struct DropOutShapeInfo {
    DropOutShapeInfo() {}
    uint32_t firstAxis = 0, srcLastAxis = 0, maskLastAxis = 0;
};

namespace detail {

// Either form of a mask: the number of leading lanes, or a bit for each lane.
struct Lanes {
    emu::Extent extent;
    template <class N, std::enable_if_t<std::is_integral_v<N>, int> = 0>
    Lanes(N count) : extent{0, true, 0, {}, static_cast<uint64_t>(count)} {}
    Lanes(const uint64_t* bits) : extent{0, true, 0, {bits[0], bits[1]}} {}
    // The vendor's parameter is 8 bits wide. Taking more lets the runtime report what would be cut off.
    emu::Extent times(int64_t repeats) {
        extent.repeats = repeats;
        return extent;
    }
};

template <class T>
using Scalar = typename LocalTensor<T>::PrimType;

template <emu::Op op, class T>
void compute(const emu::Operand& dst, const emu::Operand* a, const emu::Operand* b, T scalar, const emu::Extent& extent,
             emu::Call call) {
    static_assert(emu::supports(op, emu::type_of<T>()), "this instruction does not take this element type");
    emu::tensor_compute({op, emu::type_of<T>()}, dst, a, b, emu::bits_of(scalar), extent, call);
}

}  // namespace detail

#define BN3DLAB_BINARY(Name)                                                                                           \
    template <class T>                                                                                                 \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, int32_t count, \
                     BN3DLAB_SITE) {                                                                                   \
        const emu::Operand a{src0.view}, b{src1.view};                                                                 \
        detail::compute<emu::Op::Name>({dst.view}, &a, &b, T{}, {count}, {#Name, site});                               \
    }                                                                                                                  \
    template <class T>                                                                                                 \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,                \
                     detail::Lanes mask, int64_t repeats, const BinaryRepeatParams& p, BN3DLAB_SITE) {                 \
        const emu::Operand a{src0.view, p.src0BlkStride, p.src0RepStride},                                             \
            b{src1.view, p.src1BlkStride, p.src1RepStride};                                                            \
        detail::compute<emu::Op::Name>({dst.view, p.dstBlkStride, p.dstRepStride}, &a, &b, T{}, mask.times(repeats),   \
                                       {#Name, site});                                                                 \
    }

#define BN3DLAB_SCALAR(Name, op)                                                                                    \
    template <class T>                                                                                              \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, int32_t count, \
                     BN3DLAB_SITE) {                                                                                \
        const emu::Operand a{src.view};                                                                             \
        detail::compute<emu::Op::op>({dst.view}, &a, nullptr, scalar, {count}, {#Name, site});                      \
    }                                                                                                               \
    template <class T>                                                                                              \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar,                \
                     detail::Lanes mask, int64_t repeats, const UnaryRepeatParams& p, BN3DLAB_SITE) {               \
        const emu::Operand a{src.view, p.srcBlkStride, p.srcRepStride};                                             \
        detail::compute<emu::Op::op>({dst.view, p.dstBlkStride, p.dstRepStride}, &a, nullptr, scalar,               \
                                     mask.times(repeats), {#Name, site});                                           \
    }

#define BN3DLAB_UNARY(Name)                                                                                     \
    template <class T>                                                                                          \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, BN3DLAB_SITE) {       \
        const emu::Operand a{src.view};                                                                         \
        detail::compute<emu::Op::Name>({dst.view}, &a, nullptr, T{}, {count}, {#Name, site});                   \
    }                                                                                                           \
    template <class T>                                                                                          \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int64_t repeats, \
                     const UnaryRepeatParams& p, BN3DLAB_SITE) {                                                \
        const emu::Operand a{src.view, p.srcBlkStride, p.srcRepStride};                                         \
        detail::compute<emu::Op::Name>({dst.view, p.dstBlkStride, p.dstRepStride}, &a, nullptr, T{},            \
                                       mask.times(repeats), {#Name, site});                                     \
    }

BN3DLAB_BINARY(Add)
BN3DLAB_BINARY(Sub) BN3DLAB_BINARY(Mul) BN3DLAB_BINARY(Div) BN3DLAB_BINARY(Max) BN3DLAB_BINARY(Min) BN3DLAB_BINARY(And)
    BN3DLAB_BINARY(Or) BN3DLAB_BINARY(MulAddDst) BN3DLAB_SCALAR(Adds, Add) BN3DLAB_SCALAR(Muls, Mul)
        BN3DLAB_SCALAR(Maxs, Max) BN3DLAB_SCALAR(Mins, Min) BN3DLAB_SCALAR(Axpy, MulAddDst)
            BN3DLAB_SCALAR(LeakyRelu, LeakyRelu) BN3DLAB_SCALAR(ShiftLeft, ShiftLeft)
                BN3DLAB_SCALAR(ShiftRight, ShiftRight) BN3DLAB_UNARY(Abs) BN3DLAB_UNARY(Relu) BN3DLAB_UNARY(Not)
                    BN3DLAB_UNARY(Exp) BN3DLAB_UNARY(Ln) BN3DLAB_UNARY(Sqrt) BN3DLAB_UNARY(Rsqrt)
                        BN3DLAB_UNARY(Reciprocal)
#undef BN3DLAB_BINARY
#undef BN3DLAB_SCALAR
#undef BN3DLAB_UNARY

                            template <class T>
                            inline void Duplicate(const LocalTensor<T>& dst, detail::Scalar<T> scalar, int32_t count,
                                                  BN3DLAB_SITE) {
    detail::compute<emu::Op::Move>({dst.view}, nullptr, nullptr, scalar, {count}, {"Duplicate", site});
}

template <class T>
inline void Duplicate(const LocalTensor<T>& dst, detail::Scalar<T> scalar, detail::Lanes mask, int64_t repeats,
                      uint16_t blockStride, uint8_t repeatStride, BN3DLAB_SITE) {
    detail::compute<emu::Op::Move>({dst.view, blockStride, repeatStride}, nullptr, nullptr, scalar, mask.times(repeats),
                                   {"Duplicate", site});
}

template <class T, class U>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::converts(emu::type_of<T>(), emu::type_of<U>()), "Cast between these types is not emulated");
    emu::tensor_cast({emu::type_of<T>(), emu::type_of<U>(), emu::Rounding(mode)}, dst.view, src.view, count,
                     {"Cast", site});
}

template <class T>
inline void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int32_t repeats,
                           int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride, BN3DLAB_SITE) {
    static_assert(emu::supports(emu::Op::Sqrt, emu::type_of<T>()), "WholeReduceSum is emulated for half and float");
    emu::tensor_reduce_repeats(emu::Op::Add, emu::type_of<T>(), dst.view, dstRepStride,
                               {src.view, srcBlkStride, srcRepStride}, mask.times(repeats), {"WholeReduceSum", site});
}

// Fills a block with each element, eight to a repeat.
template <class T>
inline void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats, const BrcbRepeatParams& p,
                 BN3DLAB_SITE) {
    static_assert(emu::supports(emu::Op::Move, emu::type_of<T>()), "Brcb does not take this element type");
    emu::tensor_broadcast(sizeof(T), {dst.view, p.dstBlkStride, p.dstRepStride}, src.view, repeats, {"Brcb", site});
}

#define BN3DLAB_REDUCE(Name, op)                                                                                    \
    template <class T>                                                                                              \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,           \
                     int32_t count, BN3DLAB_SITE) {                                                                 \
        static_assert(emu::supports(emu::Op::Sqrt, emu::type_of<T>()), #Name " is emulated for half and float");    \
        emu::tensor_reduce(emu::Op::op, emu::type_of<T>(), dst.view, src.view, scratch.view, count, {#Name, site}); \
    }
BN3DLAB_REDUCE(ReduceSum, Add)
BN3DLAB_REDUCE(ReduceMax, Max) BN3DLAB_REDUCE(ReduceMin, Min)
#undef BN3DLAB_REDUCE

    template <class T, class U>
    inline void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
                        uint32_t count, BN3DLAB_SITE) {
    emu::tensor_compare(emu::Relation(mode), emu::type_of<T>(), dst.view, src0.view, &src1.view, 0, count,
                        {"Compare", site});
}

template <class T, class U>
inline void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, CMPMODE mode,
                     uint32_t count, BN3DLAB_SITE) {
    emu::tensor_compare(emu::Relation(mode), emu::type_of<T>(), dst.view, src.view, nullptr, emu::bits_of(scalar),
                        count, {"Compares", site});
}

template <class T, class U>
inline void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, CMPMODE mode,
                          uint32_t count, BN3DLAB_SITE) {
    Compares(dst, src, scalar, mode, count, site);
}

template <class T, class U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
                   const LocalTensor<T>& src1, SELMODE mode, uint32_t count, BN3DLAB_SITE) {
    if (mode != SELMODE::VSEL_TENSOR_TENSOR_MODE)
        emu::misuse("has two tensors, and the SELMODE for a scalar", {"Select", site});
    emu::tensor_select(emu::type_of<T>(), dst.view, bits.view, src0.view, &src1.view, 0, count, {"Select", site});
}

template <class T, class U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src,
                   detail::Scalar<T> scalar, SELMODE mode, uint32_t count, BN3DLAB_SITE) {
    if (mode != SELMODE::VSEL_TENSOR_SCALAR_MODE)
        emu::misuse("has a scalar, and the SELMODE for two tensors", {"Select", site});
    emu::tensor_select(emu::type_of<T>(), dst.view, bits.view, src.view, nullptr, emu::bits_of(scalar), count,
                       {"Select", site});
}

namespace detail {

template <class T, uint32_t mode>
void drop_out(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& mask,
              const emu::Local* scratch, float keep, const DropOutShapeInfo& info, emu::Site site) {
    static_assert(mode == 0 || mode == 3,
                  "DropOut is emulated for a dense mask of bits: mode 3, or mode 0 where that means 3");
    static_assert(emu::is_float(emu::type_of<T>()) && emu::supports(emu::Op::Mul, emu::type_of<T>()),
                  "DropOut does not take this element type");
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
