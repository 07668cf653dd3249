// Buffers, queues, flags and barriers within one core, and the checks of a call's arguments.
#include <stdlib.h>

#include <exception>
#include <utility>

#include "core.h"

namespace bn3dlab::emu {

void outside_a_kernel() {
    fputs("An AscendC call was made outside a kernel. Launch the kernel with <<<blocks, 0, stream>>>.\n", stderr);
    abort();
}

int64_t block_index() { return core().block.index; }
int64_t block_count() { return core().blocks; }
Locals& locals() { return core().block.locals; }

void* host_room(size_t bytes) {
    core().room.resize(bytes);
    return core().room.data();
}

uint64_t tiling_key(Call call) {
    Core& c = core();
    if (!c.session.tiling_key)
        c.stop("api-limit", call, "has no tiling key: build with -D TILING_KEY_VAR=KEY, or call ICPU_SET_TILING_KEY");
    return *c.session.tiling_key;
}

void Core::stop(const char* kind, Call call, const std::string& message) {
    report.find(kind, call, "%s", message.c_str());
    throw Stop{};
}

bool Core::admits(const Local& local, int64_t bytes, int alignment, Use use, const Call& call) {
    if (local.buffer < 0 || local.buffer >= int(block.buffers.size())) {
        report.find("out-of-bounds", call,
                    "uses a tensor that has no buffer: InitBuffer was not called, or its TPipe is gone");
        return false;
    }
    if (local.at >= local.begin && bytes <= local.end - local.at) return aligned(local.at, alignment, call);
    const bool in_ub = local.at >= local.begin && bytes <= physical_bytes() - local.at;
    if (in_ub && use == Use::Read) {
        overread(local.at + bytes - local.end, call);
    } else {
        overrun(local, bytes, call);
    }
    return in_ub && aligned(local.at, alignment, call);
}

void Core::overrun(const Local& local, int64_t bytes, Call call) {
    if (report.has("out-of-bounds", call.site, {})) return;
    report.find("out-of-bounds", call, "touches bytes %lld to %lld of the %lld-byte UB buffer from %s",
                whole(local.at - local.begin), whole(local.at - local.begin + bytes), whole(local.end - local.begin),
                describe(block.buffers[local.buffer].made).c_str());
}

void Core::overread(int64_t bytes, Call call) {
    block.overrun = call;
    ub.keeps_values = true;
    report.warn("overread", call, "reads %lld bytes past its UB buffer. That is a finding only if they reach a result",
                whole(bytes));
}

bool Core::misaligned(int64_t at, int alignment, const Call& call) {
    report.find("misaligned", call, "uses UB address %lld, which is not a multiple of %d bytes", whole(at), alignment);
    return false;
}

bool Core::outside(const char* what, int64_t value, int64_t low, int64_t high, const Call& call) {
    report.find("api-limit", call, "has %s %lld, outside %lld to %lld", what, whole(value), whole(low), whole(high));
    return false;
}

bool within(const char* what, int64_t value, int64_t low, int64_t high, Call call) {
    return core().within(what, value, low, high, call);
}
void misuse(const char* problem, Call call) { core().report.find("api-limit", call, "%s", problem); }
void trap(const char* problem, Call call) {
    if (running) running->stop("api-limit", call, problem);
    fprintf(stderr, "%s %s.\n", describe(call).c_str(), problem);  // an assertion in host code
    abort();
}

inline Local view_of(const Core& c, int buffer) {
    const Buffer& found = c.block.buffers[buffer];
    return {found.begin, found.begin, found.end, buffer};
}

inline void must_fit(Core& c, int64_t end, Call call) {
    if (end <= c.chip.ub_bytes) return;
    c.report.find("capacity", call, "needs %lld bytes of UB in all, and %lld are available", whole(end),
                  whole(c.chip.ub_bytes));
    if (end > c.physical_bytes()) throw Stop{};
}

inline Pool& pool_at(Core& c, int id, Call call) {
    if (id < 0 || id >= int(c.block.pools.size()))
        c.stop("api-limit", call, "uses a TBufPool that InitBufPool has not set up");
    return c.block.pools[id];
}

// Returns where the bytes start.
inline int64_t carve(Core& c, int id, int64_t bytes, Call call) {
    Pool& pool = pool_at(c, id, call);
    if (!c.within("a length in bytes of", bytes, 0, UINT32_MAX, call)) throw Stop{};
    if (id && pool.next + bytes > pool.end) {
        c.report.find("capacity", call, "needs %lld bytes of its TBufPool, which has %lld",
                      whole(pool.next + bytes - pool.begin), whole(pool.end - pool.begin));
    }
    must_fit(c, pool.next + bytes, call);
    return (pool.next += bytes) - bytes;
}

// Returns the first one's index.
inline void report_buffer(Core& c, int64_t bytes, Call call) {
    if (c.session.timeline && c.block.index == 0) c.report.buffer(bytes, call.site);
}

inline int add_buffers(Core& c, int pool, int count, int64_t bytes, int queue, Call call) {
    bytes = bytes < 0 ? bytes : whole_blocks(bytes);
    const int64_t at = carve(c, pool, count * bytes, call), held = c.block.pools[pool].buffers += count;
    if (held > c.chip.buffers) {
        c.stop("capacity", call,
               text("makes %lld buffers, and a kernel may hold %lld", whole(held), whole(c.chip.buffers)));
    }
    if (!pool) report_buffer(c, count * bytes, call);  // the others lie inside a TBufPool, which is counted whole
    c.block.ub_end = std::max(c.block.ub_end, at + count * bytes);
    if (queue >= 0 && count == 1) c.block.single_bytes += bytes;
    for (int i = 0; i < count; ++i) c.block.buffers.push_back({at + i * bytes, at + (i + 1) * bytes, call, queue});
    return int(c.block.buffers.size()) - count;
}

Local init_buffer(int pool, int64_t bytes, Call call) {
    return view_of(core(), add_buffers(core(), pool, 1, bytes, -1, call));
}

int init_pool(int parent, int shared, int64_t bytes, Call call) {
    Core& c = core();
    bytes = whole_blocks(bytes);
    const int64_t at = shared ? pool_at(c, shared, call).begin : carve(c, parent, bytes, call);
    if (shared) c.within("a length in bytes of", bytes, 0, c.block.pools[shared].end - at, call);
    if (!shared && !parent) report_buffer(c, bytes, call);
    c.block.pools.push_back({at, at + bytes, at});
    return int(c.block.pools.size()) - 1;
}

inline void await_buffer(Core& c, Buffer& buffer, Pipe pipe, const Call& call = {}) {
    if (buffer.token) c.await(pipe, *std::exchange(buffer.token, std::nullopt), call);
    if (buffer.event >= 0) --c.block.queue_ids[std::exchange(buffer.event, -1)];
}

// Waits for a queue's freed buffers, as their next AllocTensor would have.
inline void await_freed(Core& c, const Queue& queue) {
    for (int i = 0; i < queue.count; ++i) {
        Buffer& buffer = c.block.buffers[queue.first + i];
        if (buffer.state == Buffer::Idle) await_buffer(c, buffer, queue.producer);
    }
}

void reset_pool(int id, Call call) {
    Core& c = core();
    Pool& pool = pool_at(c, id, call);
    pool.next = pool.begin;
    pool.buffers = 0;
    for (Queue& queue : c.block.queues) {
        if (queue.pool != id) continue;
        await_freed(c, queue);
        queue.count = 0;
    }
}

Local stack_buffer(Call call) {
    const int64_t at = std::min(core().block.pools[0].next, core().chip.ub_bytes);
    return place_buffer(at, core().chip.ub_bytes - at, true, call);
}

Local place_buffer(int64_t at, int64_t bytes, bool reserves, Call call) {
    Core& c = core();
    if (!reserves && at < c.chip.ub_bytes) bytes = std::min(bytes, c.chip.ub_bytes - at);
    const int64_t end = whole_blocks(at + bytes);
    must_fit(c, end, call);
    c.aligned(at, kBlock, call);
    auto& buffers = c.block.buffers;
    for (size_t i = 0; i < buffers.size(); ++i) {
        if (buffers[i].begin == at && buffers[i].end == end && buffers[i].queue < 0) return view_of(c, int(i));
    }
    report_buffer(c, end - at, call);
    c.block.ub_end = std::max(c.block.ub_end, end);
    buffers.push_back({at, end, call});
    return view_of(c, int(buffers.size()) - 1);
}

// On the 950 each buffer of a queue keeps one of the hardware's mutexes.
inline void check_queue_ids(Core& c, Call call) {
    int64_t all = 0;
    for (const Queue& queue : c.block.queues) all += queue.count;
    for (const Mutex& mutex : c.block.mutexes) all += mutex.reserved;
    if (all > c.chip.queue_buffers) {
        c.report.find("capacity", call,
                      "makes %lld queue buffers, and this chip has ids for %lld, which AllocMutexID shares", whole(all),
                      whole(c.chip.queue_buffers));
    }
}

// On the 910B a buffer holds an event id only from EnQue to DeQue, and from FreeTensor to its next AllocTensor.
inline void need_event_id(Core& c, Pipe from, Pipe to, Call call) {
    const int held = c.block.queue_ids[from * kPipes + to];
    if (held + __builtin_popcount(c.block.reserved_ids[from][to]) < c.chip.position_buffers) return;
    c.report.find("capacity", call,
                  "finds all %lld event ids of %s_%s taken, %d of them by queues' buffers. Use fewer buffers in this "
                  "position, or call FreeAllEvent on a queue that is done",
                  whole(c.chip.position_buffers), kPipeNames[from], kPipeNames[to], held);
}

int init_queue(int pool, Pipe producer, Pipe consumer, int depth, int64_t buffers, int64_t bytes, Call call) {
    Core& c = core();
    if (!c.within("a number of buffers of", buffers, 1, 255, call)) throw Stop{};
    const int id = int(c.block.queues.size());
    c.block.queues.push_back(
        {producer, consumer, depth, add_buffers(c, pool, int(buffers), bytes, id, call), int(buffers), pool});
    check_queue_ids(c, call);
    return id;
}

inline void check_queues_drained(Core& c) {
    for (const Buffer& buffer : c.block.buffers) {
        if (buffer.state == Buffer::Queued) c.report.find("flag", buffer.last, "sets a flag that no DeQue consumes");
    }
}

void release_buffers() noexcept {
    if (!running) return;
    Core& c = *running;
    if (!std::uncaught_exceptions()) check_queues_drained(c);
    barrier(kPipes);
    c.block.buffers.clear();
    c.block.queues.clear();
    for (int& held : c.block.queue_ids) held = 0;
    for (Mutex& mutex : c.block.mutexes) mutex.reserved = false;
    c.block.pools.assign(1, {});
    std::fill(c.reach.begin(), c.reach.end(), 0);
}

char* expose(const Local& local) {
    Core& c = core();
    if (local.begin < local.end && c.reach[local.begin / kBlock] < local.end) {
        for (int64_t at = local.begin / kBlock; at < local.end / kBlock; ++at)
            c.reach[at] = std::max(c.reach[at], int32_t(local.end));
    }
    return reinterpret_cast<char*>(address_of(c.ub.bytes) + local.at);
}

// The compiler places an array once, however often its declaration is passed.
char* declare_array(int64_t bytes, Call call) {
    Core& c = core();
    for (int i = 0; i < int(c.block.buffers.size()); ++i) {
        const Buffer& buffer = c.block.buffers[i];
        const bool same_place = buffer.made.site.line == call.site.line && buffer.made.site.file == call.site.file;
        if (same_place && buffer.made.name == call.name && buffer.end - buffer.begin == whole_blocks(bytes))
            return expose(view_of(c, i));
    }
    return expose(init_buffer(0, bytes, call));
}

inline Queue& queue_at(Core& c, int id, const Call& call) {
    if (id < 0 || id >= int(c.block.queues.size()) || !c.block.queues[id].count)
        c.stop("api-limit", call, "uses a queue that InitBuffer has not set up");
    return c.block.queues[id];
}

inline Local take(Core& c, int index, Pipe pipe, const Call& call) {
    Buffer& buffer = c.block.buffers[index];
    c.charge_queue(call);
    await_buffer(c, buffer, pipe, call);
    buffer.state = Buffer::Held;
    buffer.last = call;
    return view_of(c, index);
}

inline void hand_over(Core& c, int id, const Local& local, Pipe from, Pipe to, Buffer::State state, const Call& call) {
    if (local.buffer < 0 || local.buffer >= int(c.block.buffers.size()) || c.block.buffers[local.buffer].queue != id) {
        c.stop("api-limit", call, "is given a tensor that is not from this queue");
    }
    Buffer& buffer = c.block.buffers[local.buffer];
    if (buffer.state != Buffer::Held) {
        const bool freed = state == Buffer::Idle && buffer.state == Buffer::Idle;
        c.stop("flag", call,
               text("%s, with no wait since %s",
                    freed ? "frees its buffer twice: it sets the flag again" : "sets its buffer's flag again",
                    describe(buffer.last).c_str()));
    }
    c.charge_queue(call);
    if (!c.chip.registers && from != to) {
        need_event_id(c, from, to, call);
        ++c.block.queue_ids[buffer.event = from * kPipes + to];
    }
    buffer.token = c.signal(from, call);
    buffer.state = state;
    buffer.last = call;
}

Local queue_alloc(int id, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    for (int tried = 0; tried < queue.count; ++tried) {
        const int index = queue.first + queue.next;
        queue.next = (queue.next + 1) % queue.count;
        if (c.block.buffers[index].state == Buffer::Idle) return take(c, index, queue.producer, call);
    }
    c.stop("flag", call,
           text("would wait forever: none of the queue's %d buffers is free. One has had no FreeTensor since %s",
                queue.count, describe(c.block.buffers[queue.first + queue.next].last).c_str()));
}

void queue_push(int id, const Local& local, Pipe from, Pipe to, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    hand_over(c, id, local, from, to, Buffer::Queued, call);
    if (int(queue.queued.size()) >= queue.depth) {
        c.report.find("capacity", call, "overfills a queue of depth %d, which still holds the tensor of %s",
                      queue.depth, describe(c.block.buffers[queue.queued.front()].last).c_str());
    }
    queue.queued.push_back(local.buffer);
}

Local queue_pop(int id, Pipe to, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    if (queue.queued.empty() && queue.depth == 1 && queue.last_taken >= 0) {
        c.report.find(
            "flag", call,
            "finds the queue empty. The vendor's CPU build stops here, and a card gives the last tensor again");
        return view_of(c, queue.last_taken);
    }
    if (queue.queued.empty()) c.stop("flag", call, "finds the queue empty");
    const int index = queue.last_taken = queue.queued.front();
    queue.queued.erase(queue.queued.begin());
    return take(c, index, to, call);
}

void queue_free(int id, const Local& local, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    // The 950's queues lock a buffer where the 910B's set a flag, so an EnQue there leaves nothing to consume.
    if (c.chip.registers && queue.depth == 1 && queue.queued == std::vector{local.buffer})
        queue_pop(id, queue.consumer, call);
    hand_over(c, id, local, queue.consumer, queue.producer, Buffer::Idle, call);
}

void queue_free_events(int id, Call call) { await_freed(core(), queue_at(core(), id, call)); }

QueueCounts queue_counts(int id, Call call) {
    const Queue& queue = queue_at(core(), id, call);
    int idle = 0;
    for (int i = 0; i < queue.count; ++i) idle += core().block.buffers[queue.first + i].state == Buffer::Idle;
    return {int(queue.queued.size()), idle, queue.depth};
}

inline std::string flag_name(int from, int to, int id) {
    return text("flag %s_%s %d", kPipeNames[from], kPipeNames[to], id);
}

inline void hangs(Core& c, Flag& flag, int from, int to, int id) {
    c.report.find("flag", *flag.early_wait, "would wait forever: nothing has set %s%s%s",
                  flag_name(from, to, id).c_str(), flag.last_wait ? " since " : "",
                  flag.last_wait ? describe(*flag.last_wait).c_str() : "");
    flag.early_wait.reset();
}

void set_flag(Pipe from, Pipe to, int id, Call call) {
    Core& c = core();
    if (!c.within("event id", id, 0, 7, call)) return;
    Flag& flag = c.block.flags[from][to][id];
    const Token token = c.signal(from, call);
    // A wait does not stall S, so its set may follow it, as long as nothing was issued behind the wait.
    if (flag.early_wait && (to == kScalarPipe || flag.early_at != c.issued(to))) hangs(c, flag, from, to, id);
    if (!flag.sets.empty()) {
        c.report.find("flag", call, "sets %s again, with no wait since %s", flag_name(from, to, id).c_str(),
                      describe(flag.sets.back().call).c_str());
    }
    flag.sets.push_back({token, call});
    if (flag.early_wait) wait_flag(from, to, id, *std::exchange(flag.early_wait, std::nullopt));
}

void wait_flag(Pipe from, Pipe to, int id, Call call) {
    Core& c = core();
    if (!c.within("event id", id, 0, 7, call)) return;
    Flag& flag = c.block.flags[from][to][id];
    if (flag.early_wait) hangs(c, flag, from, to, id);
    if (flag.sets.empty()) {
        flag.early_wait = call;
        flag.early_at = c.issued(to);
        return;
    }
    c.await(to, flag.sets.front().token, call);
    flag.last_wait = call;
    flag.sets.erase(flag.sets.begin());
}

inline void check_flags_settled(Core& c) {
    for (int from = 0; from < kPipes; ++from) {
        for (int to = 0; to < kPipes; ++to) {
            for (int id = 0; id < 8; ++id) {
                Flag& flag = c.block.flags[from][to][id];
                if (flag.early_wait) hangs(c, flag, from, to, id);
                if (flag.sets.empty()) continue;
                c.report.find("flag", flag.sets.back().call,
                              "sets %s, which no wait consumes. It stays set for the next kernel",
                              flag_name(from, to, id).c_str());
            }
        }
    }
}

inline Mutex& mutex_at(Core& c, int id, Call call) {
    if (!c.within("mutex id", id, 0, int(std::size(c.block.mutexes)) - 1, call)) throw Stop{};
    return c.block.mutexes[id];
}

void lock_mutex(Pipe pipe, int id, Call call) {
    Core& c = core();
    Mutex& mutex = mutex_at(c, id, call);
    if (mutex.lock)
        c.report.find("flag", call, "locks mutex %d again, with no Unlock since %s", id, describe(*mutex.lock).c_str());
    // The vendor documents that a pipe does not wait for its own Unlock.
    if (mutex.token && mutex.pipe != pipe) c.await(pipe, *mutex.token, call);
    mutex.pipe = pipe;
    mutex.lock = call;
}

void unlock_mutex(Pipe pipe, int id, Call call) {
    Core& c = core();
    Mutex& mutex = mutex_at(c, id, call);
    if (!mutex.lock || mutex.pipe != pipe)
        c.report.find("flag", call, "unlocks mutex %d, which %s has not locked", id, kPipeNames[pipe]);
    mutex.pipe = pipe;
    mutex.lock.reset();
    mutex.token = c.signal(pipe, call);
}

int reserve_mutex(Call call) {
    Core& c = core();
    for (Mutex& mutex : c.block.mutexes) {
        if (std::exchange(mutex.reserved, true)) continue;
        check_queue_ids(c, call);
        return int(&mutex - c.block.mutexes);
    }
    c.stop("capacity", call, "finds all mutexes reserved");
}

void release_mutex(int id, Call call) { mutex_at(core(), id, call).reserved = false; }

inline void check_mutexes_unlocked(Core& c) {
    for (const Mutex& mutex : c.block.mutexes) {
        if (mutex.lock) c.report.find("flag", *mutex.lock, "has no Unlock. Its mutex stays locked for the next kernel");
    }
}

void check_block_end(Core& c) {
    check_mutexes_unlocked(c);
    check_queues_drained(c);
    check_flags_settled(c);
    check_modes_restored(c);
    check_floats_taken(c);
}

int event_id(Pipe from, Pipe to, bool reserve, Call call) {
    uint8_t& reserved = core().block.reserved_ids[from][to];
    if (reserved == 0xff) core().stop("capacity", call, "finds all 8 event ids of this kind reserved");
    need_event_id(core(), from, to, call);
    const int id = __builtin_ctz(~unsigned{reserved});
    reserved |= uint8_t(reserve << id);
    return id;
}

void release_event_id(Pipe from, Pipe to, int id) { core().block.reserved_ids[from][to] &= uint8_t(~(1u << (id & 7))); }

void barrier(Pipe pipe, Call call) {
    Core& c = core();
    if (c.surveys) return;
    if (pipe == kVectorPipe && c.chip.vector_in_order) {
        c.order(pipe, pipe);
        return c.part_loops();
    }
    if (pipe != kPipes) {
        c.await(pipe, c.signal(pipe, call), call);
        return;
    }
    for (int from = 0; from < kPipes; ++from) {
        for (int to = 0; to < kPipes; ++to) {
            for (int id = 0; id < 8; ++id) {
                if (c.block.flags[from][to][id].early_wait) hangs(c, c.block.flags[from][to][id], from, to, id);
            }
        }
        c.await(kScalarPipe, c.signal(Pipe(from), call), call);
    }
}

}  // namespace bn3dlab::emu
