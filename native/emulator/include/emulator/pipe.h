// TPipe, its queues and buffers, flags and barriers.
#pragma once
#include "tensors.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };  // in emu::Pipe's order
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

namespace AscendC {

// The source pipe is the high digit, and the destination the low one.
enum class HardEvent : uint8_t {
    S_V = 0x01,
    S_MTE2 = 0x02,
    S_MTE3 = 0x03,
    V_S = 0x10,
    V_V = 0x11,
    MTE2_MTE2 = 0x22,
    MTE3_MTE3 = 0x33,
    V_MTE2 = 0x12,
    V_MTE3 = 0x13,
    MTE2_S = 0x20,
    MTE2_V = 0x21,
    MTE2_MTE3 = 0x23,
    MTE3_S = 0x30,
    MTE3_V = 0x31,
    MTE3_MTE2 = 0x32,
};
using TEventID = int8_t;

namespace detail {
constexpr emu::Pipe source(HardEvent event) { return emu::Pipe(static_cast<int>(event) >> 4); }
constexpr emu::Pipe target(HardEvent event) { return emu::Pipe(static_cast<int>(event) & 15); }
}  // namespace detail

template <HardEvent event>
inline void SetFlag(int32_t id, BN3DLAB_SITE) {
    emu::set_flag(detail::source(event), detail::target(event), id, {"SetFlag", site});
}

template <HardEvent event>
inline void WaitFlag(int32_t id, BN3DLAB_SITE) {
    emu::wait_flag(detail::source(event), detail::target(event), id, {"WaitFlag", site});
}

template <pipe_t pipe>
inline void PipeBarrier(BN3DLAB_SITE) {
    static_assert(pipe != PIPE_S, "PipeBarrier does not accept PIPE_S");
    emu::barrier(emu::Pipe(pipe), {"PipeBarrier", site});
}

enum class MemDsbT : uint8_t { ALL, DDR, UB, SEQ };

// It holds back all later instructions. In GM the vendor still asks for a flag to the pipe that follows.
template <MemDsbT memory>
inline void DataSyncBarrier() {
    if (memory == MemDsbT::ALL || memory == MemDsbT::UB) emu::finish_scalar_accesses();
}

template <pipe_t from, pipe_t to>
struct TQueSync {
    void SetFlag(int32_t id, BN3DLAB_SITE) { emu::set_flag(emu::Pipe(from), emu::Pipe(to), id, {"SetFlag", site}); }
    void WaitFlag(int32_t id, BN3DLAB_SITE) { emu::wait_flag(emu::Pipe(from), emu::Pipe(to), id, {"WaitFlag", site}); }
};

#if __NPU_ARCH__ == 3510
using MutexID = uint8_t;

// A pipe's work after Lock waits for what another pipe did before the last Unlock.
struct Mutex {
    template <pipe_t pipe>
    static void Lock(MutexID id, BN3DLAB_SITE) {
        static_assert(pipe != PIPE_ALL, "Mutex::Lock does not accept PIPE_ALL");
        emu::lock_mutex(emu::Pipe(pipe), id, {"Mutex::Lock", site});
    }
    template <pipe_t pipe>
    static void Unlock(MutexID id, BN3DLAB_SITE) {
        static_assert(pipe != PIPE_ALL, "Mutex::Unlock does not accept PIPE_ALL");
        emu::unlock_mutex(emu::Pipe(pipe), id, {"Mutex::Unlock", site});
    }
};

inline MutexID AllocMutexID(BN3DLAB_SITE) { return MutexID(emu::reserve_mutex({"AllocMutexID", site})); }
inline void ReleaseMutexID(MutexID id, BN3DLAB_SITE) { emu::release_mutex(id, {"ReleaseMutexID", site}); }
#endif

namespace detail {
class Buffers;

// The pipe that moves data from one position to the next is MTE2 or MTE3, and V is at the other end.
constexpr emu::Pipe producer(TPosition source) { return source == TPosition::GM ? emu::kLoadPipe : emu::kVectorPipe; }
constexpr emu::Pipe consumer(TPosition target) { return target == TPosition::GM ? emu::kStorePipe : emu::kVectorPipe; }

// The pipe at one end of an EnQue or a DeQue that names its positions. From UB to UB, the 910B always orders MTE2
// before MTE3, while on the 950 VECCALC stands for V.
constexpr emu::Pipe pipe_at(TPosition end, TPosition other, bool is_source) {
    if (end == TPosition::GM) return is_source ? emu::kLoadPipe : emu::kStorePipe;
    if (other == TPosition::GM) return emu::kVectorPipe;
    if (!emu::kIs950<>) return is_source ? emu::kLoadPipe : emu::kStorePipe;
    return end == TPosition::VECIN ? emu::kLoadPipe : end == TPosition::VECOUT ? emu::kStorePipe : emu::kVectorPipe;
}
}  // namespace detail

// What a queue knows when it is compiled. It saves scalar work, and changes no order.
struct TQueConfig {
    bool nd2nz = false, nz2nd = false, scmBlockGroup = false;
    uint32_t bufferLen = 0, bufferNumber = 0, consumerSize = 0;
    TPosition consumer[8] = {};
    bool enableStaticEvtId = false, enableLoopQueue = false;
};

constexpr TQueConfig GetTQueConfig(const TQueConfig* given) { return *given; }
constexpr TQueConfig GetTQueConfig(int32_t mask) { return {bool(mask & 1), bool(mask & 2), bool(mask & 4)}; }
constexpr TQueConfig GetTQueConfig(bool nd2nz, bool nz2nd, bool group, uint32_t bytes, uint32_t buffers,
                                   uint32_t consumers, const TPosition* positions, bool static_ids, bool loops) {
    TQueConfig config{nd2nz, nz2nd, group, bytes, buffers, consumers, {}, static_ids, loops};
    for (uint32_t i = 0; i < consumers; ++i) config.consumer[i] = positions[i];
    return config;
}

template <TPosition source, TPosition target, int32_t depth, auto mask = 0>
class TQueBind {
    static_assert(depth > 0, "in-place queues (depth 0) are not emulated");

public:
    static constexpr TQueConfig config = GetTQueConfig(mask);
    static_assert(config.consumerSize < 2, "a queue with several consumers is not emulated");

