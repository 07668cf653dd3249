// Filling GM with one value, through the part of UB that the TPipe has not handed out.
#pragma once
#include "copies.h"
#include "pipe.h"
#include "tensor_abi.h"

namespace AscendC {

namespace detail {

// Nothing here orders the copies against what the kernel does next.
template <class T>
void fill_global(const GlobalTensor<T>& dst, int64_t count, T value, int64_t most_bytes, emu::Call call) {
    const emu::Local space = emu::stack_buffer(call);
    const int64_t room = space.end - space.at < most_bytes ? space.end - space.at : most_bytes,
                  bytes = count * sizeof(T);
    if (!emu::within("a number of free bytes of UB of", room, emu::kBlock, INT32_MAX, call) || !bytes) return;
    emu::tensor_refill(emu::type_of<T>(), space, emu::bits_of(value), (room < bytes ? room : bytes) / sizeof(T), call);
    emu::Global to = dst.view;
    for (int64_t done = 0; done < bytes; done += room, to.offset += room)
        emu::copy_out(to, space, {1, bytes - done < room ? bytes - done : room, 0, 0, sizeof(T), true}, call);
}

}  // namespace detail

template <class T>
inline void InitOutput(const GlobalTensor<T>& dst, uint32_t count, typename GlobalTensor<T>::PrimType value = 0,
                       BN3DLAB_SITE) {
    detail::fill_global(dst, count, value, 255 * emu::kBlock, {"InitOutput", site});
}

template <class T>
inline void InitGlobalMemory(const GlobalTensor<T>& dst, uint64_t count, typename GlobalTensor<T>::PrimType value,
                             BN3DLAB_SITE) {
    detail::fill_global(dst, count, value, 255 * emu::kVector, {"InitGlobalMemory", site});
    PipeBarrier<PIPE_MTE3>();
}

template <class T>
inline void Fill(const GlobalTensor<T>& dst, uint64_t count, typename GlobalTensor<T>::PrimType value, BN3DLAB_SITE) {
    InitGlobalMemory(dst, count, value, site);
}

}  // namespace AscendC
