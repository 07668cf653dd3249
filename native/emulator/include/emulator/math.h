// The high-level math and activation functions. Each is a row: its name, about how many instructions the vendor's
// code takes for it, its least scratch for half and for float in repeats of 256 bytes, and its value.
#pragma once
#include "composite.h"

namespace AscendC {

enum class ErfAlgo { PADE_APPROXIMATION, SUBSECTION_POLYNOMIAL_APPROXIMATION };
enum class TanhAlgo { INTRINSIC, SUBSECTION_COMPENSATION };
enum class SinAlgo { POLYNOMIAL_APPROXIMATION, RADIAN_REDUCTION };
enum class CosAlgo { POLYNOMIAL_APPROXIMATION, RADIAN_REDUCTION };
enum class AtanAlgo { TAYLOR_EXPANSION, POLYNOMIAL_APPROXIMATION };
enum class PowerAlgo { INTRINSIC, DOUBLE_FLOAT_TECH };
enum class FmodAlgo { NORMAL, ITERATION_COMPENSATION };

namespace detail {

// The choice of algorithm changes no value here.
template <class Algo>
struct Method {
    Algo algo{};
};
template <>
struct Method<FmodAlgo> {
    FmodAlgo algo{};
    uint32_t iterationNum = 11;
};
template <class Algo>
inline constexpr Method<Algo> kDefaultMethod{};

// The 950 computes these in registers, so it needs none of the UB that is left over.
inline int64_t needed(Scratch scratch, int64_t least) { return scratch || !emu::kIs950<> ? least : 0; }

template <class T>
void map(const LocalTensor<T>& dst, const LocalTensor<T>& src, Scratch scratch, int64_t least, int64_t count,
         double (*function)(double, double), Real parameter, int steps, const char* name, emu::Site site) {
    Composite call(name, site);
    call.reads(src, count)
        .writes(dst, count)
        .keeps_apart(dst, src, count)
        .dirties(scratch, count * sizeof(T), needed(scratch, least));
    if (!call.emit(steps, count * sizeof(T))) return;
    for (int64_t i = 0; i < count; ++i) {
        const Real x = real(src, i);
        put(dst, i, Real{function(x.value, parameter.value), x.undefined || parameter.undefined});
    }
}

template <class T>
void map(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, Scratch scratch, int64_t least,
         int64_t count, double (*function)(double, double), int steps, const char* name, emu::Site site) {
    Composite call(name, site);
    call.reads(a, count).reads(b, count).writes(dst, count).keeps_apart(dst, a, count).keeps_apart(dst, b, count);
    if (!call.dirties(scratch, count * sizeof(T), needed(scratch, least)).emit(steps, count * sizeof(T))) return;
    for (int64_t i = 0; i < count; ++i) {
        const Real x = real(a, i), y = real(b, i);
        put(dst, i, Real{function(x.value, y.value), x.undefined || y.undefined});
    }
}

// An integer's power wraps, and is 0 for a negative exponent unless the base is 1 or -1.
template <class T>
double power(double x, double y) {
    if constexpr (std::is_integral_v<T>) {
        if (y < 0 && __builtin_fabs(x) != 1) return 0;
        uint32_t result = 1, base = uint32_t(int64_t(x));
        for (uint64_t left = uint64_t(__builtin_fabs(y)); left; left >>= 1, base *= base) result *= left & 1 ? base : 1;
        return T(result);
    }
    return __builtin_pow(x, y);
}

inline double sigmoid(double x) { return 1 / (1 + __builtin_exp(-x)); }

}  // namespace detail

using ErfConfig = detail::Method<ErfAlgo>;
using TanhConfig = detail::Method<TanhAlgo>;
using SinConfig = detail::Method<SinAlgo>;
using CosConfig = detail::Method<CosAlgo>;
using AtanConfig = detail::Method<AtanAlgo>;
using PowerConfig = detail::Method<PowerAlgo>;
using FmodConfig = detail::Method<FmodAlgo>;

#define BN3DLAB_TEMPLATE(Algo) \
    template <class T, bool isReuseSource = false, const detail::Method<Algo>& = detail::kDefaultMethod<Algo>>
#define BN3DLAB_OF(expression) [](double x, [[maybe_unused]] double y) -> double { return expression; }

// With or without a scratch, and with or without a count.
#define BN3DLAB_FUNCTION(Name, Algo, steps, for_half, for_float, expression)                                          \
    BN3DLAB_TEMPLATE(Algo)                                                                                            \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scratch scratch, uint32_t count,   \
                     emu::Site site) {                                                                                \
        static_assert(detail::kIsReal<T>, #Name " is emulated for half and float");                                   \
        detail::map(dst, src, scratch, detail::least::repeats<T>(for_half, for_float), count, BN3DLAB_OF(expression), \
                    0, steps, #Name, site);                                                                           \
    }                                                                                                                 \
    BN3DLAB_TEMPLATE(Algo)                                                                                            \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch,       \
                     detail::Count count = {}, BN3DLAB_SITE) {                                                        \
        Name<T, isReuseSource>(dst, src, &scratch, count.or_all(src), site);                                          \
    }                                                                                                                 \
    BN3DLAB_TEMPLATE(Algo)                                                                                            \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count = UINT32_MAX,               \
                     BN3DLAB_SITE) {                                                                                  \
        Name<T, isReuseSource>(dst, src, nullptr, detail::Count(count).or_all(src), site);                            \
    }                                                                                                                 \
    BN3DLAB_PLAIN(Name, (dst, a, count, BN3DLAB_CALLER), const L& dst, const L& a, uint32_t count)

