// Instructions that move single elements within UB: gathers and transposes.
#pragma once
#include "composite.h"
#include "modes.h"

namespace AscendC {

struct GatherMaskParams {
    GatherMaskParams() {}
    GatherMaskParams(detail::As<uint8_t> block, detail::As<uint16_t> repeats, detail::As<uint16_t> source,
                     detail::As<uint8_t> pattern)
        : src0BlockStride(block), repeatTimes(repeats), src0RepeatStride(source), src1RepeatStride(pattern) {}
    detail::Field<uint8_t> src0BlockStride{1};
    detail::Field<uint16_t> repeatTimes{0}, src0RepeatStride{8};
    detail::Field<uint8_t> src1RepeatStride{8};
};

struct TransDataTo5HDParams {
    TransDataTo5HDParams() {}
    TransDataTo5HDParams(bool dstHigh, bool srcHigh, detail::As<uint8_t> repeats, detail::As<uint16_t> dst,
                         detail::As<uint16_t> src)
        : dstHighHalf(dstHigh), srcHighHalf(srcHigh), repeatTimes(repeats), dstRepStride(dst), srcRepStride(src) {}
    bool dstHighHalf = false, srcHighHalf = false;
    detail::Field<uint8_t> repeatTimes{1};
    detail::Field<uint16_t> dstRepStride{0}, srcRepStride{0};
};

// The offsets are in bytes. With no values they are unknown, so only the first element counts as read.
template <class T>
inline void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offsets,
                   uint32_t base, uint32_t count, BN3DLAB_SITE) {
    constexpr int64_t size = sizeof(T);
    detail::Composite call("Gather", site);
    if (!count || call.reads(offsets, count).writes(dst, count).starts(src).refused()) return;
    int64_t low = INT64_MAX, high = 0;
    for (uint32_t i = 0; i < count && emu::computes_values(); ++i) {
        const auto offset = detail::element(offsets, i);
        if (offset.undefined) continue;
        const int64_t at = uint32_t(base + offset.value);
        if (at % size) return emu::misuse("has an offset that is not a multiple of the element's size", call.call);
        low = at < low ? at : low, high = at > high ? at : high;
    }
    low = low > high ? high : low;
    if (!call.reads(src[low / size], (high - low) / size + 1, size).emit(8, count * size)) return;
    for (uint32_t i = 0; i < count; ++i) {
        const auto offset = detail::element(offsets, i);
        detail::put(dst, i,
                    offset.undefined ? detail::Element<T>{T{}, true}
                                     : detail::element(src, uint32_t(base + offset.value) / size));
    }
}

// The offsets are in bytes. With no values they are unknown, so nothing counts as written.
template <class T>
inline void Scatter(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offsets,
                    uint32_t base, uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has Scatter");
    constexpr int64_t size = sizeof(T);
    detail::Composite call("Scatter", site);
    if (!count || call.reads(offsets, count).reads(src, count).starts(dst).refused()) return;
    for (uint32_t i = 0; i < count && emu::computes_values() && !call.refused(); ++i) {
        const auto offset = detail::element(offsets, i);
        if (offset.undefined) return emu::misuse("has an offset that was never written", call.call);
        if ((base + offset.value) % size)
            return emu::misuse("has an offset that is not a multiple of the element's size", call.call);
        call.writes(dst[(base + offset.value) / size], 1, size);
    }
    if (!call.emit(8, count * size)) return;
    for (uint32_t i = 0; i < count; ++i)
        detail::put(dst, (base + detail::element(offsets, i).value) / size, detail::element(src, i));
}

namespace detail {

// Element i of dst0 and then dst1 takes element source(i) of src0 and then src1. Each of the four has `count`.
template <class T, class Source>
void weave(const LocalTensor<T> (&dst)[2], const LocalTensor<T> (&src)[2], int64_t count, bool even, Source source,
           const char* name, emu::Site site) {
    static_assert(emu::kIs950<T>, "only Ascend 950 interleaves tensors");
    Composite call(name, site);
    if (!even) return emu::misuse("has an odd count", call.call);
    for (int i = 0; i < 4; ++i) {
        const int64_t gap = dst[i / 2].view.at - src[i % 2].view.at, bytes = count * sizeof(T);
        if (gap > -bytes && gap < bytes) return emu::misuse("writes bytes that overlap its source", call.call);
    }
    call.reads(src[0], count).reads(src[1], count, sizeof(T)).writes(dst[0], count).writes(dst[1], count);
    if (!call.emit(1, 2 * count * sizeof(T))) return;
    for (int64_t i = 0; i < 2 * count; ++i)
        put(dst[i / count], i % count, element(src[source(i) / count], source(i) % count));
}

}  // namespace detail

