// Element-wise instructions on LocalTensors.
#include <utility>

#include "../include/emulator/tensor_abi.h"
#include "walk.h"

namespace bn3dlab::emu {

// These may take their second source from an earlier repeat's result, if one of the two stays in place.
static bool accumulates(const Operation& operation, const Operand& target, const Operand& second) {
    const bool type_fits = operation.type == Type::F16 || operation.type == Type::F32 || operation.type == Type::I32;
    return operation.op >= Op::Add && operation.op <= Op::Min && type_fits &&
           (!target.repeat_stride || !second.repeat_stride);
}

static MaskBytes read_mask(Core& c, const Local& local, int64_t at, int count) {
    MaskBytes mask = c.ub.read_mask(at, count);
    if (at + count > local.end) mask.undefined = mask.undefined | (leading(8 * count) & ~leading(8 * (local.end - at)));
    return mask;
}

// Masks from Compare are combined by And, Or and Not, and their defined bits must stay so.
static void combine_masks(Core& c, const Walk& walk, Op op, const Operand& target, const Operand& a, const Operand& b,
                          int64_t repeat) {
    const Bits where = walk.active(repeat, walk.size_of(target));
    for (int block = 0; block < kVector / kBlock && in_block(where, block); ++block) {
        const int count = __builtin_popcount(in_block(where, block));
        const MaskBytes x = read_mask(c, a.local, walk.start(a, repeat, block), count);
        const MaskBytes y = read_mask(c, b.local, walk.start(b, repeat, block), count);
        const Bits on = op == Op::And ? x.on & y.on : op == Op::Or ? x.on | y.on : ~x.on;
        c.ub.write_mask(walk.start(target, repeat, block), count, {on, x.undefined | y.undefined});
    }
}

void tensor_compute(Operation operation, const Operand& target, const Operand* a, const Operand* b, uint64_t scalar,
                    const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(operation.type);
    const Op op = operation.op;
    const Walk walk(c, extent, size, call);
    if ((op == Op::ShiftLeft || op == Op::ShiftRight) && !b && !c.chip.registers)
        c.within("a shift of", int64_t(scalar), 0, 8 * size, call);
    if (!begin_walk(c, walk, &target, a, b, call)) return;
    if (a) walk.check_overlap(target, *a);
    if (b) walk.check_overlap(target, *b, accumulates(operation, target, *b));
    charge(c, unit_of(operation, c.chip.registers), walk.repeats, !!a + !!b + reads_target(op));
    if (!c.values) return;
    const bool on_masks = c.ub.has_partial_bytes() && a && (op == Op::Not || (b && (op == Op::And || op == Op::Or)));
    Register old, first, second, constant, result;
    operand(c, nullptr, constant, scalar, size);
    const bool saturates = c.saturates();
    if (!on_masks && !any(constant.undefined) && walk.is_plain(target, {a, b, reads_target(op) ? &target : nullptr})) {
        const Source x = a ? walk.source(*a) : Source{constant.bytes}, y = b ? walk.source(*b) : Source{constant.bytes},
                     before = walk.source(target);
        return walk.write_plain(target, [&](uint8_t* out, int64_t repeat) {
            evaluate(operation, out, before.at(repeat, old), x.at(repeat, first), y.at(repeat, second), saturates);
            if (operation.rectified) evaluate({Op::Relu, operation.type}, out, out, out, out, saturates);
        });
    }
    for (int64_t repeat = 0; repeat < walk.repeats; ++repeat) {
        if (on_masks && walk.run(repeat, size) >= 0) {
            combine_masks(c, walk, op, target, *a, b ? *b : *a, repeat);
            continue;
        }
        if (a) walk.read(first, *a, repeat);
        if (b) walk.read(second, *b, repeat);
        if (reads_target(op)) walk.read(old, target, repeat);
        apply(operation, result, old, a ? first : constant, b ? second : constant, saturates);
        if (operation.rectified) apply({Op::Relu, operation.type}, result, old, result, constant, saturates);
        walk.write(target, repeat, result);
    }
}

// Unlike the other instructions, Copy keeps its repeats in counter mode, and the count is that of each.
void tensor_copy(Type type, Operand target, Operand source, Extent extent, Call call) {
    Core& c = core();
    if (!c.block.modes.counter) return tensor_compute({Op::Move, type}, target, &source, nullptr, 0, extent, call);
    const int64_t repeats = std::exchange(extent.repeats, 1);
    const int64_t to_pitch = std::exchange(target.repeat_stride, 8 * target.block_stride) * kBlock;
    const int64_t from_pitch = std::exchange(source.repeat_stride, 8 * source.block_stride) * kBlock;
    if (!c.within("repeatTime", repeats, 0, 255, call)) return;
    for (int64_t repeat = 0; repeat < repeats; ++repeat, target.local.at += to_pitch, source.local.at += from_pitch)
        tensor_compute({Op::Move, type}, target, &source, nullptr, 0, extent, call);
}

// Filling bytes with the value that they already hold disturbs no copy that still reads them.
void tensor_refill(Type type, const Local& target, uint64_t scalar, int64_t count, Call call) {
    Core& c = core();
    const int size = size_of(type);
    int64_t same = 0;
    while (same < count && !memcmp(c.ub.bytes + target.at + same * size, &scalar, size)) ++same;
    c.begin(kVectorPipe, call);
    if (c.values) c.touch(false, target.at + same * size, target.at + count * size, Use::Write);
    charge(c, kSimple, (count * size + kVector - 1) / kVector, 0);
    c.await(kStorePipe, c.signal(kVectorPipe));
    for (int64_t i = 0; i < count && c.values; ++i) write_element(target.at + i * size, &scalar, size, false);
}

void tensor_index(Type type, const Operand& target, uint64_t first, const Extent& extent, Call call) {
    Core& c = core();
    const Walk walk(c, extent, size_of(type), call);
    if (!begin_walk(c, walk, &target, nullptr, nullptr, call)) return;
    charge(c, kSimple, walk.repeats, 0);
    Register start, steps, result;
    operand(c, nullptr, start, first, size_of(type));
    for (int64_t repeat = 0; repeat < walk.repeats && c.values; ++repeat) {
        count_lanes(steps, type, repeat * walk.lanes(), 1);
        apply({Op::Add, type}, result, steps, steps, start, c.saturates());
        walk.write(target, repeat, result);
    }
}

static bool accepts_rounding(const Conversion& how) {
    if (is_minifloat(how.to)) return rounds_to_minifloat(how.to, how.rounding);
    if (how.rounding > Rounding::Odd) return false;
    if (how.rounding == Rounding::Odd) return how.to == Type::F16 && how.from == Type::F32;
    if (how.rounding != Rounding::None || !is_float(how.from)) return true;
    return how.to != how.from && how.to != Type::BF16 && (is_float(how.to) || size_of(how.to) == 1);
}

void tensor_cast(Conversion how, Operand target, Operand source, const Extent& extent, Call call) {
    Core& c = core();
    const int from = source.size = cast_size(how.from, how.to), to = target.size = cast_size(how.to, how.from);
    how.saturate = true;
    how = c.in_mode(how);
    if (!accepts_rounding(how)) misuse("does not accept this RoundMode for these types", call);
    if (how.from == Type::I32 && how.to == Type::F16) {
        const std::optional<float>& scale = c.block.modes.dequantise_scale;
        if (!scale) c.report.find("state", call, "scales by what the last kernel left: call SetDeqScale first");
        how.scale = scale.value_or(1);
        how.rounding = Rounding::Even;
    }
    Walk walk(c, extent, std::max(size_of(how.from), size_of(how.to)), call);
    if (is_nibble(how.from) || is_nibble(how.to)) walk.pair_up();
    if (!begin_walk(c, walk, &target, &source, nullptr, call)) return;
    walk.check_overlap(target, source);
    charge(c, kCast, walk.repeats, 1);
    if (!c.values) return;
    Register in, out;
    if (const Source given = walk.source(source); walk.is_plain(target, {&source}))
        return walk.write_plain(target,
                                [&](uint8_t* into, int64_t repeat) { convert(how, into, given.at(repeat, in)); });
    for (int64_t repeat = 0; repeat < walk.repeats; ++repeat) {
        walk.read(in, source, repeat);
        convert(how, out.bytes, in.bytes);
        const Bits lost = touched(in.undefined, from) & walk.active(repeat, from);
        out.undefined = any(lost) ? one_per_byte(one_per_lane(lost, from), to) : kNone;
        walk.write(target, repeat, out);
    }
}

void tensor_broadcast(int size, const Operand& target, const Local& source, int64_t repeats, Call call) {
    Core& c = core();
    constexpr int kBlocks = kVector / kBlock;
    const Modes before = c.block.modes;  // Brcb neither reads nor sets the mask
    c.block.modes.counter = false;
    const Walk walk(c, {0, true, repeats, {}, uint64_t(kVector / size)}, size, call);
    c.block.modes = before;
    const int64_t read = repeats * kBlocks * size;
    if (!begin_walk(c, walk, &target, nullptr, nullptr, call)) return;
    if (!c.within("dstBlkStride", target.block_stride, 1, 65535, call) ||
        !c.admits(source, read, kBlock, Use::Read, call))
        return assume_defined(c, target.local);
    if (target.local.at < std::min(source.at + read, source.end) &&
        source.at < std::min(target.local.at + walk.span(target), target.local.end))
        misuse("writes over its source", call);
    c.touch(source, source.at, source.at + read, Use::Read);
    charge(c, kSimple, repeats, 1);
    for (int64_t repeat = 0; repeat < repeats && c.values; ++repeat) {
        Register in, out;
        const int64_t at = source.at + repeat * kBlocks * size;
        c.ub.read(in, at, std::min<int64_t>(kBlocks * size, source.end - at), size);
        shuffle(out, in, size, [=](int lane) { return lane * size / kBlock; });
        walk.write(target, repeat, out);
    }
}

// A bit for each element, least significant first.
void tensor_compare(Relation relation, Type type, const Local& bits, const Operand& a, const Operand* b,
                    uint64_t scalar, Extent extent, Call call) {
    Core& c = core();
    const int size = size_of(type), lanes = lanes_of(type);
    if (extent.count % lanes && !c.chip.registers)
        c.report.find("api-limit", call, "has count %lld, which is not a whole number of 256-byte repeats",
                      whole(extent.count));
    // The 910B ignores the mask and compares every lane. What lies outside a kernel's mask is taken as undefined.
    const bool unmasked = extent.strided && !c.chip.registers && !c.block.modes.counter;
    if (unmasked && extent.own_mask && !extent.lanes[0] && (!extent.leading || extent.leading > uint64_t(lanes)))
        extent.leading = lanes;
    const Walk walk(c, extent, size, call);
    if (walk.legal && walk.empty()) return;
    const int64_t bytes = extent.strided ? walk.repeats * lanes / 8 : (extent.count + 7) / 8;
    if (!begin_walk(c, walk, nullptr, &a, b, call) || !c.admits(bits, bytes, kBlock, Use::Write, call))
        return assume_defined(c, bits);
    c.touch(bits, bits.at, bits.at + bytes, Use::Write);
    charge(c, kSimple, walk.repeats, 1 + !!b);
    Register first, second;
    operand(c, nullptr, second, scalar, size);
    for (int64_t repeat = 0; repeat < walk.repeats && c.values; ++repeat) {
        walk.read(first, a, repeat);
        if (b) walk.read(second, *b, repeat);
        const Bits active = walk.active(repeat, size), lost = touched(first.undefined | second.undefined, size);
        const int64_t at = repeat * lanes / 8;
        c.ub.write_mask(bits.at + at, int(std::min<int64_t>(lanes / 8, bytes - at)),
                        {one_per_lane(relate(relation, type, first, second) & active, size),
                         one_per_lane(unmasked ? lost | ~active : lost & active, size)});
    }
}

void tensor_select(Type type, const Operand& target, const Local& bits, bool same_bits, const Operand* a,
                   const Operand* b, uint64_t scalar, const Extent& extent, Call call) {
    Core& c = core();
    const int size = size_of(type), lanes = lanes_of(type);
    const Walk walk(c, extent, size, call);
    if (!begin_walk(c, walk, &target, a, b, call)) return;
    const auto bytes_in = [&](int64_t repeat) { return (end_of(walk.active(repeat, size)) / size + 7) / 8; };
    const int64_t pitch = same_bits ? 0 : lanes / 8, last = same_bits ? 0 : walk.repeats - 1;
    if (!c.admits(bits, last * pitch + bytes_in(last), kBlock, Use::Read, call)) return assume_defined(c, target.local);
    c.touch(bits, bits.at, bits.at + last * pitch + bytes_in(last), Use::Read);
    if (a) walk.check_overlap(target, *a);
    if (b) walk.check_overlap(target, *b);
    charge(c, kSimple, walk.repeats, 1 + !!a + !!b);
    Register first, result;
    for (int64_t repeat = 0; repeat < walk.repeats && c.values; ++repeat) {
        a ? walk.read(first, *a, repeat) : void(operand(c, nullptr, first, scalar, size));
        b ? walk.read(result, *b, repeat) : void(operand(c, nullptr, result, scalar, size));
        const MaskBytes choice = read_mask(c, bits, bits.at + repeat * pitch, bytes_in(repeat));
        commit(result, first, one_per_byte(choice.on, size), one_per_byte(choice.undefined, size), true);
        walk.write(target, repeat, result);
    }
}

// It selects before it scales, so a dropped Inf or NaN becomes 0.
void tensor_dropout(Type type, const Local& target, const Local& source, const Local& bits, const Local* scratch,
                    float keep, uint64_t scale, int64_t count, bool dense, Call call) {
    Core& c = core();
    if (!(keep > 0 && keep < 1)) misuse("has a keepProb that is not strictly between 0 and 1", call);
    if (!dense) trap("has a shape that asks for a mask of bytes or of padded rows, which is not emulated", call);
    // Without registers it takes its zeros from one repeat of the scratch.
    if (scratch && !c.chip.registers)
        tensor_compute({Op::Move, Type::I16}, {*scratch}, nullptr, nullptr, 0, {kVector / 2}, call);
    const Operand given{source}, kept{target};
    barrier(kVectorPipe);
    tensor_select(type, kept, bits, false, &given, nullptr, 0, {count}, call);
    barrier(kVectorPipe);
    tensor_compute({Op::Mul, type}, kept, &kept, nullptr, scale, {count}, call);
    barrier(kVectorPipe);
}

}  // namespace bn3dlab::emu
