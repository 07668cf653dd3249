// The loads into float registers, and the stores from them, that the vendor's operator library gives its kernels.
#pragma once
#include "../kernel_operator.h"

namespace ops {

using namespace AscendC;

constexpr Reg::CastTrait castTraitB162B32{Reg::RegLayout::ZERO, Reg::SatMode::UNKNOWN, Reg::MaskMergeMode::ZEROING,
                                          RoundMode::UNKNOWN},
    castTraitB322B16{Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT},
    castTraitB322Int16{Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_TRUNC},
    castTraitB322Int32 = castTraitB322Int16, castTraitB162Int8 = castTraitB322Int16;

template <class T>
void LoadOneTensorForDtypeT(T* from, Reg::RegTensor<float>& dst, const Reg::MaskReg& mask, uint32_t offset,
                            BN3DLAB_SITE) {
    if constexpr (SupportType<T, half, bfloat16_t>()) {
        Reg::RegTensor<T> narrow;
        Reg::LoadAlign<T, Reg::LoadDist::DIST_UNPACK_B16>(narrow, from + offset, site);
        Reg::Cast<float, T, castTraitB162B32>(dst, narrow, mask, site);
    } else {
        Reg::LoadAlign(dst, (float*)from + offset, site);
    }
}

template <class T>
void LoadTwoTensorForDtypeT(T* a, T* b, Reg::RegTensor<float>& dstA, Reg::RegTensor<float>& dstB,
                            const Reg::MaskReg& maskA, const Reg::MaskReg& maskB, uint32_t offsetA, uint32_t offsetB,
                            BN3DLAB_SITE) {
    LoadOneTensorForDtypeT(a, dstA, maskA, offsetA, site);
    LoadOneTensorForDtypeT(b, dstB, maskB, offsetB, site);
}

// Floats are rounded to nearest, and integers towards zero. 8-bit ones go through half.
template <class T>
void StoreOneTensorForDtypeT(T* to, const Reg::RegTensor<float>& src, const Reg::MaskReg& mask, uint32_t offset,
                             BN3DLAB_SITE) {
    Reg::RegTensor<T> result;
    if constexpr (sizeof(T) == 1) {
        Reg::RegTensor<half> between;
        Reg::Cast<half, float, castTraitB322Int16>(between, src, mask, site);
        Reg::Cast<T, half, castTraitB162Int8>(result, between, mask, site);
    } else if constexpr (SupportType<T, int16_t, int32_t>()) {
        Reg::Cast<T, float, castTraitB322Int16>(result, src, mask, site);
    } else if constexpr (SupportType<T, half, bfloat16_t>()) {
        Reg::Cast<T, float, castTraitB322B16>(result, src, mask, site);
    } else {
        return Reg::StoreAlign((float*)to + offset, src, mask, site);
    }
    using Dist = Reg::StoreDist;
    constexpr Dist dist = sizeof(T) == 1   ? Dist::DIST_PACK4_B32
                          : sizeof(T) == 2 ? Dist::DIST_PACK_B32
                                           : Dist::DIST_NORM;
    Reg::StoreAlign<T, dist>(to + offset, result, mask, site);
}

template <class T>
void LoadUnAlignOneTensor(T*& from, Reg::RegTensor<float>& dst, Reg::UnalignReg& held, const Reg::MaskReg& mask,
                          uint32_t stride, BN3DLAB_SITE) {
    if constexpr (SupportType<T, half, bfloat16_t>()) {
        Reg::RegTensor<T> narrow;
        Reg::LoadUnAlign(narrow, held, from, stride, site);
        Reg::UnPack((Reg::RegTensor<uint32_t>&)narrow, (Reg::RegTensor<uint16_t>&)narrow, site);
        Reg::Cast<float, T, castTraitB162B32>(dst, narrow, mask, site);
    } else {
        Reg::LoadUnAlign(dst, held, from, stride, site);
    }
}

template <class T>
void StoreUnAlignOneTensor(T*& to, const Reg::RegTensor<float>& src, Reg::UnalignReg& held, const Reg::MaskReg& mask,
                           uint32_t count, BN3DLAB_SITE) {
    if constexpr (SupportType<T, half, bfloat16_t>()) {
        Reg::RegTensor<T> narrow;
        Reg::Cast<T, float, castTraitB322B16>(narrow, src, mask, site);
        Reg::Pack((Reg::RegTensor<uint16_t>&)narrow, (Reg::RegTensor<uint32_t>&)narrow, site);
        Reg::StoreUnAlign(to, narrow, held, count, site);
    } else {
        Reg::StoreUnAlign(to, src, held, count, site);
    }
}

}  // namespace ops
