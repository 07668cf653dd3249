// Vector instructions on LocalTensors, one repeat at a time.
#pragma once
#include "../include/emulator/tensor_abi.h"
#include "copies.h"
#include "registers.h"

namespace bn3dlab::emu {

// The elements that a call touches in each operand.
class Walk {
public:
    Walk(Core& c, const Extent& extent, int size, Call call)
        : repeats(extent.strided ? extent.repeats : (extent.count * size + kVector - 1) / kVector),
          c_(c),
          extent_(extent),
          size_(size),
          call_(call) {
        const int lanes = kVector / size;
        if (!extent.strided) {
            legal = c.within("count", extent.count, 0, INT32_MAX, call);
            return;
        }
        legal =
            c.within("repeatTime", repeats, 0, 255, call) && c.within("mask", int64_t(extent.leading), 0, lanes, call);
        for (int lane = 0; lane < std::min(lanes, 128); ++lane)
            set(mask_, lane * size, extent.lanes[lane / 64] >> lane % 64 & 1);
        mask_ = enabled(mask_, size) | leading(legal ? int64_t(extent.leading) * size : 0);
    }

    Bits active(int64_t repeat) const {
        return extent_.strided ? mask_ : leading(extent_.count * size_ - repeat * kVector);
    }

    // Visits the operand's byte ranges, from its start.
    template <class F>
    void each_range(const Operand& operand, F visit) const {
        if (!extent_.strided) return visit(0, extent_.count * size_);
        int64_t from = 0, to = 0;
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            for (int block = 0; block < kVector / kBlock; ++block) {
                const Bits lanes = mask_ & block_bits(block);
                if (!any(lanes)) continue;
                const int64_t at = start(operand, repeat, block) - operand.local.at - block * kBlock;
                if (at + first_of(lanes) != to) {
                    visit(from, to);
                    from = at + first_of(lanes);
                }
                to = at + end_of(lanes);
            }
        }
        visit(from, to);
    }

    int64_t span(const Operand& operand) const {
        int64_t end = 0;
        each_range(operand, [&](int64_t, int64_t to) { end = std::max(end, to); });
        return end;
    }

    bool admits(const Operand& operand) const {
        return legal &&
               c_.within("a stride of", std::min(operand.block_stride, operand.repeat_stride), 0, 65535, call_) &&
               c_.admits(operand.local, span(operand), kBlock, call_);
    }

    void access(const Instruction& now, const Operand& operand, Use use) const {
        each_range(operand, [&](int64_t from, int64_t to) {
            c_.access(now, false, operand.local.at + from, operand.local.at + to, use);
        });
    }

    void read(Register& into, const Operand& operand, int64_t repeat) const {
        const int end = end_of(active(repeat));
        if (operand.block_stride == 1) return c_.ub.read(into, start(operand, repeat, 0), end, size_);
        into.undefined = kNone;
        for (int block = 0; block * kBlock < end; ++block) {
            const int64_t at = start(operand, repeat, block);
            memcpy(into.bytes + block * kBlock, c_.ub.bytes + at, kBlock);
            into.undefined.words[block / 2] |= c_.ub.undefined(at, kBlock, size_).words[0] << block % 2 * kBlock;
        }
    }

    void write(const Operand& operand, int64_t repeat, const Register& value) const {
        const Bits lanes = active(repeat);
        if (operand.block_stride == 1) return c_.ub.write(start(operand, repeat, 0), value, lanes);
        for (int block = 0; block * kBlock < end_of(lanes); ++block) {
            c_.ub.write(start(operand, repeat, block), shifted_down(value, block * kBlock),
                        {{lanes.words[block / 2] >> block % 2 * kBlock & 0xffffffffu}});
        }
    }

    // Within one repeat, a block may be written only where the same block of the source lies.
    bool shifts_onto(const Operand& target, const Operand& source) const {
        if (target.local.buffer != source.local.buffer) return false;
        for (int64_t repeat = 0; repeat < repeats; ++repeat)
            for (int to = 0; to < kVector / kBlock; ++to)
                for (int from = 0; from < kVector / kBlock; ++from)
                    if (to != from && start(target, repeat, to) == start(source, repeat, from) &&
                        any(mask_ & block_bits(to)) && any(mask_ & block_bits(from)))
                        return true;
        return false;
    }

    bool empty() const { return !repeats || !any(active(0)); }