template <class T>
inline void Interleave(const LocalTensor<T>& dst0, const LocalTensor<T>& dst1, const LocalTensor<T>& src0,
                       const LocalTensor<T>& src1, int32_t count, BN3DLAB_SITE) {
    detail::weave<T>(
        {dst0, dst1}, {src0, src1}, count, count % 2 == 0, [=](int64_t i) { return i % 2 * count + i / 2; },
        "Interleave", site);
}

template <class T>
inline void DeInterleave(const LocalTensor<T>& dst0, const LocalTensor<T>& dst1, const LocalTensor<T>& src0,
                         const LocalTensor<T>& src1, int32_t count, BN3DLAB_SITE) {
    detail::weave<T>(
        {dst0, dst1}, {src0, src1}, count, count % 2 == 0, [=](int64_t i) { return i % count * 2 + i / count; },
        "DeInterleave", site);
}

template <class T>
inline void DeInterleave(const LocalTensor<T>& dst0, const LocalTensor<T>& dst1, const LocalTensor<T>& src,
                         int32_t total, BN3DLAB_SITE) {
    const int64_t count = total / 2;
    detail::weave<T>(
        {dst0, dst1}, {src, src[count]}, count, total % 2 == 0, [=](int64_t i) { return i % count * 2 + i / count; },
        "DeInterleave", site);
}

namespace detail {

// In counter mode each repeat takes `mask` elements, and otherwise a whole register of them.
template <class T, class Keeps>
uint64_t gather_mask(Composite& call, const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t lanes,
                     const GatherMaskParams& p, Keeps keeps) {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4, "GatherMask is emulated for 16-bit and 32-bit types");
    constexpr int64_t per_block = emu::kBlock / sizeof(T);
    const int64_t repeats = p.repeatTimes.get("repeatTimes", call.call),
                  pitch = p.src0RepeatStride.get("src0RepeatStride", call.call, repeats > 1) * per_block;
    const int64_t block_pitch = p.src0BlockStride.get("src0BlockStride", call.call) * per_block;
    if (call.refused()) return 0;
    const auto place = [&](int64_t lane) { return lane / per_block * block_pitch + lane % per_block; };
    int64_t kept = 0, end = 0;
    bool unsure = false;
    for (int64_t i = 0; i < repeats * lanes; ++i) {
        const Element<bool> choice = keeps(i / lanes, i % lanes);
        unsure |= choice.undefined;
        if (choice.value) ++kept, end = place(i % lanes) >= end ? place(i % lanes) + 1 : end;
    }
    if (unsure) emu::misuse("has a pattern with bits that were never written", call.call);
    if (!call.reads(src, {repeats, end, pitch}).writes(dst, kept).emit(2, repeats * lanes * sizeof(T))) return kept;
    for (int64_t i = 0, next = 0; i < repeats * lanes; ++i) {
        if (keeps(i / lanes, i % lanes).value) put(dst, next++, element(src, i / lanes * pitch + place(i % lanes)));
    }
    return kept;
}

