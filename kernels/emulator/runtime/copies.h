// Copies between GM and UB, and scalar reads and writes.
#pragma once
#include "arithmetic.h"
#include "ordering.h"

namespace bn3dlab::emu {

// The GM side of one instruction.
class GlobalAccess {
public:
    GlobalAccess(Core& c, const Global& global)
        : start(address_of(global.base) + global.offset), c_(c), base_(address_of(global.base)) {}

    // Whether the bytes [low, high) from the start lie in the allocation that the tensor was set to.
    bool admits(int64_t low, int64_t high, Call call) {
        if (!c_.session.checked) return true;
        owner = c_.session.memory.holding(base_);
        if (owner && start >= owner->begin && start <= owner->end && low >= owner->begin - start &&
            high <= owner->end - start)
            return true;
        c_.report.find(
            "out-of-bounds", call,
            owner ? text("on core %lld touches bytes %lld to %lld of %s, which has %lld", whole(c_.block.index),
                         whole(start - owner->begin + low), whole(start - owner->begin + high), owner->name.c_str(),
                         whole(owner->end - owner->begin))
                  : text("on core %lld uses a GlobalTensor that points outside every GM allocation",
                         whole(c_.block.index)));
        return false;
    }

    // Lines count from the allocation's start, so that the time does not depend on where the host put it.
    void touch(const Instruction& now, int64_t offset, int64_t bytes, Use use) {
        const int64_t from = start + offset, line = c_.chip.line_bytes, inside = from - (owner ? owner->begin : 0);
        c_.access(now, true, from, from + bytes, use);
        transfer.bytes += bytes;
        transfer.runs += 1;
        const int64_t sector = c_.chip.sector_bytes;
        const bool straddles = inside % line + (bytes - 1) % line >= line;
        transfer.moved += (bytes + sector - 1) / sector * sector + straddles * line;
    }

    uint8_t* pointer(int64_t offset) const { return reinterpret_cast<uint8_t*>(start + offset); }

    void read(int64_t ub, int64_t offset, int64_t bytes, Call call) {
        memcpy(c_.ub.bytes + ub, pointer(offset), bytes);
        c_.ub.define(ub, ub + bytes);
        if (!owner) return;
        owner->each_unwritten(start + offset, start + offset + bytes, [&](int64_t from, int64_t to) {
            const int64_t shift = ub - start - offset;
            // Our own allocations bring the pattern with them, unless a raw pointer wrote there.
            owner->poisoned&& shift % 2 == 0 ? c_.ub.mark_undefined(from + shift, to + shift)
                                             : c_.ub.undefine(from + shift, to + shift);
            c_.block.unwritten_read = call;
            c_.block.unwritten_name = owner->name;
        });
    }

    bool has_unwritten(int64_t offset, int64_t bytes) const {
        bool found = false;
        if (!owner) return found;
        owner->each_unwritten(start + offset, start + offset + bytes, [&](int64_t from, int64_t to) {
            for (int64_t at = from; at < to && !found; at += 2) {
                found = !owner->poisoned || (*pointer(at - start) == poison_at(at) &&
                                             (at + 1 == to || *pointer(at + 1 - start) == poison_at(at + 1)));
            }
        });
        return found;
    }

    void written(int64_t offset, int64_t bytes) {
        if (owner) owner->write(start + offset, start + offset + bytes);
    }