namespace detail {
// With no count, a call takes the whole of its source.
struct Count {
    Count(uint32_t given = UINT32_MAX) : value(given) {}
    template <class T>
    uint32_t or_all(const LocalTensor<T>& source) const {
        return value == UINT32_MAX ? source.GetSize() : value;
    }
    uint32_t value;
};
}  // namespace detail

BN3DLAB_FUNCTION(Sigmoid, int, 5, 1, 1, detail::sigmoid(x));
BN3DLAB_FUNCTION(Tanh, TanhAlgo, 8, 4, 1, __builtin_tanh(x));
BN3DLAB_FUNCTION(Erf, ErfAlgo, 26, 8, 3, __builtin_erf(x));
BN3DLAB_FUNCTION(Erfc, int, 45, 16, 7, __builtin_erfc(x));
BN3DLAB_FUNCTION(Sin, SinAlgo, 32, 8, 3 - isReuseSource, __builtin_sin(x));
BN3DLAB_FUNCTION(Cos, CosAlgo, 34, 8, 3 - isReuseSource, __builtin_cos(x));
BN3DLAB_FUNCTION(Tan, int, 36, 10, 4, __builtin_tan(x));
BN3DLAB_FUNCTION(Asin, int, 50, 6, 2, __builtin_asin(x));
BN3DLAB_FUNCTION(Acos, int, 52, 6, 2, __builtin_acos(x));
BN3DLAB_FUNCTION(Atan, AtanAlgo, 60, 12, 5, __builtin_atan(x));
BN3DLAB_FUNCTION(Sinh, int, 6, 4, 1, __builtin_sinh(x));
BN3DLAB_FUNCTION(Cosh, int, 6, 6, 2, __builtin_cosh(x));
BN3DLAB_FUNCTION(Asinh, int, 20, 3, 3, __builtin_asinh(x));
BN3DLAB_FUNCTION(Acosh, int, 6, 2, 1, __builtin_acosh(x));
BN3DLAB_FUNCTION(Atanh, int, 6, 4, 1, __builtin_atanh(x));
BN3DLAB_FUNCTION(Log, int, 2, 0, 0, __builtin_log(x));
BN3DLAB_FUNCTION(Log2, int, 3, 1, 0, __builtin_log2(x));
BN3DLAB_FUNCTION(Log10, int, 3, 0, 0, __builtin_log10(x));
BN3DLAB_FUNCTION(Sign, int, 6, 3, 3, (x > 0) - (x < 0));
BN3DLAB_FUNCTION(Floor, int, 2, 2, 0, __builtin_floor(x));
BN3DLAB_FUNCTION(Ceil, int, 2, 2, 1, __builtin_ceil(x));
BN3DLAB_FUNCTION(Round, int, 2, !emu::kIs950<T>, 0, __builtin_nearbyint(x));
BN3DLAB_FUNCTION(Trunc, int, 2, 2, 1, __builtin_trunc(x));
BN3DLAB_FUNCTION(Frac, int, 3, 4, 0, x - __builtin_trunc(x));
BN3DLAB_FUNCTION(Silu, int, 5, 0, 0, x* detail::sigmoid(x));

// The tanh form, as the vendor defines it.
template <class T, bool highPrecision = false, bool highPerformance = false>
inline void Gelu(const LocalTensor<T>& dst, const LocalTensor<T>& src, detail::Scratch scratch, uint32_t count,
                 emu::Site site) {
    static_assert(detail::kIsReal<T>, "Gelu is emulated for half and float");
    detail::map(dst, src, scratch, 3 * emu::kVector, count,
                BN3DLAB_OF(x * detail::sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))), 0, 14, "Gelu", site);
}
template <class T, bool highPrecision = false, bool highPerformance = false>
inline void Gelu(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& scratch,
                 uint32_t count, BN3DLAB_SITE) {
    Gelu(dst, src, &scratch, count, site);
}
template <class T, bool highPrecision = false, bool highPerformance = false>
inline void Gelu(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, BN3DLAB_SITE) {
    Gelu(dst, src, nullptr, count, site);
}