// Row r of the result is column r of the 16 blocks. For 32-bit elements a row takes two blocks.
template <class T>
void transpose_blocks(const LocalTensor<T>* dst, const LocalTensor<T>* src, const TransDataTo5HDParams& p,
                      const char* name, emu::Site site) {
    constexpr int per_block = emu::kBlock / sizeof(T), width = per_block < 16 ? per_block : 16;
    Composite call(name, site);
    const int64_t repeats = p.repeatTimes.get("repeatTimes", call.call);
    const int64_t to_pitch = p.dstRepStride.get("dstRepStride", call.call) * per_block,
                  from_pitch = p.srcRepStride.get("srcRepStride", call.call) * per_block;
    // A single repeat starts one stride on.
    const int64_t to = (repeats == 1) * to_pitch + (sizeof(T) == 1 && p.dstHighHalf) * 16;
    const int64_t from = (repeats == 1) * from_pitch + (sizeof(T) == 1 && p.srcHighHalf) * 16;
    for (int i = 0; i < 16; ++i) call.reads(src[i][from], {repeats, width, from_pitch}, width * sizeof(T));
    for (int i = 0; i < 16; ++i) call.writes(dst[i][to], {repeats, width, to_pitch}, width * sizeof(T));
    if (!call.emit(2, repeats * 2 * emu::kVector)) return;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        Element<T> held[16 * width];
        for (int i = 0; i < 16 * width; ++i) held[i] = element(src[i % 16], from + repeat * from_pitch + i / 16);
        for (int i = 0; i < 16 * width; ++i) put(dst[i / width], to + repeat * to_pitch + i % width, held[i]);
    }
}

}  // namespace detail

// Patterns 1 and 2 keep the even and the odd elements, 3 to 6 one of every four, and 7 all.
template <class T>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t pattern, bool counter,
                       uint32_t mask, const GatherMaskParams& p, uint64_t& kept, BN3DLAB_SITE) {
    detail::Composite call("GatherMask", site);
    if (!emu::within("src1Pattern", pattern, 1, 7, call.call)) return;
    kept =
        detail::gather_mask(call, dst, src, counter ? mask : emu::kVector / sizeof(T), p, [=](int64_t, int64_t lane) {
            return detail::Element<bool>{
                pattern == 7 || (pattern < 3 ? lane % 2 == pattern - 1 : lane % 4 == pattern - 3), false};
        });
}

template <class T, class U>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& pattern,
                       bool counter, uint32_t mask, const GatherMaskParams& p, uint64_t& kept, BN3DLAB_SITE) {
    detail::Composite call("GatherMask", site);
    const auto bytes = pattern.template ReinterpretCast<uint8_t>();
    const int64_t lanes = counter ? mask : emu::kVector / sizeof(T);
    const int64_t pitch = p.src1RepeatStride.get("src1RepeatStride", call.call, p.repeatTimes > 1) * emu::kBlock;
    call.reads(bytes, {p.repeatTimes, (lanes + 7) / 8, pitch});
    kept = detail::gather_mask(call, dst, src, lanes, p, [&](int64_t repeat, int64_t lane) {
        detail::Element<bool> bit{};
        const int64_t at = bytes.view.at + repeat * pitch + lane / 8;
        if (emu::computes_values()) bit.undefined = emu::read_bit(at, lane % 8, bit.value) || at >= bytes.view.end;
        return bit;
    });
}

template <class T>
inline void TransDataTo5HD(const LocalTensor<T> (&dst)[16], const LocalTensor<T> (&src)[16],
                           const TransDataTo5HDParams& p, BN3DLAB_SITE) {
    detail::transpose_blocks(dst, src, p, "TransDataTo5HD", site);
}

template <class T>
inline void TransDataTo5HD(const uint64_t* dst, const uint64_t* src, const TransDataTo5HDParams& p, BN3DLAB_SITE) {
    LocalTensor<T> to[16], from[16];
    for (int i = 0; i < 16; ++i)
        to[i] = LocalTensor<T>(emu::local_at(dst[i])), from[i] = LocalTensor<T>(emu::local_at(src[i]));
    detail::transpose_blocks(to, from, p, "TransDataTo5HD", site);
}

template <class T>
inline void TransDataTo5HDImpl(T* const* dst, T* const* src, const TransDataTo5HDParams& p, BN3DLAB_SITE) {
    TransDataTo5HD<T>(reinterpret_cast<const uint64_t*>(dst), reinterpret_cast<const uint64_t*>(src), p, site);
}

// A matrix of 16 by 16.
template <class T>
inline void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, BN3DLAB_SITE) {
    static_assert(sizeof(T) == 2, "Transpose takes 16-bit types");
    LocalTensor<T> to[16], from[16];
    for (int i = 0; i < 16; ++i) to[i] = dst[16 * i], from[i] = src[16 * i];
    detail::transpose_blocks(to, from, {}, "Transpose", site);
}

}  // namespace AscendC
