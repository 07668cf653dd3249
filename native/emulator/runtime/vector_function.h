// A vector function's accesses to UB. They reach the checker as one instruction on V, when the function ends.
//
// A register load takes no mask, so it often runs past a tail. Each register names the recent loads that it derives
// from, and a load counts as a read only up to the last lane that some mask let through.
#pragma once
#include <utility>

#include "core.h"

namespace bn3dlab::emu {

// Two accesses through one register are ordered. A register is known by its address and the line that declares it.
inline uint64_t name_of(const Register& named) { return uint64_t(address_of(&named)) << 16 ^ named.declared.line; }
inline uint64_t name_of(const Mask& named) { return uint64_t(address_of(&named)) << 16; }

// Field by field, in the host's registers: a copy of the whole would stall on the stores that made it.
HOT void assign(Origin& into, const Origin& from) {
    into.loads = from.loads, into.after = from.after, into.makers = from.makers, into.newest = from.newest;
}
HOT void assign(Call& into, const Call& from) {
    into.name = from.name, into.site.file = from.site.file, into.site.line = from.site.line;
}

// Whether the mask surely enables every element. Each goes by the bit `shift` above its lowest.
HOT bool enables_all(const Mask& mask, int size, int shift = 0) {
    const Bits sure = mask.on & ~mask.undefined;
    return !(lowest_bits(size) << shift & ~(sure.words[0] & sure.words[1] & sure.words[2] & sure.words[3]));
}

// Returns the instruction's number in the graph.
INLINED uint64_t add_instruction(Core& c, Demand demand, uint64_t makers, const Call& call) {
    if (!c.function.depth) trap("is a register instruction outside any __simd_vf__ function or __VEC_SCOPE__", call);
    if (c.function.graph.size() >= kLongestGraph) c.schedule_graph();
    return add_node(c.function.graph, demand.unit, makers, demand.weight);
}

INLINED Core& begin_instruction(Demand demand, const Call& call) {
    Core& c = core();
    add_instruction(c, demand, 0, call);
    return c;
}

// A load or a store.
INLINED Core& begin_access(Demand demand, uint64_t name, const Origin& stored, const Call& call) {
    Core& c = begin_instruction(demand, call);
    c.function.name = name;
    assign(c.function.origin, stored);
    return c;
}

// Drops the loads whose places later ones have taken, as of a register that was loaded before a long loop.
inline uint64_t open_loads(const Origin& origin, uint32_t newest) {
    const uint32_t later = newest - origin.newest, next = (origin.newest + 1) % 64;
    if (later >= 64) return 0;
    const uint64_t taken = (uint64_t{1} << later) - 1;
    return origin.loads & ~(taken << next | taken >> (-next & 63));
}

HOT void operator|=(Origin& a, const Origin& b) {
    if (!(b.loads | b.after | b.makers | b.newest)) return;  // most masks depend on nothing
    a.loads = a.newest < b.newest ? open_loads(a, b.newest) | b.loads : a.loads | open_loads(b, a.newest);
    a.after |= b.after;
    a.makers = join_makers(a.makers, b.makers);
    a.newest = std::max(a.newest, b.newest);
}

HOT Origin operator|(const Origin& a, const Origin& b) {
    Origin both;
    assign(both, a);
    both |= b;
    return {both.loads, both.after, both.makers, both.newest};
}

inline Origin without_loads(const Origin& origin) { return {0, origin.after, origin.makers, origin.newest}; }

inline void use(Core& c, uint64_t loads, int register_bytes) {
    VectorFunction& function = c.function;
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
INLINED Origin derive(Core& c, Demand demand, const Origin& origin, const Bits& active = kAll) {
    const bool ends_early = !test(active, kVector - 1);
    if (ends_early) use(c, origin.loads, end_of(active));
    Graph& graph = c.function.graph;
    graph.back().makers = join_makers(graph.back().makers, origin.makers);
    const uint64_t makers = demand.steps > 1 ? add_refinement(graph, demand.steps) : graph.size();
    return {ends_early ? 0 : origin.loads, origin.after, makers, origin.newest};
}

// For an instruction that moves data between lanes.
INLINED Origin consume(Core& c, Unit unit, const Origin& origin, const Bits& active = kAll) {
    use(c, origin.loads, end_of(active));
    return derive(c, unit, without_loads(origin));
}

__attribute__((noinline)) inline void record(Core& c, std::vector<Range>& ranges, int64_t from, int64_t to,
                                             const Call& call) {
    constexpr size_t kStreams = 16;  // a loop walks a few buffers side by side
    for (size_t back = 1; back <= std::min(ranges.size(), kStreams); ++back) {
        Range& range = ranges[ranges.size() - back];
        if (((range.to - from) | (to - range.from)) >= 0 && c.reach[from / kBlock] == c.reach[range.from / kBlock]) {
            range.from = std::min(range.from, from);
            range.to = std::max(range.to, to);
            return;
        }
    }
    Range& range = ranges.emplace_back();
    range.from = from, range.to = to;
    assign(range.call, call);
}

inline const PastStore& past_store(const VectorFunction& function, uint32_t number) {
    return function.stores[number - function.stores_before - 1];
}

__attribute__((noinline)) inline void report_unordered(Core& c, Call later, const char* does, int64_t at, Call earlier,
                                                       const char* did, const char* order) {
    c.report.find("race", later,
                  "%s byte %lld of UB, which %s %s in the same vector function through another register. They need "
                  "LocalMemBar<%s> between them",
                  does, whole(at), describe(earlier).c_str(), did, order);
}

inline void report_reload(Core& c, int64_t at, uint32_t store, const Call& call) {
    report_unordered(c, call, "reloads", at, past_store(c.function, store).call, "stored", "VEC_STORE, VEC_LOAD");
}

// Whether the current load may come before the store of this byte.
inline bool is_stale(const Core& c, int64_t at) {
    return c.stored.at(at) && past_store(c.function, c.function.store_of_block[at / kBlock]).name != c.function.name;
}

__attribute__((noinline)) inline void note_stale(const Core& c, PendingLoad& load) {
    const Bits stored = c.stored.get(load.at) & leading(load.bytes);
    for (int i = first_of(stored), end = end_of(stored); i < end; ++i) {
        if (!is_stale(c, load.at + i)) continue;
        load.stale = i;
        load.stale_store = c.function.store_of_block[(load.at + i) / kBlock];
        return;
    }
}

// Of a load that has been settled, only the bytes that it used are known. Its loop has the same registers in later
// turns.
inline void check_early_load(Core& c, const PastStore& now, int64_t block) {
    for (const PendingLoad& load : c.function.loads) {
        if (load.name == now.name) return;
    }
    for (const Range& read : c.function.reads) {
        for (int64_t at = std::max({read.from, block * kBlock, now.at});
             at < std::min({read.to, (block + 1) * kBlock, now.at + kVector}); ++at) {
            if (test(now.where, int(at - now.at)))
                return report_unordered(c, now.call, "stores to", at, read.call, "loaded", "VEC_LOAD, VEC_STORE");
        }
    }
}

// Checks the newest store against the last load and the last store of one block.
// A store waits for the loads that its value derives from, and so for all that a barrier put before those.
// The vendor's own examples take a load as complete once any store has waited for it.
// Returns true if the store is ordered after both, whatever their bytes.
__attribute__((noinline)) inline bool check_store(Core& c, int64_t block) {
    VectorFunction& function = c.function;
    const PastStore& now = function.stores.back();
    const bool after_barrier = function.origin.newest > function.loads_before_reload;
    const uint32_t loaded = function.load_of_block[block], stored = function.store_of_block[block];
    PendingLoad& load = function.loads[loaded % 64];
    const bool may_overtake = loaded > function.loads_fenced && loaded + 64 > function.last_load &&
                              load.name != now.name && !(function.stored_on >> loaded % 64 & 1) &&
                              !(after_barrier && loaded <= function.loads_before_reload);
    const PastStore* then =
        stored > function.stores_fenced && !(after_barrier && stored <= function.stores_before_reload)
            ? &past_store(function, stored)
            : nullptr;
    if (then && then->name == now.name) then = nullptr;
    const bool long_ago = loaded > function.loads_fenced && loaded + 64 <= function.last_load &&
                          function.waited_until[loaded % 64] < loaded && !(function.stored_on >> loaded % 64 & 1) &&
                          !(after_barrier && loaded <= function.loads_before_reload);
    if (long_ago) check_early_load(c, now, block);
    if (!then && !may_overtake) return !long_ago;
    const auto holds = [](const PastStore& store, int64_t at) {
        return at >= store.at && at < store.at + kVector && test(store.where, int(at - store.at));
    };
    for (int64_t at = block * kBlock; at < (block + 1) * kBlock; ++at) {
        if (!holds(now, at)) continue;
        if (may_overtake && at >= load.at && at - load.at < load.overtaken) {
            load.overtaken = int(at - load.at);
            load.overtaking_store = function.last_store;
        }
        if (then && holds(*then, at)) {
            report_unordered(c, now.call, "stores to", at, then->call, "stored", "VEC_STORE, VEC_STORE");
            break;
        }
    }
    return false;
}

__attribute__((noinline)) inline void settle(Core& c, int slot) {
    VectorFunction& function = c.function;
    const PendingLoad& load = function.loads[slot];
    const int used = function.fully_used >> slot & 1 ? kVector : load.used;
    const int64_t bytes = used == 0                   ? 0
                          : used < 0 || !load.stretch ? load.bytes
                                                      : (used + load.stretch - 1) / load.stretch;
    if (used > 0 && bytes > load.inside) c.overread(bytes - load.inside, load.call);
    if (const int64_t read = std::min(bytes, load.inside); read > 0) {
        if (load.stale < read) report_reload(c, load.at + load.stale, load.stale_store, load.call);
        if (load.overtaken < read && used > 0) {
            report_unordered(c, past_store(function, load.overtaking_store).call, "stores to", load.at + load.overtaken,
                             load.call, "loaded", "VEC_LOAD, VEC_STORE");
        }
        record(c, function.reads, load.at, load.at + read, load.call);
    }
}

// On the chip a UB pointer is an offset, so a kernel may make one from a number. All of UB is then its buffer.
inline int64_t offset_of(Core& c, const void* address) {
    const int64_t at = address_of(address);
    if (at < 0 || at >= c.chip.ub_bytes) return at - address_of(c.ub.bytes);
    if (!c.reach[at / kBlock]) expose({0, 0, c.chip.ub_bytes});
    return at;
}

// How many bytes from here lie in a buffer whose address the kernel has taken.
inline int64_t room(const Core& c, int64_t at) {
    return at < 0 || at >= c.physical_bytes() ? 0 : std::max<int64_t>(c.reach[at / kBlock] - at, 0);
}

// Gives the number to each block that holds any of these bytes. Most accesses take a whole register or half of one.
HOT void mark_blocks(std::vector<uint32_t>& numbers, int64_t from, int64_t to, uint32_t number) {
    uint32_t *at = &numbers[from / kBlock], *const end = &numbers[(to + kBlock - 1) / kBlock];
    const uint32_t four[4] = {number, number, number, number};
    for (int half = 0; half < 2 && end - at >= 4; ++half, at += 4) memcpy(at, four, sizeof four);
    for (int rest = 0; rest < 3 && at < end; ++rest) *at++ = number;
}

// Numbers a load of `bytes`, and gives the register its origin. Returns how many lie in the buffer, or -1 if refused.
__attribute__((noinline)) inline int64_t begin_load(Core& c, Register& into, int64_t at, int bytes, int alignment,
                                                    int stretched, const Call& call) {
    VectorFunction& function = c.function;
    const bool in_ub = at >= 0 && at <= c.physical_bytes() - bytes;
    if (!in_ub) c.report.find("out-of-bounds", call, "loads from an address outside UB");
    if (!in_ub || !c.aligned(at, alignment, call)) {
        splat(into, 0, 4);
        into.origin = {};
        return -1;
    }
    const int slot = ++function.last_load % 64;
    if (function.last_load > function.loads_before + 64) settle(c, slot);
    const int64_t inside = std::min<int64_t>(bytes, room(c, at));
    if (inside < bytes) c.ub.keeps_values = true;
    PendingLoad& load =
        function.loads[slot] = {at, bytes, inside, stretched, -1, kVector, kVector, 0, 0, function.name};
    assign(load.call, call);
    if (at < function.stored_to && at + bytes > function.stored_from) note_stale(c, load);
    mark_blocks(function.load_of_block, at, at + inside, function.last_load);
    function.fully_used &= ~(uint64_t{1} << slot);
    if (function.stored_on >> slot & 1) function.waited_until[slot] = function.last_load - 64;
    function.stored_on &= ~(uint64_t{1} << slot);
    into.origin = {uint64_t{1} << slot, uint64_t{1} << slot, function.graph.size(), function.last_load};
    function.graph.back().bank = bank_of(at / kBlock);
    return inside;
}

// Loads `bytes` into the start of the register. What lies past the buffer is undefined.
inline void finish_load(Core& c, Register& into, int64_t at, int bytes, int64_t inside, int element) {
    if (!c.values || inside < 0) return;
    c.ub.read(into, at, inside, element);
    into.undefined = into.undefined & leading(bytes);
}

inline void fetch(Core& c, Register& into, int64_t at, int bytes, int alignment, int element, const Call& call) {
    finish_load(c, into, at, bytes, begin_load(c, into, at, bytes, alignment, 0, call), element);
}

// Stores the bytes in `where`.
__attribute__((noinline)) inline void deposit(Core& c, int64_t at, const Register& value, const Bits& where,
                                              int alignment, const Call& call) {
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
        c.report.find("out-of-bounds", call, "%s", message.c_str());
        if (at < 0 || at + end > c.physical_bytes()) return;
        // It is carried out, and only the bytes in the buffer can race.
        const Bits inside = where & leading(first + left);
        if (c.values) c.ub.write(at, value, where & ~inside);
        return deposit(c, at, value, inside, alignment, call);
    }
    VectorFunction& function = c.function;
    record(c, function.writes, at + first, at + end, call);
    PastStore& past = function.stores.emplace_back();
    past.at = at, past.where = where, past.name = function.name;
    assign(past.call, call);
    function.graph.back().bank = bank_of(at / kBlock);
    ++function.last_store;
    function.stored_on |= function.origin.after;
    uint64_t cleared = 0;  // a last load and a last store that this one is ordered after
    for (int64_t block = (at + first) / kBlock; block * kBlock < at + end; ++block) {
        const uint64_t loaded = function.load_of_block[block], stored = function.store_of_block[block];
        if ((loaded << 32 | stored) == cleared) continue;
        if ((loaded <= function.loads_fenced && stored <= function.stores_fenced) || check_store(c, block))
            cleared = loaded << 32 | stored;
    }
    mark_blocks(function.store_of_block, at + first, at + end, function.last_store);
    c.stored.put(at, kAll, where);
    function.stored_from = std::min(function.stored_from, at + first);
    function.stored_to = std::max(function.stored_to, at + end);
    if (!c.values) return;
    const bool is_plain = !any(value.undefined | (where ^ leading(end)));
    is_plain ? c.ub.write_defined(at, value.bytes, end) : c.ub.write(at, value, where);
}

inline void weave(Register& low, Register& high, const Register a, const Register b, int size, bool undo) {
    const int half = kVector / size / 2;
    for (int part = 0; part < 2; ++part) {
        Register &out = part ? high : low, from_b;
        const auto source = [=](int i, int which) {
            if (undo) return i / half == which ? 2 * (i % half) + part : -1;
            return i % 2 == which ? i / 2 + part * half : -1;
        };
        shuffle(out, a, size, [&](int i) { return source(i, 0); });
        shuffle(from_b, b, size, [&](int i) { return source(i, 1); });
        for (int i = 0; i < kVector; ++i) out.bytes[i] |= from_b.bytes[i];
        out.undefined = out.undefined | from_b.undefined;
    }
}

}  // namespace bn3dlab::emu
