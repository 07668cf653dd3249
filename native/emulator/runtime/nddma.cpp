// NDDMA: loads of up to five dimensions, with padding.
#include "global_access.h"

namespace bn3dlab::emu {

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
        if (!c.within("loopSize", loop->size, 1, (1 << 20) - 1, call) ||
            !c.within("loopDstStride", loop->target_stride, 0, (1 << 20) - 1, call) ||
            !c.within("loopSrcStride", loop->source_stride, 0, (int64_t{1} << 40) - 1, call) ||
            !c.within("a padding of", std::max(loop->left, loop->right), 0, 255, call)) {
            return assume_defined(c, local);
        }
        source.add(loop->source_stride * element, loop->size);
        target.add(loop->target_stride * element, loop->left + loop->size + loop->right);
        elements *= double(loop->left + loop->size + loop->right);
    }
    GlobalAccess gm(c, global);
    // Unlike the other copies, it is documented with no alignment, and atvoss starts it inside a block.
    const bool fits = c.admits(local, target.span(element), element, Use::Write, call);
    if (!gm.admits(0, source.span(element), call) || !fits) return assume_defined(c, local);
    if (elements * element > double(target.span(element))) {
        c.report.find("api-limit", call, "has a loopDstStride that makes it write some elements of UB twice");
        return assume_defined(c, local);
    }

    c.begin(kLoadPipe, call);
    bool tracked = false;
    source.each_run(element, [&](int64_t at, int64_t bytes) {
        gm.touch(at, bytes, Use::Read);
        tracked = tracked || (c.values && gm.has_unwritten(at, bytes));
    });
    target.each_run(element, [&](int64_t at, int64_t bytes) {
        c.touch(local, local.at + at, local.at + at + bytes, Use::Write);
        if (c.values) c.ub.define(local.at + at, local.at + at + bytes);
    });
    c.record.transfer.expanded = int64_t(elements);
    c.record.transfer.bypass = global.bypass_reads;
    c.emit();
    if (c.values) Expansion{c, gm, loops, element, padding, tracked, call}.copy(rank - 1, local.at, 0, true);
}

}  // namespace bn3dlab::emu