    const int64_t start;
    Allocation* owner = nullptr;
    Transfer transfer;

private:
    Core& c_;
    int64_t base_;
};

// After a refused load, so that one fault gives one finding.
inline void assume_defined(Core& c, const Local& local) {
    if (c.values && local.at >= local.begin) c.ub.define(local.at, local.end);
}

inline bool within_limits(Core& c, const Runs& runs, bool load, Call call) {
    const int64_t most = runs.padded && load ? c.chip.load_runs : c.chip.store_runs;
    const int64_t gm_gap = load ? runs.source_gap : runs.target_gap, ub_gap = load ? runs.target_gap : runs.source_gap;
    if (!c.within("blockCount", runs.count, 0, most, call)) return false;
    if (!runs.padded) return true;
    if (runs.bytes % runs.element) {
        c.report.find("api-limit", call,
                      text("has blockLen %lld, which is not a multiple of the element's %d bytes", whole(runs.bytes),
                           runs.element));
        return false;
    }
    return c.within("blockLen", runs.bytes, 0, (1 << 21) - 1, call) &&
           c.within("a GM stride of", gm_gap, load ? -runs.bytes : 0, (int64_t{1} << 40) - 1, call) &&
           c.within("a UB stride of", ub_gap / kBlock, 0, 65535, call) &&
           c.within("padding bytes", std::max(runs.left, runs.right), 0, runs.compact ? 0 : kBlock, call);
}

inline void fill(Core& c, int64_t from, int64_t to, uint64_t value, int element) {
    for (int64_t at = from; at < to; at += element) memcpy(c.ub.bytes + at, &value, element);
    c.ub.define(from, to);
}

inline void pad(Core& c, const Runs& runs, int64_t at, int64_t end) {
    const int64_t data = at + runs.left, after = data + runs.bytes;
    if (!runs.left && !runs.right) {  // the last block is filled with the run's first element
        if (after == end) return;
        uint64_t first = 0;
        memcpy(&first, c.ub.bytes + at, runs.element);
        any(c.ub.undefined(at, runs.element, runs.element)) ? c.ub.undefine(after, end)
                                                            : fill(c, after, end, first, runs.element);
    } else if (runs.fill) {
        fill(c, at, data, runs.value, runs.element);
        fill(c, after, end, runs.value, runs.element);
    } else {
        c.ub.undefine(at, data);
        c.ub.undefine(after, end);
    }
}

// Visits the runs of one side, as one run if they abut.
template <class F>
inline void each_run(int64_t count, int64_t bytes, int64_t pitch, F visit) {
    if (pitch == bytes || pitch == 0) return visit(0, pitch ? count * bytes : bytes);
    for (int64_t run = 0; run < count; ++run) visit(run * pitch, bytes);
}

void copy_in(const Local& local, const Global& global, const Runs& runs, Call call) {
    Core& c = core();
    if (!runs.count || !runs.bytes) return;
    if (!within_limits(c, runs, true, call)) return assume_defined(c, local);
    const int64_t width = runs.compact ? runs.bytes : whole_blocks(runs.left + runs.bytes + runs.right);
    const int64_t ub_pitch = width + (runs.compact ? 0 : runs.target_gap), gm_pitch = runs.bytes + runs.source_gap;
    const int64_t ub_bytes = (runs.count - 1) * ub_pitch + width;
    GlobalAccess gm(c, global);
    const bool fits = c.admits(local, ub_bytes, kBlock, call);
    if (!gm.admits(0, (runs.count - 1) * gm_pitch + runs.bytes, call) || !fits) return assume_defined(c, local);

    const Instruction now = c.issue(kLoadPipe, call);
    each_run(runs.count, runs.bytes, gm_pitch, [&](int64_t at, int64_t bytes) { gm.touch(now, at, bytes, Use::Read); });
    each_run(runs.count, width, ub_pitch, [&](int64_t at, int64_t bytes) {
        c.access(now, false, local.at + at, whole_blocks(local.at + at + bytes), Use::Write);
    });
    gm.transfer.bytes = runs.count * runs.bytes;
    gm.transfer.bypass = global.bypass_reads;
    c.cost.copy(kLoadPipe, now.call, gm.transfer);
    if (!c.values) return;
    for (int64_t run = 0; run < runs.count; ++run) {
        const int64_t at = local.at + run * ub_pitch;
        gm.read(at + runs.left, run * gm_pitch, runs.bytes, call);
        pad(c, runs, at, at + width);
    }
    c.ub.undefine(local.at + ub_bytes, whole_blocks(local.at + ub_bytes));
}

inline void check_defined(Core& c, const Local& local, int64_t from, int64_t bytes, int element, Call call) {
    for (int64_t at = from; at < from + bytes; at += kVector) {
        const Bits lost = c.ub.undefined(at, from + bytes - at, element);
        if (!any(lost)) continue;
        const Block& block = c.block;
        std::string message =
            text("sends data that was never written to GM, from byte %lld of the UB buffer from %s",
                 whole(at + first_of(lost) - local.begin), describe(block.buffers[local.buffer].made).c_str());
        if (block.unwritten_read)
            message += ". " + describe(*block.unwritten_read) + " read unwritten bytes of " + block.unwritten_name;
        if (block.overrun)
            message += ". " + describe(*block.overrun) + " loaded lanes from outside its buffer, and they were used";
        return c.report.find("uninitialised", call, message);
    }
}

inline void update_atomically(Core& c, uint8_t* target, const uint8_t* source, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kVector) {
        const int64_t count = std::min<int64_t>(kVector, bytes - at);
        Register old, update, result;
        memcpy(old.bytes, target + at, count);
        memcpy(update.bytes, source + at, count);
        apply(c.block.atomic, result, old, old, update, false);
        memcpy(target + at, result.bytes, count);
    }
}

