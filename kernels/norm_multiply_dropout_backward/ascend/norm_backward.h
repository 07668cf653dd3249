// The kernel's body: each core takes a run of rows, and copies them in and out in blocks.
#pragma once
#include "arch22/arithmetic.h"
#include "sums.h"
#if __NPU_ARCH__ == 3510
#include "arch35/arithmetic.h"
#endif

namespace bn3dlab {

template <typename T, bool isNeedDrop>
class NormBackward {
public:
    __aicore__ inline NormBackward(const TilingData& tiling, const Scalars& scalars)
        : t_(tiling), s_(scalars), sums_(tiling) {}

    __aicore__ inline void Bind(__gm__ T* dOut, __gm__ T* x, __gm__ T* u, __gm__ T* weight, __gm__ T* bias,
                                __gm__ float* mean, __gm__ float* var, __gm__ uint8_t* mask, __gm__ T* dU,
                                __gm__ T* dX) {
        dOutGm_.SetGlobalBuffer(dOut);
        xGm_.SetGlobalBuffer(x);
        uGm_.SetGlobalBuffer(u);
        if (t_.l2Bypass) {
            dOutGm_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
            xGm_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
            uGm_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
        }
        weightGm_.SetGlobalBuffer(weight);
        biasGm_.SetGlobalBuffer(bias);
        meanGm_.SetGlobalBuffer(mean);
        varGm_.SetGlobalBuffer(var);
        maskGm_.SetGlobalBuffer(mask);
        dUGm_.SetGlobalBuffer(dU);
        dXGm_.SetGlobalBuffer(dX);
    }

    template <typename Arithmetic>
    __aicore__ inline void Process(AscendC::TPipe& pipe) {
        Arithmetic arithmetic(t_, s_, sums_);
        pipe.InitBuffer(inQueue_, static_cast<uint8_t>(t_.buffers), Unsigned(t_.inBytes));
        pipe.InitBuffer(uQueue_, static_cast<uint8_t>(t_.buffers), Unsigned(t_.tileBytes));
        // d_u is ready long before d_x, so they take this queue's buffers in turn.
        pipe.InitBuffer(outQueue_, static_cast<uint8_t>(t_.buffers), Unsigned(t_.tileBytes));
        arithmetic.Init(pipe);

        const int64_t core = AscendC::GetBlockIdx();
        first_ = core * t_.rowsPerCore + Least(core, t_.bigCores);
        last_ = first_ + t_.rowsPerCore + (core < t_.bigCores ? 1 : 0);
        const int64_t blocks = Parts(last_ - first_, t_.blockRows);
        LoadParameters(arithmetic);
        for (int64_t index = 0; index < t_.buffers; ++index) CopyIn(Locate(index)), CopyInU(Locate(index));
        RepeatParameters(arithmetic.Weights(), arithmetic.Biases());  // while the first block is on its way
        for (int64_t index = 0; index < blocks; ++index) {
            const bool settle = (index + 1) % ColumnSums::kSettleBlocks == 0 && index + 1 < blocks;
            Compute(arithmetic, Locate(index), Locate(index + t_.buffers), settle);
        }
        sums_.Close(ColumnSums::kWeight), sums_.Close(ColumnSums::kBias);
    }

    __aicore__ inline const ColumnSums& Sums() const { return sums_; }

private:
    static constexpr int64_t kItemBytes = sizeof(T);

    struct Block {
        int64_t row, rows;  // no rows past the core's last block
        int64_t offset;     // of its first element in GM
    };

    __aicore__ inline Block Locate(int64_t index) const {
        const int64_t row = Least(first_ + index * t_.blockRows, last_);
        const int64_t offset = row * t_.columns;
        return {row, Least(t_.blockRows, last_ - row), offset};
    }

    // Rows go as one run unless they lie further apart in UB. Then each is a run, which the copy pads to whole blocks.
    __aicore__ inline static AscendC::DataCopyExtParams Runs(int64_t rows, int64_t bytes, bool padded = false) {
        return {static_cast<uint16_t>(padded ? rows : 1), Unsigned(padded ? bytes : rows * bytes), 0, 0, 0};
    }
    __aicore__ inline AscendC::DataCopyExtParams DataRuns(int64_t rows) const {
        return Runs(rows, t_.columns * kItemBytes, t_.pitch != t_.columns);
    }

    template <typename U>
    __aicore__ inline static void Load(const LocalTensor<U>& to, const GlobalTensor<U>& from,
                                       const AscendC::DataCopyExtParams& runs) {
        AscendC::DataCopyPad(to, from, runs, AscendC::DataCopyPadExtParams<U>());
    }

    // Once for each core, through a buffer of the inputs'.
    template <typename Arithmetic>
    __aicore__ inline void LoadParameters(const Arithmetic& arithmetic) {
        LocalTensor<T> buffer = inQueue_.AllocTensor<T>();
        const LocalTensor<T> weight = buffer, bias = buffer[Unsigned(t_.tileItems)];
        Load(weight, weightGm_, DataRuns(1));
        Load(bias, biasGm_, DataRuns(1));
        inQueue_.EnQue(buffer);
        buffer = inQueue_.DeQue<T>();
        CopyWide(arithmetic.Weights(), weight, t_.columns), CopyWide(arithmetic.Biases(), bias, t_.columns), Finish();
        inQueue_.FreeTensor(buffer);
    }

    // Down a whole group, so that one step applies them.
    __aicore__ inline void RepeatParameters(const Floats& weights, const Floats& biases) const {
        for (int64_t done = 1; done < t_.groupRows; done *= 2) {
            const uint32_t at = Unsigned(done * t_.columns);
            const int64_t count = Least(done, t_.groupRows - done) * t_.columns;
            CopyWide(weights[at], weights, count), CopyWide(biases[at], biases, count), Finish();
        }
    }

