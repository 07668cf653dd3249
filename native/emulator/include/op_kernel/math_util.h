// The rounding helpers that the vendor's operator library gives its kernels.
#pragma once
#include "../kernel_operator.h"

namespace Ops::Base {

template <class T>
constexpr T CeilDiv(T a, T b) {
    return b == 0 ? a : T((uint64_t(a) + uint64_t(b) - 1) / uint64_t(b));
}
template <class T>
constexpr T FloorDiv(T a, T b) {
    return b == 0 ? a : T(a / b);
}
template <class T>
constexpr T CeilAlign(T a, T b) {
    return T(CeilDiv(a, b) * b);
}
template <class T>
constexpr T FloorAlign(T a, T b) {
    return b == 0 ? T(0) : T(a / b * b);
}

}  // namespace Ops::Base
