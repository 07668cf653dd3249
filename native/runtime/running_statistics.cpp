// Moves a BatchNorm layer's running statistics and counts the batch, with the bits of torch's lerp_. As four torch
// operators, this takes as long as all the layer's kernels on a small input.
#include "runtime/abi.h"

namespace bn3dlab {

// tiling: the channels. tensors: mean, variance; running_mean, running_var, num_batches_tracked.
// scalars: the momentum, or NaN for a plain average; num / (num - 1).
BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles) {
    const int64_t channels = *static_cast<const int64_t*>(tiling);
    const int64_t batches = ++*static_cast<int64_t*>(tensors[4]);
    const float share = scalars[0] != scalars[0] ? 1 / static_cast<float>(batches) : static_cast<float>(scalars[0]);
    // Starting from the nearer end makes a share of 0 or 1 exact.
    const bool from_old = __builtin_fabsf(share) < 0.5f;
    const float gains[2]{1, static_cast<float>(scalars[1])};
    for (int n = 0; n < 2; ++n) {
        const float* batch = static_cast<const float*>(tensors[n]);
        float* running = static_cast<float*>(tensors[2 + n]);
        for (int64_t c = 0; c < channels; ++c) {
            const float old = running[c], fresh = batch[c] * gains[n];
            running[c] = __builtin_fmaf(from_old ? share : share - 1, fresh - old, from_old ? old : fresh);
        }
    }
    return true;
}

}  // namespace bn3dlab
