// Helpers that several of the kernels share.
#pragma once
#include "kernel_operator.h"

using namespace AscendC;

using InQueue = TQue<TPosition::VECIN, 1>;
using OutQueue = TQue<TPosition::VECOUT, 1>;
using Scratch = TBuf<TPosition::VECCALC>;

// Returns how much of `left` goes into a piece of at most `most`.
__aicore__ inline uint32_t Piece(uint64_t left, uint32_t most) {
    return left < most ? static_cast<uint32_t>(left) : most;
}

template <class T>
__aicore__ inline GlobalTensor<T> Global(__gm__ T* address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(address);
    return tensor;
}

// Loads runs of `count` elements, with `gap` elements between them in GM. In UB each starts on a block of 32 bytes.
template <class T>
__aicore__ inline LocalTensor<T> Load(InQueue& queue, const GlobalTensor<T>& from, uint32_t count, uint16_t runs = 1,
                                      uint32_t gap = 0) {
    constexpr uint32_t size = sizeof(T);
    LocalTensor<T> tile = queue.AllocTensor<T>();
    DataCopyPad(tile, from, DataCopyExtParams{runs, count * size, gap * size, 0, 0}, DataCopyPadExtParams<T>{});
    queue.EnQue(tile);
    return queue.DeQue<T>();
}

// Stores a tile as Load lays it out, and frees it.
template <class T>
__aicore__ inline void Store(OutQueue& queue, const GlobalTensor<T>& to, LocalTensor<T> tile, uint32_t count,
                             uint16_t runs = 1, uint32_t gap = 0) {
    constexpr uint32_t size = sizeof(T);
    queue.EnQue(tile);
    tile = queue.DeQue<T>();
    DataCopyPad(to, tile, DataCopyExtParams{runs, count * size, 0, gap * size, 0});
    queue.FreeTensor(tile);
}

template <class To, class From>
__aicore__ inline void Convert(const LocalTensor<To>& to, const LocalTensor<From>& from, uint32_t count) {
    if constexpr (sizeof(To) == sizeof(From)) {
        Muls(to, from, 1.0f, count);
    } else {
        Cast(to, from, sizeof(To) > sizeof(From) ? RoundMode::CAST_NONE : RoundMode::CAST_RINT, count);
    }
}
