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

}  // namespace detail

template <MemType src, MemType dst>
inline void LocalMemBar(BN3DLAB_SITE) {
    emu::memory_barrier(
        (src == MemType::VEC_STORE || src == MemType::VEC_ALL) && (dst == MemType::VEC_LOAD || dst == MemType::VEC_ALL),
        {"LocalMemBar", site});
}

template <class T>
inline AddrReg CreateAddrReg(uint16_t i0, uint32_t s0, uint16_t i1 = 0, uint32_t s1 = 0, uint16_t i2 = 0,
                             uint32_t s2 = 0, uint16_t i3 = 0, uint32_t s3 = 0) {
    return {i0 * s0 + i1 * s1 + i2 * s2 + i3 * s3};
}

template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void LoadAlign(RegTensor<U>& dst, T* address, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) != 15, "this LoadDist fills two registers");
    emu::load(dst, address, emu::Spread(detail::shape(dist)), detail::size<T>(dist), {"LoadAlign", site});
}

template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void LoadAlign(RegTensor<U>& dst, T* address, AddrReg offset, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, address + offset.elements, site);
}

template <class T, PostLiteral mode, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void LoadAlign(RegTensor<U>& dst, T*& address, int32_t stride, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, detail::step<mode>(address, stride), site);
}

template <class T, LoadDist dist, class U>
inline void LoadAlign(RegTensor<U>& even, RegTensor<U>& odd, T* address, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) == 15, "this LoadDist fills one register");
    emu::load_pair(even, odd, address, detail::size<T>(dist), {"LoadAlign", site});
}

template <class T, DataCopyMode, class U>
inline void LoadAlign(RegTensor<U>& dst, T* address, uint32_t blockStride, MaskReg& mask, BN3DLAB_SITE) {
    emu::load_blocks(dst, address, blockStride, mask, detail::size<T>(), {"LoadAlign", site});
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
inline void LoadAlign(MaskReg& dst, T* address, BN3DLAB_SITE) {
    emu::load_mask(dst, address, dist == MaskDist::DIST_US, {"LoadAlign", site});
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void StoreAlign(T* address, RegTensor<U>& src, MaskReg& mask, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) != 15, "this StoreDist takes two registers");
    emu::store(address, src, mask, emu::Gathering(detail::shape(dist)), detail::size<T>(dist), {"StoreAlign", site});
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void StoreAlign(T* address, RegTensor<U>& src, AddrReg offset, MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(address + offset.elements, src, mask, site);
}

template <class T, PostLiteral mode, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void StoreAlign(T*& address, RegTensor<U>& src, int32_t stride, MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(detail::step<mode>(address, stride), src, mask, site);
}

// The chip ignores the mask of an interleaving store.
template <class T, StoreDist dist, class U>
inline void StoreAlign(T* address, RegTensor<U>& even, RegTensor<U>& odd, MaskReg&, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) == 15, "this StoreDist takes one register");
    emu::store_pair(address, even, odd, detail::size<T>(dist), {"StoreAlign", site});
}

template <class T, DataCopyMode, class U>
inline void StoreAlign(T* address, RegTensor<U>& src, uint32_t blockStride, MaskReg& mask, BN3DLAB_SITE) {
    emu::store_blocks(address, src, blockStride, mask, detail::size<T>(), {"StoreAlign", site});
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
inline void StoreAlign(T* address, MaskReg& src, BN3DLAB_SITE) {
    static_assert(dist == MaskDist::DIST_NORM, "a mask is stored only with DIST_NORM");
    emu::store_mask(address, src, {"StoreAlign", site});
}

// The older spelling of the plain load and store.
template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void DataCopy(RegTensor<U>& dst, T* address, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, address, site);
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void DataCopy(T* address, RegTensor<U>& src, MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(address, src, mask, site);
}

template <class T = DefaultType, class U>
inline void Load(RegTensor<U>& dst, T* address, BN3DLAB_SITE) {
    emu::load(dst, address, emu::Spread::Unaligned, detail::size<T>(), {"Load", site});
}

template <class T = DefaultType, PostLiteral mode = PostLiteral::POST_MODE_UPDATE, class U>
inline void StoreUnAlign(T*& address, RegTensor<U>& src, UnalignRegForStore& held, uint32_t count, BN3DLAB_SITE) {
    static_assert(mode == PostLiteral::POST_MODE_UPDATE, "StoreUnAlign takes only POST_MODE_UPDATE");
    emu::store_unaligned(detail::step<mode>(address, count), src, held, int64_t{count} * detail::size<T>(),
                         {"StoreUnAlign", site});
}

template <class T, PostLiteral mode = PostLiteral::POST_MODE_UPDATE>
inline void StoreUnAlignPost(T*& address, UnalignRegForStore& held, int32_t stride, BN3DLAB_SITE) {
    emu::store_remainder(held, {"StoreUnAlignPost", site});
    detail::step<mode>(address, stride);
}

template <class T = DefaultType, class U>
inline void Store(T* address, RegTensor<U>& src, uint32_t count = emu::kVector / sizeof(T), BN3DLAB_SITE) {
    UnalignRegForStore held;
    StoreUnAlign(address, src, held, count, site);
    StoreUnAlignPost(address, held, 0, site);
}

template <class T0 = DefaultType, class T1, class T2 = DefaultType, class U, class I>
inline void Gather(RegTensor<U>& dst, T1* base, RegTensor<I>& index, MaskReg& mask, BN3DLAB_SITE) {
    static_assert(sizeof(U) == sizeof(T1) && sizeof(I) == sizeof(U) && sizeof(U) > 1 && std::is_unsigned_v<I>,
                  "Gather is emulated for 16-bit or 32-bit data, with an unsigned index of the same width");
    emu::gather(dst, base, index, mask, detail::size<U>(), {"Gather", site});
}

}  // namespace AscendC::Reg
