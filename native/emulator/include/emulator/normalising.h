// The high-level calls of layer normalisation: in one piece, or by Welford's method for a long row.
#pragma once
#include "rows.h"

namespace AscendC {

enum class ReducePattern : uint32_t { AR };

struct LayerNormConfig {
    bool isNoBeta = false, isNoGamma = false, isOnlyOutput = false, isOutputRstd = true;
};
struct NormalizeConfig {
    ReducePattern reducePattern = ReducePattern::AR;
    int32_t aLength = -1;
    bool isNoBeta = false, isNoGamma = false, isOnlyOutput = false;
};
struct WelfordUpdateConfig {
    bool isInplace = false;
};
inline constexpr LayerNormConfig LNCFG_NORM{};
inline constexpr NormalizeConfig NLCFG_NORM{};
inline constexpr WelfordUpdateConfig WFUPDATE_DEFAULT_CFG{};

struct LayerNormPara {
    uint32_t aLength, rLength, rLengthWithPadding;
};
struct NormalizePara {
    uint32_t aLength, rLength, rLengthWithPadding;
};
struct WelfordUpdateParam {
    uint32_t rnLength, abLength, abComputeLength;
    float nRec;
};
struct WelfordFinalizePara {
    uint32_t rnLength, abLength, headCount, headCountLength, tailCount, tailCountLength;
    float abRec, rRec, rRecWithCorrection;
};

namespace detail {

// y = (x - mean) * rstd * gamma + beta, where gamma and beta may be absent.
template <class T, class U>
struct Affine {
    const LocalTensor<T>&y, &x;
    const LocalTensor<U>*gamma, *beta;
    Shape shape;

    void touch(Composite& call) const {
        if (shape.pitch != padded<T>(shape.pitch))
            emu::misuse("has an rLengthWithPadding that is not a multiple of 32 bytes", call.call);
        if (gamma) call.reads(*gamma, shape.length);
        if (beta) call.reads(*beta, shape.length);
        call.reads(x, shape).writes(y, shape);
    }

    int64_t bytes() const { return shape.count * shape.length * sizeof(float); }

