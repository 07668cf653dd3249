// The arithmetic of a SIMT thread. A function is computed in double and rounded once.
// The C names are templates, so that they give way to those of <math.h> or of the kernel.
#pragma once
#include "simt_types.h"

#define ASCRT_INF_F __builtin_inff()
#define ASCRT_NAN_F __builtin_nanf("")
#define ASCRT_MAX_NORMAL_F 0x1.fffffep127f
#define ASCRT_MIN_DENORM_F 0x1p-149f
#define ASCRT_NEG_ZERO_F (-0.0f)
#define ASCRT_ZERO_F 0.0f
#define ASCRT_ONE_F 1.0f
#define ASCRT_PI_F 3.14159265f
#define ASCRT_PIO2_F 1.57079633f
#define ASCRT_PIO4_F 0.785398163f
#define ASCRT_LN2_F 0.693147181f
#define ASCRT_L2E_F 1.44269504f
#define ASCRT_INF_FP16 half(ASCRT_INF_F)
#define ASCRT_NAN_FP16 half(ASCRT_NAN_F)
#define ASCRT_MAX_NORMAL_FP16 half(0x1.ffcp15f)
#define ASCRT_INF_BF16 bfloat16_t(ASCRT_INF_F)
#define ASCRT_NAN_BF16 bfloat16_t(ASCRT_NAN_F)
#define ASCRT_MAX_NORMAL_BF16 bfloat16_t(0x1.fep127f)

namespace bn3dlab::emu {

// A NaN gives way to a number.
template <class T>
inline T larger(T a, T b) {
    return a != a || a < b ? b : a;
}
template <class T>
inline T smaller(T a, T b) {
    return a != a || b < a ? b : a;
}

inline double sin_pi(double x) {
    return x == __builtin_rint(x) ? 0 * x : __builtin_sin(__builtin_remainder(x, 2) * 3.141592653589793);
}
inline double cos_pi(double x) { return sin_pi(0.5 - __builtin_fabs(__builtin_remainder(x, 2))); }

template <class T>
inline T high_product(T a, T b) {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
    return T(Wide(a) * Wide(b) >> 8 * sizeof(T));
}

}  // namespace bn3dlab::emu

#define BN3DLAB_UNARY(c_name, Name, result)        \
    namespace bn3dlab::emu::simt {                 \
    template <class... None>                       \
    inline float c_name(float value, None...) {    \
        const double x = value;                    \
        return float(result);                      \
    }                                              \
    }                                              \
    namespace AscendC::Simt {                      \
    template <class T>                             \
    inline T Name(T value) {                       \
        return T(emu::simt::c_name(float(value))); \
    }                                              \
    }                                              \
    static_assert(true)
