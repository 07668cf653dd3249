// What the small kernels share. Each has wrong twins, which FAULT selects.
#pragma once
#include "kernel_operator.h"

using namespace AscendC;

enum Fault { kNone, kSkippedRow, kMissingFlag, kHalfIntermediate, kOwn, kOtherOrder };
#ifndef FAULT
#define FAULT kNone
#endif

template <HardEvent event>
__aicore__ inline void Order() {
    const auto id = GetTPipePtr()->FetchEventID(event);
    SetFlag<event>(id);
    WaitFlag<event>(id);
}

template <class T>
__aicore__ inline void Load(LocalTensor<T> to, GM_ADDR from, uint64_t start, uint32_t count) {
    GlobalTensor<T> source;
    source.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(from));
    PipeBarrier<PIPE_ALL>();
    DataCopyPad(to, source[start], {1, count * static_cast<uint32_t>(sizeof(T)), 0, 0, 0}, {});
    Order<HardEvent::MTE2_V>();
}

template <class T>
__aicore__ inline void Store(GM_ADDR to, uint64_t start, LocalTensor<T> from, uint32_t count) {
    GlobalTensor<T> target;
    target.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(to));
    if (FAULT != kMissingFlag) Order<HardEvent::V_MTE3>();
    DataCopyPad(target[start], from, {1, count * static_cast<uint32_t>(sizeof(T)), 0, 0, 0});
    PipeBarrier<PIPE_ALL>();
}

struct Memory {
    TPipe pipe;
    TBuf<TPosition::VECCALC> buffers[4];

    __aicore__ inline Memory() {
        for (auto& buffer : buffers) pipe.InitBuffer(buffer, 32768);
    }

    template <class T = float>
    __aicore__ inline LocalTensor<T> Get(int n) {
        return buffers[n].Get<T>();
    }

    __aicore__ inline void MaybeRoundToHalf(LocalTensor<float> values, uint32_t count) {
        if (FAULT != kHalfIntermediate) return;
        Cast(Get<half>(3), values, RoundMode::CAST_RINT, count);
        Cast(values, Get<half>(3), RoundMode::CAST_NONE, count);
    }
};

__aicore__ inline bool Skips(int64_t row) { return FAULT == kSkippedRow && row == 5; }
