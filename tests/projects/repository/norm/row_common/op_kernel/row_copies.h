#pragma once
#include "../inc/blocks.h"

template <class T>
__aicore__ inline void CopyIn(const AscendC::LocalTensor<T>& to, const AscendC::GlobalTensor<T>& from, uint32_t count) {
    AscendC::DataCopyPad(to, from, {1, uint32_t(count * sizeof(T)), 0, 0, 0}, {false, 0, 0, 0});
}

template <class T>
__aicore__ inline void CopyOut(const AscendC::GlobalTensor<T>& to, const AscendC::LocalTensor<T>& from,
                               uint32_t count) {
    AscendC::DataCopyPad(to, from, {1, uint32_t(count * sizeof(T)), 0, 0, 0});
}
