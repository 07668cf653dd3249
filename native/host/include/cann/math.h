// Ops::Base's integer helpers, with their answers for a divisor of 0.
#pragma once

namespace Ops::Base {

template <class T>
std::enable_if_t<std::is_integral_v<T>, T> FloorDiv(T x, T y) {
    return y ? x / y : x;
}

template <class T>
std::enable_if_t<std::is_arithmetic_v<T>, T> CeilDiv(T x, T y) {
    return y ? x / y + (x % y != 0 && (x < 0) == (y < 0)) : x;
}

template <class T>
std::enable_if_t<std::is_integral_v<T>, T> FloorAlign(T x, T unit) {
    return unit ? x / unit * unit : 0;
}

template <class T>
std::enable_if_t<std::is_integral_v<T>, T> CeilAlign(T x, T unit) {
    T aligned;
    return __builtin_mul_overflow(CeilDiv(x, unit), unit, &aligned) ? std::numeric_limits<T>::max() : aligned;
}

template <class T>
std::enable_if_t<std::is_floating_point_v<T>, bool> IsFloatEqual(T a, T b) {
    if (std::isnan(a) || std::isnan(b)) return false;
    if (std::isinf(a) || std::isinf(b)) return std::signbit(a) == std::signbit(b);
    return std::fabs(a - b) <= std::numeric_limits<T>::epsilon();
}

inline uint64_t LastPow2(uint64_t n) { return uint64_t{1} << (63 - __builtin_clzll(n | 1)); }

struct SplitResult {
    int32_t splitCount = 0;
    int64_t splitFactor = 0, splitTailFactor = 0;
};

inline bool SplitIntoEqualByParts(int64_t length, int32_t parts, SplitResult& split) {
    if (length <= 0 || parts <= 0) return false;
    const int64_t piece = CeilDiv<int64_t>(length, parts);
    split = {static_cast<int32_t>(CeilDiv(length, piece)), piece, (length - 1) % piece + 1};
    return true;
}

inline bool SplitIntoEqualByFactor(int64_t length, int32_t piece, SplitResult& split) {
    if (length <= 0 || piece <= 0) return false;
    split = {static_cast<int32_t>(CeilDiv<int64_t>(length, piece)), length > piece ? piece : 0,
             (length - 1) % piece + 1};
    return true;
}

}  // namespace Ops::Base
