// From the kernel's tiling to what the operator project launches.
#pragma once
#include "../ascend/tiling.h"
#include "project_data.h"

namespace bn3dlab {

inline bool serves(const double*) { return true; }
inline int64_t project_key(const Tiling& tiling) { return tiling.key; }
inline int64_t project_blocks(const Tiling& tiling) { return tiling.blocks; }

inline ProjectData project_data(const Tiling& tiling, const double* scalars) {
    int64_t num = 1;
    for (int64_t axis = 0; axis < kRank8; ++axis)
        if (axis != tiling.data.channelAxis) num *= tiling.data.shape[axis];
    return {tiling.data, static_cast<float>(scalars[0]), static_cast<float>(1.0 / static_cast<double>(num))};
}

}  // namespace bn3dlab
