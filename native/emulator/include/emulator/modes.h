// The registers that outlive a kernel: control bits, the vector mask, the atomic mode and the loops of copies.
#pragma once
#include "language.h"

namespace AscendC {

enum class MaskMode : uint8_t { NORMAL, COUNTER };
enum class DataCopyMVType : uint8_t { UB_TO_OUT, OUT_TO_UB };

inline void InitSocState() { emu::init_soc_state(); }

template <int8_t first, int8_t last>
inline int64_t GetCtrlSpr() {
    static_assert(first == last && (first == 48 || first == 50 || first == 59 || first == 60),
                  "only control bits 48, 50, 59 and 60 are emulated");
    static_assert(first == 48 || emu::kIs950<>, "only Ascend 950 has this control bit");
    return emu::control_bit(first);
}

template <int8_t first, int8_t last>
inline void SetCtrlSpr(int64_t value, BN3DLAB_SITE) {
    const emu::Call call{"SetCtrlSpr", site};
    emu::within("the value", value, 0, 1, call);
    if (GetCtrlSpr<first, last>() != (value & 1)) emu::set_control_bit(first, value & 1);
}

template <int8_t first, int8_t last>
inline void ResetCtrlSpr() {
    SetCtrlSpr<first, last>(first == 60);
}

inline void SetMaskCount(BN3DLAB_SITE) { emu::set_mask_mode(true, {"SetMaskCount", site}); }
inline void SetMaskNorm(BN3DLAB_SITE) { emu::set_mask_mode(false, {"SetMaskNorm", site}); }
inline void ResetMask() { emu::set_vector_mask(~0ull, ~0ull); }

template <class T, MaskMode = MaskMode::NORMAL>
inline void SetVectorMask(uint64_t high, uint64_t low) {
    emu::set_vector_mask(high, low);
}

template <class T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(int32_t count, BN3DLAB_SITE) {
    constexpr bool counter = mode == MaskMode::COUNTER;
    if (!emu::within("a length of", count, 0, counter ? INT32_MAX : emu::kVector / sizeof(T), {"SetVectorMask", site}))
        return;
    const auto ones = [](int bits) { return bits >= 64 ? ~0ull : bits > 0 ? (1ull << bits) - 1 : 0; };
    counter ? emu::set_vector_mask(0, count) : emu::set_vector_mask(ones(count - 64), ones(count));
}

struct AscendCUtils {
    template <class T>
    static void SetMask(uint64_t high, uint64_t low) {
        SetVectorMask<T>(high, low);
    }
    template <class T>
    static void SetMask(int32_t count, BN3DLAB_SITE) {
        SetVectorMask<T>(count, site);
    }
    static constexpr int32_t GetC0Count(int32_t size) { return emu::kBlock / size; }
    static constexpr int32_t GetBitSize(int32_t bytes) { return 8 * bytes; }
    static void ResetMask() { AscendC::ResetMask(); }
};

inline void SetDeqScale(half scale) { emu::set_dequantise_scale(scale); }

#define BN3DLAB_ATOMIC(op)                                                           \
    template <class T>                                                               \
    inline void SetAtomic##op(BN3DLAB_SITE) {                                        \
        static_assert(sizeof(T) < 8, "copies have no atomic mode for 64-bit types"); \
        emu::set_atomic(emu::Op::op, emu::type_of<T>(), {"SetAtomic" #op, site});    \
    }                                                                                \
    static_assert(true)
BN3DLAB_ATOMIC(Add);
BN3DLAB_ATOMIC(Max);
BN3DLAB_ATOMIC(Min);
#undef BN3DLAB_ATOMIC
inline void DisableDmaAtomic() { emu::set_atomic(emu::Op::Move, emu::Type::None, {}); }
inline void SetAtomicNone() { DisableDmaAtomic(); }

#if __NPU_ARCH__ == 3510
struct LoopModeParams {
    LoopModeParams() {}
    LoopModeParams(uint32_t size1, uint32_t size2, uint64_t source1, uint64_t target1, uint64_t source2,
                   uint64_t target2)
        : loop1Size(size1),
          loop2Size(size2),
          loop1SrcStride(source1),
          loop1DstStride(target1),
          loop2SrcStride(source2),
          loop2DstStride(target2) {}
    uint32_t loop1Size = 0, loop2Size = 0;
    uint64_t loop1SrcStride = 0, loop1DstStride = 0, loop2SrcStride = 0, loop2DstStride = 0;
};

inline void SetLoopModePara(const LoopModeParams& p, DataCopyMVType way, BN3DLAB_SITE) {
    emu::set_copy_loops(way == DataCopyMVType::OUT_TO_UB,
                        {{p.loop1Size, p.loop2Size},
                         {int64_t(p.loop1SrcStride), int64_t(p.loop2SrcStride)},
                         {int64_t(p.loop1DstStride), int64_t(p.loop2DstStride)}},
                        {"SetLoopModePara", site});
}
inline void ResetLoopModePara(DataCopyMVType way) { emu::set_copy_loops(way == DataCopyMVType::OUT_TO_UB, {}, {}); }
#endif

}  // namespace AscendC
