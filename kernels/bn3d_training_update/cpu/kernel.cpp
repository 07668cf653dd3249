// BN3DTrainingUpdate on the host. Built with DTYPE, STATISTICS_SUMS or STATISTICS_MOMENTS, UNROLL and STREAM.
#include "include/blocks.h"
#include "include/channel_walk.h"
#include "tiling.h"

namespace bn3dlab {
namespace {

using T = DTYPE;

// y = (x - mean) gain + shift. The mean stays out of the shift: the two would cancel at a large mean.
struct Normalise {
    enum { kMean, kGain, kShift, kCoefficients };
    static constexpr bool kPairs = std::is_same_v<T, bf16>;
    const T* x;
    T* y;
    int64_t prefetch_bytes;

    static BN3DLAB_INLINE Vec apply(Vec v, const Vec* k) { return fused(v - k[kMean], k[kGain], k[kShift]); }

    template <int N, bool Paired = false, class Coefficients>
    BN3DLAB_INLINE void step(int64_t i, Coefficients coefficients) const {
        using Vectors = Block<T, N, Paired>;
        if (prefetch_bytes) prefetch<N * kLanes * sizeof(T)>(x + i, prefetch_bytes);
        Vec result[N];
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) result[n] = apply(Vectors::get(x + i, n), coefficients(n));
        if (!Vectors::template put_ordinary<STREAM>(y + i, result)) Vectors::template put<STREAM>(y + i, result);
    }

    void partial(int64_t i, int64_t count, const Vec* k) const {
        store_first(y + i, apply(load_first(x + i, count), k), count);
    }
};

}  // namespace

BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto vector = [&](int n) { return static_cast<float*>(tensors[n]); };
    const float *first = vector(1), *second = vector(2), *scale = vector(3), *offset = vector(4);
    const float *old_mean = vector(5), *old_variance = vector(6);
    const double factor = scalars[0], epsilon = static_cast<float>(scalars[1]), num = t.elements / t.channels;
    const double unbias = num > 1 ? num / (num - 1) : 0;

    // The four vectors of results wait here until the walk is over, since any of them may be an input too.
    const int64_t channels = t.channels;
    const Scratch<float> scratch(4 * channels);
    float* const results = scratch;
    if (!results) return false;
    const auto coefficients = [=](int64_t c, float* k) {
#ifdef STATISTICS_MOMENTS
        const double mean = first[c], variance = second[c];
#else
        const double mean = first[c] / num, difference = second[c] / num - mean * mean;
        const double variance = difference < 0 ? 0 : difference;  // rounded sums can make it negative
#endif
        const double gain = scale[c] / __builtin_sqrt(variance + epsilon);
        k[Normalise::kMean] = static_cast<float>(mean);
        k[Normalise::kGain] = static_cast<float>(gain);
        k[Normalise::kShift] = static_cast<float>(offset[c] - (mean - k[Normalise::kMean]) * gain);
        results[c] = static_cast<float>(factor * mean + (1 - factor) * old_mean[c]);
        results[channels + c] = static_cast<float>(factor * (variance * unbias) + (1 - factor) * old_variance[c]);
        results[2 * channels + c] = static_cast<float>(mean);
        results[3 * channels + c] = static_cast<float>(variance);
    };
    const Normalise map{static_cast<const T*>(tensors[0]), static_cast<T*>(tensors[7]), t.prefetch_bytes};
    if (!walk_channels(t, map, coefficients, map.y, for_tiles)) return false;
    for (int n = 0; n < 4; ++n)
        for (int64_t c = 0; c < channels; ++c) vector(8 + n)[c] = narrowed(results[n * channels + c]);
    return true;
}

}  // namespace bn3dlab
