// The high-level calls that give a matrix of their source's shape: CumSum, SoftmaxGrad, and Select by a mask of bytes.
#pragma once
#include "rows.h"

namespace AscendC {

enum class CumSumAlgorithm { CUMSUM_ALGORITHM_LINEBYLINE, CUMSUM_ALGORITHM_SKLANSKY };
struct CumSumConfig {
    bool isLastAxis = true, isReuseSource = false, outputLastRow = false;
    CumSumAlgorithm algorithm = CumSumAlgorithm::CUMSUM_ALGORITHM_LINEBYLINE;
};
inline constexpr CumSumConfig defaultCumSumConfig{true, false, true};

struct CumSumInfo {
    uint32_t outter = 0, inner = 0;
};

struct SelectWithBytesMaskShapeInfo {
    SelectWithBytesMaskShapeInfo() {}
    uint32_t firstAxis = 0, srcLastAxis = 0, maskLastAxis = 0;
};

namespace detail {

template <class T>
bool fills_blocks(int64_t length, const char* problem, emu::Call call) {
    if (length != padded<T>(length)) emu::misuse(problem, call);
    return length == padded<T>(length);
}

template <class T>
void cumulate(const LocalTensor<T>& dst, const LocalTensor<T>& last, const LocalTensor<T>& src, Scratch scratch,
              const CumSumInfo& info, const CumSumConfig& config, emu::Site site) {
    static_assert(kIsReal<T>, "CumSum takes half and float");
    const int64_t rows = info.outter, length = info.inner, bytes = rows * length * sizeof(T);
    Composite call("CumSum", site);
    if (!emu::within("outter", rows, 1, INT32_MAX, call.call) ||
        !emu::within("inner", length, 1, INT32_MAX, call.call) ||
        !fills_blocks<T>(length, "has an inner that is not a multiple of 32 bytes", call.call))
        return;
    call.reads(src, rows * length).writes(dst, rows * length).writes(last, config.outputLastRow ? length : 0);
    if (!call.dirties(scratch, config.isLastAxis ? bytes : 0,
                      least::cumulation(rows, length, sizeof(T), config.isLastAxis))
             .emit(config.isLastAxis ? 5 : 1, bytes))
        return;
    const int64_t terms = config.isLastAxis ? length : rows, step = config.isLastAxis ? 1 : length;
    for (int64_t line = 0; line < rows * length / terms; ++line) {
        Real sum;
        for (int64_t i = 0, at = config.isLastAxis ? line * length : line; i < terms; ++i, at += step)
            put(dst, at, sum = sum + real(src, at));
    }
    for (int64_t i = 0; config.outputLastRow && i < length; ++i) put(last, i, element(dst, (rows - 1) * length + i));
}

// With `front` it gives only each row's sum of grad * src, which fills a block.
template <class T>
void softmax_grad(const LocalTensor<T>& dst, const LocalTensor<T>& grad, const LocalTensor<T>& src, Scratch scratch,
                  bool front, const SoftMaxShapeInfo& info, emu::Site site) {
    static_assert(kIsReal<T>, "SoftmaxGrad takes half and float");
    constexpr int64_t per_block = emu::kBlock / sizeof(T);
    Composite call("SoftmaxGrad", site);
    if (!has_rows<T>(info, call.call)) return;
    const Shape shape{info.srcM, info.oriSrcK, info.srcK}, out = front ? Shape{info.srcM, per_block, per_block} : shape;
    const int64_t bytes = shape.count * shape.pitch * sizeof(T);
    if (!call.reads(grad, shape)
             .reads(src, shape)
             .writes(dst, out)
             .dirties(scratch, bytes, least::softmax_grad(info.srcM, info.srcK, sizeof(T), front))
             .emit(5, bytes))
        return;
    for (int64_t row = 0; row < shape.count; ++row) {
        const int64_t first = row * shape.pitch;
        Real sum;
        for (int64_t i = first; i < first + shape.length; ++i) sum = sum + real(grad, i) * real(src, i);
        for (int64_t i = 0; i < out.length; ++i)
            put(dst, row * out.pitch + i, front ? sum : (real(grad, first + i) - sum) * real(src, first + i));
    }
}

// The tensor's element is taken where the mask's is 0, or with `inverse` where it is not.
template <class T, class U>
void select_by_bytes(const LocalTensor<T>& dst, const LocalTensor<T>& src, T scalar, const LocalTensor<U>& mask,
                     bool inverse, bool reuse, Scratch scratch, const SelectWithBytesMaskShapeInfo& info,
                     emu::Site site) {
    static_assert(kIsReal<T> && std::is_integral_v<U> && sizeof(U) <= 4,
                  "Select takes half or float, and a mask of up to 32 bits");
    const int64_t length = info.srcLastAxis, pitch = info.maskLastAxis, count = info.firstAxis * length;
    Composite call("Select", site);
    if (!fills_blocks<T>(length, "has a srcLastAxis that is not a multiple of 32 bytes", call.call) ||
        !fills_blocks<std::conditional_t<sizeof(U) == 1, U, half>>(
            pitch, "has a maskLastAxis that is not a multiple of 32 bytes and of 16", call.call) ||
        !emu::within("maskLastAxis", pitch, length, INT32_MAX, call.call))
        return;
    const bool compacts = reuse && pitch != length && !emu::kIs950<T>;  // the mask, where it lies
    compacts ? call.writes(mask, info.firstAxis * pitch) : call.reads(mask, {info.firstAxis, length, pitch});
    if (!call.reads(src, count)
             .writes(dst, count)
             .dirties(scratch, count / 8, least::selection(count, !reuse && pitch != length ? count * sizeof(U) : 0))
             .emit(3, count * sizeof(T)))
        return;
    for (int64_t i = 0; i < count; ++i) {
        const Real choice = real(mask, i / length * pitch + i % length);
        const Element<T> chosen =
            (choice.value != 0) == inverse ? element(src, i) : Element<T>{scalar, real(scalar).undefined};
        put(dst, i, Element<T>{chosen.value, chosen.undefined || choice.undefined});
    }
    for (int64_t i = 0; compacts && i < count; ++i) put(mask, i, Element<U>{U{}, true});
}

}  // namespace detail

#define BN3DLAB_ROWS(scratch, ...)                                                                                     \
    template <class T, const CumSumConfig& config = defaultCumSumConfig>                                               \
    inline void CumSum(const LocalTensor<T>& dst, const LocalTensor<T>& lastRow, const LocalTensor<T>& src,            \
                       __VA_ARGS__ const CumSumInfo& info, BN3DLAB_SITE) {                                             \
        detail::cumulate(dst, lastRow, src, scratch, info, config, site);                                              \
    }                                                                                                                  \
    template <class T, bool isReuseSource = false, bool isDataFormatNZ = false>                                        \
    inline void SoftmaxGrad(const LocalTensor<T>& dst, const LocalTensor<T>& grad, const LocalTensor<T>& src,          \
                            __VA_ARGS__ const SoftMaxTiling&, bool isFront = false, const SoftMaxShapeInfo& info = {}, \
                            BN3DLAB_SITE) {                                                                            \
        static_assert(!isDataFormatNZ, "SoftmaxGrad is emulated for the ND format");                                   \
        detail::softmax_grad(dst, grad, src, scratch, isFront, info, site);                                            \
    }                                                                                                                  \
    static_assert(true)
BN3DLAB_ROWS(nullptr, );
BN3DLAB_ROWS(&space, const LocalTensor<uint8_t>& space, );
#undef BN3DLAB_ROWS

#define BN3DLAB_SELECT(Name)                                                                         \
    template <class T, class U, bool isReuseMask = true>                                             \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scalar<T> scalar, \
                     const LocalTensor<U>& mask, const LocalTensor<uint8_t>& scratch,                \
                     const SelectWithBytesMaskShapeInfo& info, BN3DLAB_SITE) {                       \
        detail::select_by_bytes(dst, src, scalar, mask, false, isReuseMask, &scratch, info, site);   \
    }                                                                                                \
    template <class T, class U, bool isReuseMask = true>                                             \
    inline void Name(const LocalTensor<T>& dst, detail::Scalar<T> scalar, const LocalTensor<T>& src, \
                     const LocalTensor<U>& mask, const LocalTensor<uint8_t>& scratch,                \
                     const SelectWithBytesMaskShapeInfo& info, BN3DLAB_SITE) {                       \
        detail::select_by_bytes(dst, src, scalar, mask, true, isReuseMask, &scratch, info, site);    \
    }                                                                                                \
    static_assert(true)
BN3DLAB_SELECT(Select);
BN3DLAB_SELECT(SelectWithBytesMask);
#undef BN3DLAB_SELECT

}  // namespace AscendC
