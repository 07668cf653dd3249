// Buffers, queues, flags and barriers.
#pragma once
#include <exception>
#include <utility>

#include "core.h"

namespace bn3dlab::emu {

inline int64_t whole_blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

inline Local view_of(const Core& c, int buffer) {
    const Buffer& found = c.block.buffers[buffer];
    return {found.begin, found.begin, found.end, buffer};
}

inline void must_fit(Core& c, int64_t end, Call call) {
    if (end <= c.chip.ub_bytes) return;
    c.report.find("capacity", call,
                  text("needs %lld bytes of UB in all, and %lld are available", whole(end), whole(c.chip.ub_bytes)));
    if (end > c.physical_bytes()) throw Stop{};
}

// Returns the first one's index.
inline int add_buffers(Core& c, int count, int64_t bytes, int queue, Call call) {
    Block& block = c.block;
    must_fit(c, block.allocated + count * whole_blocks(bytes), call);
    if ((block.pipe_buffers += count) > c.chip.buffers) {
        c.stop(
            "capacity", call,
            text("makes %lld buffers, and a kernel may hold %lld", whole(block.pipe_buffers), whole(c.chip.buffers)));
    }
    if (c.session.timeline && block.index == 0) c.report.buffer(count * whole_blocks(bytes), call.site.line);
    for (int i = 0; i < count; ++i, block.allocated += whole_blocks(bytes)) {
        block.buffers.push_back({block.allocated, block.allocated + whole_blocks(bytes), call, queue});
    }
    return int(block.buffers.size()) - count;
}

Local init_buffer(int64_t bytes, Call call) { return view_of(core(), add_buffers(core(), 1, bytes, -1, call)); }

Local place_buffer(int64_t at, int64_t bytes, Call call) {
    Core& c = core();
    const int64_t end = whole_blocks(at + bytes);
    must_fit(c, end, call);
    c.aligned(at, kBlock, call);
    auto& buffers = c.block.buffers;
    for (size_t i = 0; i < buffers.size(); ++i) {
        if (buffers[i].begin == at && buffers[i].end == end && buffers[i].queue < 0) return view_of(c, int(i));
    }
    if (c.session.timeline && c.block.index == 0) c.report.buffer(end - at, call.site.line);
    buffers.push_back({at, end, call});
    return view_of(c, int(buffers.size()) - 1);
}

// Each buffer of a queue takes one of the hardware's ids for its flags.
inline void check_queue_ids(Core& c, Call call) {
    const Queue& added = c.block.queues.back();
    int64_t all = 0, alike = 0;
    for (const Queue& queue : c.block.queues) {
        all += queue.count;
        if (queue.producer == added.producer && queue.consumer == added.consumer) alike += queue.count;
    }
    if (all > c.chip.queue_buffers) {
        c.report.find(
            "capacity", call,
            text("makes %lld queue buffers, and this chip has ids for %lld", whole(all), whole(c.chip.queue_buffers)));
    } else if (alike > c.chip.position_buffers) {
        c.report.find("capacity", call,
                      text("makes %lld queue buffers in one position, and this chip has event ids for %lld",
                           whole(alike), whole(c.chip.position_buffers)));
    }
}

int init_queue(Pipe producer, Pipe consumer, int depth, int buffers, int64_t bytes, Call call) {
    Core& c = core();
    if (!buffers) c.stop("api-limit", call, "gives a queue no buffers");
    const int id = int(c.block.queues.size());
    c.block.queues.push_back({producer, consumer, depth, add_buffers(c, buffers, bytes, id, call), buffers});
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
    c.block.allocated = c.block.pipe_buffers = 0;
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

inline Queue& queue_at(Core& c, int id, Call call) {
    if (id < 0 || id >= int(c.block.queues.size()))
        c.stop("api-limit", call, "uses a queue that InitBuffer has not set up");
    return c.block.queues[id];
}

inline Local take(Core& c, int index, Pipe pipe, Call call) {
    Buffer& buffer = c.block.buffers[index];
    if (buffer.token) c.await(pipe, *buffer.token);
    buffer.state = Buffer::Held;
    buffer.last = call;
    return view_of(c, index);
}

inline void hand_over(Core& c, int id, const Local& local, Pipe pipe, Buffer::State state, Call call) {
    if (local.buffer < 0 || local.buffer >= int(c.block.buffers.size()) || c.block.buffers[local.buffer].queue != id) {
        c.stop("api-limit", call, "is given a tensor that is not from this queue");
    }
    Buffer& buffer = c.block.buffers[local.buffer];
    if (buffer.state != Buffer::Held) {
        c.stop("flag", call, "sets its buffer's flag again, with no wait since " + describe(buffer.last));
    }
    buffer.token = c.signal(pipe);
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

void queue_push(int id, const Local& local, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    hand_over(c, id, local, queue.producer, Buffer::Queued, call);
    if (int(queue.queued.size()) >= queue.depth) {
        c.report.find("capacity", call,
                      text("overfills a queue of depth %d, which still holds the tensor of %s", queue.depth,
                           describe(c.block.buffers[queue.queued.front()].last).c_str()));
    }
    queue.queued.push_back(local.buffer);
}

Local queue_pop(int id, Call call) {
    Core& c = core();
    Queue& queue = queue_at(c, id, call);
    if (queue.queued.empty()) c.stop("flag", call, "would wait forever: the queue is empty");
    const int index = queue.queued.front();
    queue.queued.pop_front();
    return take(c, index, queue.consumer, call);
}

void queue_free(int id, const Local& local, Call call) {
    hand_over(core(), id, local, queue_at(core(), id, call).consumer, Buffer::Idle, call);
}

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
    c.report.find("flag", *flag.early_wait,
                  "would wait forever: nothing has set " + flag_name(from, to, id) +
                      (flag.last_wait_number ? " since " + describe(flag.last_wait) : ""));
    flag.early_wait.reset();
}

void set_flag(Pipe from, Pipe to, int id, Call call) {
    Core& c = core();
    if (!c.within("event id", id, 0, 7, call)) return;
    Flag& flag = c.block.flags[from][to][id];
    const Token token = c.signal(from);
    // A wait does not stall S, so its set may follow it, as long as nothing was issued behind the wait.
    if (flag.early_wait && (to == kScalarPipe || flag.early_at != c.hazards.issued(to))) hangs(c, flag, from, to, id);
    if (!flag.sets.empty()) {
        c.report.find(
            "flag", call,
            "sets " + flag_name(from, to, id) + " again, with no wait since " + describe(flag.sets.back().second));
    } else if (to != kScalarPipe && token.clock[to] < flag.last_wait_number) {
        c.report.find("flag", call,
                      "sets " + flag_name(from, to, id) + " again, and nothing orders it after " +
                          describe(flag.last_wait) + ", so the two sets can fall together. Use another id");
    }
    flag.sets.emplace_back(token, call);
    if (flag.early_wait) wait_flag(from, to, id, *std::exchange(flag.early_wait, std::nullopt));
}

void wait_flag(Pipe from, Pipe to, int id, Call call) {
    Core& c = core();
    if (!c.within("event id", id, 0, 7, call)) return;
    Flag& flag = c.block.flags[from][to][id];
    if (flag.early_wait) hangs(c, flag, from, to, id);
    if (flag.sets.empty()) {
        flag.early_wait = call;
        flag.early_at = c.hazards.issued(to);
        return;
    }
    flag.last_wait_number = c.await(to, flag.sets.front().first);
    flag.last_wait = call;
    flag.sets.pop_front();
}

inline void check_flags_settled(Core& c) {
    for (int from = 0; from < kPipes; ++from) {
        for (int to = 0; to < kPipes; ++to) {
            for (int id = 0; id < 8; ++id) {
                Flag& flag = c.block.flags[from][to][id];
                if (flag.early_wait) hangs(c, flag, from, to, id);
                if (flag.sets.empty()) continue;
                c.report.find(
                    "flag", flag.sets.back().second,
                    "sets " + flag_name(from, to, id) + ", which no wait consumes. It stays set for the next kernel");
            }
        }
    }
}

int event_id(Pipe from, Pipe to, bool reserve, Call call) {
    uint8_t& reserved = core().block.reserved_ids[from][to];
    if (reserved == 0xff) core().stop("capacity", call, "finds all 8 event ids of this kind reserved");
    const int id = __builtin_ctz(~unsigned{reserved});
    reserved |= uint8_t(reserve << id);
    return id;
}

void release_event_id(Pipe from, Pipe to, int id) { core().block.reserved_ids[from][to] &= uint8_t(~(1u << (id & 7))); }

void barrier(Pipe pipe) {
    Core& c = core();
    if (pipe != kPipes) {
        c.await(pipe, c.signal(pipe));
        return;
    }
    for (int from = 0; from < kPipes; ++from) {
        for (int to = 0; to < kPipes; ++to) {
            for (int id = 0; id < 8; ++id) {
                if (c.block.flags[from][to][id].early_wait) hangs(c, c.block.flags[from][to][id], from, to, id);
            }
        }
        c.await(kScalarPipe, c.signal(Pipe(from)));
    }
}

}  // namespace bn3dlab::emu
