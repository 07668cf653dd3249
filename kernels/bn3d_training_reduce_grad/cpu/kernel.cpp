// BN3DTrainingReduceGrad on the host. Built with DTYPE, ARITHMETIC_CHAIN or ARITHMETIC_FOLDED, a REPAIR_ macro,
// and the knobs that have a `define`.
#include "arithmetic.h"
#include "include/blocks.h"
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
    static constexpr bool kPairs = std::is_same_v<T, bf16>;
    // Two divisions in a row take so long that the waiting instructions fill the core's queues.
    static constexpr bool kStartsAhead = std::is_same_v<Arithmetic, Chain>;
    Arithmetic arithmetic;
    const Repair<T>& repair;
    const T *grads, *x;
    T* y;
    int64_t prefetch_bytes;

    template <int N>
    struct Started {
        Vec from_x[N];
    };

    template <int N, bool Paired, class Coefficients>
    BN3DLAB_INLINE Started<N> start(int64_t i, Coefficients coefficients) const {
        if (prefetch_bytes) {
            prefetch<N * kLanes * sizeof(T)>(grads + i, prefetch_bytes);
            prefetch<N * kLanes * sizeof(T)>(x + i, prefetch_bytes);
        }
        Started<N> started;
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n)
            started.from_x[n] = arithmetic.of_x(Block<T, N, Paired>::get(x + i, n), coefficients(n));
        return started;
    }

    template <int N, bool Paired = false, class Coefficients>
    BN3DLAB_INLINE void step(int64_t i, Coefficients coefficients) const {
        finish<N, Paired>(i, coefficients, start<N, Paired>(i, coefficients));
    }

    template <int N, bool Paired, class Coefficients>
    BN3DLAB_INLINE void finish(int64_t i, Coefficients coefficients, const Started<N>& started) const {
        using Vectors = Block<T, N, Paired>;
        // All loads come before the first store: the arrays often lie at one offset in their pages, and
        // a load waits for an earlier store whose low address bits match.
        Vec dividend[N], result[N];
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) {
            const Vec* k = coefficients(n);
            dividend[n] = arithmetic.with_grads(Vectors::get(grads + i, n), started.from_x[n], k);
            result[n] = arithmetic.finish_quickly(dividend[n], k);
        }
        if (Vectors::template put_ordinary<STREAM>(y + i, result)) return;
        Ints needed{};
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) {
            result[n] = arithmetic.finish(dividend[n], coefficients(n));
            needed |= needs_repair(result[n]);
        }
        if (__builtin_expect(all_have(~(Bits)needed, 1), 1)) return Vectors::template put<STREAM>(y + i, result);
        // A copy and a single call: otherwise the loop keeps its vectors in memory for the sake of this path.
        Vec plain[N];
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) plain[n] = result[n];
        put_repaired<Vectors>(repair, y, i, plain);
    }

    template <class Vectors, int N>
    static __attribute__((noinline, cold)) void put_repaired(const Repair<T>& repair, T* y, int64_t i,
                                                             Vec (&plain)[N]) {
        for (int n = 0; n < N; ++n) plain[n] = repair(plain[n], i + Vectors::first(n), Vectors::kStride);
        Vectors::template put<STREAM>(y + i, plain);
    }

    void partial(int64_t i, int64_t count, const Vec* k) const {
        const Vec from_x = arithmetic.of_x(load_first(x + i, count), k);
        const Vec plain = arithmetic.finish(arithmetic.with_grads(load_first(grads + i, count), from_x, k), k);
        store_first(y + i, repair(plain, i, 1, count), count);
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
    const T *grads = static_cast<const T*>(tensors[0]), *x = static_cast<const T*>(tensors[1]);
    const Repair<T> repair{p, grads, x, t.channels, t.plane};
    const ReduceGrad map{arithmetic, repair, grads, x, static_cast<T*>(tensors[7]), t.prefetch_bytes};
    return walk_channels(t, map, [=](int64_t c, float* k) { arithmetic.coefficients(p, c, k); }, map.y, for_tiles);
}

}  // namespace bn3dlab