void copy_out(const Global& global, const Local& local, const Runs& runs, Call call) {
    Core& c = core();
    if (!runs.count || !runs.bytes || !within_limits(c, runs, false, call)) return;
    const int64_t ub_pitch = runs.compact ? runs.bytes : whole_blocks(runs.bytes) + runs.source_gap,
                  gm_pitch = runs.bytes + runs.target_gap;
    GlobalAccess gm(c, global);
    const bool fits = c.admits(local, (runs.count - 1) * ub_pitch + runs.bytes, kBlock, call);
    if (!gm.admits(0, (runs.count - 1) * gm_pitch + runs.bytes, call) || !fits) return;

    const bool atomic = c.block.atomic.op != Op::Move;
    if (atomic && size_of(c.block.atomic.type) != runs.element)
        misuse("copies another type than its atomic mode was set for", call);
    const Instruction now = c.issue(kStorePipe, call);
    each_run(runs.count, runs.bytes, ub_pitch,
             [&](int64_t at, int64_t bytes) { c.access(now, false, local.at + at, local.at + at + bytes, Use::Read); });
    each_run(runs.count, runs.bytes, gm_pitch,
             [&](int64_t at, int64_t bytes) { gm.touch(now, at, bytes, atomic ? Use::Atomic : Use::Write); });
    gm.transfer.bypass = global.bypass_writes;
    c.cost.copy(kStorePipe, now.call, gm.transfer);
    if (c.session.timeline)
        c.report.store(c.block.index, address_of(gm.pointer(0)), runs.bytes, runs.count, gm_pitch, call.site.line);
    for (int64_t run = 0; run < runs.count && c.values; ++run) {
        const int64_t from = local.at + run * ub_pitch, to = run * gm_pitch;
        check_defined(c, local, from, runs.bytes, runs.element, call);
        if (atomic) {
            if (gm.has_unwritten(to, runs.bytes))
                c.report.find(
                    "uninitialised", call,
                    "atomically updates bytes of " + gm.owner->name + " that were never written. Zero them first");
            update_atomically(c, gm.pointer(to), c.ub.bytes + from, runs.bytes);
        } else {
            memcpy(gm.pointer(to), c.ub.bytes + from, runs.bytes);
        }
        gm.written(to, runs.bytes);
    }
}