template <class T, bool isReuseSource = false>
inline void Swish(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, detail::Scalar<T> beta,
                  BN3DLAB_SITE) {
    static_assert(detail::kIsReal<T>, "Swish is emulated for half and float");
    const LocalTensor<uint8_t> none;
    detail::map(dst, src, &none, 0, count, BN3DLAB_OF(x * detail::sigmoid(y * x)), detail::real(beta), 5, "Swish",
                site);
}

// Either operand of Power may be a scalar.
#define BN3DLAB_OF_TWO(Name, Algo, steps, function)                                                                   \
    namespace detail {                                                                                                \
    template <class T, class A, class B>                                                                              \
    void Name##_of(const LocalTensor<T>& dst, const A& a, const B& b, Scratch scratch, Count count, emu::Site site) { \
        static_assert(kIsReal<T> || std::is_same_v<T, int32_t> || (emu::kIs950<T> && kIsNumber<T> && sizeof(T) <= 4), \
                      #Name " does not take this element type");                                                      \
        if constexpr (!kIsLocal<A>) {                                                                                 \
            map(dst, b, scratch, least::of_##Name<T>(false, count.or_all(b)), count.or_all(b),                        \
                BN3DLAB_OF(function(y, x)), real(T(a)), steps, #Name, site);                                          \
        } else if constexpr (!kIsLocal<B>) {                                                                          \
            map(dst, a, scratch, least::of_##Name<T>(false, count.or_all(a)), count.or_all(a),                        \
                BN3DLAB_OF(function(x, y)), real(T(b)), steps, #Name, site);                                          \
        } else {                                                                                                      \
            map(dst, a, b, scratch, least::of_##Name<T>(true, count.or_all(a)), count.or_all(a),                      \
                BN3DLAB_OF(function(x, y)), steps, #Name, site);                                                      \
        }                                                                                                             \
    }                                                                                                                 \
    }                                                                                                                 \
    template <class T, bool isReuseSource = false, const detail::Method<Algo>& = detail::kDefaultMethod<Algo>,        \
              class A, class B>                                                                                       \
    inline void Name(const LocalTensor<T>& dst, const A& a, const B& b, const LocalTensor<uint8_t>& scratch,          \
                     detail::Count count = {}, BN3DLAB_SITE) {                                                        \
        detail::Name##_of(dst, a, b, &scratch, count, site);                                                          \
    }                                                                                                                 \
    template <class T, bool isReuseSource = false, const detail::Method<Algo>& = detail::kDefaultMethod<Algo>,        \
              class A, class B>                                                                                       \
    inline void Name(const LocalTensor<T>& dst, const A& a, const B& b, detail::Count count = {}, BN3DLAB_SITE) {     \
        detail::Name##_of(dst, a, b, nullptr, count, site);                                                           \
    }                                                                                                                 \
    static_assert(true)
BN3DLAB_OF_TWO(Power, PowerAlgo, 30, power<T>);
BN3DLAB_OF_TWO(Fmod, FmodAlgo, 12, __builtin_fmod);
#undef BN3DLAB_TEMPLATE
#undef BN3DLAB_OF
#undef BN3DLAB_FUNCTION
#undef BN3DLAB_OF_TWO

struct FmaConfig {
    bool isReuseSource = false;
};
inline constexpr FmaConfig DEFAULT_FMA_CONFIG{};

// a * b + c, rounded once. It needs no scratch.
template <const FmaConfig& = DEFAULT_FMA_CONFIG, class T>
inline void Fma(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c,
                uint32_t count, BN3DLAB_SITE) {
    static_assert(emu::kIs950<T> && detail::kIsReal<T>, "only Ascend 950 has Fma, for half and float");
    detail::Composite call("Fma", site);
    const LocalTensor<T> sources[] = {a, b, c};
    for (const LocalTensor<T>& source : sources) call.reads(source, count).keeps_apart(dst, source, count);
    if (!call.writes(dst, count).emit(1, count * sizeof(T))) return;
    for (uint32_t i = 0; i < count; ++i)
        detail::put(dst, i, detail::real(a, i) * detail::real(b, i) + detail::real(c, i));
}

template <const FmaConfig& config = DEFAULT_FMA_CONFIG, class T>
inline void Fma(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c,
                const LocalTensor<uint8_t>&, uint32_t count, BN3DLAB_SITE) {
    Fma<config>(dst, a, b, c, count, site);
}

template <class T>
inline void ArithProgression(const LocalTensor<T>& dst, detail::Scalar<T> first, detail::Scalar<T> step, int32_t count,
                             BN3DLAB_SITE) {
    if (!detail::Composite("ArithProgression", site).writes(dst, count).emit(2, count * sizeof(T))) return;
    for (int32_t i = 0; i < count; ++i) detail::put(dst, i, detail::real(first) + detail::real(step) * i);
}

template <class T>
inline void Arange(const LocalTensor<T>& dst, detail::Scalar<T> first, detail::Scalar<T> step, int32_t count,
                   BN3DLAB_SITE) {
    ArithProgression(dst, first, step, count, site);
}

}  // namespace AscendC