    __aicore__ inline void CopyIn(const Block& block) {
        if (!block.rows) return;
        LocalTensor<T> buffer = inQueue_.AllocTensor<T>();
        const Inputs<T> in(buffer, t_);
        Load(in.dOut, dOutGm_[block.offset], DataRuns(block.rows));
        Load(in.x, xGm_[block.offset], DataRuns(block.rows));
        Load(in.mean, meanGm_[block.row], Runs(block.rows, 4));
        Load(in.var, varGm_[block.row], Runs(block.rows, 4));
        if (isNeedDrop && !t_.dropAll)
            Load(in.mask, maskGm_[block.offset / 8], Runs(block.rows, t_.columns / 8, t_.maskPitch != t_.columns / 8));
        inQueue_.EnQue(buffer);
    }

    __aicore__ inline void CopyInU(const Block& block) {
        if (!block.rows) return;
        LocalTensor<T> u = uQueue_.AllocTensor<T>();
        Load(u, uGm_[block.offset], DataRuns(block.rows));
        uQueue_.EnQue(u);
    }

    // A buffer's next copy is issued as soon as it is free: the scalar unit can run only so many calls ahead of V.
    template <typename Arithmetic, Step done>
    __aicore__ inline void Refill(LocalTensor<T>& buffer, LocalTensor<T>& u, const Block& next) {
        if constexpr (Arithmetic::kInputsFree == done) inQueue_.FreeTensor(buffer), CopyIn(next);
        if constexpr (Arithmetic::kUFree == done) uQueue_.FreeTensor(u), CopyInU(next);
    }

    // Each wait comes as late as it can, so that a single buffer already hides the copies of 16-bit data.
    template <typename Arithmetic>
    __aicore__ inline void Compute(Arithmetic& arithmetic, const Block& block, const Block& next, bool settle) {
        LocalTensor<T> buffer = inQueue_.DeQue<T>(), u;
        const Inputs<T> in(buffer, t_);
        if (isNeedDrop && t_.dropAll)
            AscendC::Duplicate(in.mask.template ReinterpretCast<int32_t>(), 0, Signed(t_.maskBytes / 4)), Finish();
        arithmetic.Start(in, block.rows);
        Refill<Arithmetic, Step::kStart>(buffer, u, next);

        u = uQueue_.DeQue<T>();
        LocalTensor<T> out = outQueue_.AllocTensor<T>();
        arithmetic.MakeDU(out, in, u, block.rows);
        CopyOut(dUGm_, out, block);
        Refill<Arithmetic, Step::kMakeDU>(buffer, u, next);

        arithmetic.Sum(block.rows);
        out = outQueue_.AllocTensor<T>();
        arithmetic.MakeDX(out, block.rows);
        CopyOut(dXGm_, out, block);
        if (settle) {
            sums_.Settle(ColumnSums::kWeight, arithmetic.Spare());
            sums_.Settle(ColumnSums::kBias, arithmetic.Spare());
        }
        Refill<Arithmetic, Step::kMakeDX>(buffer, u, next);
    }

    __aicore__ inline void CopyOut(const GlobalTensor<T>& to, LocalTensor<T> out, const Block& block) {
        outQueue_.EnQue(out);
        out = outQueue_.DeQue<T>();
        AscendC::DataCopyPad(to[block.offset], out, DataRuns(block.rows));
        outQueue_.FreeTensor(out);
    }

    const TilingData& t_;
    const Scalars& s_;
    ColumnSums sums_;
    int64_t first_ = 0, last_ = 0;  // the core's rows
    GlobalTensor<T> dOutGm_, xGm_, uGm_, weightGm_, biasGm_, dUGm_, dXGm_;
    GlobalTensor<float> meanGm_, varGm_;
    GlobalTensor<uint8_t> maskGm_;
    AscendC::TQue<TPosition::VECIN, kMaxBuffers> inQueue_, uQueue_;
    AscendC::TQue<TPosition::VECOUT, 1> outQueue_;
};

// All that one core does. The launch must have exactly tiling.cores blocks, and be of a kind that allows SyncAll.
template <typename T, bool isNeedDrop>
__aicore__ inline void RunNormBackward(__gm__ T* dOut, __gm__ T* x, __gm__ T* u, __gm__ T* weight, __gm__ T* bias,
                                       __gm__ float* mean, __gm__ float* var, __gm__ uint8_t* mask, __gm__ T* dU,
                                       __gm__ T* dX, __gm__ float* dWeight, __gm__ float* dBias,
                                       __gm__ float* workspace, const TilingData& tiling, const Scalars& scalars) {
    AscendC::TPipe pipe;
    const int64_t before = KeepSpecialValues(1);
    NormBackward<T, isNeedDrop> kernel(tiling, scalars);
    kernel.Bind(dOut, x, u, weight, bias, mean, var, mask, dU, dX);
#if __NPU_ARCH__ == 3510
    if (tiling.packed) kernel.template Process<RegisterArithmetic<T, isNeedDrop, true>>(pipe);
    if (tiling.fused && !tiling.packed) kernel.template Process<RegisterArithmetic<T, isNeedDrop, false>>(pipe);
    if constexpr (!kUseRegisters) kernel.template Process<TensorArithmetic<T, isNeedDrop>>(pipe);
#else
    kernel.template Process<TensorArithmetic<T, isNeedDrop>>(pipe);
#endif
    Merge(tiling, dWeight, dBias, workspace).Join(pipe, kernel.Sums());
    KeepSpecialValues(before);
}

}  // namespace bn3dlab
