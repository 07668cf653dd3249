// The 950's SIMT threads: launches, barriers, atomics and warp operations, under their C names and in AscendC::Simt.
#pragma once
#include "simt_abi.h"
#include "simt_math.h"

#define LAUNCH_BOUND(...) __launch_bounds__(__VA_ARGS__)

namespace cce {
using bn3dlab::emu::simt::dim3;
}

template <auto function, class... Arguments>
inline void asc_vf_call(dim3 threads, Arguments&&... arguments) {
    auto thread = [&] { function(arguments...); };
    bn3dlab::emu::run_threads(threads, [](void* body) { (*static_cast<decltype(thread)*>(body))(); }, &thread);
}

namespace bn3dlab::emu {

template <class T>
using Plain = std::remove_cv_t<T>;

template <class T, class Update>
inline Plain<T> atomically(T* address, Call call, Update update) {
    Plain<T> old;
    begin_atomic(const_cast<Plain<T>*>(address), &old, sizeof old, call);
    const Plain<T> value = update(old);
    end_atomic(const_cast<Plain<T>*>(address), &value, sizeof value);
    return old;
}

template <class T>
inline T from_bits(uint64_t bits) {
    return bit_cast<T>(static_cast<Unsigned<sizeof(T)>>(bits));
}

// `source` takes a lane's place in its group of `width` lanes to the place that it reads.
template <class T, class Source>
inline T shuffle(T value, int width, Call call, Source source) {
    if (width < 1 || width > warpSize || (width & (width - 1))) trap("needs a width of 1, 2, 4, 8, 16 or 32", call);
    Lanes lanes;
    const int lane = exchange_in_warp(bits_of(value), lanes, call), first = lane / width * width;
    const int64_t from = first + source(lane - first, first);
    return from < 0 || from >= first + width ? value : from_bits<T>(lanes.values[from]);
}

template <class T, class Combine>
inline T reduce_warp(T value, Call call, Combine combine) {
    Lanes lanes;
    exchange_in_warp(bits_of(value), lanes, call);
    for (int step = 1; step < warpSize; step *= 2) {
        for (int lane = 0; lane < warpSize; lane += 2 * step) {
            if (!(lanes.active >> (lane + step) & 1)) continue;
            const T other = from_bits<T>(lanes.values[lane + step]);
            const bool has_own = lanes.active >> lane & 1;
            lanes.values[lane] = bits_of(has_own ? T(combine(from_bits<T>(lanes.values[lane]), other)) : other);
            lanes.active |= 1u << lane;
        }
    }
    return from_bits<T>(lanes.values[0]);
}

struct Votes {
    uint32_t yes, active;
};

inline Votes vote(bool yes, Call call) {
    Lanes lanes;
    exchange_in_warp(yes, lanes, call);
    Votes votes{0, lanes.active};
    for (int lane = 0; lane < warpSize; ++lane) votes.yes |= uint32_t(lanes.values[lane] == 1) << lane;
    return votes;
}

}  // namespace bn3dlab::emu

// Each row defines a function under its C name, and under its name in AscendC::Simt.
#define BN3DLAB_BOTH(define, c_name, Name, ...) \
    namespace bn3dlab::emu::simt {              \
    define(c_name, __VA_ARGS__)                 \
    }                                           \
    namespace AscendC::Simt {                   \
    define(Name, __VA_ARGS__)                   \
    }                                           \
    static_assert(true)

#define BN3DLAB_ATOMIC(name, result)                                                                               \
    template <class T>                                                                                             \
    inline emu::Plain<T> name(T* address, emu::Plain<T> value, BN3DLAB_SITE) {                                     \
        using Value = emu::Plain<T>;                                                                               \
        return emu::atomically(address, {#name, site}, [=]([[maybe_unused]] Value old) { return Value(result); }); \
    }
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_add, AtomicAdd, old + value);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_sub, AtomicSub, old - value);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_exch, AtomicExch, value);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_max, AtomicMax, emu::larger(old, value));
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_min, AtomicMin, emu::smaller(old, value));
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_inc, AtomicInc, old >= value ? 0 : old + 1);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_dec, AtomicDec, old == 0 || old > value ? value : old - 1);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_and, AtomicAnd, (old & value));
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_or, AtomicOr, old | value);
BN3DLAB_BOTH(BN3DLAB_ATOMIC, asc_atomic_xor, AtomicXor, old ^ value);

#define BN3DLAB_SWAP(name, ...)                                                                        \
    template <class T>                                                                                 \
    inline emu::Plain<T> name(T* address, emu::Plain<T> expected, emu::Plain<T> value, BN3DLAB_SITE) { \
        return emu::atomically(address, {#name, site}, [=](emu::Plain<T> old) {                        \
            return emu::bits_of(old) == emu::bits_of(expected) ? value : old;                          \
        });                                                                                            \
    }
BN3DLAB_BOTH(BN3DLAB_SWAP, asc_atomic_cas, AtomicCas, );

