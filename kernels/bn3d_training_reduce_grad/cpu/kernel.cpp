// BN3DTrainingReduceGrad on the host. Built with DTYPE, ARITHMETIC_CHAIN or ARITHMETIC_FOLDED, a REPAIR_ macro,
// and the knobs that have a `define`.
#include "arithmetic.h"
#include "include/channel_walk.h"
#include "repair.h"
#include "tiling.h"

namespace bn3dlab {
namespace {

using T = DTYPE;
#ifdef ARITHMETIC_FOLDED
using Arithmetic = Folded;
#else
using Arithmetic = Chain;
#endif

struct ReduceGrad {
    static constexpr int kCoefficients = Arithmetic::kCoefficients;
    Arithmetic arithmetic;
    const Repair<T>& repair;
    const T *grads, *x;
    T* y;
    int64_t prefetch_bytes;

    template <int N, class Coefficients>
    BN3DLAB_INLINE void step(int64_t i, Coefficients coefficients) const {
        if (prefetch_bytes) {
            prefetch<N * kLanes * sizeof(T)>(grads + i, prefetch_bytes);
            prefetch<N * kLanes * sizeof(T)>(x + i, prefetch_bytes);
        }
        // All loads come before the first store: the arrays often lie at one offset in their pages, and
        // a load waits for an earlier store whose low address bits match.
        Vec begun[N], result[N];
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) {
            const Vec* k = coefficients(n);
            begun[n] = arithmetic.begin(load(grads + i + n * kLanes), load(x + i + n * kLanes), k);
            result[n] = arithmetic.finish_quickly(begun[n], k);
        }
        if (__builtin_expect(all_ordinary(result), 1)) {
#pragma GCC unroll 8
            for (int n = 0; n < N; ++n) store<STREAM, true>(y + i + n * kLanes, result[n]);
        } else {
#pragma GCC unroll 8
            for (int n = 0; n < N; ++n) {
                const int64_t at = i + n * kLanes;
                store<STREAM>(y + at, repair(arithmetic.finish(begun[n], coefficients(n)), grads + at, x + at, at));
            }
        }
    }

    void partial(int64_t i, int64_t count, const Vec* k) const {
        T some_grads[kLanes]{}, some_x[kLanes]{};
        memcpy(some_grads, grads + i, count * sizeof(T));
        memcpy(some_x, x + i, count * sizeof(T));
        const Vec plain = arithmetic.finish(arithmetic.begin(load(some_grads), load(some_x), k), k);
        store_first(y + i, repair(plain, some_grads, some_x, i, count), count);
    }
};

}  // namespace

BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto vector = [&](int n) { return static_cast<const float*>(tensors[n]); };
    const Parameters p{vector(2),
                       vector(3),
                       vector(4),
                       vector(5),
                       vector(6),
                       static_cast<float>(scalars[0]),
                       static_cast<double>(t.elements / t.channels)};
    const Arithmetic arithmetic(p);
    const Repair<T> repair{p, t.channels, t.plane};
    const ReduceGrad map{arithmetic,
                         repair,
                         static_cast<const T*>(tensors[0]),
                         static_cast<const T*>(tensors[1]),
                         static_cast<T*>(tensors[7]),
                         t.prefetch_bytes};
    return walk_channels(t, map, [=](int64_t c, float* k) { arithmetic.coefficients(p, c, k); }, map.y, for_tiles);
}

}  // namespace bn3dlab
