// y = x * rstd * gamma. Key 10 keeps gamma and a whole row in UB. Key 20 walks a row twice, in slices.
#include "kernel_operator.h"
#include "rms_norm_tiling.h"

using namespace AscendC;

template <typename T>
class KernelRmsNorm {
public:
    __aicore__ inline void Init(GM_ADDR x, GM_ADDR gamma, GM_ADDR y, GM_ADDR rstd, const RmsNormTilingData& data) {
        tiling = data;
        const uint64_t firstRow = GetBlockIdx() * tiling.blockFactor;
        const uint64_t gmOffset = firstRow * tiling.colNum;
        rowWork = min(tiling.blockFactor, tiling.rowNum - firstRow);
        xGm.SetGlobalBuffer((__gm__ T*)x + gmOffset);
        yGm.SetGlobalBuffer((__gm__ T*)y + gmOffset);
        gammaGm.SetGlobalBuffer((__gm__ T*)gamma);
        rstdGm.SetGlobalBuffer((__gm__ float*)rstd + firstRow);
        pipe.InitBuffer(inQueue, 1, tiling.ubFactor * sizeof(T));
        pipe.InitBuffer(outQueue, 1, tiling.ubFactor * sizeof(T));
        pipe.InitBuffer(rstdQueue, 1, 32);
        pipe.InitBuffer(calcBuf, 3 * tiling.ubFactor * sizeof(float));
        xLocal = calcBuf.Get<float>();
        gammaLocal = xLocal[tiling.ubFactor];
        sqxLocal = xLocal[2 * tiling.ubFactor];
    }

    __aicore__ inline void ProcessWhole() {
        CopyIn(gammaLocal, gammaGm, tiling.colNum);
        for (uint64_t i = 0; i < rowWork; i++) {
            CopyIn(xLocal, xGm[i * tiling.colNum], tiling.colNum);
            const float rstd = ComputeRstd(i, SquareSum(tiling.colNum));
            ComputeY(i * tiling.colNum, rstd, tiling.colNum);
        }
    }

    __aicore__ inline void ProcessSplit() {
        const uint64_t loops = (tiling.colNum + tiling.ubFactor - 1) / tiling.ubFactor;
        const uint32_t tail = tiling.colNum - (loops - 1) * tiling.ubFactor;
        for (uint64_t i = 0; i < rowWork; i++) {
            float sum = 0;
            for (uint64_t j = 0; j < loops; j++) {
                const uint32_t num = j + 1 < loops ? tiling.ubFactor : tail;
                CopyIn(xLocal, xGm[i * tiling.colNum + j * tiling.ubFactor], num);
                sum += SquareSum(num);
            }
            const float rstd = ComputeRstd(i, sum);
            for (uint64_t j = 0; j < loops; j++) {
                const uint32_t num = j + 1 < loops ? tiling.ubFactor : tail;
                const uint64_t offset = i * tiling.colNum + j * tiling.ubFactor;
                CopyIn(xLocal, xGm[offset], num);
                CopyIn(gammaLocal, gammaGm[j * tiling.ubFactor], num);
                ComputeY(offset, rstd, num);
            }
        }
    }

private:
    __aicore__ inline void CopyIn(const LocalTensor<float>& dst, const GlobalTensor<T>& src, uint32_t num) {
        LocalTensor<T> local = inQueue.AllocTensor<T>();
        DataCopyPad(local, src, DataCopyExtParams{1, uint32_t(num * sizeof(T)), 0, 0, 0}, DataCopyPadExtParams<T>{});
        inQueue.EnQue(local);
        local = inQueue.DeQue<T>();
        if constexpr (sizeof(T) == sizeof(float)) {
            Muls(dst, local, 1.0f, num);
        } else {
            Cast(dst, local, RoundMode::CAST_NONE, num);
        }
        inQueue.FreeTensor(local);
    }

    template <typename U>
    __aicore__ inline void CopyOut(TQue<QuePosition::VECOUT, 1>& queue, const GlobalTensor<U>& dst,
                                   LocalTensor<U> local, uint32_t num) {
        queue.EnQue(local);
        local = queue.DeQue<U>();
        DataCopyPad(dst, local, DataCopyExtParams{1, uint32_t(num * sizeof(U)), 0, 0, 0});
        queue.FreeTensor(local);
    }

    __aicore__ inline float SquareSum(uint32_t num) {
        Mul(sqxLocal, xLocal, xLocal, num);
        ReduceSum(sqxLocal, sqxLocal, sqxLocal, num);
        return sqxLocal.GetValue(0);
    }

    __aicore__ inline float ComputeRstd(uint64_t row, float sum) {
        const float rstd = 1 / sqrt(sum * tiling.avgFactor + tiling.epsilon);
        LocalTensor<float> local = rstdQueue.AllocTensor<float>();
        Duplicate(local, rstd, 1);
        CopyOut(rstdQueue, rstdGm[row], local, 1);
        return rstd;
    }

    __aicore__ inline void ComputeY(uint64_t offset, float rstd, uint32_t num) {
        LocalTensor<T> local = outQueue.AllocTensor<T>();
        Muls(xLocal, xLocal, rstd, num);
        if constexpr (sizeof(T) == sizeof(float)) {
            Mul(local, xLocal, gammaLocal, num);
        } else {
            Mul(xLocal, xLocal, gammaLocal, num);
            Cast(local, xLocal, RoundMode::CAST_RINT, num);
        }
        CopyOut(outQueue, yGm[offset], local, num);
    }

    TPipe pipe;
    TQue<QuePosition::VECIN, 1> inQueue;
    TQue<QuePosition::VECOUT, 1> outQueue, rstdQueue;
    TBuf<QuePosition::VECCALC> calcBuf;
    LocalTensor<float> xLocal, gammaLocal, sqxLocal;
    GlobalTensor<T> xGm, gammaGm, yGm;
    GlobalTensor<float> rstdGm;
    RmsNormTilingData tiling;
    uint64_t rowWork;
};

extern "C" __global__ __aicore__ void rms_norm(GM_ADDR x, GM_ADDR gamma, GM_ADDR y, GM_ADDR rstd, GM_ADDR workspace,
                                               GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(RmsNormTilingData);
    GET_TILING_DATA(tilingData, tiling);
    KernelRmsNorm<DTYPE_X> op;
    op.Init(x, gamma, y, rstd, tilingData);
    if (TILING_KEY_IS(10)) {
        op.ProcessWhole();
    } else if (TILING_KEY_IS(20)) {
        op.ProcessSplit();
    }
}