#define BN3DLAB_BINARY(c_name, Name, result)                          \
    namespace bn3dlab::emu::simt {                                    \
    template <class... None>                                          \
    inline float c_name(float a, float b, None...) {                  \
        const double x = a, y = b;                                    \
        return float(result);                                         \
    }                                                                 \
    }                                                                 \
    namespace AscendC::Simt {                                         \
    template <class T>                                                \
    inline T Name(T a, T b) {                                         \
        static_assert(!std::is_integral_v<T>, #Name " takes floats"); \
        return T(emu::simt::c_name(float(a), float(b)));              \
    }                                                                 \
    }                                                                 \
    static_assert(true)
BN3DLAB_UNARY(sqrtf, Sqrt, __builtin_sqrt(x));
BN3DLAB_UNARY(rsqrtf, Rsqrt, 1 / __builtin_sqrt(x));
BN3DLAB_UNARY(cbrtf, Cbrt, __builtin_cbrt(x));
BN3DLAB_UNARY(rcbrtf, Rcbrt, 1 / __builtin_cbrt(x));
BN3DLAB_UNARY(exp10f, Exp10, __builtin_pow(10, x));
BN3DLAB_UNARY(sinpif, Sinpi, emu::sin_pi(x));
BN3DLAB_UNARY(cospif, Cospi, emu::cos_pi(x));
BN3DLAB_UNARY(tanpif, Tanpi, emu::sin_pi(x) / emu::cos_pi(x));
BN3DLAB_UNARY(erfinvf, Erfinv, __builtin_fabs(x) < 1e-5 ? x * 0.886226925452758 : emu::inverse_erfc(1 - x));
BN3DLAB_UNARY(erfcinvf, Erfcinv, emu::inverse_erfc(x));
BN3DLAB_UNARY(normcdff, Normcdf, __builtin_erfc(-x * 0.7071067811865476) / 2);
BN3DLAB_UNARY(nearbyintf, NearbyInt, __builtin_nearbyint(x));
BN3DLAB_UNARY(floorf, Floor, __builtin_floor(x));
BN3DLAB_UNARY(ceilf, Ceil, __builtin_ceil(x));
BN3DLAB_UNARY(truncf, Trunc, __builtin_trunc(x));
BN3DLAB_UNARY(rintf, Rint, __builtin_rint(x));
BN3DLAB_UNARY(roundf, Round, __builtin_round(x));
BN3DLAB_UNARY(expf, Exp, __builtin_exp(x));
BN3DLAB_UNARY(exp2f, Exp2, __builtin_exp2(x));
BN3DLAB_UNARY(expm1f, Expm1, __builtin_expm1(x));
BN3DLAB_UNARY(logf, Log, __builtin_log(x));
BN3DLAB_UNARY(log2f, Log2, __builtin_log2(x));
BN3DLAB_UNARY(log10f, Log10, __builtin_log10(x));
BN3DLAB_UNARY(log1pf, Log1p, __builtin_log1p(x));
BN3DLAB_UNARY(logbf, Logb, __builtin_logb(x));
BN3DLAB_UNARY(sinf, Sin, __builtin_sin(x));
BN3DLAB_UNARY(cosf, Cos, __builtin_cos(x));
BN3DLAB_UNARY(tanf, Tan, __builtin_tan(x));
BN3DLAB_UNARY(asinf, Asin, __builtin_asin(x));
BN3DLAB_UNARY(acosf, Acos, __builtin_acos(x));
BN3DLAB_UNARY(atanf, Atan, __builtin_atan(x));
BN3DLAB_UNARY(sinhf, Sinh, __builtin_sinh(x));
BN3DLAB_UNARY(coshf, Cosh, __builtin_cosh(x));
BN3DLAB_UNARY(tanhf, Tanh, __builtin_tanh(x));
BN3DLAB_UNARY(asinhf, Asinh, __builtin_asinh(x));
BN3DLAB_UNARY(acoshf, Acosh, __builtin_acosh(x));
BN3DLAB_UNARY(atanhf, Atanh, __builtin_atanh(x));
BN3DLAB_UNARY(erff, Erf, __builtin_erf(x));
BN3DLAB_UNARY(erfcf, Erfc, __builtin_erfc(x));
BN3DLAB_UNARY(tgammaf, Tgamma, __builtin_tgamma(x));
BN3DLAB_UNARY(lgammaf, Lgamma, __builtin_lgamma(x));
BN3DLAB_BINARY(powf, Pow, __builtin_pow(x, y));
BN3DLAB_BINARY(atan2f, Atan2, __builtin_atan2(x, y));
BN3DLAB_BINARY(hypotf, Hypot, __builtin_hypot(x, y));
BN3DLAB_BINARY(fdimf, Fdim, __builtin_fdim(x, y));
BN3DLAB_BINARY(fmodf, Mod, __builtin_fmod(x, y));
BN3DLAB_BINARY(remainderf, Remainder, __builtin_remainder(x, y));
BN3DLAB_BINARY(copysignf, CopySign, __builtin_copysign(x, y));
BN3DLAB_BINARY(rhypotf, Rhypot, 1 / __builtin_hypot(x, y));
#undef BN3DLAB_UNARY
#undef BN3DLAB_BINARY

namespace bn3dlab::emu::simt {

#define BN3DLAB_C(name, result, ...)         \
    template <class... None>                 \
    inline auto name(__VA_ARGS__, None...) { \
        return result;                       \
    }
BN3DLAB_C(fabsf, __builtin_fabsf(x), float x)
BN3DLAB_C(fmaxf, larger(x, y), float x, float y)
BN3DLAB_C(fminf, smaller(x, y), float x, float y)
BN3DLAB_C(fmaf, __builtin_fmaf(x, y, z), float x, float y, float z)
BN3DLAB_C(fdividef, x / y, float x, float y)
BN3DLAB_C(nextafterf, __builtin_nextafterf(x, y), float x, float y)
BN3DLAB_C(ldexpf, __builtin_ldexpf(x, n), float x, int n)
BN3DLAB_C(scalbnf, __builtin_ldexpf(x, n), float x, int n)
BN3DLAB_C(frexpf, __builtin_frexpf(x, n), float x, int* n)
BN3DLAB_C(modff, __builtin_modff(x, whole), float x, float* whole)
BN3DLAB_C(ilogbf, __builtin_ilogbf(x), float x)
BN3DLAB_C(sincosf, void((*sine = sinf(x), *cosine = cosf(x))), float x, float* sine, float* cosine)
BN3DLAB_C(normcdfinvf, float(-1.4142135623730951 * inverse_erfc(2.0 * x)), float x)
BN3DLAB_C(lroundf, (converted<long, Rounding::Away>(x)), float x)
BN3DLAB_C(llroundf, (converted<long long, Rounding::Away>(x)), float x)
BN3DLAB_C(lrintf, (converted<long, Rounding::Even>(x)), float x)
BN3DLAB_C(llrintf, (converted<long long, Rounding::Even>(x)), float x)
BN3DLAB_C(isnan, x != x, float x)
BN3DLAB_C(isinf, bool(__builtin_isinf(x)), float x)
BN3DLAB_C(isfinite, bool(__builtin_isfinite(x)), float x)
BN3DLAB_C(signbit, int(__builtin_signbit(x) != 0), float x)
BN3DLAB_C(labs, x < 0 ? -x : x, long x)
BN3DLAB_C(llabs, x < 0 ? -x : x, long long x)
BN3DLAB_C(umax, larger(x, y), unsigned x, unsigned y)
BN3DLAB_C(umin, smaller(x, y), unsigned x, unsigned y)
BN3DLAB_C(llmax, larger(x, y), long long x, long long y)
BN3DLAB_C(llmin, smaller(x, y), long long x, long long y)
BN3DLAB_C(ullmax, larger(x, y), unsigned long long x, unsigned long long y)
BN3DLAB_C(ullmin, smaller(x, y), unsigned long long x, unsigned long long y)
BN3DLAB_C(__expf, expf(x), float x)
BN3DLAB_C(__logf, logf(x), float x)
BN3DLAB_C(__floorf, floorf(x), float x)
BN3DLAB_C(__umulhi, high_product(x, y), uint32_t x, uint32_t y)
BN3DLAB_C(__mulhi, high_product(x, y), int32_t x, int32_t y)
BN3DLAB_C(__mul_i32toi64, uint64_t{x} * y, uint32_t x, uint32_t y)
BN3DLAB_C(__umul64hi, high_product(x, y), uint64_t x, uint64_t y)
BN3DLAB_C(__mul64hi, high_product(x, y), int64_t x, int64_t y)
BN3DLAB_C(__popc, __builtin_popcountll(x), uint64_t x)
BN3DLAB_C(__ffs, __builtin_ffsll(x), int64_t x)
#undef BN3DLAB_C

// Of half and bfloat16_t, and of their pairs.
#define BN3DLAB_HALVES(name, result)                    \
    template <class Format>                             \
    inline Float16<Format> h##name(Float16<Format> x) { \
        return result;                                  \
    }                                                   \
    template <class T>                                  \
    inline Pair<T> h2##name(Pair<T> pair) {             \
        return {h##name(pair.x), h##name(pair.y)};      \
    }
BN3DLAB_HALVES(cos, cosf(x))
BN3DLAB_HALVES(sin, sinf(x))
BN3DLAB_HALVES(tanh, tanhf(x))
BN3DLAB_HALVES(exp, expf(x))
BN3DLAB_HALVES(exp2, exp2f(x))
BN3DLAB_HALVES(exp10, exp10f(x))
BN3DLAB_HALVES(log, logf(x))
BN3DLAB_HALVES(log2, log2f(x))
BN3DLAB_HALVES(log10, log10f(x))
BN3DLAB_HALVES(sqrt, sqrtf(x))
BN3DLAB_HALVES(rsqrt, rsqrtf(x))
BN3DLAB_HALVES(floor, floorf(x))
BN3DLAB_HALVES(rint, rintf(x))
BN3DLAB_HALVES(ceil, ceilf(x))
BN3DLAB_HALVES(trunc, truncf(x))
BN3DLAB_HALVES(rcp, 1 / float(x))
#undef BN3DLAB_HALVES

#define BN3DLAB_GENERIC(name, result, ...) \
    template <class T>                     \
    inline auto name(__VA_ARGS__) {        \
        return result;                     \
    }
BN3DLAB_GENERIC(__hisnan, x != x, T x)
BN3DLAB_GENERIC(__hisinf, isinf(x), T x)
BN3DLAB_GENERIC(__habs, T(fabsf(x)), T x)
BN3DLAB_GENERIC(__hmax, larger(x, y), T x, T y)
BN3DLAB_GENERIC(__hmin, smaller(x, y), T x, T y)
BN3DLAB_GENERIC(__hfma, T(double(x) * double(y) + double(z)), T x, T y, T z)

}  // namespace bn3dlab::emu::simt

