// BN3DTrainingReduce on the host. Built with DTYPE, and STATISTICS_SUMS or STATISTICS_MOMENTS.
#include "include/channel_sums.h"
#include "tiling.h"

namespace bn3dlab {
namespace {

using T = DTYPE;

#ifdef STATISTICS_MOMENTS
// The mean of eight elements of each channel, spread over the array. A tree keeps that of equal values exact.
struct Guess {
    static constexpr int64_t kChannels = 64;  // in a tile
    const T* x;
    float* centres;
    int64_t channels, plane, starts[8];

    static void run_tiles(const void* context, int64_t first_tile, int64_t last_tile) {
        const Guess g = *static_cast<const Guess*>(context);
        for (int64_t first = first_tile * kChannels; first < last_tile * kChannels; first += kChannels) {
            const int64_t count = min(kChannels, g.channels - first);
            T samples[8][kChannels]{};
            for (int n = 0; n < 8; ++n) {
                const T* from = g.x + g.starts[n] + first * g.plane;
                if (g.plane == 1)
                    memcpy(samples[n], from, count * sizeof(T));
                else
                    for (int64_t c = 0; c < count; ++c) samples[n][c] = from[c * g.plane];
            }
            for (int64_t c = 0; c < count; c += kLanes) {
                const auto pair = [&](int n) {
                    return load(samples[n] + c) * 0.125f + load(samples[n + 1] + c) * 0.125f;
                };
                const Vec mean = (pair(0) + pair(2)) + (pair(4) + pair(6));
                // An infinite centre would turn Inf into NaN.
                write<false>(g.centres + first + c, mean - mean == 0 ? mean : Vec{});
            }
        }
    }
};

void guess_centres(const Tiling& t, const T* x, float* centres, ForTiles for_tiles) {
    Guess guess{x, centres, t.channels, t.plane, {}};
    for (int64_t n = 0; n < 8; ++n) {
        // Steps of the golden ratio fall in line with no axis.
        const auto at = static_cast<int64_t>((n * 633 + 317) % 1024 / 1024.0 * (t.outer * t.plane));
        guess.starts[n] = at / t.plane * t.channels * t.plane + at % t.plane;
    }
    // With long planes each sample is a cache line of its own, and a few thousand are worth sharing.
    const int64_t threads = t.period ? 1 : min(t.threads, ceil_div(t.channels, 128));
    for_tiles(Guess::run_tiles, &guess, ceil_div(t.channels, Guess::kChannels), threads);
}

// The squares' sums in fp32 overflow from a deviation of about 1e18 on, although the variance fits up to 1.8e19.
double variance_in_float64(const Tiling& t, const T* x, int64_t channel, double mean) {
    double total = 0;
    for (int64_t n = 0; n < t.outer; ++n) {
        for (int64_t i = 0; i < t.plane; ++i) {
            const double distance = load_first(x + (n * t.channels + channel) * t.plane + i, 1)[0] - mean;
            total += distance * distance;
        }
    }
    return total / static_cast<double>(t.outer * t.plane);
}
#endif

}  // namespace

BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double*, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const T* x = static_cast<const T*>(tensors[0]);
    float *first = static_cast<float*>(tensors[1]), *second = static_cast<float*>(tensors[2]);
    ChannelSums sums(t);
    const Scratch<float> centres(round_up(t.channels, kLanes));
    if (!sums.has_memory() || !centres) return false;

#ifdef STATISTICS_MOMENTS
    // The variance is mean(b^2) - mean(b)^2 for b = x - centre. That loses at most two bits while the centre is
    // within sqrt(3) deviations of the mean. A channel whose guess was worse is summed again, about its mean.
    const double r = 1.0 / static_cast<double>(t.outer * t.plane);
    const auto distance = [&](int64_t c) { return sums.plain(c) * r; };
    const auto variance = [&](int64_t c) { return sums.products(c) * r - distance(c) * distance(c); };
    guess_centres(t, x, centres, for_tiles);
    sums.run<true>(x, x, centres, for_tiles);
    bool again = false;
    for (int64_t c = 0; c < t.channels; ++c)
        if (distance(c) * distance(c) > 3 * variance(c)) again = true, centres[c] = narrowed(centres[c] + distance(c));
    if (again) sums.run<true>(x, x, centres, for_tiles);
    for (int64_t c = 0; c < t.channels; ++c) {
        first[c] = narrowed(centres[c] + distance(c));
        second[c] = narrowed(variance(c) < 0 ? 0 : variance(c));
        if (second[c] == __builtin_inff()) second[c] = narrowed(variance_in_float64(t, x, c, centres[c] + distance(c)));
    }
#else
    memset(centres, 0, t.channels * sizeof(float));
    sums.run<true>(x, x, centres, for_tiles);
    for (int64_t c = 0; c < t.channels; ++c) first[c] = narrowed(sums.plain(c)), second[c] = narrowed(sums.products(c));
#endif
    return true;
}

}  // namespace bn3dlab
