// BN3DTrainingUpdateGrad on the host. Built with DTYPE.
#include "include/channel_sums.h"
#include "tiling.h"

namespace bn3dlab {

BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles for_tiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const auto data = [&](int n) { return static_cast<const DTYPE*>(tensors[n]); };
    const auto vector = [&](int n) { return static_cast<float*>(tensors[n]); };
    const float* variance = vector(3);
    float *diff_scale = vector(4), *diff_offset = vector(5);
    const double epsilon = static_cast<float>(scalars[0]);

    ChannelSums sums(t);
    if (!sums.has_memory()) return false;
    sums.run<false>(data(0), data(1), vector(2), for_tiles);
    for (int64_t c = 0; c < t.channels; ++c) {
        diff_scale[c] = narrowed(sums.products(c) / __builtin_sqrt(variance[c] + epsilon));
        diff_offset[c] = narrowed(sums.plain(c));
    }
    return true;
}

}  // namespace bn3dlab
