// Sorting. With no SortConfig it goes from the largest down, and a sorted list is of 8-byte pairs: a score, padded to 4
// bytes, and an index.
#pragma once
#include "composite.h"

namespace AscendC {

template <class T>
struct MrgSortSrcList {
    MrgSortSrcList() {}
    MrgSortSrcList(const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c, const LocalTensor<T>& d)
        : src1(a), src2(b), src3(c), src4(d) {}
    LocalTensor<T> src1, src2, src3, src4;
};

struct MrgSort4Info {
    MrgSort4Info() {}
    MrgSort4Info(const uint16_t lengths[4], bool stops, uint16_t valid, uint16_t repeats)
        : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
          ifExhaustedSuspension(stops),
          validBit(valid),
          repeatTimes(repeats) {}
    uint16_t elementLengths[4] = {};
    bool ifExhaustedSuspension = false;
    uint16_t validBit = 0, repeatTimes = 1;
};

template <class T>
constexpr uint32_t GetSortLen(uint32_t count) {
    return count * (8 / sizeof(T));
}
template <class T>
constexpr uint32_t GetSortOffset(uint32_t count) {
    return GetSortLen<T>(count);
}

namespace detail {

// It is stable. <algorithm> would add to the build of every kernel.
template <class Entry, class Before>
void merge_sort(Entry* entries, Entry* merged, int64_t count, Before before) {
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width) {
            const int64_t middle = start + width < count ? start + width : count,
                          end = middle + width < count ? middle + width : count;
            for (int64_t a = start, b = middle, i = start; i < end; ++i)
                merged[i] = a == middle || (b != end && before(entries[b], entries[a])) ? entries[b++] : entries[a++];
        }
        for (int64_t i = 0; i < count; ++i) entries[i] = merged[i];
    }
}

// Equal scores keep their order. One undefined score leaves the order of its whole group open.
template <class T>
void sort_groups(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
                 int64_t count, int64_t group) {
    struct Pair {
        Element<T> score;
        Element<uint32_t> index;
    };
    Pair *pairs = room_for<Pair>(count + group), *merged = pairs + count;
    for (int64_t i = 0; i < count; ++i) pairs[i] = {element(scores, i), element(indices, i)};
    for (int64_t first = 0; first < count; first += group) {
        Pair* part = pairs + first;
        bool open = false;
        for (int64_t i = 0; i < group; ++i) open |= part[i].score.undefined;
        merge_sort(part, merged, group, [](const Pair& a, const Pair& b) { return a.score.value > b.score.value; });
        const auto words = dst.template ReinterpretCast<uint32_t>();
        for (int64_t i = 0; i < group; ++i) {
            put(words, 2 * (first + i), Element<uint32_t>{emu::bits_of(part[i].score.value), open});
            put(words, 2 * (first + i) + 1, Element<uint32_t>{part[i].index.value, open || part[i].index.undefined});
        }
    }
}

template <class T>
void sort(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
          const LocalTensor<T>* scratch, int64_t repeats, const char* name, emu::Site site) {
    static_assert(kIsReal<T>, "sorting is emulated for half and float");
    const int64_t count = 32 * repeats;
    Composite call(name, site);
    if (!emu::within("repeatTime", repeats, 0, 255, call.call)) return;
    call.reads(scores, count).reads(indices, count).writes(dst, GetSortLen<T>(count));
    int steps = 16;
    if (scratch && repeats > 1) {  // the merges go to and fro between the two
        const LocalTensor<uint8_t> space = scratch->template ReinterpretCast<uint8_t>();
        call.dirties(&space, 8 * count, 8 * count);
        for (int64_t sorted = 32; sorted < count; sorted *= 4) steps += 16;
    }
    if (call.emit(steps, 8 * count)) sort_groups(dst, scores, indices, count, scratch ? count : 32);
}

