// What the AscendC kernels share, on both chips.
#pragma once
#include "kernel_operator.h"

namespace bn3dlab {

using fp32 = float;
using fp16 = half;
using bf16 = bfloat16_t;
using AscendC::CMPMODE;
using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::SELMODE;
using AscendC::TPosition;
using Scratch = AscendC::TBuf<TPosition::VECCALC>;

__aicore__ inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t Parts(int64_t length, int64_t part) { return (length + part - 1) / part; }
__aicore__ inline uint32_t Unsigned(int64_t value) { return static_cast<uint32_t>(value); }
__aicore__ inline int32_t Signed(int64_t value) { return static_cast<int32_t>(value); }

// On 910B one vector call does not wait for the last.
__aicore__ inline void Finish() { AscendC::PipeBarrier<PIPE_V>(); }

// For a TBuf, which orders nothing by itself.
template <HardEvent event>
__aicore__ inline void Await() {
    const auto id = static_cast<event_t>(GetTPipePtr()->FetchEventID(event));
    AscendC::SetFlag<event>(id);
    AscendC::WaitFlag<event>(id);
}

__aicore__ inline LocalTensor<float> Reserve(AscendC::TPipe& pipe, Scratch& buffer, int64_t items) {
    pipe.InitBuffer(buffer, Unsigned(items * 4));
    return buffer.Get<float>();
}

enum class Op { kAdd, kSub, kMul, kMulAdd, kCopy };

// `extent` is a count, or a mask, repeats and strides. kMulAdd is to * a + b, at twice the rate of MulAddDst.
template <Op op, typename... Extent>
__aicore__ inline void Issue(const LocalTensor<float>& to, const LocalTensor<float>& a, const LocalTensor<float>& b,
                             const Extent&... extent) {
    static_assert(op != Op::kCopy, "a copy has one source");
    if constexpr (op == Op::kAdd) AscendC::Add(to, a, b, extent...);
    if constexpr (op == Op::kSub) AscendC::Sub(to, a, b, extent...);
    if constexpr (op == Op::kMul) AscendC::Mul(to, a, b, extent...);
    if constexpr (op == Op::kMulAdd) AscendC::FusedMulAdd(to, a, b, extent...);
}

// Sets control bit 48, and returns what it was. At 0, its default, a cast to 16 bits turns Inf into the largest finite
// value and NaN into 0. Once a TPipe exists that holds whatever the cast's own trait says.
__aicore__ inline int64_t KeepSpecialValues(int64_t keep) {
#if __NPU_ARCH__ == 2201 && !(defined(BN3DLAB_CANN) && BN3DLAB_CANN >= 901)
    // Before CANN 9.1 the 910B has only the compiler's own instructions, which every release has.
    const uint64_t control = get_ctrl();
    set_ctrl(keep ? sbitset1(control, 48) : sbitset0(control, 48));
    return static_cast<int64_t>(control >> 48 & 1);
#elif defined(__NPU_ARCH__)
    const int64_t before = AscendC::GetCtrlSpr<48, 48>();
    AscendC::SetCtrlSpr<48, 48>(keep);
    return before;
#else
    return keep;  // the compiler's pass for the host only parses this
#endif
}

}  // namespace bn3dlab
