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

#ifndef STATISTICS_MOMENTS
// Sums in fp32 lose a bit of the variance whenever mean^2 / variance doubles. Past eight bits, or where the squares
// have overflowed, a channel's moments come from x itself, in float64.
struct Recount {
    static constexpr int64_t kChannels = 16;  // in a tile
    const T* x;
    const float *sum, *square_sum;
    int64_t elements, channels, plane;
    double num;
    double* moments;  // each channel's mean and variance, or a variance of -1 where the sums stand

    bool is_lost(int64_t c) const {
        const double first = sum[c], second = square_sum[c];
        return (257 * first * first > 256 * second * num) | (second == __builtin_inf());
    }

    // Sums of other data than x, such as those of all the devices, are the caller's to give.
    static bool agrees(float given, double own, double size) {
        return given == static_cast<float>(own) || __builtin_fabs(given - own) <= 0x1p-17 * size;
    }

    void run_tile(int64_t first, int64_t count) const {
        double centre[kChannels], plain[kChannels]{}, squares[kChannels]{};
        for (int64_t c = 0; c < count; ++c) centre[c] = load_first(x + (first + c) * plane, 1)[0];
        for (int64_t start = first * plane; start < elements; start += channels * plane) {
            for (int64_t i = 0, c = 0, left = plane; i < count * plane; i += kLanes) {
                const int64_t lanes = min(kLanes, count * plane - i);
                const Vec values = lanes == kLanes ? load(x + start + i) : load_first(x + start + i, lanes);
                for (int64_t lane = 0; lane < lanes; ++lane) {
                    const double distance = values[lane] - centre[c];
                    plain[c] += distance, squares[c] += distance * distance;
                    if (!--left) ++c, left = plane;
                }
            }
        }
        for (int64_t c = 0, at = first; c < count; ++c, ++at) {
            const double shift = plain[c] / num, difference = squares[c] / num - shift * shift;
            const double mean = centre[c] + shift, variance = difference < 0 ? 0 : difference;
            const double total = (variance + mean * mean) * num;
            if (is_lost(at) && agrees(sum[at], mean * num, __builtin_sqrt(total * num)) &&
                agrees(square_sum[at], total, total))
                moments[2 * at] = mean, moments[2 * at + 1] = variance;
        }
    }

    static void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
        const Recount& r = *static_cast<const Recount*>(context);
        for (int64_t first = first_tile * kChannels; first < last_tile * kChannels; first += kChannels) {
            const int64_t count = min(kChannels, r.channels - first);
            for (int64_t c = first; c < first + count; ++c) r.moments[2 * c + 1] = -1;
            if (r.any_lost(first, count)) r.run_tile(first, count);
        }
    }

    bool any_lost(int64_t first, int64_t count) const {
        int64_t lost = 0;
        for (int64_t c = first; c < first + count; ++c) lost += is_lost(c);
        return lost;
    }
};
#endif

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
#ifndef STATISTICS_MOMENTS
    Recount recount{static_cast<const T*>(tensors[0]), first, second, t.elements, channels, t.plane, num, nullptr};
    const bool lost = recount.any_lost(0, channels);
    const Scratch<double> recounted(lost ? 2 * channels : 0);
    const double* const moments = recount.moments = recounted;
    if (!moments) return false;
    if (lost) for_tiles(Recount::run_tiles, &recount, ceil_div(channels, Recount::kChannels), t.threads);
#endif
    const auto coefficients = [=](int64_t c, float* k) {
#ifdef STATISTICS_MOMENTS
        const double mean = first[c], variance = second[c];
#else
        double mean = first[c] / num, variance = second[c] / num - mean * mean;
        if (variance < 0) variance = 0;  // rounded sums can make it negative
        if (lost && moments[2 * c + 1] >= 0) mean = moments[2 * c], variance = moments[2 * c + 1];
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