// With `stops` it ends as soon as a list runs out. Leaves the number taken from each list for GetMrgSortResult.
template <class T>
void merge(const LocalTensor<T>& dst, const MrgSortSrcList<T>& sources, const MrgSort4Info& info, emu::Site site) {
    static_assert(kIsReal<T>, "MrgSort is emulated for half and float");
    Composite call("MrgSort", site);
    const int lists = info.validBit == 3 ? 2 : info.validBit == 7 ? 3 : info.validBit == 15 ? 4 : 0;
    if (!lists) return emu::misuse("has a validBit that is not 3, 7 or 15", call.call);
    if (!emu::within("repeatTimes", info.repeatTimes, 0, lists == 4 && !info.ifExhaustedSuspension ? 255 : 1,
                     call.call))
        return;
    const LocalTensor<T> given[4] = {sources.src1, sources.src2, sources.src3, sources.src4};
    int64_t total = 0;
    for (int list = 0; list < lists; ++list) {
        if (!emu::within("a list's length of", info.elementLengths[list], 0, 4095, call.call)) return;
        total += info.elementLengths[list];
    }
    for (int list = 0; list < lists; ++list)
        call.reads(given[list], {info.repeatTimes, GetSortLen<T>(info.elementLengths[list]), GetSortLen<T>(total)}, 8);
    uint16_t* taken = emu::locals().merged;
    for (int list = 0; list < 4; ++list) taken[list] = list < lists ? info.elementLengths[list] : 0;
    if (!call.writes(dst, GetSortLen<T>(total * info.repeatTimes)).emit(16, 8 * total * info.repeatTimes)) return;
    const auto pairs = dst.template ReinterpretCast<uint32_t>();
    for (int64_t first = 0; first < total * info.repeatTimes; first += total) {
        for (int list = 0; list < 4; ++list) taken[list] = 0;
        for (int64_t i = first; i < first + total; ++i) {
            int best = -1;
            Real top;
            for (int list = 0; list < lists; ++list) {
                if (taken[list] == info.elementLengths[list]) continue;
                const Real score = real(given[list], GetSortLen<T>(first + taken[list]));
                if (best < 0 || score.value > top.value) best = list, top = score;
            }
            const auto from = given[best].template ReinterpretCast<uint32_t>();
            for (int word = 0; word < 2; ++word)
                put(pairs, 2 * i + word, element(from, 2 * (first + taken[best]) + word));
            if (++taken[best] == info.elementLengths[best] && info.ifExhaustedSuspension) return;
        }
    }
}

}  // namespace detail

template <class T>
inline void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
                   int32_t repeats, BN3DLAB_SITE) {
    detail::sort<T>(dst, scores, indices, nullptr, repeats, "Sort32", site);
}

template <class T, bool isFullSort>
inline void Sort(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
                 const LocalTensor<T>& scratch, int32_t repeats, BN3DLAB_SITE) {
    detail::sort(dst, scores, indices, isFullSort ? &scratch : nullptr, repeats, "Sort", site);
}

enum class SortType { RADIX_SORT, MERGE_SORT };
struct SortConfig {
    SortType type = SortType::RADIX_SORT;
    bool isDescend = false;
};
inline constexpr SortConfig DEFAULT_SORT_CONFIG{};

namespace detail {

// Values and indices stay apart. Equal values keep their order, and with no indices given they count from 0.
template <class T, class U>
void sort_values(const LocalTensor<T>& dst, const LocalTensor<U>* sorted_indices, const LocalTensor<T>& src,
                 const LocalTensor<U>* indices, Scratch scratch, int64_t count, SortConfig config, bool reuse,
                 emu::Site site) {
    static_assert(emu::kIs950<T>, "only Ascend 950 has Sort with a SortConfig");
    Composite call("Sort", site);
    call.reads(src, count).writes(dst, config.type == SortType::MERGE_SORT ? GetSortLen<T>(count) : count);
    if (indices) call.reads(*indices, count);
    if (sorted_indices) call.writes(*sorted_indices, count);
    const int64_t bytes = config.type == SortType::MERGE_SORT
                              ? 8 * count
                              : least::radix_sort(count, sizeof(T), sorted_indices ? sizeof(U) : 0, indices, reuse);
    if (!call.dirties(scratch, count * sizeof(T), bytes).emit(32 * sizeof(T), count * sizeof(T))) return;
    struct Entry {
        Element<T> value;
        Element<U> index;
    };
    Entry *entries = room_for<Entry>(2 * count), *merged = entries + count;
    bool open = false;
    for (int64_t i = 0; i < count; ++i) {
        entries[i] = {element(src, i), indices ? element(*indices, i) : Element<U>{U(i), false}};
        open |= entries[i].value.undefined;
    }
    merge_sort(entries, merged, count, [&](const Entry& a, const Entry& b) {
        return config.isDescend ? a.value.value > b.value.value : a.value.value < b.value.value;
    });
    for (int64_t i = 0; i < count; ++i) {
        put(dst, i, Element<T>{entries[i].value.value, open});
        if (sorted_indices)
            put(*sorted_indices, i, Element<U>{entries[i].index.value, open || entries[i].index.undefined});
    }
}

}  // namespace detail

