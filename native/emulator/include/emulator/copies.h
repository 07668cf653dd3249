// DataCopy, DataCopyPad and NDDMA.
#pragma once
#include "arguments.h"
#include "tensor_abi.h"
#include "tensors.h"

namespace AscendC {

enum class PaddingMode : uint8_t { Normal, Compact };

struct DataCopyParams {
    DataCopyParams() {}
    DataCopyParams(detail::As<uint16_t> count, detail::As<uint16_t> length, detail::As<uint16_t> source,
                   detail::As<uint16_t> target)
        : blockCount(count), blockLen(length), srcStride(source), dstStride(target) {}
    detail::Field<uint16_t> blockCount{1}, blockLen{0};
    union {
        detail::Field<uint16_t> srcStride{0}, srcGap;
    };
    union {
        detail::Field<uint16_t> dstStride{0}, dstGap;
    };
};

struct DataCopyExtParams {
    using Gap = std::conditional_t<emu::kIs950<>, int64_t, uint32_t>;
    DataCopyExtParams() {}
    DataCopyExtParams(detail::As<uint16_t> count, detail::As<uint32_t> length, detail::As<Gap> source,
                      detail::As<Gap> target, uint32_t reserved)
        : blockCount(count), blockLen(length), srcStride(source), dstStride(target), rsv(reserved) {}
    detail::Field<uint16_t> blockCount{1};
    detail::Field<uint32_t> blockLen{0};
    detail::Field<Gap> srcStride{0}, dstStride{0};
    uint32_t rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool pad, detail::As<uint8_t> left, detail::As<uint8_t> right, T value)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
    bool isPad = false;
    detail::Field<uint8_t> leftPadding{0}, rightPadding{0};
    T paddingValue{};
};

struct DataCopyPadParams : DataCopyPadExtParams<uint64_t> {
    using DataCopyPadExtParams::DataCopyPadExtParams;
};

template <uint8_t dim>
struct MultiCopyLoopInfo {
    static_assert(dim >= 1 && dim <= 5, "NDDMA takes 1 to 5 dimensions");
    uint64_t loopSrcStride[dim] = {};
    uint32_t loopDstStride[dim] = {};
    uint32_t loopSize[dim] = {};
    uint8_t loopLpSize[dim] = {};
    uint8_t loopRpSize[dim] = {};
};

template <class T, uint8_t dim>
struct MultiCopyParams {
    MultiCopyLoopInfo<dim> loopInfo;
    T constantValue;
};

struct NdDmaConfig {
    static constexpr uint16_t unsetPad = 0xffff;
    bool isNearestValueMode = false;
    uint16_t loopLpSize = unsetPad, loopRpSize = unsetPad;
    bool ascOptimize = false;
};

template <uint8_t dim>
using NdDmaLoopInfo = MultiCopyLoopInfo<dim>;
template <class T, uint8_t dim>
using NdDmaParams = MultiCopyParams<T, dim>;
using MultiCopyConfig = NdDmaConfig;
inline constexpr NdDmaConfig kDefaultNdDmaConfig{}, kDefaultMultiCopyConfig{};

namespace detail {

template <class T>
emu::Runs runs(uint32_t count, emu::Call) {
    const int64_t bytes = emu::bytes_of<T>(count);
    emu::Runs result{1, bytes / emu::kBlock * emu::kBlock, 0, 0, sizeof(T)};
    result.dropped = bytes % emu::kBlock;
    return result;
}

// The length and the gaps, with the number of bytes in a unit of each.
template <class T, class Params>
emu::Runs runs(const Params& p, int length, int source, int target, emu::Call call) {
    const int64_t count = BN3DLAB_PARAM(p, blockCount, true);
    return {count, BN3DLAB_PARAM(p, blockLen, count > 0) * length, BN3DLAB_PARAM(p, srcStride, count > 1) * source,
            BN3DLAB_PARAM(p, dstStride, count > 1) * target, sizeof(T)};
}

template <class T>
emu::Runs runs(const DataCopyParams& p, emu::Call call) {
    return runs<T>(p, emu::kBlock, emu::kBlock, emu::kBlock, call);
}

template <PaddingMode mode>
constexpr bool compact() {
    static_assert(mode == PaddingMode::Normal || emu::kIs950<>, "only Ascend 950 has PaddingMode::Compact");
    return mode == PaddingMode::Compact;
}

template <class T, PaddingMode mode, class Params, class Value>
emu::Runs runs_in(const Params& p, const DataCopyPadExtParams<Value>& pad, emu::Call call) {
    emu::Runs result = runs<T>(p, 1, 1, emu::kBlock, call);
    result.padded = true;
    result.compact = compact<mode>();
    result.fill = pad.isPad;
    result.left = int(BN3DLAB_PARAM(pad, leftPadding, true) * sizeof(T));
    result.right = int(BN3DLAB_PARAM(pad, rightPadding, true) * sizeof(T));
    result.value = emu::bits_of(pad.paddingValue);
    return result;
}

template <class T, PaddingMode mode, class Params>
emu::Runs runs_out(const Params& p, emu::Call call) {
    emu::Runs result = runs<T>(p, 1, emu::kBlock, 1, call);
    result.padded = true;
    result.compact = compact<mode>();
    return result;
}

}  // namespace detail

