// y = relu(x + bias) in registers, on tiles of whole rows. The bias is optional.
#include "add_bias_tiling.h"
#include "kernel_operator.h"

using namespace AscendC;

constexpr uint32_t LANES = 64;

__aicore__ inline void Compute(__ubuf__ float* x, __ubuf__ float* bias, __ubuf__ float* y, uint16_t rows,
                               uint32_t columns, uint32_t pitch) {
    const uint16_t steps = (columns + LANES - 1) / LANES;
    __VEC_SCOPE__ {
        MicroAPI::RegTensor<float> value, shift;
        for (uint16_t row = 0; row < rows; ++row) {
            uint32_t left = columns;
            for (uint16_t step = 0; step < steps; ++step) {
                MicroAPI::MaskReg mask = MicroAPI::UpdateMask<float>(left);
                MicroAPI::DataCopy(value, x + row * pitch + step * LANES);
                MicroAPI::DataCopy(shift, bias + step * LANES);
                MicroAPI::Add(value, value, shift, mask);
                MicroAPI::Relu(value, value, mask);
                MicroAPI::DataCopy(y + row * pitch + step * LANES, value, mask);
            }
        }
    }
}

extern "C" __global__ __aicore__ void add_bias(GM_ADDR x, GM_ADDR bias, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(AddBiasTiling);
    GET_TILING_DATA(t, tiling);
    GlobalTensor<float> xGm, biasGm, yGm;
    xGm.SetGlobalBuffer((__gm__ float*)x);
    biasGm.SetGlobalBuffer((__gm__ float*)bias);
    yGm.SetGlobalBuffer((__gm__ float*)y);
    TPipe pipe;
    TQue<TPosition::VECIN, 1> xQueue, biasQueue;
    TQue<TPosition::VECOUT, 1> yQueue;
    pipe.InitBuffer(biasQueue, 1, t.pitch * sizeof(float));
    pipe.InitBuffer(xQueue, 2, t.tileRows * t.pitch * sizeof(float));
    pipe.InitBuffer(yQueue, 2, t.tileRows * t.pitch * sizeof(float));

    const uint32_t rowBytes = t.columns * sizeof(float);
    const DataCopyPadExtParams<float> noPadding{};
    LocalTensor<float> shifts = biasQueue.AllocTensor<float>();
    if (t.hasBias) DataCopyPad(shifts, biasGm, DataCopyExtParams{1, rowBytes, 0, 0, 0}, noPadding);
    biasQueue.EnQue(shifts);
    shifts = biasQueue.DeQue<float>();
    if (!t.hasBias) Duplicate(shifts, 0.0f, t.pitch);

    const int64_t rows = GetBlockIdx() + 1 < GetBlockNum() ? t.coreRows : t.lastCoreRows;
    const int64_t tiles = (rows + t.tileRows - 1) / t.tileRows;
    for (int64_t tile = 0; tile < tiles; ++tile) {
        const uint16_t count = min(rows - tile * t.tileRows, t.tileRows);
        const int64_t offset = (GetBlockIdx() * t.coreRows + tile * t.tileRows) * t.columns;
        const DataCopyExtParams runs{count, rowBytes, 0, 0, 0};
        LocalTensor<float> in = xQueue.AllocTensor<float>();
        DataCopyPad(in, xGm[offset], runs, noPadding);
        xQueue.EnQue(in);
        in = xQueue.DeQue<float>();
        LocalTensor<float> out = yQueue.AllocTensor<float>();
        Compute((__ubuf__ float*)in.GetPhyAddr(), (__ubuf__ float*)shifts.GetPhyAddr(),
                (__ubuf__ float*)out.GetPhyAddr(), count, t.columns, t.pitch);
        xQueue.FreeTensor(in);
        yQueue.EnQue(out);
        out = yQueue.DeQue<float>();
        DataCopyPad(yGm[offset], out, runs);
        yQueue.FreeTensor(out);
    }
    biasQueue.FreeTensor(shifts);
}