#define BN3DLAB_SORTS(scratch, ...)                                                                                    \
    template <class T, bool isReuseSource = false, const SortConfig& config = DEFAULT_SORT_CONFIG>                     \
    inline void Sort(const LocalTensor<T>& dst, const LocalTensor<T>& src, __VA_ARGS__ uint32_t count, BN3DLAB_SITE) { \
        detail::sort_values<T, uint32_t>(dst, nullptr, src, nullptr, scratch, count, config, isReuseSource, site);     \
    }                                                                                                                  \
    template <class T, bool isReuseSource = false, const SortConfig& config = DEFAULT_SORT_CONFIG>                     \
    inline void Sort(const LocalTensor<T>& dst, const LocalTensor<uint32_t>& order, const LocalTensor<T>& src,         \
                     __VA_ARGS__ uint32_t count, BN3DLAB_SITE) {                                                       \
        detail::sort_values<T, uint32_t>(dst, &order, src, nullptr, scratch, count, config, isReuseSource, site);      \
    }                                                                                                                  \
    template <class T, class U, bool isReuseSource = false, const SortConfig& config = DEFAULT_SORT_CONFIG>            \
    inline void Sort(const LocalTensor<T>& dst, const LocalTensor<U>& order, const LocalTensor<T>& src,                \
                     const LocalTensor<U>& indices, __VA_ARGS__ uint32_t count, BN3DLAB_SITE) {                        \
        detail::sort_values(dst, &order, src, &indices, scratch, count, config, isReuseSource, site);                  \
    }                                                                                                                  \
    static_assert(true)
BN3DLAB_SORTS(nullptr, );
BN3DLAB_SORTS(&space, const LocalTensor<uint8_t>& space, );
#undef BN3DLAB_SORTS

// These chips sort the scores as they are.
template <class T>
inline void Concat(LocalTensor<T>& scores, const LocalTensor<T>& src, const LocalTensor<T>&, int32_t) {
    scores = src;
}

template <class T>
inline void Extract(const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices, const LocalTensor<T>& sorted,
                    int32_t repeats, BN3DLAB_SITE) {
    const int64_t count = 32 * int64_t{repeats};
    detail::Composite call("Extract", site);
    if (!call.reads(sorted, GetSortLen<T>(count)).writes(scores, count).writes(indices, count).emit(2, 8 * count))
        return;
    for (int64_t i = 0; i < count; ++i) {
        const auto index = detail::element(sorted.template ReinterpretCast<uint32_t>(), 2 * i + 1);
        detail::put(scores, i, detail::element(sorted, GetSortLen<T>(i)));
        detail::put(indices, i, index);
    }
}

template <class T>
inline void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& sources, const MrgSort4Info& info,
                    BN3DLAB_SITE) {
    detail::merge(dst, sources, info, site);
}

inline void GetMrgSortResult(uint16_t& a, uint16_t& b, uint16_t& c, uint16_t& d) {
    const uint16_t* taken = emu::locals().merged;
    a = taken[0], b = taken[1], c = taken[2], d = taken[3];
}

template <class T, bool stops = false>
inline void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& sources, const uint16_t lengths[4],
                    uint32_t taken[4], uint16_t validBit, int32_t repeats, BN3DLAB_SITE) {
    detail::merge(dst, sources, {lengths, stops, validBit, static_cast<uint16_t>(repeats)}, site);
    for (int list = 0; list < 4 && stops; ++list) taken[list] = emu::locals().merged[list];
}

}  // namespace AscendC
