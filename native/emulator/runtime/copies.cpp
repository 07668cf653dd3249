// Copies between GM and UB, and scalar reads and writes.
#include <stdlib.h>

#include "global_access.h"

namespace bn3dlab::emu {

inline bool within_limits(Core& c, const Runs& runs, bool load, Call call) {
    const int64_t most = runs.padded && load ? c.chip.load_runs : c.chip.store_runs;
    const int64_t gm_gap = load ? runs.source_gap : runs.target_gap, ub_gap = load ? runs.target_gap : runs.source_gap;
    if (!c.within("blockCount", runs.count, 0, most, call)) return false;
    if (!runs.padded) return true;
    if (runs.bytes % runs.element) {
        c.report.find("api-limit", call, "has blockLen %lld, which is not a multiple of the element's %d bytes",
                      whole(runs.bytes), runs.element);
        return false;
    }
    const bool gaps_fit =
        runs.count == 1 || (c.within("a GM stride of", gm_gap, load ? -runs.bytes : 0, (int64_t{1} << 40) - 1, call) &&
                            (runs.compact || c.within("a UB stride of", ub_gap / kBlock, 0, 65535, call)));
    return gaps_fit && c.within("blockLen", runs.bytes, 0, (1 << 21) - 1, call) &&
           c.within("padding bytes", std::max(runs.left, runs.right), 0, runs.compact ? 0 : kBlock, call);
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

// DataCopy moves whole blocks, and the chip drops the rest without a word.
static void check_dropped(Core& c, const Runs& runs, const Local* target, Call call) {
    if (!runs.dropped) return;
    c.report.find("api-limit", call,
                  "has a count of %lld bytes, which is rounded down to %lld. Use DataCopyPad, or a multiple of 32",
                  whole(runs.bytes + runs.dropped), whole(runs.bytes));
    if (target) assume_defined(c, *target);
}

// After SetLoopModePara, one call is a nest of two loops of copies.
template <class F>
static void each_loop(const CopyLoops& loops, bool load, Local local, Global global, F copy) {
    const int64_t at = local.at, offset = global.offset;
    for (int64_t outer = 0; outer < loops.sizes[1]; ++outer) {
        for (int64_t inner = 0; inner < loops.sizes[0]; ++inner) {
            const int64_t source = inner * loops.source_strides[0] + outer * loops.source_strides[1];
            const int64_t target = inner * loops.target_strides[0] + outer * loops.target_strides[1];
            local.at = at + (load ? target : source);
            global.offset = offset + (load ? source : target);
            copy(local, global);
        }
    }
}

static void load_runs(Core& c, const Local& local, const Global& global, const Runs& runs, Call call) {
    if (!runs.count || !runs.bytes) return GlobalAccess(c, global).skip(call);
    if (!within_limits(c, runs, true, call)) return assume_defined(c, local);
    const int64_t width = runs.compact ? runs.bytes : whole_blocks(runs.left + runs.bytes + runs.right);
    const int64_t ub_pitch = width + (runs.compact ? 0 : runs.target_gap), gm_pitch = runs.bytes + runs.source_gap;
    const int64_t ub_bytes = (runs.count - 1) * ub_pitch + width;
    GlobalAccess gm(c, global);
    const bool fits = c.admits(local, ub_bytes, kBlock, Use::Write, call);
    if (!gm.admits(0, (runs.count - 1) * gm_pitch + runs.bytes, call) || !fits) return assume_defined(c, local);

    c.begin(kLoadPipe, call);
    each_run(runs.count, runs.bytes, gm_pitch, [&](int64_t at, int64_t bytes) { gm.touch(at, bytes, Use::Read); });
    each_run(runs.count, width, ub_pitch, [&](int64_t at, int64_t bytes) {
        c.touch(local, local.at + at, whole_blocks(local.at + at + bytes), Use::Write);
    });
    c.record.transfer.bytes = runs.count * runs.bytes;
    c.record.transfer.bypass = global.bypass_reads;
    c.emit();
    if (!c.values) return;
    for (int64_t run = 0; run < runs.count; ++run) {
        const int64_t at = local.at + run * ub_pitch;
        gm.read(at + runs.left, run * gm_pitch, runs.bytes, call);
        pad(c, runs, at, at + width);
    }
    c.ub.undefine(local.at + ub_bytes, whole_blocks(local.at + ub_bytes));
    gm.prefetch_next(runs.bytes);
}

static std::string overrun_note(const Core& c) {
    return c.block.overrun
               ? ". " + describe(*c.block.overrun) + " read past its buffer, and such bytes count as never written"
               : "";
}

inline void check_defined(Core& c, const Local& local, int64_t from, int64_t bytes, int element, Call call) {
    if (c.ub.is_defined(from, bytes)) return;
    for (int64_t at = from; at < from + bytes; at += kVector) {
        const Bits lost = c.ub.undefined(at, from + bytes - at, element);
        if (!any(lost)) continue;
        const Block& block = c.block;
        std::string message =
            text("sends data that was never written to GM, from byte %lld of the UB buffer from %s",
                 whole(at + first_of(lost) - local.begin), describe(block.buffers[local.buffer].made).c_str());
        if (block.unwritten_read)
            message += ". " + describe(*block.unwritten_read) + " read unwritten bytes of " + block.unwritten_name;
        message += overrun_note(c);
        return c.report.find("uninitialised", call, "%s", message.c_str());
    }
}

// Padding may pass through a workspace. It stays never written there, and is found if it reaches a result.
inline void pass_on_undefined(Core& c, GlobalAccess& gm, int64_t from, int64_t to, int64_t bytes, int element) {
    for (int64_t done = 0; done < bytes; done += kVector) {
        for (Bits lost = c.ub.undefined(from + done, bytes - done, element); any(lost);) {
            const int begin = first_of(lost), end = first_of(~lost & ~leading(begin));
            gm.owner->forget(gm.start + to + done + begin, gm.start + to + done + end);
            lost = lost & ~leading(end);
        }
    }
}

inline void update_atomically(Core& c, uint8_t* target, const uint8_t* source, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kVector) {
        const int64_t count = std::min<int64_t>(kVector, bytes - at);
        Register old, update, result;
        memcpy(old.bytes, target + at, count);
        memcpy(update.bytes, source + at, count);
        apply(c.block.modes.atomic, result, old, old, update, false);
        memcpy(target + at, result.bytes, count);
    }
}

static void store_runs(Core& c, const Local& local, const Global& global, const Runs& runs, Call call) {
    if (!runs.count || !runs.bytes) return GlobalAccess(c, global).skip(call);
    if (!within_limits(c, runs, false, call)) return;
    const int64_t ub_pitch = runs.compact ? runs.bytes : whole_blocks(runs.bytes) + runs.source_gap,
                  gm_pitch = runs.bytes + runs.target_gap;
    GlobalAccess gm(c, global);
    // All that this copy reads is a result, so an overrun is a finding, as for a write.
    const bool fits = c.admits(local, (runs.count - 1) * ub_pitch + runs.bytes, kBlock, Use::Write, call);
    if (!gm.admits(0, (runs.count - 1) * gm_pitch + runs.bytes, call) || !fits) return;

    const bool atomic = c.block.modes.atomic.op != Op::Move;
    if (atomic && size_of(c.block.modes.atomic.type) != runs.element)
        misuse("copies another type than its atomic mode was set for", call);
    c.begin(kStorePipe, call);
    each_run(runs.count, runs.bytes, ub_pitch,
             [&](int64_t at, int64_t bytes) { c.touch(local, local.at + at, local.at + at + bytes, Use::Read); });
    each_run(runs.count, runs.bytes, gm_pitch,
             [&](int64_t at, int64_t bytes) { gm.touch(at, bytes, atomic ? Use::Atomic : Use::Write); });
    c.record.transfer.ragged = gm.ragged(runs.count, runs.bytes, gm_pitch);
    c.record.transfer.bypass = global.bypass_writes;
    c.emit();
    if (c.session.timeline)
        c.report.store(c.block.index, address_of(gm.pointer(0)), runs.bytes, runs.count, gm_pitch, call.site.line);
    for (int64_t run = 0; run < runs.count && c.values; ++run) {
        const int64_t from = local.at + run * ub_pitch, to = run * gm_pitch;
        const int64_t inside = std::min(runs.bytes, local.end - from);
        const bool is_result = atomic || !gm.owner || !gm.owner->is_scratch;
        if (is_result) check_defined(c, local, from, inside, runs.element, call);
        if (atomic) {
            if (gm.has_unwritten(to, runs.bytes))
                c.report.find("uninitialised", call,
                              "atomically updates bytes of %s that were never written. Zero them first",
                              gm.owner->name.c_str());
            update_atomically(c, gm.pointer(to), c.ub.bytes + from, runs.bytes);
        } else {
            memcpy(gm.pointer(to), c.ub.bytes + from, runs.bytes);
        }
        gm.written(to, runs.bytes);
        if (!is_result) pass_on_undefined(c, gm, from, to, inside, runs.element);
    }
    if (c.values) gm.prefetch_next(runs.bytes);
}

void copy_in(const Local& local, const Global& global, const Runs& runs, Call call) {
    Core& c = core();
    check_dropped(c, runs, &local, call);
    each_loop(c.block.modes.loops[true], true, local, global,
              [&](const Local& ub, const Global& gm) { load_runs(c, ub, gm, runs, call); });
}

void copy_out(const Global& global, const Local& local, const Runs& runs, Call call) {
    Core& c = core();
    check_dropped(c, runs, nullptr, call);
    each_loop(c.block.modes.loops[false], false, local, global,
              [&](const Local& ub, const Global& gm) { store_runs(c, ub, gm, runs, call); });
}

void copy_local(const Local& target, const Local& source, const Runs& runs, Call call) {
    Core& c = core();
    check_dropped(c, runs, &target, call);
    if (!runs.count || !runs.bytes || !within_limits(c, runs, false, call)) return;
    const int64_t from_pitch = runs.bytes + runs.source_gap, to_pitch = runs.bytes + runs.target_gap;
    if (!c.admits(source, (runs.count - 1) * from_pitch + runs.bytes, kBlock, Use::Read, call) ||
        !c.admits(target, (runs.count - 1) * to_pitch + runs.bytes, kBlock, Use::Write, call)) {
        return assume_defined(c, target);
    }
    c.begin(kVectorPipe, call);
    VectorWork& work = c.record.work;
    work.form = VectorWork::kComposite;
    work.steps = 0;
    for (int64_t run = 0; run < runs.count; ++run) {
        const int64_t from = source.at + run * from_pitch, to = target.at + run * to_pitch;
        if (from != to && llabs(from - to) < runs.bytes && to < source.end && from < target.end)
            misuse("writes a run that partly overlaps its source", call);
        c.touch(source, from, from + runs.bytes, Use::Read);
        c.touch(target, to, to + runs.bytes, Use::Write);
        work.repeats += (runs.bytes + kVector - 1) / kVector;
        if (c.values) c.ub.move(to, from, runs.bytes, source.end - from);
    }
    c.emit();
}

inline bool is_undefined(const Core& c, const void* value, int bytes) {
    uint32_t bits = 0;
    memcpy(&bits, value, std::min(bytes, 4));
    return c.is_undefined(bits, bytes);
}

// A float carries the poison on as a NaN, and is found if it reaches GM, or if no instruction ever takes it. An integer
// loses it at the first sum or branch.
uint64_t use_scalar(uint64_t bits, Doubt doubt, Call call) noexcept {
    Core& c = core();
    if (doubt == Doubt::Outside)
        c.report.find("out-of-bounds", call, "reads past its UB buffer, and the value is used");
    if (doubt == Doubt::Integer)
        c.report.find("uninitialised", call, "reads an integer from bytes that were never written%s",
                      overrun_note(c).c_str());
    if (doubt == Doubt::Float && !c.block.unwritten_float) c.block.unwritten_float = call;
    return bits;
}

void check_floats_taken(Core& c) {
    if (!c.block.unwritten_float) return;
    c.report.find("uninitialised", *c.block.unwritten_float,
                  "reads a float that comes from bytes never written, and it steers a branch, a count or an address%s",
                  overrun_note(c).c_str());
}

static Doubt unwritten_scalar(Core& c, void* value, int bytes, bool integer) {
    poison(static_cast<uint8_t*>(value), 0, bytes);
    c.block.read_undefined |= !integer;
    return integer ? Doubt::Integer : Doubt::Float;
}

// A word of mask bits may be defined only in part, and the kernel may then use only that part.
static Doubt read_scalar(Core& c, const Local& local, void* value, int bytes, bool integer) {
    memcpy(value, c.ub.bytes + local.at, bytes);
    if (local.at + bytes > local.end) return Doubt::Outside;
    if (!any(c.ub.undefined(local.at, bytes, bytes))) return Doubt::None;
    if (!integer) return unwritten_scalar(c, value, bytes, false);
    const MaskBytes word = c.ub.read_mask(local.at, bytes);
    memcpy(value, word.on.words, bytes);
    return any(leading(8 * bytes) & ~word.undefined) ? Doubt::None : Doubt::Integer;
}

Doubt scalar_access(const Local& local, void* value, int bytes, bool integer, bool write, Call call) {
    Core& c = core();
    const Use use = write ? Use::Write : Use::Read;
    if (!c.admits(local, bytes, 1, use, call)) return Doubt::None;
    if (c.threads) return access_in_thread(expose(local), value, bytes, write, call);
    c.begin(kScalarPipe, call);
    c.touch(local, local.at, local.at + bytes, use);
    c.emit();
    if (integer && !write) c.needs_value();
    if (!c.values) return !write && local.at + bytes > local.end ? Doubt::Outside : Doubt::None;
    if (!write) return read_scalar(c, local, value, bytes, integer);
    if (is_undefined(c, value, bytes)) {
        c.ub.undefine(local.at, local.at + bytes);
    } else {
        memcpy(c.ub.bytes + local.at, value, bytes);
        c.ub.define(local.at, local.at + bytes);
    }
    return Doubt::None;
}

void scalar_atomic(const Global& global, Op op, Type type, void* value, Call call) {
    Core& c = core();
    const int bytes = size_of(type);
    GlobalAccess gm(c, global);
    if (!gm.admits(0, bytes, call)) return;
    c.begin(kScalarPipe, call, false);  // auto-sync does not order it
    gm.touch(0, bytes, Use::Atomic);
    c.emit();
    Register old, given, result;
    memcpy(given.bytes, value, bytes);
    if (c.values) {
        if (gm.has_unwritten(0, bytes)) c.report.find("uninitialised", call, "lands on GM that was never written");
        memcpy(old.bytes, gm.pointer(0), bytes);
        apply({op, type}, result, old, op == Op::Move ? given : old, given, false);
        memcpy(gm.pointer(0), result.bytes, bytes);
        gm.written(0, bytes);
    }
    memcpy(value, old.bytes, bytes);
}

Doubt scalar_access(const Global& global, void* value, int bytes, bool integer, bool write, Call call) {
    Core& c = core();
    GlobalAccess gm(c, global);
    if (!gm.admits(0, bytes, call)) return Doubt::None;
    if (c.threads) return access_in_thread(gm.pointer(0), value, bytes, write, call);
    c.begin(kScalarPipe, call);
    gm.touch(0, bytes, write ? Use::Write : Use::Read);
    c.emit();
    if (integer && !write) c.needs_value();
    if (!c.values) return Doubt::None;
    if (write) {
        if (is_undefined(c, value, bytes))
            c.report.find("uninitialised", call, "sends to GM a value that GetValue read from bytes never written");
        memcpy(gm.pointer(0), value, bytes);
        gm.written(0, bytes);
    } else if (gm.has_unwritten(0, bytes) && (!gm.owner->poisoned || bytes < 4 || gm.has_unwritten(2, 2))) {
        return unwritten_scalar(c, value, bytes, integer);
    } else {
        memcpy(value, gm.pointer(0), bytes);
    }
    return Doubt::None;
}

// In software the cores count in GM and poll through UB, with a block of each for every core.
void check_sync_space(const Global& counters, const Local& scratch, int64_t cores, Call call) {
    Core& c = core();
    GlobalAccess gm(c, counters);
    if (!c.admits(scratch, cores * kBlock, kBlock, Use::Write, call) || !gm.admits(0, cores * kBlock, call) ||
        !c.values)
        return;
    c.ub.undefine(scratch.at, scratch.at + cores * kBlock);
    if (c.block.index < cores && gm.has_unwritten(c.block.index * kBlock, sizeof(int32_t)))
        c.report.find("uninitialised", call, "counts in bytes of %s that were never written. Zero them first",
                      gm.owner->name.c_str());
}

}  // namespace bn3dlab::emu
