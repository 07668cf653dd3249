// The formula for one vector, in either arithmetic, and what it needs per channel.
// y is finish(with_grads(grads, of_x(x))). finish_quickly gives the same bits wherever its own result is ordinary.
#pragma once
#include "include/simd.h"

namespace bn3dlab {

struct Parameters {
    const float *diff_scale, *diff_offset, *scale, *mean, *variance;
    float epsilon;
    double num;
};

// The five steps, each operation rounded once to fp32. The build forbids fusing them.
struct Chain {
    enum { kMean, kDiffScale, kS, kOffset, kScale, kInverseS, kCoefficients };
    float r;

    explicit Chain(const Parameters& p) : r(static_cast<float>(1.0 / p.num)) {}

    BN3DLAB_INLINE void coefficients(const Parameters& p, int64_t c, float* k) const {
        k[kMean] = p.mean[c];
        k[kDiffScale] = p.diff_scale[c];
        k[kS] = __builtin_sqrtf(p.variance[c] + p.epsilon);
        k[kOffset] = p.diff_offset[c] * r;
        k[kScale] = p.scale[c];
        const float inverse_s = 1 / k[kS];
        k[kInverseS] = k[kS] >= 0x1p-30f ? inverse_s : __builtin_nanf("");
    }

    BN3DLAB_INLINE Vec of_x(Vec x, const Vec* k) const {
        const Vec t_a = ((x - k[kMean]) * k[kDiffScale]) * r;
        return t_a / k[kS];
    }

    BN3DLAB_INLINE Vec with_grads(Vec grads, Vec from_x, const Vec* k) const {
        const Vec t1 = grads - from_x;
        const Vec t2 = t1 - k[kOffset];
        return t2 * k[kScale];
    }

    BN3DLAB_INLINE Vec finish(Vec dividend, const Vec* k) const { return dividend / k[kS]; }

    // Two divisions can keep the divider busier than the memory. A product with 1/s, corrected once by its
    // residual, is the correctly rounded quotient unless the residual underflows. It cannot, when the quotient is
    // at least 2^-63 and s at least 2^-30. A smaller s, an Inf or an overflowing product all give NaN here.
    BN3DLAB_INLINE Vec finish_quickly(Vec dividend, const Vec* k) const {
        if (!RECIPROCAL || !kHasFused) return finish(dividend, k);
        const Vec estimate = dividend * k[kInverseS];
        return fused(fused(-estimate, k[kS], dividend), k[kInverseS], estimate);
    }
};

// y = A grads + B (x - mean) + K. The mean stays out of K: B x and K would cancel at a large mean.
struct Folded {
    enum { kMean, kA, kB, kK, kCoefficients };
    double r;

    explicit Folded(const Parameters& p) : r(1.0 / p.num) {}

    BN3DLAB_INLINE void coefficients(const Parameters& p, int64_t c, float* k) const {
        const double inverse_s = 1.0 / __builtin_sqrt(double{p.variance[c]} + p.epsilon);
        const double a = p.scale[c] * inverse_s;
        k[kMean] = p.mean[c];
        k[kA] = static_cast<float>(a);
        k[kB] = static_cast<float>(-a * p.diff_scale[c] * r * inverse_s);
        k[kK] = static_cast<float>(-a * p.diff_offset[c] * r);
    }

    BN3DLAB_INLINE Vec of_x(Vec x, const Vec* k) const { return fused(k[kB], x - k[kMean], k[kK]); }
    BN3DLAB_INLINE Vec with_grads(Vec grads, Vec from_x, const Vec* k) const { return fused(k[kA], grads, from_x); }
    BN3DLAB_INLINE Vec finish(Vec y, const Vec*) const { return y; }
    BN3DLAB_INLINE Vec finish_quickly(Vec y, const Vec*) const { return y; }
};

}  // namespace bn3dlab
