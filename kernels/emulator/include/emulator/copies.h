// DataCopy, DataCopyPad, NDDMA and the atomic modes of a copy to GM.
#pragma once
#include "tensors.h"

namespace AscendC {

enum class PaddingMode : uint8_t { Normal, Compact };

struct DataCopyParams {
    DataCopyParams() {}
    DataCopyParams(uint16_t count, uint16_t length, uint16_t source, uint16_t target)
        : blockCount(count), blockLen(length), srcStride(source), dstStride(target) {}
    uint16_t blockCount = 1, blockLen = 0;
    union {
        uint16_t srcStride = 0, srcGap;
    };
    union {
        uint16_t dstStride = 0, dstGap;
    };
};

struct DataCopyExtParams {
    using Stride = std::conditional_t<emu::kIs950<>, int64_t, uint32_t>;
    DataCopyExtParams() {}
    DataCopyExtParams(uint16_t count, uint32_t length, Stride source, Stride target, uint32_t reserved)
        : blockCount(count), blockLen(length), srcStride(source), dstStride(target), rsv(reserved) {}
    uint16_t blockCount = 1;
    uint32_t blockLen = 0;
    Stride srcStride = 0, dstStride = 0;
    uint32_t rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue = 0;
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
inline constexpr NdDmaConfig kDefaultNdDmaConfig{};

namespace detail {

// A count is rounded down to whole blocks, silently, as on the chip.
template <class T>
emu::Runs runs(uint32_t count) {
    return {1, int64_t{count} * int64_t{sizeof(T)} / emu::kBlock * emu::kBlock, 0, 0, sizeof(T)};
}

template <class T>
emu::Runs runs(const DataCopyParams& p) {
    return {p.blockCount, p.blockLen * emu::kBlock, p.srcStride * emu::kBlock, p.dstStride * emu::kBlock, sizeof(T)};
}

template <PaddingMode mode>
constexpr bool compact() {
    static_assert(mode == PaddingMode::Normal || emu::kIs950<>, "only Ascend 950 has PaddingMode::Compact");
    return mode == PaddingMode::Compact;
}

template <class T, PaddingMode mode, class Params, class Value>
emu::Runs runs_in(const Params& p, const DataCopyPadExtParams<Value>& pad) {
    constexpr int size = sizeof(T);
    return {p.blockCount,
            p.blockLen,
            p.srcStride,
            int64_t{p.dstStride} * emu::kBlock,
            size,
            true,
            compact<mode>(),
            pad.isPad,
            pad.leftPadding * size,
            pad.rightPadding * size,
            emu::bits_of(pad.paddingValue)};
}

template <class T, PaddingMode mode, class Params>
emu::Runs runs_out(const Params& p) {
    return {p.blockCount, p.blockLen,     int64_t{p.srcStride} * emu::kBlock, p.dstStride, sizeof(T),
            true,         compact<mode>()};
}

}  // namespace detail

#define BN3DLAB_COPY(Target, Source, function)                                                                \
    template <class T>                                                                                        \
    inline void DataCopy(const Target<T>& dst, const Source<T>& src, uint32_t count, BN3DLAB_SITE) {          \
        emu::function(dst.view, src.view, detail::runs<T>(count), {"DataCopy", site});                        \
    }                                                                                                         \
    template <class T>                                                                                        \
    inline void DataCopy(const Target<T>& dst, const Source<T>& src, const DataCopyParams& p, BN3DLAB_SITE) { \
        emu::function(dst.view, src.view, detail::runs<T>(p), {"DataCopy", site});                            \
    }
BN3DLAB_COPY(LocalTensor, GlobalTensor, copy_in)
BN3DLAB_COPY(GlobalTensor, LocalTensor, copy_out)
BN3DLAB_COPY(LocalTensor, LocalTensor, copy_local)
#undef BN3DLAB_COPY

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                        const DataCopyPadExtParams<T>& pad, BN3DLAB_SITE) {
    emu::copy_in(dst.view, src.view, detail::runs_in<T, mode>(params, pad), {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                        const DataCopyPadParams& pad, BN3DLAB_SITE) {
    emu::copy_in(dst.view, src.view, detail::runs_in<T, mode>(params, pad), {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                        BN3DLAB_SITE) {
    emu::copy_out(dst.view, src.view, detail::runs_out<T, mode>(params), {"DataCopyPad", site});
}

template <class T, PaddingMode mode = PaddingMode::Normal>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                        BN3DLAB_SITE) {
    emu::copy_out(dst.view, src.view, detail::runs_out<T, mode>(params), {"DataCopyPad", site});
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

template <class T>
inline void SetAtomicAdd() {
    emu::set_atomic(emu::Op::Add, emu::type_of<T>());
}
template <class T>
inline void SetAtomicMax() {
    emu::set_atomic(emu::Op::Max, emu::type_of<T>());
}
template <class T>
inline void SetAtomicMin() {
    emu::set_atomic(emu::Op::Min, emu::type_of<T>());
}
inline void DisableDmaAtomic() { emu::set_atomic(emu::Op::Move, emu::Type::None); }
inline void SetAtomicNone() { DisableDmaAtomic(); }

}  // namespace AscendC
