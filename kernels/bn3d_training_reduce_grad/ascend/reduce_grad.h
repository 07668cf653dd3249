// The kernel's body: the walk over a core's tiles, and their copies. The arithmetic is each chip's own.
// No two tiles share an element, so nothing is merged and nothing is atomic.
#pragma once
#include "variant.h"
#if __NPU_ARCH__ == 3510
#include "arch35/arithmetic.h"
#else
#include "arch22/arithmetic.h"
#endif

namespace bn3dlab {

template <typename T, int64_t Rank>
class ReduceGrad {
public:
    __aicore__ inline ReduceGrad(const TilingData& tiling, float epsilon, float r)
        : t_(tiling), arithmetic_(tiling, epsilon, r) {
        for (int64_t axis = 0; axis < Rank; ++axis) {
            elements_ *= t_.shape[axis];
            if (axis == t_.channelAxis) channels_ = t_.shape[axis];
            if (axis > t_.channelAxis) plane_ *= t_.shape[axis];
        }
    }

    __aicore__ inline void Init(AscendC::TPipe& pipe, __gm__ T* grads, __gm__ T* x, __gm__ float* const* parameters,
                                __gm__ T* y) {
        gradsGm_.SetGlobalBuffer(grads);
        xGm_.SetGlobalBuffer(x);
        yGm_.SetGlobalBuffer(y);
        for (int64_t n = 0; n < kCoefficients; ++n) parametersGm_[n].SetGlobalBuffer(parameters[n]);
        if (t_.l2Bypass) {
            gradsGm_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
            xGm_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
        }
        arithmetic_.InitBelowQueues(pipe);
        // grads and x share a buffer, which halves the synchronisations and the buffer ids.
        pipe.InitBuffer(inQueue_, static_cast<uint8_t>(t_.buffers), static_cast<uint32_t>(2 * t_.tileBytes));
        pipe.InitBuffer(outQueue_, static_cast<uint8_t>(t_.buffers), static_cast<uint32_t>(t_.tileBytes));
        pipe.InitBuffer(parameterQueue_, 1, static_cast<uint32_t>(kCoefficients * t_.parameterBytes));
        arithmetic_.Init(pipe);
    }

    __aicore__ inline void Process() {
        const int64_t core = AscendC::GetBlockIdx();
        const int64_t first = core * t_.tilesPerCore + Least(core, t_.bigCores);
        const int64_t last = first + t_.tilesPerCore + (core < t_.bigCores ? 1 : 0);
        int64_t prepared = -1, loaded = first;
        for (int64_t index = first; index < last; ++index) {
            const Tile tile = Locate(index);
            const int64_t window = t_.path == kPlanes ? tile.row - tile.row % t_.window : tile.column;
            if (window != prepared) Prepare<false>(window);
            // The scalar unit is about to wait for this tile's alarm, so the later tiles' copies are issued first.
            for (; loaded < Least(index + t_.buffers, last); ++loaded) CopyIn(Locate(loaded));
            const bool repaired = Compute(tile, window);
            prepared = repaired ? -1 : window;
            CopyOut(tile);
        }
    }

private:
    static constexpr int64_t kItemBytes = sizeof(T);
    static constexpr int64_t kBlockItems = kBlockBytes / kItemBytes;

    struct Tile {
        int64_t row, column, rows, columns;
        int64_t offset;  // of its first element in GM
    };

    // Consecutive tiles share their coefficients where they can: along a plane, or down a band of columns.
    __aicore__ inline Tile Locate(int64_t index) const {
        const int64_t across = Parts(t_.columns, t_.tileColumns), down = Parts(t_.rows, t_.tileRows);
        const bool planes = t_.path == kPlanes;
        Tile tile;
        tile.row = (planes ? index / across : index) % down * t_.tileRows;
        tile.column = (planes ? index % across : index / down) * t_.tileColumns;
        tile.rows = Least(t_.tileRows, t_.rows - tile.row);
        tile.columns = Least(t_.tileColumns, t_.columns - tile.column);
        tile.offset = (index / (across * down) * t_.rows + tile.row) * t_.columns + tile.column;
        return tile;
    }

    // The coefficients of the rows (planes) or columns from `window` on.
    template <bool Raw>
    __aicore__ inline void Prepare(int64_t window) {
        const bool planes = t_.path == kPlanes;
        const int64_t count = Least(t_.window, (planes ? t_.rows : t_.columns) - window);
        const int64_t repeat = planes ? 1 : plane_;
        const int64_t firstChannel = window / repeat;
        const int64_t channels = Least((window + count - 1) / repeat + 1, channels_) - firstChannel;
        const uint32_t stride = static_cast<uint32_t>(t_.parameterBytes / sizeof(float));

        LocalTensor<float> parameters = parameterQueue_.AllocTensor<float>();
        const AscendC::DataCopyExtParams copy{1, static_cast<uint32_t>(channels * sizeof(float)), 0, 0, 0};
        for (uint32_t n = 0; n < kCoefficients; ++n)
            AscendC::DataCopyPad(parameters[n * stride], parametersGm_[n][firstChannel], copy,
                                 AscendC::DataCopyPadExtParams<float>{false, 0, 0, 0});
        parameterQueue_.EnQue(parameters);
        parameters = parameterQueue_.DeQue<float>();
        arithmetic_.template Prepare<Raw>(parameters,
                                          {Signed(count), Signed(window % repeat), Signed(repeat), Signed(channels)});
        parameterQueue_.FreeTensor(parameters);
    }

