// A tile's arithmetic on Ascend910B, in the tensor-level API: each step is a pass over the tile in UB.
#pragma once
#include "coefficients.h"
#include "repair.h"

namespace bn3dlab {

template <typename T>
class Arithmetic {
public:
    __aicore__ inline Arithmetic(const TilingData& tiling, float epsilon, float r)
        : t_(tiling), epsilon_(epsilon), r_(r), table_(tiling) {}

    // A call takes twice as long if its sources lie equally far into 512 bytes, as they then meet in the same banks,
    // and nearly so if its result shares 64 KiB with a source that does not. So the draft lies far from its operands.
    __aicore__ inline void InitBelowQueues(AscendC::TPipe& pipe) {
        if constexpr (!kIsFloat) draft_ = Reserve(pipe, draftBuffer_, t_.draftBytes / 4);
    }
    __aicore__ inline void Init(AscendC::TPipe& pipe) {
        spare_ = Reserve(pipe, spareBuffer_, (t_.skewBytes + t_.spareBytes) / 4)[Unsigned(t_.skewBytes / 4)];
        divisors_ = Reserve(pipe, divisorBuffer_, t_.divisorBytes / 4);
        table_.Init(pipe);
        alarm_ = Reserve(pipe, alarmBuffer_, kLanes + kBlockLanes);
    }

    // Works on the parameters in place. Unless Raw, mean and the offset are negated: only Add has a scalar form.
    template <bool Raw>
    __aicore__ inline void Prepare(const Floats& parameters, const Window& w) {
        const uint32_t stride = Unsigned(t_.parameterBytes / 4);
        const Floats diffScale = parameters[kDiffScale * stride], offset = parameters[kOffset * stride],
                     scale = parameters[kScale * stride], mean = parameters[kMean * stride],
                     s = parameters[kS * stride];
        const int32_t n = w.channels;
        AscendC::Adds(s, s, epsilon_, n), Finish();  // chain S
        AscendC::Sqrt(s, s, n);
        if constexpr (!Raw) {
            AscendC::Muls(mean, mean, -1.0f, n);
            AscendC::Muls(offset, offset, -r_, n);
        }
        Finish();
        if constexpr (!Raw && kFolded) {
            // Div takes a subnormal for zero. s and 1 / s are never subnormal, which scale and diff_scale may be.
            const Floats inverse = spare_;
            AscendC::Duplicate(inverse, 1.0f, n);
            AscendC::Muls(diffScale, diffScale, -r_, n), Finish();
            AscendC::Div(inverse, inverse, s, n), Finish();
            AscendC::Mul(scale, scale, inverse, n);
            AscendC::Mul(diffScale, diffScale, inverse, n), Finish();
            AscendC::Mul(offset, offset, scale, n);
            AscendC::Mul(diffScale, diffScale, scale, n), Finish();
        }
        if constexpr (!Raw && kRepair == Repair::kInf) sIsSpecial_ = IsSpecial(s, n);
        table_.Fill(parameters, w, spare_);
        spread_.rows = 0;
    }

    // True if the tile needs Fix. grads and x stay as they are, for that.
    __aicore__ inline bool Compute(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                                   const TileView& tile) {
        const Floats t = Draft(y), g = Widen(spare_, grads, tile.items), wide = Widen(t, x, tile.items);
        if constexpr (!kFolded) SpreadDivisors(tile);
        Finish();
        table_.Apply<Op::kAdd>(t, wide, kMean, tile), Finish();
        table_.Apply<Op::kMul>(t, t, kDiffScale, tile);  // A1, or B * (x - mean)
        if constexpr (kFolded) {
            table_.Apply<Op::kMul>(spare_, g, kScale, tile), Finish();
            table_.Apply<Op::kAdd>(t, t, kOffset, tile), Finish();
            AscendC::Add(t, t, spare_, tile.items), Finish();
        } else {
            Finish();
            AscendC::Muls(t, t, r_, tile.items), Finish();
            AscendC::Div(t, t, divisors_, tile.items), Finish();  // A2
            AscendC::Sub(t, g, t, tile.items), Finish();
            table_.Apply<Op::kAdd>(t, t, kOffset, tile), Finish();  // B
            table_.Apply<Op::kMul>(t, t, kScale, tile), Finish();   // C
            AscendC::Div(t, t, divisors_, tile.items), Finish();
        }
        if constexpr (kRepair != Repair::kOff) StartAlarm(t, tile.items);
        Narrow(y, tile.items);  // while the scalar unit waits for the alarm
        return kRepair != Repair::kOff && (Alarmed() || sIsSpecial_);
    }

