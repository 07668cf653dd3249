// The aligned loads and stores, under the names that register_moves.h gives them. It is read twice.

template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& dst, T* address, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) != 15, "this LoadDist fills two registers");
    if constexpr (detail::shape(dist) == 14) {
        emu::Register odd;
        return emu::load_pair(dst, odd, address, detail::size<T>(dist), {"LoadAlign", site});
    }
    emu::load(dst, address, emu::Spread(detail::shape(dist)), detail::size<T>(dist), {"LoadAlign", site});
}

template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& dst, T* address, AddrReg offset, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, address + offset.elements, site);
}

template <class T, PostLiteral mode, LoadDist dist = LoadDist::DIST_NORM, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& dst, T*& address, int32_t stride, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, detail::step<mode>(address, stride), site);
}

template <class T, LoadDist dist, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& even, RegTensor<U>& odd, T* address, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) == 15, "this LoadDist fills one register");
    emu::load_pair(even, odd, address, detail::size<T>(dist), {"LoadAlign", site});
}

template <class T, LoadDist dist, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& even, RegTensor<U>& odd, T* address, AddrReg offset, BN3DLAB_SITE) {
    LoadAlign<T, dist>(even, odd, address + offset.elements, site);
}

template <class T, PostLiteral mode, LoadDist dist, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& even, RegTensor<U>& odd, T*& address, int32_t stride, BN3DLAB_SITE) {
    LoadAlign<T, dist>(even, odd, detail::step<mode>(address, stride), site);
}

template <class T, DataCopyMode, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& dst, T* address, uint32_t blockStride, const MaskReg& mask, BN3DLAB_SITE) {
    emu::load_blocks(dst, address, blockStride, mask, detail::size<T>(), {"LoadAlign", site});
}

template <class T, DataCopyMode blocks, PostLiteral mode, class U>
inline void BN3DLAB_LOAD(RegTensor<U>& dst, T*& address, uint32_t blockStride, uint32_t stride, const MaskReg& mask,
                         BN3DLAB_SITE) {
    LoadAlign<T, blocks>(dst, detail::step<mode>(address, int64_t{stride} * (emu::kBlock / sizeof(T))), blockStride,
                         mask, site);
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
inline void BN3DLAB_LOAD(MaskReg& dst, T* address, AddrReg offset = {}, BN3DLAB_SITE) {
    emu::load_mask(dst, address + offset.elements, static_cast<int>(dist), {"LoadAlign", site});
}

template <class T, PostLiteral mode, MaskDist dist = MaskDist::DIST_NORM>
inline void BN3DLAB_LOAD(MaskReg& dst, T*& address, int32_t stride, BN3DLAB_SITE) {
    LoadAlign<T, dist>(dst, detail::step<mode>(address, stride), {}, site);
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void BN3DLAB_STORE(T* address, const RegTensor<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) != 15, "this StoreDist takes two registers");
    emu::store(address, src, mask, emu::Gathering(detail::shape(dist)), detail::size<T>(dist), {"StoreAlign", site});
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void BN3DLAB_STORE(T* address, const RegTensor<U>& src, AddrReg offset, const MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(address + offset.elements, src, mask, site);
}

template <class T, PostLiteral mode, StoreDist dist = StoreDist::DIST_NORM, class U>
inline void BN3DLAB_STORE(T*& address, const RegTensor<U>& src, int32_t stride, const MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(detail::step<mode>(address, stride), src, mask, site);
}

// The chip ignores the mask of an interleaving store.
template <class T, StoreDist dist, class U>
inline void BN3DLAB_STORE(T* address, const RegTensor<U>& even, const RegTensor<U>& odd, const MaskReg&, BN3DLAB_SITE) {
    static_assert(detail::shape(dist) == 15, "this StoreDist takes one register");
    emu::store_pair(address, even, odd, detail::size<T>(dist), {"StoreAlign", site});
}

template <class T, StoreDist dist, class U>
inline void BN3DLAB_STORE(T* address, const RegTensor<U>& even, const RegTensor<U>& odd, AddrReg offset,
                          const MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, dist>(address + offset.elements, even, odd, mask, site);
}

template <class T, DataCopyMode, class U>
inline void BN3DLAB_STORE(T* address, const RegTensor<U>& src, uint32_t blockStride, const MaskReg& mask,
                          BN3DLAB_SITE) {
    emu::store_blocks(address, src, blockStride, mask, detail::size<T>(), {"StoreAlign", site});
}

template <class T, DataCopyMode blocks, PostLiteral mode, class U>
inline void BN3DLAB_STORE(T*& address, const RegTensor<U>& src, uint32_t blockStride, uint32_t stride,
                          const MaskReg& mask, BN3DLAB_SITE) {
    StoreAlign<T, blocks>(detail::step<mode>(address, int64_t{stride} * (emu::kBlock / sizeof(T))), src, blockStride,
                          mask, site);
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
inline void BN3DLAB_STORE(T* address, const MaskReg& src, AddrReg offset = {}, BN3DLAB_SITE) {
    static_assert(dist != MaskDist::DIST_DS, "a mask is stored with DIST_NORM or DIST_PACK");
    emu::store_mask(address + offset.elements, src, static_cast<int>(dist), {"StoreAlign", site});
}

template <class T, PostLiteral mode, MaskDist dist = MaskDist::DIST_NORM>
inline void BN3DLAB_STORE(T*& address, const MaskReg& src, int32_t stride, BN3DLAB_SITE) {
    StoreAlign<T, dist>(detail::step<mode>(address, stride), src, {}, site);
}

#undef BN3DLAB_LOAD
#undef BN3DLAB_STORE
