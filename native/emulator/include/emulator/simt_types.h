// The short vectors of SIMT, and its conversions between types.
#pragma once
#include "language.h"
#include "simt_abi.h"

namespace bn3dlab::emu {

template <Rounding rounding>
inline double to_whole(double x) {
    return rounding == Rounding::Floor  ? __builtin_floor(x)
           : rounding == Rounding::Ceil ? __builtin_ceil(x)
           : rounding == Rounding::Away ? __builtin_round(x)
           : rounding == Rounding::Zero ? __builtin_trunc(x)
                                        : __builtin_rint(x);
}

// An integer result always saturates, and a float that keeps its type is rounded to a whole number.
template <class To, Rounding rounding, bool saturates = false, class From>
inline To converted(From value) {
    using Word = Unsigned<sizeof(To)>;
    if constexpr (std::is_integral_v<To>) {
        constexpr To most = To(Word(~Word{0}) >> std::is_signed_v<To>), least = std::is_signed_v<To> ? ~most : 0;
        const double x = to_whole<rounding>(double(value));
        return x != x ? 0 : x >= double(most) ? most : x <= double(least) ? least : To(x);
    } else if constexpr (std::is_same_v<To, From>) {
        return To(to_whole<rounding>(double(value)));
    } else {
        const long double x = value, size = __builtin_fabsl(x);
        Word bits = bit_cast<Word>(To(x));
        const auto size_at = [](Word at) { return __builtin_fabsl(float(bit_cast<To>(at))); };
        if (rounding > Rounding::Even && x == x && size_at(bits) != size) {
            const Word nearest = bits;
            bits -= size_at(bits) > size;
            if (rounding == Rounding::Odd) bits |= 1;
            if (rounding == (x < 0 ? Rounding::Floor : Rounding::Ceil)) ++bits;
            if (rounding == Rounding::Away)
                bits = size - size_at(bits) == size_at(bits + 1) - size ? bits + 1 : nearest;
        }
        if (saturates && x != x) return To(0);
        return bit_cast<To>(Word(bits - (saturates && __builtin_isinf(size_at(bits)))));
    }
}

namespace simt {

// The vendor's header of TopK leaves these in sight, and its operators use them.
constexpr uint32_t TWO = 2, THREE = 3, FOUR = 4;

template <class T>
struct alignas(2 * sizeof(T)) Pair {
    T x, y;
};
template <class T>
struct Triple {
    T x, y, z;
};
template <class T>
struct alignas(4 * sizeof(T)) Quadruple {
    T x, y, z, w;
};

#define BN3DLAB_VECTORS(name, T)                              \
    using name##2 = Pair<T>;                                  \
    using name##3 = Triple<T>;                                \
    using name##4 = Quadruple<T>;                             \
    template <class... None>                                  \
    inline auto make_##name##2(T x, T y, None...) {           \
        return Pair<T>{x, y};                                 \
    }                                                         \
    template <class... None>                                  \
    inline auto make_##name##3(T x, T y, T z, None...) {      \
        return Triple<T>{x, y, z};                            \
    }                                                         \
    template <class... None>                                  \
    inline auto make_##name##4(T x, T y, T z, T w, None...) { \
        return Quadruple<T>{x, y, z, w};                      \
    }
BN3DLAB_VECTORS(char, int8_t)
BN3DLAB_VECTORS(uchar, uint8_t)
BN3DLAB_VECTORS(short, int16_t)
BN3DLAB_VECTORS(ushort, uint16_t)
BN3DLAB_VECTORS(int, int32_t)
BN3DLAB_VECTORS(uint, uint32_t)
BN3DLAB_VECTORS(long, long)
BN3DLAB_VECTORS(ulong, unsigned long)
BN3DLAB_VECTORS(longlong, long long)
BN3DLAB_VECTORS(ulonglong, unsigned long long)
BN3DLAB_VECTORS(float, float)
#undef BN3DLAB_VECTORS