namespace AscendC::Simt {

BN3DLAB_GENERIC(Abs, x == T(0) ? T(0) : x < T(0) ? T(-x) : x, T x)
BN3DLAB_GENERIC(Max, emu::larger(x, y), T x, T y)
BN3DLAB_GENERIC(Min, emu::smaller(x, y), T x, T y)
BN3DLAB_GENERIC(Fma, T(__builtin_fmaf(x, y, z)), T x, T y, T z)
BN3DLAB_GENERIC(IsNan, x != x, T x)
BN3DLAB_GENERIC(IsInf, emu::simt::isinf(x), T x)
BN3DLAB_GENERIC(IsFinite, emu::simt::isfinite(x), T x)
BN3DLAB_GENERIC(Sincos, emu::simt::sincosf(x, &sine, &cosine), T x, T& sine, T& cosine)
BN3DLAB_GENERIC(MulHi, emu::high_product(x, y), T x, T y)
BN3DLAB_GENERIC(Popc, __builtin_popcountll(emu::bits_of(x)), T x)
BN3DLAB_GENERIC(Ffs, __builtin_ffsll(emu::bits_of(x)), T x)
BN3DLAB_GENERIC(Clz, int(8 * sizeof x) - (x ? 64 - __builtin_clzll(emu::bits_of(x)) : 0), T x)
#undef BN3DLAB_GENERIC

// The sum wraps, as on the chip, so the quotient is right only for a dividend whose top bit is clear.
template <class T>
inline T UintDiv(T dividend, T magic, T shift) {
    static_assert(std::is_unsigned_v<T> && sizeof(T) >= 4, "UintDiv takes uint32_t or uint64_t");
    return T(emu::high_product(dividend, magic) + dividend) >> shift;
}

enum class SatMode { NO_SAT, SAT };

template <class To, class From, RoundMode mode, SatMode saturation = SatMode::NO_SAT>
inline To Cast(From value) {
    static_assert(mode != RoundMode::CAST_HYBRID, "Simt::Cast in this mode is not emulated");
    constexpr auto rounding = mode == RoundMode::CAST_EVEN   ? emu::Rounding::Even
                              : mode == RoundMode::CAST_ZERO ? emu::Rounding::Zero
                                                             : emu::Rounding(mode);
    return emu::converted<To, rounding, saturation == SatMode::SAT>(value);
}

}  // namespace AscendC::Simt

namespace AscendC {

// For Simt::UintDiv. Kernels also pass a 0 whose results they never use, and the chip does not trap on it.
template <class T>
inline void GetUintDivMagicAndShift(T& magic, T& shift, T divisor) {
    using Wide = unsigned __int128;
    shift = divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0;
    magic = divisor ? T((((Wide{1} << shift) - divisor) << 8 * sizeof(T)) / divisor + 1) : 0;
}

}  // namespace AscendC
