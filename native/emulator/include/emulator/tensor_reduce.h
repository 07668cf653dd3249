// Reductions of LocalTensors: of each repeat, block or pair, and of all the elements.
#pragma once
#include "repeats.h"

namespace AscendC {

enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

namespace detail {

// `bytes` of the source give one result.
template <ReduceType kind, class T>
emu::Reduction reduction(int bytes, ReduceOrder order) {
    constexpr emu::Type type = emu::ordered<emu::type_of<T>()>();
    static_assert(type == emu::Type::F16 || type == emu::Type::F32 ||
                      (emu::kIs950<T> && !emu::is_float(type) && sizeof(T) >= (kind == ReduceType::SUM ? 4 : 2)),
                  "reductions are emulated for half and float, and on the 950 for sums of integers from 32 bits and "
                  "extremes from 16");
    return {operation_of(kind), type, kind == ReduceType::SUM ? emu::Listing::Value : emu::Listing(order),
            bytes / int(sizeof(T))};
}

inline ReduceOrder with_index(bool wanted) {
    return wanted ? ReduceOrder::ORDER_VALUE_INDEX : ReduceOrder::ORDER_ONLY_VALUE;
}

}  // namespace detail

#define BN3DLAB_STRIDES int64_t dstRepStride, int64_t srcBlkStride, int64_t srcRepStride
#define BN3DLAB_GROUPS(Name, kind, bytes, order)                                                         \
    emu::tensor_reduce_groups(detail::reduction<kind, T>(bytes, order), dst.view, dstRepStride,          \
                              {src.view, srcBlkStride, srcRepStride}, mask.times<T>(repeats, isSetMask), \
                              {#Name, site})

#define BN3DLAB_WHOLE(Name, kind, ...)                                                                          \
    template <__VA_ARGS__, bool isSetMask = true>                                                               \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int64_t repeats, \
                     BN3DLAB_STRIDES, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, BN3DLAB_SITE) {       \
        BN3DLAB_GROUPS(Name, kind, emu::kVector, order);                                                        \
    }                                                                                                           \
    static_assert(true)
BN3DLAB_WHOLE(WholeReduceSum, ReduceType::SUM, class T);
BN3DLAB_WHOLE(WholeReduceMax, ReduceType::MAX, class T);
BN3DLAB_WHOLE(WholeReduceMin, ReduceType::MIN, class T);
BN3DLAB_WHOLE(ReduceRepeat, kind, ReduceType kind, class T, class = T);

// The older names take the repeats before the mask.
#define BN3DLAB_OLDER(Name, kind, bytes)                                                                        \
    template <class T, bool isSetMask = true>                                                                   \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats, detail::Lanes mask, \
                     BN3DLAB_STRIDES, BN3DLAB_SITE) {                                                           \
        BN3DLAB_GROUPS(Name, ReduceType::kind, bytes, ReduceOrder::ORDER_ONLY_VALUE);                           \
    }                                                                                                           \
    static_assert(true)
BN3DLAB_OLDER(BlockReduceSum, SUM, emu::kBlock);
BN3DLAB_OLDER(BlockReduceMax, MAX, emu::kBlock);
BN3DLAB_OLDER(BlockReduceMin, MIN, emu::kBlock);
BN3DLAB_OLDER(PairReduceSum, SUM, 2 * sizeof(T));

template <ReduceType kind, class T, class = T, bool isSetMask = true>
inline void ReduceDataBlock(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Lanes mask, int64_t repeats,
                            BN3DLAB_STRIDES, BN3DLAB_SITE) {
    BN3DLAB_GROUPS(ReduceDataBlock, kind, emu::kBlock, ReduceOrder::ORDER_ONLY_VALUE);
}

template <class T, bool isSetMask = true>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
                      int32_t count, BN3DLAB_SITE) {
    emu::tensor_reduce(detail::reduction<ReduceType::SUM, T>(0, {}), !emu::kIs950<T>, dst.view, {src.view},
                       scratch.view, detail::counted(count, isSetMask), {"ReduceSum", site});
}

template <class T>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
                      detail::Lanes mask, int64_t repeats, int64_t srcRepStride, BN3DLAB_SITE) {
    emu::tensor_reduce(detail::reduction<ReduceType::SUM, T>(0, {}), false, dst.view, {src.view, 1, srcRepStride},
                       scratch.view, mask.times<T>(repeats, true), {"ReduceSum", site});
}

#define BN3DLAB_EXTREME(Name, kind)                                                                                 \
    template <class T>                                                                                              \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,           \
                     int32_t count, bool index = false, BN3DLAB_SITE) {                                             \
        emu::tensor_reduce(detail::reduction<ReduceType::kind, T>(0, detail::with_index(index)), false, dst.view,   \
                           {src.view}, scratch.view, {count}, {#Name, site});                                       \
    }                                                                                                               \
    template <class T>                                                                                              \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,           \
                     detail::Lanes mask, int64_t repeats, int64_t srcRepStride, bool index = false, BN3DLAB_SITE) { \
        emu::tensor_reduce(detail::reduction<ReduceType::kind, T>(0, detail::with_index(index)), false, dst.view,   \
                           {src.view, 1, srcRepStride}, scratch.view, mask.times<T>(repeats, true), {#Name, site}); \
    }                                                                                                               \
    static_assert(true)
BN3DLAB_EXTREME(ReduceMax, MAX);
BN3DLAB_EXTREME(ReduceMin, MIN);
#undef BN3DLAB_STRIDES
#undef BN3DLAB_GROUPS
#undef BN3DLAB_WHOLE
#undef BN3DLAB_OLDER
#undef BN3DLAB_EXTREME

// The result of the last ReduceSum with a count.
template <class T>
inline T GetReduceRepeatSumSpr(BN3DLAB_SITE) {
    static_assert(!emu::kIs950<T>, "only the 910B keeps ReduceSum's result in a register");
    T value{};
    const bool undefined = emu::read_accumulator(&value, sizeof value);
    return detail::watched(value, undefined ? emu::Doubt::Float : emu::Doubt::None, {"GetReduceRepeatSumSpr", site});
}

template <class T>
inline T GetAccVal(BN3DLAB_SITE) {
    return GetReduceRepeatSumSpr<T>(site);
}

#if __NPU_ARCH__ == 2201
inline int64_t GetAccVal() { return emu::bits_of(GetAccVal<float>()); }
#endif

}  // namespace AscendC
