// How a call on LocalTensors says which elements it takes: a count, or a mask, repeats and strides.
#pragma once
#include "arguments.h"
#include "tensor_abi.h"
#include "tensors.h"

namespace AscendC {

struct BinaryRepeatParams {
    constexpr BinaryRepeatParams() {}
    constexpr BinaryRepeatParams(detail::As<uint8_t> dstBlock, detail::As<uint8_t> src0Block,
                                 detail::As<uint8_t> src1Block, detail::As<uint8_t> dst, detail::As<uint8_t> src0,
                                 detail::As<uint8_t> src1)
        : dstBlkStride(dstBlock),
          src0BlkStride(src0Block),
          src1BlkStride(src1Block),
          dstRepStride(dst),
          src0RepStride(src0),
          src1RepStride(src1) {}
    detail::Field<uint8_t> dstBlkStride{1}, src0BlkStride{1}, src1BlkStride{1};
    detail::Field<uint8_t> dstRepStride{8}, src0RepStride{8}, src1RepStride{8};
    uint32_t blockNumber = 8;
    bool repeatStrideMode = false, strideSizeMode = false;
};

struct UnaryRepeatParams {
    constexpr UnaryRepeatParams() {}
    constexpr UnaryRepeatParams(detail::As<uint16_t> dstBlock, detail::As<uint16_t> srcBlock, detail::As<uint8_t> dst,
                                detail::As<uint8_t> src)
        : dstBlkStride(dstBlock), srcBlkStride(srcBlock), dstRepStride(dst), srcRepStride(src) {}
    detail::Field<uint16_t> dstBlkStride{1}, srcBlkStride{1};
    detail::Field<uint8_t> dstRepStride{8}, srcRepStride{8};
    uint32_t blockNumber = 8;
    bool repeatStrideMode = false, strideSizeMode = false;
};

struct CopyRepeatParams {
    constexpr CopyRepeatParams() {}
    constexpr CopyRepeatParams(detail::As<uint16_t> dstBlock, detail::As<uint16_t> srcBlock, detail::As<uint16_t> dst,
                               detail::As<uint16_t> src)
        : dstStride(dstBlock), srcStride(srcBlock), dstRepeatSize(dst), srcRepeatSize(src) {}
    detail::Field<uint16_t> dstStride{1}, srcStride{1}, dstRepeatSize{8}, srcRepeatSize{8};
};

struct BrcbRepeatParams {
    constexpr BrcbRepeatParams() {}
    constexpr BrcbRepeatParams(detail::As<uint16_t> block, detail::As<uint16_t> repeat)
        : dstBlkStride(block), dstRepStride(repeat) {}
    detail::Field<uint16_t> dstBlkStride{1}, dstRepStride{8};
};

namespace detail {

template <class T>
using Scalar = typename LocalTensor<T>::PrimType;

template <class T>
constexpr bool kIsLocal = false;
template <class T>
constexpr bool kIsLocal<LocalTensor<T>> = true;

// Either form of a mask: the number of leading lanes, or a bit for each lane.
struct Lanes {
    emu::Extent extent;
    template <class N, std::enable_if_t<std::is_convertible_v<N, double>, int> = 0>
    Lanes(N count) : extent{0, true, 0, {}, static_cast<uint64_t>(count)} {}
    Lanes(const uint64_t* bits) : extent{0, true, 0, {bits[0]}}, bits_(bits) {}

    // The vendor's parameter is 8 bits wide. Taking more lets the runtime report what would be cut off.
    // A mask of 32-bit elements may be an array of one word.
    template <class T>
    emu::Extent times(int64_t repeats, bool own_mask) {
        if (bits_ && sizeof(T) < 4) extent.lanes[1] = bits_[1];
        extent.repeats = repeats;
        extent.own_mask = own_mask;
        return extent;
    }

private:
    const uint64_t* bits_ = nullptr;
};

// On the 910B, a call with a count that does not set the mask ignores the count.
inline emu::Extent counted(int64_t count, bool own_mask) {
    return own_mask || emu::kIs950<> ? emu::Extent{count} : emu::Extent{0, true, 1, {}, 0, false};
}

struct Operands {
    emu::Operand dst, a, b;
};

// A repeat stride counts only if there is a second repeat, which in counter mode repeatTime does not tell.
inline bool repeats_again(const emu::Extent& extent) { return extent.repeats > 1; }

inline Operands operands(const emu::Local& dst, const emu::Local& a, const emu::Local& b, const BinaryRepeatParams& p,
                         const emu::Extent& extent, emu::Call call) {
    const bool again = repeats_again(extent);
    return {{dst, BN3DLAB_PARAM(p, dstBlkStride, true), BN3DLAB_PARAM(p, dstRepStride, again)},
            {a, BN3DLAB_PARAM(p, src0BlkStride, true), BN3DLAB_PARAM(p, src0RepStride, again)},
            {b, BN3DLAB_PARAM(p, src1BlkStride, true), BN3DLAB_PARAM(p, src1RepStride, again)}};
}

inline Operands operands(const emu::Local& dst, const emu::Local& a, const UnaryRepeatParams& p,
                         const emu::Extent& extent, emu::Call call) {
    const bool again = repeats_again(extent);
    return {{dst, BN3DLAB_PARAM(p, dstBlkStride, true), BN3DLAB_PARAM(p, dstRepStride, again)},
            {a, BN3DLAB_PARAM(p, srcBlkStride, true), BN3DLAB_PARAM(p, srcRepStride, again)},
            {}};
}

}  // namespace detail
}  // namespace AscendC

// An overload with exactly the vendor's parameters, for a kernel that takes the address of an API function.
// A call prefers the main one, which is more specialised and is told the caller's line.
#define BN3DLAB_CALLER emu::site_of(__builtin_return_address(0))
#define BN3DLAB_PLAIN(Name, arguments, ...)                                                         \
    template <class T = void, bool = true, class L, std::enable_if_t<detail::kIsLocal<L>, int> = 0> \
    __attribute__((noinline)) void Name(__VA_ARGS__) {                                              \
        Name arguments;                                                                             \
    }                                                                                               \
    static_assert(true)
