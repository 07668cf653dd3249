#include "kernel_operator.h"
#include "kernel_operator_list_tensor_intf.h"

using namespace AscendC;

// Each vector goes by way of the workspace, in at the entry's own address and out at GetUserWorkspace's.
extern "C" __global__ __aicore__ void list_total(GM_ADDR xs, GM_ADDR total, GM_ADDR workspace, GM_ADDR tiling) {
    ListTensorDesc list(xs);
    TensorDesc<float> described;
    uint64_t shape[8];
    described.SetShapeAddr(shape);
    list.GetDesc(described, GetBlockIdx());
    const uint32_t count = described.GetShape(0), own = GetBlockIdx() * count;
    GlobalTensor<float> x, parked, fetched, sum;
    x.SetGlobalBuffer(list.GetDataPtr<float>(GetBlockIdx()));
    parked.SetGlobalBuffer((__gm__ float*)workspace + own);
    fetched.SetGlobalBuffer((__gm__ float*)GetUserWorkspace(workspace) + own);
    sum.SetGlobalBuffer((__gm__ float*)total);
    TPipe pipe;
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, 2 * count * sizeof(float));
    LocalTensor<float> local = buffer.Get<float>();
    DataCopy(local, x, count);
    PipeBarrier<PIPE_ALL>();
    DataCopy(parked, local, count);
    PipeBarrier<PIPE_ALL>();
    DataCopy(local[count], fetched, count);
    PipeBarrier<PIPE_ALL>();
    SetAtomicAdd<float>();
    DataCopy(sum, local[count], count);
    SetAtomicNone();
}
