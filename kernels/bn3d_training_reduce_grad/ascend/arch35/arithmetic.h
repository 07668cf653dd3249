// A tile's arithmetic on Ascend950: each step starts one vector function.
#pragma once
#include "vector.h"

namespace bn3dlab {

template <typename T>
class Arithmetic {
public:
    __aicore__ inline Arithmetic(const TilingData& tiling, float epsilon, float r)
        : t_(tiling), epsilon_(epsilon), r_(r) {}

    __aicore__ inline void InitBelowQueues(AscendC::TPipe&) {}
    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        table_ = Reserve(pipe, tableBuffer_, kCoefficients * TableStride());
        alarm_ = Reserve(pipe, alarmBuffer_, kBlockBytes / 4);
    }

    template <bool Raw>
    __aicore__ inline void Prepare(const LocalTensor<float>& parameters, const Window& w) {
        asc_vf_call<CoefficientsVf<Raw>>(
            Address(table_), TableStride(), Address(parameters), Unsigned(t_.parameterBytes / 4), Unsigned(w.count),
            static_cast<uint16_t>(Parts(w.count, kLanes)), w.skip, w.repeat, w.channels, epsilon_, r_, -r_);
    }

    // True if the tile needs Fix.
    __aicore__ inline bool Compute(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                                   const TileView& tile) {
        const int32_t last = (tile.rows - 1) * tile.pitch, rest = tile.items - last;
        if (kRepair == Repair::kOff || rest >= tile.columns) return Rows(y, grads, x, tile);
        // The tensor's last row ends early, and a stray NaN after it would raise the alarm.
        const bool above = last > 0 && Rows(y, grads, x, {tile.rows - 1, tile.columns, tile.pitch, last, tile.entry});
        return Rows(y[last], grads[last], x[last], {1, rest, tile.pitch, rest, tile.entry}) || above;
    }

    // From a Raw table.
    __aicore__ inline void Fix(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                               const TileView& tile) {
        if (t_.path == kPlanes) {
            Start<FixVf<T, true>>(y, grads, x, tile, -r_);
        } else {
            Start<FixVf<T, false>>(y, grads, x, tile, -r_);
        }
    }

private:
    __aicore__ inline bool Rows(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                                const TileView& tile) {
        if (t_.path == kPass1) {
            Start<Pass1Vf<T>>(y, grads, x, tile, Address(alarm_));
        } else if (t_.path == kPlanes) {
            Start<RowsVf<T, true>>(y, grads, x, tile, Address(alarm_));
        } else {
            Start<RowsVf<T, false>>(y, grads, x, tile, Address(alarm_));
        }
        return kRepair != Repair::kOff && Alarmed();
    }

    template <auto Function, typename Last>
    __aicore__ inline void Start(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                                 const TileView& tile, Last last) const {
        asc_vf_call<Function>(Address(y), Address(grads), Address(x), Address(table_) + tile.entry, TableStride(),
                              static_cast<uint16_t>(tile.rows), Unsigned(tile.pitch), Unsigned(tile.columns),
                              static_cast<uint16_t>(Parts(tile.columns, kLanes)), r_, last);
    }

    // Auto-sync does not follow the raw pointer that the vector functions write through.
    __aicore__ inline bool Alarmed() const {
        Await<HardEvent::V_S>();
        const uint32_t bits = alarm_.template ReinterpretCast<uint32_t>().GetValue(0);
        Await<HardEvent::S_V>();
        return (bits & 0x7fffffff) != 0;
    }

    __aicore__ inline uint32_t TableStride() const { return Unsigned(t_.coefficientBytes / 4); }

    const TilingData& t_;
    float epsilon_, r_;
    Scratch tableBuffer_, alarmBuffer_;
    LocalTensor<float> table_, alarm_;
};

}  // namespace bn3dlab
