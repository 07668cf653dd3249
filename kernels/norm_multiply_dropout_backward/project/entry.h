// The kernel on an operator project's addresses.
#pragma once
#include "../ascend/norm_backward.h"
#include "project_data.h"

namespace bn3dlab {

template <typename T, int64_t>
__aicore__ inline void RunProject(GM_ADDR dOut, GM_ADDR x, GM_ADDR u, GM_ADDR weight, GM_ADDR bias, GM_ADDR mean,
                                  GM_ADDR var, GM_ADDR mask, GM_ADDR dU, GM_ADDR dX, GM_ADDR dWeight, GM_ADDR dBias,
                                  GM_ADDR workspace, const ProjectData& given) {
    RunNormBackward<T, IS_NEED_DROP>((__gm__ T*)dOut, (__gm__ T*)x, (__gm__ T*)u, (__gm__ T*)weight, (__gm__ T*)bias,
                                     (__gm__ float*)mean, (__gm__ float*)var, mask, (__gm__ T*)dU, (__gm__ T*)dX,
                                     (__gm__ float*)dWeight, (__gm__ float*)dBias, (__gm__ float*)workspace, given.data,
                                     {given.eps, given.scale, given.reciprocal});
}

}  // namespace bn3dlab
