// The register instructions. When only the time is wanted, they keep masks and addresses and skip the values.
#pragma once
#include "vector_function.h"

namespace bn3dlab::emu {

// Writes the enabled elements of `value`. The others become zero, or stay if merging.
inline void commit(Register& target, const Register& value, const Bits& active, const Bits& unsure, bool merging) {
    if (!merging && any(~active)) memset(target.bytes, 0, kVector);
    blend(target.bytes, value.bytes, active);
    target.undefined = (value.undefined & active) | (merging ? target.undefined & ~active : kNone) | unsure;
}

inline const Register& operand(const Core& c, const Register* given, Register& spare, uint32_t scalar, int size) {
    if (given) return *given;
    splat(spare, scalar, size);
    if (c.is_undefined(scalar, size)) spare.undefined = kAll;
    return spare;
}

inline Origin origin_of(const Register* given) { return given ? given->origin : Origin{}; }

inline Unit unit_of(const Operation& operation) {
    return operation.exact ? kExact : operation.op >= Op::Div ? kDivide : kSimple;
}

void load(Register& target, const void* address, Spread spread, int size, Call call) {
    Core& c = begin_instruction(kLoad, call);
    const int64_t at = offset_of(c, address);
    if (spread <= Spread::Unaligned)
        return fetch(c, target, at, kVector, spread == Spread::Dense ? kBlock : size, size, 1, call);
    const int ratio = spread == Spread::Unpack4 ? 4 : spread >= Spread::Unpack ? 2 : 0;
    const int bytes = ratio                       ? kVector / ratio
                      : spread == Spread::Element ? size
                      : spread == Spread::Block   ? kBlock
                                                  : 8 * size;
    Register raw;
    fetch(c, raw, at, bytes, std::min(bytes, kBlock), size, ratio, call);
    target.origin = raw.origin;
    if (!c.values) return;
    if (spread == Spread::Unpack || spread == Spread::Unpack4) {
        stretch(target, raw, size, ratio, 0);
    } else if (spread == Spread::Element) {
        uint32_t element;
        memcpy(&element, raw.bytes, sizeof element);
        splat(target, element, size);
        target.undefined = any(raw.undefined) ? kAll : kNone;
    } else {
        const int per_block = kBlock / size;
        shuffle(target, raw, size,
                [=](int i) { return spread == Spread::Block ? i % per_block : i / (ratio ? 2 : per_block); });
    }
}

// Of the 512 bytes of a and b: interleaves them, or with `undo` parts the even elements from the odd.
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

void load_pair(Register& even, Register& odd, const void* address, int size, Call call) {
    Core& c = begin_instruction(kLoad, call);
    Register a, b;
    fetch(c, a, offset_of(c, address), kVector, kBlock, size, 0, call);
    fetch(begin_instruction(kLoad, call), b, offset_of(c, address) + kVector, kVector, kBlock, size, 0, call);
    if (c.values) weave(even, odd, a, b, size, true);
    even.origin = odd.origin = a.origin | b.origin;
}

inline Bits block_bits(int block) { return leading((block + 1) * kBlock) & ~leading(block * kBlock); }

// A block moves whole if any of its elements is enabled.
void load_blocks(Register& target, const void* address, int64_t stride, const Mask& mask, int size, Call call) {
    Core& c = begin_instruction(kGather, call);
    splat(target, 0, 4);
    target.origin = {};
    for (int block = 0; block < kVector / kBlock; ++block) {
        if (!any(enabled(mask.on, size) & block_bits(block))) continue;
        Register raw;
        fetch(c, raw, offset_of(c, address) + block * stride * kBlock, kBlock, kBlock, size, 0, call);
        memcpy(target.bytes + block * kBlock, raw.bytes, kBlock);
        target.undefined.words[block / 2] |= (raw.undefined.words[0] & 0xffffffffu) << block % 2 * kBlock;
    }
}

void load_mask(Mask& target, const void* address, bool upsample, Call call) {
    Core& c = begin_instruction(kLoad, call);
    const int bytes = upsample ? kBlock / 2 : kBlock;
    Register raw;
    fetch(c, raw, offset_of(c, address), bytes, bytes, 1, 0, call);
    target = {kNone, kNone, raw.origin};
    for (int bit = 0; bit < kVector && c.values; ++bit) {
        const int source = upsample ? bit / 2 : bit;
        set(target.on, bit, raw.bytes[source / 8] >> source % 8 & 1);
        set(target.undefined, bit, test(raw.undefined, source / 8));
    }
}

template <class Lane>
inline void gather_as(Core& c, Register& result, int64_t start, const Register& index, const Bits& known, Call call) {
    constexpr int size = sizeof(Lane), lanes = kVector / size;
    const int64_t elements = room(c, start) / size;
    Lane indices[lanes], values[lanes] = {};
    memcpy(indices, index.bytes, kVector);
    const auto each_lane = [&](auto visit) {
        for (int word = 0; word < 4; ++word) {
            for (uint64_t bits = known.words[word] & lowest_bits(size); bits; bits &= bits - 1)
                visit((64 * word + __builtin_ctzll(bits)) / size);
        }
    };
    const uint8_t* base = c.ub.bytes + (elements ? start : 0);
    int64_t low = INT64_MAX, high = -1;
    each_lane([&](int lane) {
        const int64_t element = indices[lane];
        low = std::min(low, element), high = std::max(high, element);
        if (element < elements) memcpy(&values[lane], base + element * size, size);
    });
    memcpy(result.bytes, values, kVector);
    if (high >= elements) {
        c.report.find("out-of-bounds", call,
                      text("has index %lld, and its UB buffer ends after %lld elements", whole(high), whole(elements)));
    }
    if (high < 0 || high >= elements) return;
    const int64_t from = start + low * size, to = start + (high + 1) * size;
    VectorFunction& function = c.block.function;
    record(c, function.reads, from, to, call);
    bool doubtful = from < function.stored_to && to > function.stored_from;
    for (int64_t at = from; at < to && !doubtful; at += kVector) doubtful = any(c.ub.undefined(at, to - at, size));
    if (!doubtful) return;
    each_lane([&](int lane) {
        const int64_t at = start + int64_t{indices[lane]} * size;
        if (c.stored.at(at)) report_reload(c, at, call);
        set(result.undefined, lane * size, any(c.ub.undefined(at, size, size)));
    });
    result.undefined = touched(result.undefined, size);
}

void gather(Register& target, const void* base, const Register& index, const Mask& mask, int size, Call call) {
    Core& c = begin_instruction(kGather, call);
    const Bits active = enabled(mask.on, size);
    const int64_t start = offset_of(c, base);
    Register result;
    result.origin = consume(c, kGather, index.origin | mask.origin, active);
    result.undefined = (touched(index.undefined, size) & active) | enabled(mask.undefined, size);
    c.aligned(start, size, call);
    if (c.values) {
        (size == 4 ? gather_as<uint32_t> : gather_as<uint16_t>)(c, result, start, index, active & ~result.undefined,
                                                                call);
    } else if (any(active) && room(c, start)) {
        record(c, c.block.function.reads, start, start + size, call);  // the indices are unknown
    }
    target = result;
}

void store(void* address, const Register& source, const Mask& mask, Gathering gathering, int size, Call call) {
    Core& c = begin_instruction(kStore, call);
    const int64_t at = offset_of(c, address);
    if (gathering == Gathering::First) {
        consume(c, kStore, source.origin, leading(size));
        return deposit(c, at, source, leading(size), size, call);
    }
    const Bits unsure = enabled(mask.undefined, size), active = enabled(mask.on, size);
    consume(c, kStore, source.origin | mask.origin, active);
    if (gathering == Gathering::Dense && !any(unsure)) return deposit(c, at, source, active, kBlock, call);
    // An element under an undefined mask bit may or may not be stored, so it ends up undefined.
    const int ratio = gathering == Gathering::Dense ? 1 : gathering == Gathering::Pack ? 2 : 4;
    Register value = source, packed;
    value.undefined = (value.undefined & active) | unsure;
    if (c.values) thin(packed, value, size / ratio, ratio, 0);
    Bits where = leading(end_of(active) / ratio);
    if (any(active ^ leading(end_of(active)))) {
        where = kNone;
        for (int byte = 0; byte < kVector / ratio; ++byte) set(where, byte, test(active, byte * ratio));
    }
    deposit(c, at, packed, where | (c.values ? packed.undefined & leading(room(c, at)) : kNone), kBlock, call);
}

void store_pair(void* address, const Register& even, const Register& odd, int size, Call call) {
    Core& c = begin_instruction(kStore, call);
    Register low, high;
    consume(c, kStore, even.origin | odd.origin);
    if (c.values) weave(low, high, even, odd, size, false);
    deposit(c, offset_of(c, address), low, kAll, kBlock, call);
    deposit(begin_instruction(kStore, call), offset_of(c, address) + kVector, high, kAll, kBlock, call);
}

inline Register shifted_down(const Register& source, int bytes) {
    Register result;
    shuffle_as<uint8_t>(result, source, [=](int i) { return i + bytes < kVector ? i + bytes : -1; });
    return result;
}

void store_blocks(void* address, const Register& source, int64_t stride, const Mask& mask, int size, Call call) {
    Core& c = begin_instruction(kGather, call);
    const Bits active = enabled(mask.on, size);
    consume(c, kStore, source.origin | mask.origin, active);
    for (int block = 0; block < kVector / kBlock; ++block) {
        const Bits where = {{active.words[block / 2] >> block % 2 * kBlock & 0xffffffffu}};
        deposit(c, offset_of(c, address) + block * stride * kBlock, shifted_down(source, block * kBlock), where, kBlock,
                call);
    }
}

void store_mask(void* address, const Mask& mask, Call call) {
    Core& c = begin_instruction(kStore, call);
    consume(c, kStore, mask.origin);
    Register value;
    memcpy(value.bytes, mask.on.words, kBlock);
    value.undefined = kNone;
    for (int bit = 0; bit < kVector; ++bit) set(value.undefined, bit / 8, test(mask.undefined, bit));
    deposit(c, offset_of(c, address), value, leading(kBlock), kBlock, call);
}

void store_unaligned(void* address, const Register& source, Remainder& remainder, int64_t bytes, Call call) {
    Core& c = begin_instruction(kStore, call);
    if (!c.within("a length in bytes of", bytes, 0, kVector, call)) return;
    consume(c, kStore, source.origin, leading(bytes));
    const int64_t at = offset_of(c, address);
    // Bytes kept for another address are lost, as on the chip.
    if (address_of(remainder.address) + remainder.bytes != address_of(address)) remainder.bytes = 0;
    const int ready = int(std::max<int64_t>((at + bytes) / kBlock * kBlock - at, 0));
    if (ready) {
        deposit(c, at - remainder.bytes, remainder.held, leading(remainder.bytes), 1, call);
        deposit(c, at, source, leading(ready), 1, call);
        remainder.bytes = 0;
    }
    if (!remainder.bytes) remainder.address = static_cast<char*>(address) + ready;
    remainder.held.undefined = remainder.held.undefined & leading(remainder.bytes);
    for (int i = ready; i < bytes && remainder.bytes < kBlock; ++i, ++remainder.bytes) {
        remainder.held.bytes[remainder.bytes] = source.bytes[i];
        set(remainder.held.undefined, remainder.bytes, test(source.undefined, i));
    }
}

void store_remainder(Remainder& remainder, Call call) {
    Core& c = begin_instruction(kStore, call);
    deposit(c, offset_of(c, remainder.address), remainder.held, leading(std::exchange(remainder.bytes, 0)), 1, call);
}

void compute(const Operation& operation, Register& target, const Register* a, const Register* b, uint32_t scalar,
             const Mask* mask, Call call) {
    Core& c = begin_instruction(unit_of(operation), call);
    const int size = size_of(operation.type);
    const Bits active = mask ? enabled(mask->on, size) : kAll;
    const Origin inputs = origin_of(a) | origin_of(b) | (mask ? mask->origin : Origin{}) |
                          origin_of(reads_target(operation.op) ? &target : nullptr);
    if (operation.merging) {
        target.origin = derive(c, unit_of(operation), inputs | Origin{0, target.origin.ready}, active) | target.origin;
    } else {
        target.origin = derive(c, unit_of(operation), inputs, active);
    }
    if (!c.values) return;
    Register spare, result;
    const Register& second = operand(c, b, spare, scalar, size);
    apply(operation, result, target, a ? *a : second, second, c.saturates());
    commit(target, result, active, mask ? enabled(mask->undefined, size) : kNone, operation.merging);
}

// The mask goes by the source's elements.
void cast(const Conversion& how, Register& target, const Register& source, const Mask& mask, Call call) {
    Core& c = begin_instruction(kCast, call);
    const int from = size_of(how.from), to = size_of(how.to), wide = std::max(from, to),
              shift = from < to ? how.part * from : 0;
    const auto lanes = [&](const Bits& bits) {
        return enabled(each_word([&](int i) { return bits.words[i] >> shift; }), wide);
    };
    const Bits active = lanes(mask.on), undefined = lanes(touched(source.undefined, from));
    target.origin = derive(c, kCast, source.origin | mask.origin, active) | origin_of(how.merging ? &target : nullptr);
    if (!c.values) return;
    Register dense = source, result;
    dense.undefined = result.undefined = kNone;
    if (from < to) {
        thin(result, dense, from, to / from, how.part);
        convert(how, result.bytes, result.bytes, c.saturates(how.saturate));
    } else {
        convert(how, dense.bytes, source.bytes, c.saturates(how.saturate));
        stretch(result, dense, to, from / to, how.part);
    }
    const uint64_t own = lowest_bits(wide) * ((1u << to) - 1) << (to < from ? how.part * to : 0);
    const Bits written = {{own, own, own, own}};
    result.undefined = undefined & written;
    commit(target, result, how.merging ? active & written : active, lanes(mask.undefined), how.merging);
}

void compare(Relation relation, Type type, Mask& target, const Register& a, const Register* b, uint32_t scalar,
             const Mask& mask, Call call) {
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

void select(Register& target, const Register& a, const Register& b, const Mask& mask, int size, Call call) {
    Core& c = begin_instruction(kSimple, call);
    const Bits chosen = enabled(mask.on, size);
    const Origin origin =
        derive(c, kSimple, a.origin | mask.origin, mask.origin.loads ? kAll : chosen) | derive(c, kSimple, b.origin);
    if (c.values) {
        Register result = b;
        commit(result, a, chosen, enabled(mask.undefined, size), true);
        target = result;
    }
    target.origin = origin;
}

// Max and Min also leave the first such element's index in lane 1.
void reduce(Op op, Type type, Register& target, const Register& source, const Mask& mask, Call call) {
    Core& c = begin_instruction(kReduce, call);
    const int size = size_of(type);
    const Bits active = enabled(mask.on, size);
    const Origin origin = consume(c, kReduce, source.origin | mask.origin, active);
    if (c.values) {
        Register result = fold(op, type, source, active, c.saturates());
        if (any(enabled(mask.undefined, size))) result.undefined = leading(size);
        if (op != Op::Add) {
            int at = 0;
            while (at < kVector && !(test(active, at) && !memcmp(source.bytes + at, result.bytes, size))) at += size;
            result.bytes[size] = uint8_t(at % kVector / size);
            if (any(result.undefined)) result.undefined = leading(2 * size);
        }
        target = result;
    }
    target.origin = origin;
}

void arange(Type type, Register& target, uint32_t start, bool decreasing, Call call) {
    Core& c = begin_instruction(kSimple, call);
    target.origin = derive(c, kSimple, {});
    if (!c.values) return;
    const int lanes = lanes_of(type);
    float reals[kVector];
    int64_t wholes[kVector];
    for (int i = 0; i < lanes; ++i) reals[i] = float(wholes[i] = decreasing ? lanes - 1 - i : i);
    Register steps, spare;
    is_float(type) ? pack(steps.bytes, reals, type, false) : pack(steps.bytes, wholes, type, false);
    steps.undefined = kNone;
    apply({Op::Add, type}, target, steps, steps, operand(c, nullptr, spare, start, size_of(type)), c.saturates());
}

void broadcast(Register& target, const Register& source, bool highest, const Mask& mask, int size, bool merging,
               Call call) {
    Core& c = begin_instruction(kSimple, call);
    const int lane = highest ? kVector / size - 1 : 0;
    target.origin =
        consume(c, kSimple, source.origin, leading((lane + 1) * size)) | origin_of(merging ? &target : nullptr);
    if (!c.values) return;
    Register result;
    shuffle(result, source, size, [=](int) { return lane; });
    commit(target, result, enabled(mask.on, size), enabled(mask.undefined, size), merging);
}

void interleave(Register& low, Register& high, const Register& a, const Register& b, int size, bool undo, Call call) {
    Core& c = begin_instruction(kSimple, call);
    const Origin origin = consume(begin_instruction(kSimple, call), kSimple, a.origin | b.origin);
    if (c.values) weave(low, high, a, b, size, undo);
    low.origin = high.origin = origin;
}

Mask make_mask(int size, uint32_t lanes, int step, Call call) {
    begin_instruction(kSimple, call);
    Bits pattern = each_word([&](int) { return lowest_bits(size); });
    if (step > 1) {
        pattern = kNone;
        for (int bit = 0; bit < kVector; bit += step * size) set(pattern, bit);
    }
    return {pattern & leading(int64_t{lanes} * size), kNone, {}};
}

// A defined 0 decides an And, and a defined 1 an Or, whatever the other operand is.
void mask_logic(Op op, Mask& target, const Mask& a, const Mask& b, const Mask& governing, Call call) {
    Core& c = begin_instruction(kSimple, call);
    const Bits on = op == Op::And ? a.on & b.on : op == Op::Or ? a.on | b.on : op == Op::Xor ? a.on ^ b.on : ~a.on;
    const auto decides = [&](const Mask& m) {
        return ~m.undefined & (op == Op::And ? ~m.on : op == Op::Or ? m.on : kNone);
    };
    const Bits undefined = (a.undefined | b.undefined) & ~decides(a) & ~decides(b);
    target = {on & governing.on, (undefined & governing.on) | governing.undefined,
              derive(c, kSimple, a.origin | b.origin | governing.origin, touched(governing.on, 4))};
}

void mask_select(Mask& target, const Mask& a, const Mask& b, const Mask& choice, Call call) {
    Core& c = begin_instruction(kSimple, call);
    const auto choose = [&](const Bits& set, const Bits& clear) { return (set & choice.on) | (clear & ~choice.on); };
    target = {choose(a.on, b.on), choose(a.undefined, b.undefined) | choice.undefined,
              derive(c, kSimple, a.origin | b.origin | choice.origin)};
}

}  // namespace bn3dlab::emu
