// The tiling data of the operator project.
#pragma once
#include "../ascend/tiling_data.h"

namespace bn3dlab {

struct ProjectData {
    TilingData data;
    float epsilon;
    float r;  // 1 / num. A core has no double to divide in.
};

}  // namespace bn3dlab