    template <class T>
    LocalTensor<T> AllocTensor(BN3DLAB_SITE) {
        return LocalTensor<T>(emu::queue_alloc(id_, {"AllocTensor", site}));
    }
    template <class T>
    bool EnQue(const LocalTensor<T>& tensor, BN3DLAB_SITE) {
        emu::queue_push(id_, tensor.view, kProducer, kConsumer, {"EnQue", site});
        return true;
    }
    template <class T = uint8_t>
    LocalTensor<T> DeQue(BN3DLAB_SITE) {
        return LocalTensor<T>(emu::queue_pop(id_, kConsumer, {"DeQue", site}));
    }
    template <TPosition from, TPosition to, class T>
    bool EnQue(const LocalTensor<T>& tensor, BN3DLAB_SITE) {
        emu::queue_push(id_, tensor.view, detail::pipe_at(from, to, true), detail::pipe_at(to, from, false),
                        {"EnQue", site});
        return true;
    }
    template <TPosition from, TPosition to, class T>
    LocalTensor<T> DeQue(BN3DLAB_SITE) {
        return LocalTensor<T>(emu::queue_pop(id_, detail::pipe_at(to, from, false), {"DeQue", site}));
    }
    template <class T>
    void FreeTensor(const LocalTensor<T>& tensor, BN3DLAB_SITE) {
        emu::queue_free(id_, tensor.view, {"FreeTensor", site});
    }
    void FreeAllEvent(BN3DLAB_SITE) { emu::queue_free_events(id_, {"FreeAllEvent", site}); }

