// The register instructions that compute. When only the time is wanted, they keep masks and skip the values.
#include "vector_function.h"

namespace bn3dlab::emu {

inline Origin origin_of(const Register* given) { return given ? given->origin : Origin{}; }

// The vendor's header merges a result into its register with a second instruction.
inline Origin merge(Core& c, const Origin& result, const Origin& old) {
    Origin merged = result | old;
    merged.makers = add_node(c.function.graph, kSimple, merged.makers);
    return merged;
}

// The short form of begin_instruction() and derive(), for one step on all lanes.
INLINED void derive_whole(Core& c, Origin& result, Demand demand, const Origin& inputs, const Call& call) {
    assign(result, {inputs.loads, inputs.after, add_instruction(c, demand, inputs.makers, call), inputs.newest});
}

__attribute__((noinline)) static void compute_any(const Operation& operation, Register& target, const Register* a,
                                                  const Register* b, uint64_t scalar, const Mask* mask,
                                                  const Call& call) {
    const Demand demand = unit_of(operation, true);
    Core& c = begin_instruction(demand, call);
    const int size = size_of(operation.type);
    const bool whole = !mask || enables_all(*mask, size);
    const Bits active = whole ? kAll : enabled(mask->on, size);
    Origin inputs;
    if (a) assign(inputs, a->origin);
    if (b) inputs |= b->origin;
    if (mask) inputs |= mask->origin;
    if (reads_target(operation.op)) inputs |= target.origin;
    if (operation.merging) {
        target.origin = merge(c, derive(c, demand, inputs, active), target.origin);
    } else {
        assign(target.origin, derive(c, demand, inputs, active));
    }
    if (!c.values) return;
    Register& result = whole ? target : c.function.result;
    const Register& second = operand(c, b, c.function.spare, scalar, size);
    apply(operation, result, target, a ? *a : second, second, c.saturates());
    if (!whole) commit(target, result, active, enabled(mask->undefined, size), operation.merging);
}

// Most instructions are in fp32, on all lanes.
void compute(const Operation& operation, Register& target, const Register* a, const Register* b, uint64_t scalar,
             const Mask* mask, const Call& call) {
    const Op op = operation.op;
    if (operation.type != Type::F32 || operation.exact || operation.merging || !a || !mask || !enables_all(*mask, 4))
        return compute_any(operation, target, a, b, scalar, mask, call);
    Core& c = core();
    const Register& second = c.values ? operand(c, b, c.function.spare, scalar, 4) : *a;
    Origin inputs;
    assign(inputs, a->origin);
    if (b) inputs |= b->origin;
    inputs |= mask->origin;
    if (reads_target(op)) inputs |= target.origin;
    derive_whole(c, target.origin, unit_of({op, Type::F32}, true), inputs, call);
    if (c.values) apply(operation, target, target, *a, second, false);
}

// The mask goes by the source's elements.
void cast(const Conversion& asked, Register& target, const Register& source, const Mask& mask, const Call& call) {
    Core& c = core();
    const Conversion how = c.in_mode(asked);
    const int from = cast_size(how.from, how.to), to = cast_size(how.to, how.from), wide = std::max(from, to),
              shift = from < to ? how.part * from : 0;
    if (!how.merging && enables_all(mask, wide, shift) && !(c.values && any(source.undefined))) {
        derive_whole(c, target.origin, kCast, source.origin | mask.origin, call);
        if (!c.values) return;
        target.undefined = kNone;
        return convert_lanes(how, target.bytes, source.bytes);
    }
    add_instruction(c, kCast, 0, call);
    const auto lanes = [&](const Bits& bits) {
        return enabled(each_word([&](int i) { return bits.words[i] >> shift; }), wide);
    };
    const Bits active = lanes(mask.on), undefined = lanes(touched(source.undefined, from));
    target.origin = derive(c, kCast, source.origin | mask.origin, active) | origin_of(how.merging ? &target : nullptr);
    if (!c.values) return;
    Register& result = c.function.result;
    convert_lanes(how, result.bytes, source.bytes);
    const uint64_t own = lowest_bits(wide) * ((1u << to) - 1) << (to < from ? how.part * to : 0);
    const Bits written = {{own, own, own, own}};
    result.undefined = undefined & written;
    commit(target, result, how.merging ? active & written : active, lanes(mask.undefined), how.merging);
}

void compare(Relation relation, Type type, Mask& target, const Register& a, const Register* b, uint64_t scalar,
             const Mask& mask, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const int size = size_of(type);
    const Bits active = enabled(mask.on, size);
    Mask result{kNone, kNone, derive(c, kSimple, a.origin | origin_of(b) | mask.origin, active)};
    if (c.values) {
        Register spare;
        const Register& second = operand(c, b, spare, scalar, size);
        result.on = relate(relation, type, a, second) & active;
        result.undefined = (touched(a.undefined | second.undefined, size) & active) | enabled(mask.undefined, size);
    }
    target = result;
}

void select(Register& target, const Register& a, const Register& b, const Mask& mask, int size, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const Bits chosen = enabled(mask.on, size);
    const Origin origin =
        derive(c, kSimple, a.origin | mask.origin, mask.origin.loads ? kAll : chosen) | derive(c, kSimple, b.origin);
    if (c.values) {
        Register result;
        result = b;
        commit(result, a, chosen, enabled(mask.undefined, size), true);
        target = result;
    }
    target.origin = origin;
}

// Of a whole register, Max and Min also leave the first such element's index in lane 1.
void reduce(Op op, Type type, int group, Register& target, const Register& source, const Mask& mask, const Call& call) {
    Core& c = begin_instruction(op == Op::Add ? kReduce : kExtreme, call);
    const int size = size_of(type);
    const Bits active = enabled(mask.on, size);
    const Origin origin = consume(c, kReduce, source.origin | mask.origin, active);
    if (c.values) {
        Register result = fold(op, type, source, active, group, c.saturates());
        if (any(enabled(mask.undefined, size))) result.undefined = leading(kVector / group);
        if (op != Op::Add && group == lanes_of(type)) {
            result.bytes[size] = uint8_t(lane_holding(source, active, result, size) % group);
            if (any(result.undefined)) result.undefined = leading(2 * size);
        }
        target = result;
    }
    target.origin = origin;
}

void arange(Type type, Register& target, uint64_t start, bool decreasing, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    target.origin = derive(c, kSimple, {});
    if (!c.values) return;
    Register steps, spare;
    count_lanes(steps, type, decreasing ? lanes_of(type) - 1 : 0, decreasing ? -1 : 1);
    apply({Op::Add, type}, target, steps, steps, operand(c, nullptr, spare, start, size_of(type)), c.saturates());
}

void broadcast(Register& target, const Register& source, bool highest, const Mask& mask, int size, bool merging,
               const Call& call) {
    Core& c = begin_instruction(kShuffle, call);
    const int lane = highest ? kVector / size - 1 : 0;
    target.origin =
        consume(c, kSimple, source.origin, leading((lane + 1) * size)) | origin_of(merging ? &target : nullptr);
    if (!c.values) return;
    Register result;
    shuffle(result, source, size, [=](int) { return lane; });
    commit(target, result, enabled(mask.on, size), enabled(mask.undefined, size), merging);
}

void interleave(Register& low, Register& high, const Register& a, const Register& b, int size, bool undo,
                const Call& call) {
    Core& c = begin_instruction({kShuffle, 2}, call);
    const Origin origin = consume(c, kShuffle, a.origin | b.origin);
    if (c.values) weave(low, high, a, b, size, undo);
    low.origin = high.origin = origin;
}

// Keeps the low half of each wide element, in one half of the register. `size` is that of the narrow ones.
void pack_lanes(Register& target, const Register& source, int size, bool highest, const Call& call) {
    Core& c = begin_instruction(kShuffle, call);
    const int half = kVector / size / 2;
    Register result;
    result.origin = consume(c, kSimple, source.origin);
    if (c.values) shuffle(result, source, size, [=](int i) { return i / half == highest ? i % half * 2 : -1; });
    target = result;
}

void unpack_lanes(Register& target, const Register& source, Type from, Type to, bool highest, const Call& call) {
    Core& c = begin_instruction(kShuffle, call);
    Register result;
    result.origin = consume(c, kSimple, source.origin, leading(highest ? kVector : kVector / 2));
    if (c.values) {
        const Register half = shifted_down(source, highest ? kVector / 2 : 0);
        convert({to, from, Rounding::None}, result.bytes, half.bytes);
        result.undefined =
            one_per_byte(one_per_lane(touched(half.undefined, size_of(from)), size_of(from)), size_of(to));
    }
    target = result;
}

void permute(Register& target, const Register& source, const Register& index, int size, const Call& call) {
    Core& c = begin_instruction(kShuffle, call);
    Register result;
    result.origin = consume(c, kSimple, source.origin | index.origin);
    if (c.values) {
        shuffle(result, source, size, [&](int i) { return index.bytes[i * size] % (kVector / size); });
        result.undefined = result.undefined | touched(index.undefined, size);
    }
    target = result;
}

void squeeze(Register& target, const Register& source, const Mask& mask, int size, bool counted, const Call& call) {
    Core& c = begin_instruction({kShuffle, 5}, call);
    const Bits active = enabled(mask.on, size);
    int16_t sources[kVector];
    int kept = 0;
    for (int lane = 0; lane < kVector / size; ++lane) {
        sources[lane] = -1;
        if (test(active, lane * size)) sources[kept++] = int16_t(lane);
    }
    Register result;
    result.origin = consume(c, kReduce, source.origin | mask.origin, active);
    shuffle_lanes(result, source, size, sources);
    if (any(enabled(mask.undefined, size))) result.undefined = kAll;
    if (counted) c.block.locals.squeezed_last = kept * size;
    target = result;
}

void histogram(Register& target, const Register& source, const Mask& mask, int first, bool cumulative,
               const Call& call) {
    Core& c = begin_instruction(kReduce, call);
    target.origin = consume(c, kReduce, source.origin | mask.origin, mask.on) | target.origin;
    if (!c.values) return;
    uint16_t counts[256] = {}, lanes[kVector / 2];
    for (int i = 0; i < kVector; ++i) counts[source.bytes[i]] += test(mask.on, i);
    for (int value = 1; cumulative && value < 256; ++value) counts[value] += counts[value - 1];
    memcpy(lanes, target.bytes, kVector);
    for (int i = 0; i < kVector / 2; ++i) lanes[i] += counts[first + i];
    memcpy(target.bytes, lanes, kVector);
    if (any((source.undefined & mask.on) | mask.undefined)) target.undefined = kAll;
}

void interleave(Mask& low, Mask& high, const Mask& a, const Mask& b, int size, bool undo, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const auto woven = [=](const Bits& first, const Bits& second, int part) {
        if (undo) return unspaced(first, second, part, size);
        const Bits odd = spaced(second, part, size);
        return spaced(first, part, size) | each_word([&](int i) { return odd.words[i] << size; });
    };
    const Origin origin = consume(c, kSimple, a.origin | b.origin);
    const Mask results[2] = {{woven(a.on, b.on, 0), woven(a.undefined, b.undefined, 0), origin},
                             {woven(a.on, b.on, 1), woven(a.undefined, b.undefined, 1), origin}};
    low = results[0], high = results[1];
}

// Keeps every second bit, in one half of the mask. `undo` spreads that half out again.
void pack_mask(Mask& target, const Mask& source, bool highest, bool undo, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const auto moved = [=](const Bits& bits) {
        return undo ? spaced(bits, highest, 1) : unspaced(highest ? kNone : bits, highest ? bits : kNone, 0, 1);
    };
    target = {moved(source.on), moved(source.undefined), consume(c, kSimple, source.origin)};
}

Mask make_mask(int size, uint32_t lanes, int step, const Call& call) {
    begin_instruction(kMask, call);
    Bits pattern = each_word([&](int) { return lowest_bits(size); });
    if (step > 1) {
        pattern = kNone;
        for (int bit = 0; bit < kVector; bit += step * size) set(pattern, bit);
    }
    return {pattern & leading(int64_t{lanes} * size), kNone, {}};
}

// A defined 0 decides an And, and a defined 1 an Or, whatever the other operand is.
void mask_logic(Op op, Mask& target, const Mask& a, const Mask& b, const Mask& governing, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const Bits on = op == Op::And ? a.on & b.on : op == Op::Or ? a.on | b.on : op == Op::Xor ? a.on ^ b.on : ~a.on;
    const auto decides = [&](const Mask& m) {
        return ~m.undefined & (op == Op::And ? ~m.on : op == Op::Or ? m.on : kNone);
    };
    const Bits undefined = (a.undefined | b.undefined) & ~decides(a) & ~decides(b);
    target = {on & governing.on, (undefined & governing.on) | governing.undefined,
              derive(c, kSimple, a.origin | b.origin | governing.origin, touched(governing.on, 4))};
}

void mask_select(Mask& target, const Mask& a, const Mask& b, const Mask& choice, const Call& call) {
    Core& c = begin_instruction(kSimple, call);
    const auto choose = [&](const Bits& set, const Bits& clear) { return (set & choice.on) | (clear & ~choice.on); };
    target = {choose(a.on, b.on), choose(a.undefined, b.undefined) | choice.undefined,
              derive(c, kSimple, a.origin | b.origin | choice.origin)};
}

}  // namespace bn3dlab::emu