#define BN3DLAB_SHUFFLE(name, source)                                                                      \
    template <class T>                                                                                     \
    inline T name(T value, int64_t by, int32_t width = warpSize, BN3DLAB_SITE) {                           \
        return emu::shuffle(value, width, {#name, site},                                                   \
                            [=]([[maybe_unused]] int own, [[maybe_unused]] int first) { return source; }); \
    }
BN3DLAB_BOTH(BN3DLAB_SHUFFLE, asc_shfl, WarpShflSync, by&(width - 1));
BN3DLAB_BOTH(BN3DLAB_SHUFFLE, asc_shfl_up, WarpShflUpSync, by > own ? own : own - by);
BN3DLAB_BOTH(BN3DLAB_SHUFFLE, asc_shfl_down, WarpShflDownSync, own + by);
BN3DLAB_BOTH(BN3DLAB_SHUFFLE, asc_shfl_xor, WarpShflXorSync, ((first + own) ^ by) - first);

#define BN3DLAB_REDUCE(name, result)                                                    \
    template <class T>                                                                  \
    inline T name(T value, BN3DLAB_SITE) {                                              \
        return emu::reduce_warp(value, {#name, site}, [](T a, T b) { return result; }); \
    }
BN3DLAB_BOTH(BN3DLAB_REDUCE, asc_reduce_add, WarpReduceAddSync, a + b);
BN3DLAB_BOTH(BN3DLAB_REDUCE, asc_reduce_max, WarpReduceMaxSync, emu::larger(a, b));
BN3DLAB_BOTH(BN3DLAB_REDUCE, asc_reduce_min, WarpReduceMinSync, emu::smaller(a, b));

#define BN3DLAB_VOTE(name, result)                                    \
    inline auto name(int32_t predicate, BN3DLAB_SITE) {               \
        const emu::Votes votes = emu::vote(predicate, {#name, site}); \
        return result;                                                \
    }
BN3DLAB_BOTH(BN3DLAB_VOTE, asc_all, WarpAllSync, int32_t(votes.yes == votes.active));
BN3DLAB_BOTH(BN3DLAB_VOTE, asc_any, WarpAnySync, int32_t(votes.yes != 0));
BN3DLAB_BOTH(BN3DLAB_VOTE, asc_ballot, WarpBallotSync, votes.yes);

#define BN3DLAB_ACTIVE(name, ...) \
    inline uint32_t name(BN3DLAB_SITE) { return emu::vote(true, {#name, site}).active; }
BN3DLAB_BOTH(BN3DLAB_ACTIVE, asc_activemask, WarpActiveMask, );

#define BN3DLAB_BARRIER(name, ...) \
    inline void name(BN3DLAB_SITE) { emu::wait_for_threads({#name, site}); }
BN3DLAB_BOTH(BN3DLAB_BARRIER, asc_syncthreads, ThreadBarrier, );

namespace bn3dlab::emu::simt {

// The compiler's own names.
BN3DLAB_BARRIER(__syncthreads, )
BN3DLAB_ATOMIC(atomicAdd, old + value)
BN3DLAB_SHUFFLE(__shfl, by&(width - 1))

inline int32_t laneid() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize; }
inline uint32_t lanemask_eq() { return 1u << laneid(); }
inline uint32_t lanemask_lt() { return lanemask_eq() - 1; }
inline uint32_t lanemask_le() { return lanemask_lt() | lanemask_eq(); }
inline uint32_t lanemask_gt() { return ~lanemask_le(); }
inline uint32_t lanemask_ge() { return ~lanemask_lt(); }

// Here every access reaches memory at once, so fences and the threads' cache have nothing to do.
inline void asc_threadfence() {}
inline void asc_threadfence_block() {}
inline void __threadfence() {}
inline void asc_nop() {}
inline void asc_dcci_entire(const volatile void*) {}
inline void asc_dcci_single(const volatile void*) {}
inline void __builtin_cce_dcci(const volatile void*, int, int) {}

#define BN3DLAB_ACCESSES(load, store)                                              \
    template <class T>                                                             \
    __attribute__((always_inline)) inline Plain<T> load(T* address) {              \
        return *address;                                                           \
    }                                                                              \
    template <class T>                                                             \
    __attribute__((always_inline)) inline void store(T* address, Plain<T> value) { \
        *address = value;                                                          \
    }
BN3DLAB_ACCESSES(asc_ldcg, asc_stcg)
BN3DLAB_ACCESSES(asc_ldca, asc_stwt)

}  // namespace bn3dlab::emu::simt

#undef BN3DLAB_ACCESSES
#undef BN3DLAB_ACTIVE
#undef BN3DLAB_ATOMIC
#undef BN3DLAB_BARRIER
#undef BN3DLAB_BOTH
#undef BN3DLAB_REDUCE
#undef BN3DLAB_SHUFFLE
#undef BN3DLAB_SWAP
#undef BN3DLAB_VOTE

namespace AscendC::Simt {

using Dim3 = ::dim3;

template <auto function, class... Arguments>
inline void VF_CALL(Dim3 threads, Arguments&&... arguments) {
    ::asc_vf_call<function>(threads, arguments...);
}

template <int32_t axis = 0>
inline uint32_t GetThreadIdx() {
    return axis == 0 ? threadIdx.x : axis == 1 ? threadIdx.y : threadIdx.z;
}
template <int32_t axis = 0>
inline uint32_t GetThreadNum() {
    return axis == 0 ? blockDim.x : axis == 1 ? blockDim.y : blockDim.z;
}
inline uint32_t GetBlockIdx() { return blockIdx.x; }
inline uint32_t GetBlockNum() { return gridDim.x; }
constexpr int32_t GetWarpSize() { return warpSize; }
inline void ThreadFence() {}

}  // namespace AscendC::Simt
