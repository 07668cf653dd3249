// Reductions of LocalTensors: of each repeat, block or pair, and of a whole tensor.
#include "../include/emulator/tensor_abi.h"
#include "walk.h"

namespace bn3dlab::emu {

// Puts the index of the extreme in lane 0 beside it or in its place.
static void add_index(Register& result, int64_t index, int size, Listing order) {
    const Register value = result;
    const int at = order == Listing::ValueIndex ? size : 0;
    memcpy(result.bytes + size, value.bytes, size);
    memcpy(result.bytes + at, &index, size);
    result.undefined = any(value.undefined & leading(size)) ? kAll : kNone;
}

void tensor_reduce_groups(const Reduction& how, const Local& target, int64_t target_stride, const Operand& source,
                          const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(how.type), lanes = lanes_of(how.type);
    const Walk walk(c, extent, size, call);
    if (walk.legal && walk.empty()) {
        if (c.chip.registers) misuse("has a zero mask or repeatTime, which the chip need not skip", call);
        return;
    }
    const bool paired = how.order == Listing::ValueIndex || how.order == Listing::IndexValue;
    const int bytes = lanes / how.group * size * (paired ? 2 : 1);
    // The 910B leaves the result of a group with no enabled lane as it was.
    const auto written = [&](int64_t repeat) {
        if (how.group == lanes || c.chip.registers) return leading(bytes);
        if (const int run = walk.run(repeat, size); run >= 0)
            return leading((run / size + how.group - 1) / how.group * size);
        const Bits active = walk.active(repeat, size);
        Bits groups = {};
        for (int lane = 0; lane < lanes; ++lane) set(groups, lane / how.group, test(active, lane * size));
        return one_per_byte(groups, size);
    };
    const int64_t pitch = target_stride * bytes, last = walk.repeats - 1;
    if (!begin_walk(c, walk, nullptr, &source, nullptr, call) ||
        (last && !c.within("dstRepStride", target_stride, 0, 65535, call)) ||
        !c.admits(target, last * pitch + end_of(written(last)), std::min(bytes, kBlock), Use::Write, call)) {
        return assume_defined(c, target);
    }
    each_run(last, end_of(written(0)), pitch, [&](int64_t at, int64_t count) {
        c.touch(target, target.at + at, target.at + at + (last ? count : 0), Use::Write);
    });
    c.touch(target, target.at + last * pitch, target.at + last * pitch + end_of(written(last)), Use::Write);
    // Without registers, only whole repeats and blocks of halves are slower than an addition.
    const bool fast = !c.chip.registers && how.group < lanes && (size == 4 || how.group == 2);
    charge(c, fast ? kAdd : how.op == Op::Add ? kReduce : kExtreme, walk.repeats, 1);
    Register in;
    for (int64_t repeat = 0; repeat < walk.repeats && c.values; ++repeat) {
        walk.read(in, source, repeat);
        const Bits active = walk.active(repeat, size);
        Register result = fold(how.op, how.type, in, active, how.group, c.saturates());
        if (how.order != Listing::Value) add_index(result, lane_holding(in, active, result, size), size, how.order);
        c.ub.write(target.at + repeat * pitch, result, written(repeat));
    }
}

// Folds the results of the repeats, a register of them at a time, until one is left.
static Register fold_results(const Core& c, const Reduction& how, std::vector<Register>& results, int group) {
    const int size = size_of(how.type);
    for (size_t count = results.size(); count > 1; count = (count + group - 1) / group) {
        for (size_t first = 0; first < count; first += group) {
            const int n = int(std::min<size_t>(group, count - first));
            Register in;
            in.undefined = kNone;
            for (int i = 0; i < n; ++i) {
                memcpy(in.bytes + i * size, results[first + i].bytes, size);
                set(in.undefined, i * size, test(results[first + i].undefined, 0));
            }
            results[first / group] = fold(how.op, how.type, in, leading(n * size), group, c.saturates());
        }
    }
    return results[0];
}

static Register reduce_values(const Core& c, const Reduction& how, const Walk& walk, const Operand& source,
                              bool in_turn) {
    const int size = size_of(how.type);
    std::vector<Register> results(walk.repeats);
    Register in;
    for (int64_t repeat = 0; repeat < walk.repeats; ++repeat) {
        walk.read(in, source, repeat);
        results[repeat] = fold(how.op, how.type, in, walk.active(repeat, size), walk.lanes(), c.saturates());
        if (!in_turn || !repeat) continue;
        in = results[repeat];
        apply({how.op, how.type}, results[repeat], in, results[repeat - 1], in, c.saturates());
    }
    Register result = in_turn ? results.back() : fold_results(c, how, results, walk.lanes());
    for (int64_t repeat = 0; repeat < walk.repeats && how.order != Listing::Value; ++repeat) {
        walk.read(in, source, repeat);
        const int lane = lane_holding(in, walk.active(repeat, size), result, size);
        if (lane == walk.lanes() && repeat + 1 < walk.repeats) continue;
        add_index(result, repeat * walk.lanes() + lane, size, how.order);
        break;
    }
    return result;
}

// With `in_turn`, as on the 910B, the repeats' sums are added in a register that S then reads, and need no scratch.
void tensor_reduce(const Reduction& how, bool in_turn, const Local& target, const Operand& source, const Local& scratch,
                   const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(how.type), bytes = how.order == Listing::Value ? size : 2 * size;
    const Walk walk(c, extent, size, call);
    if (walk.legal && walk.empty()) {
        if (c.chip.registers) misuse("has no element to reduce, which the chip need not skip", call);
        return;
    }
    const int64_t used = in_turn || walk.repeats == 1 ? 0 : walk.repeats * size;
    if (!begin_walk(c, walk, nullptr, &source, nullptr, call) ||
        (used && !c.admits(scratch, used, size, Use::Write, call)) ||
        !c.admits(target, bytes, size, Use::Write, call)) {
        return assume_defined(c, target);
    }
    for (int64_t repeats = walk.repeats;; repeats = (repeats + walk.lanes() - 1) / walk.lanes()) {
        repeats == 1 ? c.touch(target, target.at, target.at + bytes, Use::Write)
                     : c.touch(scratch, scratch.at, scratch.at + used, Use::Write);
        if (c.chip.registers)
            c.record.work.form = repeats == walk.repeats ? VectorWork::kReduction : VectorWork::kSequel;
        charge(c, how.op == Op::Add ? kReduce : kExtreme, repeats, 1);
        if (repeats == 1) break;
        barrier(kVectorPipe);
        c.begin(kVectorPipe, call);
    }
    if (in_turn || (c.chip.registers && how.op == Op::Add && !extent.strided))
        c.stall(kVectorPipe, kScalarPipe);  // the vendor's header reads the sum
    if (in_turn || (how.order != Listing::Value && !c.chip.registers)) {
        c.order(kVectorPipe, kScalarPipe);
        c.order(kScalarPipe, kVectorPipe);
        c.order(kScalarPipe, kStorePipe);
    }
    if (!c.values) return;
    c.block.accumulator = reduce_values(c, how, walk, source, in_turn);
    if (used) c.ub.undefine(scratch.at, scratch.at + used);
    c.ub.write(target.at, c.block.accumulator, leading(bytes));
}

bool read_accumulator(void* value, int size) {
    Core& c = core();
    if (!c.values) return false;
    memcpy(value, c.block.accumulator.bytes, size);
    if (!test(c.block.accumulator.undefined, 0)) return false;
    poison(static_cast<uint8_t*>(value), 0, size);
    return c.block.read_undefined = true;
}

}  // namespace bn3dlab::emu