    // Returns rstd.
    Real apply(int64_t row, Real mean, Real variance, float epsilon) const {
        const Real rstd{1 / __builtin_sqrt(variance.value + epsilon), variance.undefined};
        for (int64_t i = 0, at = row * shape.pitch; i < shape.length; ++i, ++at)
            put(y, at, (real(x, at) - mean) * rstd * (gamma ? real(*gamma, i) : 1) + (beta ? real(*beta, i) : 0));
        return rstd;
    }
};

template <class T, class U>
void layer_norm(const Affine<T, U>& affine, const LocalTensor<float>& means, const LocalTensor<float>& spreads,
                bool rstd, float epsilon, Scratch scratch, emu::Site site) {
    const Shape shape = affine.shape;
    Composite call("LayerNorm", site);
    affine.touch(call);
    call.writes(means, shape.count, sizeof(float)).writes(spreads, shape.count, sizeof(float));
    if (!call.dirties(scratch, shape.count * sizeof(float),
                      least::layer_norm(shape.count, shape.length, sizeof(T), rstd))
             .emit(12, affine.bytes()))
        return;
    for (int64_t row = 0; row < shape.count; ++row) {
        const Real mean = fold(Fold::Mean, affine.x, row * shape.pitch, shape.length, 1);
        Real variance;
        for (int64_t i = 0; i < shape.length; ++i) {
            const Real deviation = real(affine.x, row * shape.pitch + i) - mean;
            variance = variance + deviation * deviation / double(shape.length);
        }
        const Real inverse = affine.apply(row, mean, variance, epsilon);
        put(means, row, mean);
        put(spreads, row, rstd ? inverse : variance);
    }
}

template <class T, class U>
void normalize(const Affine<T, U>& affine, const LocalTensor<float>& rstds, const LocalTensor<float>& means,
               const LocalTensor<float>& variances, const NormalizeConfig& config, float epsilon, Scratch scratch,
               emu::Site site) {
    const int64_t rows = affine.shape.count;
    const int alignment = config.aLength == 1 ? sizeof(float) : emu::kBlock;
    Composite call("Normalize", site);
    affine.touch(call);
    call.reads(means, rows, alignment).reads(variances, rows, alignment).writes(rstds, rows, alignment);
    if (!call.dirties(scratch, rows * sizeof(float), least::normalize(rows, affine.shape.length, sizeof(T), sizeof(U)))
             .emit(6, affine.bytes()))
        return;
    for (int64_t row = 0; row < rows; ++row)
        put(rstds, row, affine.apply(row, real(means, row), real(variances, row), epsilon));
}

template <class T>
void welford_update(const LocalTensor<float>& newMeans, const LocalTensor<float>& newSquares,
                    const LocalTensor<float>& means, const LocalTensor<float>& squares, const LocalTensor<T>& x,
                    const WelfordUpdateParam& p, bool in_place, bool reuse, Scratch scratch, emu::Site site) {
    const int64_t count = p.abComputeLength, kept = in_place ? p.abLength : count;  // isInplace copies the rest over
    Composite call("WelfordUpdate", site);
    if (!emu::within("rnLength", p.rnLength, 1, 1, call.call) ||
        !emu::within("abComputeLength", count, 0, p.abLength, call.call))
        return;
    call.reads(x, count).reads(means, kept).reads(squares, kept).writes(newMeans, kept).writes(newSquares, kept);
    if (!call.dirties(scratch, count * sizeof(float), least::welford_update(sizeof(T), reuse))
             .emit(7, count * sizeof(float)))
        return;
    for (int64_t i = 0; i < kept; ++i) {
        const Real old = real(means, i), value = i < count ? real(x, i) : old, mean = old + (value - old) * p.nRec;
        put(newSquares, i, real(squares, i) + (value - old) * (value - mean));
        put(newMeans, i, mean);
    }
}

// Each lane has seen its count of values. With no counts that is headCount, or tailCount past headCountLength.
inline void welford_finalize(const LocalTensor<float>& mean, const LocalTensor<float>& variance,
                             const LocalTensor<float>& means, const LocalTensor<float>& squares,
                             const LocalTensor<int32_t>* counts, const WelfordFinalizePara& p, Scratch scratch,
                             emu::Site site) {
    const bool even = !counts && (!p.tailCount || !p.tailCountLength);
    const int64_t lanes = counts ? p.abLength : p.headCountLength + (even ? 0 : p.tailCountLength);
    const auto weight = [&](int64_t i) {
        return counts ? real(*counts, i) : Real(even ? p.rnLength : i < p.headCountLength ? p.headCount : p.tailCount);
    };
    Composite call("WelfordFinalize", site);
    if (counts) call.reads(*counts, lanes);
    call.reads(means, lanes).reads(squares, lanes).writes(mean, 1, sizeof(float)).writes(variance, 1, sizeof(float));
    if (!call.dirties(scratch, emu::kVector, least::welford_finalize(p.abLength)).emit(8, lanes * sizeof(float)))
        return;
    Real centre, spread;
    for (int64_t i = 0; i < lanes; ++i) centre = centre + real(means, i) * (even ? Real(p.abRec) : weight(i) * p.rRec);
    for (int64_t i = 0; i < lanes; ++i) {
        const Real deviation = real(means, i) - centre;
        spread = spread + real(squares, i) + deviation * deviation * weight(i);
    }
    put(mean, 0, centre);
    put(variance, 0, spread * p.rRec);
}

}  // namespace detail

// Each call comes with a scratch and without one.
#define BN3DLAB_NORMALISING(scratch, ...)                                                                             \
    template <class U, class T, bool isReuseSource = false, const LayerNormConfig& config = LNCFG_NORM>               \
    inline void LayerNorm(const LocalTensor<T>& y, const LocalTensor<float>& means, const LocalTensor<float>& rstds,  \
                          const LocalTensor<T>& x, const LocalTensor<U>& gamma, const LocalTensor<U>& beta,           \
                          float epsilon, __VA_ARGS__ const LayerNormPara& p, const LayerNormSeparateTiling&,          \
                          BN3DLAB_SITE) {                                                                             \
        static_assert(!config.isOnlyOutput, "LayerNorm does not take isOnlyOutput");                                  \
        detail::layer_norm<T, U>({y,                                                                                  \
                                  x,                                                                                  \
                                  config.isNoGamma ? nullptr : &gamma,                                                \
                                  config.isNoBeta ? nullptr : &beta,                                                  \
                                  {p.aLength, p.rLength, p.rLengthWithPadding}},                                      \
                                 means, rstds, config.isOutputRstd, epsilon, scratch, site);                          \
    }                                                                                                                 \
    template <class U, class T, bool isReuseSource = false, const NormalizeConfig& config = NLCFG_NORM>               \
    inline void Normalize(const LocalTensor<T>& y, const LocalTensor<float>& rstds, const LocalTensor<float>& means,  \
                          const LocalTensor<float>& variances, const LocalTensor<T>& x, const LocalTensor<U>& gamma,  \
                          const LocalTensor<U>& beta, __VA_ARGS__ float epsilon, const NormalizePara& p,              \
                          BN3DLAB_SITE) {                                                                             \
        static_assert(!config.isOnlyOutput, "Normalize does not take isOnlyOutput");                                  \
        detail::normalize<T, U>({y,                                                                                   \
                                 x,                                                                                   \
                                 config.isNoGamma ? nullptr : &gamma,                                                 \
                                 config.isNoBeta ? nullptr : &beta,                                                   \
                                 {p.aLength, p.rLength, p.rLengthWithPadding}},                                       \
                                rstds, means, variances, config, epsilon, scratch, site);                             \
    }                                                                                                                 \
    template <class T, class U, bool isReuseSource = false, const WelfordUpdateConfig& config = WFUPDATE_DEFAULT_CFG> \
    inline void WelfordUpdate(const LocalTensor<U>& newMeans, const LocalTensor<U>& newSquares,                       \
                              const LocalTensor<U>& means, const LocalTensor<U>& squares, const LocalTensor<T>& x,    \
                              __VA_ARGS__ const WelfordUpdateParam& p, BN3DLAB_SITE) {                                \
        detail::welford_update(newMeans, newSquares, means, squares, x, p, config.isInplace, isReuseSource, scratch,  \
                               site);                                                                                 \
    }                                                                                                                 \
    template <bool isReuseSource = false>                                                                             \
    inline void WelfordFinalize(const LocalTensor<float>& mean, const LocalTensor<float>& variance,                   \
                                const LocalTensor<float>& means, const LocalTensor<float>& squares,                   \
                                __VA_ARGS__ const WelfordFinalizePara& p, BN3DLAB_SITE) {                             \
        detail::welford_finalize(mean, variance, means, squares, nullptr, p, scratch, site);                          \
    }                                                                                                                 \
    template <bool isReuseSource = false>                                                                             \
    inline void WelfordFinalize(const LocalTensor<float>& mean, const LocalTensor<float>& variance,                   \
                                const LocalTensor<float>& means, const LocalTensor<float>& squares,                   \
                                const LocalTensor<int32_t>& counts, __VA_ARGS__ const WelfordFinalizePara& p,         \
                                BN3DLAB_SITE) {                                                                       \
        detail::welford_finalize(mean, variance, means, squares, &counts, p, scratch, site);                          \
    }                                                                                                                 \
    static_assert(true)
BN3DLAB_NORMALISING(nullptr, );
BN3DLAB_NORMALISING(&space, const LocalTensor<uint8_t>& space, );
#undef BN3DLAB_NORMALISING

}  // namespace AscendC