    int32_t GetTensorCountInQue(BN3DLAB_SITE) { return emu::queue_counts(id_, {"GetTensorCountInQue", site}).queued; }
    bool HasTensorInQue(BN3DLAB_SITE) { return GetTensorCountInQue(site) > 0; }
    bool VacantInQue(BN3DLAB_SITE) { return GetTensorCountInQue(site) < depth; }
    bool HasIdleBuffer(BN3DLAB_SITE) { return emu::queue_counts(id_, {"HasIdleBuffer", site}).idle > 0; }

private:
    friend class detail::Buffers;
    static constexpr bool kThrough = source == TPosition::VECIN && target == TPosition::VECOUT;
    static constexpr emu::Pipe kProducer = kThrough ? emu::kLoadPipe : detail::producer(source);
    static constexpr emu::Pipe kConsumer = kThrough ? emu::kStorePipe : detail::consumer(target);
    static_assert(kProducer != kConsumer || source == target, "a queue between these positions is not emulated");
    int id_ = -1;
};

template <TPosition position, int32_t depth, auto mask = 0>
class TQue : public TQueBind<position == TPosition::VECIN ? TPosition::GM : position,
                             position == TPosition::VECOUT ? TPosition::GM : position, depth, mask> {};

template <TPosition position = TPosition::LCM>
class TBuf {
public:
    template <class T>
    LocalTensor<T> Get() const {
        return LocalTensor<T>(view_);
    }
    template <class T>
    LocalTensor<T> Get(uint32_t count) const {
        return GetWithOffset<T>(count, 0);
    }
    template <class T>
    LocalTensor<T> GetWithOffset(uint32_t count, uint32_t bytes) const {
        LocalTensor<T> tensor(view_);
        tensor.view.at += bytes;
        tensor.SetSize(count);
        return tensor;
    }

    // A TBuf answers to a queue's calls, and orders nothing.
    template <class T>
    LocalTensor<T> AllocTensor() const {
        return Get<T>();
    }
    template <class T>
    LocalTensor<T> DeQue() const {
        return Get<T>();
    }
    template <class T>
    void EnQue(const LocalTensor<T>&) const {}
    template <class T>
    void FreeTensor(const LocalTensor<T>&) const {}

private:
    friend class detail::Buffers;
    emu::Local view_;
};

namespace detail {

// What TPipe and TBufPool share: handing out a part of UB.
class Buffers {
public:
    template <TPosition source, TPosition target, int32_t depth, auto mask>
    bool InitBuffer(TQueBind<source, target, depth, mask>& queue, int64_t count, int64_t bytes, BN3DLAB_SITE) {
        queue.id_ = emu::init_queue(pool_, queue.kProducer, queue.kConsumer, depth, count, bytes, {"InitBuffer", site});
        return true;
    }
    template <TPosition position>
    bool InitBuffer(TBuf<position>& buffer, int64_t bytes, BN3DLAB_SITE) {
        buffer.view_ = emu::init_buffer(pool_, bytes, {"InitBuffer", site});
        return true;
    }
    bool InitBufPool(Buffers& pool, int64_t bytes, BN3DLAB_SITE) {
        pool.pool_ = emu::init_pool(pool_, 0, bytes, {"InitBufPool", site});
        return true;
    }
    bool InitBufPool(Buffers& pool, int64_t bytes, Buffers& shared, BN3DLAB_SITE) {
        pool.pool_ = emu::init_pool(pool_, shared.pool_, bytes, {"InitBufPool", site});
        return true;
    }

protected:
    explicit Buffers(int pool) : pool_(pool) {}
    int pool_;
};

}  // namespace detail

template <TPosition, uint32_t buffers = 4>
class TBufPool : public detail::Buffers {
public:
    TBufPool() : Buffers(-1) {}
    void Reset(BN3DLAB_SITE) { emu::reset_pool(pool_, {"Reset", site}); }
};

class TPipe;
inline TPipe* GetTPipePtr() { return static_cast<TPipe*>(emu::locals().pipe); }

class TPipe : public detail::Buffers {
public:
    TPipe() : Buffers(0) { Init(); }
    TPipe(const TPipe&) = default;
    ~TPipe() { Destroy(); }

    void Init() {
        emu::locals().pipe = this;
        emu::init_soc_state();
    }
    void Destroy() { emu::release_buffers(); }
    void Reset() {
        emu::release_buffers();
        emu::init_soc_state();
    }

    TEventID FetchEventID(HardEvent event, BN3DLAB_SITE) {
        return TEventID(emu::event_id(detail::source(event), detail::target(event), false, {"FetchEventID", site}));
    }
    template <HardEvent event>
    TEventID FetchEventID(BN3DLAB_SITE) {
        return FetchEventID(event, site);
    }
    template <HardEvent event>
    TEventID AllocEventID(BN3DLAB_SITE) {
        return TEventID(emu::event_id(detail::source(event), detail::target(event), true, {"AllocEventID", site}));
    }
    template <HardEvent event>
    void ReleaseEventID(TEventID id) {
        emu::release_event_id(detail::source(event), detail::target(event), id);
    }
};

}  // namespace AscendC

using AscendC::GetTPipePtr;
