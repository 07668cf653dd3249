// The GM side of a copy or of a scalar access.
#pragma once
#include <utility>

#include "core.h"

namespace bn3dlab::emu {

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
        if (owner) {
            c_.report.find("out-of-bounds", call, "on core %lld touches bytes %lld to %lld of %s, which has %lld",
                           whole(c_.block.index), whole(start - owner->begin + low), whole(start - owner->begin + high),
                           owner->name.c_str(), whole(owner->end - owner->begin));
        } else {
            c_.report.find("out-of-bounds", call,
                           "on core %lld uses a GlobalTensor that points outside every GM allocation",
                           whole(c_.block.index));
        }
        if (c_.surveys) c_.abandon_block();  // a skipped access counts as no step, so its loop might never be cut
        return false;
    }

    // Both chips document a copy with a blockCount or a blockLen of 0 as doing nothing, whatever its address.
    void skip(Call call) {
        owner = c_.session.checked ? c_.session.memory.holding(base_) : nullptr;
        if (!owner || (start >= owner->begin && start <= owner->end)) return;
        c_.report.warn(
            "empty-copy", call, "on core %lld copies no bytes, at byte %lld of %s, which has %lld. The chip skips it",
            whole(c_.block.index), whole(start - owner->begin), owner->name.c_str(), whole(owner->end - owner->begin));
    }

    // Lines count from the allocation's start, so that the time does not depend on where the host put it.
    void touch(int64_t offset, int64_t bytes, Use use) {
        const int64_t from = start + offset, line = c_.chip.line_bytes, inside = from - (owner ? owner->begin : 0);
        c_.touch(true, from, from + bytes, use);
        if (owner) (use == Use::Read ? owner->launch_reads : owner->launch_writes).include(from, from + bytes);
        Transfer& transfer = c_.record.transfer;
        if (owner) transfer.allocation = owner->begin, transfer.allocation_bytes = owner->end - owner->begin;
        if (!transfer.runs++) transfer.first = inside;
        transfer.last = inside;
        transfer.bytes += bytes;
        const int64_t sector = c_.chip.sector_bytes;
        transfer.moved += (bytes + sector - 1) / sector * sector;
        transfer.straddles += inside % line + (bytes - 1) % line >= line;
    }

    // How many of these runs count as beginning or ending within a block.
    int64_t ragged(int64_t count, int64_t bytes, int64_t pitch) const {
        return ((start - (owner ? owner->begin : 0)) | bytes | (count > 1 ? pitch : 0)) % kBlock ? count : 0;
    }

    uint8_t* pointer(int64_t offset) const { return reinterpret_cast<uint8_t*>(start + offset); }

    // A core's tiles lie far apart, where the host's own prefetcher does not look. Mostly they are evenly spaced.
    void prefetch_next(int64_t bytes) {
        if (!owner) return;
        const int64_t step = start - std::exchange(owner->last_copy, start);
        for (int64_t at = 0; at < std::min<int64_t>(bytes, 4096); at += 64)
            __builtin_prefetch(pointer(step + at), 0, 2);
    }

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

private:
    Core& c_;
    int64_t base_;
};

inline void fill(Core& c, int64_t from, int64_t to, uint64_t value, int element) {
    for (int64_t at = from; at < to; at += element) memcpy(c.ub.bytes + at, &value, element);
    c.ub.define(from, to);
}

}  // namespace bn3dlab::emu
