// Ordering between cores, and the scalar unit's cache.
#pragma once
#include "pipe.h"

namespace AscendC {

enum class CacheLine : uint64_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst : uint64_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };

template <class T, CacheLine lines, DcciDst target = DcciDst::CACHELINE_OUT>
inline void DataCacheCleanAndInvalid(const GlobalTensor<T>& at, BN3DLAB_SITE) {
    static_assert(target != DcciDst::CACHELINE_UB && (target != DcciDst::CACHELINE_ATOMIC || emu::kIs950<T>),
                  "DataCacheCleanAndInvalid is emulated only towards GM, and CACHELINE_ATOMIC is the 950's");
    emu::flush_scalar_cache(lines == CacheLine::SINGLE_CACHE_LINE ? &at.view : nullptr,
                            {"DataCacheCleanAndInvalid", site});
}

// The scalar unit's atomics on GM. Each returns the value that was there.
#define BN3DLAB_ATOMIC(Name, op)                                                                                     \
    template <class T>                                                                                               \
    inline T Atomic##Name(T* address, T value, BN3DLAB_SITE) {                                                       \
        static_assert(emu::kIs950<T> && sizeof(T) >= 4, "only Ascend 950 has Atomic" #Name ", for 32 bits or more"); \
        emu::scalar_atomic({reinterpret_cast<char*>(address)}, emu::Op::op, emu::type_of<T>(), &value,               \
                           {"Atomic" #Name, site});                                                                  \
        return value;                                                                                                \
    }                                                                                                                \
    static_assert(true)
BN3DLAB_ATOMIC(Add, Add);
BN3DLAB_ATOMIC(Max, Max);
BN3DLAB_ATOMIC(Min, Min);
BN3DLAB_ATOMIC(Exch, Move);
#undef BN3DLAB_ATOMIC

template <bool vectorOnly = true>
inline void SyncAll(BN3DLAB_SITE) {
    static_assert(vectorOnly, "SyncAll with cube cores is not emulated");
    emu::sync_all({0, GetBlockNum()}, true, {"SyncAll", site});
}

template <bool vectorOnly = true>
inline void SyncAll(const GlobalTensor<int32_t>& counters, const LocalTensor<int32_t>& scratch, int32_t cores = 0,
                    BN3DLAB_SITE) {
    static_assert(vectorOnly, "SyncAll with cube cores is not emulated");
    const emu::Group group{0, cores ? cores : GetBlockNum()};
    if (!emu::within("usedCores", cores, 0, GetBlockNum(), {"SyncAll", site})) return;
    emu::check_sync_space(counters.view, scratch.view, group.count, {"SyncAll", site});
    emu::sync_all(group, false, {"SyncAll", site});
}

template <uint8_t mode, pipe_t pipe>
inline void CrossCoreSetFlag(int64_t id, BN3DLAB_SITE) {
    static_assert(mode <= 1, "CrossCoreSetFlag is emulated between vector cores: modes 0 and 1");
    static_assert(pipe != PIPE_S && pipe != PIPE_ALL, "CrossCoreSetFlag does not accept PIPE_S or PIPE_ALL");
    const emu::Group group = mode ? emu::Group{GetBlockIdx() / 2 * 2, 2} : emu::Group{0, GetBlockNum()};
    emu::cross_core_set(group, id, emu::Pipe(pipe), {"CrossCoreSetFlag", site});
}

// The wait goes with this core's set of the same id. On the 910B it holds back S, whatever pipe it names.
template <uint8_t mode = 0, pipe_t pipe = PIPE_S>
inline void CrossCoreWaitFlag(int64_t id, BN3DLAB_SITE) {
    static_assert(mode <= 1, "CrossCoreWaitFlag is emulated between vector cores: modes 0 and 1");
    static_assert(pipe != PIPE_ALL, "CrossCoreWaitFlag does not accept PIPE_ALL");
    emu::cross_core_wait(id, emu::kIs950<> ? emu::Pipe(pipe) : emu::kScalarPipe, {"CrossCoreWaitFlag", site});
}

}  // namespace AscendC
