// A block of rows as it arrives in UB, which is what both kinds of arithmetic are given.
#pragma once
#include "include/ascend.h"
#include "tiling_data.h"

namespace bn3dlab {

using Floats = LocalTensor<float>;

struct Scalars {
    float eps;
    float scale;       // 1 / (1 - dropout_ratio)
    float reciprocal;  // 1 / C
};

// d_out, x and the small inputs share a buffer, since the 910B has ids for only eight. u has its own: it is needed
// later.
template <typename T>
struct Inputs {
    __aicore__ inline Inputs(const LocalTensor<T>& buffer, const TilingData& t)
        : dOut(buffer),
          x(dOut[Unsigned(t.tileItems)]),
          mean(x[Unsigned(t.tileItems)].template ReinterpretCast<float>()),
          var(mean[Unsigned(t.rowItems)]),
          mask(var[Unsigned(t.rowItems)].template ReinterpretCast<uint8_t>()) {}

    LocalTensor<T> dOut, x;
    Floats mean, var;
    LocalTensor<uint8_t> mask;
};

// The steps of a block, in order. Each arithmetic says after which of them it has done with an input buffer.
enum class Step { kStart, kMakeDU, kMakeDX };

// A copy in fp32.
template <typename T>
__aicore__ inline void CopyWide(const Floats& to, const LocalTensor<T>& from, int64_t count) {
    if constexpr (AscendC::IsSameType<T, float>::value) {
        AscendC::Muls(to, from, 1.0f, Signed(count));
    } else {
        AscendC::Cast(to, from, AscendC::RoundMode::CAST_NONE, Unsigned(count));
    }
}

// One step on `count` elements, which has finished on V when this returns.
template <Op op>
__aicore__ inline void Apply(const Floats& to, const Floats& a, const Floats& b, int64_t count) {
    Issue<op>(to, a, b, Signed(count));
    Finish();
}

}  // namespace bn3dlab
