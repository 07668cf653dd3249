// The kernel on an operator project's addresses.
#pragma once
#include "../ascend/reduce_grad.h"
#include "project_data.h"

namespace bn3dlab {

template <typename T, int64_t key>
__aicore__ inline void RunProject(GM_ADDR grads, GM_ADDR x, GM_ADDR diffScale, GM_ADDR diffOffset, GM_ADDR scale,
                                  GM_ADDR mean, GM_ADDR variance, GM_ADDR y, GM_ADDR, const ProjectData& given) {
    RunReduceGrad<T, key == 0 ? kRank4 : kRank8>(
        (__gm__ T*)grads, (__gm__ T*)x, (__gm__ float*)diffScale, (__gm__ float*)diffOffset, (__gm__ float*)scale,
        (__gm__ float*)mean, (__gm__ float*)variance, (__gm__ T*)y, given.data, given.epsilon, given.r);
}

}  // namespace bn3dlab