    const int64_t repeats;
    bool legal;

private:
    static int64_t start(const Operand& operand, int64_t repeat, int block) {
        return operand.local.at + (repeat * operand.repeat_stride + int64_t{block} * operand.block_stride) * kBlock;
    }

    Core& c_;
    Extent extent_;
    int size_;
    Call call_;
    Bits mask_ = {};
};

void misuse(const char* problem, Call call) { core().report.find("api-limit", call, problem); }

inline void charge(Core& c, const Instruction& now, Unit unit, int64_t repeats, int loads) {
    VectorWork work;
    work.counts[unit] = work.counts[kStore] = repeats;
    work.counts[kLoad] = repeats * loads;
    work.longest_chain = c.chip.latency[unit];
    c.cost.vector(now.call, work);
}

// Source and destination may coincide exactly, and not overlap in part.
inline void check_overlap(Core& c, const Local& target, int64_t written, const Local& source, int64_t read, Call call) {
    if (target.at < source.at + read && source.at < target.at + written && (target.at != source.at || written > read)) {
        c.report.find("api-limit", call,
                      text("writes bytes %lld to %lld of UB, which partly overlap its source at %lld to %lld",
                           whole(target.at), whole(target.at + written), whole(source.at), whole(source.at + read)));
    }
}

// Checks and records dense operands, the first being the destination. Returns false if the call is refused.
struct Dense {
    const Local* local;
    int64_t bytes;
    int alignment = kBlock;
};

inline bool issue_dense(Core& c, std::initializer_list<Dense> operands, Unit unit, int64_t repeats, Call call) {
    if (!c.within("a count in repeats of", repeats, 0, INT32_MAX, call) || !repeats) return false;
    for (const Dense& operand : operands) {
        if (!operand.local || c.admits(*operand.local, operand.bytes, operand.alignment, call)) continue;
        assume_defined(c, *operands.begin()->local);
        return false;
    }
    const Instruction now = c.issue(kVectorPipe, call);
    int loads = -1;
    for (const Dense& operand : operands) {
        if (operand.local)
            c.access(now, false, operand.local->at, operand.local->at + operand.bytes,
                     loads++ < 0 ? Use::Write : Use::Read);
    }
    charge(c, now, unit, repeats, loads);
    return true;
}

inline int64_t repeats_for(int64_t bytes) { return bytes < 0 ? -1 : (bytes + kVector - 1) / kVector; }

void tensor_compute(Operation operation, const Operand& target, const Operand* a, const Operand* b, uint32_t scalar,
                    const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(operation.type);
    const Walk walk(c, extent, size, call);
    if (walk.legal && walk.empty()) return;
    if (!walk.admits(target) || (a && !walk.admits(*a)) || (b && !walk.admits(*b)))
        return assume_defined(c, target.local);
    const Instruction now = c.issue(kVectorPipe, call);
    for (const Operand* source : {a, b}) {
        if (!source) continue;
        walk.access(now, *source, Use::Read);
        if (!extent.strided)
            check_overlap(c, target.local, walk.span(target), source->local, walk.span(*source), call);
        else if (walk.shifts_onto(target, *source))
            misuse("writes blocks that partly overlap its source within one repeat", call);
    }
    walk.access(now, target, Use::Write);
    charge(c, now, unit_of(operation), walk.repeats, !!a + !!b + reads_target(operation.op));
    if (!c.values) return;
    Register old, first, second, result;
    operand(c, nullptr, second, scalar, size);
    for (int64_t repeat = 0; repeat < walk.repeats; ++repeat) {
        if (a) walk.read(first, *a, repeat);
        if (b) walk.read(second, *b, repeat);
        if (reads_target(operation.op)) walk.read(old, target, repeat);
        apply(operation, result, old, a ? first : second, second, c.saturates());
        walk.write(target, repeat, result);
    }
}