void copy_local(const Local& target, const Local& source, const Runs& runs, Call call) {
    Core& c = core();
    if (!runs.count || !runs.bytes || !within_limits(c, runs, false, call)) return;
    const int64_t from_pitch = runs.bytes + runs.source_gap, to_pitch = runs.bytes + runs.target_gap;
    if (!c.admits(source, (runs.count - 1) * from_pitch + runs.bytes, kBlock, call) ||
        !c.admits(target, (runs.count - 1) * to_pitch + runs.bytes, kBlock, call)) {
        return assume_defined(c, target);
    }
    const Instruction now = c.issue(kVectorPipe, call);
    VectorWork work;
    for (int64_t run = 0; run < runs.count; ++run) {
        const int64_t from = source.at + run * from_pitch, to = target.at + run * to_pitch;
        if (from != to && std::abs(from - to) < runs.bytes)
            misuse("writes a run that partly overlaps its source", call);
        c.access(now, false, from, from + runs.bytes, Use::Read);
        c.access(now, false, to, to + runs.bytes, Use::Write);
        for (int64_t at = 0; at < runs.bytes; at += kVector) {
            work.counts[kLoad] = ++work.counts[kStore];
            if (!c.values) continue;
            Register value;
            c.ub.read(value, from + at, runs.bytes - at, runs.element);
            c.ub.write(to + at, value, leading(runs.bytes - at));
        }
    }
    c.cost.vector(now.call, work);
}

// One side of an NDDMA copy, as (stride, size) axes in bytes.
struct Pattern {
    std::pair<int64_t, int64_t> axes[5];
    int rank = 0;

    void add(int64_t stride, int64_t size) {
        if (!stride || size == 1) return;
        int at = rank++;
        for (; at > 0 && axes[at - 1].first > stride; --at) axes[at] = axes[at - 1];
        axes[at] = {stride, size};
    }

    int64_t span(int element) const {
        __int128 bytes = element;
        for (int i = 0; i < rank; ++i) bytes += __int128{axes[i].first} * (axes[i].second - 1);
        return int64_t(std::min<__int128>(bytes, int64_t{1} << 62));
    }

    template <class F>
    void each_run(int64_t bytes, F visit) const {
        int first = 0;
        for (; first < rank && axes[first].first <= bytes; ++first)
            bytes += axes[first].first * (axes[first].second - 1);
        int64_t index[5] = {};
        for (int64_t at = 0;;) {
            visit(at, bytes);
            int axis = first;
            for (; axis < rank && ++index[axis] == axes[axis].second; ++axis) {
                at -= axes[axis].first * (axes[axis].second - 1);
                index[axis] = 0;
            }
            if (axis == rank) return;
            at += axes[axis].first;
        }
    }
};

struct Expansion {
    Core& c;
    GlobalAccess& gm;
    const Loop* loops;
    int element;
    uint64_t padding;
    bool tracked;  // some of the source was never written
    Call call;

    template <class Lane>
    void row(int64_t ub, int64_t offset) const {
        const Loop loop = loops[0];
        uint8_t* target = c.ub.bytes + ub;
        const uint8_t* source = gm.pointer(offset);
        for (int64_t i = 0; i < loop.size; ++i) {
            memcpy(target + i * loop.target_stride * sizeof(Lane), source + i * loop.source_stride * sizeof(Lane),
                   sizeof(Lane));
        }
    }

    void copy(int axis, int64_t ub, int64_t offset, bool inside) const {
        if (axis < 0) return inside ? gm.read(ub, offset, element, call) : fill(c, ub, ub + element, padding, element);
        const Loop& loop = loops[axis];
        if (axis == 0 && inside && !tracked && !loop.left && !loop.right) {
            if (element == 4) return row<uint32_t>(ub, offset);
            if (element == 2) return row<uint16_t>(ub, offset);
        }
        for (int64_t i = 0; i < loop.left + loop.size + loop.right; ++i) {
            copy(axis - 1, ub + i * loop.target_stride * element,
                 offset + (i - loop.left) * loop.source_stride * element,
                 inside && i >= loop.left && i < loop.left + loop.size);
        }
    }
};

