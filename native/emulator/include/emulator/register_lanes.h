// Register instructions that move data between lanes: reductions, packing and interleaving.
#pragma once
#include "register_types.h"

namespace AscendC {

// The bytes that unaligned stores have written after Squeeze.
template <SpecialPurposeReg>
inline int64_t GetSpr() {
    return emu::locals().squeezed_stored;
}
template <SpecialPurposeReg>
inline void ClearSpr() {
    emu::locals().squeezed_stored = 0;
}

namespace Reg {

using AscendC::ClearSpr;
using AscendC::GetSpr;

namespace detail {

// `bytes` of the source give one result.
template <ReduceType type, class T, MaskMergeMode mode, class U>
void reduce(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, int bytes, emu::Call call) {
    static_assert(mode == MaskMergeMode::ZEROING, "a reduction takes only ZEROING");
    static_assert(
        sizeof(U) >= 4 || std::is_same_v<U, half> ||
            (sizeof(U) == 2 && std::is_integral_v<U> && type != ReduceType::SUM),
        "a reduction is emulated for half and for types of 32 bits or more, and MAX and MIN for 16-bit integers");
    emu::reduce(AscendC::detail::operation_of(type), element<T, RegTensor<U>>(), bytes / sizeof(U), dst, src, mask,
                call);
}

}  // namespace detail

#define BN3DLAB_REDUCE(Name, type, bytes, ...)                                                        \
    template <__VA_ARGS__, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                      \
    inline void Name(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) { \
        detail::reduce<type, T, mode>(dst, src, mask, bytes, {#Name, site});                          \
    }                                                                                                 \
    static_assert(true)
BN3DLAB_REDUCE(Reduce, type, emu::kVector, ReduceType type = ReduceType::SUM, class T = DefaultType,
               class = DefaultType);
BN3DLAB_REDUCE(ReduceDataBlock, type, emu::kBlock, ReduceType type = ReduceType::SUM, class T = DefaultType);
BN3DLAB_REDUCE(PairReduceElem, ReduceType::SUM, 2 * sizeof(U), PairReduce = PairReduce::SUM, class T = DefaultType);
BN3DLAB_REDUCE(PairReduceSum, ReduceType::SUM, 2 * sizeof(U), class T = DefaultType);
BN3DLAB_REDUCE(ReduceSum, ReduceType::SUM, emu::kVector, class T = DefaultType, class = DefaultType);
BN3DLAB_REDUCE(ReduceMax, ReduceType::MAX, emu::kVector, class T = DefaultType);
BN3DLAB_REDUCE(ReduceMin, ReduceType::MIN, emu::kVector, class T = DefaultType);
BN3DLAB_REDUCE(ReduceSumWithDataBlock, ReduceType::SUM, emu::kBlock, class T = DefaultType);
BN3DLAB_REDUCE(ReduceMaxWithDataBlock, ReduceType::MAX, emu::kBlock, class T = DefaultType);
BN3DLAB_REDUCE(ReduceMinWithDataBlock, ReduceType::MIN, emu::kBlock, class T = DefaultType);
#undef BN3DLAB_REDUCE

template <class T = DefaultType, class U>
inline void Interleave(RegTensor<U>& low, RegTensor<U>& high, const RegTensor<U>& a, const RegTensor<U>& b,
                       BN3DLAB_SITE) {
    emu::interleave(low, high, a, b, detail::size<U>(), false, {"Interleave", site});
}

template <class T = DefaultType, class U>
inline void DeInterleave(RegTensor<U>& even, RegTensor<U>& odd, const RegTensor<U>& a, const RegTensor<U>& b,
                         BN3DLAB_SITE) {
    emu::interleave(even, odd, a, b, detail::size<U>(), true, {"DeInterleave", site});
}

template <class T = DefaultType, class F = DefaultType, HighLowPart part = HighLowPart::LOWEST, class U, class V>
inline void Pack(RegTensor<U>& dst, const RegTensor<V>& src, BN3DLAB_SITE) {
    static_assert(std::is_unsigned_v<U> && std::is_integral_v<V> && sizeof(V) == 2 * sizeof(U),
                  "Pack takes integers to unsigned ones of half the width");
    emu::pack_lanes(dst, src, sizeof(U), part == HighLowPart::HIGHEST, {"Pack", site});
}

template <class T = DefaultType, class F = DefaultType, HighLowPart part = HighLowPart::LOWEST, class U, class V>
inline void UnPack(RegTensor<U>& dst, const RegTensor<V>& src, BN3DLAB_SITE) {
    static_assert(std::is_integral_v<U> && std::is_integral_v<V> && sizeof(U) == 2 * sizeof(V),
                  "UnPack takes integers to those of twice the width");
    emu::unpack_lanes(dst, src, emu::type_of<V>(), emu::type_of<U>(), part == HighLowPart::HIGHEST, {"UnPack", site});
}

template <class T = DefaultType, class F = DefaultType, class U, class I>
inline void Gather(RegTensor<U>& dst, const RegTensor<U>& src, const RegTensor<I>& index, BN3DLAB_SITE) {
    static_assert(sizeof(I) == sizeof(U) && std::is_unsigned_v<I>,
                  "Gather takes an unsigned index as wide as the data");
    emu::permute(dst, src, index, detail::size<U>(), {"Gather", site});
}

template <class T = DefaultType, GatherMaskMode mode = GatherMaskMode::NO_STORE_REG, class U>
inline void Squeeze(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    emu::squeeze(dst, src, mask, detail::size<U>(), mode == GatherMaskMode::STORE_REG, {"Squeeze", site});
}

template <class T = DefaultType, GatherMaskMode mode = GatherMaskMode::NO_STORE_REG, class U>
inline void GatherMask(RegTensor<U>& dst, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    Squeeze<T, mode>(dst, src, mask, site);
}

// For masks, each with or without "Mask" before its name.
#define BN3DLAB_HALVES(Name, undo)                                                   \
    template <HighLowPart part = HighLowPart::LOWEST>                                \
    inline void Name(MaskReg& dst, const MaskReg& src, BN3DLAB_SITE) {               \
        emu::pack_mask(dst, src, part == HighLowPart::HIGHEST, undo, {#Name, site}); \
    }                                                                                \
    static_assert(true)
#define BN3DLAB_PAIRS(Name, undo)                                                                     \
    template <class T>                                                                                \
    inline void Name(MaskReg& low, MaskReg& high, const MaskReg& a, const MaskReg& b, BN3DLAB_SITE) { \
        emu::interleave(low, high, a, b, sizeof(T), undo, {#Name, site});                             \
    }                                                                                                 \
    static_assert(true)
#define BN3DLAB_TWICE(Form, Name, undo) \
    Form(Name, undo);                   \
    Form(Mask##Name, undo)
BN3DLAB_TWICE(BN3DLAB_HALVES, Pack, false);
BN3DLAB_TWICE(BN3DLAB_HALVES, UnPack, true);
BN3DLAB_TWICE(BN3DLAB_PAIRS, Interleave, false);
BN3DLAB_TWICE(BN3DLAB_PAIRS, DeInterleave, true);
#undef BN3DLAB_HALVES
#undef BN3DLAB_PAIRS
#undef BN3DLAB_TWICE

// The sum of 16-bit integers has 32 bits.
template <ReduceType type = ReduceType::SUM, class = DefaultType, class = DefaultType, class U, class V,
          std::enable_if_t<std::is_integral_v<V> && sizeof(V) == 2 && sizeof(U) == 4, int> = 0>
inline void Reduce(RegTensor<U>& dst, const RegTensor<V>& src, const MaskReg& mask, BN3DLAB_SITE) {
    static_assert(type == ReduceType::SUM, "only a sum is wider than its source");
    RegTensor<U> low, high;
    MaskReg low_lanes, high_lanes;
    UnPack<U, V, HighLowPart::LOWEST>(low, src, site), UnPack<HighLowPart::LOWEST>(low_lanes, mask, site);
    UnPack<U, V, HighLowPart::HIGHEST>(high, src, site), UnPack<HighLowPart::HIGHEST>(high_lanes, mask, site);
    Reduce(low, low, low_lanes, site), Reduce(high, high, high_lanes, site);
    emu::compute({emu::Op::Add, emu::type_of<U>()}, dst, &low, &high, 0, nullptr, {"Reduce", site});
}

template <class = DefaultType, class = DefaultType, class U, class V, std::enable_if_t<sizeof(U) != sizeof(V), int> = 0>
inline void ReduceSum(RegTensor<U>& dst, const RegTensor<V>& src, const MaskReg& mask, BN3DLAB_SITE) {
    Reduce(dst, src, mask, site);
}

enum class HistogramsBinType { BIN0, BIN1 };
enum class HistogramsType { FREQUENCY, ACCUMULATE };

template <class T, class U, HistogramsBinType bins, HistogramsType type>
inline void Histograms(RegTensor<uint16_t>& dst, const RegTensor<uint8_t>& src, const MaskReg& mask, BN3DLAB_SITE) {
    emu::histogram(dst, src, mask, 128 * int(bins), type == HistogramsType::ACCUMULATE, {"Histograms", site});
}

}  // namespace Reg
}  // namespace AscendC