using half2 = Pair<half>;
using bfloat16x2_t = Pair<bfloat16_t>;
inline half2 make_half2(half x, half y) { return {x, y}; }
inline bfloat16x2_t make_bfloat162(bfloat16_t x, bfloat16_t y) { return {x, y}; }
inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline bfloat16x2_t __floats2bfloat162_rn(float x, float y) { return {x, y}; }
inline half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline bfloat16x2_t __float22bfloat162_rn(float2 pair) { return {pair.x, pair.y}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
inline float2 __bfloat1622float2(bfloat16x2_t pair) { return {pair.x, pair.y}; }

template <class T>
inline float __low2float(Pair<T> pair) {
    return pair.x;
}
template <class T>
inline float __high2float(Pair<T> pair) {
    return pair.y;
}

#define BN3DLAB_PAIRWISE(sign)                                                      \
    template <class F>                                                              \
    inline Pair<Float16<F>> operator sign(Pair<Float16<F>> a, Pair<Float16<F>> b) { \
        return {a.x sign b.x, a.y sign b.y};                                        \
    }
BN3DLAB_PAIRWISE(+)
BN3DLAB_PAIRWISE(-)
BN3DLAB_PAIRWISE(*)
BN3DLAB_PAIRWISE(/)
#undef BN3DLAB_PAIRWISE

inline float __half2float(half x) { return x; }
inline float __bfloat162float(bfloat16_t x) { return x; }
inline half __float2half(float x) { return x; }
inline bfloat16_t __float2bfloat16(float x) { return x; }
inline float __int_as_float(int32_t x) { return bit_cast<float>(x); }
inline float __uint_as_float(uint32_t x) { return bit_cast<float>(x); }
inline int32_t __float_as_int(float x) { return bit_cast<int32_t>(x); }
inline uint32_t __float_as_uint(float x) { return bit_cast<uint32_t>(x); }
inline half __ushort_as_half(uint16_t x) { return bit_cast<half>(x); }
inline bfloat16_t __ushort_as_bfloat16(uint16_t x) { return bit_cast<bfloat16_t>(x); }

// A kernel pays to compile only those that it calls, since they are templates.
#define BN3DLAB_CONVERT(name, From, To, rounding, saturates)        \
    template <class Result = To>                                    \
    inline Result name(From x) {                                    \
        return converted<Result, Rounding::rounding, saturates>(x); \
    }
#define BN3DLAB_ROUNDINGS(name, tail, From, To, saturates)       \
    BN3DLAB_CONVERT(name##_rn##tail, From, To, Even, saturates)  \
    BN3DLAB_CONVERT(name##_rz##tail, From, To, Zero, saturates)  \
    BN3DLAB_CONVERT(name##_rd##tail, From, To, Floor, saturates) \
    BN3DLAB_CONVERT(name##_ru##tail, From, To, Ceil, saturates)  \
    BN3DLAB_CONVERT(name##_rna##tail, From, To, Away, saturates)
#define BN3DLAB_BOTH_WAYS(a, A, b, B) \
    BN3DLAB_ROUNDINGS(__##a##2##b, , A, B, false) BN3DLAB_ROUNDINGS(__##b##2##a, , B, A, false)
#define BN3DLAB_INTEGERS(name, T)                       \
    BN3DLAB_ROUNDINGS(__##name##2##name, , T, T, false) \
    BN3DLAB_BOTH_WAYS(name, T, int, int32_t)            \
    BN3DLAB_BOTH_WAYS(name, T, uint, uint32_t)          \
    BN3DLAB_BOTH_WAYS(name, T, ll, long long)           \
    BN3DLAB_BOTH_WAYS(name, T, ull, unsigned long long)
BN3DLAB_INTEGERS(float, float)
BN3DLAB_INTEGERS(half, half)
BN3DLAB_INTEGERS(bfloat16, bfloat16_t)
BN3DLAB_BOTH_WAYS(half, half, bfloat16, bfloat16_t)
BN3DLAB_ROUNDINGS(__float2half, , float, half, false)
BN3DLAB_ROUNDINGS(__float2half, _sat, float, half, true)
BN3DLAB_ROUNDINGS(__float2bfloat16, , float, bfloat16_t, false)
BN3DLAB_ROUNDINGS(__float2bfloat16, _sat, float, bfloat16_t, true)
BN3DLAB_CONVERT(__float2half_ro, float, half, Odd, false)
#undef BN3DLAB_BOTH_WAYS
#undef BN3DLAB_CONVERT
#undef BN3DLAB_INTEGERS
#undef BN3DLAB_ROUNDINGS

}  // namespace simt
}  // namespace bn3dlab::emu

using namespace bn3dlab::emu::simt;