void copy_loops(const Local& local, const Global& global, const Loop* loops, int rank, int element, uint64_t padding,
                Call call) {
    Core& c = core();
    Pattern source, target;
    double elements = 1;
    for (const Loop* loop = loops; loop < loops + rank; ++loop) {
        if (!c.within("loopSize", loop->size, 0, (1 << 20) - 1, call) ||
            !c.within("loopDstStride", loop->target_stride, 0, (1 << 20) - 1, call) ||
            !c.within("loopSrcStride", loop->source_stride, 0, (int64_t{1} << 40) - 1, call) ||
            !c.within("a padding of", std::max(loop->left, loop->right), 0, 255, call)) {
            return assume_defined(c, local);
        }
        if (!loop->size) return;
        source.add(loop->source_stride * element, loop->size);
        target.add(loop->target_stride * element, loop->left + loop->size + loop->right);
        elements *= double(loop->left + loop->size + loop->right);
    }
    GlobalAccess gm(c, global);
    const bool fits = c.admits(local, target.span(element), kBlock, call);
    if (!gm.admits(0, source.span(element), call) || !fits) return assume_defined(c, local);
    if (elements * element > double(target.span(element))) {
        c.report.find("api-limit", call, "has a loopDstStride that makes it write some elements of UB twice");
        return assume_defined(c, local);
    }

    const Instruction now = c.issue(kLoadPipe, call);
    bool tracked = false;
    source.each_run(element, [&](int64_t at, int64_t bytes) {
        gm.touch(now, at, bytes, Use::Read);
        tracked = tracked || (c.values && gm.has_unwritten(at, bytes));
    });
    target.each_run(element, [&](int64_t at, int64_t bytes) {
        c.access(now, false, local.at + at, local.at + at + bytes, Use::Write);
        if (c.values) c.ub.define(local.at + at, local.at + at + bytes);
    });
    gm.transfer.expanded = int64_t(elements) * element;
    gm.transfer.bypass = global.bypass_reads;
    c.cost.copy(kLoadPipe, now.call, gm.transfer);
    if (c.values) Expansion{c, gm, loops, element, padding, tracked, call}.copy(rank - 1, local.at, 0, true);
}

void set_atomic(Op op, Type type) { core().block.atomic = {op, type}; }

inline bool is_undefined(const Core& c, const void* value, int bytes) {
    uint32_t bits = 0;
    memcpy(&bits, value, std::min(bytes, 4));
    return c.is_undefined(bits, bytes);
}

void scalar_access(const Local& local, void* value, int bytes, bool write, Call call) {
    Core& c = core();
    if (!c.admits(local, bytes, 1, call)) return;
    const Instruction now = c.issue(kScalarPipe, call);
    c.access(now, false, local.at, local.at + bytes, write ? Use::Write : Use::Read);
    c.cost.scalar(now.call);
    if (!c.values) return;
    if (!write) {
        memcpy(value, c.ub.bytes + local.at, bytes);
        c.block.read_undefined |= any(c.ub.undefined(local.at, bytes, bytes));
    } else if (is_undefined(c, value, bytes)) {
        c.ub.undefine(local.at, local.at + bytes);
    } else {
        memcpy(c.ub.bytes + local.at, value, bytes);
        c.ub.define(local.at, local.at + bytes);
    }
}

void scalar_access(const Global& global, void* value, int bytes, bool write, Call call) {
    Core& c = core();
    GlobalAccess gm(c, global);
    if (!gm.admits(0, bytes, call)) return;
    const Instruction now = c.issue(kScalarPipe, call);
    gm.touch(now, 0, bytes, write ? Use::Write : Use::Read);
    c.cost.scalar(now.call);
    if (!c.values) return;
    if (write) {
        if (is_undefined(c, value, bytes))
            c.report.find("uninitialised", call, "sends to GM a value that GetValue read from bytes never written");
        memcpy(gm.pointer(0), value, bytes);
        gm.written(0, bytes);
    } else if (gm.has_unwritten(0, bytes) && (!gm.owner->poisoned || bytes < 4 || gm.has_unwritten(2, 2))) {
        poison(static_cast<uint8_t*>(value), 0, bytes);
        c.block.read_undefined = true;
    } else {
        memcpy(value, gm.pointer(0), bytes);
    }
}

}  // namespace bn3dlab::emu
