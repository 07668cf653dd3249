// The tiling data of the operator project.
#pragma once
#include "../ascend/tiling_data.h"

namespace bn3dlab {

struct ProjectData {
    TilingData data;
    float eps, scale, reciprocal;
};

}  // namespace bn3dlab
