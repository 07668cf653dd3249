// The repair of special values. Built with REPAIR_OFF, REPAIR_INF or REPAIR_FULL.
// It works element by element from the inputs, so a result depends neither on its neighbours nor on the path.
#pragma once
#include <math.h>

#include "arithmetic.h"

namespace bn3dlab {

struct Element {
    float grads, x, diff_scale, diff_offset, scale, mean, variance;
};

#if defined(REPAIR_FULL)
BN3DLAB_INLINE Ints needs_repair(Vec y) { return ((Bits)y & 0x7f800000) == 0x7f800000; }

// No product or quotient of these fp32 values leaves float64's range.
template <class T>
float repaired(float, const Element& e, const Parameters& p) {
    const double s = sqrt(double{e.variance} + p.epsilon);
    const double y =
        (e.grads - e.diff_scale * (double{e.x} - e.mean) / (p.num * s) - e.diff_offset / p.num) * e.scale / s;
    float rounded = static_cast<float>(y);
    // A 16-bit result is rounded again. Rounding to odd first makes the two roundings act as one.
    if (sizeof(T) == 2 && isfinite(rounded) && rounded != y && !(read<uint32_t>(&rounded) & 1))
        rounded = nextafterf(rounded, y > rounded ? INFINITY : -INFINITY);
    return rounded;
}
#elif defined(REPAIR_INF)
// Zeros too: condA turns -0 into +0.
BN3DLAB_INLINE Ints needs_repair(Vec y) { return (((Bits)y & 0x7f800000) == 0x7f800000) | (y == 0); }

// Upstream's three rules. Each needs a true Inf in s, grads or diff_offset.
template <class T>
float repaired(float plain, const Element& e, const Parameters& p) {
    const float r = static_cast<float>(1.0 / p.num), s = sqrtf(e.variance + p.epsilon);
    const float t_a = ((e.x - e.mean) * e.diff_scale) * r, t1 = e.grads - t_a / s;
    const float sign = e.scale > 0 ? 1 : -1;
    if (!isfinite(e.x / 2 - e.mean / 2) || !isfinite(e.diff_scale)) return plain;
    if (isinf(s) && isfinite(e.grads) && isfinite(e.diff_offset) && isfinite(e.scale)) return 0;  // condA
    if (!isfinite(s)) return plain;
    if (isinf(e.grads) && e.grads * t_a > 0 && e.diff_offset != e.grads) return e.grads * sign;             // condB
    if (isfinite(e.grads) && isinf(e.diff_offset) && t1 * e.diff_offset > 0) return -e.diff_offset * sign;  // condC
    return plain;
}
#else
BN3DLAB_INLINE Ints needs_repair(Vec) { return Ints{}; }

template <class T>
float repaired(float plain, const Element&, const Parameters&) {
    return plain;
}
#endif

template <class T>
struct Repair {
    Parameters p;
    const T *grads, *x;
    int64_t channels, plane;

    // `y` is the plain result for `count` elements, `stride` apart from `i` on. None of them is written yet.
    // Out of line, to keep it out of the loops' code.
    __attribute__((noinline, cold)) Vec lanes(Vec y, int64_t i, int64_t stride, int64_t count) const {
        T some_grads[kLanes]{}, some_x[kLanes]{};
        for (int64_t lane = 0; lane < count; ++lane)
            some_grads[lane] = grads[i + lane * stride], some_x[lane] = x[i + lane * stride];
        const Vec wide_grads = load(some_grads), wide_x = load(some_x);
        const Ints needed = needs_repair(y);
        int64_t c = i / plane % channels, offset = i % plane;
        for (int64_t lane = 0; lane < count; ++lane) {
            const Element e{wide_grads[lane], wide_x[lane], p.diff_scale[c], p.diff_offset[c],
                            p.scale[c],       p.mean[c],    p.variance[c]};
            if (needed[lane]) y[lane] = repaired<T>(y[lane], e, p);
            for (offset += stride; offset >= plane; offset -= plane) c = c + 1 == channels ? 0 : c + 1;
        }
        return y;
    }

    BN3DLAB_INLINE Vec operator()(Vec y, int64_t i, int64_t stride, int64_t count = kLanes) const {
        return all_have(~(Bits)needs_repair(y), 1) ? y : lanes(y, i, stride, count);
    }
};

}  // namespace bn3dlab