#define BN3DLAB_COPY(Target, Source, function)                                                                \
    template <class T>                                                                                        \
    inline void DataCopy(const Target<T>& dst, const Source<T>& src, uint32_t count, BN3DLAB_SITE) {          \
        emu::function(dst.view, src.view, detail::runs<T>(count, {"DataCopy", site}), {"DataCopy", site});    \
    }                                                                                                         \
    template <class T>                                                                                        \
    inline void DataCopy(const Target<T>& dst, const Source<T>& src, const DataCopyParams& p, BN3DLAB_SITE) { \
        emu::function(dst.view, src.view, detail::runs<T>(p, {"DataCopy", site}), {"DataCopy", site});        \
    }                                                                                                         \
    static_assert(true)
BN3DLAB_COPY(LocalTensor, GlobalTensor, copy_in);
BN3DLAB_COPY(GlobalTensor, LocalTensor, copy_out);
BN3DLAB_COPY(LocalTensor, LocalTensor, copy_local);
#undef BN3DLAB_COPY

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                        const DataCopyPadExtParams<T>& pad, BN3DLAB_SITE) {
    emu::copy_in(dst.view, src.view, detail::runs_in<T, mode>(params, pad, {"DataCopyPad", site}),
                 {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                        const DataCopyPadParams& pad, BN3DLAB_SITE) {
    emu::copy_in(dst.view, src.view, detail::runs_in<T, mode>(params, pad, {"DataCopyPad", site}),
                 {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                        BN3DLAB_SITE) {
    emu::copy_out(dst.view, src.view, detail::runs_out<T, mode>(params, {"DataCopyPad", site}), {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                        BN3DLAB_SITE) {
    emu::copy_out(dst.view, src.view, detail::runs_out<T, mode>(params, {"DataCopyPad", site}), {"DataCopyPad", site});
}

// The vendor's inner form, which 910B kernels call to copy 64-bit integers as words.
template <class T, class Params, class Value>
inline void DataCopyPadGm2UBImpl(T* dst, T* src, const Params& params, const DataCopyPadExtParams<Value>& pad,
                                 BN3DLAB_SITE) {
    const emu::Call call{"DataCopyPad", site};
    emu::copy_in(emu::local_at(reinterpret_cast<uintptr_t>(dst)), {reinterpret_cast<char*>(src)},
                 detail::runs_in<T, PaddingMode::Normal>(params, pad, call), call);
}

template <class T, uint8_t dim, const NdDmaConfig& config = kDefaultNdDmaConfig>
inline void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const MultiCopyParams<T, dim>& params,
                     BN3DLAB_SITE) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has NDDMA");
    static_assert(!config.isNearestValueMode, "NDDMA's isNearestValueMode is not emulated");
    const auto& info = params.loopInfo;
    emu::Loop loops[dim];
    for (int i = 0; i < dim; ++i) {
        loops[i] = {info.loopSize[i], static_cast<int64_t>(info.loopSrcStride[i]), info.loopDstStride[i],
                    config.loopLpSize == config.unsetPad ? info.loopLpSize[i] : config.loopLpSize,
                    config.loopRpSize == config.unsetPad ? info.loopRpSize[i] : config.loopRpSize};
    }
    emu::copy_loops(dst.view, src.view, loops, dim, sizeof(T), emu::bits_of(params.constantValue),
                    {"DataCopy (NDDMA)", site});
}

// NDDMA reads GM itself here, so it has no cache to refresh.
inline void NdDmaDci() {}

}  // namespace AscendC
