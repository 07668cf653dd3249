// Loads and stores between UB and registers.
#pragma once
#include "register_types.h"

namespace AscendC::Reg {

namespace detail {

template <class Dist>
constexpr int shape(Dist dist) {
    return static_cast<int>(dist) >> 4;
}

template <class T, class Dist>
constexpr int size(Dist dist) {
    return static_cast<int>(dist) & 15 ? static_cast<int>(dist) & 15 : size<T>();
}

// With POST_MODE_UPDATE the stride moves the pointer afterwards; otherwise it is an offset.
template <PostLiteral mode, class T>
T* step(T*& address, int64_t stride) {
    if (mode == PostLiteral::POST_MODE_NORMAL) return address + stride;
    address += stride;
    return address - stride;
}

template <class Index, class Data>
constexpr bool indexes() {
    return std::is_unsigned_v<Index> &&
           (sizeof(Data) == 8 ? sizeof(Index) >= 4 : sizeof(Index) == (sizeof(Data) + 1) / 2 * 2);
}

// 64-bit data takes the first half of a 32-bit index.
template <class Data, class I>
decltype(auto) widened(const RegTensor<I>& index, emu::Call call) {
    if constexpr (sizeof(Data) == 8 && sizeof(I) == 4) {
        RegTensor<uint64_t> wide;
        emu::unpack_lanes(wide, index, emu::Type::U32, emu::Type::U64, false, call);
        return wide;
    } else {
        return index;
    }
}

}  // namespace detail

template <MemType src, MemType dst>
inline void LocalMemBar(BN3DLAB_SITE) {
    constexpr bool after_stores = src == MemType::VEC_STORE || src == MemType::VEC_ALL,
                   after_loads = src == MemType::VEC_LOAD || src == MemType::VEC_ALL;
    constexpr bool stores_wait = dst == MemType::VEC_STORE || dst == MemType::VEC_ALL,
                   loads_wait = dst == MemType::VEC_LOAD || dst == MemType::VEC_ALL;
    emu::memory_barrier({after_stores && loads_wait, after_loads && stores_wait, after_stores && stores_wait},
                        {"LocalMemBar", site});
}

template <class T>
inline AddrReg CreateAddrReg(uint16_t i0, uint32_t s0, uint16_t i1 = 0, uint32_t s1 = 0, uint16_t i2 = 0,
                             uint32_t s2 = 0, uint16_t i3 = 0, uint32_t s3 = 0) {
    return {i0 * s0 + i1 * s1 + i2 * s2 + i3 * s3};
}

// Each load and store also has its older name, DataCopy, so this file is read once for each name.
#define BN3DLAB_LOAD LoadAlign
#define BN3DLAB_STORE StoreAlign
#include "register_aligned.h"
#define BN3DLAB_LOAD DataCopy
#define BN3DLAB_STORE DataCopy
#include "register_aligned.h"

template <class T = DefaultType, class U>
inline void Load(RegTensor<U>& dst, T* address, BN3DLAB_SITE) {
    emu::load(dst, address, emu::Spread::Unaligned, detail::size<T>(), {"Load", site});
}

#define BN3DLAB_UNALIGNED(Pre, Load, Store, Post)                                                                     \
    template <class T>                                                                                                \
    inline void Pre(UnalignRegForLoad& held, T* address) {                                                            \
        held.address = (char*)address;                                                                                \
    }                                                                                                                 \
    template <class T = DefaultType, PostLiteral mode = PostLiteral::POST_MODE_UPDATE, class U>                       \
    inline void Load(RegTensor<U>& dst, UnalignRegForLoad& held, T*& address, uint32_t stride, BN3DLAB_SITE) {        \
        static_assert(mode == PostLiteral::POST_MODE_UPDATE, #Load " takes only POST_MODE_UPDATE");                   \
        emu::load_unaligned(dst, detail::step<mode>(address, stride), held, stride * sizeof(T), detail::size<T>(),    \
                            {#Load, site});                                                                           \
    }                                                                                                                 \
    template <class T = DefaultType, class U>                                                                         \
    inline void Load(RegTensor<U>& dst, UnalignRegForLoad& held, T* address, BN3DLAB_SITE) {                          \
        emu::load_unaligned(dst, address, held, emu::kVector, detail::size<T>(), {#Load, site});                      \
    }                                                                                                                 \
    template <class T = DefaultType, PostLiteral mode = PostLiteral::POST_MODE_UPDATE, class U>                       \
    inline void Store(T*& address, const RegTensor<U>& src, UnalignRegForStore& held, uint32_t count, BN3DLAB_SITE) { \
        static_assert(mode == PostLiteral::POST_MODE_UPDATE, #Store " takes only POST_MODE_UPDATE");                  \
        emu::store_unaligned(detail::step<mode>(address, count), src, held, int64_t{count} * detail::size<T>(),       \
                             {#Store, site});                                                                         \
    }                                                                                                                 \
    template <class T = DefaultType, PostLiteral = PostLiteral::POST_MODE_UPDATE, class U>                            \
    inline void Store(T* address, const RegTensor<U>& src, UnalignRegForStore& held, BN3DLAB_SITE) {                  \
        emu::Locals& counts = emu::locals();                                                                          \
        emu::store_unaligned((char*)address + counts.squeezed_stored, src, held, counts.squeezed_last,                \
                             {#Store, site});                                                                         \
        counts.squeezed_stored += counts.squeezed_last;                                                               \
    }                                                                                                                 \
    template <class T, PostLiteral mode = PostLiteral::POST_MODE_UPDATE>                                              \
    inline void Post(T*& address, UnalignRegForStore& held, int32_t stride, BN3DLAB_SITE) {                           \
        emu::store_remainder(held, {#Post, site});                                                                    \
        detail::step<mode>(address, stride);                                                                          \
    }                                                                                                                 \
    template <class T>                                                                                                \
    inline void Post(T*, UnalignRegForStore& held, BN3DLAB_SITE) {                                                    \
        emu::store_remainder(held, {#Post, site});                                                                    \
    }                                                                                                                 \
    static_assert(true)
BN3DLAB_UNALIGNED(LoadUnAlignPre, LoadUnAlign, StoreUnAlign, StoreUnAlignPost);
BN3DLAB_UNALIGNED(DataCopyUnAlignPre, DataCopyUnAlign, DataCopyUnAlign, DataCopyUnAlignPost);
#undef BN3DLAB_UNALIGNED

template <class T = DefaultType, class U>
inline void Store(T* address, const RegTensor<U>& src, uint32_t count = emu::kVector / sizeof(T), BN3DLAB_SITE) {
    UnalignRegForStore held;
    StoreUnAlign(address, src, held, count, site);
    StoreUnAlignPost(address, held, 0, site);
}

// An 8-bit element has a 16-bit lane, whose high byte Gather clears and Scatter ignores.
#define BN3DLAB_INDEXED(Gather, Scatter)                                                                            \
    template <class T0 = DefaultType, class T1, class T2 = DefaultType, class U, class I>                           \
    inline void Gather(RegTensor<U>& dst, T1* base, const RegTensor<I>& index, const MaskReg& mask, BN3DLAB_SITE) { \
        static_assert(sizeof(U) == (sizeof(T1) + 1) / 2 * 2 && detail::indexes<I, T1>(),                            \
                      #Gather " takes an unsigned index as wide as the data, and 16-bit lanes for 8-bit data");     \
        emu::gather(dst, base, detail::widened<T1>(index, {#Gather, site}), mask, detail::size<U>(), sizeof(T1),    \
                    {#Gather, site});                                                                               \
    }                                                                                                               \
    template <class T = DefaultType, class T2 = DefaultType, class U, class I>                                      \
    inline void Scatter(T* base, const RegTensor<U>& src, const RegTensor<I>& index, const MaskReg& mask,           \
                        BN3DLAB_SITE) {                                                                             \
        static_assert(sizeof(U) == sizeof(T) && detail::indexes<I, U>(),                                            \
                      #Scatter " takes an unsigned index as wide as the data, and of 16 bits for 8-bit data");      \
        emu::scatter(base, src, detail::widened<U>(index, {#Scatter, site}), mask, sizeof(U) > 1 ? sizeof(U) : 2,   \
                     sizeof(U), {#Scatter, site});                                                                  \
    }                                                                                                               \
    static_assert(true)
BN3DLAB_INDEXED(Gather, Scatter);
BN3DLAB_INDEXED(DataCopyGather, DataCopyScatter);
#undef BN3DLAB_INDEXED

}  // namespace AscendC::Reg