void tensor_cast(Conversion how, const Local& target, const Local& source, int64_t count, Call call) {
    Core& c = core();
    const int from = size_of(how.from), to = size_of(how.to), lanes = kVector / std::max(from, to);
    const bool needs_mode = how.to == Type::BF16 || (is_float(how.from) && !is_float(how.to));
    if (how.rounding > Rounding::Odd || (how.rounding == Rounding::None && needs_mode)) {
        c.report.find("api-limit", call, "does not accept this RoundMode for these types");
    }
    if (!issue_dense(c, {{&target, count * to}, {&source, count * from}}, kCast, (count + lanes - 1) / lanes, call))
        return;
    check_overlap(c, target, count * to, source, count * from, call);
    for (int64_t at = 0; at < count && c.values; at += lanes) {
        const int n = int(std::min<int64_t>(lanes, count - at));
        Register in, out;
        c.ub.read(in, source.at + at * from, n * from, from);
        convert(how, out.bytes, in.bytes, c.saturates());
        const Bits lost = touched(in.undefined, from) & leading(n * from);
        out.undefined = kNone;
        for (int lane = first_of(lost) / from; lane < n; ++lane) set(out.undefined, lane * to, test(lost, lane * from));
        out.undefined = enabled(out.undefined, to);
        c.ub.write(target.at + at * to, out, leading(n * to));
    }
}

void tensor_reduce_repeats(Op op, Type type, const Local& target, int target_stride, const Operand& source,
                           const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(type);
    const Walk walk(c, extent, size, call);
    if (walk.legal && walk.empty())
        return c.report.find("api-limit", call, "has a zero mask or repeatTime, which the chip need not skip");
    const int64_t pitch = int64_t{target_stride} * size;
    if (!walk.admits(source) || !c.within("dstRepStride", target_stride, 0, 65535, call) ||
        !c.admits(target, (walk.repeats - 1) * pitch + size, size, call)) {
        return assume_defined(c, target);
    }
    const Instruction now = c.issue(kVectorPipe, call);
    walk.access(now, source, Use::Read);
    each_run(walk.repeats, size, pitch, [&](int64_t at, int64_t bytes) {
        c.access(now, false, target.at + at, target.at + at + bytes, Use::Write);
    });
    charge(c, now, kReduce, walk.repeats, 1);
    for (int64_t repeat = 0; repeat < walk.repeats && c.values; ++repeat) {
        Register in;
        walk.read(in, source, repeat);
        c.ub.write(target.at + repeat * pitch, fold(op, type, in, walk.active(repeat), c.saturates()), leading(size));
    }
}

// Folds each repeat into the scratch, and then the scratch likewise until one element is left.
void tensor_reduce(Op op, Type type, const Local& target, const Local& source, const Local& scratch, int64_t count,
                   Call call) {
    Core& c = core();
    const int size = size_of(type);
    if (!c.within("count", count, 1, INT32_MAX, call)) return;
    for (const Local* from = &source;; from = &scratch) {
        const int64_t repeats = repeats_for(count * size);
        const Local& to = repeats == 1 ? target : scratch;
        if (!issue_dense(c, {{&to, repeats * size, size}, {from, count * size}}, kReduce, repeats, call))
            return assume_defined(c, target);
        for (int64_t repeat = 0; repeat < repeats && c.values; ++repeat) {
            const int64_t left = count * size - repeat * kVector;
            Register in;
            c.ub.read(in, from->at + repeat * kVector, left, size);
            c.ub.write(to.at + repeat * size, fold(op, type, in, leading(left), c.saturates()), leading(size));
        }
        if (repeats == 1) return;
        barrier(kVectorPipe);
        count = repeats;
    }
}

void tensor_broadcast(int size, const Operand& target, const Local& source, int64_t repeats, Call call) {
    Core& c = core();
    constexpr int kBlocks = kVector / kBlock;
    const Walk walk(c, {0, true, repeats, {}, uint64_t(kVector / size)}, size, call);
    if (walk.legal && walk.empty()) return;
    const int64_t read = repeats * kBlocks * size;
    if (!walk.admits(target) || !c.within("dstBlkStride", target.block_stride, 1, 65535, call) ||
        !c.admits(source, read, kBlock, call)) {
        return assume_defined(c, target.local);
    }
    check_overlap(c, target.local, walk.span(target), source, read, call);
    const Instruction now = c.issue(kVectorPipe, call);
    c.access(now, false, source.at, source.at + read, Use::Read);
    walk.access(now, target, Use::Write);
    charge(c, now, kSimple, repeats, 1);
    for (int64_t repeat = 0; repeat < repeats && c.values; ++repeat) {
        Register in, out;
        c.ub.read(in, source.at + repeat * kBlocks * size, kBlocks * size, size);
        const Bits lost = touched(in.undefined, size);
        out.undefined = kNone;
        for (int block = 0; block < kBlocks; ++block) {
            for (int at = 0; at < kBlock; at += size)
                memcpy(out.bytes + block * kBlock + at, in.bytes + block * size, size);
            if (test(lost, block * size)) out.undefined = out.undefined | block_bits(block);
        }
        walk.write(target, repeat, out);
    }
}

