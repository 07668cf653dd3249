// The high-level calls that work along one axis of a matrix: reductions, SoftMax and Broadcast.
#pragma once
#include "../kernel_tiling/kernel_tiling.h"
#include "composite.h"

namespace AscendC {

// A is an axis that is kept, and R one that is reduced.
namespace Pattern::Reduce {
struct AR {};
struct RA {};
}  // namespace Pattern::Reduce

struct SumParams {
    uint32_t outter = 1, inner, n;
};
struct MeanParams {
    uint32_t outter = 1, inner, n;
};
struct SoftMaxShapeInfo {
    uint32_t srcM = 0, srcK = 0, oriSrcM = 0, oriSrcK = 0;
};

namespace detail {

enum class Fold { Sum, Mean, Max, Min };

template <class T>
int64_t padded(int64_t count) {
    constexpr int64_t per_block = emu::kBlock / sizeof(T);
    return (count + per_block - 1) / per_block * per_block;
}

template <class T>
Real fold(Fold how, const LocalTensor<T>& src, int64_t first, int64_t count, int64_t step) {
    Real result = real(src, first);
    for (int64_t i = 1; i < count; ++i) {
        const Real next = real(src, first + i * step);
        result = how == Fold::Max ? larger(result, next) : how == Fold::Min ? smaller(result, next) : result + next;
    }
    return how == Fold::Mean ? result / double(count) : result;
}

// A double would round a 64-bit integer.
template <class T>
Element<T> fold_exactly(Fold how, const LocalTensor<T>& src, int64_t first, int64_t count, int64_t step) {
    Element<T> result = element(src, first);
    for (int64_t i = 1; i < count; ++i) {
        const Element<T> next = element(src, first + i * step);
        const T a = result.value, b = next.value;
        result.value = how == Fold::Sum ? T(uint64_t(a) + uint64_t(b)) : (a < b) == (how == Fold::Max) ? b : a;
        result.undefined |= next.undefined;
    }
    return result;
}

// With `reuse` the source serves as scratch, and is left undefined.
template <class T>
void reduce_axis(Fold how, bool along_rows, const LocalTensor<T>& dst, const LocalTensor<T>& src, Shape shape,
                 Scratch scratch, int64_t least, bool reuse, const char* name, emu::Site site,
                 int alignment = emu::kBlock) {
    static_assert(kIsReal<T> || std::is_same_v<T, int32_t> || (emu::kIs950<T> && kIsNumber<T>),
                  "this reduction takes half, float and int32_t, and on the 950 bfloat16_t and other integers");
    if (how == Fold::Mean && sizeof(T) == 8) return emu::misuse("takes no 64-bit integers", {name, site});
    const int64_t results = along_rows ? shape.count : shape.length, terms = along_rows ? shape.length : shape.count;
    Composite call(name, site);
    reuse ? call.writes(src, shape) : call.reads(src, shape);
    call.writes(dst, results, alignment).dirties(scratch, reuse ? 0 : results * sizeof(T), least);
    if (!call.emit(2, shape.count * shape.length * sizeof(T))) return;
    auto* found = room_for<std::conditional_t<sizeof(T) == 8, Element<T>, Real>>(results);
    for (int64_t i = 0; i < results; ++i) {
        const int64_t first = along_rows ? i * shape.pitch : i, step = along_rows ? 1 : shape.pitch;
        if constexpr (sizeof(T) == 8) {
            found[i] = fold_exactly(how, src, first, terms, step);
        } else {
            found[i] = fold(how, src, first, terms, step);
        }
    }
    for (int64_t i = 0; reuse && i < shape.count * shape.length; ++i)
        put(src, i / shape.length * shape.pitch + i % shape.length, Real{0, true});
    for (int64_t i = 0; i < results; ++i) put(dst, i, found[i]);
}

template <class T, class Axes>
void reduce_pattern(Fold how, const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* shape, bool pad,
                    Scratch scratch, bool reuse, const char* name, emu::Site site) {
    constexpr bool along_rows = std::is_same_v<Axes, Pattern::Reduce::AR>;
    static_assert(along_rows || std::is_same_v<Axes, Pattern::Reduce::RA>, "the patterns AR and RA are emulated");
    if (!pad && !emu::kIs950<T>) emu::misuse("has srcInnerPad false, which only the 950 takes", {name, site});
    // The 950 stores the results of rows one by one, unaligned.
    const int alignment = emu::kIs950<T> && along_rows && shape[1] > 1 ? sizeof(T) : emu::kBlock;
    const int64_t bytes = reuse ? 0 : least::reduction(how <= Fold::Mean, along_rows, shape[0], shape[1], sizeof(T));
    reduce_axis(how, along_rows, dst, src, {shape[0], shape[1], pad ? padded<T>(shape[1]) : shape[1]}, scratch, bytes,
                reuse, name, site, alignment);
}

template <class T>
bool has_rows(const SoftMaxShapeInfo& info, emu::Call call) {
    if (!info.srcM || !info.srcK)
        emu::trap("takes its shape from the tensor's ShapeInfo, which is not emulated: give a SoftMaxShapeInfo", call);
    if (info.srcK != padded<T>(info.srcK)) emu::misuse("has an srcK that is not a multiple of 32 bytes", call);
    return emu::within("oriSrcK", info.oriSrcK, 1, info.srcK, call);
}

// The sums and maxima each fill a block for their row.
template <class T, class U>
void softmax(const LocalTensor<T>& dst, const LocalTensor<U>* sums, const LocalTensor<U>* maxima,
             const LocalTensor<T>& src, Scratch scratch, const SoftMaxShapeInfo& info, emu::Site site) {
    static_assert(kIsReal<T>, "SoftMax is emulated for half and float");
    constexpr int64_t per_block = emu::kBlock / sizeof(U);
    Composite call("SoftMax", site);
    if (!has_rows<T>(info, call.call)) return;
    call.reads(src, {info.srcM, info.oriSrcK, info.srcK}).writes(dst, {info.srcM, info.oriSrcK, info.srcK});
    if (sums) call.writes(*sums, info.srcM * per_block).writes(*maxima, info.srcM * per_block);
    const int64_t bytes = int64_t{info.srcM} * info.srcK * sizeof(T);
    if (!call.dirties(scratch, bytes, least::softmax(info.srcM, info.srcK, sizeof(T))).emit(12, bytes)) return;
    for (int64_t row = 0; row < info.srcM; ++row) {
        const int64_t first = row * info.srcK;
        const Real top = fold(Fold::Max, src, first, info.oriSrcK, 1);
        const auto weight = [&](int64_t i) {
            return Real{__builtin_exp((real(src, first + i) - top).value), top.undefined};
        };
        Real sum;
        for (int64_t i = 0; i < info.oriSrcK; ++i) sum = sum + weight(i);
        for (int64_t i = 0; i < info.oriSrcK; ++i) put(dst, first + i, weight(i) / sum);
        for (int64_t i = row * per_block; sums && i < (row + 1) * per_block; ++i)
            put(*sums, i, sum), put(*maxima, i, top);
    }
}

// Repeats a dense source along each axis on which it has one element. It dirties `bytes` of its scratch.
template <class T>
void spread(Composite& call, const LocalTensor<T>& dst, const LocalTensor<T>& src, int rank, const uint32_t* to,
            const uint32_t* from, Scratch scratch, int64_t bytes, int64_t least) {
    int64_t count = 1, given = 1;
    for (int axis = 0; axis < rank; ++axis) {
        if (from[axis] != 1 && from[axis] != to[axis])
            return emu::misuse("has a source axis that is neither 1 nor as long as the destination's", call.call);
        count *= to[axis], given *= from[axis];
    }
    if (!call.reads(src, given).writes(dst, count).dirties(scratch, bytes, least).emit(2, count * sizeof(T))) return;
    for (int64_t i = count - 1; i >= 0; --i) {
        int64_t source = 0, rest = i, stride = 1;
        for (int axis = rank - 1; axis >= 0; --axis) {
            if (from[axis] > 1) source += rest % to[axis] * stride;
            rest /= to[axis], stride *= from[axis];
        }
        put(dst, i, element(src, source));
    }
}

template <class T, int32_t rank, int32_t axis>
void broadcast(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* to, const uint32_t* from,
               Scratch scratch, emu::Site site) {
    static_assert((rank == 1 || rank == 2) && axis >= 0 && axis < rank, "this Broadcast takes one or two axes");
    const int64_t rows = rank == 2 ? to[0] : 1, length = to[rank - 1];
    const int64_t given_rows = rank == 2 ? from[0] : 1, given_length = from[rank - 1];
    Composite call("Broadcast", site);
    if (!emu::kIs950<T> && given_rows < rows && given_length > 1 && length != padded<T>(length))
        emu::misuse("repeats rows that are not a multiple of 32 bytes, which only the 950 does", call.call);
    spread(call, dst, src, rank, to, from, scratch, given_length < length && given_rows > 1 ? emu::kVector : 0,
           least::broadcast(given_rows, given_length, rows, length, sizeof(T)));
}

}  // namespace detail

#define BN3DLAB_PATTERN(how)                                                                                           \
    template <class T, class Axes, bool isReuseSource = false>                                                         \
    inline void Reduce##how(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch, \
                            const uint32_t* shape, bool srcInnerPad, BN3DLAB_SITE) {                                   \
        detail::reduce_pattern<T, Axes>(detail::Fold::how, dst, src, shape, srcInnerPad, &scratch, isReuseSource,      \
                                        "Reduce" #how, site);                                                          \
    }                                                                                                                  \
    template <class T, class Axes, bool isReuseSource = false>                                                         \
    inline void Reduce##how(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* shape,               \
                            bool srcInnerPad, BN3DLAB_SITE) {                                                          \
        detail::reduce_pattern<T, Axes>(detail::Fold::how, dst, src, shape, srcInnerPad, nullptr, isReuseSource,       \
                                        "Reduce" #how, site);                                                          \
    }                                                                                                                  \
    static_assert(true)
BN3DLAB_PATTERN(Sum);
BN3DLAB_PATTERN(Mean);
BN3DLAB_PATTERN(Max);
BN3DLAB_PATTERN(Min);

// The first n elements of each row count.
#define BN3DLAB_ROWS(how, bytes, ...)                                                                           \
    template <__VA_ARGS__>                                                                                      \
    inline void how(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch,  \
                    const how##Params& p, BN3DLAB_SITE) {                                                       \
        detail::reduce_axis(detail::Fold::how, true, dst, src, {p.outter, p.n, p.inner}, &scratch,              \
                            detail::least::bytes, false, #how, site);                                           \
    }                                                                                                           \
    template <__VA_ARGS__>                                                                                      \
    inline void how(const LocalTensor<T>& dst, const LocalTensor<T>& src, const how##Params& p, BN3DLAB_SITE) { \
        detail::reduce_axis(detail::Fold::how, true, dst, src, {p.outter, p.n, p.inner}, nullptr,               \
                            detail::least::bytes, false, #how, site);                                           \
    }                                                                                                           \
    static_assert(true)
BN3DLAB_ROWS(Sum, sum(p.n, sizeof(T)), class T, int32_t reduceDim = -1, bool isReuseSource = false,
             bool isBasicBlock = false);
BN3DLAB_ROWS(Mean, mean(p.n, sizeof(T), sizeof(Accumulator)), class T, class Accumulator = T,
             bool isReuseSource = false, bool isBasicBlock = false);

#define BN3DLAB_BROADCAST(Name)                                                                      \
    template <class T, int32_t rank, int32_t axis, bool isReuseSource = false>                       \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* dstShape, \
                     const uint32_t* srcShape, const LocalTensor<uint8_t>& scratch, BN3DLAB_SITE) {  \
        detail::broadcast<T, rank, axis>(dst, src, dstShape, srcShape, &scratch, site);              \
    }                                                                                                \
    template <class T, int32_t rank, int32_t axis, bool isReuseSource = false>                       \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* dstShape, \
                     const uint32_t* srcShape, BN3DLAB_SITE) {                                       \
        detail::broadcast<T, rank, axis>(dst, src, dstShape, srcShape, nullptr, site);               \
    }                                                                                                \
    static_assert(true)
BN3DLAB_BROADCAST(Broadcast);
BN3DLAB_BROADCAST(BroadCast);
#undef BN3DLAB_PATTERN
#undef BN3DLAB_ROWS
#undef BN3DLAB_BROADCAST

#if __NPU_ARCH__ == 3510
// It holds the shapes that it was made for, which Broadcast must be given again.
struct BroadcastTiling {
    static constexpr uint32_t kMostAxes = 9;
    uint32_t oriRank, oriSrcShape[kMostAxes], oriDstShape[kMostAxes];
};

// The 950 takes rows as dense whatever srcInnerPad says.
template <class T, int constRank = -1, uint32_t* constDstShape = nullptr, uint32_t* constSrcShape = nullptr>
inline void GetBroadcastTilingInfo(uint32_t rank, const uint32_t* dstShape, const uint32_t* srcShape, bool,
                                   BroadcastTiling& tiling, BN3DLAB_SITE) {
    if (rank < 1 || rank > tiling.kMostAxes || (constRank != -1 && rank != uint32_t(constRank)))
        emu::trap("has a rank that is outside 1 to 9, or is not its constRank", {"GetBroadcastTilingInfo", site});
    tiling.oriRank = rank;
    for (uint32_t axis = 0; axis < rank; ++axis)
        tiling.oriDstShape[axis] = dstShape[axis], tiling.oriSrcShape[axis] = srcShape[axis];
}

template <class T, int constRank = -1, uint32_t* constDstShape = nullptr, uint32_t* constSrcShape = nullptr,
          bool constSrcInnerPad = false>
inline void Broadcast(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t* dstShape,
                      const uint32_t* srcShape, BroadcastTiling* tiling, BN3DLAB_SITE) {
    const uint32_t rank = tiling->oriRank;
    bool matches = rank <= tiling->kMostAxes && (constRank == -1 || rank == uint32_t(constRank));
    for (uint32_t axis = 0; matches && axis < rank; ++axis)
        matches = tiling->oriDstShape[axis] == dstShape[axis] && tiling->oriSrcShape[axis] == srcShape[axis];
    if (!matches) emu::trap("has other shapes than GetBroadcastTilingInfo had for its tiling", {"Broadcast", site});
    detail::Composite call("Broadcast", site);
    detail::spread(call, dst, src, rank, dstShape, srcShape, nullptr, 0, 0);
}
#endif

// The tiling only splits the work, so it is not read.
template <class T, bool isReuseSource = false, bool isBasicBlock = false>
inline void SoftMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, const SoftMaxTiling&,
                    const SoftMaxShapeInfo& info = {}, BN3DLAB_SITE) {
    detail::softmax<T, T>(dst, nullptr, nullptr, src, nullptr, info, site);
}
template <class T, bool isReuseSource = false, bool isBasicBlock = false>
inline void SoftMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch,
                    const SoftMaxTiling&, const SoftMaxShapeInfo& info = {}, BN3DLAB_SITE) {
    detail::softmax<T, T>(dst, nullptr, nullptr, src, &scratch, info, site);
}
template <class T, bool isReuseSource = false, bool isBasicBlock = false, class U>
inline void SoftMax(const LocalTensor<T>& dst, const LocalTensor<U>& sums, const LocalTensor<U>& maxima,
                    const LocalTensor<T>& src, const SoftMaxTiling&, const SoftMaxShapeInfo& info = {}, BN3DLAB_SITE) {
    detail::softmax(dst, &sums, &maxima, src, nullptr, info, site);
}
template <class T, bool isReuseSource = false, bool isBasicBlock = false, class U>
inline void SoftMax(const LocalTensor<T>& dst, const LocalTensor<U>& sums, const LocalTensor<U>& maxima,
                    const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch, const SoftMaxTiling&,
                    const SoftMaxShapeInfo& info = {}, BN3DLAB_SITE) {
    detail::softmax(dst, &sums, &maxima, src, &scratch, info, site);
}

}  // namespace AscendC
