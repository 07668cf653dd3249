// A vector function's accesses to UB. They reach the checker as one instruction on V, when the function ends.
//
// A register load takes no mask, so it often runs past a tail. Each register names the recent loads that it derives
// from, and a load counts as a read only up to the last lane that some mask let through.
#pragma once
#include <utility>

#include "arithmetic.h"
#include "core.h"

namespace bn3dlab::emu {

inline Core& begin_instruction(Unit unit, Call call) {
    Core& c = core();
    if (!c.block.function.depth)
        c.stop("api-limit", call, "is a register instruction outside any __simd_vf__ function or __VEC_SCOPE__");
    ++c.block.function.work.counts[unit];
    return c;
}

inline Origin operator|(const Origin& a, const Origin& b) { return {a.loads | b.loads, std::max(a.ready, b.ready)}; }

inline void use(Core& c, uint64_t loads, int register_bytes) {
    VectorFunction& function = c.block.function;
    if (register_bytes == kVector) {
        function.fully_used |= loads;
        return;
    }
    for (; loads; loads &= loads - 1) {
        int& used = function.loads[__builtin_ctzll(loads)].used;
        used = std::max(used, register_bytes);
    }
}

// The origin of a lane-wise result. A mask that ends early settles how much of its loads this path uses.
inline Origin derive(Core& c, Unit unit, Origin origin, const Bits& active = kAll) {
    if (const int end = end_of(active); end < kVector) use(c, std::exchange(origin.loads, 0), end);
    origin.ready += c.chip.latency[unit];
    c.block.function.work.longest_chain = std::max(c.block.function.work.longest_chain, origin.ready);
    return origin;
}

// For an instruction that moves data between lanes.
inline Origin consume(Core& c, Unit unit, const Origin& origin, const Bits& active = kAll) {
    use(c, origin.loads, end_of(active));
    return derive(c, unit, {0, origin.ready});
}

inline void record(Core& c, std::vector<Range>& ranges, int64_t from, int64_t to, Call call) {
    constexpr size_t kStreams = 16;  // a loop walks a few buffers side by side
    for (size_t back = 1; back <= std::min(ranges.size(), kStreams); ++back) {
        Range& range = ranges[ranges.size() - back];
        if (from <= range.to && to >= range.from && c.reach[from / kBlock] == c.reach[range.from / kBlock]) {
            range.from = std::min(range.from, from);
            range.to = std::max(range.to, to);
            return;
        }
    }
    ranges.push_back({from, to, call});
}

inline void report_reload(Core& c, int64_t at, Call call) {
    for (const Range& write : c.block.function.writes) {
        if (at < write.from || at >= write.to) continue;
        return c.report.find("race", call,
                             text("reloads byte %lld of UB, which %s stored in the same vector function. They need "
                                  "LocalMemBar<VEC_STORE, VEC_LOAD> between them",
                                  whole(at), describe(write.call).c_str()));
    }
}

inline void settle(Core& c, int slot) {
    VectorFunction& function = c.block.function;
    const PendingLoad& load = function.loads[slot];
    const int used = function.fully_used >> slot & 1 ? kVector : load.used;
    const int64_t bytes = used == 0                   ? 0
                          : used < 0 || !load.stretch ? load.bytes
                                                      : (used + load.stretch - 1) / load.stretch;
    if (used > 0 && bytes > load.inside) c.block.overrun = load.call;
    if (const int64_t read = std::min(bytes, load.inside); read > 0) {
        if (load.stale < read) report_reload(c, load.at + load.stale, load.call);
        record(c, function.reads, load.at, load.at + read, load.call);
    }
}

inline int64_t offset_of(const Core& c, const void* address) { return address_of(address) - address_of(c.ub.bytes); }

// How many bytes from here lie in a buffer whose address the kernel has taken.
inline int64_t room(const Core& c, int64_t at) {
    return at < 0 || at >= c.physical_bytes() ? 0 : std::max<int64_t>(c.reach[at / kBlock] - at, 0);
}

// Loads `bytes` into the start of the register. What lies past the buffer is undefined.
inline void fetch(Core& c, Register& into, int64_t at, int bytes, int alignment, int element, int stretched,
                  Call call) {
    VectorFunction& function = c.block.function;
    const bool in_ub = at >= 0 && at <= c.physical_bytes() - bytes;
    if (!in_ub) c.report.find("out-of-bounds", call, "loads from an address outside UB");
    if (!in_ub || !c.aligned(at, alignment, call)) {
        splat(into, 0, 4);
        into.origin = {};
        return;
    }
    const int slot = function.load_count % 64;
    if (function.load_count++ >= 64) settle(c, slot);
    const int64_t inside = std::min<int64_t>(bytes, room(c, at));
    const bool near_stores = at < function.stored_to && at + bytes > function.stored_from;
    function.loads[slot] = {at, bytes, inside, stretched, -1, near_stores ? first_of(c.stored.get(at)) : kVector, call};
    function.fully_used &= ~(uint64_t{1} << slot);
    into.origin = {uint64_t{1} << slot, c.chip.latency[kLoad]};
    if (!c.values) return;
    c.ub.read(into, at, inside, element);
    into.undefined = into.undefined & leading(bytes);
}

// Stores the bytes in `where`.
inline void deposit(Core& c, int64_t at, const Register& value, const Bits& where, int alignment, Call call) {
    const int first = first_of(where), end = end_of(where);
    if (!c.aligned(at, alignment, call) || !end) return;
    if (const int64_t left = room(c, at + first); at < 0 || left < end - first) {
        std::string message =
            text("stores to bytes %lld to %lld of UB, outside every buffer whose address the kernel took",
                 whole(at + first), whole(at + end));
        for (const Buffer& buffer : c.block.buffers) {
            if (buffer.end != at + first + left) continue;
            message =
                text("stores %lld bytes past the end of the %lld-byte UB buffer from %s", whole(at + end - buffer.end),
                     whole(buffer.end - buffer.begin), describe(buffer.made).c_str());
        }
        return c.report.find("out-of-bounds", call, message);
    }
    VectorFunction& function = c.block.function;
    record(c, function.writes, at + first, at + end, call);
    c.stored.put(at, kAll, where);
    function.stored_from = std::min(function.stored_from, at + first);
    function.stored_to = std::max(function.stored_to, at + end);
    if (c.values) c.ub.write(at, value, where);
}

inline void forget_stores(Core& c) {
    VectorFunction& function = c.block.function;
    c.stored.fill(std::exchange(function.stored_from, INT64_MAX), std::exchange(function.stored_to, 0), false);
}

void memory_barrier(bool stores_before_loads, Call call) {
    Core& c = begin_instruction(kBarrier, call);
    if (stores_before_loads) forget_stores(c);
}

void enter_vector_function(Call call) {
    VectorFunction& function = core().block.function;
    if (!function.depth++) function.call = call;
}

void leave_vector_function() noexcept {
    Core& c = core();
    VectorFunction& function = c.block.function;
    if (--function.depth) return;
    for (uint64_t load = function.load_count - std::min<uint64_t>(function.load_count, 64); load < function.load_count;
         ++load)
        settle(c, load % 64);
    const Instruction whole_function = c.issue(kVectorPipe, function.call, false);
    for (const Use use : {Use::Read, Use::Write}) {
        auto& ranges = use == Use::Read ? function.reads : function.writes;
        for (const Range& range : ranges) {
            Instruction part = whole_function;
            part.call = c.calls.number(range.call);
            c.access(part, false, range.from, range.to, use);
        }
        ranges.clear();
    }
    c.cost.vector(whole_function.call, std::exchange(function.work, {}));
    forget_stores(c);
    function.load_count = 0;
}

}  // namespace bn3dlab::emu