// A bit for each element, least significant first.
void tensor_compare(Relation relation, Type type, const Local& bits, const Local& a, const Local* b, uint32_t scalar,
                    int64_t count, Call call) {
    Core& c = core();
    const int size = size_of(type), lanes = lanes_of(type);
    if (count % lanes)
        c.report.find("api-limit", call,
                      text("has count %lld, which is not a whole number of 256-byte repeats", whole(count)));
    if (!issue_dense(c, {{&bits, (count + 7) / 8}, {&a, count * size}, {b, count * size}}, kSimple,
                     repeats_for(count * size), call))
        return;
    for (int64_t at = 0; at < count && c.values; at += lanes) {
        const int n = int(std::min<int64_t>(lanes, count - at));
        Register first, second, out;
        c.ub.read(first, a.at + at * size, n * size, size);
        b ? c.ub.read(second, b->at + at * size, n * size, size) : void(operand(c, nullptr, second, scalar, size));
        const Bits holds = relate(relation, type, first, second),
                   lost = touched(first.undefined | second.undefined, size);
        out.undefined = kNone;
        for (int lane = 0; lane < n; ++lane) {
            out.bytes[lane / 8] |= uint8_t(test(holds, lane * size) << lane % 8);
            set(out.undefined, lane / 8, test(lost, lane * size));
        }
        c.ub.write(bits.at + at / 8, out, leading((n + 7) / 8));
    }
}

void tensor_select(Type type, const Local& target, const Local& bits, const Local& a, const Local* b, uint32_t scalar,
                   int64_t count, Call call) {
    Core& c = core();
    const int size = size_of(type), lanes = lanes_of(type);
    const int64_t bytes = count * size;
    if (!issue_dense(c, {{&target, bytes}, {&bits, (count + 7) / 8}, {&a, bytes}, {b, bytes}}, kSimple,
                     repeats_for(bytes), call))
        return;
    check_overlap(c, target, bytes, a, bytes, call);
    if (b) check_overlap(c, target, bytes, *b, bytes, call);
    for (int64_t at = 0; at < count && c.values; at += lanes) {
        const int n = int(std::min<int64_t>(lanes, count - at));
        Register first, result, choice;
        c.ub.read(first, a.at + at * size, n * size, size);
        c.ub.read(choice, bits.at + at / 8, (n + 7) / 8, 1);
        b ? c.ub.read(result, b->at + at * size, n * size, size) : void(operand(c, nullptr, result, scalar, size));
        Bits chosen = {}, unsure = {};
        for (int lane = 0; lane < n; ++lane) {
            set(chosen, lane * size, choice.bytes[lane / 8] >> lane % 8 & 1);
            set(unsure, lane * size, test(choice.undefined, lane / 8));
        }
        commit(result, first, enabled(chosen, size), enabled(unsure, size), true);
        c.ub.write(target.at + at * size, result, leading(n * size));
    }
}

// It selects before it scales, so a dropped Inf or NaN becomes 0.
void tensor_dropout(Type type, const Local& target, const Local& source, const Local& bits, const Local* scratch,
                    float keep, uint32_t scale, int64_t count, bool dense, Call call) {
    Core& c = core();
    if (!(keep > 0 && keep < 1))
        c.report.find("api-limit", call, "has a keepProb that is not strictly between 0 and 1");
    if (!dense)
        c.stop("api-limit", call, "has a shape that asks for a mask of bytes or of padded rows, which is not emulated");
    // Without registers it takes its zeros from one repeat of the scratch.
    if (scratch && !c.chip.registers)
        tensor_compute({Op::Move, Type::I16}, {*scratch}, nullptr, nullptr, 0, {kVector / 2}, call);
    barrier(kVectorPipe);
    tensor_select(type, target, bits, source, nullptr, 0, count, call);
    barrier(kVectorPipe);
    const Operand kept{target};
    tensor_compute({Op::Mul, type}, kept, &kept, nullptr, scale, {count}, call);
    barrier(kVectorPipe);
}

}  // namespace bn3dlab::emu
