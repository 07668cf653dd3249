// An operator's kernel in the vendor's form. Tiling key 1 scales, and key 2 adds.
#include "ascendc/host_api/tiling/template_argument.h"
#include "basic_api/kernel_vec_intf.h"

ASCENDC_TPL_ARGS_DECL(Scale, ASCENDC_TPL_UINT_DECL(mode, ASCENDC_TPL_2_BW, ASCENDC_TPL_UI_LIST, 1, 2));

extern "C" __global__ __aicore__ void scale(GM_ADDR x, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace AscendC;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    GET_TILING_DATA(t, tiling);
    TPipe pipe;
    TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue;
    pipe.InitBuffer(queue, 1, t.count * sizeof(DTYPE_X));
    GlobalTensor<DTYPE_X> from, to;
    from.SetGlobalBuffer((__gm__ DTYPE_X*)x + block_idx * t.count);
    to.SetGlobalBuffer((__gm__ DTYPE_X*)GetUserWorkspace(workspace) + block_idx * t.count);
    LocalTensor<DTYPE_X> row = queue.AllocTensor<DTYPE_X>();
    DataCopy(row, from, t.count);
    queue.EnQue<TPosition::GM, TPosition::VECIN>(row);
    row = queue.DeQue<TPosition::GM, TPosition::VECIN, DTYPE_X>();
    if (TILING_KEY_IS(1)) Muls(row, row, t.factor, t.count);
    if (TILING_KEY_IS(2)) Adds(row, row, t.factor, t.count);
    queue.EnQue<TPosition::VECOUT, TPosition::GM>(row);
    row = queue.DeQue<TPosition::VECOUT, TPosition::GM, DTYPE_X>();
    DataCopy(to, row, t.count);
    queue.FreeTensor(row);
}
