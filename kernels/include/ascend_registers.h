// Register code on Ascend950: loads and stores that widen and narrow.
#pragma once
#include "include/ascend.h"

namespace bn3dlab {

namespace Reg = AscendC::Reg;

constexpr uint32_t kStep = 64;  // fp32 values in a register
constexpr Reg::CastTrait kWiden = {Reg::RegLayout::ZERO, Reg::SatMode::UNKNOWN, Reg::MaskMergeMode::ZEROING,
                                   AscendC::RoundMode::UNKNOWN};
constexpr Reg::CastTrait kNarrow = {Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING,
                                    AscendC::RoundMode::CAST_RINT};

template <typename T>
__aicore__ inline __ubuf__ T* Address(const LocalTensor<T>& tensor) {
    return reinterpret_cast<__ubuf__ T*>(tensor.GetPhyAddr());
}

template <typename T>
__simd_callee__ inline void LoadWide(Reg::RegTensor<float>& wide, __ubuf__ T* from, Reg::MaskReg& mask) {
    if constexpr (sizeof(T) == sizeof(float)) {
        Reg::LoadAlign(wide, from);
    } else {
        Reg::RegTensor<T> narrow;
        Reg::LoadAlign<T, Reg::LoadDist::DIST_UNPACK_B16>(narrow, from);
        Reg::Cast<float, T, kWiden>(wide, narrow, mask);
    }
}

template <typename T>
__simd_callee__ inline void StoreNarrow(__ubuf__ T* to, Reg::RegTensor<float>& wide, Reg::MaskReg& mask) {
    if constexpr (sizeof(T) == sizeof(float)) {
        Reg::StoreAlign(to, wide, mask);
    } else {
        Reg::RegTensor<T> narrow;
        Reg::Cast<T, float, kNarrow>(narrow, wide, mask);
        Reg::StoreAlign<T, Reg::StoreDist::DIST_PACK_B32>(to, narrow, mask);
    }
}

}  // namespace bn3dlab
