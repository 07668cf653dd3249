#include "kernel_operator.h"
#include "tiling_data.h"

#ifndef BUFFER_NUM
#define BUFFER_NUM 1
#endif

using namespace AscendC;

extern "C" __global__ __aicore__ void shift_custom(GM_ADDR x, GM_ADDR y, GM_ADDR z, GM_ADDR workspace, GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(ShiftTiling);
    GET_TILING_DATA(data, tiling);
    const uint32_t tile = data.tileLength;
    TPipe pipe;
    TQue<TPosition::VECIN, BUFFER_NUM> inputs;
    TQue<TPosition::VECOUT, BUFFER_NUM> results;
    pipe.InitBuffer(inputs, BUFFER_NUM, 2 * tile * sizeof(DTYPE_X));
    pipe.InitBuffer(results, BUFFER_NUM, tile * sizeof(DTYPE_Z));
    GlobalTensor<float> xs, ys, zs;
    xs.SetGlobalBuffer((__gm__ float*)x);
    ys.SetGlobalBuffer((__gm__ float*)y);
    zs.SetGlobalBuffer((__gm__ float*)z);
    for (uint32_t start = GetBlockIdx() * tile; start + tile <= data.total; start += GetBlockNum() * tile) {
        LocalTensor<float> in = inputs.AllocTensor<float>();
        DataCopy(in, xs[start], tile);
        DataCopy(in[tile], ys[start], tile);
        inputs.EnQue(in);
        in = inputs.DeQue<float>();
        LocalTensor<float> out = results.AllocTensor<float>();
        Add(out, in, in[tile], tile);
        Adds(out, out, float(SHIFT), tile);
        inputs.FreeTensor(in);
        results.EnQue(out);
        out = results.DeQue<float>();
        DataCopy(zs[start], out, tile);
        results.FreeTensor(out);
    }
}
