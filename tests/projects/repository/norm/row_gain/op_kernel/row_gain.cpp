#include "../row_common/row_copies.h"

using namespace AscendC;

template <class T, bool kBias>
__aicore__ inline void Run(GM_ADDR x, GM_ADDR gain, GM_ADDR bias, GM_ADDR y, const RowGainTilingData& tiling) {
    TPipe pipe;
    TQue<TPosition::VECIN, 1> rows, parameters;
    TQue<TPosition::VECOUT, 1> results;
    const uint32_t bytes = WholeBlocks(tiling.tile * sizeof(T)), second = bytes / sizeof(T);
    pipe.InitBuffer(rows, 1, bytes);
    pipe.InitBuffer(parameters, 1, 2 * bytes);
    pipe.InitBuffer(results, 1, bytes);
    GlobalTensor<T> xs, gains, biases, ys;
    xs.SetGlobalBuffer((__gm__ T*)x);
    gains.SetGlobalBuffer((__gm__ T*)gain);
    biases.SetGlobalBuffer((__gm__ T*)bias);
    ys.SetGlobalBuffer((__gm__ T*)y);
    for (uint64_t row = GetBlockIdx(); row < tiling.rows; row += GetBlockNum()) {
        for (uint32_t start = 0; start < tiling.columns; start += tiling.tile) {
            const uint32_t count = tiling.columns - start < tiling.tile ? tiling.columns - start : tiling.tile;
            LocalTensor<T> in = rows.AllocTensor<T>(), given = parameters.AllocTensor<T>();
            CopyIn(in, xs[row * tiling.columns + start], count);
            CopyIn(given, gains[start], count);
            if (kBias) CopyIn(given[second], biases[start], count);
            rows.EnQue(in);
            parameters.EnQue(given);
            in = rows.DeQue<T>();
            given = parameters.DeQue<T>();
            LocalTensor<T> out = results.AllocTensor<T>();
            Mul(out, in, given, count);
            PipeBarrier<PIPE_V>();  // after Mul
            Muls(out, out, T(tiling.alpha), count);
            PipeBarrier<PIPE_V>();
            if (kBias) Add(out, out, given[second], count);
            rows.FreeTensor(in);
            parameters.FreeTensor(given);
            results.EnQue(out);
            out = results.DeQue<T>();
            CopyOut(ys[row * tiling.columns + start], out, count);
            results.FreeTensor(out);
        }
    }
}

extern "C" __global__ __aicore__ void row_gain(GM_ADDR x, GM_ADDR gain, GM_ADDR bias, GM_ADDR y, GM_ADDR workspace,
                                               GM_ADDR tiling) {
    GET_TILING_DATA(data, tiling);
    if (TILING_KEY_IS(10)) {
        Run<DTYPE_X, false>(x, gain, bias, y, data);
    } else if (TILING_KEY_IS(11)) {
        Run<DTYPE_X, true>(x, gain, bias, y, data);
    }
}
