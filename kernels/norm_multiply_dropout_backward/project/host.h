// From the kernel's tiling to what the operator project launches.
#pragma once
#include "../ascend/tiling.h"
#include "project_data.h"

namespace bn3dlab {

inline bool serves(const double* scalars) { return (scalars[1] > 0) == IS_NEED_DROP && (scalars[1] == 1) == DROP_ALL; }
inline int64_t project_key(const Tiling&) { return 0; }
inline int64_t project_blocks(const Tiling& tiling) { return tiling.data.cores; }

inline ProjectData project_data(const Tiling& tiling, const double* scalars) {
    const float scale = DROP_ALL ? 0.0f : static_cast<float>(1 / (1 - scalars[1]));
    const float reciprocal = static_cast<float>(1.0 / static_cast<double>(tiling.data.columns));
    return {tiling.data, static_cast<float>(scalars[0]), scale, reciprocal};
}

}  // namespace bn3dlab