    // From a Raw table. Only the lanes that need it get another value, and only their pieces are worked on.
    __aicore__ inline void Fix(const LocalTensor<T>& y, const LocalTensor<T>& grads, const LocalTensor<T>& x,
                               const TileView& tile) {
        for (int32_t row = 0; row < tile.rows; ++row) {
            const int64_t columns = Least(tile.columns, tile.items - row * tile.pitch);
            for (int32_t column = 0; column < columns; column += kRepairItems) {
                const int32_t n = Signed(Least(kRepairItems, columns - column)), at = row * tile.pitch + column;
                const Floats t = Draft(y)[at];
                if (!sIsSpecial_ && !IsSpecial(t, n)) continue;
                const Repairs<T> repairs(spare_, n, r_);
                uint32_t next = Repairs<T>::kFirstFree;
                const Operands in{Widen(repairs.Array(next++), grads[at], n),
                                  Widen(repairs.Array(next++), x[at], n),
                                  table_.Spread(kDiffScale, tile, row, column, n, repairs.Array(next++)),
                                  table_.Spread(kOffset, tile, row, column, n, repairs.Array(next++)),
                                  table_.Spread(kScale, tile, row, column, n, repairs.Array(next++)),
                                  table_.Spread(kMean, tile, row, column, n, repairs.Array(next++)),
                                  table_.Spread(kS, tile, row, column, n, repairs.Array(next++))};
                Finish();
                if constexpr (kRepair == Repair::kFull) {
                    repairs.ChainOfPairs(t, in);
                } else {
                    repairs.UpstreamRules(t, in);
                }
            }
        }
        Narrow(y, tile.items);
    }

private:
    static constexpr bool kIsFloat = AscendC::IsSameType<T, float>::value;

    // fp32 data are read where they arrive, and their result is made in its own buffer.
    __aicore__ inline static Floats Widen(const Floats& to, const LocalTensor<T>& from, int32_t count) {
        if constexpr (kIsFloat) {
            return from;
        } else {
            AscendC::Cast(to, from, AscendC::RoundMode::CAST_NONE, Unsigned(count));
            return to;
        }
    }
    __aicore__ inline Floats Draft(const LocalTensor<T>& y) const {
        if constexpr (kIsFloat) {
            return y;
        } else {
            return draft_;
        }
    }
    __aicore__ inline void Narrow(const LocalTensor<T>& y, int32_t count) const {
        if constexpr (!kIsFloat) AscendC::Cast(y, draft_, AscendC::RoundMode::CAST_RINT, Unsigned(count)), Finish();
    }

    // Div is the slowest step, and twice as slow when its sources meet in a bank, as an entry of the table would half
    // of the time. So s is laid out like the tile, and stays for as long as the next tiles can use it.
    __aicore__ inline void SpreadDivisors(const TileView& tile) {
        const bool sameLayout = tile.pitch == spread_.pitch || (tile.rows == 1 && tile.pitch < spread_.pitch);
        if (sameLayout && tile.entry == spread_.entry && tile.rows <= spread_.rows) return;
        table_.Apply<Op::kCopy>(divisors_, divisors_, kS, tile);
        spread_ = tile;
    }

    // A sum is Inf or NaN if any of its terms is. One that merely overflows costs time, and changes no result.
    // UB is full before a tile takes more than 255 repeats.
    __aicore__ inline void StartAlarm(const Floats& values, int32_t count) {
        const AscendC::BinaryRepeatParams intoOneRepeat(1, 1, 1, 0, 8, 0);
        const int32_t rest = count % Signed(kLanes), whole = count - rest;
        AscendC::Duplicate(alarm_, 0.0f, Signed(kLanes)), Finish();
        if (whole) {
            AscendC::Add(alarm_, values, alarm_, uint64_t{kLanes}, static_cast<uint8_t>(whole / kLanes), intoOneRepeat);
            Finish();
        }
        if (rest) AscendC::Add(alarm_, values[whole], alarm_, rest), Finish();
        AscendC::WholeReduceSum(alarm_[kLanes], alarm_, Signed(kLanes), 1, 1, 1, 8), Finish();
        summed_ = static_cast<event_t>(GetTPipePtr()->FetchEventID(HardEvent::V_S));
        AscendC::SetFlag<HardEvent::V_S>(summed_);
    }
    __aicore__ inline bool Alarmed() const {
        constexpr uint32_t kExponent = 0x7f800000;
        AscendC::WaitFlag<HardEvent::V_S>(summed_);
        const uint32_t bits = alarm_.template ReinterpretCast<uint32_t>().GetValue(kLanes);
        Await<HardEvent::S_V>();
        return (bits & kExponent) == kExponent;
    }
    __aicore__ inline bool IsSpecial(const Floats& values, int32_t count) {
        StartAlarm(values, count);
        return Alarmed();
    }

    const TilingData& t_;
    float epsilon_, r_;
    bool sIsSpecial_ = false;  // condA also turns a finite -0 into +0
    event_t summed_{};
    TileView spread_{};  // the tile that the divisors were laid out for
    Coefficients table_;
    Scratch draftBuffer_, spareBuffer_, divisorBuffer_, alarmBuffer_;
    Floats draft_, spare_, divisors_, alarm_;
};

}  // namespace bn3dlab
