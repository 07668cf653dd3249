// The few of the compiler's own instructions that kernels mix into the API.
#pragma once
#include "modes.h"
#include "pipe.h"

inline void pipe_barrier(pipe_t pipe, BN3DLAB_SITE) {
    pipe == PIPE_S ? bn3dlab::emu::misuse("does not accept PIPE_S", {"pipe_barrier", site})
                   : bn3dlab::emu::barrier(bn3dlab::emu::Pipe(pipe), {"pipe_barrier", site});
}

inline int64_t clz(uint64_t value) { return value ? __builtin_clzll(value) : 64; }
inline int64_t bcnt1(uint64_t value) { return __builtin_popcountll(value); }
inline int64_t bcnt0(uint64_t value) { return bcnt1(~value); }
inline int64_t sff1(uint64_t value) { return __builtin_ffsll(static_cast<long long>(value)) - 1; }
inline int64_t sff0(uint64_t value) { return sff1(~value); }

inline uint64_t sbitset0(uint64_t value, int bit) { return value & ~(uint64_t{1} << bit); }
inline uint64_t sbitset1(uint64_t value, int bit) { return value | uint64_t{1} << bit; }

// The whole control register. Its bits other than 48 and 60 read as 0.
inline int64_t get_ctrl() {
    const int64_t global = bn3dlab::emu::kIs950<> && bn3dlab::emu::control_bit(60);
    return int64_t{bn3dlab::emu::control_bit(48)} << 48 | global << 60;
}

inline void set_ctrl(uint64_t value, BN3DLAB_SITE) {
    const uint64_t changed = value ^ get_ctrl();
    for (int bit = 0; bit < 64; ++bit) {
        if (!(changed >> bit & 1)) continue;
        if (bit != 48 && !(bit == 60 && bn3dlab::emu::kIs950<>))
            bn3dlab::emu::trap("changes a control bit that is not emulated", {"set_ctrl", site});
        bn3dlab::emu::set_control_bit(bit, value >> bit & 1);
    }
}

#if __NPU_ARCH__ == 3510
#include "register_compute.h"

inline constexpr bn3dlab::emu::Fence VST_VLD{true, false, false}, VLD_VST{false, true, false},
    VST_VST{false, false, true}, VV_ALL{true, true, true};
inline void mem_bar(bn3dlab::emu::Fence fence, BN3DLAB_SITE) { bn3dlab::emu::memory_barrier(fence, {"mem_bar", site}); }

using vector_bool = AscendC::Reg::MaskReg;
inline constexpr struct PostUpdate {
} POST_UPDATE;
inline constexpr struct AllLanes {
} PAT_ALL;

#define BN3DLAB_MASKS(bits)                                                                                            \
    inline vector_bool plt_b##bits(uint32_t& remaining, PostUpdate, BN3DLAB_SITE) {                                    \
        return AscendC::Reg::UpdateMask<uint##bits##_t>(remaining, site);                                              \
    }                                                                                                                  \
    inline vector_bool pset_b##bits(AllLanes, BN3DLAB_SITE) { return AscendC::Reg::CreateMask<uint##bits##_t>(site); } \
    static_assert(true)
BN3DLAB_MASKS(8);
BN3DLAB_MASKS(16);
BN3DLAB_MASKS(32);
#undef BN3DLAB_MASKS
#endif