    // Rows that are whole blocks and adjacent in GM go as one run, which stops at the tensor's end. Otherwise each
    // row is a run: the copy pads it to a block in UB, and skips the other columns in GM.
    __aicore__ inline bool IsOneRun(const Tile& tile) const {
        return tile.rows == 1 || (tile.columns == t_.columns && tile.columns % kBlockItems == 0);
    }
    __aicore__ inline int64_t RunItems(const Tile& tile) const {
        return Least(tile.rows * tile.columns, elements_ - tile.offset);
    }
    __aicore__ inline AscendC::DataCopyExtParams Runs(const Tile& tile, bool in) const {
        if (IsOneRun(tile)) return {1, Unsigned(RunItems(tile) * kItemBytes), 0, 0, 0};
        const uint32_t gap = Unsigned((t_.columns - tile.columns) * kItemBytes);
        return {static_cast<uint16_t>(tile.rows), Unsigned(tile.columns * kItemBytes), in ? gap : 0, in ? 0 : gap, 0};
    }

    __aicore__ inline void CopyIn(const Tile& tile) {
        // The 910B's calls pass over the gaps between rows, where a stray NaN would raise the repair's alarm.
        AscendC::DataCopyPadExtParams<T> zeros;
        zeros.isPad = !IsOneRun(tile);
        zeros.rightPadding = static_cast<uint8_t>(zeros.isPad ? Pitch(tile) - tile.columns : 0);
        LocalTensor<T> in = inQueue_.AllocTensor<T>();
        AscendC::DataCopyPad(in, gradsGm_[tile.offset], Runs(tile, true), zeros);
        AscendC::DataCopyPad(in[TileItems()], xGm_[tile.offset], Runs(tile, true), zeros);
        inQueue_.EnQue(in);
    }

    // True if the tile needed the repair, which overwrites the coefficients. That is asked for each tile, not once for
    // the core: y may be grads or x, so a tile cannot be done again later.
    __aicore__ inline bool Compute(const Tile& tile, int64_t window) {
        LocalTensor<T> in = inQueue_.DeQue<T>();
        LocalTensor<T> out = outQueue_.AllocTensor<T>();
        const int64_t items = IsOneRun(tile) ? RunItems(tile) : tile.rows * Pitch(tile);
        const TileView view{Signed(tile.rows), Signed(tile.columns), Signed(Pitch(tile)), Signed(items),
                            Signed(t_.path == kPlanes ? tile.row - window : 0)};
        const bool repair = arithmetic_.Compute(out, in, in[TileItems()], view);
        if constexpr (kRepair != Repair::kOff) {
            if (repair) {
                Prepare<true>(window);
                arithmetic_.Fix(out, in, in[TileItems()], view);
            }
        }
        outQueue_.EnQue(out);
        inQueue_.FreeTensor(in);
        return repair;
    }

    __aicore__ inline void CopyOut(const Tile& tile) {
        LocalTensor<T> out = outQueue_.DeQue<T>();
        AscendC::DataCopyPad(yGm_[tile.offset], out, Runs(tile, false));
        outQueue_.FreeTensor(out);
    }

    __aicore__ inline static int64_t Pitch(const Tile& tile) { return Parts(tile.columns, kBlockItems) * kBlockItems; }
    __aicore__ inline uint32_t TileItems() const { return static_cast<uint32_t>(t_.tileBytes / kItemBytes); }

    const TilingData& t_;
    Arithmetic<T> arithmetic_;
    int64_t elements_ = 1, channels_ = 1, plane_ = 1;
    GlobalTensor<T> gradsGm_, xGm_, yGm_;
    GlobalTensor<float> parametersGm_[kCoefficients];
    AscendC::TQue<TPosition::VECIN, kMaxBuffers> inQueue_;
    AscendC::TQue<TPosition::VECIN, 1> parameterQueue_;
    AscendC::TQue<TPosition::VECOUT, 1> outQueue_;
};

// All that one core does. r is the fp32 nearest to 1 / num.
template <typename T, int64_t Rank>
__aicore__ inline void RunReduceGrad(__gm__ T* grads, __gm__ T* x, __gm__ float* diffScale, __gm__ float* diffOffset,
                                     __gm__ float* scale, __gm__ float* mean, __gm__ float* variance, __gm__ T* y,
                                     const TilingData& tiling, float epsilon, float r) {
    AscendC::TPipe pipe;
    const int64_t before = KeepSpecialValues(1);
    __gm__ float* parameters[] = {diffScale, diffOffset, scale, mean, variance};
    ReduceGrad<T, Rank> kernel(tiling, epsilon, r);
    kernel.Init(pipe, grads, x, parameters, y);
    kernel.Process();
    KeepSpecialValues(before);
}

}  // namespace bn3dlab
