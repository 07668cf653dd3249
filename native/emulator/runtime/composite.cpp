// What the composite calls of the headers are made of.
#include "../include/emulator/tensor_abi.h"
#include "walk.h"

namespace bn3dlab::emu {

void composite_begin(Call call) {
    core().begin(kVectorPipe, call);
    if (!core().chip.registers) Walk::restore_mask(core());
}

bool composite_touch(const Local& local, const Rows& rows, int alignment, bool write, Call call) {
    Core& c = core();
    if (!rows.count || !rows.bytes) return true;
    if (!c.within("a size in bytes of", std::min(rows.count, rows.bytes), 0, INT32_MAX, call) ||
        !c.admits(local, (rows.count - 1) * rows.pitch + rows.bytes, alignment, write ? Use::Write : Use::Read, call)) {
        if (write) assume_defined(c, local);
        return false;
    }
    each_run(rows.count, rows.bytes, rows.pitch, [&](int64_t at, int64_t bytes) {
        c.touch(local, local.at + at, local.at + at + bytes, write ? Use::Write : Use::Read);
    });
    return true;
}

bool composite_aligned(const Local& local, Call call) { return core().aligned(local.at, kBlock, call); }

// The scratch is left undefined, except where the caller has also made it an operand.
void composite_scratch(const Local& scratch, int64_t bytes, Call call) {
    Core& c = core();
    if (bytes <= 0 || !c.admits(scratch, bytes, kBlock, Use::Write, call)) return;
    for (int64_t at = scratch.at; at < scratch.at + bytes && c.values && c.session.checked; at += kBlock) {
        bool taken = false;
        for (const Touch& touch : c.record.touches) taken |= touch.from < at + kBlock && at < touch.to;
        if (!taken) c.ub.undefine(at, std::min(at + kBlock, scratch.at + bytes));
    }
    c.touch(scratch, scratch.at, scratch.at + bytes, Use::Write);
}

void check_scratch(int64_t room, int64_t least, bool given, Call call) {
    if (room >= least) return;
    core().report.find("capacity", call, "has %lld bytes of %s, and the vendor's minimum for this call is %lld",
                       whole(room), given ? "scratch" : "UB left over for its scratch", whole(least));
}

bool composite_emit(int steps, int64_t bytes) {
    Core& c = core();
    VectorWork& work = c.record.work;
    work.form = VectorWork::kComposite;
    work.repeats = (bytes + kVector - 1) / kVector;
    work.steps = steps;
    c.emit();
    if (steps > 1) c.order(kVectorPipe, kVectorPipe);
    return c.values;
}

bool computes_values() { return core().values; }
bool saturates() { return core().saturates(); }

bool read_element(int64_t at, void* value, int size) {
    Core& c = core();
    memcpy(value, c.ub.bytes + at, size);
    return any(c.ub.undefined(at, size, size));
}

bool read_bit(int64_t at, int bit, bool& value) {
    const MaskBytes byte = core().ub.read_mask(at, 1);
    value = test(byte.on, bit);
    return test(byte.undefined, bit);
}

void write_element(int64_t at, const void* value, int size, bool undefined) {
    Core& c = core();
    memcpy(c.ub.bytes + at, value, size);
    undefined ? c.ub.taint(at, at + size) : c.ub.define(at, at + size);
}

bool is_undefined(uint64_t scalar, int size) { return core().is_undefined(scalar, size); }

Local local_at(uint64_t address) {
    const Core& c = core();
    const int64_t at = int64_t(address) - address_of(c.ub.bytes);
    for (int i = 0; i < int(c.block.buffers.size()); ++i) {
        const Buffer& buffer = c.block.buffers[i];
        if (at >= buffer.begin && at < buffer.end && buffer.end == c.reach[at / kBlock])
            return {at, buffer.begin, buffer.end, i};
    }
    return {};
}

}  // namespace bn3dlab::emu
